"""The displacement field of every frame of a series, estimated coarse to fine.

Two targets alternate. The mean of the frames before contrast anchors slow motion, which is hard to tell
from uptake, but says nothing where enhancement has redrawn the image. A low-rank reconstruction of each
frame shows the enhanced structures too, and corrects all motion whose time course is unlike uptake's.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
from scipy import fft

from dcelib._utils.curves import find_arrival_time
from dcelib._utils.progress import show_progress
from dcelib.motion.field import FieldBasis, get_voxel_centres
from dcelib.motion.pyramid import (
    MIN_IMAGE_WIDTH,
    Level,
    build_level,
    find_body,
    plan_level_shapes,
    reduce_series,
)
from dcelib.motion.registration import (
    BlockMatch,
    Schedule,
    match_blocks,
    refine_fields,
    warp_images,
)

type Mixture = tuple[np.ndarray, np.ndarray]  # components (frames, rank) and weights (rank, frames)

DETECTION_THRESHOLD_VOXELS = 0.2  # below this, interpolation costs as much accuracy as it gains
STILL_RATIO = 0.9  # of that threshold; the first linear step overstates what enhancement mimics
DISPLACEMENT_QUANTILE = 0.95  # over the body: a twentieth of it moving counts as motion
TARGET_RANK = 3  # baseline, uptake and first pass; a fourth component starts to absorb breathing
LEADING_VOXEL_COUNT = 8
LANDMARK_CORRELATION = 0.7  # of a block with the baseline; noise seldom reaches it
MIN_LANDMARK_FRACTION = 0.03  # of the body's blocks; the outline of a uniform body has more
MIN_LANDMARK_SPREAD = 0.6  # over that of the body; a lone lesion has less
MIN_SHIFT_GAIN = 1.5  # in correlation, of a large shift over the best small one
ARRIVAL_FRACTION = 0.2  # of the peak; above the flow artefacts of the heart
MIN_TRACE_FRACTION = 0.01  # of the peak; motion leaves this much in a vessel before contrast

# Enhancement biases the baseline target, so there bending needs strong evidence.
DETECTION_SCHEDULE = Schedule(noise_inflation=3, max_steps=1)
BASELINE_SCHEDULE = Schedule(noise_inflation=6, max_steps=5)
LOW_RANK_SCHEDULE = Schedule(noise_inflation=2, max_steps=4)


@dataclass(frozen=True)
class MotionEstimate:
    """Axes are those of `frames`, (frames, a, b, c)."""

    basis: FieldBasis
    fields: np.ndarray  # (frames, 3, modes)
    body: np.ndarray  # bool, on the grid of the coarsest level
    threshold_mm: np.ndarray  # (3,): the least displacement along each axis that is worth correcting
    baseline_count: int
    aligned: np.ndarray  # (frames, a, b, c): the series at half resolution, after registration

    def sample_displacement(self) -> np.ndarray:
        """(frames, 3, points) mm over the body."""
        return self.basis.evaluate_field(self.fields, get_voxel_centres(self.body.shape))[..., self.body]

    def compute_jacobian(self) -> np.ndarray:
        """(frames, points): the volume of tissue in each frame over its volume in the reference position."""
        offsets = self.basis.compute_offsets(self.fields, self.body.shape)
        matrices = np.tile(np.eye(3, dtype=np.float32), (len(offsets), self.body.sum(), 1, 1))
        for axis in np.flatnonzero(np.array(self.body.shape) > 1):
            matrices[..., axis] += np.gradient(offsets, axis=2 + axis)[..., self.body].mT
        return np.linalg.det(matrices)

    def compute_magnitude(self) -> np.ndarray:
        """(frames,) mm: the displacement that DISPLACEMENT_QUANTILE of the body stays within."""
        return np.quantile(np.linalg.norm(self.sample_displacement(), axis=1), DISPLACEMENT_QUANTILE, axis=1)

    def compute_detection_ratios(self) -> np.ndarray:
        """(frames,): the displacement over the least that is worth correcting."""
        ratios = np.linalg.norm(self.sample_displacement() / self.threshold_mm[:, None], axis=1)
        return np.quantile(ratios, DISPLACEMENT_QUANTILE, axis=1)

    def centre_on_baseline(self, baseline_count: int) -> Self:
        fields = self.fields - self.fields[:baseline_count].mean(axis=0)
        return replace(self, fields=fields, baseline_count=baseline_count)


def estimate_motion(
    frames: np.ndarray, voxel_size_mm: np.ndarray, method: str, baseline_count: int | None
) -> MotionEstimate | None:
    """Register `frames` (frames, a, b, c); None if they are too small or too featureless.

    With `method` "auto", a still series stops at half resolution.
    """
    if sorted(frames.shape[1:])[1] < MIN_IMAGE_WIDTH:
        return None
    basis = FieldBasis(frames.shape[1:], voxel_size_mm)
    shapes = plan_level_shapes(basis.shape, voxel_size_mm)
    series = reduce_series(frames, shapes[-1])
    coarse = reduce_series(series, shapes[-2:][0])
    anatomy = coarse.mean(axis=0)
    initial = MotionEstimate(
        basis,
        fields=np.zeros((len(frames), 3, len(basis.orders))),
        body=find_body(anatomy, shapes[0]),
        # A large scan is registered on a coarser grid, which limits the precision.
        threshold_mm=DETECTION_THRESHOLD_VOXELS * basis.extent_mm / shapes[-1],
        # A first guess, from the mean of all voxels, which changes little with motion.
        baseline_count=baseline_count or _count_baseline_frames(coarse.reshape(len(coarse), -1)),
        aligned=coarse,
    )
    is_baseline = np.arange(len(frames))[None] < initial.baseline_count
    baseline_mixture = np.ones((len(frames), 1)), is_baseline / is_baseline.sum()

    def register(
        estimate: MotionEstimate,
        level: Level,
        mixture: Mixture,
        schedule: Schedule,
        fixed: np.ndarray | None = None,
    ) -> tuple[MotionEstimate, BlockMatch]:
        if method == "rigid":
            schedule = schedule._replace(noise_inflation=None)
        compare = partial(_compare_with_mixture, level, *mixture)
        fields, match = refine_fields(
            level, basis, estimate.fields, compare, schedule, fixed_components=fixed
        )
        return replace(estimate, fields=fields).centre_on_baseline(estimate.baseline_count), match

    levels = [build_level(series, shape, basis) for shape in shapes[:-1]]
    if method == "auto" and levels:
        # One linear step needs no resampling. Motion beyond its range still gives a large step.
        estimate = register(initial, levels[-1], baseline_mixture, DETECTION_SCHEDULE)[0]
        if estimate.compute_detection_ratios().max() < STILL_RATIO:
            return estimate

    levels.append(build_level(series, shapes[-1], basis))
    estimate, components = initial, _compute_enhancement_components(coarse)
    estimate.fields[..., 0] = _find_large_shifts(levels[-2:][0], initial, levels[0].spacing_mm)
    for level in show_progress(levels, "Estimating motion", unit="level"):
        estimate, match = register(estimate, level, baseline_mixture, BASELINE_SCHEDULE)
        if components.size:  # this target follows any motion within its components, so that part is fixed
            estimate, _ = register(estimate, level, (components, components.T), LOW_RANK_SCHEDULE, components)
    if not _has_landmarks(match, find_body(anatomy, level.block_counts), level):
        return None
    estimate = replace(estimate, aligned=warp_images(coarse, basis, estimate.fields)[0])
    if baseline_count is None:
        leading_curves = _select_leading_voxels(estimate.aligned)
        count = _count_baseline_frames(leading_curves)
        return estimate.centre_on_baseline(count - _moves_at_injection(estimate, count))
    return estimate


def _find_large_shifts(level: Level, estimate: MotionEstimate, reach_mm: np.ndarray) -> np.ndarray:
    """(frames, 3) mm: each frame's best shift within the slices, if it is beyond `reach_mm`; otherwise zero.

    Gauss-Newton steps cannot find a shift of several voxels of the coarsest level.
    """
    slice_axis = estimate.basis.slice_axis
    axes = np.delete(range(3), slice_axis)
    images = np.moveaxis(level.images, 1 + slice_axis, 1)
    spectra = fft.rfft2(np.sign(images) * np.sqrt(np.abs(images)))  # so that no bright structure decides
    products = np.sum(spectra * spectra[: estimate.baseline_count].mean(axis=0).conj(), axis=1)
    scores = fft.irfft2(products, images.shape[2:]).reshape(len(images), -1)
    steps = np.meshgrid(*(fft.fftfreq(size, 1 / size) for size in images.shape[2:]), indexing="ij")
    shifts_mm = np.zeros((scores.shape[1], 3))
    shifts_mm[:, axes] = np.reshape(steps, (2, -1)).T * level.spacing_mm[axes]
    is_near = np.linalg.norm(shifts_mm / reach_mm, axis=1) <= 1
    is_large = scores.max(axis=1) > MIN_SHIFT_GAIN * scores[:, is_near].max(axis=1)
    return shifts_mm[scores.argmax(axis=1)] * is_large[:, None]


def _has_landmarks(match: BlockMatch, body: np.ndarray, level: Level) -> bool:
    """Whether structures across `body` (block counts) match the baseline in most frames.

    Without them, as in a reference object, the fields only follow noise or enhancement.
    """
    is_landmark = np.median(match.correlation, axis=0).reshape(body.shape) > LANDMARK_CORRELATION
    if is_landmark.sum() <= MIN_LANDMARK_FRACTION * body.sum():
        return False
    block_mm = level.spacing_mm * level.images.shape[1:] / body.shape
    spread, body_spread = (
        np.linalg.norm(np.argwhere(mask).std(axis=0) * block_mm) for mask in (is_landmark, body)
    )
    return bool(spread >= MIN_LANDMARK_SPREAD * body_spread)


def _moves_at_injection(estimate: MotionEstimate, baseline_count: int) -> bool:
    """Whether the last frame before contrast leaves a steady position for that of the frame after it.

    Patients often flinch as the injection starts. The mean position would then be that of no frame. Breathing
    can mimic this by chance, so the move must also exceed most steps of the series.
    """
    if not 2 < baseline_count < len(estimate.fields):
        return False
    positions = estimate.sample_displacement().reshape(len(estimate.fields), -1)
    steps, last = np.linalg.norm(np.diff(positions, axis=0), axis=1), baseline_count - 1
    distances = np.linalg.norm(positions[:baseline_count] - positions[:last].mean(axis=0), axis=1)
    return bool(distances[last] > 3 * max(*distances[:last], steps[last], np.quantile(steps, 0.9)))


def _count_baseline_frames(curves: np.ndarray) -> int:
    """The frames before the mean of `curves` (frames, voxels) starts to rise."""
    curve = curves.mean(axis=1, dtype=float)
    curve -= curve[: np.argmax(curve) + 1].min()
    count = int(find_arrival_time(curve, np.arange(len(curve)), ARRIVAL_FRACTION)) + 1
    min_trace = MIN_TRACE_FRACTION * curve.max()
    while count > 3 and curve[count - 1] - curve[: count - 1].max() > max(
        np.ptp(curve[: count - 1]), min_trace
    ):
        count -= 1  # that frame stands out from all before it, so it holds a trace of contrast
    return count


def _select_leading_voxels(aligned: np.ndarray) -> np.ndarray:
    """The start of the curves, (frames, voxels), that are the first to rise strongly: usually an artery's."""
    curves = aligned.reshape(len(aligned), -1)
    rises = np.minimum(curves[:-1], curves[1:]) - curves[0]  # a spike or a ghost lasts one frame
    leaders = np.argpartition(rises, -LEADING_VOXEL_COUNT)[:, -LEADING_VOXEL_COUNT:]
    heights = np.take_along_axis(rises, leaders, axis=1).mean(axis=1)
    frame = np.argmax(heights >= heights.max() / 2)
    return curves[: frame + 2, leaders[frame]]


def _compute_enhancement_components(series: np.ndarray) -> np.ndarray:
    """(frames, rank), orthonormal: the time courses of the histogram, which motion does not change."""
    quantiles = np.sort(series.reshape(len(series), -1), axis=1).astype(float)
    rank = min(TARGET_RANK, len(series) // 3)
    if len(quantiles) > quantiles.shape[1]:  # the Gram matrix would be quadratic in the frame count
        vectors = np.linalg.svd(quantiles, full_matrices=False)[0]
    else:
        vectors = np.linalg.eigh(quantiles @ quantiles.T)[1][:, ::-1]
    return vectors[:, : rank if rank > 1 else 0]


def _compare_with_mixture(
    level: Level, components: np.ndarray, weights: np.ndarray, warped: np.ndarray, missing: np.ndarray
) -> BlockMatch:
    """Match each frame with its row of `components @ weights @ warped`, without its own contribution.

    A frame's own noise in its target would hold it where it is.
    """
    flat = warped.reshape(len(warped), -1)
    leverage = np.sum(components * weights.T, axis=1, dtype=np.float32)
    targets = components.astype(np.float32) @ (weights.astype(np.float32) @ flat)
    for target, image, own_weight in zip(targets, flat, leverage):
        target -= own_weight * image
    match = match_blocks(level, warped, missing, targets.reshape(warped.shape))
    gradient = match.gradient * (1 - leverage)[:, None, None]
    return replace(match, gradient=gradient)
