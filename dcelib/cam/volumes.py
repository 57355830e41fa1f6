"""From weights to volumes: the plane on which a voxel's compartments fill it exactly.

A voxel's weights are its fractions times each compartment's Ktrans. If the fractions sum to one, the weights
lie on a plane whose intercepts are those Ktrans values, whether or not any voxel is pure.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import ndtri

from dcelib.cam.steps import fit_nonnegative_weights

__all__ = ["MAX_PLANE_SCATTER", "Plane", "PureWeights", "Weights", "estimate_pure_weights", "fit_plane"]

OUTLIER_Z = 4.5  # voxels this many SDs from the plane do not belong to it
MAX_INTERCEPT_SD = 1 / 3  # relative; an intercept is used if it is 3 SDs from zero
MAX_SHRINKAGE = 0.999  # of a variance that the plane removes; the rest keeps covariances invertible
MAX_DEFLATION = 0.98  # of the moments that is subtracted as noise, likewise
MIN_SCATTER_VARIANCE = 1e-5  # gives noise-free voxels a finite weight
ITERATION_COUNT = 4  # of the regression; more change no simulated result
# The constants below were chosen on simulated tumours.
MAX_PLANE_SCATTER = 0.3  # the SD of the voxels' total fractions up to which the plane is used
MAX_NOISE_FRACTION = 0.8  # of the voxels' least variance; beyond it they do not determine a plane
DEGENERATE_NOISE_FRACTION = 2  # beyond it, not even noise spreads the voxels
MAX_ADDED_SCATTER = 0.03  # by which the plane through pure plasma may fit worse
EDGE_QUANTILE = 0.99  # of a compartment's weights, less one SD of noise: its richest voxels
FALLBACK_QUANTILE = 0.9  # of the local weights, where there is no plane
MIN_EDGE_FRACTION = 0.1  # of the richest voxels' weight: the least value for a rare compartment
FALLBACK_SD = 0.35  # the relative SD assumed for a weight that is not an intercept
# Blind, this fraction of voxels above this fraction of the plasma edge shows pure plasma, to this SD.
PURE_VOXEL_FRACTION, PURE_EDGE_FRACTION, PURE_PLASMA_SD = 0.07, 0.85, 0.015


@dataclass(frozen=True)
class Weights:
    """Voxels' least-squares weights on a basis, with noise of covariance `level**2 * covariance`."""

    values: np.ndarray  # (voxels, J)
    level: np.ndarray  # (voxels,)
    covariance: np.ndarray  # (J, J)

    @classmethod
    def fit(cls, white: np.ndarray, level: np.ndarray, rows: np.ndarray) -> Self:
        inverse = np.linalg.pinv(rows)
        return cls(white @ inverse, level, inverse.T @ inverse)

    @property
    def errors(self) -> np.ndarray:
        """(voxels, J) the SD of each weight."""
        return np.outer(self.level, np.sqrt(np.diag(self.covariance)))


@dataclass(frozen=True)
class Plane:
    """`weights @ normal` is one with SD `scatter`, before noise."""

    normal: np.ndarray  # (J,)
    scatter: float
    normal_errors: np.ndarray  # (J, J) a covariance factor

    def shrink_weights(self, weights: Weights) -> tuple[np.ndarray, np.ndarray]:
        """Return the weights moved towards the plane as far as their noise allows, and each voxel's gain.

        A voxel's covariance falls by `level**2 * gain` times the square of `covariance @ normal`.
        """
        direction = weights.covariance @ self.normal
        variance = self.normal @ direction + (self.scatter / weights.level) ** 2
        distance = 1 - weights.values @ self.normal
        is_near = distance**2 < variance * (OUTLIER_Z * weights.level) ** 2
        gain = (self.scatter < MAX_PLANE_SCATTER) * is_near / variance
        return weights.values + np.outer(gain * distance, direction), gain

    def fit_nonnegative(self, weights: Weights) -> np.ndarray:
        """Return the (voxels, J) likeliest non-negative weights, given that voxels lie near the plane."""
        values, gain = self.shrink_weights(weights)
        direction = weights.covariance @ self.normal
        covariance = weights.covariance - MAX_SHRINKAGE * np.median(gain) * np.outer(direction, direction)
        variances, axes = np.linalg.eigh(covariance)
        metric = axes / np.sqrt(np.maximum(variances, 1e-12 * variances[-1]))
        return fit_nonnegative_weights(values @ metric, metric)


@dataclass(frozen=True)
class PureWeights:
    """For each compartment, the weight of a voxel that holds nothing else."""

    values: np.ndarray  # (J,)
    errors: np.ndarray  # (errors, J) a covariance factor of the logs
    is_intercept: np.ndarray  # (J,) taken from the plane, and not from the richest voxels
    max_fraction: np.ndarray  # (J,) the fraction of an intercept that the richest voxels reach


def fit_plane(weights: Weights, has_true_plasma: bool = False) -> Plane:
    """Regress one on the weights, allowing for their noise and ignoring voxels far from the plane.

    Voxels that vary too little, as when all have one plasma volume, lie on many planes. If the last weight
    is a true plasma volume, the plane through pure plasma is then taken, provided that it fits as well.
    """
    plane, noise_fraction = _regress(weights, len(weights.covariance))
    if has_true_plasma and noise_fraction > MAX_NOISE_FRACTION:
        constrained = _regress(weights, len(weights.covariance) - 1)[0]
        return constrained if constrained.scatter < np.hypot(plane.scatter, MAX_ADDED_SCATTER) else plane
    return plane


def estimate_pure_weights(weights: Weights, plane: Plane, mixing: np.ndarray, blind: bool) -> PureWeights:
    """Take the plane's intercepts where they are reliable, and otherwise the richest voxels' weights.

    `mixing` (errors, J, J) holds the errors of the compartment curves, as amounts of each other.
    """
    values, gain = plane.shrink_weights(weights)
    reduction = np.outer(gain, (weights.covariance @ plane.normal) ** 2)
    errors = weights.level[:, None] * np.sqrt(np.diag(weights.covariance) - MAX_SHRINKAGE * reduction)
    edges = np.maximum(np.quantile(values - errors, EDGE_QUANTILE, axis=0), errors.min(axis=0))
    max_fraction = edges * plane.normal
    normal = np.maximum(plane.normal, 1e-3 / edges)
    intercept_errors = np.vstack([plane.normal_errors, mixing @ plane.normal]) / normal
    has_plane = plane.scatter < MAX_PLANE_SCATTER
    is_determined = np.linalg.norm(plane.normal_errors, axis=0) < MAX_INTERCEPT_SD * normal
    is_intercept = has_plane & is_determined & (max_fraction > plane.scatter)
    model_sd = np.where(is_intercept, 2 * plane.scatter**2, FALLBACK_SD)  # the regression's bias
    if blind:  # a slight error in a rate moves the plasma corner far along the plane
        is_intercept[-1] &= max_fraction[-1] < 1 - 2 * np.linalg.norm(intercept_errors[:, -1])
        is_pure = np.mean(values[:, -1] > PURE_EDGE_FRACTION * edges[-1]) > PURE_VOXEL_FRACTION
        if not is_intercept[-1]:
            model_sd[-1] = PURE_PLASMA_SD if is_pure else FALLBACK_SD
    is_richest = values >= np.minimum(edges, values.max(axis=0))
    richest = is_richest.T @ values / is_richest.sum(axis=0)[:, None]
    edge_errors = np.pad(np.einsum("jk,akj->aj", richest, mixing) / edges, ((len(normal), 0), (0, 0)))
    # Where voxels differ widely in uptake, the richest are outliers.
    fallback = (
        edges
        if has_plane
        else np.quantile(values, FALLBACK_QUANTILE, axis=0).clip(min=MIN_EDGE_FRACTION * edges)
    )
    return PureWeights(
        np.where(is_intercept, 1 / normal, fallback),
        np.vstack([np.where(is_intercept, intercept_errors, edge_errors), np.diag(model_sd)]),
        is_intercept,
        max_fraction,
    )


def _regress(weights: Weights, free_count: int) -> tuple[Plane, float]:
    """Fit the first `free_count` terms of the normal, the rest being one: errors in variables (Fuller 1987).

    Also returns the fraction of the voxels' least variance that is noise.
    """
    values, variance, covariance = weights.values, weights.level**2, weights.covariance
    design, target = values[:, :free_count], 1 - values[:, free_count:].sum(axis=1)
    precision, normal = 1 / (variance + np.median(variance)), np.ones(len(covariance))
    normal[:free_count] = np.linalg.lstsq(design.T * precision @ design, precision * target @ design)[0]
    scatter_variance = (np.median(np.abs(1 - values @ normal)) / ndtri(0.75)) ** 2
    for iteration in range(ITERATION_COUNT):
        distance, noise_variance = 1 - values @ normal, variance * (normal @ covariance @ normal)
        is_near = distance**2 < OUTLIER_Z**2 * (noise_variance + scatter_variance)
        is_near |= ~is_near.any()  # identical curves can all miss a degenerate plane
        if iteration:
            information = is_near / (noise_variance + scatter_variance) ** 2
            scatter_variance = max(
                np.average(distance**2 - noise_variance, weights=information), MIN_SCATTER_VARIANCE
            )
        precision = is_near / (noise_variance + scatter_variance)
        moments = design.T * precision @ design
        # Noise inflates the moments. Subtracting it must leave them positive definite.
        inflation = covariance[:free_count] * (precision @ variance)
        noise_fraction = np.inf
        if np.linalg.cond(moments) < 1e14:
            noise_fraction = np.linalg.eigvals(np.linalg.solve(moments, inflation[:, :free_count])).real.max()
        inflation *= min(1, MAX_DEFLATION / noise_fraction)
        inverse = np.linalg.pinv(moments - inflation[:, :free_count], hermitian=True)
        normal[:free_count] = inverse @ (precision * target @ design + inflation[:, free_count:].sum(axis=1))
    scores = values * (1 - values @ normal)[:, None] + np.outer(variance, covariance @ normal)
    factor = np.linalg.qr(precision[:, None] * scores[:, :free_count], "r") @ inverse
    errors = np.pad(factor, [(0, len(normal) - size) for size in factor.shape])
    if noise_fraction > DEGENERATE_NOISE_FRACTION:  # the scores would hide that there is no plane
        errors = np.diag(normal)
    return Plane(normal, float(np.sqrt(scatter_variance)), errors), noise_fraction
