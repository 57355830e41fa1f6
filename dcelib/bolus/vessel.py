"""What the samples of one vessel say about the curve that fills it."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from dcelib._utils.curves import estimate_noise, find_arrival_time
from dcelib.bolus.grid import MIXING_TIME_S, average_window, build_interpolation, select_frames, warp_time
from dcelib.bolus.posterior import apply_student_t

SAMPLE_TOLERANCE = 0.03  # relative misfit of the bolus family to an individual's curve
VEIN_TOLERANCE = 0.03  # relative misfit of a vein to the delayed and dispersed artery
VEIN_TAIL_SD = 0.01  # the same after mixing
VESSEL_FREEDOM = 20  # a misfit beyond the tolerance is systematic, and counts as this many samples
VEIN_LAG_S = 12.0  # typical of its delay and dispersion together
MIN_NOISE_FRAME_COUNT = 13  # with fewer frames, the tail's curvature would pass for noise


@dataclass(frozen=True)
class BloodSamples:
    """The plasma concentration in one vessel.

    Attributes
    ----------
    plasma : (frames,) array
        In mM; NaN samples are missing.
    lower_bound : float or (frames,) array
        The least concentration in mM at each NaN sample, such as the level at which the signal clips.
    half_saturation_mm : float
        The value of `plasma` at which the signal has risen half-way to its maximum. A frame averages signal
        and not concentration, which understates the first pass.
    distortion_sd : float
        The SD of the errors that a correction for inflow leaves: in the logarithm of the tail, and in the
        exponent of `plasma` over that tail.
    """

    plasma: np.ndarray
    lower_bound: np.ndarray | float = 0.0
    half_saturation_mm: float = np.inf
    distortion_sd: float = 0.0

    def fill_with_bounds(self) -> np.ndarray:
        """Return `plasma` with `lower_bound` in place of NaN."""
        return np.where(np.isfinite(self.plasma), self.plasma, self.lower_bound)

    def find_onset_interval(self, times_s: np.ndarray) -> np.ndarray:
        """Return the times of the two frames between which the bolus arrives."""
        arrival_s = find_arrival_time(self.fill_with_bounds(), times_s)
        onset = np.searchsorted(times_s, arrival_s, side="right").clip(1, len(times_s) - 1)
        return times_s[onset - 1 : onset + 1]


class VesselModel:
    """The misfit of `samples` to candidate curves on `grid_s`, for a bolus with this arrival and tail."""

    def __init__(
        self,
        times_s: np.ndarray,
        samples: BloodSamples,
        grid_s: np.ndarray,
        arrival_s: float,
        tail_mm: float,
        is_venous: bool,
    ) -> None:
        self.samples, self.grid_s, self.tail_mm, self.is_venous = samples, grid_s, tail_mm, is_venous
        self.distortion_sd = np.hypot(samples.distortion_sd, VEIN_TAIL_SD * is_venous)
        self.lag_s = VEIN_LAG_S * is_venous
        is_known, is_late = np.isfinite(samples.plasma), times_s > arrival_s + self.lag_s + MIXING_TIME_S
        beside_gap = np.flatnonzero((np.convolve(~is_known, [1, 0, 1], "same") > 0) & is_known & ~is_late)
        frames = np.union1d(select_frames(times_s, arrival_s), beside_gap)
        self.times_s, self.is_known = times_s[frames], is_known[frames]
        self.expected = samples.fill_with_bounds()[frames]

        noise_mm = np.fmin(estimate_noise(samples.plasma[is_late]), 0.2 * tail_mm)
        noise_mm *= len(times_s) >= MIN_NOISE_FRAME_COUNT
        level_mm, half_mm = np.maximum(self.expected, tail_mm), samples.half_saturation_mm
        # Noise is constant in the signal, so saturation amplifies it in mM.
        amplification = ((1 + level_mm / half_mm) / (1 + tail_mm / half_mm)) ** 2
        tolerance = np.hypot(SAMPLE_TOLERANCE, VEIN_TOLERANCE * is_venous)
        self.sd = np.hypot(tolerance * level_mm, noise_mm * amplification)
        # (nodes,) of a relative misfit, as evidence of the artery's. A vein's first pass is too dispersed.
        weight = ndtr(6 * ((grid_s - arrival_s) / MIXING_TIME_S - 0.75)) ** (2 * is_venous)
        self.precision = weight / ((noise_mm / tail_mm) ** 2 + self.distortion_sd**2 + 1e-8)
        self.interpolation = build_interpolation(
            warp_time(self.times_s[self.is_known] - self.lag_s, arrival_s), warp_time(grid_s, arrival_s)
        )

    def compare_curves(
        self, curves: np.ndarray, duration_s: np.ndarray, distortion_scores: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the relative misfit (n, nodes) of `curves` (n, nodes), and residuals in units of their SD.

        Each frame averages the signal over `duration_s` (n,). `distortion_scores` (n, 2) are those of the
        gain and of the exponent.
        """
        half_mm, floor_mm = self.samples.half_saturation_mm, self.tail_mm / 2
        signal = average_window(self.grid_s, curves / (1 + curves / half_mm), duration_s, self.times_s)
        predicted = signal / (1 - signal / half_mm)
        log_gain, exponent = self.distortion_sd * np.sinh(distortion_scores.T[..., None])
        predicted *= np.exp(log_gain) * (np.maximum(predicted, floor_mm) / self.tail_mm) ** exponent
        misfit = np.where(self.is_known, self.expected - predicted, np.maximum(self.expected - predicted, 0))
        relative = (misfit / np.maximum(predicted, floor_mm))[:, self.is_known] @ self.interpolation
        return relative, apply_student_t(misfit / self.sd, VESSEL_FREEDOM)
