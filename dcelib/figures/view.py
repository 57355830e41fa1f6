"""The orientation of a volume on screen, in the radiological convention."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from nibabel.orientations import aff2axcodes

from dcelib.study import Geometry, Study

_OPPOSITE = dict(zip("LRAPSI", "RLPAIS"))


@dataclass(frozen=True)
class View:
    """Slices in the acquired plane, with the patient's right on the left and head or front at the top."""

    axes: tuple[int, int, int]  # the volume's axes that run down, across and through the screen
    reversed: tuple[int, ...]  # the volume's axes that are shown backwards
    aspect: float  # a voxel's height over its width on screen
    labels: tuple[str, ...]  # left, right, top and bottom; empty where the files do not say

    @classmethod
    def of(cls, source: Study | Geometry, through: int | None = None) -> Self:
        """Return the view across the axis `through`, by default the acquired slices' normal."""
        geometry = source.geometry if isinstance(source, Study) else source
        sizes, through = geometry.voxel_mm, geometry.slice_axis if through is None else through
        codes = aff2axcodes(geometry.affine)
        across, down = sorted(set(range(3)) - {through}, key=lambda axis: "LRAPSI".index(codes[axis]))
        backwards = tuple(axis for axis in (down, across) if codes[axis] in "RAS")
        right, bottom = (_OPPOSITE[codes[a]] if a in backwards else codes[a] for a in (across, down))
        labels = (_OPPOSITE[right], right, _OPPOSITE[bottom], bottom) if geometry.oriented else ()
        return cls((down, across, through), backwards, sizes[down] / sizes[across], labels)

    def turn(self, volume: np.ndarray) -> np.ndarray:
        """Return (x, y, z, ...) as (row, column, slice, ...), without a copy."""
        return np.moveaxis(np.flip(volume, self.reversed), self.axes, (0, 1, 2))

    def fullest_slice(self, mask: np.ndarray) -> int:
        """Return the index of the slice with most of `mask`; of several such slices, the middle one."""
        counts = self.turn(mask).sum(axis=(0, 1))
        fullest = np.flatnonzero(counts == counts.max())
        return int(fullest[len(fullest) // 2])
