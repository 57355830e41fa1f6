"""The spoiled gradient-echo signal: T1 from variable flip angles, and concentration from enhancement."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from dcelib._utils.parallel import kernel, run_in_chunks
from dcelib.errors import InputError

__all__ = ["T1Fit", "concentration", "spgr", "vfa_t1"]

T1_RANGE_S = (0.01, 10.0)
# At this fraction of the signal's ceiling, 1% of noise moves the concentration by about 20%.
SATURATION = 0.95
# Several times the arterial peak of a standard dose: a higher value comes from noise or motion.
MAX_CONCENTRATION_MM = 30.0
_BLOCK_SAMPLES = 1 << 15  # samples at a time, so that the temporaries stay in the processor's cache
# Wider than any real protocol, and narrow enough to exclude the same value in another unit.
_PLAUSIBLE_RANGES = {
    "t1_s": (0.005, 50, "in seconds, not milliseconds"),
    "tr_ms": (0.5, 20_000, "in milliseconds, not seconds"),
    "flip": (1, 180, "in degrees, not radians"),
    "flips": (1.6, 90, "in degrees, not radians, with the largest"),
    "b1": (0.05, 5, "actual over nominal flip angle, not a percentage"),
    "relaxivity": (0.1, 500, "in 1/s/mM"),
}


@dataclass(frozen=True)
class T1Fit:
    """T1 in seconds and M0 in signal units; NaN where the signals fit no T1 within `T1_RANGE_S`."""

    t1_s: np.ndarray
    m0: np.ndarray


def spgr(t1_s: ArrayLike, flip: ArrayLike, tr_ms: ArrayLike) -> np.ndarray:
    """Compute the steady-state signal for M0 = 1: sin(a) (1 - E) / (1 - E cos(a)), with E = exp(-TR / T1).

    `flip` is in degrees, and the arguments broadcast.

    Parameters
    ----------
    t1_s : float or array
    flip : float or array
    tr_ms : float or array

    Returns
    -------
    array of the broadcast shape

    Examples
    --------
    >>> print(f"{spgr(t1_s=1.4, flip=20, tr_ms=4):.4f}")
    0.0155
    """
    angle = np.deg2rad(flip)
    decay = np.exp(-np.asarray(tr_ms) / 1000 / np.asarray(t1_s))
    return np.sin(angle) * (1 - decay) / (1 - np.cos(angle) * decay)


def vfa_t1(signal: ArrayLike, flips: ArrayLike, tr_ms: float, b1: ArrayLike = 1.0) -> T1Fit:
    """Fit `spgr` to `signal` (..., flips) by non-linear least squares.

    Parameters
    ----------
    signal : (..., flips) array
    flips : (flips,) array
        The nominal angles in degrees.
    tr_ms : float
    b1 : float or (...) array
        Actual over nominal angle.

    Examples
    --------
    >>> print(f"{vfa_t1(900 * spgr(1.4, [2, 10, 20], 4), [2, 10, 20], 4).t1_s:.2f}")
    1.40
    """
    signal, flips = np.atleast_1d(signal), np.ravel(flips).astype(float)
    if signal.shape[-1] != flips.size:
        raise InputError(f"There are {signal.shape[-1]} images but {flips.size} flip angles: give one each.")
    if np.unique(flips).size < 2 or not np.all((flips > 0) & (flips <= 90)):
        raise InputError(f"T1 needs two or more different flip angles of up to 90 degrees, not {flips}.")
    _validate_units(tr_ms=tr_ms, flips=flips.max(), b1=b1)
    shape = signal.shape[:-1]
    rows = signal.reshape(-1, flips.size)
    scales = _broadcast_to_voxels(b1, shape, "b1")
    t1_s, m0 = np.empty((2, len(rows)))

    def process_chunk(chunk: slice) -> None:
        angles = np.deg2rad(flips)[:, None] * (scales[chunk] if np.ndim(b1) else scales[0])
        with np.errstate(all="ignore"):
            t1_s[chunk], m0[chunk] = _fit_t1(rows[chunk].T.astype(float, order="C"), angles, tr_ms / 1000)

    run_in_chunks(process_chunk, len(rows), _BLOCK_SAMPLES // flips.size)
    return T1Fit(t1_s.reshape(shape), m0.reshape(shape))


def concentration(
    signal: ArrayLike,
    baseline_signal: ArrayLike,
    t1_s: ArrayLike,
    flip: ArrayLike,
    tr_ms: ArrayLike,
    relaxivity: ArrayLike,
) -> np.ndarray:
    """Invert `spgr` for the agent's concentration in mM, with 1/T1(t) = 1/T1 + relaxivity C(t).

    Parameters
    ----------
    signal : (..., frames) array
    baseline_signal, t1_s : float or (...) array
        Before contrast.
    flip, tr_ms, relaxivity : float or (...) array
        The actual flip angle in degrees, TR in ms, and r1 in 1/s/mM. Values that are evidently in another
        unit raise `InputError`.

    Returns
    -------
    (..., frames) array
        float32 unless `signal` needs float64. Samples that are not positive, are saturated or would exceed
        `MAX_CONCENTRATION_MM` are NaN. Negative values are kept, because clipping noise biases fits.

    Examples
    --------
    >>> concentration([100.0, 200.0], 100, t1_s=1.4, flip=20, tr_ms=4, relaxivity=4.5)[1].round(3)
    np.float64(0.174)
    """
    signal = np.atleast_1d(signal)
    _validate_units(t1_s=t1_s, flip=flip, tr_ms=tr_ms, relaxivity=relaxivity)
    shape, dtype = signal.shape[:-1], np.result_type(signal, np.float32)
    baseline = _broadcast_to_voxels(baseline_signal, shape, "baseline_signal")
    with np.errstate(all="ignore"):
        tr_s = _broadcast_to_voxels(tr_ms, shape, "tr_ms") / 1000
        cosine = _broadcast_to_voxels(np.cos(np.deg2rad(flip)), shape, "flip")
        decay = np.exp(-tr_s / _broadcast_to_voxels(t1_s, shape, "t1_s"))
        per_mm = tr_s * _broadcast_to_voxels(relaxivity, shape, "relaxivity")
        # The signal at T1 = 0, with which exp(per_mm C) = offset + gain / (ceiling - signal).
        ceiling = baseline * (1 - cosine * decay) / (1 - decay)
        ceiling[~((baseline > 0) & (decay > 0) & (decay < 1) & (cosine < 1))] = np.nan
        offset, gain = decay * cosine, decay * (1 - cosine) * ceiling
        at_maximum = ceiling - gain / (np.exp(per_mm * MAX_CONCENTRATION_MM) - offset)
        highest = np.minimum(SATURATION * ceiling, at_maximum)
    terms = np.array([ceiling, gain, offset, highest], dtype)
    scale = (1 / per_mm).astype(dtype)[:, None]
    rows = signal.reshape(-1, signal.shape[-1])
    result = np.empty(rows.shape, dtype)

    def process_chunk(chunk: slice) -> None:
        out = result[chunk]
        _compute_exponentials(np.require(rows[chunk], dtype, ["C", "A", "W"]), terms, chunk.start, out)
        np.log(out, out=out)  # NumPy's logarithm is vectorised, and Numba's is not
        out *= scale[chunk]

    run_in_chunks(process_chunk, len(rows), max(1, 4 * _BLOCK_SAMPLES // rows.shape[1]))
    return result.reshape(signal.shape)


@kernel
def _compute_exponentials(signal: np.ndarray, terms: np.ndarray, first: int, out: np.ndarray) -> None:
    """exp(TR relaxivity C) for the voxels from `first` on, or NaN where the sample is invalid."""
    for voxel in range(len(signal)):
        at = first + voxel
        ceiling, gain, offset, highest = terms[0, at], terms[1, at], terms[2, at], terms[3, at]
        for frame in range(signal.shape[1]):
            sample = signal[voxel, frame]
            value = offset + gain / (ceiling - sample)
            out[voxel, frame] = value if (sample > 0) & (sample <= highest) else np.float32(np.nan)


def _fit_t1(signal: np.ndarray, angles: np.ndarray, tr_s: float) -> tuple[np.ndarray, np.ndarray]:
    """T1 and M0 for `signal` (flips, voxels): Gauss-Newton steps in log(1 - E), with M0 projected out."""
    sine, cosine = (np.broadcast_to(part(angles), signal.shape) for part in (np.sin, np.cos))
    max_recovery, min_recovery = -np.expm1(-tr_s / np.array(T1_RANGE_S))
    # The start is the slope of the linearised equation, S / sin = E S / tan + constant.
    y = signal / sine
    x = y * cosine
    x -= x.mean(axis=0)
    recovery = np.clip(1 - _sum_products(x, y) / _sum_products(x, x), min_recovery, max_recovery)
    m0 = np.full_like(recovery, np.nan)

    active = np.arange(len(recovery))
    for _ in range(40):
        current = recovery[active]
        inverse = 1 / (1 - cosine * (1 - current))
        curve = sine * inverse
        slope = curve * cosine * inverse  # minus the curve's derivative
        norm, overlap = _sum_products(curve, curve), _sum_products(curve, slope)
        amplitude = _sum_products(curve, signal) / norm
        step = (overlap - _sum_products(slope, signal) / amplitude) / (
            _sum_products(slope, slope) - overlap**2 / norm
        )
        m0[active] = amplitude / current
        recovery[active] = np.clip(
            current * np.exp(np.clip(step / current, -1, 1)), min_recovery, max_recovery
        )
        unconverged = np.abs(recovery[active] - current) > 1e-6 * current
        if not unconverged.any():
            break
        if unconverged.mean() < 0.5:
            active, signal, sine, cosine = (part[..., unconverged] for part in (active, signal, sine, cosine))
    valid = (recovery > min_recovery) & (recovery < max_recovery) & (m0 > 0) & (angles[0] > 0)
    return np.where(valid, -tr_s / np.log1p(-recovery), np.nan), np.where(valid, m0, np.nan)


def _sum_products(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("fv,fv->v", a, b)


def _broadcast_to_voxels(value: ArrayLike, shape: tuple[int, ...], name: str) -> np.ndarray:
    try:
        return np.broadcast_to(np.asarray(value, float), shape).reshape(-1)
    except ValueError:
        raise InputError(f"{name} must be one number or have shape {shape}, not {np.shape(value)}.") from None


def _validate_units(**arguments: ArrayLike) -> None:
    """Raise `InputError` if the median of an argument lies outside its range in `_PLAUSIBLE_RANGES`.

    A map may hold NaN, zeros and outliers, so only its positive values count.
    """
    for name, values in arguments.items():
        minimum, maximum, unit = _PLAUSIBLE_RANGES[name]
        sample = np.ravel(values)[:: np.size(values) // 1000 + 1]
        if name in ("tr_ms", "relaxivity") and not np.all(np.greater(values, 0)):
            raise InputError(f"{name} must be positive; got {values!r}.")
        if len(sample := sample[sample > 0]) and not minimum <= (median := np.median(sample)) <= maximum:
            raise InputError(f"{name} must be {unit}, from {minimum:g} to {maximum:g}; got {median:g}.")
