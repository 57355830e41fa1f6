"""The posterior of an input function that depends on a few scores."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

import numpy as np
from scipy.optimize import least_squares
from scipy.special import softmax

MAX_ERROR_MODES = 10
SCORE_STEP = 1e-4  # of the finite differences

# From (n, parameters) scores to inputs (n, nodes), and residuals (n, any) in units of their SD.
type Model = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


def estimate_posterior(
    models: Sequence[Model], starts: Sequence | np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the input's posterior mean and error modes, from Laplace's approximation at each local optimum.

    There are several because a sample can lie on either flank of the first pass. `models` are equally
    probable before the data.
    """
    optima = [optimum for model in models for optimum in _find_optima(model, starts)]
    log_evidence, inputs, error_modes = zip(*optima)
    weights = softmax(log_evidence)
    mean = weights @ np.array(inputs)
    errors = [
        np.sqrt(weight) * np.vstack([modes, curve - mean])
        for weight, modes, curve in zip(weights, error_modes, inputs)
    ]
    return mean, compress_modes(*errors)


def _find_optima(
    model: Model, starts: Sequence | np.ndarray
) -> Iterator[tuple[float, np.ndarray, np.ndarray]]:
    """Yield the log evidence, the input and its error modes at each distinct optimum."""
    offsets = SCORE_STEP * np.eye(len(starts[0]) + 1, len(starts[0]), -1)

    @lru_cache(maxsize=1)  # one batch gives the values and their Jacobians at little more than their cost
    def evaluate_model(*point: float) -> tuple[np.ndarray, np.ndarray]:
        scores = np.array(point) + offsets
        inputs, residuals = model(scores)
        return inputs, np.hstack([residuals, scores])

    def differentiate(values: np.ndarray) -> np.ndarray:
        return (values[1:] - values[0]) / SCORE_STEP

    optima: list[np.ndarray] = []
    for start in starts:
        fit = least_squares(
            lambda scores: evaluate_model(*scores)[1][0],
            start,
            lambda scores: differentiate(evaluate_model(*scores)[1]).T,
            bounds=(-3.5, 3.5),
            ftol=3e-3,
            max_nfev=30,
        )
        root = np.linalg.qr(fit.jac, mode="r").T
        if all(np.linalg.norm((fit.x - other) @ root) > 1 for other in optima):
            optima.append(fit.x)
            inputs = evaluate_model(*fit.x)[0]
            log_evidence = -fit.cost - np.log(np.abs(np.diag(root))).sum()
            yield log_evidence, inputs[0], np.linalg.solve(root, differentiate(inputs))


def compress_modes(*error_modes: np.ndarray) -> np.ndarray:
    """Return the leading modes of the covariance that all of `error_modes` (any, nodes) add up to."""
    _, sizes, directions = np.linalg.svd(np.vstack(error_modes), full_matrices=False)
    return (sizes[:, None] * directions)[sizes > 1e-9][:MAX_ERROR_MODES]


def apply_student_t(residuals: np.ndarray, freedom: float) -> np.ndarray:
    """Rescale `residuals` (n, any) so that their squares sum to the cost of a multivariate Student's t."""
    misfit = (residuals**2).sum(axis=1, keepdims=True) / freedom + 1e-12
    return residuals * np.sqrt(np.log1p(misfit) / misfit)
