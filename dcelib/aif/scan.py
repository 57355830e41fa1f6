"""What the estimation of an input function reads: the series, its signal equation and the injection."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dcelib._utils.curves import interpolate_missing_samples
from dcelib.population import STANDARD_DOSE, parker
from dcelib.preprocessing import Enhancement, gather_curves
from dcelib.relaxometry import MAX_CONCENTRATION_MM, SATURATION

__all__ = ["BloodSignal", "Scan"]

# After arrival. Even a late vein has mixed by the first; Parker's data end near the second.
TAIL_WINDOW_S = (90.0, 300.0)
MUSCLE_VE = 0.12  # published means lie between 0.10 and 0.14


@dataclass(frozen=True)
class BloodSignal:
    """The spoiled gradient-echo signal of flowing blood, in units of M0 sin(flip).

    Blood that has received n pulses has the magnetisation M + (1 - M) (E cos(flip))^n, where M is the steady
    state. `inflow` is the last factor before contrast: 0 in the steady state, and 1 for fresh blood.
    """

    t1_s: float
    flip: float  # degrees
    tr_ms: float
    relaxivity: float  # 1/s/mM

    def compute_signal(self, blood_mm: np.ndarray | float, inflow: float = 0.0) -> np.ndarray:
        """Return the signal at these concentrations."""
        cosine, tr_s = max(np.cos(np.deg2rad(self.flip)), 1e-9), self.tr_ms / 1000
        decay = np.exp(-tr_s * (1 / self.t1_s + self.relaxivity * np.asarray(blood_mm)))
        steady_state = (1 - decay) / (1 - cosine * decay)
        exponent = np.log(cosine * decay) / (np.log(cosine) - tr_s / self.t1_s)
        return steady_state + (1 - steady_state) * inflow**exponent

    def compute_concentration(self, rise: np.ndarray, inflow: float = 0.0) -> np.ndarray:
        """Invert `compute_signal` for the `rise` above its baseline. Saturated samples give the limit."""
        signal = np.minimum(rise + self.compute_signal(0.0, inflow), inflow + SATURATION * (1 - inflow))
        return np.interp(signal, self.compute_signal(self._grid_mm, inflow), self._grid_mm)

    @cached_property
    def _grid_mm(self) -> np.ndarray:
        rates = np.geomspace(0.01 / self.t1_s, 1 / self.t1_s + self.relaxivity * MAX_CONCENTRATION_MM, 1500)
        return (rates - 1 / self.t1_s) / self.relaxivity


@dataclass(frozen=True)
class Scan:
    """A series with its acquisition. Voxel lists are (n, 3) indices, and masks are (x, y, z) bool."""

    signal: np.ndarray  # (x, y, z, frames); NaN where a sample is missing
    times_s: np.ndarray
    enhancement: Enhancement
    haematocrit: float
    dose: float = STANDARD_DOSE  # mmol/kg
    blood: BloodSignal | None = None  # None: `signal` is in mM
    convert_tissue: Callable[[np.ndarray], np.ndarray] | None = None  # voxels to (n, frames) mM
    get_tissue_t1: Callable[[np.ndarray], np.ndarray | float] | None = None  # voxels to seconds
    voxel_mm: tuple[float, ...] = (1.0, 1.0, 1.0)
    b1: np.ndarray | None = None
    clipping_threshold: float = np.inf
    roi_mask: np.ndarray | None = None  # all ROIs together
    reference_mask: np.ndarray | None = None
    reference_ve: float = MUSCLE_VE

    def get_rise(self, voxels: np.ndarray) -> np.ndarray:
        """Return the (n, frames) signal above the baseline."""
        baseline = self.enhancement.baseline_signal[tuple(voxels.T)]
        rise = gather_curves(self.signal, voxels).astype(np.float32) - baseline[:, None]
        rise[:, : self.enhancement.baseline.start] = 0
        return rise

    def get_tissue_curves(self, voxels: np.ndarray) -> np.ndarray:
        """Return (n, frames) mM, converted with the T1 of tissue."""
        return (self.convert_tissue or self.get_rise)(voxels)

    def fill_gaps(self, curves: np.ndarray) -> np.ndarray:
        """Return `curves` (..., frames) with missing samples interpolated, and empty curves zero."""
        filled = interpolate_missing_samples(curves, self.times_s)
        return filled if np.isfinite(filled[..., 0]).all() else np.nan_to_num(filled)

    @cached_property
    def tail_frames(self) -> slice:
        """The frames in `TAIL_WINDOW_S`, or the second half of a shorter scan; at least one."""
        arrival_s, end_s = self.enhancement.arrival_s, self.times_s[-1]
        latest_arrival_s = self.times_s[np.searchsorted(self.times_s, arrival_s) + 1]
        start = np.searchsorted(
            self.times_s, min(latest_arrival_s + TAIL_WINDOW_S[0], (arrival_s + end_s) / 2)
        )
        return slice(start, max(start + 1, np.searchsorted(self.times_s, arrival_s + TAIL_WINDOW_S[1])))

    def get_expected_tail(self, arrival_s: float) -> np.ndarray:
        """Return the blood mM that the dose gives in a typical adult, in `tail_frames`."""
        elapsed_s = np.maximum(self.times_s[self.tail_frames] - arrival_s, 0)
        return parker(elapsed_s) * self.dose / STANDARD_DOSE
