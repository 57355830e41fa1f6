"""Tumours as mixtures of compartments in continuous time: the hard cases for CAM-CM."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.signal import lfilter

from dcelib.kinetics import basis
from dcelib.population import parker

__all__ = ["BOLUSES", "Mixture", "add_outliers", "mixture_phantom"]

_STEP_S = 0.25  # the truth is simulated on this grid, then sampled at the frames


def _compute_gamma_variate(seconds: np.ndarray) -> np.ndarray:
    t = np.maximum(seconds, 0)
    return 6 * (t / 12) ** 3 * np.exp(3 - t / 4) + 1.4 * -np.expm1(-t / 20) * np.exp(-t / 500)


def _compute_biexponential(seconds: np.ndarray) -> np.ndarray:
    t = np.maximum(seconds, 0)
    return -np.expm1(-((t / 5) ** 2)) * (4 * np.exp(-t / 25) + 1.2 * np.exp(-t / 900))


def _compute_recirculating(seconds: np.ndarray) -> np.ndarray:
    t = np.maximum(seconds, 1e-9)
    passes = 9 * np.exp(-0.5 * (np.log(t / 9) / 0.4) ** 2) + np.exp(-0.5 * (np.log(t / 30) / 0.25) ** 2)
    return passes + 1.5 * -np.expm1(-((t / 22) ** 2)) * np.exp(-t / 450)


def _compute_slow_injection(seconds: np.ndarray) -> np.ndarray:
    t = np.maximum(seconds, 0)
    return 2.5 * (t / 30) ** 2 * np.exp(2 - t / 15) + 1.3 * -np.expm1(-t / 40) * np.exp(-t / 600)


# Plasma mM against seconds since arrival.
BOLUSES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "parker": lambda seconds: parker(seconds) / (1 - 0.42),
    "gamma": _compute_gamma_variate,
    "biexponential": _compute_biexponential,
    "recirculating": _compute_recirculating,
    "slow": _compute_slow_injection,
}


@dataclass(frozen=True)
class Mixture:
    """Noisy curves with their truth. Compartments run fastest first, plasma last."""

    curves: np.ndarray  # (voxels, frames) mM
    times_s: np.ndarray  # (frames,)
    plasma: np.ndarray  # (frames,) mM in the artery, before the delay
    ktrans: np.ndarray  # (J - 1,) 1/min
    kep: np.ndarray  # (J - 1,) 1/min
    local: np.ndarray  # (voxels, J): local Ktrans in 1/min, then plasma volume


def mixture_phantom(
    seed: int = 0,
    ktrans: Sequence[float] = (0.3, 0.08),
    kep: Sequence[float] = (1.5, 0.25),
    *,
    voxel_count: int = 2000,
    dirichlet: float | None = None,
    pure: bool = True,
    max_vp: float = 1.0,
    bolus: str = "parker",
    frame_s: float = 5.0,
    duration_s: float = 360.0,
    arrival_s: float = 30.0,
    delay_s: float = 0.0,
    noise_mm: float = 0.02,
    correlation: float = 0.0,
) -> Mixture:
    """Simulate a tumour of `len(kep)` tissues and plasma, whose fractions of each voxel sum to one.

    Parameters
    ----------
    seed
    ktrans, kep
        Of each tissue, in 1/min, fastest first.
    voxel_count
    dirichlet
        The parameter of the fractions' distribution. By default each voxel holds equal fractions of a random
        subset of the compartments, perturbed as in Chen section IV-B.
    pure
        If false, no fraction exceeds three quarters.
    max_vp
        The plasma volume of a voxel at the plasma corner.
    bolus
        A key of `BOLUSES`.
    frame_s, duration_s, arrival_s, delay_s
        The frame interval, the scan's duration, the arrival in the artery, and the tumour's delay after it.
    noise_mm, correlation
        The SD of the AR(1) noise, and its correlation between consecutive frames.

    Examples
    --------
    >>> mixture_phantom(voxel_count=100, frame_s=10).curves.shape
    (100, 36)
    """
    rng = np.random.default_rng(seed)
    count, candidate_count = len(kep) + 1, 20 * voxel_count
    if dirichlet is None:
        present = rng.integers(1, 2**count, (candidate_count, 1)) >> np.arange(count) & 1
        fractions = present / present.sum(axis=1, keepdims=True) + rng.normal(0, 0.05, present.shape)
        fractions = np.maximum(fractions, 0) / np.maximum(fractions, 0).sum(axis=1, keepdims=True)
    else:
        fractions = rng.dirichlet(np.full(count, dirichlet), candidate_count)
    local = fractions[pure | (fractions.max(axis=1) <= 0.75)][:voxel_count] * np.append(ktrans, max_vp)

    times = np.arange(0, duration_s, frame_s)
    clean = local @ _sample_basis(bolus, times, kep, arrival_s + delay_s)
    curves = clean + noise_mm * _draw_correlated_noise(rng, clean.shape, correlation)
    return Mixture(curves, times, BOLUSES[bolus](times - arrival_s), np.array(ktrans), np.array(kep), local)


def add_outliers(curves: np.ndarray, fraction: float = 0.02, seed: int = 0) -> np.ndarray:
    """Return (voxels, frames) curves followed by outliers, 1 to 100 times the size of a bright voxel.

    A quarter each are noise, a spike on a true curve, a random walk and a true curve played backwards.
    """
    rng = np.random.default_rng(seed)
    count, frame_count = round(fraction * len(curves)), curves.shape[1]
    bright = np.quantile(curves.max(axis=1), 0.9)
    true = curves[rng.integers(len(curves), size=count)]
    size = 10 ** rng.uniform(0, 2, (count, 1))
    noise = bright * size * rng.standard_normal((count, frame_count))
    spike = np.arange(frame_count) == rng.integers(frame_count, size=(count, 1))
    kinds = [
        noise,
        true + bright * size * spike,
        noise.cumsum(axis=1) / frame_count**0.5,
        size * true[:, ::-1],
    ]
    return np.vstack([curves, np.choose(np.arange(count)[:, None] % 4, kinds)])


def _sample_basis(bolus: str, times_s: np.ndarray, kep: Sequence[float], arrival_s: float) -> np.ndarray:
    fine = np.arange(0, times_s[-1] + 2 * _STEP_S, _STEP_S)
    curves = basis(BOLUSES[bolus](fine - arrival_s), fine, kep)
    return np.array([np.interp(times_s, fine, curve) for curve in curves])


def _draw_correlated_noise(
    rng: np.random.Generator, shape: tuple[int, ...], correlation: float
) -> np.ndarray:
    """Stationary AR(1) noise of unit variance along the last axis."""
    steps = rng.standard_normal(shape)
    steps[..., 1:] *= np.sqrt(1 - correlation**2)
    return lfilter([1], [1, -correlation], steps)
