"""The steps of CAM-CM that the published and the robust method share."""

import warnings

import numpy as np
from scipy.cluster.vq import kmeans2, vq

from dcelib._utils.curves import estimate_noise, find_arrival_time, interpolate_missing_samples
from dcelib.cam.result import Hull

__all__ = [
    "assign_clusters",
    "average_bins",
    "count_baseline_frames",
    "filter_voxels",
    "fit_nonnegative_weights",
    "impute_missing_samples",
    "is_at_limit",
    "normalise",
    "project",
    "select_bins",
]

COMPARTMENT_COUNTS = range(2, 7)
Z_95 = 1.96
BOLUS_SCALE_S = 15.0  # curves change on this time scale at arrival, and ever more slowly after it
MAX_FILTER_REFERENCE = 60  # in noise SDs: at the paper's 5%, a curve 3 times its noise is always kept
MAX_MISSING_FRACTION = 0.3  # of a curve's samples
IMPUTATION_RANKS = (2, 3, 3, 3, 4, 4, 6)  # a high rank at once would learn the interpolation's error
SUBSAMPLE_SIZE = 1000  # voxels that suffice for a median, principal directions or cluster centres
CHUNK_SIZE = 2048  # voxels whose intermediate arrays stay in the cache


def select_bins(times_s: np.ndarray, arrival_s: float, count: int) -> np.ndarray:
    """Return the first index of each of at most `count` bins, which widen away from the bolus."""
    elapsed = (times_s - arrival_s) / BOLUS_SCALE_S
    warped = np.arcsinh(elapsed)
    return np.unique(((warped - warped[0]) / np.ptp(warped) * (count - 1)).round(), return_index=True)[1]


def average_bins(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Average the finite `values` along the last axis in the bins that begin at `starts`; NaN if none."""
    is_finite = np.isfinite(values)
    sums = np.add.reduceat(np.where(is_finite, values, 0), starts, axis=-1, dtype=float)
    counts = np.add.reduceat(is_finite, starts, axis=-1, dtype=np.int32)
    return sums / np.where(counts, counts, np.nan)


def impute_missing_samples(curves: np.ndarray, times_s: np.ndarray) -> np.ndarray:
    """Return (voxels, frames) curves without missing samples; a curve that lacks too many is all NaN.

    Linear interpolation would cut off a peak, so it only starts a prediction from the curve's other samples
    by probabilistic PCA of the curves' shapes.
    """
    is_known = np.isfinite(curves)
    if is_known.all():
        return curves
    is_usable = is_known.mean(axis=1) >= 1 - MAX_MISSING_FRACTION
    imputed = interpolate_missing_samples(curves, times_s)
    imputed[~is_usable] = np.nan
    incomplete = np.flatnonzero(is_usable & ~is_known.all(axis=1))
    sample = _subsample(np.flatnonzero(is_usable))
    for iteration, rank in enumerate(
        np.minimum(IMPUTATION_RANKS, len(times_s) // 2) if len(incomplete) else []
    ):
        voxels = incomplete if iteration == len(IMPUTATION_RANKS) - 1 else np.intersect1d(sample, incomplete)
        shapes = imputed[sample] / (np.linalg.norm(imputed[sample], axis=1, keepdims=True) + 1e-12)
        values, vectors = np.linalg.eigh(shapes.T @ shapes)
        noise = max(values[:-rank].mean(), 0) + 1e-8 * values[-1] + 1e-30
        loadings = vectors[:, -rank:] * np.sqrt(np.maximum(values[-rank:] / noise - 1, 0))
        products = (loadings[:, :, None] * loadings[:, None]).reshape(len(loadings), -1)
        known = is_known[voxels]
        precision = (known @ products).reshape(-1, rank, rank) + np.eye(rank)
        scores = np.linalg.solve(precision, (known * imputed[voxels] @ loadings)[..., None])[..., 0]
        imputed[voxels] = np.where(known, imputed[voxels], scores @ loadings.T)
    return imputed


def filter_voxels(
    curves: np.ndarray,
    intensity_threshold: float = 0.05,
    variation_threshold: float = 0.05,
    reference_quantile: float = 1.0,
) -> np.ndarray:
    """Mask the (voxels, frames) curves that pass both filters of Chen section III-A.

    A curve's mean and its SD over time must each reach the given fraction of their `reference_quantile`
    among the curves. Curves that are not finite, or have no positive sum to normalise by, never pass.

    The paper filters signal. In concentration, plasma can be 50 times brighter than pure tissue, and the
    filters would discard the corners that are sought. So the reference is limited by a curve's own noise.
    """
    with np.errstate(invalid="ignore", over="ignore"):
        measures = np.nan_to_num([curves.mean(axis=1), curves.std(axis=1)], posinf=0, neginf=0)
    is_positive = measures[0] > 0
    if not is_positive.any():
        return is_positive
    thresholds = np.array([[intensity_threshold], [variation_threshold]])
    reference = np.quantile(measures[:, is_positive], reference_quantile, axis=1, keepdims=True)
    mask = (measures > thresholds * reference).all(axis=0)
    weak = np.flatnonzero(~mask & is_positive)
    reference = np.minimum(reference, MAX_FILTER_REFERENCE * estimate_noise(curves[weak]))
    mask[weak] = (measures[:, weak] > thresholds * reference).all(axis=0)
    return mask


def count_baseline_frames(curves: np.ndarray, times_s: np.ndarray) -> int:
    """Count the frames before the median of (voxels, frames) curves starts to rise."""
    sample = np.nan_to_num(interpolate_missing_samples(_subsample(curves), times_s), copy=False)
    median = np.median(sample, axis=0, overwrite_input=True)
    return int(np.searchsorted(times_s, find_arrival_time(median, times_s)))


def normalise(curves: np.ndarray) -> np.ndarray:
    """Scale curves to sum to one along the last axis, which puts them on the simplex (Chen eq. 5)."""
    return curves / curves.sum(axis=-1, keepdims=True)


def is_at_limit(rate: float, rate_range: tuple[float, float]) -> bool:
    """Test whether `rate` is within 5% of either end of `rate_range`."""
    return not 1.05 * rate_range[0] < rate < rate_range[1] / 1.05


def fit_nonnegative_weights(curves: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Return the (voxels, J) non-negative weights with which `basis` (J, frames) fits `curves` (eq. 29).

    The optimum is the plain least-squares fit on some subset of the basis, so trying every subset is
    exact, and for J up to 6 far faster than a solver call per voxel. Curves that are not finite get NaN.
    """
    span, triangle = np.linalg.qr(basis.T)
    subsets = np.arange(2 ** len(basis))[:, None, None] >> np.arange(len(basis)) & 1
    solvers = np.linalg.pinv(triangle * subsets) * subsets.mT
    weights = np.empty((len(curves), len(basis)))
    for start in range(0, len(curves), CHUNK_SIZE):
        coordinates = span.T @ curves[start : start + CHUNK_SIZE].T
        trials = solvers @ coordinates
        explained = np.einsum("sjv,jv->sv", trials, triangle.T @ coordinates)
        best = np.where(trials.min(axis=1) >= 0, explained, -1).argmax(axis=0)
        weights[start : start + CHUNK_SIZE] = trials[best, :, np.arange(len(best))]
    return weights


def project(shapes: np.ndarray, labels: np.ndarray, centres: np.ndarray, corners: np.ndarray) -> Hull:
    """Apply the convexity-preserving projection (Chen section IV-A): to 2-D, or 3-D for four corners or more.

    `shapes` (voxels, frames), `centres` and `corners` are normalised curves; `labels` is each voxel's
    cluster, or -1 where it is excluded. The axes are orthonormal and span the corners, so for J up to 4
    the hull keeps its true shape and no point moves further outside it.
    """
    origin = corners.mean(axis=0)
    spanned = min(len(corners) - 1, 3)
    axes = np.linalg.svd(corners - origin, full_matrices=False)[2][:spanned]
    if spanned == 1:  # two corners give a line; the second axis shows the main scatter about it
        scatter = shapes[labels >= 0] - origin
        scatter = scatter - scatter @ axes.T @ axes
        axes = np.vstack([axes, np.linalg.eigh(scatter.T @ scatter - axes.T @ axes)[1][:, -1]])
    # Rotate the axes so that every hull has the same orientation: the first edge runs left to right.
    rotation, sides = np.linalg.qr(axes @ (corners[1:] - corners[0]).T, mode="complete")
    rotation[:, :spanned] *= np.where(np.diag(sides) < 0, -1, 1)
    axes = rotation.T @ axes
    points = np.where(labels[:, None] >= 0, (shapes - origin) @ axes.T, np.nan)
    return Hull(points, labels, (centres - origin) @ axes.T, (corners - origin) @ axes.T)


def assign_clusters(points: np.ndarray, count: int) -> np.ndarray:
    """Label (voxels, dims) points by k-means, from 0 without gaps. It starts along their principal axis."""
    points = points - points.mean(axis=0)
    sample = _subsample(points)
    order = np.argsort(sample @ np.linalg.eigh(sample.T @ sample)[1][:, -1])
    initial = sample[order[((np.arange(count) + 0.5) / count * len(sample)).astype(int)]]
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # empty clusters are dropped
        centres = kmeans2(sample, initial, minit="matrix")[0]
    return np.unique(vq(points, centres)[0], return_inverse=True)[1]


def _subsample(rows: np.ndarray) -> np.ndarray:
    return rows[:: len(rows) // SUBSAMPLE_SIZE + 1]
