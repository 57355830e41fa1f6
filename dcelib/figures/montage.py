"""Slices tiled into one image, for the report and for exported figures."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from dcelib.figures.images import surroundings
from dcelib.figures.view import View

GAP = 1  # pixels between tiles
TARGET_ASPECT = 2.5  # the whole image's width over its height


@dataclass(frozen=True)
class Montage:
    """The layout of tiles that each show the same window of one slice."""

    view: View
    slices: tuple[int, ...]
    window: tuple[slice, slice]
    tile_shape: tuple[int, int]
    column_count: int

    @classmethod
    def from_region(cls, region: np.ndarray, view: View, slices: Sequence[int] | None = None) -> Self:
        """Lay out `slices`, by default every slice of `region` (x, y, z), cropped around that region."""
        turned = view.turn(region)
        slices = slices or np.flatnonzero(turned.any(axis=(0, 1))).tolist()
        window = surroundings(turned.any(axis=2))
        height, width = turned[(*window, 0)].shape
        column_count = np.sqrt(len(slices) * TARGET_ASPECT * view.aspect * height / width)
        row_count = -(-len(slices) // int(np.ceil(column_count)))
        return cls(view, tuple(slices), window, (height, width), -(-len(slices) // row_count))

    @property
    def corners(self) -> np.ndarray:
        """(slices, 2): the row and column at which each tile starts."""
        grid = np.column_stack(np.divmod(np.arange(len(self.slices)), self.column_count))
        return grid * np.add(self.tile_shape, GAP)

    def tile(self, volume: np.ndarray, fill: float = np.nan) -> np.ndarray:
        """Return `volume` (x, y, z) as one float32 image, with `fill` between the tiles."""
        height, width = self.tile_shape
        image = np.full(self.corners.max(axis=0) + self.tile_shape, fill, np.float32)
        for (row, column), index in zip(self.corners, self.slices):
            image[row : row + height, column : column + width] = self.view.turn(volume)[(*self.window, index)]
        return image
