"""The simulated curves of Lin 2012.

The paper states neither its input function nor its frame times. These use Parker's curve and the paper's
patient protocol: 80 frames of 3.3 s, four of them before the injection.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from dcelib.kinetics import convolve
from dcelib.population import parker

TIMES_S = 3.3 * np.arange(80)
PLASMA = parker(TIMES_S, TIMES_S[4])
CURVES = 100


@dataclass(frozen=True)
class SimulationB:
    curves: np.ndarray  # (100, frames) mM
    ktrans: np.ndarray  # (100,) 1/min
    ve: np.ndarray
    vp: np.ndarray


def tissue_curves(ktrans: ArrayLike, ve: ArrayLike, vp: ArrayLike) -> np.ndarray:
    """The extended Kety model (Lin eq. 1) in mM, (..., frames). Ktrans is in 1/min; all three broadcast."""
    transfer, space, blood = np.broadcast_arrays(ktrans, ve, vp)
    leaked = convolve(PLASMA, TIMES_S, transfer / np.maximum(space, 1e-9), convolution="rectangle")
    return transfer[..., None] * leaked + blood[..., None] * PLASMA


def simulation_b(snr_db: float = np.inf, seed: int | tuple[int, ...] = 0) -> SimulationB:
    """Curves with uniformly random constants, and white noise at `snr_db` (Lin eq. 6).

    One of them is pure plasma, as appendix A assumes and as the paper's errors, which tend to zero, imply.
    """
    rng = np.random.default_rng(seed)
    ktrans, ve, vp = rng.uniform(0, [[2.2], [1.0], [1.0]], (3, CURVES))
    artery = rng.integers(CURVES)
    ktrans[artery], vp[artery] = 0, 1
    curves = tissue_curves(ktrans, ve, vp)
    noise = np.sqrt(np.mean(curves**2) / 10 ** (snr_db / 10))
    return SimulationB(curves + noise * rng.standard_normal(curves.shape), ktrans, ve, vp)
