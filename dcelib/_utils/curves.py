"""Properties of sampled curves, each defined once. Time is the last axis, in seconds."""

import numpy as np

from dcelib._utils.parallel import kernel

__all__ = [
    "DELAY_RANGE_S",
    "FIRST_PASS_RATIO",
    "SLOW_FRAME_S",
    "compute_peak_to_tail_ratio",
    "estimate_noise",
    "find_arrival_time",
    "has_first_pass",
    "has_slow_frames",
    "interpolate_missing_samples",
]

DELAY_RANGE_S = (-15.0, 30.0)  # tissue after the input; negative where the vessel lies downstream
SLOW_FRAME_S = 10.0  # about the duration of a first pass
FIRST_PASS_RATIO = 2.0  # peak over tail; Parker's curve has about 10, and most tissue under 1.5
ARRIVAL_FRACTION = 0.1  # of the peak
_NORMAL_MEDIAN_DEVIATION = 0.6745


def interpolate_missing_samples(curves: np.ndarray, times_s: np.ndarray) -> np.ndarray:
    """Copy `curves` (..., frames), with non-finite samples linear in time and constant at both ends.

    The copy is float32 unless `curves` needs float64. A curve without a finite sample is unchanged.
    """
    filled = np.array(curves, np.result_type(curves, np.float32), order="C")
    _interpolate_rows(filled.reshape(-1, filled.shape[-1]), np.array(times_s, float))
    return filled


@kernel
def _interpolate_rows(curves: np.ndarray, times_s: np.ndarray) -> None:
    for curve in curves:
        previous = -1
        for frame in range(len(curve)):
            if np.isfinite(curve[frame]):
                start = curve[previous if previous >= 0 else frame]
                for gap in range(previous + 1, frame):
                    fraction = (times_s[gap] - times_s[previous]) / (times_s[frame] - times_s[previous])
                    curve[gap] = start + (curve[frame] - start) * fraction if previous >= 0 else start
                previous = frame
        if previous >= 0:
            for gap in range(previous + 1, len(curve)):
                curve[gap] = curve[previous]


def estimate_noise(curves: np.ndarray) -> np.ndarray:
    """Estimate the noise SD of each of `curves` (..., frames) from its median second difference.

    A bolus hardly moves that median. NaN samples are skipped; a curve without three consecutive
    valid samples gives NaN.
    """
    if np.shape(curves)[-1] < 3:
        return np.full(np.shape(curves)[:-1], np.nan)
    differences = np.sort(np.abs(np.diff(np.asarray(curves, np.result_type(curves, np.float32)), 2)))
    count = np.isfinite(differences).sum(axis=-1, keepdims=True)  # NaN sorts last
    middle = np.take_along_axis(differences, np.concatenate([(count - 1) // 2, count // 2], axis=-1), -1)
    # A second difference of white noise has 6 times its variance.
    return middle.mean(axis=-1) / (_NORMAL_MEDIAN_DEVIATION * 6**0.5)


def find_arrival_time(curve: np.ndarray, times_s: np.ndarray, fraction: float = ARRIVAL_FRACTION) -> float:
    """Find when `curve` (frames,), zero at baseline, last rises through `fraction` of its peak.

    The search runs backwards from the peak, so that earlier noise is ignored, and interpolates
    between frames. A curve that starts above the threshold gives `times_s[0]`.
    """
    peak = int(np.argmax(curve))
    threshold = fraction * curve[peak]
    below = np.flatnonzero(curve[:peak] < threshold)
    rise = slice(below[-1], below[-1] + 2) if below.size else slice(1)
    return float(np.interp(threshold, curve[rise], times_s[rise]))


def compute_peak_to_tail_ratio(curves: np.ndarray) -> np.ndarray:
    """Divide the peak of each of `curves` (..., frames) by the mean of its last quarter of frames."""
    tail = curves[..., -max(1, curves.shape[-1] // 4) :].mean(axis=-1)
    return curves.max(axis=-1) / np.maximum(tail, 1e-12)


def has_first_pass(curves: np.ndarray) -> np.ndarray:
    """Test whether each of `curves` (..., frames) peaks at `FIRST_PASS_RATIO` times its tail or more."""
    return compute_peak_to_tail_ratio(curves) >= FIRST_PASS_RATIO


def has_slow_frames(times_s: np.ndarray) -> bool:
    """Test whether nine in ten frame intervals exceed `SLOW_FRAME_S`.

    Protocols with a variable frame rate sample the bolus with their shortest intervals.
    """
    return bool(np.percentile(np.diff(times_s), 10) > SLOW_FRAME_S)
