"""DCE-MRI of tumours: automatic input function, compartment unmixing and voxel maps."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"
__all__ = [
    "Analysis",
    "Diagnostic",
    "InputError",
    "Result",
    "Settings",
    "cam_cm",
    "correct_motion",
    "fit_voxels",
    "load_result",
]

if TYPE_CHECKING:
    from dcelib.cam import cam_cm
    from dcelib.errors import Diagnostic, InputError
    from dcelib.motion import correct_motion
    from dcelib.pipeline.analysis import Analysis
    from dcelib.results import Result, load_result
    from dcelib.settings import Settings
    from dcelib.voxels import fit_voxels
else:
    # Imported on first use, so that `dcelib --help` does not wait for NumPy or Numba.
    _MODULES = {
        "Analysis": "pipeline.analysis",
        "Diagnostic": "errors",
        "InputError": "errors",
        "Result": "results",
        "Settings": "settings",
        "cam_cm": "cam",
        "correct_motion": "motion",
        "fit_voxels": "voxels",
        "load_result": "results",
    }

    def __getattr__(name: str) -> Any:
        if name in _MODULES:
            return getattr(import_module(f"dcelib.{_MODULES[name]}"), name)
        if name.isidentifier() and find_spec(f"dcelib.{name}"):
            return import_module(f"dcelib.{name}")
        raise AttributeError(f"module 'dcelib' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
