"""The five models, each as two basis curves whose amplitudes lie in a convex polygon.

A basis curve is the plasma input Cp, its integral, or a compartment k Cp * exp(-k t), whose amplitude
is the compartment's volume fraction. Scaled so, the physical bounds do not depend on the rates.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

Curve = Literal["plasma", "integral", "compartment", "uptake"]
Values = dict[str, np.ndarray]

MIN_RATE = 1e-3  # 1/min
MAX_KEP = 20.0  # 1/min: a transit of 3 s, which no leakage has
MAX_PLASMA_RATE = 200.0  # 1/min
MAX_PATLAK_KTRANS = 5.0  # 1/min
MAX_VOLUME = 1 - 1e-6  # so that ve + vp stays below 1 after rounding to float32


@dataclass(frozen=True)
class Model:
    """`compute_parameters` turns the two amplitudes and the two rates (1/min) into the named parameters."""

    title: str
    curves: tuple[Curve, Curve]
    corners: tuple[tuple[float, float], ...]  # anticlockwise, from the origin
    max_rate: float
    parameters: tuple[str, ...]
    unknown_count: int  # without the delay
    compute_parameters: Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], Values]


def _convert_tofts(ve: np.ndarray, vp: np.ndarray, kep: np.ndarray, _: np.ndarray) -> Values:
    return {"ktrans": ve * kep, "ve": ve, "vp": vp, "kep": np.where(ve == 0, np.nan, kep)}


def _convert_patlak(ktrans: np.ndarray, vp: np.ndarray, *_: np.ndarray) -> Values:
    return {"ktrans": ktrans, "vp": vp}


def _convert_uptake(transit: np.ndarray, retained: np.ndarray, rate: np.ndarray, _: np.ndarray) -> Values:
    """The impulse response is Fp ((1 - E) exp(-rate t) + E), with E = PS / (Fp + PS)."""
    fp, unextracted = rate * (transit + retained), _divide(transit, transit + retained)
    vp, ps = _divide(transit + retained, unextracted), _divide(rate * retained, unextracted)
    return {"ktrans": rate * retained, "vp": vp, "fp": fp, "ps": ps}


def _convert_exchange(v1: np.ndarray, v2: np.ndarray, k1: np.ndarray, k2: np.ndarray) -> Values:
    """The impulse response starts at Fp with slope -Fp^2 / vp, and k1 k2 = Fp PS / (vp ve)."""
    fp, slope = v1 * k1 + v2 * k2, v1 * k1**2 + v2 * k2**2
    vp, ve = _divide(fp**2, slope), _divide(v1 * v2 * (k1 - k2) ** 2, slope)
    ps = _divide(k1 * k2 * vp * ve, fp)
    ktrans = _divide(fp * ps, fp + ps)
    return {"ktrans": ktrans, "ve": ve, "vp": vp, "kep": ktrans / ve, "fp": fp, "ps": ps}


def _divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return np.where(numerator == 0, 0, numerator / denominator)


_TRIANGLE = ((0.0, 0.0), (MAX_VOLUME, 0.0), (0.0, MAX_VOLUME))  # the volumes fill at most the voxel
# In the uptake model vp = 1 is a parabola, traced here by q = 1 - E. Its chords keep vp above 0.98.
_PARABOLA = ((0.0, 0.0), *((q * q, q * (1 - q)) for q in np.geomspace(1, 0.01, 20)))
_BOX = ((0.0, 0.0), (MAX_PATLAK_KTRANS, 0.0), (MAX_PATLAK_KTRANS, 1.0), (0.0, 1.0))
_LEAKAGE = ("ktrans", "ve", "kep")

MODELS = {
    "patlak": Model("Patlak", ("integral", "plasma"), _BOX, MIN_RATE, ("ktrans", "vp"), 2, _convert_patlak),
    "tofts": Model("Tofts", ("compartment", "plasma"), _TRIANGLE[:2], MAX_KEP, _LEAKAGE, 2, _convert_tofts),
    "extended_tofts": Model(
        "extended Tofts", ("compartment", "plasma"), _TRIANGLE, MAX_KEP, (*_LEAKAGE, "vp"), 3, _convert_tofts
    ),
    "2cum": Model(
        "two-compartment uptake",
        ("compartment", "uptake"),
        _PARABOLA,
        MAX_PLASMA_RATE,
        ("ktrans", "vp", "fp", "ps"),
        3,
        _convert_uptake,
    ),
    "2cxm": Model(
        "two-compartment exchange",
        ("compartment", "compartment"),
        _TRIANGLE,
        MAX_PLASMA_RATE,
        (*_LEAKAGE, "vp", "fp", "ps"),
        4,
        _convert_exchange,
    ),
}
MODEL_TITLES = {name: model.title for name, model in MODELS.items()} | {
    "reference_region": "reference-region"
}
