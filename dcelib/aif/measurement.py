"""The signal of a vessel and of its surroundings, and the blood concentration that it implies."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import ndimage
from scipy.optimize import least_squares

from dcelib._utils.curves import estimate_noise, find_arrival_time, has_slow_frames
from dcelib.aif.lumen import select_lumen
from dcelib.aif.scan import BloodSignal, Scan
from dcelib.kinetics import convolve

__all__ = ["Vessel", "correct_vessel", "dilate_voxels", "measure_vessel"]

MAX_SAMPLE_COUNT = 400_000  # voxels times frames, of a vessel or of its surroundings
MAX_EDGE_ERROR = 0.06  # of the tail; pulsation and motion make the wall a worse predictor than this
EDGE_PRIOR_WEIGHT = 0.3
# Priors of `correct_vessel`, as SDs unless named otherwise.
BASELINE_SD = 0.1  # relative; the model of the signal before contrast
BRIGHTENING_SD = 0.7  # of the logarithm of the baseline with inflow over that without
TISSUE_FRACTION_MEAN, TISSUE_FRACTION_SD = 0.3, 0.2  # in the fullest voxels of a thin vessel
VEIN_SD = 0.03  # relative; the model of a vein as a delayed and dispersed artery
VEIN_FREEDOM = 20  # that model's errors count as this many independent samples
VEIN_TRANSIT_S = 6.0  # typical of both its delay and its dispersion


@dataclass(frozen=True)
class Vessel:
    """Curves are (frames,) means without gaps, in the series' unit and above their baselines."""

    voxels: np.ndarray  # (n, 3) the lumen
    extent: np.ndarray  # (m, 3) all voxels with half the lumen's first pass or more
    rise: np.ndarray
    baseline: float
    background_rise: np.ndarray  # of the tissue around the vessel
    background_baseline: float
    contact_fraction: float  # of that tissue, that enhances about as much as the vessel
    is_missing: np.ndarray  # (frames,) bool; `rise` is interpolated there
    is_clipped: np.ndarray  # (frames,) bool; `rise` is a lower bound there
    is_resolved: bool  # whether the lumen is clear of the wall
    blood: BloodSignal | None
    inflow: float = 0.0
    gain: float = 1.0  # signal per unit of `blood.compute_signal`, or per mM

    @cached_property
    def concentration(self) -> np.ndarray:
        """(frames,) blood mM; a lower bound where `is_censored`."""
        rise = self.rise / self.gain
        return rise if self.blood is None else self.blood.compute_concentration(rise, self.inflow)

    @property
    def is_censored(self) -> np.ndarray:
        """(frames,) bool: the samples that are clipped, or too near saturation to convert."""
        limit = self.blood.compute_concentration(np.array(1.0), self.inflow) if self.blood else np.inf
        return self.is_clipped | (self.concentration >= limit)

    def is_measurable(self, scan: Scan) -> bool:
        """Return whether enough frames after the baseline have a valid sample."""
        return bool((self.is_censored | self.is_missing)[scan.enhancement.baseline.stop :].mean() <= 0.6)

    def find_arrival_time(self, times_s: np.ndarray) -> float:
        """Return when the concentration reaches half its peak."""
        return find_arrival_time(self.concentration, times_s, 0.5)

    def rescale(self, scan: Scan, tail_ratio: float) -> Self:
        """Return a copy with the gain that makes its tail `tail_ratio` times what the dose predicts."""
        tail = tail_ratio * _get_expected_tail(scan, self)
        if self.blood:
            tail = self.blood.compute_signal(tail, self.inflow) - self.blood.compute_signal(0.0, self.inflow)
        return replace(self, gain=max(self.rise[scan.tail_frames].mean(), 1e-9) / tail.mean())

    def estimate_relative_noise(self, scan: Scan) -> float:
        """Return the SD of the tail's noise over its mean, or zero if it has too few frames."""
        noise = np.nan_to_num(estimate_noise(self.rise[scan.tail_frames.start :]))
        return float(noise / max(self.rise[scan.tail_frames].mean(), 1e-9))

    def compute_tail_ratio(self, scan: Scan) -> float:
        """Return the mean of the tail over the mean that the dose predicts."""
        return float(self.concentration[scan.tail_frames].mean() / _get_expected_tail(scan, self).mean())


def measure_vessel(scan: Scan, voxels: np.ndarray, voxel_count: int | None = None) -> Vessel:
    """Average the fullest of `voxels` (n, 3): `voxel_count` of them, or by default all that blood fills."""
    extent, limit = voxels, MAX_SAMPLE_COUNT // len(scan.times_s)
    voxels = voxels[np.argsort(-scan.enhancement.peak[tuple(voxels.T)], kind="stable")]
    voxels = voxels[: max(limit, voxel_count or 0)]
    rise = scan.fill_gaps(scan.get_rise(voxels))
    top = slice(1 + len(rise) // 10)
    leading = np.median(rise[top], axis=0)
    # Clipping hides the differences between voxels.
    highest = rise[top] + scan.enhancement.baseline_signal[tuple(voxels[top].T)][:, None]
    leading *= np.where(highest.max(axis=0) < scan.clipping_threshold, 1, 0.01)
    peak_frames = np.flatnonzero(leading >= 0.75 * leading.max())
    amplitude = rise[:, peak_frames].mean(axis=1)
    indices, is_resolved = select_lumen(scan, voxels, rise, peak_frames)
    if voxel_count:
        order = np.argsort(-amplitude, kind="stable")
        indices = order[np.argsort(~np.isin(order, indices), kind="stable")][:voxel_count]
    lumen, height = voxels[indices], amplitude[indices].mean()
    if len(extent) <= limit:
        extent = voxels[amplitude >= min(0.5 * height, amplitude.max())]

    samples, baselines = scan.get_rise(lumen), scan.enhancement.baseline_signal[tuple(lumen.T)]
    valid_count = np.isfinite(samples).sum(axis=0)
    mean = scan.fill_gaps(
        np.nansum(samples, axis=0, dtype=float) / np.where(valid_count, valid_count, np.nan)
    )
    # Clipping of a few voxels, by their noise, hardly lowers the mean.
    is_clipped = (samples + baselines[:, None] >= scan.clipping_threshold).mean(axis=0) > 0.2

    section, shell = dilate_voxels(scan, extent)
    shell = shell[:: len(shell) // limit + 1]
    background_rise, background_baseline, contact_fraction = np.zeros_like(mean), 0.0, 0.0
    if len(shell):
        shell_rise = scan.fill_gaps(scan.get_rise(shell))
        background_rise = _compute_trimmed_mean(shell_rise)
        peaks, tails = (
            shell_rise[:, frames].mean(axis=1) / max(mean[frames].mean(), 1e-9)
            for frames in (peak_frames, scan.tail_frames)
        )
        # Muscle can match a diluted artery's tail; without an ROI, a tumour's rim must still count.
        min_peak = 0.0 if scan.roi_mask is None else 0.2
        # Voxels with the vessel's own ratio of peak to tail are more of that vessel.
        contact_fraction = float(np.mean((tails > 0.5) & (peaks > min_peak) & (peaks < 0.88 * tails)))
        background_baseline = float(
            np.median(np.nan_to_num(scan.enhancement.baseline_signal[tuple(shell.T)]))
        )
    if is_clipped.any():
        section = section[:: len(section) // limit + 1]
        edge_rise = scan.fill_gaps(scan.get_rise(section))
        highest = scan.enhancement.baseline_signal[tuple(section.T)] + edge_rise.max(axis=1)
        edge_rise = edge_rise[highest < scan.clipping_threshold]
        mean, is_clipped = _restore_clipped(scan, mean, is_clipped, edge_rise, background_rise)

    blood, baseline = scan.blood, float(baselines.mean())
    if blood and scan.b1 is not None:
        blood = replace(blood, flip=blood.flip * float(np.nan_to_num(scan.b1[tuple(lumen.T)], nan=1).mean()))
    return Vessel(
        voxels=lumen,
        extent=extent,
        rise=mean,
        baseline=baseline,
        background_rise=background_rise,
        background_baseline=background_baseline,
        contact_fraction=contact_fraction,
        is_missing=valid_count == 0,
        is_clipped=is_clipped,
        is_resolved=is_resolved,
        blood=blood,
        gain=baseline / float(blood.compute_signal(0.0)) if blood else 1.0,
    )


def correct_vessel(scan: Scan, vessel: Vessel, tail_ratio: float, vein: Vessel | None = None) -> Vessel:
    """Remove inflow and partial volume from `vessel`, given its true tail over the dose's prediction.

    The tail fixes the gain. The excess of the baseline is then due to inflow or to tissue in the voxels, and
    these distort the curve differently. A corrected `vein` has the artery's area, which separates them.
    """
    frames, blood = scan.tail_frames, vessel.blood
    expected_tail = tail_ratio * _get_expected_tail(scan, vessel)
    steady_state = float(blood.compute_signal(0.0)) if blood else 0.0
    prior_mean = np.array([0, 0 if vessel.is_resolved else TISSUE_FRACTION_MEAN, 0, 0, 0])
    prior_sd = np.array([BRIGHTENING_SD, 0.01 if vessel.is_resolved else TISSUE_FRACTION_SD, VEIN_SD, 1, 1])
    if vein and not (has_slow_frames(scan.times_s) or vessel.is_clipped.any()):
        venous = vein.concentration
        used = np.flatnonzero(~(vein.is_censored | vein.is_missing)[: frames.stop])
        used = used[used >= scan.enhancement.baseline.stop]
        venous_sd = (
            VEIN_SD * np.maximum(venous[used], expected_tail.mean()) * np.sqrt(len(used) / VEIN_FREEDOM)
        )
        venous_sd = np.hypot(venous_sd, np.nan_to_num(estimate_noise(venous[frames])))
    else:
        vein = None

    def apply_parameters(parameters: np.ndarray) -> Vessel:
        inflow = min(steady_state * np.expm1(parameters[0]), 0.9)
        rise = vessel.rise - parameters[1] * vessel.background_rise
        return replace(vessel, rise=rise, inflow=inflow).rescale(scan, tail_ratio * np.exp(parameters[2]))

    def compute_residuals(parameters: np.ndarray, uses_vein: bool) -> np.ndarray:
        trial, residuals = apply_parameters(parameters), [(parameters - prior_mean) / prior_sd]
        if blood:
            baseline = trial.gain * blood.compute_signal(0.0, trial.inflow)
            baseline += parameters[1] * vessel.background_baseline
            # Some blood may be entirely fresh, which adds to the baseline only. A vein can show this.
            sd = BRIGHTENING_SD if uses_vein and baseline < vessel.baseline else BASELINE_SD
            residuals.append(np.log([baseline / vessel.baseline]) / sd)
        if uses_vein:
            delay_s, dispersion_s = VEIN_TRANSIT_S * np.exp(parameters[3:])
            rate = 60 / dispersion_s
            predicted = rate * convolve(trial.concentration, scan.times_s, rate, delay_s)
            residuals.append((predicted - venous)[used] / venous_sd)
        return np.concatenate(residuals)

    # The vein's misfit has local minima, so the solution without it is the starting point.
    parameters, bounds = prior_mean + 0.01, ([0, -0.01, -0.1, -3, -3], [6, 0.8, 0.1, 2, 2])
    for uses_vein in (False, True) if vein else (False,):
        loss = "soft_l1" if uses_vein else "linear"
        fit = least_squares(
            compute_residuals, parameters, bounds=bounds, loss=loss, f_scale=2, max_nfev=30, args=(uses_vein,)
        )
        parameters = fit.x
    return apply_parameters(parameters)


def dilate_voxels(scan: Scan, voxels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `voxels` (n, 3) with their neighbours in the slice, and the next layer of voxels."""
    origin = np.maximum(voxels.min(axis=0) - 2, 0)
    mask = np.zeros(np.minimum(voxels.max(axis=0) + 3, scan.signal.shape[:3]) - origin, bool)
    mask[tuple((voxels - origin).T)] = True
    size = np.where(np.arange(3) == scan.enhancement.slice_axis, 1, 3)
    section = ndimage.maximum_filter(mask, size)
    shell = ndimage.maximum_filter(section, size) & ~section
    return np.argwhere(section) + origin, np.argwhere(shell) + origin


def _get_expected_tail(scan: Scan, vessel: Vessel) -> np.ndarray:
    return scan.get_expected_tail(find_arrival_time(vessel.rise, scan.times_s, 0.5))


def _compute_trimmed_mean(curves: np.ndarray) -> np.ndarray:
    """The mean of `curves` (n, frames) without the highest quarter, which may lie in another vessel."""
    areas = curves.sum(axis=1)
    return curves[areas <= np.quantile(areas, 0.75, method="higher")].mean(axis=0, dtype=float)


def _restore_clipped(
    scan: Scan, rise: np.ndarray, is_clipped: np.ndarray, edge_rise: np.ndarray, background_rise: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Predict clipped samples from voxels at the wall, whose partial volume keeps them unclipped."""
    used = ~is_clipped & (np.arange(len(rise)) >= scan.enhancement.baseline.stop)
    excess = (edge_rise - background_rise)[:, is_clipped].mean(axis=1)
    if used.sum() < 3 or not (excess > 0).any():
        return rise, is_clipped
    predictors = np.column_stack([edge_rise[excess >= excess.max() / 3].mean(axis=0), background_rise])
    # The coefficients sum to 1 if the wall's tissue is the background's. That prior decides when most of the
    # curve is clipped.
    weight = rise[used].mean() * EDGE_PRIOR_WEIGHT
    design, target = np.vstack([predictors[used], [weight, weight]]), np.append(rise[used], weight)
    predicted = predictors @ np.linalg.lstsq(design, target)[0]
    if np.std((predicted - rise)[used]) > MAX_EDGE_ERROR * rise[used].mean():
        return rise, is_clipped
    return np.where(is_clipped, np.maximum(predicted, rise), rise), np.zeros_like(is_clipped)
