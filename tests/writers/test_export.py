import json
import shutil
import subprocess

import highdicom as hd
import nibabel as nib
import numpy as np
import pandas as pd
import pydicom
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

from dcelib import Analysis, InputError, load_result
from dcelib.roi.run_length import encode_outlines
from dcelib.study import Roi
from dcelib.writers import export_result
from tests.conftest import skip_or_fail
from tests.readers import dicom_writer

FRAME_OF_REFERENCE = f"{dicom_writer.STUDY_UID}.99"


def write_scan(directory, study, layout="classic", signal=None):
    affine = study.affine.copy()
    affine[:3, :3] = Rotation.from_euler("xz", [12, 7], degrees=True).as_matrix() @ affine[:3, :3]
    tags = {
        "RepetitionTime": 4,
        "FlipAngle": 25,
        "FrameOfReferenceUID": FRAME_OF_REFERENCE,
        "BodyPartExamined": "ABDOMEN",
    }
    images = dicom_writer.create_slices(
        study.signal if signal is None else signal, affine, study.times_s, **tags
    )
    dicom_writer.save_images(
        directory, dicom_writer.create_enhanced(images) if layout == "enhanced" else images
    )
    return directory


@pytest.fixture(scope="module", params=["classic", "enhanced"])
def dicom_result(request, small_phantom, tmp_path_factory):
    """The result directory of an oblique DICOM scan with two overlapping ROIs."""
    directory, tumour = tmp_path_factory.mktemp("export"), small_phantom.tumour
    rois = [Roi(4, "Tumör $1", tumour), Roi(9, "=Lower", tumour & (np.arange(4) < 2))]
    series = write_scan(directory / "scan", small_phantom, request.param)
    return Analysis(series=series, outline=encode_outlines(rois)).save(directory / "result", report=False)


@pytest.fixture(scope="module")
def dicom_export(dicom_result, run_command):
    directory = dicom_result.parent / "dicom"
    assert run_command("export", dicom_result, format="dicom", out=directory).exit_code == 0
    return directory


def sample_at_voxels(volume, result, voxels):
    """Return the values of a highdicom volume at the patient positions of the result's `voxels`."""
    positions = nib.affines.apply_affine(result.geometry.affine, voxels) * [-1, -1, 1]
    indices = volume.map_reference_to_indices(positions)
    assert np.abs(indices - indices.round()).max() < 0.01
    return volume.array[tuple(indices.round().astype(int).T)]


def test_parametric_map_reads_back_in_source_study(dicom_result, dicom_export):
    result, image = load_result(dicom_result), hd.imread(dicom_export / "ktrans.dcm")
    assert image.SOPClassUID == pydicom.uid.ParametricMapStorage
    assert (image.StudyInstanceUID, image.FrameOfReferenceUID) == (dicom_writer.STUDY_UID, FRAME_OF_REFERENCE)
    assert image.PatientID == dicom_writer.IDENTIFIERS["PatientID"]
    (mapping,) = image.SharedFunctionalGroupsSequence[0].RealWorldValueMappingSequence
    assert mapping.QuantityDefinitionSequence[0].ConceptCodeSequence[0].CodeValue == "126312"
    assert mapping.MeasurementUnitsCodeSequence[0].CodeValue == "/min"
    roi = result.rois[0]
    values = sample_at_voxels(image.get_volume(apply_real_world_transform=False), result, roi.voxels)
    np.testing.assert_array_equal(values, result.maps["ktrans"].values[roi.index])


def test_segmentation_reads_back(dicom_result, dicom_export):
    result, segmentation = load_result(dicom_result), hd.seg.segread(dicom_export / "rois.dcm")
    volume = segmentation.get_volume()
    for index, roi in enumerate(result.rois):
        assert segmentation.SegmentSequence[index].SegmentLabel == roi.name
        assert volume.array[..., index].sum() == len(roi.voxels)
        assert sample_at_voxels(volume, result, roi.voxels)[:, index].all()


def test_dicom_passes_independent_validator(dicom_export):
    if not shutil.which("dciodvfy"):
        skip_or_fail("dicom3tools is not installed")
    for name in ("ktrans", "delay", "rois"):
        report = subprocess.run(
            ["dciodvfy", dicom_export / f"{name}.dcm"], capture_output=True, encoding="utf-8"
        ).stderr
        assert "ParametricMap" in report or "Segmentation" in report
        assert not [line for line in report.splitlines() if line.startswith("Error")]


def test_result_holds_no_identifier(dicom_result):
    content = b"".join(path.read_bytes() for path in dicom_result.rglob("*.*"))
    identifiers = (*dicom_writer.IDENTIFIERS.values(), dicom_writer.STUDY_UID)
    assert not [text for text in identifiers if text.encode() in content]


def test_dicom_export_refuses_another_scan(dicom_result, small_phantom, tmp_path):
    other = write_scan(tmp_path / "other", small_phantom, signal=small_phantom.signal + 1)
    with pytest.raises(InputError, match="not the scan"):
        export_result(dicom_result, "dicom", tmp_path / "dicom", source=other)
    with pytest.raises(InputError, match="not found"):
        export_result(dicom_result, "dicom", tmp_path / "dicom", source=tmp_path / "absent")
    assert not (tmp_path / "dicom").exists()
    moved = write_scan(tmp_path / "moved", small_phantom)
    assert (export_result(dicom_result, "dicom", tmp_path / "dicom", source=moved) / "ve.dcm").exists()


def test_bids_dataset_uses_osipi_names(dicom_result, tmp_path):
    root = export_result(dicom_result, "bids", tmp_path / "bids", subject="P-07", session="week 6")
    assert json.loads((root / "dataset_description.json").read_bytes())["DatasetType"] == "derivative"
    directory, prefix = root / "sub-P07" / "ses-week6", "sub-P07_ses-week6"
    image = nib.load(directory / "perf" / f"{prefix}_Ktrans.nii.gz")
    np.testing.assert_array_equal(image.dataobj, load_result(dicom_result).maps["ktrans"].values)
    assert json.loads((directory / "perf" / f"{prefix}_Ktrans.json").read_bytes())["OSIPICode"] == "Q.PH1.008"
    assert pd.read_csv(directory / "perf" / f"{prefix}_rois.tsv", sep="\t").name[1] == "'=Lower"
    assert (directory / "anat" / f"{prefix}_desc-roi2_mask.nii.gz").exists()


def test_cohort_exports_as_one_bids_dataset(request, tmp_path):
    root = export_result(request.config.rootpath / "tests/released/format1", "bids", tmp_path / "bids")
    assert sorted(path.name for path in root.rglob("*1_Ktrans.nii.gz")) == [
        "sub-A_ses-1_Ktrans.nii.gz",
        "sub-B_ses-1_Ktrans.nii.gz",
    ]


def test_figures_use_chosen_slices_and_limits(dicom_result, tmp_path, run_command):
    arguments = ["export", dicom_result, "--limits", "ktrans", 0, 7, "--maps", "ktrans", "--slices", "2-3"]
    assert run_command(*arguments, format="figures", out=tmp_path / "figures").exit_code == 0
    assert Image.open(tmp_path / "figures" / "ktrans.png").info["dpi"] == pytest.approx((300, 300), abs=0.1)
    assert (tmp_path / "figures" / "curves.pdf").read_bytes().startswith(b"%PDF")
    anatomy, ktrans = (
        (tmp_path / "figures" / f"{name}.svg").read_text("utf-8") for name in ("anatomy", "ktrans")
    )
    assert [f">{index}</text>" in anatomy for index in range(4)] == [False, False, True, True]
    assert ">7</text>" in ktrans and ">Tumör $1</text>" in ktrans


@pytest.mark.parametrize(
    ("format", "options", "cause"),
    [
        ("figures", {"slices": [4]}, "from 0 to 3"),
        ("figures", {"maps": ["ktran"]}, "must be one of"),
        ("figures", {"limits": {"ve": (1, 0)}}, "must be finite and increase"),
        ("bids", {"slices": [1]}, "no option slices"),
        ("bids", {"subject": "../"}, "label needs"),
        ("tiff", {}, "must be one of"),
    ],
)
def test_invalid_option_raises_and_writes_nothing(small_phantom, tmp_path, format, options, cause):
    with pytest.raises(InputError, match=cause):
        export_result(
            Analysis(series=small_phantom, compartments="none"), format, tmp_path / "export", **options
        )
    assert not list(tmp_path.iterdir())


def test_voxel_curves_average_to_roi_curve(dicom_result, tmp_path):
    directory = export_result(dicom_result, "curves", tmp_path / "curves")
    voxels, means = (
        pd.read_csv(directory / "voxel_curves_roi2.csv"),
        pd.read_csv(directory / "roi_curves.csv"),
    )
    assert set(voxels.k) == {0, 1}
    assert voxels.filter(like="mM").mean().values == pytest.approx(
        means.query("label == 9").mean_mM.values, abs=1e-5
    )
