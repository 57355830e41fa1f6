"""Validation of the arguments of the public numerical functions."""

from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dcelib.errors import InputError

TIME_SPAN_RANGE_S = (20, 30_000)  # outside it, the times are in minutes or milliseconds


def validate_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}; got {value!r}.")


def validate_integer(name: str, value: Any, minimum: int, maximum: float = np.inf) -> int:
    if not (isinstance(value, Integral) and minimum <= int(value) <= maximum):
        allowed = f"from {minimum} to {maximum}" if maximum < np.inf else f"of at least {minimum}"
        raise InputError(f"{name} must be an integer {allowed}; got {value!r}.")
    return int(value)


def validate_fraction(name: str, value: Any) -> None:
    if not (isinstance(value, Real) and 0 <= float(value) < 1):
        raise InputError(f"{name} must be at least 0 and below 1; got {value!r}.")


def validate_array(name: str, values: ArrayLike) -> np.ndarray:
    """Return `values` as a real array without a needless copy. Masked elements become NaN."""
    try:
        array = np.ma.asanyarray(values) if isinstance(values, list | tuple) else np.asanyarray(values)
    except ValueError:
        raise InputError(f"{name} must be an array of real numbers, with rows of equal length.") from None
    if array.dtype.kind not in "fiu":
        raise InputError(f"{name} must be an array of real numbers; got dtype {array.dtype}.")
    return np.asarray(np.ma.filled(array.astype(float), np.nan) if np.ma.is_masked(array) else array)


def validate_times(times_s: ArrayLike) -> np.ndarray:
    """Return increasing frame times, (frames,) in seconds."""
    times = validate_array("times_s", times_s).astype(float)
    if times.ndim != 1 or not times.size:
        raise InputError(f"times_s must hold one time for each frame; got shape {times.shape}.")
    if not (np.isfinite(times).all() and (np.diff(times) > 0).all()):
        raise InputError("times_s must be finite and increase from each frame to the next.")
    minimum, maximum = TIME_SPAN_RANGE_S
    if not minimum <= (span := np.ptp(times)) <= maximum:
        unit = "minutes" if span < minimum else "milliseconds"
        raise InputError(
            f"times_s must span {minimum} to {maximum} s; got {span:g}. Give seconds, not {unit}."
        )
    return times


def validate_curves(curves: ArrayLike, times_s: np.ndarray) -> np.ndarray:
    """Return `curves` as an array of shape (..., frames)."""
    array = validate_array("curves", curves)
    if array.shape[-1:] != times_s.shape:
        raise InputError(
            f"curves must have time as its last axis, with the {len(times_s)} frames of times_s; "
            f"got shape {array.shape}."
        )
    return array


def validate_plasma(aif: ArrayLike, times_s: np.ndarray) -> np.ndarray:
    """Return an input function sampled at the frames, (frames,) in mM."""
    plasma = validate_array("aif", aif).astype(float)
    if plasma.shape != times_s.shape:
        raise InputError(
            f"aif must hold one value for each of the {len(times_s)} frames; got shape {plasma.shape}."
        )
    if not (np.isfinite(plasma).all() and plasma.sum() > 0):
        raise InputError("aif must be plasma concentration in mM: finite at every frame, and rising above 0.")
    return plasma
