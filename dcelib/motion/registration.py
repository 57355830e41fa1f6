"""Gauss-Newton registration of a stack of images to their targets, on one level of a pyramid.

In each block an image is modelled as its target times an unknown gain, plus noise of unknown variance. The
likelihood then depends on the local correlation alone: enhancement that rescales a block does not matter,
and enhancement that redraws it removes the block's weight, so the tissue around it sets its displacement.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dcelib.motion import _kernels
from dcelib.motion.field import FieldBasis
from dcelib.motion.pyramid import Level
from dcelib.motion.solvers import update_deformable, update_rigid

MIN_UNEXPLAINED_FRACTION = 0.03  # of a block's variance; interpolation alone leaves about this much
SHIFT_ALLOWANCE = 0.8  # of the residual that a shift would explain, so a misaligned block keeps its weight
EDGE_MARGIN_VOXELS = 0.1  # an extrapolated sample does not follow the field, so it would bias it
MAX_STEP_VOXELS = 1.0  # the linearisation holds no further
TOLERANCE_VOXELS = 0.05  # a step this small leaves an error of about a third of it
# Central differences understate the curvature, so a full step overshoots.
INITIAL_RELAXATION, RELAXATION_LIMITS = 0.8, (0.4, 1.0)
CACHED_VOXELS = 100_000  # whose offsets fit in a processor's cache
_SYMMETRIC_INDICES = np.array([[0, 1, 2], [1, 3, 4], [2, 4, 5]])


class Schedule(NamedTuple):
    """`noise_inflation` is the evidence that bending needs (see `update_deformable`); None is rigid."""

    noise_inflation: float | None
    max_steps: int


@dataclass(frozen=True)
class BlockMatch:
    """The log likelihood of a further displacement of each block, to second order, in mm.

    It is scaled so that the information of each image has unit trace.
    """

    gradient: np.ndarray  # (images, 3, blocks)
    information: np.ndarray  # (images, 3, 3, blocks)
    correlation: np.ndarray  # (images, blocks)


def refine_fields(
    level: Level,
    basis: FieldBasis,
    fields: np.ndarray,
    compare: Callable[[np.ndarray, np.ndarray], BlockMatch],
    schedule: Schedule,
    prior_mean: np.ndarray | float = 0.0,
    fixed_components: np.ndarray | None = None,
) -> tuple[np.ndarray, BlockMatch]:
    """Improve `fields` (images, 3, modes). `compare` matches the warped images with their targets.

    Bending is measured from `prior_mean`. The part of `fields` along the orthonormal columns of
    `fixed_components` (images, rank) is not changed.
    """
    modes = basis.evaluate_modes(level.block_centres)
    relaxation, previous_steps = INITIAL_RELAXATION, None
    for _ in range(schedule.max_steps):
        match = compare(*warp_images(level.images, basis, fields))
        likelihood = match.gradient, match.information, modes, basis
        if schedule.noise_inflation is None:
            step = update_rigid(fields, *likelihood) - fields
        else:
            step = update_deformable(fields - prior_mean, *likelihood, schedule.noise_inflation)
            step += prior_mean - fields
        if fixed_components is not None:
            step -= np.tensordot(fixed_components, np.tensordot(fixed_components.T, step, 1), 1)
        weights = np.einsum("niib->b", match.information) / len(fields)
        block_steps = step.astype(np.float32).reshape(-1, modes.shape[1]) @ modes.T
        block_steps *= np.sqrt(weights)
        # Aitken's relaxation: the curvature is approximate, and two successive steps show by how much.
        if previous_steps is not None:
            change = block_steps - previous_steps
            relaxation *= -np.vdot(previous_steps, change) / (np.vdot(change, change) + 1e-30)
            relaxation = np.clip(relaxation, *RELAXATION_LIMITS)
        previous_steps = block_steps
        step_voxels = relaxation * np.linalg.norm(block_steps, axis=1).reshape(-1, 3) / level.spacing_mm
        fields = fields + relaxation * step / np.maximum(step_voxels / MAX_STEP_VOXELS, 1)[..., None]
        if np.linalg.norm(step_voxels) < TOLERANCE_VOXELS * np.sqrt(len(fields)):
            break
    return fields, match


def warp_images(images: np.ndarray, basis: FieldBasis, fields: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`images` in the reference position, and the mask of the samples that are extrapolated."""
    missing = np.zeros(images.shape, bool)
    if not fields.any():
        return images, missing
    warped = np.empty_like(images)
    batch_size = 1 + CACHED_VOXELS // warped[0].size
    for start in range(0, len(warped), batch_size):
        offsets = basis.compute_offsets(fields[start : start + batch_size], warped.shape[1:])
        for index, image_offsets in enumerate(offsets, start):
            missing[index] = _kernels.interpolate_volume(
                images[index], image_offsets, EDGE_MARGIN_VOXELS, warped[index]
            )
    return warped, missing


def match_blocks(level: Level, images: np.ndarray, missing: np.ndarray, targets: np.ndarray) -> BlockMatch:
    """Compare `images` with `targets`. A block of inverted contrast gets no weight."""
    moments = np.empty((len(images), *level.block_counts, _kernels.MOMENT_COUNT), np.float32)
    _kernels.sum_block_moments(images, missing, targets, moments)
    moments = np.ascontiguousarray(moments.reshape(len(images), -1, _kernels.MOMENT_COUNT).mT)
    count, ff, fr, rr, fg, rg, gg, cross = np.split(moments, [1, 2, 3, 4, 7, 10, 16], axis=1)
    # The floor keeps blank or noise-free flat regions from correlating through rounding errors.
    ff, rr = (energy + 1e-4 * energy.mean() + 1e-12 for energy in (ff, rr))
    gain = np.maximum(fr, 0) / rr
    residual, mismatch, diagonal = ff - gain * fr, gain * rg - fg, gg[:, _SYMMETRIC_INDICES.diagonal()]
    explained_by_shift = np.sum(
        mismatch**2 / (diagonal + MIN_UNEXPLAINED_FRACTION * rr), axis=1, keepdims=True
    )
    variance = residual + MIN_UNEXPLAINED_FRACTION * ff
    weight = gain * count / (variance - SHIFT_ALLOWANCE * np.minimum(explained_by_shift, residual))

    # Noise in the target's gradient would pass for information. Keep the part that the images share.
    shared = np.sum(weight * cross, axis=0) / (np.sum(weight * gain * diagonal, axis=0) + 1e-12)
    per_mm = np.clip(shared, 0, 1) * (level.movable_axes / level.spacing_mm).astype(np.float32)[:, None]
    gradient = weight * mismatch * per_mm
    information = gg[:, _SYMMETRIC_INDICES] - (rg / rr)[:, None] * rg[:, :, None]
    information *= per_mm * per_mm[:, None]
    information *= (weight * gain)[:, None]
    trace = np.einsum("niib->n", information)[:, None, None] + 1e-12
    information /= trace[..., None]
    correlation = gain * np.sqrt(rr / ff)
    return BlockMatch(gradient / trace, information, correlation[:, 0])
