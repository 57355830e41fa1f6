"""Detection of the ceiling at which a scanner or a converter clipped the signal."""

import numpy as np

__all__ = ["find_signal_ceiling"]

MIN_TIE_COUNT = 5  # noisy samples tie at their maximum less often than this
TIE_RATIO = 3  # ties at the maximum over those at any value just below it


def find_signal_ceiling(signal: np.ndarray, noise: float) -> float:
    """Return the value at which `signal` (x, y, z, frames) is clipped, or infinity.

    Clipped samples tie at the maximum. So do identical voxels without `noise` (SD), but in one frame only.

    Parameters
    ----------
    signal : (x, y, z, frames) array
    noise : float
        In the unit of `signal`.

    Examples
    --------
    >>> find_signal_ceiling(np.arange(5000).clip(0, 4095).reshape(10, 10, 1, 50), noise=5)
    4095.0
    """
    frame_maxima = np.array([np.fmax.reduce(frame, axis=None) for frame in np.moveaxis(signal, 3, 0)], float)
    maximum = float(np.fmax.reduce(frame_maxima))
    if not 0 < maximum < np.inf:
        return np.inf
    frames = (signal[..., index].ravel("K") for index in np.flatnonzero(frame_maxima >= 0.9 * maximum))
    _, counts = np.unique(
        np.concatenate([frame[frame >= 0.9 * maximum] for frame in frames]), return_counts=True
    )
    is_noisy = noise > max(1e-4 * maximum, 0.5 * np.issubdtype(signal.dtype, np.integer))
    if maximum >= 255 and np.log2(maximum + 1).is_integer():  # the limit of a bit depth
        is_clipped = counts[-1] > 1 and (is_noisy or np.sum(frame_maxima == maximum) > 1)
    else:
        is_clipped = is_noisy and counts[-1] >= max(MIN_TIE_COUNT, TIE_RATIO * counts[:-1].max(initial=0))
    return maximum if is_clipped else np.inf
