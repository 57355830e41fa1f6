import json

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

from dcelib import fit_voxels
from dcelib.comparison import lin
from dcelib.kinetics import basis


def test_simulations(run_notebook, tmp_path):
    run_notebook("07_lin_simulations", out=".", replicates=20, iqml_replicates=1, snrs_db=[25], workers=1)
    purity = pd.read_csv(tmp_path / "figure1.csv", index_col=0).purity
    assert purity["vp"].iloc[-1] > purity["vp"].iloc[0]
    assert purity["ve"].iloc[-1] < purity["ve"].iloc[0]
    nadir = pd.read_csv(tmp_path / "figure1_paper.csv").iloc[1]
    assert nadir.here == pytest.approx(nadir.paper, abs=0.1)

    errors = pd.read_csv(tmp_path / "figure2b.csv").iloc[0]
    assert errors.ratio < 0.5
    assert errors["IQML from the truth"] < errors["IQML from random values"]
    last = pd.read_csv(tmp_path / "replicates.csv").iloc[-1]
    assert last.dcelib == pytest.approx(lin.input_errors(25, 0, 19, False)["dcelib"], rel=1e-3)

    fits = pd.read_csv(tmp_path / "figure3.csv")
    assert len(fits) == 30 * 12
    assert fits.difference[:12].max() < 0.1


def test_liver(run_notebook, real_data, tmp_path, monkeypatch):
    monkeypatch.setenv("DCELIB_DATA", str(real_data))
    run_notebook("08_lin_liver", out=".")
    tumour = pd.read_csv(tmp_path / "figure6.csv").query("region == 'tumour'")
    voxels = np.array([json.loads(name) for name in tumour.input[1:]])
    assert len(np.unique(voxels, axis=0)) == 8
    assert ((voxels[:, :2] >= (47, 31)) & (voxels[:, :2] <= (54, 39))).all()
    assert tumour.purity[1:].is_monotonic_decreasing
    assert np.isfinite(pd.read_csv(tmp_path / "figure6_trends.csv", index_col=[0, 1])).all(axis=None)
    assert pd.read_csv(tmp_path / "figure5_paper.csv", index_col=0).here["Pearson r of ktrans"] > 0.7


def test_user_scan_with_two_rois(run_notebook, small_phantom, tmp_path):
    study = small_phantom
    labels = study.tumour * np.array([1, 1, 2, 2], np.uint8)
    nib.save(nib.Nifti1Image(study.signal, study.affine), tmp_path / "scan.nii")
    nib.save(nib.Nifti1Image(labels, study.affine), tmp_path / "rois.nii")
    options = {"series": "scan.nii", "mask": "rois.nii", "frame_time": 4, **study.stated}
    run_notebook("08_lin_liver", out=".", voxel_count=4, **options)
    means = pd.read_csv(tmp_path / "figure6.csv")
    assert means.groupby("region").size().tolist() == [5, 5]
    curves = study.truth["local"][study.tumour] @ basis(
        study.truth["plasma"], study.times_s, study.truth["kep"], 3.0
    )
    expected = fit_voxels(curves, study.times_s, study.truth["plasma"], delay=False).ktrans.mean()
    assert means.query("input == 'Automatic'").ktrans.mean() == pytest.approx(expected, rel=0.25)
