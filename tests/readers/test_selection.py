"""Which series are read together, from DICOM and from the same files as dcm2niix converts them."""

import numpy as np
import pytest
from nibabel import Nifti1Image, as_closest_canonical

from dcelib import datasets, readers
from dcelib.errors import InputError
from dcelib.phantoms.scan import tumour_phantom
from dcelib.phantoms.scanner import simulate_scan
from dcelib.readers.baseline import find_gain_mismatch
from tests.readers.dicom_writer import NOON_S, create_slices, save_images
from tests.readers.scans import AFFINE, SIGNAL, TIMES_S, get_codes, run_dcm2niix, write_nifti


@pytest.fixture(scope="module")
def phantom():
    """Three frames before contrast and four after it, 60 s apart."""
    return tumour_phantom(shape=(36, 30, 3), frames=7, frame_time=60.0, arrival_s=140)


def save_split_scan(directory, phantom, count, vendor="siemens", gain=1, **baseline_tags):
    """Save the last `count` pre-contrast frames as series 4 and the rest as series 5."""
    signal, times_s = phantom.signal.astype(np.uint16), 60.0 * np.arange(4)
    baseline = np.round(gain * signal[..., 3 - count : 3]).astype(np.uint16)
    save_images(directory, create_slices(baseline, phantom.affine, times_s, vendor, 4, **baseline_tags))
    save_images(
        directory, create_slices(signal[..., 3:], phantom.affine, times_s, vendor, 5, NOON_S + 60 * count)
    )


def assert_same_image(study, signal, affine):
    actual, expected = (
        as_closest_canonical(Nifti1Image(*pair)) for pair in [(study.signal, study.affine), (signal, affine)]
    )
    np.testing.assert_array_equal(actual.dataobj, expected.dataobj)


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("layout", ["siemens", "ge", "philips", "dcm2niix"])
def test_precontrast_series_is_joined(tmp_path, phantom, count, layout):
    directory = tmp_path / "dicom"
    save_split_scan(directory, phantom, count, layout.replace("dcm2niix", "siemens"))
    study = readers.read_study(
        run_dcm2niix(directory, tmp_path / "nifti") if layout == "dcm2niix" else directory
    )
    assert_same_image(study, phantom.signal[..., 3 - count :], phantom.affine)
    np.testing.assert_allclose(study.times_s, 60 * np.arange(4 + count))
    assert "baseline_series_joined" in get_codes(study)


@pytest.mark.parametrize(
    "change", [{"gain": 0.6}, {"gain": 1.3}, {"FlipAngle": 10}, {"EchoTime": 3}, {"start_s": 0}]
)
def test_precontrast_series_that_differs_is_named(tmp_path, phantom, change):
    save_split_scan(
        tmp_path, phantom, 2, **change | ({"start_s": NOON_S - 3600} if "start_s" in change else {})
    )
    study = readers.read_study(tmp_path)
    assert study.signal.shape[3] == 4 and get_codes(study) == ["baseline_series_excluded"]
    assert "eries 4" in study.diagnostics[0]


def test_series_number_forces_join_despite_gain(tmp_path, phantom):
    save_split_scan(tmp_path, phantom, 1, gain=2)
    study = readers.read_study(tmp_path, 4)
    assert study.signal.shape[3] == 5 and "baseline_gain_differs" in get_codes(study)


@pytest.mark.parametrize(("first_frame", "gains"), [(3, [0.5, 0.7, 1.5, 2]), (1, [0.85, 1.25])])
def test_gain_mismatch_is_distinguished_from_enhancement(phantom, first_frame, gains):
    before, series = phantom.signal[..., 0], phantom.signal[..., first_frame:]
    assert find_gain_mismatch(before, series) is None
    for gain in gains:
        assert find_gain_mismatch(before, gain * series) == pytest.approx(
            gain, rel=0.15
        )  # enhancement adds to it


@pytest.mark.parametrize("name", ["breast", "liver"])
def test_gain_of_real_scan_split_anywhere(real_data, name):
    assert_gain_is_recovered(datasets.load(name).signal)


@pytest.mark.parametrize("switches", [{"breathing_mm": 7}, {"drift_mm": 6}], ids=["breathing", "drift"])
def test_gain_under_motion(switches):
    assert_gain_is_recovered(simulate_scan(2, shape=(64, 56, 6), frame_time=10, **switches).signal)


def assert_gain_is_recovered(signal):
    for first in range(3, 20):
        before, series = signal[..., 2], signal[..., first:].astype(np.float32)
        assert find_gain_mismatch(before, series) is None
        for gain in (0.7, 1.3):
            assert find_gain_mismatch(before, gain * series) == pytest.approx(gain, rel=0.12)


def test_enhancement_of_every_voxel_is_not_a_gain():
    signal = tumour_phantom().signal[18:54, 14:46]  # neither air nor fat
    assert not any(find_gain_mismatch(signal[..., 2], signal[..., first:]) for first in range(3, 22))


def test_three_time_points_beside_diffusion(tmp_path, phantom):
    signal = phantom.signal[..., 2:5]
    save_images(tmp_path, create_slices(SIGNAL, AFFINE, TIMES_S, series=2, RepetitionTime=5000))
    save_images(tmp_path, create_slices(signal[..., :1], phantom.affine, [0], series=4))
    save_images(tmp_path, create_slices(signal[..., 1:], phantom.affine, [150, 450], series=5))
    assert readers.read_study(tmp_path).times_s.tolist() == [0, 150, 450]


@pytest.mark.parametrize("is_converted", [False, True])
def test_precontrast_series_and_flip_angles_in_one_export(tmp_path, phantom, is_converted):
    directory = tmp_path / "dicom"
    save_split_scan(directory, phantom, 1)
    for number, (flip, start_s) in {1: (2, -300), 2: (15, -200), 8: (2, 900), 9: (15, 990)}.items():
        tags = {"FlipAngle": flip, "SeriesDescription": f"t1map_fa{flip}"}
        volume = np.full_like(phantom.signal[..., :1], number)
        save_images(directory, create_slices(volume, phantom.affine, [start_s], series=number, **tags))
    study = readers.read_study(run_dcm2niix(directory, tmp_path / "nifti") if is_converted else directory)
    assert_same_image(study, phantom.signal[..., 2:], phantom.affine)
    assert study.vfa.flips.tolist() == [2, 15] and (study.vfa.signal == [1, 2]).all()


@pytest.mark.parametrize("is_converted", [False, True])
@pytest.mark.parametrize(
    ("kept", "other"),
    [
        ({}, {"EchoTime": 3}),
        ({"SeriesDescription": "vibe_W"}, {"SeriesDescription": "vibe_F"}),
        ({"SeriesDescription": "WATER: lava"}, {"SeriesDescription": "InPhase: lava"}),
        ({"ImageType": ["DERIVED", "PRIMARY", "WATER"]}, {"ImageType": ["DERIVED", "PRIMARY", "FAT"]}),
    ],
)
def test_series_for_each_component_and_time_point(tmp_path, kept, other, is_converted):
    directory = tmp_path / "dicom"
    for frame, time_s in enumerate(TIMES_S):
        for index, (volume, tags) in enumerate([(SIGNAL // 2, other), (SIGNAL, kept)]):
            images = create_slices(
                volume[..., [frame]], AFFINE, [time_s], series=10 + 2 * frame + index, **tags
            )
            save_images(directory, images)
    study = readers.read_study(run_dcm2niix(directory, tmp_path / "nifti") if is_converted else directory)
    assert_same_image(study, SIGNAL, AFFINE)
    np.testing.assert_allclose(study.times_s, TIMES_S)


@pytest.mark.parametrize("suffixes", [("_e1", "_e2"), ("_water", "_fat"), ("_W", "_F")])
def test_components_named_only_in_file_names(tmp_path, suffixes):
    for frame in range(6):
        for suffix, volume in zip(suffixes, [SIGNAL, SIGNAL // 2]):
            write_nifti(tmp_path / f"dyn_{frame}{suffix}.nii", volume[..., frame])
    study = readers.read_study(tmp_path)
    np.testing.assert_array_equal(study.signal, SIGNAL)


def test_unlabelled_simultaneous_volumes_are_refused(tmp_path):
    for index in range(12):
        write_nifti(
            tmp_path / "nifti" / f"{index}.nii", SIGNAL[..., 0], AcquisitionTime=f"10:0{index // 2}:00"
        )
    save_images(tmp_path / "dicom", create_slices(SIGNAL, AFFINE, [0, 0, 9, 9, 18, 18], "per_frame"))
    for name in ("nifti", "dicom"):
        with pytest.raises(InputError, match="2 volumes at each time"):
            readers.read_study(tmp_path / name)


@pytest.mark.parametrize(
    ("first", "pattern", "clock"),
    [
        ("dyn_501", "dyn_501_t{0}0000", "AcquisitionTime"),
        ("dyn_501", "dyn_501_t{0}0000", "TriggerDelayTime"),
        ("dyn_501", "dyn_501_t{0}0000", None),
        ("dyn_600", "Ph{0}_dyn_60{0}", "AcquisitionTime"),
        ("vibe_pre_4", "vibe_post_1{0}", "AcquisitionTime"),
    ],
)
def test_first_volume_with_another_name_pattern(tmp_path, first, pattern, clock):
    for frame in range(6):
        sidecar = {
            "AcquisitionTime": {"AcquisitionTime": f"10:00:{frame}0"},
            "TriggerDelayTime": {"AcquisitionTime": "10:00:00", "TriggerDelayTime": 10_000 * frame or None},
        }.get(clock, {})
        write_nifti(
            tmp_path / f"{pattern.format(frame) if frame else first}.nii", SIGNAL[..., frame], **sidecar
        )
    study = readers.read_study(tmp_path)
    np.testing.assert_array_equal(study.signal, SIGNAL)
    np.testing.assert_equal(study.times_s, 10 * np.arange(6) if clock else None)


def test_frame_with_deviating_protocol_is_named(tmp_path):
    frames = create_slices(SIGNAL, AFFINE, TIMES_S, "per_frame")
    for image in frames[3]:
        image.RepetitionTime = 6
    save_images(tmp_path, frames)
    study = readers.read_study(tmp_path)
    assert study.times_s.tolist() == np.delete(TIMES_S, 3).tolist()
    assert "series 8 (" in study.diagnostics[get_codes(study).index("frames_excluded")]


@pytest.mark.parametrize("gain", [1, 2])
def test_gain_of_first_frame_in_series_of_its_own(tmp_path, phantom, gain):
    signal = phantom.signal[..., 2:] * np.int16([gain, 1, 1, 1, 1])
    save_images(tmp_path, create_slices(signal, phantom.affine, 60.0 * np.arange(5), "per_frame"))
    assert get_codes(readers.read_study(tmp_path)) == ["baseline_gain_differs"] * (gain != 1)


def test_uneven_frames_converted_by_dcm2niix_are_flagged(tmp_path):
    save_images(tmp_path / "dicom", create_slices(SIGNAL, AFFINE, [0, 4, 8, 12, 40, 100]))
    study = readers.read_study(run_dcm2niix(tmp_path / "dicom", tmp_path / "nifti"))
    assert "frame_time_is_mean" in get_codes(study) or study.times_s.tolist() == [0, 4, 8, 12, 40, 100]


def test_flip_angles_within_one_series(tmp_path):
    frames = create_slices(SIGNAL[..., :3], AFFINE, [-90, -60, -30], series=2, SeriesDescription="vfa")
    for frame, flip in zip(frames, [2, 20, 10]):
        for image in frame:
            image.FlipAngle = flip
    save_images(tmp_path / "vfa", frames)
    save_images(tmp_path / "dce", create_slices(SIGNAL, AFFINE, TIMES_S))
    study = readers.read_study(tmp_path)
    for series in (study.vfa, readers.read_vfa(tmp_path / "vfa", study)):
        np.testing.assert_array_equal(series.signal, SIGNAL[..., :3])
        assert series.flips.tolist() == [2, 20, 10]
