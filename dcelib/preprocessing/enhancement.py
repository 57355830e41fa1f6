"""The baseline of a series, its noise and each voxel's uptake."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from dcelib._utils.curves import estimate_noise, has_slow_frames, interpolate_missing_samples
from dcelib.errors import Diagnostic, InputError
from dcelib.preprocessing import baseline
from dcelib.study import find_slice_axis

__all__ = ["Enhancement", "compute_enhancement", "find_highest_voxels", "gather_curves"]

MIN_FRAME_COUNT = 3
MIN_NOISE_FRAME_COUNT = 10  # with fewer, the bolus dominates the second differences
SAMPLE_SIZE = 4000  # voxels; enough to time the bolus and to measure noise
MAX_SAMPLE_VALUES = 1_000_000  # voxels times frames
LEADING_VOXEL_COUNT = 9  # few enough for a small artery, and too many for an outlier
EARLY_DURATION_S = 10.0  # the early rise ends at the peak of the first pass, or after this time
MAX_DRIFT_RATIO = 0.1  # of the baseline signal; drift and motion rarely change a voxel by more
MAX_DRIFT_MM = 0.01
MIN_THRESHOLD_RATIO = 0.02  # of those limits, for a series without drift or motion


@dataclass(frozen=True)
class Enhancement:
    """Volumes are (x, y, z) float32 in the series' own unit; rises are above `baseline_signal`."""

    baseline: slice  # the steady frames before any contrast
    baseline_signal: np.ndarray  # their mean; zero for a series in mM
    peak: np.ndarray  # the highest rise
    early: np.ndarray  # the mean rise in the first seconds of the bolus
    uptake: np.ndarray  # the mean rise after the baseline
    enhancing: np.ndarray  # bool
    noise: float  # SD of one sample
    arrival_s: float  # the last frame before the main bolus reaches the first voxels
    slice_axis: int
    diagnostics: tuple[Diagnostic, ...] = ()

    @property
    def in_plane(self) -> np.ndarray:
        """(3, 3, 3) bool: a voxel and its four neighbours in the same slice."""
        cross = ndimage.generate_binary_structure(3, 1)
        cross.swapaxes(0, self.slice_axis)[[0, 2]] = False
        return cross

    def body_area(self, slice_index: int) -> int:
        """The number of voxels in a slice that are not air; all of them for a series in mM."""
        image = np.nan_to_num(np.moveaxis(self.baseline_signal, self.slice_axis, 0)[slice_index])
        return int(np.sum(image >= 0.3 * image.mean()))


def compute_enhancement(
    signal: np.ndarray,
    times_s: np.ndarray,
    is_concentration: bool = False,
    baseline_frames: int | None = None,
    voxel_mm: ArrayLike = (1, 1, 1),
) -> Enhancement:
    """Find the baseline and the enhancing voxels of a series, without copying it.

    Parameters
    ----------
    signal
        (x, y, z, frames), at least 3 frames; NaN where a sample is missing.
    times_s
        (frames,) seconds.
    is_concentration
        Whether `signal` is in mM, so that no baseline is subtracted.
    baseline_frames
        The number of frames before the bolus; detected by default.
    voxel_mm
        The voxel size, which determines the slice axis.

    Examples
    --------
    >>> signal = np.full((4, 4, 1, 6), 100.0) + [0, 0, 50, 80, 90, 90]
    >>> compute_enhancement(signal, 60.0 * np.arange(6)).baseline
    slice(0, 2, None)
    """
    frame_count = signal.shape[3]
    if frame_count < MIN_FRAME_COUNT:
        raise InputError(f"A dynamic series needs at least {MIN_FRAME_COUNT} frames; got {frame_count}.")
    if baseline_frames is not None and baseline_frames > frame_count - 2:
        raise InputError(
            f"baseline_frames must leave 2 of the {frame_count} frames; got {baseline_frames}.",
            "baseline_frames",
        )
    has_fast_frames = not has_slow_frames(times_s)
    late = _average_frames(signal[..., -max(1, frame_count // 4) :])
    tissue = _sample_body(signal, late, is_concentration)
    noise = float(np.median(estimate_noise(tissue)))
    start = 0 if is_concentration else baseline.count_transient_frames(tissue, has_fast_frames)
    leading_curve, onset_frames = _find_onset_frames(signal[..., start:], late)
    stop, bolus_frame, peak_frame = (start + onset_frames).tolist()
    test_frame = baseline.find_test_bolus_frame(leading_curve, times_s[start:], bolus_frame - start)
    diagnostics = []
    if test_frame is not None:
        stop = start + test_frame
        message = (
            f"A test bolus arrives at {times_s[stop]:.0f} s, before the main bolus. The baseline ends there. "
            "A measured input function includes it, but a population curve does not."
        )
        diagnostics.append(Diagnostic("test_bolus", message, ("baseline_frames", "aif")))
    if baseline_frames is not None:
        start, stop = min(start, baseline_frames - 1), baseline_frames

    before = np.zeros_like(late) if is_concentration else _average_frames(signal[..., start:stop])
    uptake = _average_frames(signal[..., stop:]) - before
    peak = np.fmax.reduce(signal[..., stop:], axis=3).astype(np.float32) - before
    error = noise * np.sqrt(1 / (frame_count - stop) + (0 if is_concentration else 1 / (stop - start)))
    sustained = uptake - (peak - uptake) / (frame_count - stop - 1)  # the highest frame may be a spike
    is_significant = (np.abs(sustained) > 4 * error) & (is_concentration | (before > 2 * noise))
    drift = MAX_DRIFT_MM if is_concentration else MAX_DRIFT_RATIO * before
    enhancing = _select_enhancing_voxels(sustained, is_significant, drift)

    if start:
        message = f"The signal is not steady until frame {start} (from 0); the baseline starts there."
        diagnostics.append(Diagnostic("transient_frames", message, severity="info"))
    if stop - start == 1 and baseline_frames is None and not is_concentration:
        if has_fast_frames and baseline.has_initial_contrast(tissue[:, start:], late - before):
            raise InputError(
                "The signal changes from the first frame, so the series seems to have no image before "
                "contrast. Add those images, or set baseline_frames to 1 if the first frame is one.",
                "baseline_frames",
            )
        message = (
            "Only one frame precedes the bolus. Its noise enters every concentration, and if it already "
            "has contrast, they are all too low."
        )
        diagnostics.append(Diagnostic("single_baseline_frame", message, ("baseline_frames",)))
    early_limit = int(np.searchsorted(times_s, times_s[bolus_frame] + EARLY_DURATION_S))
    early_stop = min(max(peak_frame, bolus_frame + 1) + 1, early_limit)
    return Enhancement(
        baseline=slice(start, stop),
        baseline_signal=before,
        peak=peak,
        early=_average_frames(signal[..., bolus_frame:early_stop]) - before,
        uptake=uptake,
        enhancing=enhancing,
        noise=noise,
        arrival_s=float(times_s[bolus_frame - 1]),
        slice_axis=find_slice_axis(signal.shape[:3], np.asarray(voxel_mm)),
        diagnostics=tuple(diagnostics),
    )


def gather_curves(signal: np.ndarray, voxels: np.ndarray) -> np.ndarray:
    """Return the (n, frames) samples of `signal` (x, y, z, frames) at `voxels` (n, 3), in its own type.

    Parameters
    ----------
    signal : (x, y, z, frames) array
    voxels : (n, 3) int array

    Examples
    --------
    >>> gather_curves(np.ones((4, 4, 2, 9)), np.array([[0, 0, 0], [3, 1, 1]])).shape
    (2, 9)
    """
    if not signal.flags.f_contiguous:
        return signal[tuple(voxels.T)]
    # Files store whole frames in turn, so gathering frame by frame is several times faster.
    indices = np.ravel_multi_index(tuple(voxels.T), signal.shape[:3], order="F")
    return np.ascontiguousarray(signal.T.reshape(signal.shape[3], -1).take(indices, axis=1).T)


def find_highest_voxels(volume: np.ndarray, count: int, mask: np.ndarray | None = None) -> np.ndarray:
    """Return (n, 3): up to `count` finite voxels of `volume` within `mask`, in descending order."""
    values = volume.ravel("F")
    is_eligible = np.isfinite(values) if mask is None else np.isfinite(values) & mask.ravel("F")
    if (stride := int(is_eligible.sum()) // (100 * count)) > 1:
        # A threshold from a subsample avoids partitioning the whole volume. It keeps about 2 * count voxels.
        sample = np.sort(values[::stride][is_eligible[::stride]])[-(2 * count // stride + 20) :]
        is_high = is_eligible & (values >= sample.min(initial=np.inf))
        is_eligible = is_high if is_high.sum() >= count else is_eligible
    indices = np.flatnonzero(is_eligible)
    if len(indices) > count:
        indices = np.sort(indices[np.argpartition(-values[indices], count)[:count]])
    indices = indices[np.argsort(-values[indices], kind="stable")]
    return np.column_stack(np.unravel_index(indices, volume.shape, order="F"))


def _select_enhancing_voxels(
    rise: np.ndarray, is_significant: np.ndarray, drift: np.ndarray | float
) -> np.ndarray:
    """Drift and motion darken as many voxels as they brighten, so the darkening sets the threshold."""
    ratio = np.divide(rise, drift, out=np.zeros_like(rise), where=is_significant)
    brighter_count, darker_count = np.count_nonzero(ratio > 1), np.count_nonzero(ratio < -1)
    if brighter_count <= 1.5 * darker_count or brighter_count < min(5, rise.size):
        raise _create_no_enhancement_error()
    sample = ratio.ravel("K")[:: 1 + rise.size // 100_000]
    darkening = -np.quantile(sample[sample != 0], 0.005) if sample.any() else 1
    return ratio > np.clip(darkening, MIN_THRESHOLD_RATIO, 1)


def _find_onset_frames(signal: np.ndarray, late: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The curve of the first voxels to enhance; and its first frames with a trace of contrast, with a clear
    amount, and near the peak of the first pass.
    """
    first = next(frame for frame in np.moveaxis(signal, 3, 0) if not np.isnan(frame).all())
    voxels = find_highest_voxels(late - first, _get_sample_size(signal))
    onset = baseline.find_first_enhanced_frame(_gather_complete_curves(signal, voxels))
    # An artery leads the tissue, and may be too small to count above. By now it is the brightest.
    curve = _compute_leading_curve(signal, late, onset, 2, LEADING_VOXEL_COUNT, is_required=True)
    onset = baseline.find_onset_frame(curve, onset)
    # Bright organs may have dominated that curve. They cannot in one frame, nor if one voxel decides.
    for frame_count, voxel_count in ((1, LEADING_VOXEL_COUNT), (2, 1)):
        earlier = _compute_leading_curve(signal, late, onset, frame_count, voxel_count, is_required=False)
        if np.sort(earlier)[-2] > np.sort(curve)[-2] / 2:  # otherwise it is noise, motion or a spike
            curve, onset = earlier, baseline.find_onset_frame(earlier, onset)
    rise = curve[onset:]
    peak = int(np.argmax(rise > 0.9 * rise.max()))
    trace_frames = np.flatnonzero(rise[:peak] < 0.05 * rise.max() + 2 * estimate_noise(curve))
    return curve, onset + np.array([0, trace_frames.max(initial=-1) + 1, peak])


def _compute_leading_curve(
    signal: np.ndarray, late: np.ndarray, onset: int, frame_count: int, voxel_count: int, is_required: bool
) -> np.ndarray:
    """The median rise of the `voxel_count` brightest voxels, and similar ones, in frames from `onset`."""
    before = _average_frames(signal[..., :onset])
    rise = _average_frames(signal[..., onset : onset + frame_count]) - before
    if np.isnan(rise).all():  # the frames are missing
        rise = late - before
    rise[late <= (1 + MAX_DRIFT_RATIO) * before] = 0
    voxels = find_highest_voxels(rise, 30 * LEADING_VOXEL_COUNT)
    curves = _gather_complete_curves(signal, voxels)
    heights = curves[:, onset : onset + frame_count].mean(axis=1) - curves[:, :onset].mean(axis=1)
    heights *= rise[tuple(voxels.T)] > 0
    if signal.shape[3] >= MIN_NOISE_FRAME_COUNT:
        # Ghosts are selected by their noise, and would confirm any onset.
        is_significant = heights > 5 * estimate_noise(curves)
        if is_significant.any():
            curves, heights = curves[is_significant], heights[is_significant]
        elif not is_required:
            return np.zeros(signal.shape[3])
    curves = curves[heights >= np.sort(heights)[-voxel_count:][0] - 0.25 * abs(heights.max())]
    return np.median(curves - curves[:, :onset].mean(axis=1, keepdims=True), axis=0)


def _create_no_enhancement_error() -> InputError:
    return InputError(
        "Nothing in this series enhances above its noise and its baseline. Check that it is the dynamic "
        "scan itself, with its frames in order, and that contrast was injected after it began. If it "
        "is already in mM, set concentration.",
        "concentration",
    )


def _average_frames(signal: np.ndarray) -> np.ndarray:
    """The mean of the finite samples over frames, in float32 so that integers cannot overflow."""
    with np.errstate(invalid="ignore"):
        mean = signal.mean(axis=3, dtype=np.float32)
        if (has_gap := ~np.isfinite(mean)).any():
            total, count = np.zeros_like(mean), np.zeros_like(mean)
            for frame in np.moveaxis(signal, 3, 0):
                is_finite = np.isfinite(frame)
                np.add(total, frame, out=total, where=is_finite)
                count += is_finite
            mean[has_gap] = (total / count)[has_gap]
    return mean


def _get_sample_size(signal: np.ndarray) -> int:
    return min(SAMPLE_SIZE, MAX_SAMPLE_VALUES // signal.shape[3])


def _gather_complete_curves(signal: np.ndarray, voxels: np.ndarray) -> np.ndarray:
    curves = gather_curves(signal, voxels).astype(np.float32)
    curves = curves[np.isfinite(curves).any(axis=1)]
    if not len(curves):
        raise _create_no_enhancement_error()
    return interpolate_missing_samples(curves, np.arange(signal.shape[3]))


def _sample_body(signal: np.ndarray, late: np.ndarray, is_concentration: bool) -> np.ndarray:
    """Curves from the whole body, without air or a blank background."""
    values = late.ravel("F")
    positive = values[values > 0]
    if not positive.size:
        raise _create_no_enhancement_error()
    indices = np.flatnonzero(values >= min(positive.mean(), positive.max()))  # a mean can round upwards
    indices = indices[:: max(1, len(indices) // _get_sample_size(signal))]
    curves = _gather_complete_curves(signal, np.column_stack(np.unravel_index(indices, late.shape, "F")))
    return curves if is_concentration else np.maximum(curves, 1e-3 * positive.mean())
