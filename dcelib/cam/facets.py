"""Blind, the rates come from the facets of the simplex.

In the Laplace domain every curve is one shared function times a polynomial q of degree J - 1, and a voxel
lacks the tissue of rate k exactly when q(-k) = 0. So each rate defines a plane in the space of weights, and
the tumour's rates are those whose planes touch the cloud of voxels without cutting it.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtr

from dcelib._utils.curves import compute_peak_to_tail_ratio
from dcelib.cam.input_model import LOG_RATE_STEP, RATE_RANGE, Sampling
from dcelib.cam.steps import Z_95
from dcelib.cam.subspace import Subspace
from dcelib.cam.volumes import MAX_PLANE_SCATTER, Weights, fit_plane

__all__ = ["Cloud", "Facet", "estimate_facets", "move_subspace"]

RATE_GRID = np.geomspace(0.01, 8, 56)  # 1/min
EDGE_GRID = np.exp(np.arange(-0.95, 0.6, 0.04))  # around the smallest simplex's rate, which errs upwards
SEARCH_VOXEL_COUNT, EDGE_VOXEL_COUNT = 400, 2000
MIN_RATE_RATIO = 1.1  # between adjacent facets
MAX_ITERATION_COUNT = 12
MAX_LOG_RATE_STEP = 0.15  # of Newton's method, whose quadratic model holds only near the facet
# The constants below were chosen on simulated tumours.
MIN_TOTAL_FRACTION = 0.2  # of a voxel that its compartments fill; it keeps the normalisation stable
MIN_FRACTION_SD = 0.008  # no fraction is taken as known better than this
PURE_QUANTILE = 0.95  # of the heights, which stands for a pure voxel's
ON_FACET_FRACTION = 0.05  # a voxel with less of a tissue lies on its facet
MIN_SUPPORT = 0.05  # the fraction of voxels on a facet, below which it is not determined
SEARCH_OUTLIER_WEIGHT = 0.002  # of the Cauchy tails in the search
# In noise SDs: voxels on a facet or just inside it lie about EDGE_OFFSET deep, and each SD that a voxel lies
# beyond OUTSIDE_RANGE[0] outside it, up to OUTSIDE_RANGE[1], costs OUTSIDE_COST votes.
EDGE_OFFSET, OUTSIDE_RANGE, OUTSIDE_COST = 0.7, (1.5, 4.5), 6
VOTE_VARIANCE = 10  # added to that of the votes, so that a few voxels make no edge
EDGE_WIDTH = 0.3  # in log rate: maxima of the votes this close belong to one edge
RIVAL_MARGIN = 0.2  # of the best score: rates within it span about 4 SDs
# A tissue's fraction of a voxel is a mixture of half-normals with these SDs and normals with these means.
# The slowest facet drifts outwards if it has normals, and the others inwards if they have none.
SLOWEST_MIXTURE = ((0.0, 0.05, 0.15, 0.4, 0.8), ())
OTHER_MIXTURE = ((0.0, 0.05, 0.15, 0.4), (0.45, 0.8))
NORMAL_COMPONENT_SD = 0.2
SEGMENT_COUNT = 4  # each segment of a facet has its own mixture; one mixture doubles the slow rate's error
INITIAL_SUPPORT = 0.2  # pseudo-counts per voxel that draw a facet to the cloud; they halve at each iteration
OUTLIER_WEIGHT, OUTLIER_SCALE = 0.01, 1.5  # the Laplace tail outside a facet; its scale is in noise SDs
EDGE_BIAS = 0.08  # noise moves a sharp edge inwards by this many SDs, over the fraction of voxels on it
MIN_FAST_RATE_SD = 0.01  # of the log rate of every facet but the slowest
# With one tissue: the peak over tail below which a curve is not plasma, and that of a usual plasma curve.
MIN_PLASMA_PEAK_RATIO, USUAL_PLASMA_PEAK_RATIO = 2.5, 6.0
USUAL_PLASMA_LOG_RATE_SD = 0.4


@dataclass(frozen=True)
class Facet:
    """The plane on which one tissue is absent."""

    rate: float
    error: float  # the SD of the log rate
    response: np.ndarray  # (J, J): weights @ (1 + M) moves the log rate by sum(response * M)
    support: float  # the fraction of voxels that lie on the facet


class Cloud:
    """The voxels' weights on the basis of `rates`, and their heights above the plane of any other rate."""

    def __init__(self, weights: Weights, size: np.ndarray, rates: np.ndarray, sampling: Sampling) -> None:
        self.weights, self.rates = weights, rates
        self.step_min = np.diff(sampling.times_s).mean() / 60 * (sampling.convolution == "rectangle")
        plane = fit_plane(weights)
        self.values, self.gain = plane.shrink_weights(weights)
        self.shrink_direction = weights.covariance @ plane.normal
        is_filled = plane.scatter < MAX_PLANE_SCATTER
        self.size = np.maximum(self.values @ plane.normal, MIN_TOTAL_FRACTION) if is_filled else size

    def compute_roots(self, rates: np.ndarray) -> np.ndarray:
        """Return where q is evaluated: minus the rate, or its counterpart for the rectangle sum."""
        return np.expm1(-rates * self.step_min) / self.step_min if self.step_min else -rates

    def compute_normals(self, rates: np.ndarray, basis_rates: np.ndarray | None = None) -> np.ndarray:
        """Return (rates, J) normals: `weights @ normal` is q there, by default in the cloud's basis."""
        roots = self.compute_roots(rates)
        gaps = roots[:, None] - self.compute_roots(self.rates if basis_rates is None else basis_rates)
        others = np.where(np.eye(len(self.rates), dtype=bool), 1, gaps[:, None]).prod(axis=-1)
        return np.column_stack([others * (1 + self.step_min * roots[:, None]), gaps.prod(axis=1)])

    def compute_corners(self, rates: np.ndarray) -> np.ndarray:
        """Return the (J, J) weights of the corners for `rates`: each lies on every facet but its own."""
        return np.linalg.pinv(np.vstack([self.compute_normals(rates), np.eye(len(rates) + 1)[-1]])).T

    def compute_heights(self, rates: np.ndarray, count: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return q and the SD of its noise, each (rates, voxels), for the first `count` voxels."""
        normals = self.compute_normals(rates)
        variance = np.einsum("ij,ij->i", normals @ self.weights.covariance, normals)[:, None]
        shrunk = variance - np.outer((normals @ self.shrink_direction) ** 2, self.gain[:count])
        errors = self.weights.level[:count] * np.sqrt(np.maximum(shrunk, 1e-6 * variance))
        return normals @ self.values[:count].T, errors


def search_rates(cloud: Cloud) -> np.ndarray:
    """Return the grid rates, slowest first, of the smallest simplex that holds the voxels within noise."""
    heights, errors = cloud.compute_heights(RATE_GRID, SEARCH_VOXEL_COUNT)
    size, roots, scores = cloud.size[:SEARCH_VOXEL_COUNT], cloud.compute_roots(RATE_GRID), []
    for sign in 1, -1:  # q changes sign from each facet to the next
        # Heights are half-normal, whose SD is sqrt(pi / 2) times its mean.
        mean = (np.maximum(sign * heights, errors / 2) / size).mean(axis=1, keepdims=True) * size
        width = np.sqrt(np.pi / 2) * mean
        spread = np.hypot(errors, width)
        inside = 2 * _gaussian(heights / spread) * ndtr(sign * heights / errors * width / spread)
        density = (inside + SEARCH_OUTLIER_WEIGHT / (1 + (heights / spread) ** 2)) / spread
        scores.append(np.log(density).mean(axis=1) + np.log1p(cloud.step_min * roots + 1e-12))
    with np.errstate(divide="ignore"):  # the volume is a Vandermonde determinant
        log_gaps = np.log(np.maximum(roots[:, None] - roots, 0))
    # Add one rate at a time, slowest first, keeping the best chain that ends at each rate.
    chains, total = np.arange(len(RATE_GRID))[:, None], scores[0]
    for rank in range(1, len(cloud.rates)):
        extended = total[:, None] + log_gaps[chains].sum(axis=1) + scores[rank % 2]
        chains = np.column_stack([chains[extended.argmax(axis=0)], np.arange(len(RATE_GRID))])
        total = extended.max(axis=0)
    return RATE_GRID[chains[total.argmax()]]


def estimate_facets(cloud: Cloud, basis: np.ndarray) -> tuple[Facet, ...]:
    """Return the facets of the cloud, fastest first.

    With one tissue the facet is only an upper bound, as the most vascular voxels may still hold tissue. If
    they are too flat for plasma, the rate is lowered until the plasma curve has a usual first pass.
    """
    rates = search_rates(cloud)
    limits = np.append(rates[1:] / MIN_RATE_RATIO, RATE_RANGE[1])
    found = [maximise_facet_likelihood(cloud, rates[0], 0)]
    for rank in range(1, len(rates)):
        # The smallest simplex may rest on the most vascular voxels, and the likelihood gains by cutting off
        # a corner. So the likelihood counts only as far as voxels lie on the facet.
        trials = np.unique((rates[rank] * EDGE_GRID).clip(MIN_RATE_RATIO * found[-1].rate, limits[rank]))
        edge, edge_error = find_sharpest_edge(cloud, trials, rank, rates[rank])
        facet = maximise_facet_likelihood(cloud, edge, rank)
        difference = np.log(facet.rate / edge)
        error = np.hypot(facet.error, (1 - facet.support) * np.hypot(difference / 2, edge_error))
        found.append(replace(facet, rate=edge * np.exp(facet.support * difference), error=error))
    if len(found) > 1:
        return tuple(sorted(found, key=lambda facet: -facet.rate))
    candidates = np.geomspace(found[0].rate, RATE_RANGE[0], 120)
    corners = np.array([cloud.compute_corners(rate)[-1] for rate in candidates[:, None]])
    ratios = compute_peak_to_tail_ratio(corners @ basis)
    if ratios[0] > MIN_PLASMA_PEAK_RATIO:
        return (found[0],)
    rate = candidates[np.abs(1 / ratios - 1 / USUAL_PLASMA_PEAK_RATIO).argmin()]
    error = max(USUAL_PLASMA_LOG_RATE_SD, np.log(found[0].rate / rate) / Z_95)
    return (replace(found[0], rate=rate, error=error, support=0.0),)


def find_sharpest_edge(cloud: Cloud, trials: np.ndarray, rank: int, rate: float) -> tuple[float, float]:
    """Return the trial rate with most voxels just inside its plane and fewest outside, and its log's SD."""
    heights, errors = cloud.compute_heights(trials, EDGE_VOXEL_COUNT)
    errors = np.hypot(errors, MIN_FRACTION_SD * np.abs(heights).mean(axis=1, keepdims=True))
    z = ((-1) ** rank * heights / errors).astype(np.float32)
    votes = (z + EDGE_OFFSET) * _gaussian(z)
    costs = OUTSIDE_COST * (np.clip(-z, *OUTSIDE_RANGE) - OUTSIDE_RANGE[0])
    scores = (votes - costs).sum(axis=1) / np.sqrt((votes**2).sum(axis=1) + VOTE_VARIANCE)
    # A gap in the cloud gives two edges. The one nearer `rate` is preferred.
    distances, scores = np.log(trials / rate), scores / (abs(scores.max()) + 1e-9)
    is_near = np.abs(distances - distances[np.argmax(scores - distances**2)]) < EDGE_WIDTH
    best = np.argmax(np.where(is_near, scores, -np.inf))
    return float(trials[best]), float(np.ptp(distances[scores >= scores.max() - RIVAL_MARGIN]) / 4)


def maximise_facet_likelihood(cloud: Cloud, rate: float, rank: int) -> Facet:
    """Move the facet of the `rank`-th slowest tissue to where the voxels' heights above it are likeliest."""
    sign = (-1) ** rank
    widths, means = (np.array(part, np.float32) for part in (OTHER_MIXTURE if rank else SLOWEST_MIXTURE))
    component_count, pure_index = len(widths) + len(means), int(PURE_QUANTILE * len(cloud.size))

    def standardise(log_rate: float) -> np.ndarray:
        """In noise SDs: each voxel's height, its derivative by log rate, a pure voxel's height, and one."""
        heights, errors = cloud.compute_heights(np.exp([log_rate, log_rate + LOG_RATE_STEP]))
        pure = np.partition(np.abs(heights[0]) / cloud.size, pure_index)[pure_index] * cloud.size / errors[0]
        z = sign * heights / errors
        rows = [z[0], (z[1] - z[0]) / LOG_RATE_STEP, pure, 1 / errors[0]]
        return np.array(rows) / np.hypot(1, MIN_FRACTION_SD * pure)

    log_rate = np.log(rate)
    _, slope, pure, _ = standardise(log_rate)
    evenly = np.linspace(0, len(pure) - 1, len(pure) // SEGMENT_COUNT * SEGMENT_COUNT, dtype=int)
    segments = np.argsort(slope / pure)[evenly].reshape(SEGMENT_COUNT, 1, -1)
    mixture = np.full((SEGMENT_COUNT, 1, component_count), 1 / component_count)
    for iteration in range(MAX_ITERATION_COUNT):
        z, slope, pure, unit = standardise(log_rate)[:, segments]
        density, derivative = _compute_densities(z.astype(np.float32), pure.astype(np.float32), widths, means)
        prior = 0.5 + INITIAL_SUPPORT * segments.shape[2] * 0.5**iteration * (np.arange(component_count) < 2)
        total = segments.shape[2] + prior.sum()
        for _ in range(3 if iteration else 10):  # EM
            mixture = (mixture * ((1 / (mixture @ density)) @ density.mT) + prior) / total
        likelihood = mixture @ density
        score = mixture @ derivative / likelihood
        # One Newton step in the log rate and the log mixture together; the mixture is eliminated first.
        memberships, gradients = density * mixture.mT / likelihood, score * slope
        covariance = np.linalg.inv(memberships @ memberships.mT + np.diag(prior))
        mixture_gradient = memberships.sum(axis=2, keepdims=True) + prior[:, None] - total * mixture.mT
        coupling = covariance @ (memberships @ gradients.mT)
        partial_gradients = gradients - coupling.mT @ memberships
        information = (partial_gradients * gradients).sum() + 1
        step = (gradients.sum() - (coupling * mixture_gradient).sum() - log_rate + np.log(rate)) / information
        has_converged = iteration > 2 and step**2 < max(0.1 / information, 1e-5)
        step = np.clip(
            step / (1 + 2 * iteration // MAX_ITERATION_COUNT), -MAX_LOG_RATE_STEP, MAX_LOG_RATE_STEP
        )
        mixture = mixture * np.exp(np.clip(covariance @ mixture_gradient - coupling * step, -1, 1)).mT
        log_rate = np.clip(log_rate + step, *np.log(RATE_RANGE))
        if has_converged:
            break

    influence = (partial_gradients * score * unit).ravel() @ cloud.values[segments.ravel()] / information
    response = -np.outer(influence, sign * cloud.compute_normals(np.exp([log_rate]))[0])
    proximity = _gaussian(z / np.hypot(1, ON_FACET_FRACTION * pure))
    log_rate_per_sd = (proximity * np.abs(slope)).sum() / ((proximity * slope**2).sum() + 1e-30)
    support = float(np.mean(z < ON_FACET_FRACTION * pure + 1))
    bias = EDGE_BIAS * log_rate_per_sd / max(support, MIN_SUPPORT)
    if rank == 0:  # only the slowest facet's bias has a known sign
        log_rate = max(log_rate - bias, np.log(RATE_RANGE[0]))
    error = np.sqrt(1 / information + bias**2 + MIN_FAST_RATE_SD**2 * (rank > 0))
    return Facet(float(np.exp(log_rate)), float(error), response, support)


def move_subspace(cloud: Cloud, space: Subspace, found: tuple[Facet, ...], whitener: np.ndarray) -> Subspace:
    """Return `space` with the facets' rates and errors. Its span and the plasma curve's tail are kept."""

    def transform(rates: np.ndarray, basis: np.ndarray) -> np.ndarray:
        # A tissue's corner has q = 1 at its own rate; the convolution of the plasma corner has this q.
        corners = cloud.compute_corners(rates)
        leading_coefficient = 1 + cloud.step_min * corners[-1, :-1].sum()
        corners[:-1] *= leading_coefficient * np.diag(cloud.compute_normals(rates, rates))[:, None]
        return corners @ basis

    rates = np.array([facet.rate for facet in found])
    for index in range(1, len(rates)):  # equal rates would make the corners singular
        rates[index] = min(rates[index], 0.99 * rates[index - 1])
    basis = transform(rates, space.basis)
    derivatives = [
        (transform(rates * np.exp(step), space.basis) - basis) / LOG_RATE_STEP
        for step in LOG_RATE_STEP * np.eye(len(rates))
    ]
    # An error of the basis changes every voxel's weights, and through them the facets.
    mixing = -space.basis_errors @ whitener @ np.linalg.pinv(space.basis @ whitener)
    propagated = np.tensordot(mixing, [facet.response for facet in found], ([1, 2], [1, 2]))
    rate_errors = np.vstack([propagated, np.diag([facet.error for facet in found])])
    basis_errors = np.tensordot(rate_errors, derivatives, 1)
    basis_errors[: len(propagated)] += transform(rates, space.basis_errors)
    tail = slice(2 * basis.shape[1] // 3, None)
    height = basis[-1, tail].mean()
    basis_errors -= basis_errors[:, -1:, tail].mean(axis=2, keepdims=True) / height * basis
    scale = np.abs(space.basis[-1, tail].mean() / height)
    return replace(
        space, rates=rates, basis=scale * basis, rate_errors=rate_errors, basis_errors=scale * basis_errors
    )


def _gaussian(z: np.ndarray) -> np.ndarray:
    return np.exp(-0.5 * np.minimum(z**2, 80))  # the limit avoids denormal numbers, which are slow


def _compute_densities(
    z: np.ndarray, pure: np.ndarray, widths: np.ndarray, means: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each component's density under unit noise and its derivative: (segments, components, voxels)."""
    scales = pure * np.append(widths, np.full_like(means, NORMAL_COMPONENT_SD))[:, None]
    precision = 1 / (1 + scales**2)
    offsets = z - pure * np.append(0 * widths, means)[:, None]
    density = _gaussian(offsets * np.sqrt(precision)) * np.sqrt(precision)
    derivative = -offsets * precision * density
    half = slice(1, len(widths))  # a half-normal plus noise is a skew normal
    skew = scales[:, half] * np.sqrt(precision[:, half])
    inside, edge = 2 * ndtr(skew * z), (2 / np.pi) ** 0.5 * skew * _gaussian(skew * z)
    derivative[:, half] = derivative[:, half] * inside + density[:, half] * edge
    density[:, half] *= inside
    tail = OUTLIER_WEIGHT * np.exp(-np.minimum(np.abs(z) / OUTLIER_SCALE, 25))
    return (density + tail).astype(float), (derivative + tail * (z < 0) / OUTLIER_SCALE).astype(float)
