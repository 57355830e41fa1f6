"""Robust CAM-CM: the simplex of Chen 2011, fitted to noise-weighted voxels under the kinetic model."""

from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from dcelib.cam import diagnostics, noise, selection, steps, volumes
from dcelib.cam.input_model import Sampling
from dcelib.cam.result import Compartments, Hull
from dcelib.cam.sample import VoxelSample
from dcelib.cam.selection import Model
from dcelib.kinetics import ContinuousInput, Convolution

__all__ = ["unmix"]

MAX_FITTED_VOXEL_COUNT = 20_000  # beyond this the model limits the accuracy, and noise does not
HULL_CLUSTER_COUNT = 15  # the paper finds 12 to 18
MIN_RELATIVE_SD = 0.001  # the accuracy of the convolution tables and the interpolation
MAX_INTERVAL_FACTOR = 100  # a wider interval says no more
CORNER_FRACTION = 0.05  # of the voxels, whose mean is drawn as a corner's curve


def unmix(
    curves: np.ndarray,
    times_s: np.ndarray,
    aif: np.ndarray | ContinuousInput | None,
    compartments: int | None,
    convolution: Convolution,
    seed: int,
    included: np.ndarray,
    clusters: int | None,
    frame_weights: np.ndarray,
    shape_sd: float,
    bounded: bool,
    resampled_voxels: np.ndarray | None,
    cache: dict[str, Any] | None,
) -> Compartments:
    """Unmix (voxels, frames) curves in mM, from the `included` voxels.

    `frame_weights` is the number of acquired frames that each one averages; zero leaves it out.
    """
    frame_mask, cache = frame_weights > 0, {} if cache is None else cache
    if "sample" not in cache:
        voxels = np.random.default_rng(seed).permutation(np.flatnonzero(included))[:MAX_FITTED_VOXEL_COUNT]
        fitted = curves[voxels]
        baseline_count = steps.count_baseline_frames(fitted, times_s)
        # Blind, an offset is told from the plasma curve only by frames that precede the bolus for certain.
        offset = bool(frame_mask[:baseline_count].sum() > (aif is None))
        samples = {"sample": fitted}
        if resampled_voxels is not None and aif is not None and shape_sd <= selection.UNRELIABLE_SHAPE_SD:
            samples["local_means"] = _average_neighbours(curves, resampled_voxels, included, voxels)
        for name, values in samples.items():
            noise_model = noise.fit_noise(values, frame_weights, offset)
            sampling = Sampling(times_s, convolution, noise_model.whitener)
            cache[name] = VoxelSample(noise_model, sampling, aif, shape_sd, baseline_count)
    sample = cache["sample"]
    model, mdl = selection.select_model(sample, compartments, cache.setdefault("models", {}))
    if "local_means" in cache:
        model = selection.refit_rates(cache["local_means"], model)
    plane, pure = _estimate_volumes(sample, model)
    kep_interval = _compute_interval(model.space.rates, model.space.rate_errors)
    if bounded and aif is not None and (is_overfull := pure.values[:-1] > model.space.rates).any():
        # ve = Ktrans / kep exceeds 1. Raise those rates as far as their intervals allow.
        raised = np.where(is_overfull, np.minimum(pure.values[:-1], kep_interval[:, 1]), model.space.rates)
        model = selection.fit_rates(sample, raised, np.where(is_overfull, 0, 1))
        plane, pure = _estimate_volumes(sample, model)
        refitted = _compute_interval(model.space.rates, model.space.rate_errors)
        lower, upper = np.minimum(kep_interval, refitted)[:, 0], np.maximum(kep_interval, refitted)[:, 1]
        kep_interval = np.column_stack([lower, upper])

    space = model.space
    scale, pure_errors = 1.0, pure.errors
    if aif is None:  # the plasma corner is taken as pure plasma
        scale, pure_errors = pure.values[-1], pure.errors - pure.errors[:, -1:]
    ktrans, basis = pure.values[:-1] / scale, space.basis * scale
    if aif is None and len(ktrans) == 1:
        # The plasma corner may hold tissue, by as much as would leave no plasma in the last frames.
        lowest = space.rates[0] - basis[1, -3:].mean() / basis[0, -3:].mean()
        kep_interval[0, 0] = np.clip(lowest, space.rates[0] / MAX_INTERVAL_FACTOR, kep_interval[0, 0])

    whitener = noise.build_whitener(frame_weights, sample.noise.correlation, offset=False)
    local, included = _fit_local_weights(curves, included, whitener, space.basis, plane)
    local /= scale
    result = Compartments(
        ktrans=ktrans,
        kep=space.rates,
        ktrans_interval=_compute_interval(ktrans, pure_errors[:, :-1]),
        kep_interval=kep_interval,
        local=local,
        basis=basis,
        corner_curves=_measure_corners(curves, local, included, basis) * np.append(ktrans, 1)[:, None],
        plasma=basis[-1],
        delay_s=space.delay_s,
        blind=aif is None,
        included=included,
        dropped_frames=int(frame_mask.argmax()),
        mdl=mdl,
        hull=_project_hull(curves, included, basis, clusters or HULL_CLUSTER_COUNT),
        ktrans_source=tuple("plane" if flag else "percentile" for flag in pure.is_intercept[:-1]),
    )
    return replace(result, diagnostics=diagnostics.diagnose_fit(result, sample, model, pure))


def _average_neighbours(
    curves: np.ndarray, positions: np.ndarray, included: np.ndarray, voxels: np.ndarray
) -> np.ndarray:
    """Return the mean of the `included` `curves` in the 3 x 3 x 3 block around each of `voxels` (indices).

    Interpolation mixes adjacent voxels by an amount that follows the displacement, which imitates another
    rate. A mean of mixtures has the same compartments, and hardly depends on that amount.
    """
    positions = positions - positions.min(axis=0) + 1
    indices = np.full(positions.max(axis=0) + 2, -1, np.int32)
    indices[tuple(positions[included].T)] = np.flatnonzero(included)
    total, count = np.zeros((len(voxels), curves.shape[1])), np.zeros(len(voxels))
    for offset in product((-1, 0, 1), repeat=3):
        neighbours = indices[tuple((positions[voxels] + offset).T)]
        total[neighbours >= 0] += curves[neighbours[neighbours >= 0]]
        count += neighbours >= 0
    return total / count[:, None]


def _estimate_volumes(sample: VoxelSample, model: Model) -> tuple[volumes.Plane, volumes.PureWeights]:
    space, whitener = model.space, sample.sampling.whitener
    weights = sample.fit_weights(space)
    plane = volumes.fit_plane(weights, has_true_plasma=sample.aif is not None)
    mixing = space.basis_errors @ (whitener @ np.linalg.pinv(space.basis @ whitener))
    return plane, volumes.estimate_pure_weights(weights, plane, mixing, sample.aif is None)


def _fit_local_weights(
    curves: np.ndarray, included: np.ndarray, whitener: np.ndarray, basis: np.ndarray, plane: volumes.Plane
) -> tuple[np.ndarray, np.ndarray]:
    """Return every voxel's weights (eq. 29), and `included` without outliers. Only inliers use the plane."""
    span, triangle = np.linalg.qr((basis @ whitener).T)
    coordinates = curves @ (whitener @ span)
    chunks = np.array_split(np.flatnonzero(included), len(curves) // steps.CHUNK_SIZE + 1)
    norms = np.concatenate([noise.compute_norms(curves[chunk] @ whitener) for chunk in chunks])
    level, inlier_mask = noise.estimate_levels(norms, len(span), coordinates[included])
    included = included.copy()
    included[included], level = inlier_mask, level[inlier_mask]
    local = np.empty(coordinates.shape)
    local[~included] = steps.fit_nonnegative_weights(coordinates[~included], triangle.T)
    local[included] = plane.fit_nonnegative(volumes.Weights.fit(coordinates[included], level, triangle.T))
    return local, included


def _project_hull(curves: np.ndarray, included: np.ndarray, basis: np.ndarray, cluster_count: int) -> Hull:
    """Compute the scatter simplex in a few dimensions: those of the corners, and of a quadratic."""
    axes = np.linalg.qr(np.column_stack([basis.T, np.vander(np.linspace(-1, 1, basis.shape[1]), 3)]))[0]
    shapes = curves @ axes / np.where(included, curves.sum(axis=1), np.nan)[:, None]
    labels = np.full(len(curves), -1)
    labels[included] = steps.assign_clusters(shapes[included, : len(basis)], cluster_count)
    sums = np.transpose([np.bincount(labels[included], column) for column in shapes[included].T])
    centres = sums / np.bincount(labels[included])[:, None]
    return steps.project(shapes, labels, centres, steps.normalise(basis) @ axes)


def _compute_interval(values: np.ndarray, log_errors: np.ndarray) -> np.ndarray:
    log_sd = np.hypot(np.linalg.norm(log_errors, axis=0), MIN_RELATIVE_SD)
    half_width = np.minimum(steps.Z_95 * log_sd, np.log(MAX_INTERVAL_FACTOR))
    return values[:, None] * np.exp(np.outer(half_width, [-1, 1]))


def _measure_corners(
    curves: np.ndarray, local: np.ndarray, included: np.ndarray, basis: np.ndarray
) -> np.ndarray:
    """Return each compartment's curve in the voxels richest in it, less the other compartments."""
    voxels = np.flatnonzero(included)
    last = int(CORNER_FRACTION * len(voxels))
    richest = voxels[np.argpartition(-local[voxels], last, axis=0)[: last + 1]]
    weights = local[richest].mean(axis=0)
    residuals = curves[richest].mean(axis=0) - weights @ basis
    return basis + residuals / np.where(np.diag(weights) > 0, np.diag(weights), np.inf)[:, None]
