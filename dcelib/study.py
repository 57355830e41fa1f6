"""The data model: a scan in memory, its geometry and its regions of interest."""

from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dcelib.errors import Diagnostic

__all__ = ["AcquisitionValue", "FlipSeries", "Geometry", "Roi", "Study", "find_slice_axis"]


def find_slice_axis(shape: tuple[int, ...], voxel_mm: ArrayLike) -> int:
    """Return the through-plane axis: a singleton, else that of the longest voxels, else the shortest.

    Examples
    --------
    >>> find_slice_axis((20, 64, 64), voxel_mm=(2, 2, 2))
    0
    """
    sizes = np.round(np.asarray(voxel_mm, float), 1)
    return max(range(3), key=lambda axis: (shape[axis] == 1, sizes[axis], -shape[axis], axis))


@dataclass(frozen=True, eq=False)
class Geometry:
    """A voxel grid and its position in the patient."""

    shape: tuple[int, ...]  # (x, y, z)
    affine: np.ndarray  # voxel indices to RAS+ mm
    oriented: bool = True  # False where the files state no orientation

    @property
    def voxel_mm(self) -> np.ndarray:
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def voxel_volume_ml(self) -> float:
        return abs(float(np.linalg.det(self.affine[:3, :3]))) / 1000

    @property
    def slice_axis(self) -> int:
        return find_slice_axis(self.shape, self.voxel_mm)


class AcquisitionValue(NamedTuple):
    """A value of the protocol. Its `source` is "given", "assumed", or where the files state it."""

    value: Any
    source: str


@dataclass(frozen=True, eq=False)
class Roi:
    """A named region of interest. ROIs may overlap."""

    label: int  # as in its file, never renumbered
    name: str  # shared with the result, so it holds no path
    mask: np.ndarray  # (x, y, z) bool


@dataclass(frozen=True)
class FlipSeries:
    """Pre-contrast images for variable-flip-angle T1, on the study's grid."""

    signal: np.ndarray  # (x, y, z, flips)
    flips: np.ndarray  # degrees
    tr_ms: float | None = None  # None: the same as the dynamic series


@dataclass(frozen=True)
class Study:
    """A dynamic series with what its files state. Nothing here identifies the patient."""

    signal: np.ndarray  # (x, y, z, frames), in the stored type and order so that it stays small
    affine: np.ndarray  # voxel indices to RAS+ mm
    times_s: np.ndarray | None = None  # from the first frame; None where the files do not state them
    stated: dict[str, Any] = field(default_factory=dict)  # by `Settings` name: tr_ms, flip, ...
    sources: dict[str, str] = field(default_factory=dict)  # where "times_s" and each stated value came from
    diagnostics: tuple[Diagnostic, ...] = ()
    oriented: bool = True  # False where the files state no orientation
    frame_of_reference: str = ""  # a digest of DICOM's UID; empty where the files state none
    # Defaults that a data set supplies; a setting overrides each.
    tumour: np.ndarray | None = None  # (x, y, z) bool
    vfa: FlipSeries | None = None
    plasma: np.ndarray | None = None  # (frames,) mM
    truth: dict[str, Any] = field(default_factory=dict)
    credit: str = ""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.signal.shape[:3]

    @property
    def geometry(self) -> Geometry:
        return Geometry(self.shape, self.affine, self.oriented)

    @property
    def voxel_mm(self) -> np.ndarray:
        return self.geometry.voxel_mm

    def compute_frame_checksum(self) -> str:
        """Return the SHA-256 of the last frame, which identifies the scan wherever its files move."""
        return sha256(np.ascontiguousarray(self.signal[..., -1].T, "<f4").data).hexdigest()

    @property
    def warnings(self) -> tuple[str, ...]:
        """The messages of `diagnostics`."""
        return tuple(map(str, self.diagnostics))
