"""The simulated scanner's switches, and named combinations of them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

__all__ = ["SCENARIOS", "Switches"]


@dataclass(frozen=True, kw_only=True)
class Switches:
    """The keyword arguments of `simulate_scan`. The defaults give a clean 3 T scan."""

    # Protocol. The study states these values, as a scanner's headers would.
    shape: tuple[int, int, int] = (64, 56, 10)
    voxel_mm: tuple[float, float, float] = (3.0, 3.0, 5.0)
    frame_time: float = 4.0  # s
    duration_s: float = 300.0
    tr_ms: float = 4.0
    flip: float = 25.0  # degrees, nominal
    snr: float = 25.0  # of the tumour before contrast; inf is noise-free
    vfa_flips: tuple[float, ...] = ()  # degrees; adds variable-flip-angle images to the study

    # Sampling
    temporal_blur: float = 0.0  # fraction of frame_time that a frame averages, centred on its time
    pause_s: float = 0.0  # duration of a gap in the frames
    pause_start_s: float = 30.0  # after the bolus arrives
    clipping: float | None = None  # the 12-bit ceiling, as a fraction of the highest signal

    # Injection. A callable maps seconds since arrival to blood mM at the standard dose.
    bolus: Literal["individual", "parker"] | Callable[[np.ndarray], np.ndarray] = "individual"
    arrival_s: float | None = None  # None: random, after at least three frames
    injection_s: float = 0.0  # the dose is spread over this duration
    dose_ratio: float = 1.0  # injected over stated dose
    test_bolus: float = 0.0  # an earlier injection, as a fraction of the dose
    test_bolus_lead_s: float = 60.0  # before arrival_s; it may precede the first frame

    # Vessels
    artery_width: float = 6.0  # diameter in voxels; 0 removes the artery
    vein_width: float = 5.0  # diameter in voxels; 0 removes the vein
    point_spread: float = 1.4  # FWHM in voxels of the filtered reconstruction, which blurs the vessels
    inflow_pulses: float = np.inf  # RF pulses that arterial blood has received at the central slice
    pulsation: float = 0.0  # relative amplitude of the artery's radius between frames

    # Errors in the stated values
    b1: float = 1.0  # actual over nominal flip angle at the centre
    b1_gradient: float = 0.0  # change of b1 from the left edge to the right edge
    t1_ratio: float = 1.0  # the tumour's true over stated T1
    t1_spread: float = 0.0  # SD of log T1 inside the tumour
    blood_t1_ratio: float = 1.0  # blood's true over stated T1
    coil: float = 1.0  # receiver sensitivity at the right edge over that at the left edge

    # Tissue
    subject: int | None = None  # seeds anatomy and kinetics, for repeated visits; None: the scan's seed
    ktrans: tuple[float, float] | None = None  # 1/min, rim then core; None: random
    kep: tuple[float, float] | None = None  # 1/min, rim then core; None: random
    tumour_scale: float = 1.0  # multiplies the tumour's diameter
    continuum: bool = False  # each tumour voxel has one rate of its own, between the two of kep
    texture: float = 0.12  # SD of log proton density, Ktrans and kep within an organ

    # Motion
    breathing_mm: float = 0.0  # peak to peak at the anterior wall; 30% of it at the posterior wall
    drift_mm: float = 0.0  # a translation during uptake
    rotation_deg: float = 0.0  # an in-plane rotation during uptake
    through_plane: float = 0.4  # the component along the slice axis of the motion's unit direction
    offset_mm: tuple[float, float, float] = (0.0, 0.0, 0.0)  # the subject's position, as between visits
    corrupted_frames: int = 0  # frames with ghosts along y


_POPULATION: dict[str, Any] = {"bolus": "parker", "artery_width": 0, "vein_width": 0}
_INFLOW: dict[str, Any] = {"inflow_pulses": 30}
_NARROW: dict[str, Any] = {"artery_width": 1.4}
_CHEN_PROTOCOL: dict[str, Any] = {"frame_time": 30, "duration_s": 540}  # 18 frames

SCENARIOS: dict[str, dict[str, Any]] = {
    "clean": {},
    "inflow": _INFLOW,
    "narrow_artery": _NARROW,
    "inflow_narrow_artery": _INFLOW | _NARROW,
    "vein_only": {"artery_width": 0},
    "frames_30s": _CHEN_PROTOCOL | {"temporal_blur": 1.0},
    "frames_30s_no_blur": _CHEN_PROTOCOL,
    "population_18s": _POPULATION | {"frame_time": 18, "duration_s": 432},
    "population_30s": _POPULATION | _CHEN_PROTOCOL,
    "population_60s": _POPULATION | {"frame_time": 60, "duration_s": 720},
    "pause": {"pause_s": 90, "duration_s": 360},
    "clipped": {"clipping": 0.7},
    "breathing": {"breathing_mm": 7},
    "drift": {"drift_mm": 6},
    "combined": _INFLOW | _NARROW | {"breathing_mm": 7, "drift_mm": 6, "frame_time": 8},
    "no_vessel": {"artery_width": 0, "vein_width": 0},
    "b1_error": {"b1": 0.85, "b1_gradient": 0.2},
    "wrong_t1": {"t1_ratio": 1.2, "t1_spread": 0.1},
    "wrong_blood_t1": {"blood_t1_ratio": 0.87},
    "coil_shading": {"coil": 3.0},
    "slow_injection": {"injection_s": 30},
    "test_bolus": {"test_bolus": 0.1, "arrival_s": 90, "duration_s": 360},
    "earlier_contrast": {"test_bolus": 0.5, "test_bolus_lead_s": 600},
    "continuum": {"continuum": True},
    "breathing_through_plane": {"breathing_mm": 7, "through_plane": 0.9},
    "corrupted_frames": {"corrupted_frames": 3},
}
