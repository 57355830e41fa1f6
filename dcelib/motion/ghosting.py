"""Down-weighting of frames that ghosts corrupt.

A weighted least-squares fit equals an unweighted one in which each residual is multiplied by its weight.
With an interpolation between the intact frames in place of the fitted curve, every later fit is weighted
without reading any weights.
"""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import median_filter

from dcelib._utils.curves import interpolate_missing_samples

NEIGHBOUR_COUNT = 4  # frames that predict a frame
WINDOW_FRAME_COUNT = 7  # whose median residual variance is the expected one
MAX_WEIGHT = 0.5  # of a corrupted frame; resampling alone varies the noise variance by up to 1.6
MIN_GHOST_RATIO = 0.01  # SD over the median signal; weaker ghosts do not affect a fit
SAMPLE_VOXEL_COUNT, MIN_VOXEL_COUNT = 4000, 200
MAX_SAMPLE_COUNT = 1_000_000  # voxels times frames
# A ghost may cover little of the air. The second value is that quantile of a squared standard normal.
RESIDUAL_QUANTILE, NORMAL_SQUARE_QUANTILE = 0.9, 2.706
BOLUS_FRAME_COUNT = 2  # after the baseline; a fit cannot infer them from the others


class Ghost(NamedTuple):
    """A corrupted frame."""

    frame: int
    weight: float  # its inverse variance, over that of an intact frame
    noise: float  # the SD of an intact frame's residual


def find_ghosts(frames: np.ndarray) -> list[Ghost]:
    """Find the `frames` (frames, a, b, c) that the adjacent frames predict much worse than usual.

    Unlike misregistration, a ghost reaches the darkest voxels, usually air. Unlike the bolus, it reaches
    tissue that hardly enhances. Both must show it.
    """
    curves = _sample_curves(frames)
    if len(curves) < WINDOW_FRAME_COUNT or curves.shape[1] < MIN_VOXEL_COUNT:
        return []
    low, high = np.sort(curves, axis=0)[[len(curves) // 10, -1 - len(curves) // 10]]
    is_bright, is_dark = high >= min(high.mean(), high.max()), high <= np.quantile(high, 0.25)
    is_steady = is_bright & (high - low <= np.median((high - low)[is_bright]))
    min_variance = (MIN_GHOST_RATIO * np.median(low[is_bright])) ** 2 + 1e-30
    is_corrupted = np.ones(len(curves), bool)
    for selection in (is_dark, is_steady):
        variances = _measure_residual_variance(np.ascontiguousarray(curves[:, selection]))
        expected = np.maximum(median_filter(variances, WINDOW_FRAME_COUNT, mode="mirror"), min_variance)
        is_corrupted &= expected < MAX_WEIGHT * variances
        if not is_corrupted.any():
            break
    return [
        Ghost(frame, float(expected[frame] / variances[frame]), float(np.sqrt(expected[frame])))
        for frame in np.flatnonzero(is_corrupted).tolist()
    ]


def downweight_frames(frames: np.ndarray, ghosts: list[Ghost], baseline_count: int) -> None:
    """Move each corrupted frame of the float32 `frames` towards the intact frames around it, in place.

    Where the curve bends too much to be interpolated, the sample becomes NaN, unless the bend exceeds the
    ghost. As the bolus arrives a sample keeps more weight, and so does a single frame before contrast.
    """
    intact = np.delete(np.arange(len(frames)), [ghost.frame for ghost in ghosts])
    for frame, weight, noise in ghosts:
        start = np.clip(
            np.searchsorted(intact, frame) - NEIGHBOUR_COUNT // 2, 0, len(intact) - NEIGHBOUR_COUNT
        )
        neighbours = intact[start : start + NEIGHBOUR_COUNT]
        linear = [np.interp(frame, neighbours, row) for row in np.eye(NEIGHBOUR_COUNT)]
        cubic = np.linalg.inv(np.vander(neighbours - frame))[-1]
        coefficients = np.array([linear, cubic - linear], np.float32)
        is_essential = baseline_count == frame + 1 == 1 or 0 <= frame - baseline_count < BOLUS_FRAME_COUNT
        for samples in frames.swapaxes(0, 1):  # one slice at a time bounds the memory
            predicted, error = np.tensordot(coefficients, samples[neighbours], 1)
            residual = samples[frame] - predicted
            if is_essential:
                variance = np.maximum(samples[neighbours].var(axis=0), noise**2)
                samples[frame] -= np.nan_to_num(residual / (1 + variance / (noise**2 / weight - noise**2)))
            else:  # a ghost is stronger in some voxels than its frame's weight says, so there is a limit
                weighted = np.clip(weight * residual, -noise * weight**0.5, noise * weight**0.5)
                is_informative = (np.abs(error) > 2 * noise / weight**0.5) & (frame >= baseline_count)
                choices = predicted + weighted, samples[frame]
                samples[frame] = np.select([np.abs(error) < noise, is_informative], choices, np.nan)


def _sample_curves(frames: np.ndarray) -> np.ndarray:
    """(frames, voxels) from the whole image, without a constant background or voxels that leave the slab."""
    count = np.clip(MAX_SAMPLE_COUNT // len(frames), 4 * MIN_VOXEL_COUNT, SAMPLE_VOXEL_COUNT)
    voxels = np.sort(
        np.random.default_rng(0).choice(frames[0].size, min(count, frames[0].size), replace=False)
    )
    curves = frames[:, *np.unravel_index(voxels, frames.shape[1:])].astype(float)
    is_finite = np.isfinite(curves)
    is_complete = is_finite[is_finite.any(axis=1)].all(
        axis=0
    )  # apart from frames that are missing as a whole
    curves = interpolate_missing_samples(curves.T[is_complete], np.arange(len(frames)))
    return curves[np.mean(np.abs(np.diff(curves)) > 0, axis=1) > 0.5].T


def _measure_residual_variance(curves: np.ndarray) -> np.ndarray:
    """(frames,): what the regression of each frame of `curves` (frames, voxels) on its neighbours leaves."""
    indices = np.arange(len(curves))[:, None]
    windows = np.clip(indices - NEIGHBOUR_COUNT // 2, 0, len(curves) - NEIGHBOUR_COUNT - 1)
    windows = windows + np.arange(NEIGHBOUR_COUNT + 1)
    predictors = curves[windows[windows != indices].reshape(len(curves), -1)]
    inverse = np.linalg.pinv(predictors @ predictors.mT, hermitian=True)
    residuals = curves - ((inverse @ (predictors @ curves[..., None])).mT @ predictors)[:, 0]
    return np.quantile(residuals**2, RESIDUAL_QUANTILE, axis=1) / NORMAL_SQUARE_QUANTILE
