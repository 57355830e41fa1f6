"""`correct_motion` against known displacement fields."""

import tracemalloc

import numpy as np
import pytest
from scipy import ndimage

import dcelib
from dcelib import InputError, correct_motion, datasets
from dcelib.phantoms.scan import tumour_phantom
from dcelib.phantoms.scanner import SCENARIOS, simulate_scan

PROTOCOL = {"frame_time": 8, "duration_s": 200}
BASELINE_COUNT = 5


def create_series(shape=(48, 40, 1), frame_count=24, texture=0.15, noise=2.0):
    """A textured disc whose dark lesion enhances, most at its rim; and the lesion's mask."""
    rng = np.random.default_rng(0)
    x, y, _ = np.meshgrid(*[np.linspace(-1, 1, size) for size in shape], indexing="ij")
    pattern = ndimage.gaussian_filter(rng.standard_normal(shape), 1.5)
    radius = np.hypot(x - 0.15, y)
    baseline = (
        100 * (np.hypot(x, y) < 0.75) * (1 + texture * pattern / pattern.std()) * (1 - 0.3 * (radius < 0.3))
    )
    uptake = 1 - np.exp(-np.maximum(np.arange(frame_count) - BASELINE_COUNT + 1, 0) / 3)
    signal = baseline[..., None] * (1 + (0.1 + (radius < 0.3) * (1 + 5 * radius))[..., None] * uptake)
    signal = ndimage.gaussian_filter(signal, (0.7, 0.7, 0, 0))
    return np.abs(signal + noise * rng.standard_normal(signal.shape)), radius < 0.3


def shift_frames(signal, shifts):
    """Translate each frame by its row of `shifts`, in voxels."""
    frames = [ndimage.shift(signal[..., index], shift, mode="nearest") for index, shift in enumerate(shifts)]
    return np.stack(frames, axis=-1)


def create_drift(frame_count, voxels):
    return np.clip((np.arange(frame_count) - BASELINE_COUNT + 1) / 8, 0, 1)[:, None] * voxels


def stack_displacements(correction, mask):
    """(voxels, 3, frames) mm."""
    frames = range(correction.signal.shape[3])
    return np.stack([correction.compute_displacement(frame)[mask] for frame in frames], axis=-1)


def compute_rms_error(estimated, expected):
    return np.sqrt(np.mean(np.sum((estimated - expected) ** 2, axis=1)))


def create_reference_object():
    """Patches that enhance on a uniform baseline, as in QIBA's objects."""
    rng = np.random.default_rng(0)
    rates = np.kron(rng.uniform(0.05, 0.6, (5, 7)), np.ones((10, 10)))[..., None, None]
    signal = 100 + 400 * rates * (1 - np.exp(-rates * np.maximum(np.arange(30) - 5, 0)))
    return signal + rng.normal(0, 3, signal.shape)


def create_lone_lesion():
    """The only structure before contrast is a lesion, and enhancement extends beyond its edge."""
    x, y, _ = np.meshgrid(*[np.linspace(-1, 1, 64)] * 2, [0], indexing="ij")
    radius, uptake = np.hypot(x - 0.2, y), 1 - np.exp(-np.maximum(np.arange(30) - 5, 0) / 4)
    baseline, rise = np.where(radius < 0.35, 150, 100), np.where(radius < 0.42, 1 + 8 * radius + 2 * x, 0.1)
    signal = baseline[..., None] * (1 + rise[..., None] * uptake)
    return signal + np.random.default_rng(0).normal(0, 1, signal.shape)


@pytest.mark.parametrize(
    "create_signal",
    [
        lambda: simulate_scan(0, **PROTOCOL).signal,
        lambda: simulate_scan(1, snr=6, inflow_pulses=30, pulsation=0.15, coil=3, **PROTOCOL).signal,
        lambda: simulate_scan(2, snr=np.inf, frame_time=60, duration_s=720).signal,
        lambda: tumour_phantom(shape=(48, 40, 3), frames=30, frame_time=8).signal,
        lambda: create_series(texture=0)[0],
        lambda: create_series()[0][..., [0, 20]],
        create_reference_object,
        create_lone_lesion,
        lambda: np.random.default_rng(0).normal(100, 5, (40, 40, 5, 20)),
        lambda: np.zeros((32, 32, 4, 8), np.int16),
        lambda: np.full((32, 32, 4, 8), np.nan),
        lambda: np.ones((4, 4, 1, 8)),
    ],
)
def test_still_series_is_returned_unchanged(create_signal):
    signal = create_signal()
    original = signal.copy()
    correction = correct_motion(signal, (3, 3, 5))
    assert correction.signal is signal
    np.testing.assert_array_equal(signal, original)
    assert not correction.motion.corrected


@pytest.mark.parametrize(
    "switches",
    [
        {"breathing_mm": 7},
        {"drift_mm": 6},
        {"drift_mm": 1.5},
        {"breathing_mm": 12, "drift_mm": 6, "rotation_deg": 3},
    ],
)
def test_scanner_motion_is_recovered(switches):
    study = simulate_scan(3, **PROTOCOL, **switches)
    baseline_count = int(np.sum(study.times_s < study.truth["arrival_s"]))
    correction = correct_motion(study.signal, study.voxel_mm, baseline_frames=baseline_count)
    expected = study.truth["displacement_mm"][study.tumour]
    assert compute_rms_error(stack_displacements(correction, study.tumour), expected) < 0.6
    assert correction.signal.dtype == np.float32
    assert not correction.motion.corrupted_frames


@pytest.mark.parametrize(
    "switches",
    [
        {"shape": (48, 40, 1), "frame_time": 0.75, "drift_mm": 6},
        {"shape": (48, 40, 3), "rotation_deg": 4},
        {"shape": (64, 56, 1), "snr": 8, "rotation_deg": 4},
        {"shape": (32, 32, 6), "voxel_mm": (3, 3, 3), "drift_mm": 1.5, "through_plane": 0},
    ],
)
def test_motion_in_few_voxels_is_detected(switches):
    study = simulate_scan(1, **{"frame_time": 8} | switches)
    estimated = correct_motion(study.signal, study.voxel_mm).compute_displacement(len(study.times_s) - 1)
    expected = study.truth["displacement_mm"][study.tumour][:, :2, -1]
    assert compute_rms_error(estimated[study.tumour][:, :2], expected) < 0.35 * compute_rms_error(expected, 0)


@pytest.mark.parametrize("method", ["auto", "rigid"])
@pytest.mark.parametrize("shape", [(48, 40, 1), (48, 40, 2), (48, 40, 5)])
@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 0, 1)])
def test_drift_is_undone_in_any_slab_and_axis_order(method, shape, axes):
    signal, lesion = create_series(shape)
    moved = shift_frames(signal, create_drift(24, [2.3, -1.4, 0]))
    correction = correct_motion(moved.transpose(*axes, 3), np.array([2, 2, 5])[list(axes)], method)
    corrected = correction.signal.transpose(*np.argsort(axes), 3)
    assert np.mean(np.abs(corrected - signal)[lesion]) < 0.1 * np.mean(np.abs(moved - signal)[lesion])
    displacement_voxels = correction.motion.displacement_mm[-1, np.argsort(axes)] / [2, 2, 5]
    assert displacement_voxels == pytest.approx([2.3, -1.4, 0], abs=0.1)
    assert correction.baseline_count == BASELINE_COUNT


def test_rigid_method_recovers_rotation_and_preserves_volume():
    signal, lesion = create_series((64, 64, 1))
    angles = create_drift(24, 8.0)[:, 0]
    moved = np.stack([ndimage.rotate(signal[..., i], angles[i], reshape=False) for i in range(24)], axis=-1)
    correction = correct_motion(moved, (2, 2, 5), "rigid")
    assert np.mean(np.abs(correction.signal - signal)[lesion]) < 0.2 * np.mean(np.abs(moved - signal)[lesion])
    assert correction.motion.jacobian_range == pytest.approx((1, 1), abs=0.005)


def test_enhancing_lesion_keeps_its_volume():
    signal, lesion = create_series((64, 64, 1))
    correction = correct_motion(shift_frames(signal, create_drift(24, [2, 1, 0])), (2, 2, 5))
    (xx, xy), (yx, yy) = (
        np.gradient(part, 2) for part in correction.compute_displacement(23)[:, :, 0, :2].T.mT
    )
    jacobian = (1 + xx) * (1 + yy) - xy * yx
    assert jacobian[lesion[..., 0]] == pytest.approx(1, abs=0.02)


def test_axis_without_contrast_does_not_move():
    signal = np.repeat(create_series(noise=0)[0], 8, axis=2)
    breathing = np.sin(2.2 * np.arange(24))[:, None] * [1, 2.5, 0]
    moved = shift_frames(signal, breathing) + np.random.default_rng(1).normal(0, 3, signal.shape)
    motion = correct_motion(moved, (2, 2, 5)).motion
    assert np.abs(motion.displacement_mm[:, 2]).max() < 1  # a fifth of a slice
    assert np.ptp(motion.displacement_mm[:, 1]) == pytest.approx(2 * np.ptp(breathing[:, 1]), abs=0.3)


def test_samples_from_outside_the_slab_are_missing():
    signal, lesion = create_series((48, 40, 12))
    correction = correct_motion(shift_frames(signal, create_drift(24, [0, 0, 2]))[:, :, 3:9], (2, 2, 4))
    is_missing = np.isnan(correction.signal[lesion[..., 0]])
    assert is_missing[:, 4:, -1].all()
    assert not is_missing[:, :4].any()
    assert not is_missing[..., :BASELINE_COUNT].any()
    assert "motion_outside_slab" in [diagnostic.code for diagnostic in correction.diagnostics]


def test_missing_input_sample_moves_with_its_tissue_and_does_not_spread():
    moved = shift_frames(create_series()[0], create_drift(24, [2, 0, 0]))
    moved[22, 20, 0, -1] = np.nan
    corrected = correct_motion(moved, (2, 2, 5)).signal
    assert np.argwhere(np.isnan(corrected[5:-5, 5:-5])).tolist() == [[15, 15, 0, 23]]


@pytest.mark.parametrize("frames", [slice(15, 16), slice(15, None)])
def test_sudden_move_is_corrected(frames):
    shifts = np.zeros((24, 3))
    shifts[frames, 0] = 4
    motion = correct_motion(shift_frames(create_series((64, 64, 1))[0], shifts), (2, 2, 5)).motion
    assert motion.displacement_mm[:, 0] == pytest.approx(2 * shifts[:, 0], abs=0.3)
    assert motion.corrected


def test_jump_beyond_the_coarsest_level_is_corrected():
    study = simulate_scan(1, shape=(48, 40, 1), **PROTOCOL)
    shifts = (np.arange(25) >= 16)[:, None] * [6.0, 8.0, 0]
    motion = correct_motion(shift_frames(study.signal, shifts), study.voxel_mm).motion
    assert motion.displacement_mm == pytest.approx(3 * shifts, abs=0.5)


def test_outline_of_a_uniform_body_is_enough():
    moved = shift_frames(create_series((200, 200, 1), texture=0)[0], create_drift(24, [4, 2, 0]))
    assert correct_motion(moved, (1, 1, 5)).motion.displacement_mm[-1] == pytest.approx([4, 2, 0], abs=0.2)


def test_move_in_last_baseline_frame_does_not_shift_the_reference():
    shifts = (np.arange(24) >= BASELINE_COUNT - 1)[:, None] * [3.0, 0, 0]
    motion = correct_motion(shift_frames(create_series()[0], shifts), (2, 2, 5)).motion
    assert motion.displacement_mm[[0, -1], 0] == pytest.approx([0, 6], abs=0.2)


def test_breathing_is_not_taken_for_a_move_at_injection():
    amplitudes = np.r_[0, 0, 0, 0, 3, 3, 1.5 + 1.5 * np.sin(2.2 * np.arange(18))]
    moved = shift_frames(create_series()[0], amplitudes[:, None] * [1, 0, 0])
    assert correct_motion(moved, (2, 2, 5)).baseline_count == BASELINE_COUNT


def add_ghost(signal, frame, amplitude):
    ghosted = signal.copy()
    image = signal[..., frame]
    ghosted[..., frame] = np.abs(
        image + amplitude * (np.roll(image, 13, axis=1) - np.roll(image, -22, axis=1))
    )
    return ghosted


@pytest.mark.parametrize("amplitude", [0.05, 0.3])
@pytest.mark.parametrize("drift_voxels", [0, 2])
def test_ghosted_frame_is_downweighted(drift_voxels, amplitude):
    signal, lesion = create_series((64, 64, 1))
    moved = shift_frames(signal, create_drift(24, [drift_voxels, 0, 0]))
    correction = correct_motion(add_ghost(moved, 15, amplitude), (2, 2, 5))
    assert correction.motion.corrupted_frames == (15,)
    assert (correction.motion.corrupted_weights[0] > 0.1) == (amplitude < 0.1)
    assert correction.motion.corrected == bool(drift_voxels)
    error = (correction.signal - create_series((64, 64, 1), noise=0)[0])[lesion][:, 15]
    assert np.isfinite(error).mean() > 0.9
    assert np.nanstd(error) < 3  # the noise is 2, and the ghost adds 6 or more


def test_ghosted_first_pass_keeps_its_height():
    study = simulate_scan(2, **PROTOCOL)
    frame = int(np.argmax(study.truth["plasma"]))
    correction = correct_motion(add_ghost(study.signal.astype(float), frame, 0.1), study.voxel_mm)
    assert correction.motion.corrupted_frames == (frame,)
    corrected, expected = (
        s[study.truth["artery"]][:, frame].mean() for s in (correction.signal, study.signal)
    )
    assert corrected == pytest.approx(expected, rel=0.03)


def test_breathing_signal_is_removed_and_kinetics_are_kept():
    signal, lesion = create_series(frame_count=60)
    breathing = np.sin(2.2 * np.arange(60))
    breathing -= breathing[:BASELINE_COUNT].mean()
    # No displacement explains this ripple, as when tissue enters a slice from outside.
    amplitude = 0.2 * lesion[..., None] * (signal - signal[..., :BASELINE_COUNT].mean(3, keepdims=True))
    rippled = signal + amplitude * breathing
    correction = correct_motion(
        shift_frames(rippled, breathing[:, None] * [0, 1.5, 0]), (2, 2, 5), "auto", BASELINE_COUNT
    )
    interior = ndimage.binary_erosion(lesion, np.ones((3, 3, 1)))
    # The ripple's mean, and the ripple during the first pass, cannot be told from kinetics.
    error = (correction.signal - signal - amplitude * breathing.mean())[interior, 12:]
    assert correction.motion.nuisance_count > 0
    assert error.std() < 3
    assert np.abs(error.mean(axis=0)).max() < 5  # the ripple reaches 25


def test_breathing_regression_keeps_the_mean_curve(monkeypatch):
    study = simulate_scan(124, **SCENARIOS["combined"])  # its breathing aliases with the first pass
    correction = correct_motion(study.signal, study.voxel_mm)
    assert correction.motion.nuisance_count > 0
    monkeypatch.setattr("dcelib.motion.correction.remove_breathing_signal", lambda *_: 0)
    registered = correct_motion(study.signal, study.voxel_mm).signal
    regressed, expected = (
        np.nanmean(signal[study.tumour], axis=0) for signal in (correction.signal, registered)
    )
    assert regressed == pytest.approx(expected, rel=0.01)


def test_mask_limits_the_work_and_keeps_the_values():
    study = simulate_scan(3, shape=(96, 80, 6), voxel_mm=(2, 2, 5), breathing_mm=7, drift_mm=6, **PROTOCOL)
    full, masked = (
        correct_motion(study.signal, study.voxel_mm, mask=mask).signal for mask in (None, study.tumour)
    )
    is_read = study.tumour | study.truth["artery"] | study.truth["vein"]
    np.testing.assert_allclose(masked[is_read], full[is_read], atol=0.5)  # the noise is 16
    is_copied = (masked[..., -1] == np.rint(masked[..., -1])) & (full[..., -1] > 100)
    assert is_copied.sum() > 0.2 * np.sum(full[..., -1] > 100)
    before, after = (np.nanmean(np.abs(s - full)[is_copied, -5:]) for s in (study.signal, masked))
    assert after < 0.6 * before


def test_peak_memory_is_under_twice_the_float32_size():
    small = shift_frames(create_series((40, 32, 8), frame_count=40)[0], create_drift(40, [1, 0, 0]))
    signal = np.asfortranarray(small.astype(np.int16).repeat(6, 0).repeat(6, 1).repeat(3, 2))
    tracemalloc.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            dcelib.motion.pyramid, "MAX_WORKING_VOXELS", signal[..., 0].size // 38
        )  # as at full size
        correction = correct_motion(signal, (1, 1, 2))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert correction.motion.corrected
    assert signal.nbytes + peak_bytes < 2 * 4 * signal.size


@pytest.mark.usefixtures("real_data")
@pytest.mark.parametrize(("name", "baseline_count"), [("breast", 3), ("liver", 7)])
def test_known_field_is_recovered_on_real_scan(name, baseline_count):
    study = datasets.load(name)
    signal = study.signal[..., :25].astype(np.float32)
    grid = np.indices(study.shape, float)
    trace = np.sin(2.1 * np.arange(25)) + create_drift(25, 1.0)[:, 0]
    trace -= trace[:baseline_count].mean()
    # A shear, whose inverse is exact: displacement along y that depends on x alone.
    profile_mm = 3 + 2 * np.sin(2 * np.pi * grid[0] / study.shape[0])
    moved = np.empty_like(signal)
    for frame, amplitude in enumerate(trace):
        coordinates = [grid[0], grid[1] - amplitude * profile_mm / study.voxel_mm[1], grid[2]]
        moved[..., frame] = ndimage.map_coordinates(signal[..., frame], coordinates, mode="nearest")
    region = study.tumour if name == "liver" else np.hypot(grid[0] - 108, grid[1] - 99) < 13
    own, total = (
        stack_displacements(correct_motion(series, study.voxel_mm, "auto", baseline_count), region)
        for series in (signal, moved)
    )
    expected = profile_mm[region][:, None, None] * np.outer([0, 1, 0], trace)
    assert compute_rms_error(total - own, expected) < 0.25 * compute_rms_error(expected, 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones((32, 32, 9)), (1, 1, 1)), r"shape \(x, y, z, frames\)"),
        ((np.ones((32, 32, 1, 9), complex), (1, 1, 1)), "real numbers"),
        ((np.ones((32, 32, 1, 9)), (1, 1)), "three positive sizes"),
        ((np.ones((32, 32, 1, 9)), (1, 0, 1)), "three positive sizes"),
        ((np.ones((32, 32, 1, 9)), (1, 1, 1), "affine"), "method must be one of"),
        ((np.ones((32, 32, 1, 9)), (1, 1, 1), "auto", 10), "baseline_frames"),
        ((np.ones((32, 32, 1, 9)), (1, 1, 1), "auto", 3, np.ones((32, 32))), "shape of one frame"),
    ],
)
def test_invalid_argument_is_named(arguments, message):
    with pytest.raises(InputError, match=message):
        correct_motion(*arguments)


def test_long_series_is_corrected_in_linear_memory():
    frame_count = 2000
    signal, lesion = create_series(frame_count=frame_count)
    shifts = create_drift(frame_count, np.array([1.5, -1, 0]))
    moved = shift_frames(signal, shifts).astype(np.float32)
    correct_motion(moved[..., :24], (2, 2, 2))  # loads the compiled kernels
    tracemalloc.start()
    correction = correct_motion(moved, (2, 2, 2))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    displacement_mm = correction.compute_displacement(frame_count - 1)[lesion].mean(axis=0)
    assert displacement_mm == pytest.approx(2 * shifts[-1], abs=0.3)
    assert peak_bytes < 20 * moved.nbytes
