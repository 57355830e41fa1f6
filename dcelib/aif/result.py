"""An input function, with the evidence for its source and for its height."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from dcelib.errors import Diagnostic
from dcelib.kinetics import ContinuousInput

__all__ = ["Candidate", "Evidence", "InputFunction", "Scale"]


@dataclass(frozen=True)
class Candidate:
    """A structure that was considered as a vessel."""

    kind: str  # artery, vein or rejected
    voxel: tuple[int, ...]  # the most central of its voxels
    voxel_count: int
    arrival_s: float  # when it reaches half its peak
    peak_to_tail: float
    radius_voxels: float
    reason: str


@dataclass(frozen=True)
class Evidence:
    """What one source says about the height of the input function."""

    name: str  # artery, vein, dose, reference, or tissue_volume (a lower bound from ve + vp <= 1)
    factor: float  # by which it would multiply the measured tail
    relative_sd: float
    weight: float  # its share in the estimate, from 0 to 1


@dataclass(frozen=True)
class Scale:
    """The calibration of an input function. Ktrans, ve and vp are inversely proportional to its height."""

    factor: float = 1.0  # the tail as used over the tail as measured
    relative_sd: float = 0.0  # SD of the logarithm of the height
    method: str = "measured"  # measured, auto, dose or reference
    evidence: tuple[Evidence, ...] = ()


@dataclass(frozen=True)
class InputFunction:
    """The plasma concentration that feeds every ROI of a scan."""

    plasma: np.ndarray  # (frames,) mM
    source: str  # artery, blind, population, file or mask
    voxels: np.ndarray = field(default_factory=lambda: np.empty((0, 3), int))  # (n, 3) where it was measured
    diagnostics: tuple[Diagnostic, ...] = ()
    continuous: ContinuousInput | None = None  # what the fits use
    scale: Scale = Scale()
    candidates: tuple[Candidate, ...] = ()  # best first

    @property
    def warnings(self) -> tuple[str, ...]:
        """The messages of the diagnostics that may affect the answer."""
        return tuple(item.message for item in self.diagnostics if item.severity != "info")

    def add_diagnostics(self, *diagnostics: Diagnostic) -> Self:
        """Return a copy with these diagnostics first."""
        return replace(self, diagnostics=(*diagnostics, *self.diagnostics))
