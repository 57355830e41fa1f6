"""Tumour and arterial curves at slow frames, simulated without dcelib's kinetics or bolus model."""

from dataclasses import dataclass

import numpy as np
from scipy.signal import lfilter
from scipy.stats import gamma

from dcelib.population import parker

STEP_S = 0.1
PLASMA_FRACTION = 0.58  # of blood


@dataclass(frozen=True)
class Simulation:
    plasma: np.ndarray  # (frames,) mM, as measured in an artery
    tissue: np.ndarray  # (voxels, frames) mM
    ktrans: np.ndarray  # (voxels,) 1/min
    half_saturation_mm: float  # of the artery's signal, as plasma


def simulate_circulation(elapsed_s, rng):
    """Return blood mM of a random subject: an injection that recirculates through lungs and body."""
    injection = (elapsed_s >= 0) & (elapsed_s < rng.uniform(3, 10))
    lags_s = STEP_S * np.arange(len(elapsed_s))
    lungs = gamma.pdf(lags_s, 4, scale=rng.uniform(1.5, 3))
    body = rng.uniform(0.25, 0.4) * gamma.pdf(lags_s, 3, scale=rng.uniform(3, 6))
    body += 0.3 * gamma.pdf(lags_s, 2, scale=rng.uniform(15, 25))
    body += 0.2 * gamma.pdf(lags_s, 1, scale=rng.uniform(120, 250))
    size = 8 * len(lags_s)
    dose = np.fft.rfft(injection / injection.sum() / STEP_S, size)
    lungs, body = np.fft.rfft([lungs, body], size) * STEP_S
    area_mm_s = rng.uniform(55, 75)  # dose over cardiac output
    return area_mm_s * np.fft.irfft(dose * lungs / (1 - lungs * body), size)[: len(lags_s)]


def simulate_tumour(seed, times_s, blur_s=0.0, population=False, voxel_count=400):
    """Simulate voxels of a fast or a slow tissue; each frame averages the signal over `blur_s`.

    The input is Parker's curve with `population`, and otherwise a random subject's.
    """
    rng = np.random.default_rng(seed)
    grid_s = np.arange(-60, times_s[-1] + 60, STEP_S)
    interval_s = times_s[1] - times_s[0]
    elapsed_s = grid_s - max(20, 0.7 * interval_s) - rng.uniform(0, interval_s)
    plasma = (parker(elapsed_s) if population else simulate_circulation(elapsed_s, rng)) / PLASMA_FRACTION
    delayed = np.interp(grid_s - rng.uniform(0, 6), grid_s, plasma)
    kep = rng.uniform([0.9, 0.15], [2.0, 0.35])
    decays = np.exp(-kep * STEP_S / 60)
    curves = [lfilter([0.5, 0.5 * decay], [1, -decay], delayed) * STEP_S / 60 for decay in decays]
    is_fast = rng.random((voxel_count, 1)) < 0.7
    ktrans = (
        kep * rng.uniform(0.2, 0.45, 2) * np.hstack([is_fast, ~is_fast]) * rng.normal(1, 0.1, is_fast.shape)
    )
    vp = rng.uniform(0.01, 0.06) * rng.gamma(3, 1 / 3, voxel_count)
    window = np.abs(grid_s[:, None] - times_s) <= max(blur_s, STEP_S) / 2
    window = window / window.sum(axis=0)
    tissue = np.column_stack([ktrans, vp]) @ (np.array([*curves, delayed]) @ window)
    half_saturation_mm = rng.uniform(5, 10)
    signal = (plasma / (plasma + half_saturation_mm)) @ window
    measured = half_saturation_mm * signal / (1 - signal) * rng.normal(1, 0.015, len(times_s))
    return Simulation(measured, rng.normal(tissue, 0.02), ktrans.sum(axis=1), half_saturation_mm)
