"""The regions that an image holds: declared segments, labels, or one region filled with other values."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from dcelib.errors import Diagnostic, InputError
from dcelib.readers.stack import Note, Stack

MAX_PLAIN_LABEL = 32  # integers up to here are labels however they are arranged
MAX_VALUE = 1e30  # rounding more would overflow float32
MAX_LABEL_COUNT = 4096  # beyond any atlas
# Neighbours in a label image nearly always share their value, and in a measured image nearly never.
MIN_NEIGHBOUR_AGREEMENT = 0.5
MIN_PLATEAU_FRACTION = 0.1  # of the voxels of a smoothed mask, at its highest value
MAX_REGION_FRACTION = 0.5  # of the grid; a region of image values that is larger is just an image


class Region(NamedTuple):
    """A region that a file offers, on the file's own grid."""

    label: int
    name: str  # empty where the file gives none
    load: Callable[[], np.ndarray]  # returns (x, y, z) bool, so that an unselected region costs nothing
    stack: Stack  # whose grid that is


def find_regions(name: str, stack: Stack, note: Note) -> list[Region]:
    """Return the regions in `stack`, with their own label values. `name` is its path, for errors."""
    data = stack.data
    if data.dtype.kind == "f":
        # A scale factor leaves zero slightly off.
        data = np.nan_to_num(data, posinf=0).clip(0, MAX_VALUE).round(4)
    if stack.segments:
        return [
            Region(each.label, each.name, partial(np.equal, data[..., each.layer], each.value), stack)
            for each in stack.segments
            if 0 <= each.layer < stack.volume_count
        ] or _raise_empty(name)
    # A mask drawn on a 4-D image fills one frame, or repeats in all. Overlapping regions fill one each.
    layers: dict[int, np.ndarray] = {}
    for index, layer in enumerate(np.moveaxis(data, 3, 0)):
        if layer.max() > 0 and not any(np.array_equal(layer, other) for other in layers.values()):
            layers[index] = layer
    regions = {index: _split_layer(name, layer, stack, note) for index, layer in layers.items()}
    flat = [region for group in regions.values() for region in group]
    if len(flat) == len(regions) > 1 and len({region.label for region in flat}) == 1:
        # Binary layers have no label values, so their position stands in.
        return [region._replace(label=index + 1) for index, (region,) in regions.items()]
    return flat or _raise_empty(name)


def _raise_empty(name: str) -> list[Region]:
    raise InputError(f"{name} is empty: no voxel is above zero. Draw the region and save it again.")


def _split_layer(name: str, layer: np.ndarray, stack: Stack, note: Note) -> list[Region]:
    values, counts = np.unique(layer[layer > 0], return_counts=True)
    is_integer = np.allclose(values, np.round(values), rtol=0, atol=0.01) and values[0] > 0.5
    if len(values) == 1 or (is_integer and _is_label_image(layer, values)):
        return [
            Region(round(float(value)) if is_integer else 1, "", partial(np.equal, layer, value), stack)
            for value in values
        ]
    is_smoothed = counts[-1] > max(MIN_PLATEAU_FRACTION * counts.sum(), 4) and values[0] < values[-1] / 4
    if values[-1] <= 1.001 or is_smoothed:
        message = "The mask holds fractions, so the voxels at half its highest value or more were taken."
        note(Diagnostic("mask_thresholded", message, ("mask",)))
        return [Region(1, "", partial(np.greater_equal, layer, values[-1] / 2), stack)]
    if counts.sum() > MAX_REGION_FRACTION * layer.size:
        raise InputError(
            f"{name} holds {len(values):,} different values in most of its voxels: it is an image. Give a "
            "mask."
        )
    message = "The mask holds measured values and not labels, so all its voxels above zero form one ROI."
    note(Diagnostic("mask_holds_values", message, ("mask",)))
    return [Region(1, "", partial(np.greater, layer, 0), stack)]


def _is_label_image(layer: np.ndarray, values: np.ndarray) -> bool:
    if values[-1] <= MAX_PLAIN_LABEL:
        return True
    pair_count = equal_count = 0
    for axis in range(3):
        view = np.moveaxis(layer, axis, 0)
        is_pair = (view[1:] > 0) & (view[:-1] > 0)
        pair_count += int(is_pair.sum())
        equal_count += int(np.sum(is_pair & (view[1:] == view[:-1])))
    return len(values) <= MAX_LABEL_COUNT and equal_count >= MIN_NEIGHBOUR_AGREEMENT * pair_count
