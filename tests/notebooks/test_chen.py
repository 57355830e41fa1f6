import nibabel as nib
import numpy as np
import pandas as pd

from dcelib.comparison import chen_study as study


def test_simulations(run_notebook, tmp_path):
    run_notebook("06_chen_simulations", out=".", replicates=2, scenarios=[1], snrs_db=[15], workers=1)
    table1 = pd.read_csv(tmp_path / "table1.csv").set_index(["source", "method", "parameter"]).sort_index()
    assert table1["mean"]["paper", "cam_cm", "kep_fast"] == 0.489
    bias = (table1["mean"] / table1.truth - 1).abs()["here"]
    for parameter in ("ktrans_fast", "ktrans_slow"):
        assert bias["cam_cm", parameter] < 0.5 < bias["classic_cm", parameter]
    assert bias["robust"].max() < 0.15

    table2 = pd.read_csv(tmp_path / "table2.csv").set_index(["source", "method", "parameter"])["mean"]
    moved = table2["here"] / table1["mean"]["here"]
    np.testing.assert_allclose(moved.dropna(), 1, rtol=0.01)
    assert moved.count() == 8

    maps = pd.read_csv(tmp_path / "maps.csv").set_index(["source", "parameter", "method"])["mean"]
    assert maps["here", "map_slow", "cam_cm"] < maps["here", "map_slow", "iml_cm"]
    assert pd.read_csv(tmp_path / "mdl.csv").robust.tolist() == [1]

    # A replicate depends on its seed alone, not on the process that ran it or on what ran before.
    runs = pd.read_csv(tmp_path / "replicates.csv")
    again = study.replicate(1, 15, int(runs.seed.iloc[-1]))
    np.testing.assert_allclose(again[study.PARAMETERS], runs[study.PARAMETERS].tail(len(again)), rtol=1e-3)


def test_breast(run_notebook, real_data, tmp_path, monkeypatch):
    monkeypatch.setenv("DCELIB_DATA", str(real_data))
    run_notebook("09_chen_breast", out=".", replicates=2, workers=1)
    constants = pd.read_csv(tmp_path / "constants.csv", index_col=0)
    assert constants.kep_fast["The paper's tumour"] == 3.063
    robust = constants.loc["Robust"]
    assert 0 <= robust.kep_slow < robust.kep_fast < 5
    assert pd.read_csv(tmp_path / "halves.csv").method.tolist() == ["cam_cm", "robust"] * 2


def test_user_scan_with_timing_and_input_function(run_notebook, small_phantom, tmp_path):
    study = small_phantom
    nib.save(nib.Nifti1Image(study.signal, study.affine), tmp_path / "scan.nii")
    nib.save(nib.Nifti1Image(study.tumour.astype(np.uint8), study.affine), tmp_path / "mask.nii")
    pd.DataFrame({"time_s": study.times_s, "plasma_mM": study.truth["plasma"]}).to_csv(
        tmp_path / "aif.csv", index=False
    )
    options = {"series": "scan.nii", "mask": "mask.nii", "aif": "aif.csv", "frame_time": 4, **study.stated}
    run_notebook("09_chen_breast", out=".", replicates=2, workers=1, **options)
    robust = pd.read_csv(tmp_path / "constants.csv", index_col=0).loc["Robust"]
    np.testing.assert_allclose(robust[["kep_fast", "kep_slow"]], study.truth["kep"], rtol=0.1)
