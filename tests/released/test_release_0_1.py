"""What dcelib 0.1 wrote still opens, and what its docs and notebooks show still runs.

format1/ is a cohort that 0.1 wrote from the `small_phantom` fixture, with a mask (A) and without (B).
"""

import json
import re
import subprocess
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

from dcelib import Analysis, Settings, load_result
from dcelib.report import render
from dcelib.results import compute_roi_table
from dcelib.writers import export_result

RELEASE = "bd59ac7"
COHORT = Path(__file__).parent / "format1"
NOTEBOOK_PARAMETERS = {
    "01_signal_and_tofts": {"replicates": 20, "snrs_db": [20]},
    "02_partial_volumes": {"replicates": 2, "snrs_db": [20], "workers": 1},
    "03_input_function": {"replicates": 10, "snrs_db": [20]},
    "04_your_own_scan": {"result": "result"},
    "05_analysis": {},
    "06_chen_simulations": {"replicates": 2, "scenarios": [1], "snrs_db": [15], "workers": 1},
    "07_lin_simulations": {"replicates": 5, "iqml_replicates": 1, "snrs_db": [25], "workers": 1},
    "08_lin_liver": {},
    "09_chen_breast": {"replicates": 2, "workers": 1},
    "10_longitudinal": {},
    "11_repeatability": {"rats": 3, "workers": 1},
}


def read_released_file(path):
    return subprocess.check_output(["git", "show", f"{RELEASE}:{path}"], cwd=COHORT, encoding="utf-8")


@pytest.mark.parametrize("study", ["A_1", "B_1"])
def test_stored_result_opens_with_all_numbers(study, tmp_path):
    result = load_result(COHORT / study)
    assert result.summary() == json.loads((COHORT / study / "summary.json").read_bytes())
    paths = list((COHORT / study).glob("maps/*.nii.gz"))
    assert len(result.maps) == len(paths)
    for path in paths:
        np.testing.assert_array_equal(result.maps[path.name.split(".")[0]].values, nib.load(path).dataobj)
    assert result.region.sum() == result.summary()["voxels"]["in_region"]
    assert result.settings == Settings.load(COHORT / study / "settings.yaml")
    assert "dcelib 0.1.0" in render(result)
    assert (export_result(result, "figures", tmp_path / "figures", maps=["ve"]) / "ve.pdf").stat().st_size


def test_stored_compartments_and_roi_open():
    result = load_result(COHORT / "A_1")
    summary, (row,) = result.summary(), compute_roi_table(result).itertuples()
    assert result.compartments.kep.tolist() == summary["compartments"]["kep_per_min"]
    assert row.ktrans_median_per_min == pytest.approx(summary["voxels"]["maps"]["ktrans"]["median"])
    assert result.compartments.fitted_curve == pytest.approx(result.rois[0].mean_curve, abs=0.01)


def test_clean_scan_keeps_released_numbers(small_phantom):
    expected = json.loads((COHORT / "A_1" / "summary.json").read_bytes())
    actual = (
        Analysis(COHORT / "A_1" / "settings.yaml", series=small_phantom, mask=None)
        .replace(mask=None)
        .summary()
    )
    for key in ("aif", "compartments", "voxels"):
        assert actual[key].keys() >= expected[key].keys()
    assert actual.keys() >= expected.keys()
    for key in ("ktrans_per_min", "kep_per_min"):
        assert actual["compartments"][key] == pytest.approx(expected["compartments"][key], rel=0.02)
    for name in ("ktrans", "kep", "ve"):
        medians = (summary["voxels"]["maps"][name]["median"] for summary in (actual, expected))
        assert next(medians) == pytest.approx(next(medians), rel=0.02)


def test_released_doc_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for page in ("api", "voxel-maps", "unmixing"):
        for block in re.findall(r"^```python\n(.*?)^```", read_released_file(f"docs/{page}.md"), re.S | re.M):
            exec(block, namespace)
    assert namespace["same"].summary() == namespace["patlak"].summary()


@pytest.mark.parametrize("name", NOTEBOOK_PARAMETERS)
def test_released_notebook_runs(name, real_data, tmp_path, run_notebook):
    (tmp_path / "released.ipynb").write_text(read_released_file(f"notebooks/{name}.ipynb"), "utf-8")
    run_notebook(tmp_path / "released", out="output", **NOTEBOOK_PARAMETERS[name])
    assert any((tmp_path / "output").iterdir())
