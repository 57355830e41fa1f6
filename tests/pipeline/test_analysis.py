from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest

import dcelib
from dcelib import Analysis
from dcelib.errors import MissingValueError
from dcelib.roi.run_length import encode_outlines
from dcelib.study import Roi


@pytest.fixture(scope="module")
def phantom():
    analysis = Analysis(series="demo:phantom")
    analysis.summary()
    return analysis


def test_phantom_values_are_recovered(phantom):
    truth, cam, input_function = phantom.study.truth, phantom.compartments, phantom.input_function
    assert input_function.source == "artery"
    assert truth["artery"][tuple(input_function.voxels.T)].all()
    assert cam.compartments == 3
    assert cam.kep == pytest.approx(truth["kep"], rel=0.03)
    assert cam.ktrans == pytest.approx(truth["ktrans"], rel=0.03)
    assert cam.delay_s == pytest.approx(truth["delay_s"], abs=0.5)
    assert np.corrcoef(cam.local[:, 0], truth["local"][phantom.tumour][:, 0])[0, 1] > 0.98


def test_replace_recomputes_only_affected_stages(phantom):
    other_count = phantom.replace(compartments=2)
    assert other_count.maps is phantom.maps
    assert other_count.result.compartments.compartments == 2
    other_model = phantom.replace(model="patlak")
    assert other_model.compartments is phantom.compartments
    assert other_model.maps is not phantom.maps
    other_blood = phantom.replace(haematocrit=0.5)
    assert other_blood.tumour_curves is phantom.tumour_curves
    assert other_blood.compartments.ktrans == pytest.approx(
        phantom.compartments.ktrans * 0.5 / 0.58, rel=0.02
    )
    assert other_blood.remarks.used["haematocrit"] == (0.5, "given")
    assert phantom.remarks.used["haematocrit"] == (0.42, "assumed")


def test_without_roi_enhancing_tissue_is_mapped(phantom):
    summary = (analysis := phantom.replace(outline=encode_outlines([]))).summary()
    ktrans = analysis.maps["ktrans"].values
    assert np.isfinite(ktrans[phantom.tumour]).mean() > 0.95
    assert np.isnan(ktrans[0, 0]).all()
    assert (summary["compartments"], summary["rois"]) == (None, [])
    assert "no_roi" in [diagnostic["code"] for diagnostic in summary["diagnostics"]]


def test_missing_values_are_reported_together(phantom_files):
    with pytest.raises(MissingValueError) as raised:
        Analysis(series=phantom_files["series"]).summary()
    assert raised.value.settings == ("frame_time", "tr_ms", "flip")


def test_failed_stage_is_diagnostic_and_others_finish(small_phantom):
    tiny = np.zeros_like(small_phantom.tumour)
    tiny[tuple(np.argwhere(small_phantom.tumour)[50:58].T)] = True
    outline = encode_outlines([Roi(5, "Tiny", tiny), Roi(2, "Whole", small_phantom.tumour)])
    summary = Analysis(series=small_phantom, outline=outline).summary()
    assert [(roi["label"], roi["voxels"]["maps"]["ktrans"]["count"]) for roi in summary["rois"]] == [
        (5, 8),
        (2, small_phantom.tumour.sum()),
    ]
    assert summary["compartments"] is None
    assert summary["rois"][1]["compartments"]["count"] == 3
    assert summary["diagnostics"][0]["severity"] == "error" and "Tiny" in summary["warnings"][0]


def test_arrays_and_images_match_study(small_phantom):
    study = replace(small_phantom, truth={})
    expected = Analysis(series=study).summary()["compartments"]["kep_per_min"]
    image = nib.Nifti1Image(study.signal, study.affine)
    mask = nib.Nifti1Image(study.tumour.astype(np.uint8), study.affine)
    for inputs in (
        {"series": image, "mask": mask, "frame_time": 4},
        {"series": study.signal, "mask": study.tumour, "times": study.times_s},
    ):
        analysis = Analysis(**inputs, tr_ms=4, flip=25)
        assert analysis.summary()["compartments"]["kep_per_min"] == pytest.approx(expected, rel=0.01)
    assert analysis.replace(model="tofts").tumour_curves is analysis.tumour_curves
    half = study.tumour & (np.arange(4) < 2)
    assert analysis.replace(mask=half).summary()["rois"][0]["voxel_count"] == half.sum()


def test_modules_are_attributes_of_package():
    assert dcelib.__getattr__("kinetics").__name__ == "dcelib.kinetics"
    assert all(getattr(dcelib, name) for name in dcelib.__all__)
    assert not hasattr(dcelib, "absent")
