import json

import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def read_table(tmp_path):
    return lambda name: pd.read_csv(tmp_path / "tables" / f"{name}.csv", index_col=0)


@pytest.fixture
def run_lesson(run_notebook):
    """Runs a notebook, and asserts that each exercise's solution passes its check."""

    def run(name, **parameters):
        executed = run_notebook(name, **parameters)
        for cell in executed.cells:
            if "check_answer(" in cell.source:
                assert [output.text for output in cell.outputs] == ["Correct.\n"]
        return executed

    return run


def test_signal_and_tofts(run_lesson, read_table):
    executed = run_lesson("01_signal_and_tofts", out="tables", replicates=200, snrs_db=[20, 40])
    noise = read_table("noise").set_index("error", append=True).ktrans
    assert abs(noise[20, "bias"]) < 1.5
    assert noise[20, "spread"] / noise[40, "spread"] == pytest.approx(10, rel=0.3)
    assumed = read_table("assumed_t1")
    assert assumed.ktrans[1.4] == pytest.approx(0.25, rel=0.01)
    assert 1.4 < assumed.ktrans[1.0] / assumed.ktrans[1.4] < 1.6
    assert assumed.kep.max() / assumed.kep.min() < 1.05
    # In a batch run the two live figures are static, like the third, so an exported page shows them.
    kinds = [kind for cell in executed.cells for o in cell.get("outputs", []) for kind in o.get("data", {})]
    assert kinds.count("application/vnd.plotly.v1+json") == 3


def test_partial_volumes(run_lesson, read_table):
    run_lesson("02_partial_volumes", out="tables", replicates=2, snrs_db=[20], workers=1)
    kep = read_table("single_tissue_fit").kep
    assert [kep[0], kep[1]] == pytest.approx([0.1, 2], rel=0.01)
    assert 0.3 < kep[0.5] < 1
    theorems = read_table("theorems")
    assert theorems.distance_from_pure[1] < 1e-9
    assert theorems.kep[1] == pytest.approx(2, rel=0.01)
    np.testing.assert_allclose(theorems.weight_at_corner, theorems.index)
    np.testing.assert_allclose(theorems.divergence_at_corner, theorems.least_divergence)
    errors = read_table("median_error")
    assert (errors.loc["robust"] < errors.loc["classic_cm"] / 2).all()


def test_input_function(run_lesson, read_table):
    run_lesson("03_input_function", out="tables", replicates=100, snrs_db=[50, 20])
    assert read_table("partial_volume").purity.is_monotonic_increasing
    impostors = read_table("impostors")
    assert (impostors.purity >= impostors.purity["Artery"] - 1e-9).all()
    assert impostors.ktrans["Half artery, half inert"] == pytest.approx(0.5, rel=0.01)
    noise = read_table("noise")
    assert noise.purest[20] < noise.highest[20] < noise.purest[50]
    errors = read_table("whole_scan").rms_error_mM
    assert errors["Automatic input function"] < 0.2 < errors["Purest voxel of all"]


def test_your_own_scan_from_files(run_lesson, read_table, tmp_path, phantom_files):
    options = phantom_files | {"frame_time": float(phantom_files["frame_time"])}
    run_lesson("04_your_own_scan", **options, more={"dose": 0.1}, out="tables", result="result")
    summary = json.loads((tmp_path / "result" / "summary.json").read_text("utf-8"))
    assert summary["compartments"]["kep_per_min"] == pytest.approx([1.5, 0.25], rel=0.15)
    ktrans = read_table("assumptions").ktrans
    assert "dose" not in ktrans
    assert ktrans["relaxivity"] == pytest.approx(ktrans["nothing"], rel=0.01)
    assert ktrans["t1"] == pytest.approx(ktrans["nothing"] / 1.1, rel=0.04)


def test_t1_and_b1(run_lesson, read_table):
    run_lesson("12_t1_and_b1", out="tables")
    assert read_table("spread").sd_percent.idxmin() == "2 and 10"
    errors = read_table("ktrans_error").ktrans_error_percent
    assert errors["VFA"] == pytest.approx(100 * (1 / 0.8**2 - 1), abs=4)
    assert abs(errors["VFA and B1"]) < 2 < abs(errors["Assumed T1"]) < errors["VFA"]


def test_artefacts(run_lesson, read_table):
    run_lesson("14_artefacts", out="tables")
    errors = read_table("errors")
    assert (errors.loc["Clean"] < 4).all()
    artefacts = errors.drop("Clean")
    assert (artefacts.uncorrected > 10).all()
    assert (artefacts.corrected < artefacts.uncorrected).drop("30 s frames").all()


def test_model_selection(run_lesson, read_table):
    run_lesson("13_model_selection", out="tables")
    bias = read_table("model_bias")
    assert (bias["Extended Tofts"].abs() < 3).all()
    assert bias.loc["Leaky and vascular", "Patlak"] < -20 < 20 < bias.loc["Leaky and vascular", "Tofts"]
    flags = read_table("flags")
    assert flags["commonest flag"].is_unique
    assert flags["commonest flag"]["Leaky tissue"] == "good"
    assert (flags.r_squared.drop("Leaky tissue") > 0.7).sum() == 2
