"""The one kinetic basis: an input function and its convolutions with exponentials."""

from dataclasses import dataclass, field, replace
from math import factorial
from typing import Literal, Self, get_args

import numpy as np
from numpy.typing import ArrayLike
from scipy.interpolate import CubicSpline

from dcelib.errors import InputError

__all__ = ["ContinuousInput", "Convolution", "basis", "convolve", "delayed", "validate_convolution"]

Convolution = Literal["continuous", "rectangle"]


@dataclass(frozen=True, eq=False)
class ContinuousInput:
    """An input function on its own time grid, accepted wherever samples at the frames are.

    It is the cubic spline through its nodes: zero before the first, and constant after the last. Temporal
    blur commutes with convolution, so the blur of the frames belongs in `plasma`.

    Attributes
    ----------
    times_s : (nodes,) array
        Increasing, at any spacing, on the same clock as the frames.
    plasma : (nodes,) array
        Plasma concentration in mM.
    error_modes : (modes, nodes) array
        Independent errors of `plasma` between frames, one SD each, in mM. Empty if the curve is exact.

    Examples
    --------
    >>> from dcelib.population import parker
    >>> grid_s = np.arange(0, 300, 0.5)
    >>> aif = ContinuousInput(grid_s, parker(grid_s, arrival_s=45) / (1 - 0.42))
    >>> convolve(aif, np.arange(0, 300, 30), 0.5).shape
    (10,)
    """

    times_s: np.ndarray
    plasma: np.ndarray
    error_modes: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))

    def __post_init__(self) -> None:
        times_s, plasma = np.array(self.times_s, float), np.array(self.plasma, float)
        if times_s.ndim != 1 or plasma.shape != times_s.shape or len(times_s) < 2:
            raise InputError(
                f"times_s and plasma must have one shape (nodes,) with at least 2 nodes; "
                f"got {times_s.shape} and {plasma.shape}."
            )
        if not (np.isfinite([times_s, plasma]).all() and (np.diff(times_s) > 0).all()):
            raise InputError("times_s and plasma must be finite, and times_s must increase.")
        object.__setattr__(self, "times_s", times_s)
        object.__setattr__(self, "plasma", plasma)
        object.__setattr__(self, "error_modes", np.array(self.error_modes, float).reshape(-1, len(plasma)))

    def sample(self, times_s: ArrayLike) -> np.ndarray:
        """Evaluate the plasma concentration in mM at `times_s`, of any shape."""
        times_s = np.asarray(times_s, float)
        values = CubicSpline(self.times_s, self.plasma)(np.clip(times_s, *self.times_s[[0, -1]]))
        return np.where(times_s < self.times_s[0], 0.0, values)

    def scale(self, factor: float) -> Self:
        """Multiply the concentration by `factor`."""
        return replace(self, plasma=factor * self.plasma, error_modes=factor * self.error_modes)

    def shift(self, delay_s: float) -> Self:
        """Make the input arrive `delay_s` later."""
        return replace(self, times_s=self.times_s + delay_s)


def validate_convolution(convolution: str) -> None:
    """Raise `InputError` unless `convolution` is a `Convolution`."""
    if convolution not in get_args(Convolution):
        raise InputError(f"convolution must be 'continuous' or 'rectangle'; got {convolution!r}.")


def delayed(plasma: ArrayLike | ContinuousInput, times_s: ArrayLike, delay_s: ArrayLike = 0.0) -> np.ndarray:
    """Evaluate Cp(t - delay) on the input's cubic spline.

    Parameters
    ----------
    plasma : (frames,) array or ContinuousInput
        In mM; zero before its first sample, and constant after its last.
    times_s : (frames,) array
    delay_s : float or array

    Returns
    -------
    array of shape `delay_s.shape + (frames,)`, in mM
    """
    times_s = np.asarray(times_s, float)
    if not isinstance(plasma, ContinuousInput):
        plasma = ContinuousInput(times_s, np.asarray(plasma))
    return plasma.sample(times_s - np.asarray(delay_s, float)[..., None])


def convolve(
    plasma: ArrayLike | ContinuousInput,
    times_s: ArrayLike,
    rates_per_min: ArrayLike,
    delay_s: ArrayLike = 0.0,
    convolution: Convolution = "continuous",
) -> np.ndarray:
    """Convolve Cp(t - delay) with exp(-rate t) (Chen eq. 2).

    Parameters
    ----------
    plasma : (..., frames) array or ContinuousInput
        In mM. The result is linear in it, so an identity matrix gives the operator.
    times_s : (frames,) array
    rates_per_min : float or array
        `rates_per_min[..., None]` broadcasts against `plasma`.
    delay_s : float or (delays,) array
        An array adds an axis before the frames.
    convolution : {"continuous", "rectangle"}
        "continuous" is exact for the input's cubic spline on any frame times. "rectangle" is the papers'
        sum (Chen eq. 27, Lin eq. 1) and takes no delay.

    Returns
    -------
    (..., frames) array in mM min

    Examples
    --------
    >>> convolve(np.ones(3), [0, 30, 60], 0.0).round(2)
    array([0. , 0.5, 1. ])
    """
    validate_convolution(convolution)
    frames_min = np.asarray(times_s, float) / 60
    rates, delay_min = np.asarray(rates_per_min, float)[..., None], np.asarray(delay_s, float) / 60
    if not isinstance(plasma, ContinuousInput):
        nodes_min, values = frames_min, np.asarray(plasma, float)
    elif convolution == "rectangle":
        nodes_min, values = frames_min, plasma.sample(times_s)
    else:
        nodes_min, values = plasma.times_s / 60, plasma.plasma
    steps = np.diff(nodes_min, prepend=2 * nodes_min[0] - nodes_min[1])
    if convolution == "rectangle":
        if delay_min.any():
            raise InputError("convolution='rectangle' has no value between frames, so delay_s must be 0.")
        return _accumulate(values * steps, np.exp(-rates * steps))

    # (power, ..., node): the cubic that starts at each node, lowest power first; the last is constant.
    cubics = np.zeros((4, *values.shape))
    cubics[..., :-1] = np.moveaxis(CubicSpline(nodes_min, values, axis=-1).c[::-1], 1, -1)
    cubics[0, ..., -1] = values[..., -1]
    gains = np.roll(_integrate_cubics(cubics, np.roll(steps, -1), rates), 1, axis=-1)
    gains[..., 0] = 0
    at_nodes = _accumulate(gains, np.exp(-rates * steps))
    if nodes_min is frames_min and not (delay_min.ndim or delay_min):
        return at_nodes
    delayed_min = np.maximum(frames_min - delay_min[..., None], nodes_min[0])
    node = np.searchsorted(nodes_min, delayed_min.ravel(), side="right") - 1
    elapsed = delayed_min.ravel() - nodes_min[node]
    result = at_nodes[..., node] * np.exp(-rates * elapsed)
    result += _integrate_cubics(cubics[..., node], elapsed, rates)
    return result.reshape(*result.shape[:-1], *delayed_min.shape)


def basis(
    plasma: ArrayLike | ContinuousInput,
    times_s: ArrayLike,
    rates_per_min: ArrayLike,
    delay_s: float = 0.0,
    convolution: Convolution = "continuous",
) -> np.ndarray:
    """Build the compartment curves F of Chen eq. 3. The parameters are those of `convolve`.

    Returns
    -------
    (len(rates_per_min) + 1, frames) array
        Plasma last. Local Ktrans values (1/min) followed by vp, times this matrix, give mM.

    Examples
    --------
    >>> ([0.25, 0.05] @ basis(np.ones(3), [0, 30, 60], [0.0])).round(3)
    array([0.05 , 0.175, 0.3  ])
    """
    tissue = convolve(plasma, times_s, np.atleast_1d(rates_per_min), delay_s, convolution)
    if delay_s or isinstance(plasma, ContinuousInput):
        plasma = delayed(plasma, times_s, delay_s)
    return np.vstack([tissue, np.asarray(plasma, float)])


def _accumulate(gains: np.ndarray, decays: np.ndarray) -> np.ndarray:
    """y[n] = decays[n] y[n-1] + gains[n] along the last axis, as a scan in log2(frames) steps."""
    total = np.array(np.broadcast_to(gains, np.broadcast_shapes(gains.shape, decays.shape)))
    reach = 1
    while reach < total.shape[-1]:
        total[..., reach:] += decays[..., reach:] * total[..., :-reach]
        decays[..., reach:] = decays[..., reach:] * decays[..., :-reach]
        reach *= 2
    return total


def _integrate_cubics(cubics: np.ndarray, length: np.ndarray, rates: np.ndarray) -> np.ndarray:
    """The integral of cubic(u) exp(-rate (length - u)) for u from 0 to `length`."""
    x = rates * length
    # moments[m] is the integral of v^m exp(-x (1 - v)) over 0..1. Its upward recurrence cancels
    # at small x, where the series for the last moment and the downward recurrence take over.
    small = np.abs(x) < 0.05
    safe = np.where(small, 1.0, x)
    upward = [-np.expm1(-safe) / safe]
    downward = [np.polyval([6 / factorial(n + 4) for n in range(6, -1, -1)], -x)]
    for m in (1, 2, 3):
        upward.append((1 - m * upward[-1]) / safe)
        downward.insert(0, (1 - x * downward[0]) / (4 - m))
    terms = [cubics[m] * (length ** (m + 1) * np.where(small, downward[m], upward[m])) for m in range(4)]
    return terms[0] + terms[1] + terms[2] + terms[3]
