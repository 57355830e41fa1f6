"""The scan and its maps in the compact forms that the page's viewer draws."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from PIL import Image
from plotly.colors import hex_to_rgb, sequential

from dcelib.figures.images import value_range
from dcelib.figures.view import View
from dcelib.report.tables import format_number
from dcelib.study import Geometry

from .transport import Message

SAMPLE_COUNT = 20_000
HEADROOM = 8  # a block's range over the default window's, so that vessels can still be windowed
MAX_LEVEL = 2**16 - 1
COLOUR_COUNT, EXCLUDED_INDEX = 254, 255  # palette index 0 is transparent
PLANE_NAMES = {"A": "Coronal", "P": "Coronal", "L": "Sagittal", "R": "Sagittal", "S": "Axial", "I": "Axial"}


@dataclass(frozen=True, eq=False)
class Images:
    """A series (x, y, z, frames) as read and after motion correction."""

    geometry: Geometry
    original: np.ndarray
    corrected: np.ndarray
    times_s: np.ndarray | None = None

    def describe_grid(self) -> Message:
        """Return the `Grid` of messages.d.ts, without its ids."""
        black, white, brightest_frame = self._statistics
        slice_axis = self.geometry.slice_axis
        return {
            "shape": list(map(int, self.geometry.shape)),
            "voxel_mm": self.geometry.voxel_mm.tolist(),
            "planes": [self._describe_plane((slice_axis - step) % 3) for step in range(3)],
            "frame_count": self.original.shape[3],
            "times_s": None if self.times_s is None else self.times_s.tolist(),
            "initial_frame": brightest_frame,
            "window": self._quantise(np.array([black, white])).tolist(),
        }

    def get_block(self, variant: str, axis: int, index: int) -> np.ndarray:
        """Return the series at `index` along `axis`, as uint16 with the first axis fastest."""
        series = self.original if variant == "original" else self.corrected
        return self._quantise(series[(slice(None),) * axis + (index,)]).ravel("F")

    @cached_property
    def _statistics(self) -> tuple[float, float, int]:
        """The default black and white, which all frames share, and the brightest frame."""
        voxel_count = int(np.prod(self.geometry.shape))
        chosen = np.random.default_rng(0).integers(voxel_count, size=min(voxel_count, SAMPLE_COUNT))
        curves = self.original[np.unravel_index(np.sort(chosen), self.geometry.shape, "F")]
        curves = np.nan_to_num(curves.astype(np.float32), posinf=0, neginf=0)
        peaks = curves.max(axis=1)
        white = float(np.percentile(peaks[peaks > 0], 99)) if (peaks > 0).any() else 1.0
        return 0.0, white, int(curves.clip(0, white).sum(axis=0).argmax())

    def _quantise(self, values: np.ndarray) -> np.ndarray:
        scaled = np.multiply(values, MAX_LEVEL / HEADROOM / self._statistics[1], dtype=np.float32)
        return np.fmin(np.fmax(scaled, 0, out=scaled), MAX_LEVEL, out=scaled).astype(np.uint16)  # NaN is 0

    def _describe_plane(self, through: int) -> Message:
        view = View.of(self.geometry, through)
        in_plane = {PLANE_NAMES[label] for label in view.labels}
        name = ({*PLANE_NAMES.values()} - in_plane).pop() if view.labels else f"Across {'IJK'[through]}"
        axes = dict(zip(("down", "across", "through"), map(int, view.axes)))
        return {"name": name, **axes, "reversed": list(map(int, view.reversed)), "labels": view.labels}


def create_map_layer(
    title: str, voxels: np.ndarray, values: np.ndarray, colours: Sequence[str] = sequential.Viridis
) -> Message:
    """Return `values` (n,) at `voxels` (n, 3) as a `Layer`; NaN is transparent. `title` is HTML."""
    low, high = value_range(values)
    levels = np.rint(np.interp(values, [low, high], [1, COLOUR_COUNT]))
    stops = np.linspace(1, COLOUR_COUNT, len(colours))
    channels = [np.interp(np.arange(256), stops, channel) for channel in zip(*map(hex_to_rgb, colours))]
    layer = _create_layer(title, voxels, np.nan_to_num(levels), np.transpose(channels))
    return layer | {"limits": [format_number(low), format_number(high)]}


def create_colour_layer(title: str, voxels: np.ndarray, rgb: np.ndarray, included: np.ndarray) -> Message:
    """Return `rgb` (n, 3) as a `Layer`, with the voxels that are not `included` marked."""
    pixels = np.nan_to_num(rgb).clip(0, 255).astype(np.uint8)
    image = Image.fromarray(pixels[None]).quantize(COLOUR_COUNT, Image.Quantize.FASTOCTREE)
    palette = np.resize([0, 0, 0, *(image.getpalette() or [])], (256, 3))
    return _create_layer(title, voxels, np.where(included, np.asarray(image)[0] + 1, EXCLUDED_INDEX), palette)


def _create_layer(title: str, voxels: np.ndarray, indices: np.ndarray, palette: np.ndarray) -> Message:
    start = voxels.min(axis=0)
    box = np.zeros(voxels.max(axis=0) + 1 - start, np.uint8, "F")
    box[tuple((voxels - start).T)] = indices
    arrays = {"indices": box.ravel("F"), "palette": palette.astype(np.uint8)}
    return {"title": title, "start": start.tolist(), "size": box.shape, "limits": None, **arrays}
