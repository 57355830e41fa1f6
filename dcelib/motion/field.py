"""Smooth displacement fields, as sums of the lowest bending modes of the field of view."""

from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np

from dcelib.study import find_slice_axis

MAX_MODE_COUNT = 160
AFFINE_MODE_COUNT = 4  # the constant, then the linear function of each axis
AXIS_MODE_COUNT = 16
TABLE_SIZE = 128


def get_voxel_centres(shape: Sequence[int]) -> list[np.ndarray]:
    """For each axis, the voxel centres of a grid of `shape`, as fractions of the field of view."""
    return [(np.arange(size) + 0.5) / size for size in shape]


@cache
def _tabulate_axis_modes() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The modes of a free beam on [0, 1] with unit RMS, and their mean squared slope and curvature."""
    curvature = np.diff(np.eye(TABLE_SIZE), 2, axis=0)
    modes = np.linalg.eigh(curvature.T @ curvature)[1][:, :AXIS_MODE_COUNT] * np.sqrt(TABLE_SIZE)
    modes[:, 0], modes[:, 1] = 1, np.linspace(-1, 1, TABLE_SIZE) * np.sqrt(3)
    slopes, curvatures = (
        np.mean((np.diff(modes, n, axis=0) * (TABLE_SIZE - 1) ** n) ** 2, axis=0) for n in (1, 2)
    )
    return modes, slopes, curvatures


@lru_cache(64)
def _sample_axis_modes(fractions: tuple[float, ...]) -> np.ndarray:
    """(positions, AXIS_MODE_COUNT) float32."""
    knots = np.linspace(0, 1, TABLE_SIZE)
    return np.stack(
        [np.interp(fractions, knots, mode) for mode in _tabulate_axis_modes()[0].T], 1, dtype=np.float32
    )


class FieldBasis:
    """Products of one beam mode per axis: the affine ones first, then by increasing bending energy.

    A field is a (3, modes) array of coefficients in mm. It gives, at each reference position, the
    displacement to where that tissue lies in a frame. Positions are fractions of the field of view, so
    one field serves every level of a pyramid.
    """

    def __init__(self, shape: Sequence[int], voxel_size_mm: np.ndarray) -> None:
        self.shape, self.voxel_size_mm = tuple(shape), voxel_size_mm
        self.extent_mm = np.multiply(shape, voxel_size_mm)
        self.slice_axis = 2 - find_slice_axis(self.shape[::-1], voxel_size_mm[::-1])
        _, slopes, curvatures = _tabulate_axis_modes()
        orders = np.indices([AXIS_MODE_COUNT] * 3).reshape(3, -1).T
        orders = orders[((orders <= 1) | (orders < np.array(shape) / 2)).all(axis=1)]
        extent = self.extent_mm / self.extent_mm.max()
        slope, curvature = slopes[orders] / extent**2, curvatures[orders] / extent**4
        bending = curvature.sum(axis=1) + slope.sum(axis=1) ** 2 - (slope**2).sum(axis=1)
        energy = bending + slopes[1] * slope.sum(axis=1)  # the second term limits affine strain
        affine = orders.sum(axis=1) <= 1
        rank = np.lexsort((np.where(affine, orders @ [1, 2, 3], energy), ~affine))
        # An axis of one voxel keeps its affine mode, which is zero there, so that the indices are fixed.
        rank = rank[affine[rank] | (orders[rank] < shape).all(axis=1)][:MAX_MODE_COUNT]
        self.orders, self.energy = orders[rank], energy[rank]

    def evaluate_modes(self, positions: Sequence[np.ndarray]) -> np.ndarray:
        """(points, modes): each mode on the grid with `positions` along each axis."""
        a, b, c = (table[:, orders] for table, orders in zip(self._sample_axes(positions), self.orders.T))
        return (a[:, None, None] * b[:, None] * c).reshape(-1, len(self.orders))

    def evaluate_field(self, coefficients: np.ndarray, positions: Sequence[np.ndarray]) -> np.ndarray:
        """(..., *grid) float32 for `coefficients` (..., modes), on the grid with `positions`."""
        a, b, c = self._sample_axes(positions)
        tensor = np.zeros((*coefficients.shape[:-1], a.shape[1], b.shape[1], c.shape[1]), np.float32)
        tensor[..., *self.orders.T] = coefficients
        tensor = a @ tensor.reshape(-1, a.shape[1], b.shape[1] * c.shape[1])
        tensor = b @ tensor.reshape(-1, b.shape[1], c.shape[1])
        field = tensor.reshape(-1, c.shape[1]) @ c.T
        return field.reshape(*coefficients.shape[:-1], len(a), len(b), len(c))

    def compute_offsets(self, coefficients: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        """(..., 3, *shape): fields (..., 3, modes) in voxels of a grid of `shape`."""
        return self.evaluate_field(coefficients * (shape / self.extent_mm)[:, None], get_voxel_centres(shape))

    def _sample_axes(self, positions: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [
            _sample_axis_modes(tuple(fractions.tolist()))[:, : highest_order + 1]
            for fractions, highest_order in zip(positions, self.orders.max(axis=0))
        ]
