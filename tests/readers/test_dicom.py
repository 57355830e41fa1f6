import gzip
import zipfile
from pathlib import Path

import gdcm
import imagecodecs
import nibabel as nib
import numpy as np
import pytest
from pydicom import dcmread, uid
from pydicom.data import get_testdata_file
from pydicom.encaps import encapsulate

from dcelib import readers
from dcelib.errors import InputError, MissingValueError
from dcelib.readers.registry import read_stack
from dcelib.readers.stack import ReadRequest
from tests.readers.dicom_writer import (
    NOON_S,
    STUDY_UID,
    create_enhanced,
    create_slices,
    flatten_images,
    format_time,
    get_philips_block,
    save_images,
)
from tests.readers.scans import AFFINE, SIGNAL, TIMES_S, get_codes, run_dcm2niix, write_nifti

ONE_VOLUME = SIGNAL[..., :1] + 1


def create_scan(vendor="siemens", signal=SIGNAL, times_s=TIMES_S, **options):
    return create_slices(signal, AFFINE, times_s, vendor, **options)


def save_and_read(directory, *images, number=None, **options):
    save_images(directory, images, **options)
    return readers.read_study(directory, number)


def assert_matches_source(study, signal=SIGNAL):
    np.testing.assert_allclose(study.signal, signal, rtol=1e-6)
    np.testing.assert_allclose(study.affine, AFFINE, atol=1e-4)
    np.testing.assert_allclose(study.times_s, TIMES_S, atol=1e-5)
    assert study.stated == {"tr_ms": 4.5, "flip": 15}


@pytest.mark.parametrize("start_s", [NOON_S, 86_390])
@pytest.mark.parametrize(
    ("vendor", "source"),
    [
        ("siemens", "AcquisitionTime of series 5"),
        ("per_frame", "AcquisitionTime of series 5 to 10"),
        ("ge", "TriggerTime"),
        ("philips", "PhilipsDynamicTime"),
    ],
)
def test_vendor_layouts_with_shuffled_names_and_numbers(tmp_path, vendor, source, start_s):
    images = flatten_images(create_scan(vendor, start_s=start_s))
    for image, number in zip(images, np.random.default_rng(1).permutation(len(images))):
        image.InstanceNumber = int(number) + 1
    study = save_and_read(tmp_path, images)
    assert_matches_source(study)
    assert source in study.sources["times_s"]
    assert study.signal.dtype == np.uint16 and not study.warnings


@pytest.mark.parametrize("layout", ["one file", "slice by slice", "a file for each frame"])
def test_enhanced(tmp_path, layout):
    frames = create_scan(start_s=86_390)
    files = {"one file": [frames], "slice by slice": [list(zip(*frames))[::-1]]}.get(layout, frames)
    assert_matches_source(save_and_read(tmp_path, [create_enhanced(part) for part in files]))


@pytest.mark.parametrize(
    "syntax", [uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian, uid.RLELossless]
)
def test_transfer_syntaxes(tmp_path, syntax):
    assert_matches_source(save_and_read(tmp_path / "classic", create_scan("philips"), syntax=syntax))
    (file,) = save_images(tmp_path / "enhanced", create_enhanced(create_scan()), syntax)
    assert_matches_source(readers.read_study(file))


@pytest.mark.parametrize("name", ["jp2klossless", "jpeg_ls_lossless", "bigendian"])
def test_files_encoded_by_other_software(tmp_path, name):
    image = dcmread(get_testdata_file(f"MR_small_{name}.dcm"))
    for frame in range(4):
        image.AcquisitionTime = format_time(NOON_S + 7 * frame)
        image.save_as(tmp_path / f"{frame}.dcm")
    plain = dcmread(get_testdata_file("MR_small.dcm")).pixel_array
    np.testing.assert_array_equal(readers.read_study(tmp_path).signal[:, :, 0, 3], plain.T)


def test_lossless_jpeg_as_archives_store_it(tmp_path):
    for file in map(str, save_images(tmp_path, create_scan())):
        reader, change, writer = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax(), gdcm.ImageWriter()
        reader.SetFileName(file)
        assert reader.Read()
        change.SetTransferSyntax(gdcm.TransferSyntax(gdcm.TransferSyntax.JPEGLosslessProcess14_1))
        change.SetInput(reader.GetImage())
        assert change.Change()
        writer.SetFileName(file)
        writer.SetFile(reader.GetFile())
        writer.SetImage(change.GetOutput())
        assert writer.Write()
    assert dcmread(file).file_meta.TransferSyntaxUID == uid.JPEGLosslessSV1
    assert_matches_source(readers.read_study(tmp_path))


def test_geometry_of_a_real_philips_file_matches_dcm2niix(tmp_path):
    file = tmp_path / "mprage.dcm"
    file.write_bytes(
        gzip.decompress((Path(nib.__file__).parent / "nicom/tests/data/philips_mprage.dcm.gz").read_bytes())
    )
    stack = read_stack(file, ReadRequest("map", pytest.fail))
    by_dcm2niix = [
        [0.9994, -0.0022, -0.0338, -83.5304],
        [0, 0.9979, -0.065, -112.7591],
        [0.0339, 0.065, 0.9973, -134.3841],
    ]
    canonical = nib.as_closest_canonical(nib.Nifti1Image(stack.data, stack.affine))
    np.testing.assert_allclose(canonical.affine[:3], by_dcm2niix, atol=1e-4)
    assert stack.data.shape == (256, 256, 176, 1) and stack.metadata["flip"].values == [7]


def test_one_slice_takes_its_thickness(tmp_path):
    assert_matches_source(save_and_read(tmp_path, create_scan(signal=SIGNAL[:, :, :1])), SIGNAL[:, :, :1])


@pytest.mark.parametrize("pack", [flatten_images, create_enhanced])
def test_rescaling_that_changes_between_frames(tmp_path, pack):
    frames = create_scan()
    for number, frame in enumerate(frames):
        for image in frame:
            image.RescaleSlope, image.RescaleIntercept = 1 + number / 2, -number
    assert_matches_source(
        save_and_read(tmp_path, pack(frames)), SIGNAL * (1 + np.arange(6) / 2) - np.arange(6)
    )


def test_philips_scale_slope_is_undone(tmp_path):
    frames = create_scan("philips", RescaleSlope=3.5, RescaleIntercept=0)
    for number, frame in enumerate(frames):
        for image in frame:
            get_philips_block(image).add_new(0x0E, "FL", 2.0**-number)
    assert_matches_source(save_and_read(tmp_path, frames), SIGNAL * 2.0 ** np.arange(6))


def test_full_study_with_unrelated_files(tmp_path):
    save_images(tmp_path / "a" / "b", create_scan())
    save_images(
        tmp_path / "sub", create_scan(signal=SIGNAL // 9, series=6, ImageType=["DERIVED", "SECONDARY", "SUB"])
    )
    save_images(
        tmp_path / "sub",
        create_scan(series=7, ImageType=["DERIVED", "SECONDARY"], SeriesDescription="dyn_SUB"),
    )
    save_images(tmp_path / "phase", create_scan(series=8, ImageType=["ORIGINAL", "PRIMARY", "P"]))
    save_images(tmp_path / "dwi", create_scan(series=9, RepetitionTime=5000))
    save_images(tmp_path / "scout", create_slices(SIGNAL[..., :1], np.eye(4), [0], series=1))
    save_images(
        tmp_path / "anatomy",
        create_slices(SIGNAL[..., :2], np.eye(4), [0, 600], "per_frame", series=2, FlipAngle=9),
    )
    for name in ("DICOMDIR", "test-SR.dcm", "ExplVR_LitEndNoMeta.dcm", "SC_rgb_small_odd.dcm"):
        (tmp_path / name).write_bytes(Path(get_testdata_file(name)).read_bytes())
    for name in ("notes.txt", "notes.dcm", "._IM1"):
        (tmp_path / name).write_text("not an image")
    write_nifti(tmp_path / "tumour.nii.gz", ONE_VOLUME)
    study = readers.read_study(tmp_path)
    assert_matches_source(study)
    assert not study.warnings
    with pytest.raises(InputError, match="subtraction"):
        readers.read_study(tmp_path, 6)


@pytest.mark.parametrize(
    "tags",
    [
        {"ImageType": ["ORIGINAL", "PRIMARY", "PHASE MAP", "P"]},
        {"ImageType": ["DERIVED", "PRIMARY", "DIXON", "FAT"]},
        {"ImageType": ["DERIVED", "SECONDARY"]},
        {"EchoTime": 3},
    ],
)
def test_other_kinds_of_image_within_the_series(tmp_path, tags):
    study = save_and_read(tmp_path, create_scan(signal=SIGNAL // 2, **tags), create_scan())
    assert_matches_source(study)
    assert "18 images of series 5 were left out" in study.warnings[0]


def test_ge_marks_phase_privately_and_may_add_a_reference_image(tmp_path):
    phase = flatten_images(create_scan("ge", SIGNAL // 2))
    for image in phase:
        image.private_block(0x0043, "GEMS_PARM_01", create=True).add_new(0x2F, "SS", 1)
    assert_matches_source(
        save_and_read(
            tmp_path,
            phase,
            create_scan("ge"),
            create_slices(SIGNAL[:, :, :1, :1], np.eye(4), [0], EchoTime=1),
        )
    )


def test_several_candidates_are_listed(tmp_path):
    with pytest.raises(MissingValueError, match=r"series 5 \(6 .*series 9 \(6 .*series_number") as caught:
        save_and_read(tmp_path, create_scan(), create_scan(signal=SIGNAL // 2, series=9))
    assert caught.value.settings == ("series_number",)
    assert_matches_source(readers.read_study(tmp_path, 9), SIGNAL // 2)
    with pytest.raises(MissingValueError, match="series 5"):
        readers.read_study(tmp_path, 77)


def test_two_visits_are_never_mixed(tmp_path):
    with pytest.raises(InputError, match="one visit"):
        save_and_read(
            tmp_path, create_scan("per_frame"), create_scan("per_frame", StudyInstanceUID=f"{STUDY_UID}0")
        )


def test_repeated_files_count_once(tmp_path):
    assert_matches_source(save_and_read(tmp_path, create_scan(), create_scan()[2][1], create_scan()[4]))


@pytest.mark.parametrize("vendor", ["siemens", "per_frame"])
def test_missing_file_is_refused(tmp_path, vendor):
    frames = create_scan(vendor)
    del frames[3][2]
    with pytest.raises(InputError, match=r"5 images of slice 3 but 6 .* missing"):
        save_and_read(tmp_path, frames)


def test_duplicate_slice_does_not_replace_missing_slice(tmp_path):
    frames = create_scan()
    frames[4][1].AcquisitionTime = frames[1][1].AcquisitionTime
    with pytest.raises(InputError, match="Slice 2 of frame 1 in series 5 is repeated"):
        save_and_read(tmp_path, frames)


def test_header_rounding_does_not_split_series(tmp_path):
    frames = create_scan("per_frame") + create_scan(series=20)
    for number, image in enumerate(flatten_images(frames)):
        image.EchoTime = round(1.5 + 0.004 * (number % 5), 3)
        image.PixelSpacing = [round(mm + 1e-5 * (number % 2), 6) for mm in image.PixelSpacing]
    assert_matches_source(save_and_read(tmp_path, frames, number=7))
    assert_matches_source(readers.read_study(tmp_path, 20))


def test_second_reconstruction_of_each_frame_is_another_candidate(tmp_path):
    corrected = create_scan(
        "per_frame", SIGNAL // 2, series=20, ImageType=["ORIGINAL", "PRIMARY", "M", "DIS2D"]
    )
    with pytest.raises(MissingValueError, match=r"series 5 to 10 .* series 20 to 25"):
        save_and_read(tmp_path, create_scan("per_frame"), corrected)


def test_slice_missing_from_every_frame_is_refused(tmp_path):
    frames = create_scan(signal=np.tile(SIGNAL, (1, 1, 2, 1)))
    with pytest.raises(InputError, match="unevenly spaced"):
        save_and_read(tmp_path, [frame[:2] + frame[3:] for frame in frames])


def test_missing_frame_keeps_the_other_times(tmp_path):
    frames = create_scan(times_s=5.0 * np.arange(6))
    study = save_and_read(tmp_path, frames[:2], frames[3:])
    assert study.times_s.tolist() == [0, 5, 15, 20, 25] and "pause" in study.warnings[0]


def test_missing_times_keep_frame_order_and_give_reason(tmp_path):
    study = save_and_read(tmp_path, create_scan("untimed"))
    np.testing.assert_array_equal(study.signal, SIGNAL)
    assert study.times_s is None and "no time" in study.sources["times_s"]
    with pytest.raises(InputError, match="in order"):
        save_and_read(tmp_path / "bare", create_scan("untimed", InstanceNumber=None))


def test_cardiac_trigger_times_are_not_frame_times(tmp_path):
    assert save_and_read(tmp_path, create_scan("ge", times_s=TIMES_S / 100)).times_s is None


def test_finer_clock_is_preferred_and_conflict_is_reported(tmp_path):
    frames = create_scan("ge")
    for scale in (1, 2):
        for frame, time in zip(frames, TIMES_S):
            for image in frame:
                image.AcquisitionTime = format_time(NOON_S + int(scale * time))
        study = save_and_read(tmp_path / str(scale), frames)
        assert study.times_s[1] == (4.25 if scale == 1 else 8)
        assert len(study.warnings) == scale - 1


@pytest.mark.parametrize("kept", [0, 100, 140, 400, -10])
@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.RLELossless])
def test_truncated_file_is_named(tmp_path, kept, syntax):
    file = save_images(tmp_path, create_scan(), syntax)[7]
    file = file.rename(file.with_suffix(".dcm"))
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(InputError, match=f"{file.name} is damaged"):
        readers.read_study(tmp_path)


@pytest.mark.parametrize("vendor", ["siemens", "per_frame"])
def test_flip_angles_beside_the_dynamic_scan(tmp_path, vendor):
    flips = [
        create_scan(
            signal=ONE_VOLUME + flip,
            series=n,
            start_s=NOON_S - 99 + n,
            FlipAngle=flip,
            SeriesDescription=f"FA{flip}",
        )
        for n, flip in enumerate([15, 2, 10], 1)
    ]
    study = save_and_read(tmp_path, create_scan(vendor), flips)
    assert_matches_source(study)
    assert get_codes(study) == ["flip_series_found"]
    for series in (study.vfa, readers.read_vfa(tmp_path, study)):
        assert series.flips.tolist() == [15, 2, 10] and series.tr_ms == 4.5
        np.testing.assert_allclose(series.signal, ONE_VOLUME + series.flips)


def test_flip_angles_before_and_after_contrast_are_not_mixed(tmp_path):
    study = save_and_read(tmp_path / "dce", create_scan())
    save_images(
        tmp_path / "vfa",
        [create_scan(signal=ONE_VOLUME, series=n, FlipAngle=f) for n, f in enumerate([2, 9, 2, 9])],
    )
    with pytest.raises(InputError, match="one series for each flip angle"):
        readers.read_vfa(tmp_path / "vfa", study)


def test_describe_labels_the_field_strength(tmp_path):
    save_images(tmp_path, create_scan(MagneticFieldStrength=3))
    rows = [line.split()[:3] for line in readers.describe(tmp_path).replace(":", "").splitlines()]
    assert ["Field", "3", "T,"] in rows


def test_describe_gives_each_value_and_its_source(tmp_path):
    save_images(tmp_path, create_scan("ge"))
    text = readers.describe(tmp_path)
    for line in (
        "8 x 7 x 3 voxels of 1.5 x 2 x 4 mm",
        "4.25 to 6.5 s apart",
        "4.5 ms, from DICOM RepetitionTime",
    ):
        assert line in text


@pytest.mark.parametrize("kept", ["nothing", "prefix", "file meta"])
@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian])
def test_files_without_preamble(tmp_path, kept, syntax):
    for file in save_images(tmp_path, create_scan(), syntax):
        meta_end = 144 + dcmread(file).file_meta.FileMetaInformationGroupLength
        start = {"nothing": meta_end, "prefix": 128, "file meta": 132}[kept]
        file.with_suffix(".MR").write_bytes(file.read_bytes()[start:])
        file.unlink()
    assert_matches_source(readers.read_study(tmp_path))


@pytest.mark.parametrize("dtype", ["u2", "i2"])
def test_bits_above_bits_stored_are_ignored(tmp_path, dtype):
    signal = (SIGNAL - 2048 * (dtype == "i2")).astype(dtype)
    images = flatten_images(create_scan(signal=(signal.view("u2") & 0x0FFF | 0x4000).view(dtype)))
    for image in images:
        image.BitsStored, image.HighBit = 12, 11
    assert_matches_source(save_and_read(tmp_path, images), signal)


def test_twelve_bit_jpeg(tmp_path):
    for file in save_images(tmp_path, create_scan()):
        image = dcmread(file)
        image.PixelData = encapsulate([imagecodecs.jpeg8_encode(image.pixel_array, 100, bitspersample=12)])
        image.BitsStored, image.HighBit = 12, 11
        image.file_meta.TransferSyntaxUID = uid.JPEGExtended12Bit
        image.save_as(file)
    np.testing.assert_allclose(readers.read_study(tmp_path).signal, SIGNAL, atol=2)


def test_unsupported_compression_is_not_reported_as_damaged(tmp_path):
    (file,) = save_images(tmp_path, create_enhanced(create_scan()), uid.RLELossless)
    image = dcmread(file)
    image.file_meta.TransferSyntaxUID = uid.MPEG2MPML
    image.save_as(file)
    with pytest.raises(InputError, match="unsupported encoding"):
        readers.read_study(file)


def test_real_siemens_mosaic_matches_dcm2niix(tmp_path):
    with gzip.open(Path(nib.__file__).parent / "nicom/tests/data/siemens_dwi_0.dcm.gz") as stream:
        image = dcmread(stream)
    (tmp_path / "dicom").mkdir()
    for frame in range(2):
        pixels = np.random.default_rng(frame).integers(1, 4000, (image.Rows, image.Columns), np.uint16)
        image.PixelData, image.SOPInstanceUID = pixels.tobytes(), uid.generate_uid()
        image.InstanceNumber = image.AcquisitionNumber = frame + 1
        image.AcquisitionTime = format_time(NOON_S + 7 * frame)
        image.save_as(tmp_path / "dicom" / str(frame))
    study = readers.read_study(tmp_path / "dicom")
    (converted,) = run_dcm2niix(tmp_path / "dicom", tmp_path / "nifti").glob("*.nii")
    actual, expected = map(
        nib.as_closest_canonical, [nib.Nifti1Image(study.signal, study.affine), nib.load(converted)]
    )
    np.testing.assert_array_equal(actual.dataobj, expected.dataobj)
    np.testing.assert_allclose(actual.affine, expected.affine, atol=1e-2)
    assert study.times_s.tolist() == [0, 7] and study.stated["sequence"] == "echo_planar"


def test_series_time_as_only_clock(tmp_path):
    frames = create_scan("per_frame", AcquisitionTime=None)
    for frame, time_s in zip(frames, TIMES_S):
        for image in frame:
            image.SeriesTime = format_time(86_390 + time_s)
    assert_matches_source(save_and_read(tmp_path, frames))


@pytest.mark.parametrize("kept_slices", [[0], [2], [0, 1]])
@pytest.mark.parametrize("layout", ["siemens", "per_frame", "ge", "philips", "enhanced"])
def test_incomplete_last_frame_is_dropped(tmp_path, layout, kept_slices):
    frames = create_scan(layout.replace("enhanced", "siemens"))
    frames[-1] = [frames[-1][index] for index in kept_slices]
    study = save_and_read(tmp_path, create_enhanced(frames) if layout == "enhanced" else frames)
    np.testing.assert_array_equal(study.signal, SIGNAL[..., :5])
    assert study.times_s.tolist() == TIMES_S[:5].tolist() and get_codes(study) == ["incomplete_last_frame"]


@pytest.mark.parametrize("pack", [flatten_images, create_enhanced])
def test_truncated_last_image_is_incomplete_frame(tmp_path, pack):
    file = save_images(tmp_path, pack(create_scan()))[-1]
    file.write_bytes(file.read_bytes()[:-10])
    np.testing.assert_array_equal(readers.read_study(tmp_path).signal, SIGNAL[..., :5])


@pytest.mark.parametrize(("frame", "slice_index"), [(0, 0), (0, 2), (2, 0), (4, 0), (4, 2)])
def test_earlier_missing_slice_is_not_taken_for_aborted_scan(tmp_path, frame, slice_index):
    frames = create_scan()
    del frames[frame][slice_index]
    with pytest.raises(InputError, match="missing"):
        save_and_read(tmp_path, frames)


def test_symlinked_subdirectories_and_cycles(tmp_path):
    frames, scan = create_scan(), tmp_path / "visit"
    save_images(scan, frames[:2])
    save_images(tmp_path / "store", frames[2:])
    save_images(tmp_path / "other", create_scan(series=9))
    for name, target in {"rest": "../store", "again": "../store", "up": "..", "loop": "loop"}.items():
        (scan / name).symlink_to(target)
    assert_matches_source(readers.read_study(scan))
    assert len(readers.list_input_files(scan)) == 18


def test_zipped_export_with_source_datasets_in_grid_order(tmp_path):
    frames = create_scan()
    with zipfile.ZipFile(tmp_path / "visit.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for file in save_images(tmp_path / "dicom", frames):
            archive.write(file, f"visit/{file.name}")
            archive.writestr(f"__MACOSX/visit/._{file.name}", "resource fork")
    study, datasets = readers.read_source_datasets(tmp_path / "visit.zip")
    assert_matches_source(study)
    assert [each.SOPInstanceUID for each in datasets] == [each.SOPInstanceUID for each in frames[0]]


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({"MagneticFieldStrength": 15000}, {"field_strength": 1.5}),
        (
            {"ContrastBolusAgent": "7ml Gadovist", "ContrastBolusVolume": 7, "PatientWeight": 70},
            {"agent": "gadobutrol", "contrast_ml_per_kg": 0.1},
        ),
        (
            {"ContrastBolusAgent": "Dotarem", "ContrastBolusVolume": 0, "PatientWeight": 70},
            {"agent": "gadoterate"},
        ),
        (
            {"ContrastBolusAgent": "GADOLINIUM", "ContrastBolusVolume": 14, "PatientWeight": 70},
            {"contrast_ml_per_kg": 0.2},
        ),
        ({"ContrastBolusStartTime": "120010"}, {"injection_time_s": 10}),
        ({"ContrastBolusStartTime": "000000"}, {}),
        ({"ScanningSequence": "SE"}, {"sequence": "spin_echo"}),
        ({"ScanningSequence": ["GR", "IR"], "ScanOptions": ["PFP", "FS"]}, {"fat_suppressed": True}),
    ],
)
def test_stated_protocol_values(tmp_path, tags, expected):
    assert save_and_read(tmp_path, create_scan(**tags)).stated == {"tr_ms": 4.5, "flip": 15} | expected
