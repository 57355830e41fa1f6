"""The methods that Chen 2011 compares with: classic compartment modelling, IQML and IML-CM.

The paper only cites them, so each docstring states the formulation used here. All use the rectangle sum
(eq. 27), and search locally from a `start`, as in the paper's Tables I and II.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import least_squares

from dcelib.cam.paper import KEP_RANGE
from dcelib.cam.steps import fit_nonnegative_weights
from dcelib.comparison.iqml import iqml
from dcelib.kinetics import basis, convolve


@dataclass(frozen=True)
class Kinetics:
    """Each tissue's constants in 1/min, fastest first."""

    ktrans: np.ndarray
    kep: np.ndarray


def random_start(rng: np.random.Generator) -> Kinetics:
    """Two tissues drawn from a realistic range: Ktrans 0.01 to 0.2/min, and kep 0.05 to 2/min."""
    return Kinetics(rng.uniform(0.01, 0.2, 2), np.sort(rng.uniform(0.05, 2, 2))[::-1])


def region_curves(curves: np.ndarray, maps: np.ndarray) -> np.ndarray:
    """Winner takes all: the mean curve of the voxels where each of the (voxels, J) `maps` is largest."""
    winner = maps.argmax(axis=1)
    return np.array([curves[winner == j].mean(axis=0) for j in range(maps.shape[1])])


def classic_cm(regions: np.ndarray, times_s: np.ndarray, start: Kinetics) -> Kinetics:
    """The Tofts model fitted to each tissue's region curve, with the last region's as the input function."""
    *tissues, plasma = regions

    def compute_residuals(values: np.ndarray, curve: np.ndarray) -> np.ndarray:
        return values[0] * convolve(plasma, times_s, values[1], convolution="rectangle") - curve

    fits = [
        least_squares(compute_residuals, first, bounds=(0, [np.inf, KEP_RANGE[1]]), args=(curve,)).x
        for curve, *first in zip(tissues, start.ktrans, start.kep)
    ]
    return Kinetics(*np.transpose(fits))


def region_iqml(regions: np.ndarray, times_s: np.ndarray, start: Kinetics) -> Kinetics:
    """The Tofts model fitted blind to the tissues' region curves together.

    The last region, plasma, only sets the scale: the estimated input function is given the same area.
    """
    fit = iqml(regions[:-1], times_s, start.ktrans, start.kep)
    return Kinetics(fit.ktrans * fit.plasma.sum() / regions[-1].sum(), fit.kep)


def iml_cm(curves: np.ndarray, times_s: np.ndarray, start: Kinetics) -> tuple[np.ndarray, np.ndarray]:
    """Maximum likelihood of eq. 3 over every voxel: kep (J - 1,) and the local maps (voxels, J).

    Noise is taken as white and proportional to each curve's spread (eq. 31), and the input function as three
    exponentials (appendix B). Each iteration solves for the non-negative local values, then moves the rates
    and the input function. The scale gives the 95th percentile of plasma volume the value one.
    """
    weighted = curves / curves.std(axis=1, keepdims=True)
    minutes = (times_s - times_s[0]) / 60

    def compute_basis(logs: np.ndarray) -> np.ndarray:
        decays, heights, rates = np.split(np.exp(logs), [3, 5])
        plasma = np.append(1, heights) @ np.exp(-np.outer(decays, minutes))
        return basis(plasma, times_s, np.sort(rates)[::-1], convolution="rectangle")

    def compute_residuals(logs: np.ndarray) -> np.ndarray:
        shapes = compute_basis(logs)
        return (fit_nonnegative_weights(weighted, shapes) @ shapes - weighted).ravel()

    first = np.log([3, 0.3, 0.03, 0.5, 0.5, *start.kep])  # an input function with no special time scale
    logs = least_squares(compute_residuals, first, bounds=tuple(np.log(KEP_RANGE)), ftol=1e-6, max_nfev=100).x
    local = fit_nonnegative_weights(curves, compute_basis(logs))
    return np.sort(np.exp(logs[5:]))[::-1], local / np.percentile(local[:, -1], 95)


def map_rmse(estimate: np.ndarray, truth: np.ndarray, ktrans: np.ndarray) -> np.ndarray:
    """Eq. 30: each (voxels, J) local map's RMS error over the compartment's true Ktrans (plasma: one)."""
    return np.sqrt(np.mean((estimate - truth) ** 2, axis=0)) / np.append(ktrans, 1.0)
