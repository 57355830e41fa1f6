"""The small record of a correction that is stored with a result."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

__all__ = ["Motion"]


def _create_empty_array() -> np.ndarray:
    return np.empty(0)


@dataclass(frozen=True, eq=False)
class Motion:
    """What was detected in a series, and what was done about it.

    Attributes
    ----------
    method
        The correction that was applied: "none", "rigid" or "deformable".
    displacement_mm
        (frames, 3): the mean displacement of the body along x, y and z. Empty if motion was not estimated.
    magnitude_mm
        (frames,): the displacement that 95% of the body stays within. Empty if motion was not estimated.
    corrupted_frames, corrupted_weights
        The frames, from 0, that were down-weighted for ghosting, and their weights relative to 1.
    missing_fraction
        The fraction of the body's samples that are NaN in the corrected series.
    jacobian_range
        The lowest and highest local volume ratio over the body and the frames; 1 preserves volume.
    nuisance_count
        The number of breathing regressors that were removed from the curves.
    cut_before, cut_after
        (positions, frames): the signal along one line of voxels. Empty if nothing was corrected.
    cut_axis, cut_voxel
        The axis that the line runs along, and one voxel of it.
    """

    method: str = "none"
    displacement_mm: np.ndarray = field(default_factory=_create_empty_array)
    magnitude_mm: np.ndarray = field(default_factory=_create_empty_array)
    corrupted_frames: tuple[int, ...] = ()
    corrupted_weights: tuple[float, ...] = ()
    missing_fraction: float = 0.0
    jacobian_range: tuple[float, float] = (1.0, 1.0)
    nuisance_count: int = 0
    cut_before: np.ndarray = field(default_factory=_create_empty_array)
    cut_after: np.ndarray = field(default_factory=_create_empty_array)
    cut_axis: int = 0
    cut_voxel: tuple[int, ...] = ()

    @property
    def corrected(self) -> bool:
        """Whether the frames were resampled."""
        return self.method != "none"

    def summarize(self) -> dict[str, Any]:
        """Return the `motion` entry of `summary.json`. Displacements are None if they were not estimated."""
        magnitudes = np.delete(self.magnitude_mm, self.corrupted_frames)
        return {
            "method": self.method,
            "corrected": self.corrected,
            "max_displacement_mm": round(float(magnitudes.max()), 2) if magnitudes.size else None,
            "mean_displacement_mm": round(float(magnitudes.mean()), 2) if magnitudes.size else None,
            "corrupted_frames": list(self.corrupted_frames),
            "corrupted_weights": [round(weight, 3) for weight in self.corrupted_weights],
            "missing_fraction": round(self.missing_fraction, 4),
            "jacobian_range": [round(ratio, 3) for ratio in self.jacobian_range],
            "nuisance_count": self.nuisance_count,
        }
