import json
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from pydicom import uid

from dcelib import readers
from dcelib.errors import InputError, MissingValueError
from dcelib.study import Study
from tests.readers.dicom_writer import (
    create_dataset,
    create_enhanced,
    create_slices,
    flatten_images,
    get_philips_block,
    save_images,
)
from tests.readers.scans import AFFINE, SIGNAL, get_codes, reorient_image, write_nifti

STUDY = Study(SIGNAL, AFFINE)
T1_S = 0.8 + SIGNAL[..., 2] / 4000


@pytest.mark.parametrize("scale", [1, 1000])
def test_t1_in_seconds_or_milliseconds(tmp_path, scale):
    file = write_nifti(tmp_path / "t1.nii", *reorient_image(scale * T1_S, AFFINE, [2, 0, 1], [1, -1, 1]))
    np.testing.assert_allclose(readers.read_t1_map(file, STUDY), T1_S, rtol=1e-6)
    assert readers.convert_t1_to_seconds(1.3 * scale) == pytest.approx(1.3)


def test_implausible_t1_map_is_refused(tmp_path):
    with pytest.raises(InputError, match="scan before contrast"):
        readers.read_t1_map(write_nifti(tmp_path / "t1.nii", SIGNAL[..., 0] / 2), STUDY)
    with pytest.raises(InputError, match=r"median T1 .* must be 0.15 to 6 s"):
        readers.read_t1_map(write_nifti(tmp_path / "t1.nii", 20 * T1_S), STUDY)


@pytest.mark.parametrize("scale", [1, 100])
def test_coarse_b1_map_as_a_ratio_or_in_percent(tmp_path, scale):
    coarse = scale * (0.8 + 0.1 * np.indices((5, 5, 2))[0])
    b1 = readers.read_b1_map(write_nifti(tmp_path / "b1.nii", coarse, AFFINE @ np.diag([2, 2, 2, 1])), STUDY)
    np.testing.assert_allclose(b1, 0.8 + 0.05 * np.indices(STUDY.shape)[0], rtol=1e-5)


def test_flip_angles_from_sidecars_or_the_user(tmp_path):
    for number, flip in enumerate([20, 2, 10]):
        write_nifti(
            tmp_path / "vfa" / f"fa{flip}.nii", SIGNAL[..., number], FlipAngle=flip, RepetitionTime=0.005
        )
    for given in (None, [20, 2, 10]):
        series = readers.read_vfa(tmp_path / "vfa", STUDY, given)
        np.testing.assert_array_equal(series.signal, SIGNAL[..., [1, 2, 0]])
        assert series.flips.tolist() == [2, 10, 20] and series.tr_ms == 5
    file = write_nifti(tmp_path / "vfa.nii", SIGNAL[..., :3])
    assert readers.read_vfa(file, STUDY, [3, 6, 9]).flips.tolist() == [3, 6, 9]
    for given in (None, [3, 6]):
        with pytest.raises(MissingValueError, match="vfa_flips"):
            readers.read_vfa(file, STUDY, given)


@pytest.mark.parametrize("image", [SIGNAL[..., 4], SIGNAL.mean(axis=-1), SIGNAL.max(axis=-1)])
def test_image_of_series_is_refused_as_t1_map(tmp_path, image):
    with pytest.raises(InputError, match="image of the scan"):
        readers.read_t1_map(write_nifti(tmp_path / "t1.nii", image), STUDY)


def test_uniform_t1_map_is_accepted_for_uniform_scan():
    study = Study(np.full((4, 4, 2, 5), 100.0), AFFINE)
    np.testing.assert_allclose(readers.read_t1_map(np.full((4, 4, 2), 1400), study), 1.4)


@pytest.mark.parametrize(("nominal", "scale"), [(60, 60), (80, 80), (80, 800), (60, 100)])
def test_b1_map_in_degrees_uses_stated_nominal_angle(tmp_path, nominal, scale):
    ratio = 0.9 + SIGNAL[..., 0] / 20_000
    file = write_nifti(tmp_path / "b1.nii", scale * ratio, FlipAngle=nominal)
    np.testing.assert_allclose(readers.read_b1_map(file, STUDY), ratio, rtol=1e-6)


def test_b1_map_in_degrees_without_nominal_angle_warns_or_raises(tmp_path):
    with pytest.raises(InputError, match="degrees"):
        readers.read_b1_map(write_nifti(tmp_path / "b1.nii", np.full(STUDY.shape, 60.0)), STUDY)
    diagnostics = []
    readers.read_b1_map(
        write_nifti(tmp_path / "b1.nii", np.full(STUDY.shape, 80.0)), STUDY, diagnostics.append
    )
    assert get_codes(diagnostics) == ["b1_unit_assumed"]


def test_partial_coverage_is_reported(tmp_path):
    diagnostics = []
    t1_s = readers.read_t1_map(write_nifti(tmp_path / "t1.nii", T1_S[:, :, :1]), STUDY, diagnostics.append)
    assert np.isnan(t1_s[:, :, 1:]).all() and get_codes(diagnostics) == ["grid_differs", "partial_coverage"]


def test_bids_flip_collection_with_inherited_sidecar(tmp_path):
    (tmp_path / "dataset_description.json").write_text("{}")
    (tmp_path / "VFA.json").write_text(json.dumps({"RepetitionTimeExcitation": 0.006, "FlipAngle": 1}))
    for index, flip in enumerate([3, 17]):
        name = f"sub-01/anat/sub-01_flip-{index + 1}_VFA.nii.gz"
        file = write_nifti(tmp_path / name, SIGNAL[..., index], FlipAngle=flip)
    series = readers.read_vfa(file, STUDY)
    np.testing.assert_array_equal(series.signal, SIGNAL[..., :2])
    assert series.flips.tolist() == [3, 17] and series.tr_ms == 6
    assert len(readers.list_input_files(file)) == 5


@pytest.mark.parametrize("has_scale_slope", [True, False])
def test_philips_dicom_flip_angles_use_floating_point_values(tmp_path, has_scale_slope):
    for number, (flip, slope) in enumerate([(2, 1.5), (15, 4.0)], 1):
        tags = {"FlipAngle": flip, "RescaleSlope": slope, "RescaleIntercept": 0}
        images = flatten_images(create_slices(SIGNAL[..., :1], AFFINE, [0], "philips", number, **tags))
        for image in images * has_scale_slope:
            get_philips_block(image).add_new(0x0E, "FL", 1 / number)
        save_images(tmp_path, images)
    if has_scale_slope:
        np.testing.assert_allclose(
            readers.read_vfa(tmp_path, STUDY).signal, SIGNAL[..., :1] * [1, 2], rtol=1e-6
        )
    else:
        with pytest.raises(InputError, match="2005,100E"):
            readers.read_vfa(tmp_path, STUDY)


def test_philips_displayed_values_from_dcm2niix_are_converted(tmp_path):
    for flip, slope in [(2, 1.5), (15, 4.0)]:
        fields = {
            "PhilipsRescaleSlope": slope,
            "PhilipsScaleSlope": 0.5,
            "UsePhilipsFloatNotDisplayScaling": 0,
        }
        write_nifti(tmp_path / f"fa{flip}.nii", SIGNAL[..., 0] * slope, FlipAngle=flip, **fields)
    np.testing.assert_allclose(readers.read_vfa(tmp_path, STUDY).signal, SIGNAL[..., [0, 0]] * 2, rtol=1e-6)


def test_parrec_file_for_each_flip_angle_uses_floating_point_values(tmp_path):
    source = Path(nib.__file__).parent / "tests/data/phantom_varscale.PAR"
    lines = source.read_text().replace("dynamics            :   3", "dynamics            :   1").splitlines()
    rows = [line.split() for line in lines if line.strip()[:1].isdigit()]
    first_volume = [row for row in rows if row[2] == "1"]
    for flip in (2, 15):
        header = [line.replace("2000.000", "5") for line in lines if not line.strip()[:1].isdigit()]
        body = [" ".join([*row[:35], str(flip), *row[36:]]) for row in first_volume]
        (tmp_path / f"fa{flip}.PAR").write_text("\n".join([*header[:-2], *body, *header[-2:]]))
        (tmp_path / f"fa{flip}.REC").write_bytes(source.with_suffix(".REC").read_bytes())
    series = readers.read_vfa(tmp_path, readers.read_study(source))
    assert series.flips.tolist() == [2, 15]
    np.testing.assert_allclose(
        series.signal[..., 1], nib.load(source, scaling="fp").dataobj[..., 0], rtol=1e-6, atol=0.01
    )


def test_dicom_parametric_map_uses_real_world_values(tmp_path):
    images = create_slices(SIGNAL[..., 2:3], AFFINE, [0])
    dataset = create_enhanced(images)
    dataset.SOPClassUID = uid.ParametricMapStorage
    mapping = create_dataset(RealWorldValueSlope=1 / 4000, RealWorldValueIntercept=0.8)
    dataset.SharedFunctionalGroupsSequence[0].RealWorldValueMappingSequence = [mapping]
    np.testing.assert_allclose(readers.read_t1_map(save_images(tmp_path, dataset)[0], STUDY), T1_S, rtol=1e-5)
