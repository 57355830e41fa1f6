"""The phantom of Chen 2011 (Fig. 3, Table I): three overlapping regions, mixed where they overlap.

This is a reconstruction. The paper does not state its input function, plasma volume or map sizes.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import cholesky, toeplitz

from dcelib.errors import InputError
from dcelib.kinetics import basis

# Table I: (Ktrans, kep) in 1/min, each as (fast, slow).
SCENARIOS = {
    1: ((0.03, 0.03), (0.5, 0.1)),
    2: ((0.05, 0.03), (1.2, 0.1)),
    3: ((0.05, 0.06), (1.2, 0.5)),
    4: ((0.08, 0.05), (1.5, 0.6)),
}
# The columns and rows of Table I, with the methods that dcelib adds.
PARAMETERS = ["ktrans_fast", "ktrans_slow", "kep_fast", "kep_slow"]
SETTING = ["scenario", "snr_db"]
METHODS = {
    "classic_cm": "Classic CM",
    "iqml": "IQML",
    "iml_cm": "IML-CM",
    "cam_cm": "CAM-CM",
    "robust": "Robust",
    "robust_with_input": "Robust, input known",
}
_VARIABILITY = 0.05  # the paper's "maximally 15%", read as three standard deviations
_NOISE_CORRELATION = 0.9


@dataclass(frozen=True)
class ChenPhantom:
    """Noisy curves with their truth. Compartments run fast, slow, plasma."""

    curves: np.ndarray  # (voxels, frames) mM
    times_s: np.ndarray  # (frames,)
    plasma: np.ndarray  # (frames,) mM
    ktrans: np.ndarray  # (2,) 1/min
    kep: np.ndarray  # (2,) 1/min
    local: np.ndarray  # (voxels, 3): local Ktrans in 1/min, then plasma volume
    regions: np.ndarray  # (rows, columns, 3) bool: where each compartment is present (Fig. 3)

    @property
    def mask(self) -> np.ndarray:
        """(rows, columns) bool: the tumour, whose voxels are listed in C order."""
        return self.regions.sum(axis=-1) > 0

    @property
    def fractions(self) -> np.ndarray:
        """(voxels, 3): each compartment's fraction of the voxel."""
        return self.local / np.append(self.ktrans, 1.0)

    def image(self, values: np.ndarray) -> np.ndarray:
        """Lay (voxels, ...) values out as (rows, columns, ...), with NaN outside the tumour."""
        image = np.full(self.mask.shape + values.shape[1:], np.nan)
        image[self.mask] = values
        return image


def chen_phantom(scenario: int = 1, snr_db: float = 15.0, seed: int = 0) -> ChenPhantom:
    """One replicate of a scenario of Table I, simulated with the rectangle sum (eq. 27).

    About 2,000 voxels, 45% of them pure, in 18 frames 30 s apart. Each voxel's noise is scaled to
    `snr_db` by eq. 31; `np.inf` gives none.
    """
    if scenario not in SCENARIOS:
        raise InputError(f"scenario must be one of {', '.join(map(str, SCENARIOS))} (given {scenario!r}).")
    rng = np.random.default_rng(seed)
    ktrans, kep = map(np.array, SCENARIOS[scenario])
    minutes = 0.5 * np.arange(18)
    plasma = 2.4 * np.exp(-1.5 * minutes) + 0.9 * np.exp(-0.05 * minutes)

    regions = _build_discs()
    present = regions[regions.any(axis=-1)]
    fractions = present / present.sum(axis=1, keepdims=True)
    fractions = np.maximum(fractions + rng.normal(0, _VARIABILITY, fractions.shape), 0)
    local = fractions / fractions.sum(axis=1, keepdims=True) * np.append(ktrans, 1.0)

    clean = local @ basis(plasma, 60 * minutes, kep, convolution="rectangle")
    correlation = toeplitz(_NOISE_CORRELATION ** np.arange(len(minutes)))
    noise = rng.standard_normal(clean.shape) @ cholesky(correlation)
    curves = clean + noise * clean.std(axis=1, keepdims=True) * 10 ** (-snr_db / 20)
    return ChenPhantom(curves, 60 * minutes, plasma, ktrans, kep, local, regions)


def _build_discs(size: int = 56, radius: float = 19.8, offset: float = 7.0) -> np.ndarray:
    """Three discs whose centres lie `offset` voxels from the image's, a third of a turn apart."""
    rows, columns = np.indices((size, size))[..., None] - (size - 1) / 2
    angles = np.radians([150, 30, 270])
    return np.hypot(rows - offset * np.sin(angles), columns - offset * np.cos(angles)) <= radius
