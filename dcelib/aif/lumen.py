"""Which of a vessel's voxels contain blood and nothing else.

Purity cannot tell, because it ignores scale. The rise in signal can: it is proportional to the fraction of
blood, so it has a plateau. Unlike concentration, it does not favour voxels with a dark baseline.
"""

import numpy as np
from scipy import ndimage

from dcelib._utils.curves import estimate_noise
from dcelib.aif.scan import Scan

__all__ = ["select_lumen"]

PLATEAU_TOLERANCE = 0.03  # relative differences below this count as none
RINGING = 0.05  # relative SD within a lumen, from truncation and from resampling
MAX_TAIL_NOISE, MAX_AVERAGED_COUNT = 0.02, 12  # less pure voxels are added until the mean is this precise
MAX_SHAPE_DEVIATION = 0.1  # median, of tail over peak within a lumen
MIN_NEIGHBOUR_RATIO = 0.6  # beside an interior voxel, more than half of each voxel is blood


def select_lumen(
    scan: Scan, voxels: np.ndarray, rise: np.ndarray, peak_frames: np.ndarray
) -> tuple[np.ndarray, bool]:
    """Return the indices of the full ones of `voxels` (n, 3), and whether those are clear of the wall.

    `rise` is (n, frames) without gaps, and `peak_frames` are the indices of the first pass.
    """
    enhancement, axis = scan.enhancement, scan.enhancement.slice_axis
    amplitude, uptake = rise[:, peak_frames].mean(axis=1), rise[:, scan.tail_frames].mean(axis=1)
    # Flow and motion make a vessel noisier than the rest of the image.
    roughness = np.nan_to_num(estimate_noise(rise[:, scan.tail_frames.start :]))
    noise = max(enhancement.noise, float(np.median(roughness[amplitude >= 0.8 * amplitude.max()])))
    min_count = int(min((noise / (MAX_TAIL_NOISE * max(uptake.max(), 1e-9))) ** 2, MAX_AVERAGED_COUNT))
    high = np.flatnonzero(_find_plateau(amplitude, max(noise, RINGING * amplitude.max()), 3 * min_count))
    offsets = np.argwhere(enhancement.in_plane) - 1
    neighbours = np.clip(voxels[high, None] + offsets, 0, np.array(scan.signal.shape[:3]) - 1).reshape(-1, 3)
    around = scan.fill_gaps(scan.get_rise(neighbours))[:, peak_frames].mean(axis=1).reshape(len(high), -1)
    is_interior = around.min(axis=1) > MIN_NEIGHBOUR_RATIO * amplitude[high]
    # Blood has one shape within a slice, while leaking tissue of the same height has many.
    slices, shapes = voxels[high, axis], uptake[high] / np.maximum(amplitude[high], 1e-9)
    deviation = np.median(np.abs(shapes / np.maximum(ndimage.median(shapes, slices, slices), 1e-9) - 1))
    if deviation > MAX_SHAPE_DEVIATION or is_interior.sum() < max(min(3, len(voxels)), len(high) / 8):
        return _select_in_thin_vessel(amplitude, uptake, roughness, noise, min_count), False

    # One percent of fat adds several to a voxel's baseline, so the neighbours must be full too.
    interior, fullness = high[is_interior], around[is_interior].mean(axis=1)
    slices = voxels[interior, axis]
    highest = np.asarray(ndimage.maximum(fullness, slices, slices))  # in each voxel's slice
    interior = interior[_find_plateau(fullness / highest, noise / 2 / highest.mean(), min_count)]
    if scan.blood is None:
        return interior, True
    # Inflow brightens the baseline where blood enters the slab, so the slices with the darkest baseline are
    # kept, and at least a third of the voxels. Fewer would be selected by their noise, or by ringing.
    baseline, slices = enhancement.baseline_signal[tuple(voxels[interior].T)], voxels[interior, axis]
    ratio = np.asarray(ndimage.median(uptake[interior] / baseline, slices, slices))
    sample_count = len(scan.times_s[enhancement.baseline]) * len(interior) / len(np.unique(slices))
    error = 1.25 * noise / np.sqrt(sample_count) * np.median(ratio / baseline)
    return interior[_find_plateau(ratio, error, max(min_count, len(interior) // 3))], True


def _select_in_thin_vessel(
    amplitude: np.ndarray, uptake: np.ndarray, roughness: np.ndarray, noise: float, min_count: int
) -> np.ndarray:
    strong = np.flatnonzero(amplitude >= amplitude.max() - 0.3 * abs(amplitude.max()))
    # A pulsating wall can be full in the few frames of the first pass, but its tail is noisy.
    strong = strong[roughness[strong] <= 2 * roughness[strong].min() + 0.01 * np.abs(uptake[strong]).mean()]
    # Leakage adds less to the first pass than to the tail, so blood is highest in their difference.
    ratio = np.max(amplitude[strong] / np.maximum(uptake[strong], 1e-9))
    blood = amplitude[strong] - 0.7 * ratio * uptake[strong]
    return strong[
        _find_plateau(blood, 0.25 * noise, min_count) & (blood >= blood.max() - 0.2 * abs(blood.max()))
    ]


def _find_plateau(values: np.ndarray, noise: float, min_count: int) -> np.ndarray:
    """Which `values` are level with the highest within `noise` (SD), or among the `min_count` highest."""
    is_level = values >= values.max()
    for _ in range(10):
        level = np.median(values[is_level])
        previous, is_level = is_level, values >= level - max(PLATEAU_TOLERANCE * abs(level), 2 * noise)
        if np.array_equal(previous, is_level):
            break
    is_level[np.argsort(-values, kind="stable")[:min_count]] = True
    return is_level & (values >= 0.7 * level) if level > 0 else is_level
