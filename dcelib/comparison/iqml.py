"""IQML: blind estimation of an input function and each curve's kinetics together (Lin 2012, appendix B)."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import toeplitz

from dcelib._utils.parallel import kernel
from dcelib.errors import InputError

__all__ = ["Iqml", "iqml"]

MAX_STEP_COUNT = 100
RELATIVE_TOLERANCE = 1e-4  # a step that lowers the squared error by less than this fraction ends the search
RIDGE = 1e-15  # of a matrix's trace; it holds a parameter that has no effect
MAX_EXPONENT = 100  # of a decay; beyond it, products become denormal numbers, which are slow


@dataclass(frozen=True)
class Iqml:
    """A blind fit. Only the products of `plasma` with `ktrans` and `vp` are identified, not their scales."""

    ktrans: np.ndarray  # (curves,) 1/min
    kep: np.ndarray  # (curves,) 1/min
    vp: np.ndarray  # (curves,)
    plasma: np.ndarray  # (frames,) mM


class _Fit(NamedTuple):
    """The best input function for given kinetics."""

    values: np.ndarray  # (curves, 3): Ktrans, kep and vp
    decays: np.ndarray  # (curves, frames): the impulse responses at a Ktrans of one
    normal: np.ndarray  # (frames, frames): H'H
    plasma: np.ndarray  # (frames,)
    delayed: np.ndarray  # (frames, frames): the input function at each lag
    residuals: np.ndarray  # (curves, frames)
    cost: float


def iqml(
    curves: np.ndarray, times_s: np.ndarray, ktrans: ArrayLike, kep: ArrayLike, vp: ArrayLike | None = None
) -> Iqml:
    """Minimise |y - H c| over the input function c and the kinetics in H, from the given starting values.

    H is the papers' rectangle sum. For given kinetics c is a linear fit, so Levenberg-Marquardt steps move
    the kinetics alone, keeping them non-negative. The optimum is local, and its scale stays near the start's.

    Parameters
    ----------
    curves : (curves, frames) array
        Concentration in mM.
    times_s : (frames,) array
        Evenly spaced, which makes each curve's block of H a Toeplitz matrix.
    ktrans, kep, vp : float or (curves,) array
        The start, with rates in 1/min. `vp=None` leaves the plasma term out.

    Examples
    --------
    >>> from dcelib.phantoms.lin import TIMES_S, tissue_curves
    >>> curves = tissue_curves([0.3, 0.1], [0.2, 0.5], 0)
    >>> iqml(curves, TIMES_S, 0.2, [0.8, 0.5]).kep.round(2)
    array([1.5, 0.2])
    """
    minutes = (times_s - times_s[0]) / 60
    if not np.allclose(np.diff(minutes), minutes[1]):
        raise InputError("times_s must be evenly spaced.")
    values = np.zeros((len(curves), 3))
    values[:, 0], values[:, 1], values[:, 2] = ktrans, kep, 0 if vp is None else vp
    fit, damping = _fit_input(curves, minutes, values), 1e-2
    for _ in range(MAX_STEP_COUNT):
        step = _compute_step(fit, minutes, vp is not None, damping)
        trial = _fit_input(curves, minutes, np.maximum(fit.values + step, 0))
        if trial.cost > fit.cost:
            damping *= 10
            continue
        has_converged = fit.cost - trial.cost <= RELATIVE_TOLERANCE * fit.cost
        fit, damping = trial, max(damping / 5, 1e-8)
        if has_converged:
            break
    return Iqml(fit.values[:, 0], fit.values[:, 1], fit.values[:, 2], fit.plasma)


def _fit_input(curves: np.ndarray, minutes: np.ndarray, values: np.ndarray) -> _Fit:
    decays = minutes[1] * np.exp(-np.minimum(values[:, 1:2] * minutes, MAX_EXPONENT))
    responses = values[:, :1] * decays
    responses[:, 0] += values[:, 2]
    # With Toeplitz blocks, H'H and H'y are sums along the diagonals of two small products.
    normal, moments = responses.T @ responses, responses.T @ curves
    _accumulate_diagonals(normal)
    _accumulate_diagonals(moments)
    plasma = _solve(normal[::-1, ::-1], moments[::-1, -1])
    delayed = toeplitz(np.append(plasma[0], np.zeros(len(plasma) - 1)), plasma)
    residuals = curves - responses @ delayed
    return _Fit(values, decays, normal[::-1, ::-1], plasma, delayed, residuals, (residuals**2).sum())


def _compute_step(fit: _Fit, minutes: np.ndarray, has_plasma: bool, damping: float) -> np.ndarray:
    """Return the damped Gauss-Newton step of the kinetics, allowing for the input function's response.

    Curves are coupled only through the input function, so their blocks are eliminated first (Schur).
    """
    derivatives = np.empty((len(fit.values), 3, len(minutes)))
    derivatives[:, 0] = fit.decays @ fit.delayed
    derivatives[:, 1] = -fit.values[:, :1] * minutes * fit.decays @ fit.delayed
    derivatives[:, 2] = fit.plasma * has_plasma
    descent = derivatives @ fit.residuals[..., None]
    is_held = (fit.values == 0) & (descent[..., 0] < 0)  # at the bound
    derivatives[is_held] = descent[is_held] = 0
    blocks = derivatives @ derivatives.mT
    inverses = np.linalg.inv(_add_ridge(blocks * (1 + damping * np.eye(3))))
    _apply_transpose(derivatives, fit.values, minutes[1])
    direct, indirect = inverses @ descent, inverses @ derivatives
    coupling = derivatives.reshape(-1, len(minutes))
    reduced = fit.normal - coupling.T @ indirect.reshape(coupling.shape)
    return direct[..., 0] + indirect @ _solve(reduced, coupling.T @ direct.ravel())


def _add_ridge(matrices: np.ndarray) -> np.ndarray:
    ridge = RIDGE * np.linalg.trace(matrices)[..., None, None] + np.finfo(float).tiny
    return matrices + ridge * np.eye(matrices.shape[-1])


def _solve(matrix: np.ndarray, target: np.ndarray) -> np.ndarray:
    return np.linalg.solve(_add_ridge(matrix), target)


@kernel
def _accumulate_diagonals(matrix: np.ndarray) -> None:
    for row in range(1, matrix.shape[0]):
        for column in range(1, matrix.shape[1]):
            matrix[row, column] += matrix[row - 1, column - 1]


@kernel
def _apply_transpose(rows: np.ndarray, values: np.ndarray, step_min: float) -> None:
    """Multiply each curve's `rows` (curves, 3, frames) by its block of H, as a backward recursion."""
    for curve in range(len(rows)):
        gain, decay, vp = values[curve, 0] * step_min, np.exp(-values[curve, 1] * step_min), values[curve, 2]
        for row in rows[curve]:
            total = 0.0
            for frame in range(len(row) - 1, -1, -1):
                total = decay * total + row[frame]
                row[frame] = gain * total + vp * row[frame]
