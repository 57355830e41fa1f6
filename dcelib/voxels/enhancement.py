"""Model-free maps of a series with few time points, as in a clinical breast protocol."""

import numpy as np

from dcelib.voxels.maps import Map

EARLY_TIME_S = 120.0  # after the last frame before contrast
MIN_EARLY_ENHANCEMENT = 10.0  # percent; below it, the ratio's denominator is mostly noise


def compute_enhancement_maps(
    signal: np.ndarray, baseline: np.ndarray, elapsed_s: np.ndarray
) -> dict[str, Map]:
    """Compute early and late enhancement in percent, and the signal enhancement ratio (SER).

    Parameters
    ----------
    signal : (..., frames) array
        The frames after contrast. The last is the late one; of the others, the one nearest to
        `EARLY_TIME_S` is the early one.
    baseline : (...) array
        The signal before contrast.
    elapsed_s : (frames,) array
        Time since the last frame before contrast.

    Examples
    --------
    >>> maps = compute_enhancement_maps(np.array([250.0, 200.0]), np.array(100.0), np.array([90, 400]))
    >>> [float(image.values) for image in maps.values()]
    [150.0, 100.0, 1.5]
    """
    early_frame = np.abs(elapsed_s[: max(len(elapsed_s) - 1, 1)] - EARLY_TIME_S).argmin()
    with np.errstate(all="ignore"):
        early, late = (
            np.where(baseline > 0, 100 * (signal[..., frame] / baseline - 1), np.nan).astype(np.float32)
            for frame in (early_frame, -1)
        )
        ratio = np.where((early >= MIN_EARLY_ENHANCEMENT) & (late > 0), early / late, np.float32(np.nan))
    description = "Signal increase {:.0f} s after the last frame before contrast."
    return {
        "early_enhancement": Map(early, "%", description.format(elapsed_s[early_frame])),
        "late_enhancement": Map(late, "%", description.format(elapsed_s[-1])),
        "ser": Map(ratio, "", "Signal enhancement ratio, early over late enhancement; above 1 is washout."),
    }
