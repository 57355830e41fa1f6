import os
from itertools import permutations, product

import highdicom as hd
import nibabel as nib
import nrrd
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nibabel.affines import apply_affine, from_matvec
from pydicom import dcmread, uid
from pydicom.sr.codedict import codes
from scipy.spatial import ConvexHull

from dcelib import Analysis, readers
from dcelib.errors import InputError, MissingValueError
from dcelib.readers.dicom.segmentations import _fill_polygon
from dcelib.study import Study
from tests.readers.dicom_writer import STUDY_UID, create_dataset, create_slices, save_images
from tests.readers.scans import AFFINE, SIGNAL, TIMES_S, get_codes, reorient_image, write_nifti

STUDY = Study(SIGNAL, AFFINE)
MASK = SIGNAL[..., 1] > 2500
BYTES = MASK.astype(np.uint8)
T1_S = 0.8 + SIGNAL[..., 2] / 4000
FRAME_UID = f"{STUDY_UID}.99"
RAS_TO_LPS = np.diag([-1, -1, 1, 1])
LABELS = np.zeros(STUDY.shape, np.uint8)
LABELS[1:4, 1:5, ::2], LABELS[5:7, 2:4, 1], LABELS[0, 6, 0] = 3, 200, 17


def shift_affine(voxels):
    return AFFINE @ from_matvec(np.eye(3), voxels)


def test_mask_in_every_axis_order_and_direction(tmp_path):
    for axes, signs in product(permutations(range(3)), product([1, -1], repeat=3)):
        file = write_nifti(tmp_path / "m.nii", *reorient_image(BYTES, AFFINE, axes, signs))
        np.testing.assert_array_equal(readers.read_mask(file, STUDY, note=pytest.fail), MASK)


@pytest.mark.parametrize(
    ("data", "affine"),
    [
        (255 * BYTES, AFFINE),
        (BYTES[..., None], AFFINE),
        (BYTES[..., None] * (np.arange(6) == 3), AFFINE),
        (np.where(MASK, 1, np.nan), AFFINE),
        (MASK * 0.7 + T1_S / 10, AFFINE),
        (255 * MASK + 1e-6, AFFINE),
        (BYTES, np.eye(4)),
        (np.pad(BYTES, 2), shift_affine([-2, -2, -2])),
        (np.kron(BYTES, np.ones((2, 2, 2), np.uint8)), AFFINE @ from_matvec(np.eye(3) / 2, [-0.25] * 3)),
    ],
    ids=["255", "fourth axis", "one frame", "NaN", "fractions", "scaled", "no position", "padded", "finer"],
)
def test_masks_as_other_programs_save_them(tmp_path, data, affine):
    np.testing.assert_array_equal(
        readers.read_mask(write_nifti(tmp_path / "m.nii.gz", data, affine), STUDY), MASK
    )


def test_cropped_slicer_segmentation(tmp_path):
    lps = np.diag([-1, -1, 1, 1]) @ shift_affine([2, 1, 0])
    header = {
        "space": "left-posterior-superior",
        "space directions": lps[:3, :3].T,
        "space origin": lps[:3, 3],
    }
    nrrd.write(str(tmp_path / "m.seg.nrrd"), BYTES[2:, 1:], header)
    expected = np.pad(MASK[2:, 1:], [(2, 0), (1, 0), (0, 0)])
    np.testing.assert_array_equal(readers.read_mask(tmp_path / "m.seg.nrrd", STUDY), expected)


def test_several_labels_are_listed(tmp_path):
    file = write_nifti(tmp_path / "m.nii", np.where(MASK, 7, 2))
    with pytest.raises(MissingValueError, match=rf"7 \({MASK.sum()} voxels\)") as caught:
        readers.read_mask(file, STUDY)
    assert caught.value.settings == ("mask_label",)
    np.testing.assert_array_equal(readers.read_mask(file, STUDY, 7), MASK)


@pytest.mark.parametrize(
    ("data", "affine", "cause"),
    [
        (0 * BYTES, AFFINE, "is empty"),
        (BYTES, shift_affine([50, 0, 0]), "does not overlap"),
        (SIGNAL[..., 0], AFFINE, "it is an image"),
    ],
)
def test_unusable_masks(tmp_path, data, affine, cause):
    with pytest.raises(InputError, match=cause):
        readers.read_mask(write_nifti(tmp_path / "m.nii", data, affine), STUDY)


def assert_rois_equal(rois, expected):
    assert [(roi.label, roi.name) for roi in rois] == [(label, name) for label, name, _ in expected]
    for roi, (_, _, mask) in zip(rois, expected):
        np.testing.assert_array_equal(roi.mask, mask)


def test_labels_keep_their_values_and_neutral_names(tmp_path):
    file = write_nifti(tmp_path / "Quibblewick" / "Zebulon.nii.gz", LABELS)
    expected = [(label, f"ROI {label}", label == LABELS) for label in (3, 17, 200)]
    assert_rois_equal(readers.read_rois(file, STUDY, note=pytest.fail), expected)
    assert_rois_equal(readers.read_rois(file, STUDY, ["200", 3]), expected[::-2])
    with pytest.raises(MissingValueError, match="no label 1"):
        readers.read_rois(file, STUDY, [3, 1])


@pytest.mark.parametrize(
    ("stem", "expected"),
    [
        ("lesion_2", "lesion 2"),
        ("Quibblewick_Zebulon_Left-Kidney", "Left Kidney"),
        ("MRN73914682tumor1", "tumor1"),
        ("tumour_19_04_1937", "tumour"),
        ("Quibblewick_Zebulon", "Mask 2"),
        ("Wright_Massé", "Mask 2"),
        (os.fsdecode(b"m\xfcller"), "Mask 2"),
    ],
)
def test_several_files_are_named_by_anatomical_words_only(tmp_path, stem, expected):
    files = [write_nifti(tmp_path / f"{name}.nii.gz", BYTES) for name in ("node", stem)]
    assert_rois_equal(readers.read_rois(files, STUDY), [(1, "node", MASK), (1, expected, MASK)])


def test_equal_names_are_numbered_and_selected_in_any_case(tmp_path):
    for name in ("a/lesion.nii.gz", "b/lesion.nii"):
        write_nifti(tmp_path / name, BYTES)
    expected = [(1, "lesion", MASK), (1, "lesion (2)", MASK)]
    assert_rois_equal(readers.read_rois(tmp_path, STUDY), expected)
    assert_rois_equal(readers.read_rois(tmp_path, STUDY, "Lesion"), expected[:1])


def test_binary_layers_are_labelled_by_position(tmp_path):
    file = write_nifti(tmp_path / "m.nii", np.stack([BYTES, 0 * BYTES, 1 - BYTES], axis=-1))
    assert_rois_equal(readers.read_rois(file, STUDY), [(1, "ROI 1", MASK), (3, "ROI 3", ~MASK)])


def test_slicer_segments_by_name_and_value(tmp_path):
    segments = [("Tumeur é", 0, 3), ("Gland", 1, 3), ("Node", 0, 200), ("Unused", 0, 9)]
    lines = [
        f"Segment{index}_{key}:={value}\n"
        for index, segment in enumerate(segments)
        for key, value in zip(["Name", "Layer", "LabelValue"], segment)
    ]
    header = {
        "space": "right-anterior-superior",
        "space directions": np.vstack([np.full(3, np.nan), AFFINE[:3, :3].T]),
        "space origin": AFFINE[:3, 3],
    }
    file, diagnostics = tmp_path / "m.seg.nrrd", []
    nrrd.write(str(file), np.stack([LABELS, 3 * BYTES]), header)
    file.write_bytes(file.read_bytes().replace(b"\n\n", f"\n{''.join(lines)}\n".encode(), 1))
    expected = [(3, "Tumeur é", LABELS == 3), (3, "Gland", MASK), (200, "Node", LABELS == 200)]
    assert_rois_equal(readers.read_rois(file, STUDY, note=diagnostics.append), expected)
    assert get_codes(diagnostics) == ["roi_excluded"]
    assert_rois_equal(readers.read_rois(file, STUDY, ["gland", 200]), expected[1:])
    with pytest.raises(MissingValueError, match="Gland"):
        readers.read_mask(file, STUDY, 3)
    with pytest.raises(InputError, match=r"Label 9 .* is empty"):
        readers.read_rois(file, STUDY, "Unused")
    assert "Node, 4 voxels" in readers.describe(file)


@pytest.mark.parametrize(
    "values", [T1_S, SIGNAL[..., 0], np.where(MASK, 1.2, 1.45)], ids=["T1", "signal", "two T1s"]
)
def test_roi_saved_with_measured_values(tmp_path, values):
    file = write_nifti(tmp_path / "m.nii", values * (LABELS == 3))
    assert_rois_equal(readers.read_rois(file, STUDY), [(1, "ROI 1", LABELS == 3)])


def test_roi_between_voxel_centres_keeps_its_nearest_voxel(tmp_path):
    fine, diagnostics = np.zeros((32, 28, 12), np.uint8), []
    fine[8, 12, 4] = 1
    file = write_nifti(tmp_path / "m.nii", fine, AFFINE @ from_matvec(np.eye(3) / 4, [-0.375] * 3))
    assert np.argwhere(readers.read_mask(file, STUDY, note=diagnostics.append)).tolist() == [[2, 3, 1]]
    assert "to 0.012 mL" in diagnostics[-1] and diagnostics[-1].severity == "warning"


def test_wrong_origin_is_explained_and_voxel_alignment_undoes_it(tmp_path):
    file, diagnostics = write_nifti(tmp_path / "m.nii", np.ones_like(BYTES), shift_affine([2, 0, 0])), []
    assert readers.read_mask(file, STUDY, note=diagnostics.append).mean() == 0.75
    assert get_codes(diagnostics) == ["origin_differs", "roi_partly_outside"]
    assert "3 mm" in diagnostics[0] and "75% lies inside" in diagnostics[1]
    assert readers.read_mask(file, STUDY, note=pytest.fail, alignment="voxel").all()


def test_mask_of_another_size_is_reported(tmp_path):
    file, diagnostics = write_nifti(tmp_path / "m.nii", BYTES[:5]), []
    readers.read_mask(file, STUDY, note=diagnostics.append)
    assert "5 x 7 x 3 and the scan 8 x 7 x 3" in diagnostics[0]
    with pytest.raises(InputError, match="voxel for voxel"):
        readers.read_mask(file, STUDY, alignment="voxel")


def test_pipeline_reads_every_roi_with_its_alignment(tmp_path):
    file = write_nifti(tmp_path / "m.nii", LABELS, shift_affine([50, 0, 0]))
    series = nib.Nifti1Image(SIGNAL, AFFINE)
    rois = Analysis(series=series, mask=file, mask_label="200,17", alignment="voxel").given_rois
    assert [(roi.label, roi.mask.sum()) for roi in rois] == [(200, 4), (17, 1)]


@pytest.mark.parametrize("kind", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_dicom_seg_written_by_highdicom(tmp_path, kind):
    tags = {"FrameOfReferenceUID": FRAME_UID, "PatientSex": "O", "StudyID": "1", "StudyTime": "120000"}
    files = save_images(tmp_path, create_slices(SIGNAL[..., :1], AFFINE, [0], **tags))
    masks = {"Lesion": LABELS == 3, "Node": LABELS == 200 if kind == "LABELMAP" else MASK}
    descriptions = [
        hd.seg.SegmentDescription(number, name, codes.SCT.Tissue, codes.SCT.Tissue, "MANUAL")
        for number, name in enumerate(masks, 1)
    ]
    pixels = np.stack([mask.T for mask in masks.values()], axis=-1)
    hd.seg.Segmentation(
        list(map(dcmread, files)), pixels, kind, descriptions, hd.UID(), 9, hd.UID(), 1, "a", "b", "c", "d"
    ).save_as(tmp_path / "seg.dcm")
    expected = [(number, name, mask) for number, (name, mask) in enumerate(masks.items(), 1)]
    assert_rois_equal(readers.read_rois(tmp_path / "seg.dcm", STUDY, note=pytest.fail), expected)
    assert "Lesion, 24 voxels, 0.288 mL" in readers.describe(tmp_path / "seg.dcm")
    assert_frame_of_reference_is_compared(tmp_path / "seg.dcm", masks["Lesion"])


def read_dicom_study(directory, frame_uid):
    save_images(directory, create_slices(SIGNAL, AFFINE, TIMES_S, FrameOfReferenceUID=frame_uid))
    return readers.read_study(directory)


def assert_frame_of_reference_is_compared(file, expected):
    same, other = (read_dicom_study(file.with_name(uid), uid) for uid in (FRAME_UID, f"{STUDY_UID}.98"))
    np.testing.assert_array_equal(readers.read_mask(file, same, 1), expected)
    with pytest.raises(InputError, match="another DICOM frame of reference"):
        readers.read_rois(file, other)
    np.testing.assert_array_equal(readers.read_mask(file, other, 1, alignment="coordinates"), expected)


def test_frame_of_reference_of_rtstruct(tmp_path):
    file = write_structure_set(tmp_path, {(1, "Box"): [create_rectangle(1, 3, 1, 4, z) for z in (0, 2)]})
    assert_frame_of_reference_is_compared(file, LABELS == 3)


def test_frame_of_reference_of_dicom_mask_and_map(tmp_path):
    for name, values in {"mask": BYTES, "b1": 95 + 10 * BYTES}.items():
        images = create_slices(values[..., None].astype("u2"), AFFINE, [0], FrameOfReferenceUID=FRAME_UID)
        save_images(tmp_path / name, images)
    assert_frame_of_reference_is_compared(tmp_path / "mask", MASK)
    diagnostics = []
    readers.read_b1_map(tmp_path / "b1", read_dicom_study(tmp_path / "scan", "1.2.3"), diagnostics.append)
    assert get_codes(diagnostics) == ["frame_of_reference_differs"]


def write_structure_set(directory, structures, affine=AFFINE):
    """Write {(number, name): [polygons in voxel indices]} as RTSTRUCT."""

    def create_contour(polygon):
        points = apply_affine(RAS_TO_LPS @ affine, np.array(polygon, float))
        kind = "CLOSED_PLANAR" if len(points) > 1 else "POINT"
        return create_dataset(
            ContourGeometricType=kind, ContourData=[f"{value:.4f}" for value in points.ravel()]
        )

    dataset = create_dataset(
        SOPClassUID=uid.RTStructureSetStorage,
        SOPInstanceUID=uid.generate_uid(),
        Modality="RTSTRUCT",
        StructureSetROISequence=[
            create_dataset(ROINumber=number, ROIName=name, ReferencedFrameOfReferenceUID=FRAME_UID)
            for number, name in structures
        ],
        ROIContourSequence=[
            create_dataset(ReferencedROINumber=number, ContourSequence=list(map(create_contour, polygons)))
            for (number, _), polygons in reversed(structures.items())
        ],
    )
    return save_images(directory, dataset, uid.ImplicitVRLittleEndian)[0]


def create_rectangle(x0, x1, y0, y1, z):
    return [(x0, y0, z), (x1, y0, z), (x1, y1, z), (x0, y1, z)]


@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 0, 1)])
def test_rtstruct_with_hole_traced_outline_and_tiny_contour(tmp_path, axes):
    structures = {
        (4, "Ring"): [create_rectangle(0.5, 5.5, 0.5, 5.5, 1), create_rectangle(2.5, 3.5, 1.5, 3.5, 1)],
        (7, "Traced"): [create_rectangle(1, 3, 1, 4, z) for z in (0, 2)],
        (8, "Tiny"): [create_rectangle(0.1, 0.3, 6.1, 6.3, 0)],
        (9, "Marker"): [[(1, 1, 1)]],
    }
    ring = np.zeros(STUDY.shape, bool)
    ring[1:6, 1:6, 1], ring[3, 2:4, 1] = True, False
    expected = [(4, "Ring", ring), (7, "Traced", LABELS == 3), (8, "Tiny", LABELS == 17)]
    study = Study(SIGNAL.transpose(*axes, 3), AFFINE[:, [*axes, 3]])
    file = write_structure_set(tmp_path, structures)
    assert_rois_equal(
        readers.read_rois(file, study), [(n, name, mask.transpose(axes)) for n, name, mask in expected]
    )
    assert "Traced" in readers.describe(file)


def test_rtstruct_drawn_on_oblique_series_matches_sphere(tmp_path):
    study = Study(np.zeros((40, 40, 20, 2)), from_matvec(np.diag([1.2, 1.2, 2.4]), [-24, -24, -24]))
    angles = np.linspace(0, 2 * np.pi, 60, endpoint=False)
    circles = [
        np.column_stack([radius * np.cos(angles), radius * np.sin(angles), np.full(60, z)])
        for z in np.arange(-13.5, 15, 3)
        for radius in [np.sqrt(15**2 - z**2)]
    ]
    rotation = from_matvec(AFFINE[:3, :3] / STUDY.voxel_mm, [0, 0, 0])
    mask = readers.read_mask(write_structure_set(tmp_path, {(1, "Ball"): circles}, rotation), study)
    sphere = np.linalg.norm(apply_affine(study.affine, np.indices(study.shape).T), axis=-1).T < 15
    assert 2 * (mask & sphere).sum() / (mask.sum() + sphere.sum()) > 0.95  # the slabs are 3 mm steps
    assert mask.sum() == pytest.approx(sphere.sum(), rel=0.02)


@given(st.integers(0, 10_000))
def test_polygon_fill_matches_half_plane_test(seed):
    hull = ConvexHull(np.random.default_rng(seed).uniform(0.5, 18.5, (9, 2)))
    pixels = np.indices((20, 20)).transpose(1, 2, 0)
    expected = (pixels @ hull.equations[:, :2].T + hull.equations[:, 2] < 0).all(axis=-1)
    np.testing.assert_array_equal(_fill_polygon(hull.points[hull.vertices], (20, 20)), expected)


def test_rtstruct_drawn_on_thicker_slices_leaves_no_gaps(tmp_path):
    file = write_structure_set(
        tmp_path, {(1, "Box"): [create_rectangle(1.5, 5.5, 1.5, 4.5, z) for z in (2, 5, 8)]}
    )
    expected = np.zeros((8, 7, 12), bool)
    expected[2:6, 2:5, 1:10] = True
    np.testing.assert_array_equal(readers.read_mask(file, Study(np.zeros((8, 7, 12, 2)), AFFINE)), expected)
