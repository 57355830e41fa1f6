"""What CAM-CM returns, whichever method ran."""

from dataclasses import dataclass, field

import numpy as np

from dcelib.errors import Diagnostic

__all__ = ["Compartments", "Hull"]


@dataclass(frozen=True)
class Hull:
    """The scatter simplex of Chen Fig. 7a, projected to 2-D, or to 3-D where J is 4 or more."""

    points: np.ndarray  # (voxels, dims); NaN for excluded voxels
    labels: np.ndarray  # (voxels,) cluster of each voxel; -1 for excluded voxels
    centres: np.ndarray  # (clusters, dims)
    corners: np.ndarray  # (J, dims)


@dataclass(frozen=True)
class Compartments:
    """A tumour's J compartments: tissues fastest first, plasma last."""

    ktrans: np.ndarray  # (J - 1,) 1/min: the local Ktrans of a voxel filled by that tissue alone
    kep: np.ndarray  # (J - 1,) 1/min
    ktrans_interval: np.ndarray  # (J - 1, 2), 95%
    kep_interval: np.ndarray  # (J - 1, 2), 95%
    local: np.ndarray  # (voxels, J): local Ktrans in 1/min, then plasma volume (eq. 29); NaN if unusable
    basis: np.ndarray  # (J, frames): the curves F of eq. 3, so that `local @ basis` is the fit in mM
    corner_curves: np.ndarray  # (J, frames): mM measured at each corner (eq. 25)
    plasma: np.ndarray  # (frames,) mM: the input function, given or estimated, without the delay
    delay_s: float  # the tumour's arrival after the input function
    blind: bool  # the input function came from the tumour
    included: np.ndarray  # (voxels,) bool: passed the filters and is no outlier
    dropped_frames: int
    mdl: dict[int, float]  # description length by J; lowest is best
    hull: Hull
    # How each Ktrans was found: "plane" (a pure voxel's), "percentile" (of the local values),
    # "bound" (limited by ve <= 1) or "cluster" (the paper's method).
    ktrans_source: tuple[str, ...] = ()
    # (voxels, J): each compartment's fraction of the voxel, summing to one; NaN where it holds none.
    fractions: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))
    partial_volume_fraction: float = np.nan  # of the included voxels, those that no compartment fills to 75%
    # (frames,) mM: the included voxels' mean and its fit, both over the same valid samples.
    mean_curve: np.ndarray = field(default_factory=lambda: np.empty(0))
    fitted_curve: np.ndarray = field(default_factory=lambda: np.empty(0))
    diagnostics: tuple[Diagnostic, ...] = ()

    @property
    def compartments(self) -> int:
        """J, plasma included."""
        return len(self.kep) + 1

    @property
    def names(self) -> list[str]:
        """What tables and figures call the compartments."""
        known = {1: ["Tissue"], 2: ["Fast", "Slow"], 3: ["Fast", "Medium", "Slow"]}
        return [*known.get(len(self.kep), [f"Tissue {j + 1}" for j in range(len(self.kep))]), "Plasma"]

    @property
    def identifiable(self) -> bool:
        """False for a blind estimate whose rates the data do not determine."""
        return all(item.code != "cam_not_identifiable" for item in self.diagnostics)

    @property
    def warnings(self) -> tuple[str, ...]:
        """The messages of `diagnostics`."""
        return tuple(item.message for item in self.diagnostics)
