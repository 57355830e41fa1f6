"""Fit the space that a tumour's curves span with a plasma curve and its convolutions (Chen eq. 3).

For given rates the voxels' weights follow by linear least squares, so only the curves' principal directions
enter the fit (variable projection). The input function's errors are fitted too, under their priors.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from dcelib._utils.curves import DELAY_RANGE_S
from dcelib.bolus import interpolate_input
from dcelib.cam.input_model import RATE_RANGE, InputModel, Sampling
from dcelib.cam.steps import fit_nonnegative_weights
from dcelib.kinetics import ContinuousInput

__all__ = ["Subspace", "fit_blind_subspace", "fit_subspace", "search_delay"]

DELAY_PRIOR_S = (3.0, 7.0)  # mean and SD; it matters only where frames are too slow to show the delay
LOG_RATE_PRIOR_SD = 4.5  # about half of RATE_RANGE; it only keeps an unused rate finite
PLASMA_LEAD_FRAMES = 2  # by which plasma may rise before the tissue does
# The search for the delay: its step, a fast and a slow rate, and the independent errors in a misfit.
SEARCH_STEP_S, SEARCH_RATES, SEARCH_FREEDOM = 1.5, np.array([1.5, 0.2]), 10
SHAPE_SD_GRID = np.geomspace(1e-4, 0.3, 36)  # candidates for the relative SD of the input's shape error
USUAL_SHAPE_SD = 0.02  # the scale of that SD's prior, which falls with its fourth power
# Precise data reveal a smaller error, that of interpolating the input. Fitting it would only bias the rates.
MIN_SHAPE_SD = 0.015
MAX_NOISE_MISFIT = 1.5  # the mean square residual up to which noise alone explains it
MISFIT_FREEDOM = 24  # a systematic misfit is smooth, so it counts as this many independent errors
FIXED_PRECISION = 1e30  # of a prior that holds its parameter constant
MAX_STAGE_COUNT, MAX_ITERATION_COUNT = 5, 20
MIN_DECREMENT = 0.1  # of chi-square: a shorter step moves no parameter by a third of its SD
SHAPE_SD_TOLERANCE = 0.3  # in its log: one step of SHAPE_SD_GRID


@dataclass(frozen=True)
class Subspace:
    """Compartment curves that span the tumour's. Blind, other rates would span them equally well."""

    rates: np.ndarray  # (J - 1,) 1/min, fastest first
    delay_s: float
    basis: np.ndarray  # (J, frames), plasma last
    # Covariance factors: independent errors of one SD each.
    rate_errors: np.ndarray  # (errors, J - 1) in log rate
    basis_errors: np.ndarray  # (errors, J, frames)
    shape_sd: float = 0.0  # the relative SD of the input's shape error that the data suggest
    cost: float = 0.0  # minus twice the log posterior, up to a constant


class _Linearisation(NamedTuple):
    """The data's part of the objective, at a noise variance of one."""

    parameters: np.ndarray
    misfit: float  # the mean square residual
    descent: np.ndarray  # minus half the gradient
    information: np.ndarray  # the Gauss-Newton Hessian
    basis: np.ndarray
    derivatives: np.ndarray


def search_delay(signal: np.ndarray, input_model: InputModel) -> float:
    """Return the delay, to a second or so, at which a fast and a slow tissue best span `signal`."""
    delays_s = np.arange(*DELAY_RANGE_S, SEARCH_STEP_S)
    rows = input_model.compute_nominal_basis(SEARCH_RATES, delays_s) @ input_model.sampling.whitener
    misfit = (signal**2).sum() - ((signal @ np.linalg.qr(rows.mT)[0]) ** 2).sum(axis=(1, 2))
    prior_cost = ((delays_s - DELAY_PRIOR_S[0]) / DELAY_PRIOR_S[1]) ** 2
    return float(delays_s[np.argmin(SEARCH_FREEDOM * np.log(misfit + signal.size) + prior_cost)])


def fit_blind_subspace(
    signal: np.ndarray, rank: int, sampling: Sampling, rates: np.ndarray, baseline_count: int
) -> Subspace:
    """Fit a plasma curve of arbitrary scale to `signal[:rank]`; tissue enhances after `baseline_count`."""
    zero_count = max(baseline_count - PLASMA_LEAD_FRAMES, 0)
    # It starts as the curve in the signal's span whose convolutions lie closest to that span.
    span = np.linalg.qr(signal[: len(rates) + 1].T)[0].T
    curves = np.linalg.solve(sampling.whitener.T @ sampling.whitener, span.T).T @ sampling.whitener.T
    is_free = np.arange(curves.shape[1]) >= zero_count
    curves = is_free * (curves - curves[:, :zero_count].sum(axis=1, keepdims=True) / max(zero_count, 1))
    tissues = (curves @ sampling.compute_operators(rates)).swapaxes(0, 1) @ sampling.whitener
    residuals = (tissues - tissues @ span.T @ span) / np.linalg.norm(tissues, axis=(0, 2))[:, None]
    residuals = residuals.reshape(len(span), -1)
    plasma = np.linalg.eigh(residuals @ residuals.T)[1][:, 0] @ curves
    plasma /= plasma[np.argmax(np.abs(plasma))]
    interpolate = interpolate_input if sampling.convolution == "continuous" else ContinuousInput
    input_model = InputModel(interpolate(sampling.times_s, plasma), 1.0 * is_free, sampling, is_blind=True)
    space = fit_subspace(signal[:rank], input_model, rates, None, np.zeros(len(rates)))
    # The scale is arbitrary, so its error is removed.
    plasma_weight = sampling.whitener @ np.linalg.pinv(space.basis @ sampling.whitener)[:, -1]
    rescaling = (space.basis_errors[:, -1] @ plasma_weight)[:, None, None]
    return replace(space, basis_errors=space.basis_errors - rescaling * space.basis)


def fit_subspace(
    signal: np.ndarray,
    input_model: InputModel,
    rates: np.ndarray,
    delay_s: float | None,
    rate_sd: np.ndarray | None = None,
    initial_shape_sd: float = 0.0,
    min_shape_sd: float = 0.0,
    nonnegative: bool = False,
) -> Subspace:
    """Refine `rates`, the delay unless it is None, and the input until the basis spans `signal`.

    The rows of `signal` have white noise of variance one. With `nonnegative` they are curves, which the
    basis must fit without negative weights. `rate_sd` is the prior SD of each log rate about `rates`. The
    SD of the input's shape error is estimated from `initial_shape_sd`; the returned errors add
    `min_shape_sd` to it.

    Misfit beyond the noise counts as more noise, so that motion cannot bend the input.
    """
    whitener, n = input_model.sampling.whitener, len(rates)
    shape = slice(n + 1, n + 1 + input_model.shape_mode_count)
    parameters = np.concatenate([np.log(rates), [delay_s or 0.0], np.zeros(input_model.mode_count)])
    mean, precision = parameters.copy(), np.ones(len(parameters))
    precision[:n] = 1 / (np.square(LOG_RATE_PRIOR_SD if rate_sd is None else rate_sd) + 1 / FIXED_PRECISION)
    mean[n], precision[n] = (0.0, FIXED_PRECISION) if delay_s is None else np.power(DELAY_PRIOR_S, [1, -2])
    bounds = [np.log(RATE_RANGE)] * n + [DELAY_RANGE_S] + [(-np.inf, np.inf)] * input_model.mode_count
    lower, upper = np.array(bounds).T
    freedom = len(signal) * max(whitener.shape[1] - n - 1, 1)

    def linearise(parameters: np.ndarray) -> _Linearisation:
        basis, derivatives = input_model.compute_basis(parameters, n)
        rows = basis @ whitener
        if nonnegative:
            weights = fit_nonnegative_weights(signal, rows)
            active = rows * (weights > 0)[..., None]
            inverse = np.linalg.pinv(active)
        else:
            active, inverse = rows, np.linalg.pinv(rows)
            weights = signal @ inverse
        residuals = (signal - weights @ rows).ravel()
        changes = weights @ derivatives
        jacobian = (changes.swapaxes(0, 1) @ (whitener - whitener @ inverse @ active)).swapaxes(0, 1)
        jacobian = jacobian.reshape(len(parameters), -1)
        information = jacobian @ jacobian.T
        information += np.diag(1e-12 * np.diag(information))
        misfit = residuals @ residuals / freedom
        return _Linearisation(parameters, misfit, jacobian @ residuals, information, basis, derivatives)

    def evaluate(state: _Linearisation, coherence: float) -> tuple[float, float]:
        """Return the cost, and the factor by which the misfit inflates the noise's variance."""
        dispersion = 1 + coherence * max(state.misfit - MAX_NOISE_MISFIT, 0)
        cost = freedom * (min(state.misfit, MAX_NOISE_MISFIT) + np.log(dispersion) / coherence)
        return cost + precision @ (state.parameters - mean) ** 2, dispersion

    # Slow frames cannot tell an error of shape from one between the frames, unless the former is expected.
    is_visible = initial_shape_sd > USUAL_SHAPE_SD or not input_model.sampling.is_slow
    can_fit_shape = is_visible and input_model.shape_mode_count > 0
    state, shape_sd = linearise(parameters), max(initial_shape_sd, SHAPE_SD_GRID[0])
    for stage in range(MAX_STAGE_COUNT):
        # A poor start also looks like a systematic misfit, so at first a misfit counts in every frame.
        coherence = max(freedom / MISFIT_FREEDOM, 1.0) if stage else 1.0
        precision[shape], damping = shape_sd**-2, 0.0
        for iteration in range(MAX_ITERATION_COUNT + 1):  # Levenberg-Marquardt
            parameters, (cost, dispersion) = state.parameters, evaluate(state, coherence)
            descent = state.descent / dispersion - precision * (parameters - mean)
            hessian = state.information / dispersion + np.diag(precision)
            at_bound = np.where(descent < 0, parameters <= lower, parameters >= upper)
            step = np.linalg.solve(hessian + np.diag(np.diag(hessian) * (damping + 1e9 * at_bound)), descent)
            if step @ descent < MIN_DECREMENT or iteration == MAX_ITERATION_COUNT:
                break
            step[precision >= FIXED_PRECISION / 2] = 0
            trial = linearise(np.clip(parameters + step / max(1.0, np.abs(step[:n]).max()), lower, upper))
            if evaluate(trial, coherence)[0] < cost:
                state, damping = trial, damping / 10
            else:
                damping = max(10 * damping, 1e-4)
        if stage or dispersion == 1:
            previous_sd = shape_sd
            if can_fit_shape:
                shape_sd = _estimate_shape_sd(
                    parameters[shape], _invert_cholesky(hessian)[:, shape], shape_sd
                )
            if abs(np.log(shape_sd / previous_sd)) < SHAPE_SD_TOLERANCE:
                break

    # The tumour cannot see the shape errors that mimic other rates, so the intervals assume some.
    precision[shape] = np.hypot(shape_sd, min_shape_sd) ** -2
    factor = _invert_cholesky(state.information / dispersion + np.diag(precision))
    order = np.argsort(-parameters[:n])
    rows = np.append(order, n)
    return Subspace(
        np.exp(parameters[order]),
        float(parameters[n]),
        state.basis[rows],
        factor[:, order],
        np.tensordot(factor, state.derivatives[:, rows], 1),
        shape_sd,
        cost,
    )


def _invert_cholesky(precision: np.ndarray) -> np.ndarray:
    return solve_triangular(np.linalg.cholesky(precision), np.eye(len(precision)), lower=True)


def _estimate_shape_sd(coefficients: np.ndarray, factor: np.ndarray, prior_sd: float) -> float:
    """Return the likeliest prior SD of the coefficients, given their posterior under `prior_sd`."""
    variances, axes = np.linalg.eigh(factor.T @ factor)
    variances = variances.clip(1e-14 * prior_sd**2, prior_sd**2)
    information, score = 1 / variances - prior_sd**-2, coefficients @ axes / variances
    prior_variances = SHAPE_SD_GRID[:, None] ** 2
    inflation = 1 + information * prior_variances
    evidence = (score**2 * prior_variances / inflation - np.log(inflation)).sum(axis=1)
    best = SHAPE_SD_GRID[np.argmax(evidence - 4 * np.log1p((SHAPE_SD_GRID / USUAL_SHAPE_SD) ** 2))]
    return float(best if best >= MIN_SHAPE_SD else SHAPE_SD_GRID[0])
