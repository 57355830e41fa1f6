import os
import zipfile
from pathlib import Path

import nibabel as nib
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st

from dcelib import datasets, readers
from dcelib._utils.files import translate_read_errors
from dcelib.errors import InputError
from dcelib.readers import archives
from tests.readers.dicom_writer import create_enhanced, create_slices, save_images
from tests.readers.scans import AFFINE, SIGNAL, TIMES_S, get_codes, write_nifti

NIBABEL_DATA = Path(nib.__file__).parent / "tests" / "data"
EVEN = 5.0 * np.arange(6)


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.hdr", "A.NII"])
@pytest.mark.parametrize(("stored", "held"), [("i2", "i2"), ("f4", "f4"), ("f8", "f4"), ("c8", "f4")])
def test_values_geometry_and_type(tmp_path, name, stored, held):
    study = readers.read_study(write_nifti(tmp_path / name, SIGNAL.astype(stored)))
    np.testing.assert_array_equal(study.signal, SIGNAL)
    np.testing.assert_allclose(study.affine, AFFINE, atol=1e-5)
    assert study.signal.dtype == held and study.oriented and not study.warnings


def test_scaled_big_endian_image_of_many_chunks_matches_nibabel(tmp_path):
    values = np.random.default_rng(0).normal(500, 90, (61, 59, 11, 7))
    nib.save(
        nib.Nifti1Image(values, AFFINE, nib.Nifti1Header(endianness=">"), dtype="i2"), tmp_path / "a.nii.gz"
    )
    expected = nib.load(tmp_path / "a.nii.gz").get_fdata()
    np.testing.assert_allclose(readers.read_study(tmp_path / "a.nii.gz").signal, expected, rtol=1e-6)


def test_denormal_analyze_scale_is_ignored(tmp_path):
    nib.save(nib.AnalyzeImage(SIGNAL.astype("i2"), None), tmp_path / "a.hdr")
    header = nib.load(tmp_path / "a.hdr").header
    header["scl_slope"] = 1.4e-45
    (tmp_path / "a.hdr").write_bytes(header.binaryblock)
    study = readers.read_study(tmp_path / "a.hdr")
    np.testing.assert_array_equal(study.signal, SIGNAL)
    assert not study.oriented


@pytest.mark.parametrize(
    ("step", "unit", "sidecar", "times_s", "tr_ms"),
    [
        (5, "sec", {}, EVEN, None),
        (5000, "msec", {}, EVEN, None),
        (5000, "sec", {}, EVEN, None),
        (5, "unknown", {"RepetitionTime": 0.004}, EVEN, 4),
        (1, "unknown", {"RepetitionTime": 5, "RepetitionTimeExcitation": 0.004}, EVEN, 4),
        (0.004, "sec", {"RepetitionTime": 0.004, "FrameTimesStart": list(TIMES_S)}, TIMES_S, 4),
        (5, "sec", {"VolumeTiming": list(TIMES_S + 9), "RepetitionTimeExcitation": 4}, TIMES_S, 4),
        (1, "unknown", {}, None, None),
        (1, "sec", {}, None, None),
        (0, "sec", {}, None, None),
        (4, "msec", {}, None, None),
        (4, "unknown", {"RepetitionTime": 0.004}, None, 4),
        (0.004, "sec", {"RepetitionTime": 0.004}, None, 4),
        (5, "sec", {"RepetitionTime": 7}, None, None),
        (5, "sec", {"VolumeTiming": [0, 5]}, None, None),
    ],
)
def test_timing_is_correct_or_none(tmp_path, step, unit, sidecar, times_s, tr_ms):
    study = readers.read_study(write_nifti(tmp_path / "a.nii.gz", step=step, unit=unit, **sidecar))
    np.testing.assert_equal(study.times_s, times_s)
    assert study.stated.get("tr_ms") == tr_ms


def test_volumes_in_natural_order_beside_other_images(tmp_path):
    for frame, number in enumerate(range(7, 13)):
        write_nifti(
            tmp_path / f"sub01_{number}.nii",
            (SIGNAL[..., frame] + 0.5 * frame).astype("f4" if frame else "i2"),
        )
    for name in ("mask.nii", "sub01_9_ph.nii", "scout.nii"):
        write_nifti(tmp_path / name, SIGNAL[:2, ..., 0])
    study = readers.read_study(tmp_path)
    np.testing.assert_array_equal(study.signal, SIGNAL + 0.5 * np.arange(6))
    assert study.times_s is None and get_codes(study) == ["files_excluded"]


def test_volumes_are_sorted_by_time_across_midnight(tmp_path):
    clocks = ["23:59:50", "23:59:54.25", "23:59:58.5", "0:0:3", "00:00:08.5", "00:00:15"]
    for frame, name in enumerate([3, 1, 5, 0, 2, 4]):
        write_nifti(tmp_path / f"{name}.nii", SIGNAL[..., frame], AcquisitionTime=clocks[frame], FlipAngle=12)
    study = readers.read_study(tmp_path)
    np.testing.assert_array_equal(study.signal, SIGNAL)
    np.testing.assert_array_equal(study.times_s, TIMES_S)
    assert study.stated == {"flip": 12}


@pytest.mark.parametrize(
    ("name", "data", "affine", "message"),
    [
        ("dyn_6.nii", SIGNAL[1:, ..., 0], AFFINE, "dyn_6.nii is 7 x 7 x 3"),
        ("dyn_6.nii", SIGNAL[..., 0], np.eye(4), "dyn_6.nii lies elsewhere"),
        ("pre.nii", SIGNAL[..., 0], AFFINE, "several name patterns"),
    ],
)
def test_inconsistent_volumes_are_refused(tmp_path, name, data, affine, message):
    for frame in range(6):
        write_nifti(tmp_path / f"dyn_{frame}.nii", SIGNAL[..., frame])
    write_nifti(tmp_path / name, data, affine)
    with pytest.raises(InputError, match=message):
        readers.read_study(tmp_path)


def test_raw_values_that_resemble_a_dicom_tag(tmp_path):
    for frame in range(3):
        write_nifti(tmp_path / f"{frame}.hdr", np.full((4, 4, 2), 8, np.int16))
    assert readers.read_study(tmp_path).signal.shape == (4, 4, 2, 3)


def test_numbering_gap_is_reported(tmp_path):
    for frame in (0, 1, 2, 4, 5):
        write_nifti(tmp_path / f"dyn_{frame}.nii", SIGNAL[..., frame])
    assert "after frame 2" in readers.read_study(tmp_path).warnings[0]


@pytest.mark.parametrize("name", ["phantom_varscale.PAR", "phantom_varscale.REC"])
def test_parrec(name):
    study = readers.read_study(NIBABEL_DATA / name)
    expected = nib.load(NIBABEL_DATA / name, scaling="fp")
    np.testing.assert_allclose(study.signal, expected.get_fdata(), rtol=1e-6, atol=0.01)
    assert study.times_s.tolist() == [0, 2, 4] and study.stated == {"flip": 90}


def test_nrrd_with_its_frames_first(tmp_path):
    lps = np.diag([-1, -1, 1, 1]) @ AFFINE
    directions = np.vstack([np.full(3, np.nan), lps[:3, :3].T])
    header = {"space": "left-posterior-superior", "space directions": directions, "space origin": lps[:3, 3]}
    nrrd.write(str(tmp_path / "a.nrrd"), np.moveaxis(SIGNAL, 3, 0), header)
    study = readers.read_study(tmp_path / "a.nrrd")
    np.testing.assert_array_equal(study.signal, SIGNAL)
    np.testing.assert_allclose(study.affine, AFFINE)


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
@pytest.mark.parametrize("kept", [0, 100, -400])
def test_truncated_image_is_named(tmp_path, name, kept):
    file = write_nifti(tmp_path / name)
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(InputError, match=f"{name} is damaged"):
        readers.read_study(file)


def test_wrong_inputs_name_the_cause(tmp_path):
    (tmp_path / "empty").mkdir()
    write_nifti(tmp_path / "volume.nii", SIGNAL[..., 0])
    write_nifti(tmp_path / "echoes.nii", np.stack([SIGNAL, SIGNAL], axis=-1))
    write_nifti(tmp_path / "odd.nii", FlipAngle="steep")
    causes = {
        "absent.nii": "absent.nii does not exist",
        "empty": "no images",
        "volume.nii": "one volume",
        "echoes.nii": "one echo",
        "odd.nii": "sidecar",
    }
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            readers.read_study(tmp_path / name)


def test_signal_declared_as_concentration_is_refused():
    uptake = np.random.default_rng(0).random((9, 9, 2, 1)) * np.clip(np.arange(30) - 4, 0, 8) / 8
    readers.check_concentration(uptake + np.random.default_rng(1).normal(0, 0.02, uptake.shape))
    for scale in (1, 400):
        with pytest.raises(InputError, match="looks like signal"):
            readers.check_concentration(scale * (1 + uptake))


def test_liver_scan(real_data):
    study = datasets.load("liver")
    tenth = np.fromfile(real_data / "liver/dynamic/dyn_10.img", np.int16)
    np.testing.assert_array_equal(study.signal[..., 9].ravel("F"), tenth)
    assert np.diff(study.times_s) == pytest.approx(4.98, abs=0.1)
    assert (study.stated["tr_ms"], study.stated["flip"], study.tumour.sum()) == (4, 20, 294)
    assert study.vfa.flips.tolist() == [2, 10, 20] and not study.warnings


def create_itk_image(data, is_vector=False):
    """Return `data` (x, y, ...) on the first axes of AFFINE; a fourth axis has a spacing of 5."""
    image = sitk.GetImageFromArray(np.moveaxis(data.T, 0, -1) if is_vector else data.T, isVector=is_vector)
    count = image.GetDimension()
    lps = np.diag([-1, -1, 1, 1]) @ AFFINE
    steps = np.diag([1.5, 2, 4, 5])
    if count > 2:
        steps[:3, :3] = lps[:3, :3]
    spacing = np.linalg.norm(steps, axis=0)
    image.SetSpacing(spacing[:count])
    image.SetDirection((steps / spacing)[:count, :count].ravel())
    image.SetOrigin(lps[:count, 3])
    return image


@pytest.mark.parametrize("suffix", [".nrrd", ".nhdr", ".mha", ".mhd"])
@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize("is_vector", [False, True])
def test_images_written_by_itk(tmp_path, suffix, is_compressed, is_vector):
    file = tmp_path / f"a{suffix}"
    for dtype in ("u2", "i4", "i8", "f8"):
        sitk.WriteImage(create_itk_image(SIGNAL.astype(dtype), is_vector), file, is_compressed)
        study = readers.read_study(file)
        np.testing.assert_array_equal(study.signal, SIGNAL)
        np.testing.assert_allclose(study.affine, AFFINE, atol=1e-5)
    assert study.oriented and readers.list_input_files(file) == sorted(tmp_path.iterdir())
    flat = SIGNAL[:, :, 0] if is_vector else SIGNAL[:, :, 0, 0]
    sitk.WriteImage(create_itk_image(flat, is_vector), file, is_compressed)
    np.testing.assert_array_equal(readers.read_array(file), flat.reshape(8, 7, 1, -1))
    assert "1.5 x 2 x 1 mm" in readers.describe(file)


@pytest.mark.parametrize(
    ("axis", "header", "times_s"),
    [
        (3, {"spacings": [2, 2, 5, np.nan]}, None),
        (0, {"spacings": [np.nan, 2, 2, 5]}, None),
        (0, {"spacings": [np.nan, 2, 2, 5], "kinds": ["list", "space", "space", "space"]}, None),
        (
            0,
            {"spacings": [5000, 0.2, 0.2, 0.5], "units": ["ms", "cm", "cm", "cm"], "encoding": "ascii"},
            EVEN,
        ),
        (
            3,
            {
                "space": "right-anterior-superior-time",
                "space directions": np.diag([0.002, 0.002, 0.005, 5]),
                "space units": ["m", "m", "m", "s"],
                "encoding": "bzip2",
            },
            EVEN,
        ),
    ],
)
def test_nrrd_spacings_kinds_and_units(tmp_path, axis, header, times_s):
    nrrd.write(str(tmp_path / "a.nrrd"), np.moveaxis(SIGNAL, 3, axis), header)
    study = readers.read_study(tmp_path / "a.nrrd")
    np.testing.assert_array_equal(study.signal, SIGNAL)
    np.testing.assert_allclose(study.voxel_mm, [2, 2, 5])
    np.testing.assert_equal(study.times_s, times_s)
    assert study.oriented == ("space" in header)


MULTIVOLUME = "MultiVolume.FrameIdentifyingDICOMTagName:={}\nMultiVolume.FrameLabels:={}\nspace:=RAS\n"
MILLISECONDS = ",".join(str((86_390_000 + 1000 * time_s) % 86_400_000) for time_s in TIMES_S)


@pytest.mark.parametrize(
    ("axis", "lines", "times_s"),
    [
        (0, MULTIVOLUME.format("AcquisitionTime", MILLISECONDS + ","), TIMES_S),
        (0, MULTIVOLUME.format("TemporalPositionIdentifier", "1,2,3,4,5,6"), None),
        (3, 'labels: "" "" "" "time"\naxis 3 index values:=0 4.25 8.5 13 18.5 25\n', TIMES_S),
        (0, 'labels: "time" "" "" ""\nunits: "s" "" "" ""\naxis 0 index values:=0 1 2 3 4 5\n', None),
        (0, 'labels: "frame" "" "" ""\naxis 0 index values:=0 2 4 6 8 10\n', None),
    ],
)
def test_slicer_multivolumes_and_sequences(tmp_path, axis, lines, times_s):
    file = tmp_path / "a.seq.nrrd"
    header = {"space": "RAS", "space directions": np.insert(AFFINE[:3, :3].T, axis, np.nan, axis=0)}
    nrrd.write(str(file), np.moveaxis(SIGNAL, 3, axis), header)
    lines += "MultiVolume.DICOM.FlipAngle:=15.0\nMultiVolume.DICOM.RepetitionTime:=3.776\n"
    file.write_bytes(file.read_bytes().replace(b"\n\n", f"\n{lines}\n".encode(), 1))
    study = readers.read_study(file)
    np.testing.assert_array_equal(study.signal, SIGNAL)
    np.testing.assert_equal(study.times_s, times_s)
    assert study.stated == {"tr_ms": 3.776, "flip": 15}


@pytest.mark.parametrize("name", ["a.nii", "a.nrrd", "a.mha"])
def test_incomplete_last_frame_of_single_file(tmp_path, name):
    sitk.WriteImage(create_itk_image(SIGNAL), tmp_path / name)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-101])
    study = readers.read_study(tmp_path / name)
    np.testing.assert_array_equal(study.signal, SIGNAL[..., :5])
    assert get_codes(study) == ["incomplete_last_frame"]


def test_zero_filled_last_frame_keeps_stated_times(tmp_path):
    padded = SIGNAL.copy()
    padded[:, :, 1:, -1] = 0
    study = readers.read_study(write_nifti(tmp_path / "a.nii", padded, VolumeTiming=list(TIMES_S)))
    assert study.times_s.tolist() == TIMES_S[:5].tolist() and get_codes(study) == ["incomplete_last_frame"]


def test_truncated_file_keeps_sidecar_times(tmp_path):
    file = write_nifti(tmp_path / "a.nii", VolumeTiming=list(TIMES_S), FlipAngle=[9] * 6)
    file.write_bytes(file.read_bytes()[:-101])
    study = readers.read_study(file)
    assert study.times_s.tolist() == TIMES_S[:5].tolist() and study.stated == {"flip": 9}


@pytest.mark.parametrize("has_sidecars", [False, True])
def test_incomplete_last_volume_in_directory(tmp_path, has_sidecars):
    for frame in range(6):
        sidecar = {"AcquisitionTime": f"10:0{frame}:00"} if has_sidecars else {}
        write_nifti(tmp_path / f"dyn_{frame}.nii", SIGNAL[:, :, : 3 if frame < 5 else 2, frame], **sidecar)
    study = readers.read_study(tmp_path)
    np.testing.assert_array_equal(study.signal, SIGNAL[..., :5])
    assert get_codes(study) == ["incomplete_last_frame"]


def test_aborted_parrec(tmp_path):
    source = NIBABEL_DATA / "phantom_varscale.PAR"
    expected, lines = readers.read_study(source).signal[..., :2], source.read_text().splitlines()
    last_row = max(index for index, line in enumerate(lines) if line.strip()[:1].isdigit())
    for header in (lines, lines[: last_row - 1] + lines[last_row + 1 :]):
        (tmp_path / "a.PAR").write_text("\n".join(header))
        (tmp_path / "a.REC").write_bytes(source.with_suffix(".REC").read_bytes()[: -2 * 64 * 64 * 2])
        study = readers.read_study(tmp_path / "a.PAR")
        np.testing.assert_array_equal(study.signal, expected)
        assert "incomplete_last_frame" in get_codes(study)


@pytest.mark.parametrize(
    ("start", "is_trusted"), [("23:59:31", False), ("23:50:00", True), ("23:59:50", True)]
)
def test_converter_interval_that_ends_at_midnight_is_not_trusted(tmp_path, start, is_trusted):
    study = readers.read_study(write_nifti(tmp_path / "a.nii", RepetitionTime=5, AcquisitionTime=start))
    assert (study.times_s is not None) == is_trusted != ("midnight" in study.sources["times_s"])


def test_default_affine_is_not_an_orientation(tmp_path):
    assert not readers.read_study(write_nifti(tmp_path / "a.nii", affine=np.eye(4))).oriented


@pytest.mark.parametrize("name", ["~a.nii", os.fsdecode(b"m\xfcller.nii.gz"), "a [1].v2.hdr"])
def test_unusual_file_names(tmp_path, name):
    np.testing.assert_array_equal(readers.read_study(write_nifti(tmp_path / name)).signal, SIGNAL)
    assert readers.list_input_files(tmp_path / name) == sorted(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["a.mat", "a.tif", "a.tar.gz"])
def test_unsupported_format_is_not_reported_as_damaged(tmp_path, name):
    (tmp_path / name).write_bytes(b"II*" + bytes(300))
    with pytest.raises(InputError, match="not in a supported format"):
        readers.read_study(tmp_path / name)


def test_bug_in_reader_is_not_reported_as_damage():
    with pytest.raises(AttributeError), translate_read_errors("a.nii"):
        readers.series.create_study(None, [])


def test_zip_entries_stay_inside_extraction_directory(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "tmp"))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("../a.nii", write_nifti(tmp_path / "source.nii").read_bytes())
    np.testing.assert_array_equal(readers.read_study(tmp_path / "a.zip").signal, SIGNAL)
    assert not list((tmp_path / "tmp").iterdir())


def test_zip_header_cannot_refer_to_outside_file(tmp_path):
    nrrd.write(str(tmp_path / "a.nhdr"), SIGNAL, {"encoding": "raw"}, relative_data_path=False)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(tmp_path / "a.nhdr", "a.nhdr")
    with pytest.raises(InputError, match="outside the archive"):
        readers.read_study(tmp_path / "a.zip")


@pytest.mark.parametrize("limit", ["MAX_EXTRACTED_BYTES", "MAX_FILE_COUNT", None])
def test_zip_errors_name_the_archive(tmp_path, monkeypatch, limit):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("b.nii", "no header")
    if limit:
        monkeypatch.setattr(archives, limit, 0)
    with pytest.raises(
        InputError, match="a.zip holds .* beyond the limit" if limit else "a.zip.b.nii is damaged"
    ):
        readers.read_study(tmp_path / "a.zip")


@pytest.fixture(scope="module", params=["a.nii", "a.nrrd", "a.mha", "a.dcm"])
def valid_file(request, tmp_path_factory):
    file = tmp_path_factory.mktemp("valid") / request.param
    if file.suffix == ".dcm":
        return save_images(file.parent, create_enhanced(create_slices(SIGNAL, AFFINE, TIMES_S)))[0].rename(
            file
        )
    sitk.WriteImage(create_itk_image(SIGNAL), file)
    return file


@settings(max_examples=60)
@given(st.randoms(use_true_random=False))
def test_corrupted_header_gives_study_or_input_error(valid_file, random):
    content = bytearray(valid_file.read_bytes())
    for _ in range(2):
        content[random.randrange(len(content) - SIGNAL.nbytes)] = random.choice(b"\0\xff 019-.x\n")
    file = valid_file.with_stem("corrupted")
    file.write_bytes(content)
    try:
        assert readers.read_study(file).signal.ndim == 4
    except InputError as error:
        assert "corrupted" in error.message or "series" in error.message


def test_describe_mask_and_map(tmp_path):
    mask = write_nifti(tmp_path / "mask.nii", np.uint8(7) * (np.indices((8, 7, 3))[2] == 1))
    assert "Label 7      56 voxels, 0.672 mL" in readers.describe(mask)
    text = readers.describe(write_nifti(tmp_path / "t1.nii", np.linspace(1, 2, 168).reshape(8, 7, 3)))
    assert "1 to 2, median 1.5" in text and "Label" not in text


@pytest.mark.parametrize(("duration_s", "codes"), [(5, []), (31, []), (15, ["frame_time_uncertain"])])
def test_interval_is_checked_against_acquisition_duration(tmp_path, duration_s, codes):
    file = write_nifti(tmp_path / "a.nii", RepetitionTime=5, AcquisitionDuration=duration_s)
    assert get_codes(readers.read_study(file)) == codes


def test_complex_nrrd_is_read_as_magnitude(tmp_path):
    sitk.WriteImage(create_itk_image(np.complex64(SIGNAL * (0.6 + 0.8j))), tmp_path / "a.nrrd")
    np.testing.assert_allclose(readers.read_study(tmp_path / "a.nrrd").signal, SIGNAL, rtol=1e-6)


@pytest.mark.parametrize(("saved", "renamed"), [("a.nii", "b.nii.gz"), ("a.nii.gz", "b.nii")])
def test_wrong_gzip_extension_is_not_reported_as_damaged(tmp_path, saved, renamed):
    with pytest.raises(InputError, match="its name"):
        readers.read_study(write_nifti(tmp_path / saved).rename(tmp_path / renamed))
