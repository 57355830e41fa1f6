"""When the contrast agent arrives, which voxels take it up, and whether the signal is clipped."""

from dcelib.preprocessing.clipping import find_signal_ceiling
from dcelib.preprocessing.enhancement import Enhancement, compute_enhancement, gather_curves

__all__ = ["Enhancement", "compute_enhancement", "find_signal_ceiling", "gather_curves"]
