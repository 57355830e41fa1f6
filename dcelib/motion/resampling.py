"""Resampling of full-resolution volumes at displaced positions."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
from scipy import ndimage

from dcelib.motion import _kernels
from dcelib.motion.field import FieldBasis, get_voxel_centres

type Box = tuple[slice, ...]

BLOCK_ROW_COUNT = 48
SPLINE_REACH_VOXELS = 11  # a sample this far away has a weight below 0.001
TILE_WIDTH_VOXELS = 24
GAP_WINDOW_VOXELS = 5
HALF_VOXEL = 0.5  # a volume ends this far beyond its outermost samples


def apply_axis_matrices(volume: np.ndarray, matrices: Sequence[np.ndarray | None]) -> np.ndarray:
    """Multiply each axis of a 3-D `volume` by its (new size, old size) matrix; None leaves an axis."""
    for axis, matrix in enumerate(matrices):
        if matrix is None:
            continue
        product = np.empty((*volume.shape[:axis], len(matrix), *volume.shape[axis + 1 :]), np.float32)
        source, target = (
            array.reshape(-1, array.shape[2]).T
            if axis == 2
            else array
            if axis
            else array.reshape(len(array), -1)
            for array in (volume, product)
        )
        for rows, columns in _split_band(matrix):
            np.matmul(matrix[rows, columns], source[..., columns, :], out=target[..., rows, :])
        volume = product
    return volume


def _split_band(matrix: np.ndarray) -> Iterator[tuple[slice, slice]]:
    """Yield the rows and the columns of blocks that cover the nonzero band of `matrix`."""
    if len(matrix) < 3 * BLOCK_ROW_COUNT:
        yield slice(None), slice(None)
        return
    for start in range(0, len(matrix), BLOCK_ROW_COUNT):
        used = np.flatnonzero(matrix[start : start + BLOCK_ROW_COUNT].any(axis=0))
        yield slice(start, start + BLOCK_ROW_COUNT), slice(used[0], used[-1] + 1)


def fill_gaps(volume: np.ndarray) -> np.ndarray:
    """`volume` as C-contiguous float32, with the local mean in place of non-finite samples.

    A gap would spread through a filter, and a zero would ring. Deep inside a gap the value is zero.
    """
    values = np.ascontiguousarray(volume, np.float32)
    if volume.dtype.kind != "f" or (valid := np.isfinite(values)).all():
        return values
    coverage = ndimage.uniform_filter(valid, GAP_WINDOW_VOXELS, np.float32)
    total = ndimage.uniform_filter(np.where(valid, values, np.float32(0)), GAP_WINDOW_VOXELS)
    return np.where(valid, values, total / np.maximum(coverage, 1e-3))


def resample_volume(volume: np.ndarray, offsets: np.ndarray, output: np.ndarray) -> None:
    """Fill `output` with `volume` at `offsets` (3, *shape) voxels, by cubic spline interpolation.

    Linear interpolation would blur each frame by a different amount. The result is NaN outside the volume
    and where the nearest samples are not finite.
    """
    values = fill_gaps(volume)
    coefficients = apply_axis_matrices(values, [_build_spline_matrix(size) for size in values.shape])
    output[_kernels.interpolate_volume(coefficients, offsets, HALF_VOXEL, output)] = np.nan
    if values.min() >= 0:
        np.maximum(output, 0, out=output)  # a magnitude image must not undershoot zero
    if not (valid := np.isfinite(volume)).all():
        output[~resample_mask(valid, offsets)] = np.nan


def resample_frame(
    volume: np.ndarray, basis: FieldBasis, field: np.ndarray, box: Box, output: np.ndarray
) -> None:
    """As `resample_volume` within `box`. Elsewhere, tiles move by whole voxels, which costs only a copy."""
    if output[box].size == output.size:
        return resample_volume(volume, basis.compute_offsets(field, volume.shape), output)
    shape, field = np.array(volume.shape), field / basis.voxel_size_mm[:, None]
    counts = -(-shape // TILE_WIDTH_VOXELS)
    shifts = np.rint(basis.evaluate_field(field, get_voxel_centres(counts))).astype(int).reshape(3, -1).T
    indices = np.indices(counts).reshape(3, -1).T
    starts, stops = (np.clip(edge * shape // counts + shifts, 0, shape) for edge in (indices, indices + 1))
    output[:] = np.nan
    for start, stop, shift in zip(starts, stops, shifts):
        if (stop > start).all():
            output[*map(slice, start - shift, stop - shift)] = volume[*map(slice, start, stop)]

    margins = np.abs(shifts).max(axis=0) + SPLINE_REACH_VOXELS
    outer = [slice(max(side.start - margin, 0), side.stop + margin) for side, margin in zip(box, margins)]
    offsets = basis.evaluate_field(
        field, [axis[side] for axis, side in zip(get_voxel_centres(volume.shape), outer)]
    )
    resampled = np.empty(offsets.shape[1:], np.float32)
    resample_volume(volume[*outer], offsets, resampled)
    output[box] = resampled[
        *(slice(side.start - crop.start, side.stop - crop.start) for side, crop in zip(box, outer))
    ]


def resample_mask(mask: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """`mask` at `offsets` (3, *shape) voxels; False outside the volume."""
    return _interpolate_linear(mask, offsets) >= 0.5


def resample_map(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """`values` at `offsets` (3, *shape) voxels, linearly, so that no value leaves the map's range.

    The result is NaN outside the volume and where most of the weight is on NaN.
    """
    is_known = np.isfinite(values)
    total, weight = (_interpolate_linear(part, offsets) for part in (np.where(is_known, values, 0), is_known))
    return np.divide(total, weight, out=np.full_like(total, np.nan), where=weight >= 0.5)


def _interpolate_linear(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    output = np.empty(values.shape, np.float32)
    output[_kernels.interpolate_volume(values.astype(np.float32), offsets, HALF_VOXEL, output)] = 0
    return output


@lru_cache(16)
def _build_spline_matrix(size: int) -> np.ndarray:
    """From samples to padded spline coefficients. A matrix product is faster than the recursive filter."""
    side = 1 / 6 + _kernels.SPLINE_SHARPNESS
    # Point symmetry continues a slope beyond the outermost samples; mirroring would level it.
    padded = np.pad(np.eye(size), [(_kernels.SPLINE_PADDING,) * 2, (0, 0)], "reflect", reflect_type="odd")
    samples = ndimage.convolve1d(padded, [side, 1 - 2 * side, side], axis=0)[_kernels.SPLINE_PADDING :][:size]
    matrix = padded @ np.linalg.inv(samples)
    matrix[np.abs(matrix) < 1e-7] = 0  # denormal weights would slow the product
    return matrix.astype(np.float32)
