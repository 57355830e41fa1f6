"""Band-pass images at several resolutions, which is all that registration reads of a series."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dcelib._utils.parallel import run_in_chunks
from dcelib.motion.field import FieldBasis, get_voxel_centres
from dcelib.motion.resampling import apply_axis_matrices, fill_gaps

MAX_WORKING_VOXELS = 200_000  # per frame; a smooth field gains nothing from more
MIN_LEVEL_WIDTH = 14  # voxels along the second longest axis of the coarsest level
MIN_IMAGE_WIDTH = 16  # voxels; a smaller image holds too few blocks to register
MIN_AXIS_SIZE = 4  # an axis is not reduced below this many voxels
SMOOTHING_VOXELS = 0.6  # SD of the low-pass filter: central differences then match the true gradient
BACKGROUND_VOXELS = 1.2  # SD of the local mean that is subtracted
BLOCK_VOXELS = 32
FRAMES_PER_THREAD, SAMPLES_PER_THREAD = 10, 2_000_000  # at least; a thread copies one frame at a time


@dataclass(frozen=True)
class Level:
    """One resolution of a series, divided into blocks that each give one measurement of displacement."""

    images: np.ndarray  # (frames, *shape) float32, band-pass filtered
    spacing_mm: np.ndarray
    block_counts: tuple[int, ...]

    @property
    def movable_axes(self) -> np.ndarray:
        """(3,) bool: the axes that are long enough to show displacement."""
        return np.greater(self.images.shape[1:], 2)

    @property
    def block_centres(self) -> list[np.ndarray]:
        """For each axis, as fractions of the field of view."""
        sizes = zip(self.images.shape[1:], self.block_counts)
        edges = [np.arange(count + 1) * size // count / size for size, count in sizes]
        return [(edge[1:] + edge[:-1]) / 2 for edge in edges]


def plan_level_shapes(shape: Sequence[int], voxel_size_mm: np.ndarray) -> list[tuple[int, ...]]:
    """The grid of each level, coarsest first. Voxels double in size, and tend to cubes."""
    extent_mm = shape * voxel_size_mm

    def get_shape(spacing_mm: float) -> tuple[int, ...]:
        return tuple(
            np.minimum(shape, np.maximum(np.round(extent_mm / spacing_mm), MIN_AXIS_SIZE)).astype(int)
        )

    spacing_mm = voxel_size_mm[np.greater(shape, 1)].min()
    while np.prod(get_shape(spacing_mm)) > MAX_WORKING_VOXELS:
        spacing_mm *= 1.05
    shapes = [get_shape(spacing_mm)]
    while sorted(coarser := get_shape(spacing_mm := 2 * spacing_mm))[1] >= MIN_LEVEL_WIDTH:
        shapes.insert(0, coarser)
    return shapes


def reduce_series(frames: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """(frames, *shape) float32 local means of `frames`, read one at a time."""
    matrices = [
        None if new == old else _build_gaussian_matrix(old, new, 0.4)
        for old, new in zip(frames.shape[1:], shape)
    ]
    reduced = np.empty((len(frames), *shape), np.float32)

    def reduce_chunk(chunk: slice) -> None:
        for frame, output in zip(frames[chunk], reduced[chunk]):
            output[:] = apply_axis_matrices(fill_gaps(frame), matrices)

    run_in_chunks(reduce_chunk, len(frames), max(FRAMES_PER_THREAD, SAMPLES_PER_THREAD // frames[0].size))
    return reduced


def build_level(series: np.ndarray, shape: Sequence[int], basis: FieldBasis) -> Level:
    """Filter `series`, from `reduce_series`, for a grid of `shape`.

    The filter acts within slices, so the slab's intensity profile and its faces, which stay with the
    scanner when the patient moves, leave no trace.
    """
    low_pass, background = [], []
    for axis, (old, new) in enumerate(zip(series.shape[1:], shape)):
        in_plane = axis != basis.slice_axis
        low_pass.append(_build_gaussian_matrix(old, new, SMOOTHING_VOXELS) if in_plane or new < old else None)
        background.append(_build_gaussian_matrix(new, new, BACKGROUND_VOXELS) if in_plane else None)
    images = np.empty((len(series), *shape), np.float32)
    for frame, image in zip(series, images):
        smooth = apply_axis_matrices(frame, low_pass)
        np.subtract(smooth, apply_axis_matrices(smooth, background), out=image)
    images /= np.abs(images[0]).max() or 1  # fourth powers must not overflow float32

    spacing_mm = basis.extent_mm / shape
    block_mm = spacing_mm.min()
    while np.prod(block_shape := np.clip(block_mm / spacing_mm, 1, shape)) < min(
        BLOCK_VOXELS, images[0].size
    ):
        block_mm *= 1.05
    return Level(images, spacing_mm, tuple(np.round(shape / block_shape).astype(int)))


def find_body(image: np.ndarray, shape: Sequence[int] | None = None) -> np.ndarray:
    """The voxels of `image`, or of a grid of `shape` over it, that are not air; all if none stands out."""
    image = reduce_series(image[None], shape or image.shape)[0]
    body = image > 0.5 * image.mean()
    return body if body.any() else ~body


def _build_gaussian_matrix(old_size: int, new_size: int, sigma_voxels: float) -> np.ndarray:
    old, new = get_voxel_centres([old_size, new_size])
    distance = np.abs(new[:, None] - old) * new_size / sigma_voxels
    weights = np.exp(-0.5 * distance**2) * (distance < 4)  # denormal weights would slow the product
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
