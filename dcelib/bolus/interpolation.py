"""A measured or tabulated input function between its samples."""

from dataclasses import replace

import numpy as np
from scipy.interpolate import CubicHermiteSpline, CubicSpline

from dcelib._utils.curves import find_arrival_time
from dcelib._utils.validation import validate_array
from dcelib.bolus.fitting import MAX_RESOLVED_INTERVAL_S, fit_bolus
from dcelib.bolus.grid import GRID_STEP_S, MIXING_TIME_S
from dcelib.bolus.posterior import compress_modes
from dcelib.bolus.vessel import BloodSamples
from dcelib.errors import InputError
from dcelib.kinetics import ContinuousInput

MAX_UNDERSHOOT = 0.03  # of the peak; below it, the spline is the more accurate curve
PAUSE_RATIO = 4.0  # of adjacent intervals; beyond it, a spline amplifies noise across the longer one

INTERVAL_TOLERANCE = 0.1  # its relative misfit half-way between two samples, which the posterior omits


def find_pauses(times_s: np.ndarray) -> np.ndarray:
    """Return (frames - 1,) bool: the intervals that are much longer than an adjacent one.

    Parameters
    ----------
    times_s : (frames,) array

    Examples
    --------
    >>> find_pauses(np.array([0, 3, 6, 60, 63]))
    array([False, False,  True, False])
    """
    intervals_s = np.diff(times_s)
    padded_s = np.pad(intervals_s, 1, mode="edge")
    shorter_s = np.minimum(padded_s[:-2], padded_s[2:])
    return intervals_s > np.maximum(PAUSE_RATIO * shorter_s, MAX_RESOLVED_INTERVAL_S)


def interpolate_input(
    times_s: np.ndarray,
    plasma: np.ndarray | BloodSamples,
    tissue: np.ndarray | None = None,
    *,
    tissue_times_s: np.ndarray | None = None,
    vein: BloodSamples | None = None,
) -> ContinuousInput:
    """Reconstruct an input function between its samples.

    Samples that resolve the bolus are returned as they are. Long intervals in the first minute of the bolus
    follow the posterior mean of the parametric bolus. Later pauses are bridged linearly.

    Parameters
    ----------
    times_s : (samples,) array
    plasma : (samples,) array or BloodSamples
        Arterial plasma concentration in mM. NaN samples are missing.
    tissue : (voxels, frames) array, optional
        Concentration in mM of the tissue that the input supplies; NaN samples are missing.
    tissue_times_s : (frames,) array, optional
        The frame times, if they differ from `times_s`.
    vein : BloodSamples, optional
        A vein of the same scan, calibrated like `plasma`.

    Examples
    --------
    >>> from dcelib.population import parker
    >>> times_s = np.arange(0.0, 300, 15)
    >>> samples = parker(times_s, arrival_s=42)
    >>> bool(interpolate_input(times_s, samples).plasma.max() > 1.3 * samples.max())
    True
    """
    artery = plasma if isinstance(plasma, BloodSamples) else BloodSamples(plasma)
    times_s = validate_array("times_s", times_s).astype(float)
    plasma = validate_array("plasma", artery.plasma)
    artery = replace(artery, plasma=plasma)
    known = np.isfinite(plasma)
    if plasma.shape != times_s.shape or known.sum() < 2:
        raise InputError(
            f"plasma must have shape {times_s.shape} and 2 or more finite samples; got {plasma.shape}."
        )
    nodes_s, values = times_s[known], plasma[known]
    arrival_s = find_arrival_time(artery.fill_with_bounds(), times_s)
    # A missing sample may have been the peak, so its interval counts as long.
    is_long = (np.diff(nodes_s) > MAX_RESOLVED_INTERVAL_S) | (np.diff(np.flatnonzero(known)) > 1)
    before_s, after_s = artery.find_onset_interval(times_s)
    modelled = is_long & (nodes_s[1:] >= before_s) & (nodes_s[:-1] < after_s + MIXING_TIME_S)
    modelled &= arrival_s > times_s[0] and values[-1] > 0  # the model needs a baseline and a tail

    pauses = np.flatnonzero(find_pauses(nodes_s) & ~modelled)
    bridges_s = np.linspace(nodes_s[pauses], nodes_s[pauses + 1], 32)[1:-1].ravel()
    grid_s = np.union1d(nodes_s, bridges_s)
    if not modelled.any():
        return _remove_undershoot(grid_s, np.interp(grid_s, nodes_s, values))

    bolus = fit_bolus(times_s, artery, vein, tissue, tissue_times_s)

    # The interval of each of the model's nodes, and its phase within that interval.
    interval, phase = np.divmod(np.interp(bolus.times_s, nodes_s, np.arange(len(nodes_s))), 1)
    in_interval = interval == np.flatnonzero(modelled)[:, None]
    distance_s = np.abs(bolus.times_s - nodes_s[np.rint(interval + phase).astype(int)])
    inserted = in_interval.any(axis=0) & (phase > 0) & (distance_s > GRID_STEP_S / 3)
    # A blurred sample is too low where the signal saturates, so between modelled intervals the model's value
    # stands. Otherwise the curve passes through the samples.
    fitted_values = bolus.sample(nodes_s)
    if artery.half_saturation_mm < np.inf:
        values = np.where(np.convolve(modelled, [1, 1]) == 2, fitted_values, values)
    curve = bolus.plasma + np.interp(bolus.times_s, nodes_s, values - fitted_values)
    bumps = INTERVAL_TOLERANCE * in_interval * np.sin(np.pi * phase) * curve
    error_modes = compress_modes(bolus.error_modes, bumps)[:, inserted]

    curve = np.append(np.interp(grid_s, nodes_s, values), curve[inserted])
    error_modes = np.pad(error_modes, ((0, 0), (len(grid_s), 0)))
    grid_s = np.append(grid_s, bolus.times_s[inserted])
    order = np.argsort(grid_s)
    return ContinuousInput(grid_s[order], curve[order], error_modes[:, order])


def _remove_undershoot(times_s: np.ndarray, plasma: np.ndarray) -> ContinuousInput:
    """Return the samples, with nodes added where their spline would dip below zero around a steep bolus.

    A cubic Hermite curve stays non-negative if no slope exceeds 3 * value / interval. At even intervals,
    limiting the slopes leaves the area unchanged.
    """
    spline, intervals_s = CubicSpline(times_s, plasma), np.diff(times_s)
    floor = np.minimum(np.minimum(plasma[:-1], plasma[1:]), 0) - MAX_UNDERSHOOT * plasma.max()
    dips = spline(times_s[:-1] + intervals_s / 2) < floor
    if not dips.any():
        return ContinuousInput(times_s, plasma)
    limits = 3 * np.maximum(plasma, 0) / np.maximum(np.append(intervals_s, 0), np.append(0, intervals_s))
    limited = CubicHermiteSpline(times_s, plasma, spline(times_s, 1).clip(-limits, limits))
    nearby = np.flatnonzero(np.convolve(dips, np.ones(5))[2:-2])
    grid_s = np.union1d(times_s, np.linspace(times_s[nearby], times_s[nearby + 1], 6)[1:-1])
    return ContinuousInput(grid_s, limited(grid_s))
