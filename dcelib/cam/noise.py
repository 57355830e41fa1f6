"""The noise of a tumour's curves: AR(1) in time, with a level for each voxel."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import toeplitz
from scipy.special import digamma, polygamma

from dcelib.cam.steps import COMPARTMENT_COUNTS, SUBSAMPLE_SIZE

__all__ = ["Noise", "build_whitener", "compute_norms", "compute_spectrum", "estimate_levels", "fit_noise"]

MAX_SIGNAL_RANK = COMPARTMENT_COUNTS[-1]  # principal directions that are set aside as signal
MIN_RELATIVE_LEVEL = 4e-3  # of a typical curve; no voxel is trusted beyond this, even without noise
MAX_LEVERAGE = 100  # a direction that under 1% of the voxels have is theirs, not the tumour's
OUTLIER_RATIO_RANGE = (2, 8)  # of an outlier's noise to the median; within it, 4 robust SDs of the log
INITIAL_CORRELATION, CORRELATION_RANGE = 0.3, (-0.5, 0.975)
MIN_SAMPLE_COUNT = 40_000  # voxels times frames; with half of it, blind rates are a fifth less accurate
CORRELATION_TOLERANCE = 0.03  # in Fisher's z
MAX_STEP_COUNT = 4  # of Fisher scoring in each pass
PASS_COUNT = 3  # over the voxels: the first finds their levels, and the second the outliers


@dataclass(frozen=True)
class Noise:
    """The fitted noise, and the voxels that are not outliers."""

    correlation: float  # between consecutive frames
    whitener: np.ndarray  # (frames, dims): `curves @ whitener` has white noise
    white: np.ndarray  # (inliers, dims)
    level: np.ndarray  # (inliers,) the SD of that noise


def fit_noise(curves: np.ndarray, frame_weights: np.ndarray, offset: bool) -> Noise:
    """Fit the noise of shuffled (voxels, frames) curves, without a kinetic model.

    The other parameters are those of `build_whitener`.
    """
    subset = curves[: max(SUBSAMPLE_SIZE, MIN_SAMPLE_COUNT // len(frame_weights))]
    correlation, inlier_mask = INITIAL_CORRELATION, np.ones(len(subset), bool)
    level = compute_norms(subset[:, frame_weights > 0]) + 1e-12  # at first every voxel has the same weight
    for index in range(PASS_COUNT):
        scaled = subset[inlier_mask] / level[inlier_mask, None]
        correlation, whitener, variances, axes = _fit_covariance(scaled, frame_weights, correlation, offset)
        white = (curves if index == PASS_COUNT - 1 else subset) @ whitener
        signal = white @ axes
        leverage = signal**2 @ (1 / (variances + 1e-12 * variances[-1])) if index else 0.0
        level, inlier_mask = estimate_levels(compute_norms(white), white.shape[1], signal, leverage)
    return Noise(correlation, whitener, white[inlier_mask], level[inlier_mask])


def _fit_covariance(
    scaled: np.ndarray, frame_weights: np.ndarray, correlation: float, offset: bool
) -> tuple[float, np.ndarray, np.ndarray, np.ndarray]:
    """Fit a few free directions plus AR(1) noise, by Fisher scoring from `correlation`.

    Returns the correlation, its whitener, and the directions' ascending variances and (dims, rank) axes.
    """
    (count, frame_count), gram = scaled.shape, scaled.T @ scaled / len(scaled)
    max_rank = max(min(MAX_SIGNAL_RANK, int(np.count_nonzero(frame_weights)) // 3, count // 8), 1)
    lags = np.arange(1, frame_count)
    for index in range(MAX_STEP_COUNT + 1):
        whitener = build_whitener(frame_weights, correlation, offset)
        values, vectors = np.linalg.eigh(whitener.T @ gram @ whitener)
        edge = np.median(values[-count:]) * (1 + np.sqrt(len(values) / count)) ** 2
        rank = int(np.clip((values > 2 * edge).sum(), 1, max_rank))  # clear of the Marchenko-Pastur edge
        # The derivative of the noise's covariance by Fisher's z, outside the signal and at constant trace.
        axes = np.maximum(frame_weights, 1)[:, None] ** -0.5 * whitener @ vectors[:, :-rank]
        slope = axes.T @ toeplitz(np.append(0, lags * correlation ** (lags - 1))) @ axes
        slope = (slope - np.eye(len(slope)) * np.diag(slope).mean()) * (1 - correlation**2)
        step = values[:-rank] @ np.diag(slope) / (values[:-rank].mean() * (slope**2).sum() + 1e-30)
        if abs(step) < CORRELATION_TOLERANCE or index == MAX_STEP_COUNT:
            break
        correlation = np.tanh(np.arctanh(correlation) + np.clip(step, -1, 1)).clip(*CORRELATION_RANGE)
    return correlation, whitener, values[-rank:], vectors[:, -rank:]


def build_whitener(frame_weights: np.ndarray, correlation: float, offset: bool) -> np.ndarray:
    """Return the (frames, dims) matrix that whitens AR(1) noise.

    `frame_weights` is the number of acquired frames that each one averages; zero leaves it out. With
    `offset`, a constant added to a curve is ignored: that is how the noise of the baseline frames appears.
    """
    frames = np.flatnonzero(frame_weights)
    carried = correlation ** np.diff(frames)
    matrix = (np.eye(len(frames)) - np.diag(carried, 1)) / np.append(1, np.sqrt(1 - carried**2))
    matrix *= np.sqrt(frame_weights[frames, None])
    if offset:  # a Householder reflection maps the constant onto the first axis, which is dropped
        normal = matrix.sum(axis=0)
        normal[0] += np.copysign(np.linalg.norm(normal), normal[0])
        matrix = (matrix - np.outer(matrix @ normal, 2 * normal / (normal @ normal)))[:, 1:]
    whitener = np.zeros((len(frame_weights), matrix.shape[1]))
    whitener[frames] = matrix
    return whitener


def compute_norms(rows: np.ndarray) -> np.ndarray:
    """Return the Euclidean norm of each row, without a temporary array."""
    return np.sqrt(np.vecdot(rows, rows))


def estimate_levels(
    norms: np.ndarray, dims: int, signal: np.ndarray, leverage: np.ndarray | float = 0.0
) -> tuple[np.ndarray, np.ndarray]:
    """Return each voxel's noise SD, and the mask of inliers.

    `signal` (voxels, rank) is the projection on orthonormal directions of whitened curves with `norms` in
    `dims` dimensions, and `leverage` its squared Mahalanobis length at a noise SD of one. An outlier has too
    much noise, both absolutely and for its signal, or too much leverage. The levels are shrunk towards their
    trend with the signal, by the empirical Bayes method of Smyth (2004).
    """
    total, explained = norms**2, np.vecdot(signal, signal)
    freedom = max(dims - signal.shape[1], 1)
    variance = np.maximum(total - explained, 0) / freedom
    variance += MIN_RELATIVE_LEVEL**2 * np.median(total) / dims
    logs, log_size = np.log(variance), np.log(np.maximum(explained, variance))
    measures = np.array([logs, logs - log_size]) / 2
    low, median, high = np.quantile(measures, [0.16, 0.5, 0.84], axis=1, keepdims=True)
    is_usual = measures <= median + np.clip(2 * (high - low), *np.log(OUTLIER_RATIO_RANGE))
    leverage = leverage / variance
    inlier_mask = is_usual.any(axis=0) & (leverage <= max(MAX_LEVERAGE, 2 * np.median(leverage)))

    logs += np.log(freedom / 2) - digamma(freedom / 2)
    design = np.column_stack([np.ones(len(logs)), log_size])
    trend = design @ np.linalg.lstsq(design.T * inlier_mask @ design, logs * inlier_mask @ design)[0]
    prior_freedom = 1 + 2 / max(np.var((logs - trend)[inlier_mask]) - polygamma(1, freedom / 2), 0.01)
    variance = (prior_freedom * np.exp(trend) + freedom * variance) / (prior_freedom + freedom)
    return np.sqrt(variance), inlier_mask


def compute_spectrum(values: np.ndarray, voxel_count: int, is_residual: bool) -> tuple[np.ndarray, float]:
    """Find the signal among the descending eigenvalues of curves with a noise level of one.

    Returns the leading variances above the noise, and the ratio of dimensions to independent voxels.
    Resampling makes neighbours share their noise, so that ratio is measured from the spread of the noise
    eigenvalues, whose variance it is (Marchenko-Pastur).
    """
    ratio, noise = len(values) / voxel_count, values[min(MAX_SIGNAL_RANK, len(values) // 2) :]
    # Without noise, rows are scaled by MIN_RELATIVE_LEVEL, which then stands for it.
    variance = max(noise.mean(), 1.0) if is_residual else 1.0
    if ratio < 1 and len(noise) > 2 * MAX_SIGNAL_RANK:
        ratio = float(np.clip(noise.var() / variance**2, ratio, 1))
    # The spiked covariance model: a signal of variance s gives the eigenvalue (1 + s) (1 + ratio / s).
    excess = np.maximum(values[:MAX_SIGNAL_RANK] / variance - 1 - ratio, 0)
    return (excess + np.sqrt(np.maximum(excess**2 - 4 * ratio, 0))) / 2 * (excess**2 > 4 * ratio), ratio
