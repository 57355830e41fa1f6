"""The global half of a fit: every voxel is tried at every node of a coarse grid of positions."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np

from dcelib._utils.parallel import helper, kernel
from dcelib.voxels.simd import LANES, fill, if_greater, load, store, total
from dcelib.voxels.tables import RATE_STRIDE, Tables

# The nodes are closer where delays usually lie. The basin of a delay is about as wide as the first pass.
# Densest at the usual delays; the ends are those of `DELAY_RANGE_S`.
DELAY_NODES_S = (-15, -11, -7, -4, -2, 0, 2, 4, 6, 8, 10, 13, 16, 19, 23, 27, 30)
MIN_RESOLVED_WASHOUT = 0.03  # 1/min; slower compartments differ too little in shape to need their own nodes
STARTS = 4
NO_START = -1e30


@dataclass(frozen=True, eq=False)
class Grid:
    """A node's two curves span a plane, in which the allowed amplitudes form a polygon."""

    positions: np.ndarray  # (nodes, 3)
    neighbours: np.ndarray  # (nodes, any)
    curves: np.ndarray  # (curves, coordinates)
    pairs: np.ndarray  # (nodes, 2): rows of `curves`
    planes: np.ndarray  # (nodes, 3): turns a voxel's products with the pair into a point of the plane
    edges: np.ndarray  # (nodes, edges, 5): direction x and y, offsets along and across, length
    rate_stride: int

    def find_starts(self, coordinates: np.ndarray) -> np.ndarray:
        """(STARTS, 3, voxels or more): a peak's node, its offset in the first rate, and its gain.

        The gain is the sum of squares that the fit explains, and the highest peak comes first.
        """
        found = np.empty((STARTS, 3, len(coordinates) + -len(coordinates) % LANES), np.float32)
        sizes = coordinates.shape[1], len(self.curves), len(self.pairs), len(self.pairs)
        scratch = tuple(np.zeros((size, LANES), np.float32) for size in sizes)
        _find_peaks(
            coordinates, self.curves, self.pairs, self.planes, self.edges, self.neighbours, scratch, found
        )
        found[:, 1] *= self.rate_stride
        return found


def project_curves(curves: np.ndarray, tables: Tables) -> np.ndarray:
    """Return the coordinates of `curves` (voxels, frames)."""
    span = tables.span[:-1]
    coordinates = np.empty((len(curves), span.shape[1]), np.float32)
    _multiply(curves, span, coordinates)
    return coordinates


@lru_cache(maxsize=8)
def build_grid(tables: Tables) -> Grid:
    # With a rate alone the grid is small, and a fine one saves most of the refining.
    rate_stride = RATE_STRIDE if any(tables.limits[1:]) else 1
    rates = np.arange(0, len(tables.log_rates), rate_stride)
    rates = rates[(tables.log_rates[rates] > np.log(MIN_RESOLVED_WASHOUT)) | (rates % (3 * RATE_STRIDE) == 0)]
    delays = np.unique(np.abs(tables.delays_s[:, None] - DELAY_NODES_S).argmin(axis=0))
    axes = [rates[rates <= tables.limits[0]], rates[rates <= tables.limits[1]], delays]
    two_rates = len(axes[1]) > 1
    cells = np.indices([len(axis) for axis in axes]).T.reshape(-1, 3)  # the first rate changes fastest
    cells = cells[cells[:, 0] > cells[:, 1]] if two_rates else cells
    positions = np.column_stack([axis[index] for axis, index in zip(axes, cells.T)])

    nodes = np.arange(len(cells))
    lookup = np.full([len(axis) + 1 for axis in axes], -1)  # the spare index lies beyond both ends
    lookup[tuple(cells.T)] = nodes
    moves = [m for m in product(*[(-1, 0, 1) if len(axis) > 1 else (0,) for axis in axes]) if any(m)]
    around = lookup[tuple((cells + np.array(moves, int).reshape(-1, 1, 3)).T)]
    neighbours = np.where(around < 0, nodes[:, None], around).astype(np.uint32, order="C")

    first, second = tables.by_coordinate
    rate, other_rate, delay = positions.T
    other_rate = other_rate if two_rates else np.minimum(rate, second.shape[1] - 1)
    both = np.stack([first[delay, rate], second[delay, other_rate]], axis=1)
    rows = both.reshape(-1, both.shape[-1])
    _, distinct, pairs = np.unique(rows.view(f"V{rows[0].nbytes}"), return_index=True, return_inverse=True)
    geometry = _compute_geometry(both.astype(float), np.array(tables.model.corners))
    return Grid(
        positions.astype(float),
        neighbours,
        rows[distinct],
        pairs.reshape(-1, 2).astype(np.uint32),
        *geometry,
        rate_stride,
    )


def _compute_geometry(both: np.ndarray, corners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`planes` and `edges`. The first curve lies along x, and the second is at (shear, height)."""
    (g11, g12), (_, g22) = np.einsum("nac,nbc->abn", both, both) + 1e-24 * np.eye(2)[..., None]
    width = np.sqrt(g11)
    shear = g12 / width
    height = np.sqrt(np.maximum(g22 - shear**2, 1e-6 * g22))
    planes = np.column_stack([1 / width, -shear / (width * height), 1 / height])
    points = np.outer(width, corners[:, 0]) + np.outer(shear + 1j * height, corners[:, 1])
    sides = np.roll(points, -1, axis=1) - points
    directions = sides / np.abs(sides)
    offsets = points / directions
    edges = np.stack([directions.real, directions.imag, offsets.real, offsets.imag, np.abs(sides)], axis=-1)
    return planes.astype(np.float32), edges.astype(np.float32)


@kernel
def _multiply(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    """out = left @ right, four rows at a time. BLAS is no faster here, and would start its own threads."""
    last, width = len(left) - 1, right.shape[1]
    for i in range(0, len(left), 4):
        j, k, m = min(i + 1, last), min(i + 2, last), min(i + 3, last)
        for column in range(0, width, LANES):
            a = b = c = d = fill(0)
            for inner in range(len(right)):
                row = load(right, inner * width + column)
                a, b = a + left[i, inner] * row, b + left[j, inner] * row
                c, d = c + left[k, inner] * row, d + left[m, inner] * row
            store(out, i * width + column, a)
            store(out, j * width + column, b)
            store(out, k * width + column, c)
            store(out, m * width + column, d)


@kernel
def _find_peaks(
    coordinates: np.ndarray,
    curves: np.ndarray,
    pairs: np.ndarray,
    planes: np.ndarray,
    edges: np.ndarray,
    neighbours: np.ndarray,
    scratch: tuple,
    found: np.ndarray,
) -> None:
    """Each lane is a voxel."""
    block, products, gains, peaks = scratch
    for first in range(0, len(coordinates), LANES):
        for lane in range(min(LANES, len(coordinates) - first)):
            for axis in range(len(block)):
                block[axis, lane] = coordinates[first + lane, axis]
        _multiply(curves, block, products)
        for node in range(len(pairs)):
            u, v = load(products, pairs[node, 0] * LANES), load(products, pairs[node, 1] * LANES)
            x, y = planes[node, 0] * u, planes[node, 1] * u + planes[node, 2] * v
            store(gains, node * LANES, x * x + y * y - _compute_squared_distance(x, y, edges, node))
        for node in range(len(pairs)):
            highest = gain = load(gains, node * LANES)
            for side in range(neighbours.shape[1]):
                other = load(gains, neighbours[node, side] * LANES)
                highest = if_greater(other, highest, other, highest)
            store(peaks, node * LANES, if_greater(highest, gain, NO_START, gain))
        previous_best, last = fill(np.inf), len(pairs) - 1
        for rank in range(len(found)):
            best = before = after = fill(NO_START)
            best_node = fill(0)
            exhausted = not total(if_greater(previous_best, NO_START, 1, 0))
            for node in range(0 if exhausted else len(pairs)):
                gain = load(peaks, node * LANES)
                gain = if_greater(previous_best, gain, gain, NO_START)
                before = if_greater(gain, best, load(gains, max(node - 1, 0) * LANES), before)
                after = if_greater(gain, best, load(gains, min(node + 1, last) * LANES), after)
                best, best_node = if_greater(gain, best, gain, best), if_greater(gain, best, node, best_node)
            curvature = (best - before) + (best - after)
            vertex = if_greater(curvature, 0, (after - before) * 0.5 / curvature, 0)
            for row, value in enumerate((best_node, vertex, best)):
                store(found, (3 * rank + row) * found.shape[2] + first, value)
            previous_best = best


@helper
def _compute_squared_distance(x: Any, y: Any, edges: np.ndarray, node: int) -> Any:
    """From the point (x, y) to a node's polygon."""
    nearest = depth = fill(np.inf)
    for edge in range(edges.shape[1]):
        dx, dy, length = edges[node, edge, 0], edges[node, edge, 1], edges[node, edge, 4]
        along, across = dx * x + dy * y - edges[node, edge, 2], dx * y - dy * x - edges[node, edge, 3]
        beyond = if_greater(along, length, along - length, if_greater(along, 0, 0, along))
        distance = across * across + beyond * beyond
        nearest, depth = (
            if_greater(nearest, distance, distance, nearest),
            if_greater(depth, across, across, depth),
        )
    return if_greater(depth, 0, 0, nearest) if edges.shape[1] > 2 else nearest
