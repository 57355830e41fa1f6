"""ROIs as the page holds them: runs of start and length, over flat indices with the first axis fastest."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from scipy import ndimage

from dcelib.errors import InputError


def encode_mask(mask: np.ndarray) -> list[int]:
    edges = np.flatnonzero(np.diff(mask.ravel("F"), prepend=False, append=False))
    edges[1::2] -= edges[::2]
    return edges.tolist()


def decode_mask(runs: Sequence[int], shape: tuple[int, ...]) -> np.ndarray:
    flat = np.zeros(np.prod(shape), bool)
    for start, length in zip(runs[::2], runs[1::2]):
        flat[start : start + length] = True
    return flat.reshape(shape, order="F")


def flatten_voxels(voxels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return the page's flat index of each of `voxels` (n, 3)."""
    return np.ravel_multi_index(tuple(voxels.T), shape, order="F").astype(np.uint32)


def interpolate_slices(mask: np.ndarray, axis: int) -> np.ndarray:
    """Return `mask` with the empty slices between drawn ones filled along `axis`.

    Signed distance maps are blended after moving both to the interpolated centroid, so that outlines which
    do not overlap are still joined.
    """
    filled = mask.copy()
    slices = np.moveaxis(filled, axis, 0)
    gaps = [pair for pair in pairwise(np.flatnonzero(slices.any(axis=(1, 2)))) if pair[1] - pair[0] > 1]
    if not gaps:
        raise InputError("The ROI has no empty slice between two drawn ones. Draw it on another slice first.")
    for first, last in gaps:
        ends = [np.pad(slices[index], 1) for index in (first, last)]
        distances = [
            ndimage.distance_transform_edt(end) - ndimage.distance_transform_edt(~end) for end in ends
        ]
        offset = np.subtract(ndimage.center_of_mass(ends[1]), ndimage.center_of_mass(ends[0]))
        for index in range(first + 1, last):
            weight = (index - first) / (last - first)
            before = ndimage.shift(distances[0], weight * offset, order=1, mode="nearest")
            after = ndimage.shift(distances[1], (weight - 1) * offset, order=1, mode="nearest")
            slices[index] = ((1 - weight) * before + weight * after > 0)[1:-1, 1:-1]
    return filled
