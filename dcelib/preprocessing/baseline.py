"""Which frames precede the bolus. Curves are (n, frames) without missing samples."""

import numpy as np

from dcelib._utils.curves import estimate_noise

MAX_DRIFT_FRACTION = 0.2  # of the peak; an artery passes it within two frames
MIN_TEST_BOLUS_LEAD_S = 15.0  # a first pass ends within this time
MIN_TEST_BOLUS_RATIO = 0.03  # of the main peak; a test bolus is about a tenth of the dose


def count_transient_frames(tissue: np.ndarray, has_fast_frames: bool) -> int:
    """Count the leading frames before the steady state, from the signal of ordinary `tissue`."""
    steps = np.median(tissue[:, 1:] / tissue[:, :-1], axis=0) - 1
    tolerance = max(0.015, 4 * np.median(np.abs(steps[len(steps) // 2 :])))
    # Contrast only raises the signal, so a decrease is the approach to the steady state. An increase
    # could be the bolus, unless it ends within one fast frame.
    if has_fast_frames and len(steps) > 3 and steps[0] > max(tolerance, 10 * np.abs(steps[1:3]).max()):
        return 1
    return min(int(np.argmin(steps < -tolerance)), tissue.shape[1] - 3)


def find_first_enhanced_frame(curves: np.ndarray) -> int:
    """Find the first frame with contrast in the earliest of the strongly enhancing `curves`."""
    frame_count = curves.shape[1]
    rise = curves - curves[:, :1]
    final = rise[:, -max(1, frame_count // 4) :].mean(axis=1)
    # A lasting displacement is also a step, but seldom as large as that of the brightest voxels.
    is_strong = final >= min(0.5 * np.sort(final)[-1 - np.sum(final > 0) // 100], final.max())
    # After the last frame below half the final level: noise can only delay this estimate.
    half_frames = frame_count - np.argmax(rise[is_strong, ::-1] < final[is_strong, None] / 2, axis=1)
    early_frame = np.quantile(half_frames, 0.2, method="lower")
    median = np.median(rise[is_strong][half_frames <= early_frame], axis=0)
    half_frame = np.argmax(median > (median.min() + median.max()) / 2)
    return find_onset_frame(median, int(np.clip(min(early_frame, half_frame), 1, frame_count - 2)))


def find_onset_frame(curve: np.ndarray, frame: int) -> int:
    """Search `curve` backwards from `frame`, which has contrast, for the first frame of that rise."""
    noise = float(estimate_noise(curve))
    if frame > 5:  # a pulsating vessel is noisier once it is bright
        noise = min(noise, 1.5 * curve[: frame - 2].std(ddof=1))
    margin = max(1.5 * noise, 0.002 * np.ptp(curve))
    onset = frame
    while onset > 1 and curve[onset - 1] - np.median(curve[: onset - 1]) > margin:
        onset -= 1
    # A slight rise that never levels off before the bolus is drift or residual motion.
    clear_frame = min(frame, int(np.argmax(curve - curve[0] > MAX_DRIFT_FRACTION * np.ptp(curve))))
    return clear_frame if onset == 1 and clear_frame > 2 else onset


def find_test_bolus_frame(curve: np.ndarray, times_s: np.ndarray, bolus_frame: int) -> int | None:
    """Find the first frame of an injection before `bolus_frame` in the arterial `curve`, if there is one.

    It leaves a lasting offset, which distinguishes it from motion and pulsation.
    """
    stop = int(np.searchsorted(times_s, times_s[bolus_frame] - MIN_TEST_BOLUS_LEAD_S))
    if stop < 4:
        return None
    before = curve[: bolus_frame - 1]
    peak = int(before[:stop].argmax())
    onset = find_onset_frame(before, max(peak, 1))
    offset, noise = np.median(before[:onset]), estimate_noise(before)
    remainder = before[peak + 1 :] - offset
    is_large = before[peak] - offset > max(8 * noise, MIN_TEST_BOLUS_RATIO * np.ptp(curve))
    is_lasting = remainder.size > 1 and np.quantile(remainder, 0.25) > 0.05 * (before[peak] - offset) + noise
    return onset if is_large and is_lasting else None


def has_initial_contrast(tissue: np.ndarray, change: np.ndarray) -> bool:
    """Test whether the first of fast frames has contrast; `change` is each voxel's from there to the end.

    Either `tissue` rises at nearly its highest rate at once, or vessels fall as much as anything rises.
    """
    steps = np.diff(tissue.mean(axis=0))
    lowest, highest = np.nanquantile(change, [0.001, 0.999])
    return bool(steps[0] > 0.7 * steps.max() or -lowest > 0.7 * highest)
