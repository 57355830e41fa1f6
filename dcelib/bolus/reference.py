"""The reference-region model: the input function that a reference tissue's curve implies."""

import numpy as np

from dcelib._utils.curves import find_arrival_time
from dcelib.bolus.alignment import DELAY_SD_S
from dcelib.bolus.grid import average_window, build_grid
from dcelib.bolus.posterior import estimate_posterior
from dcelib.bolus.tissue import TissueModel
from dcelib.kinetics import ContinuousInput, convolve

# Resting muscle: the medians of kep in 1/min and of vp / ve, and the SD of their logarithms.
MUSCLE_PRIOR, MUSCLE_PRIOR_SD = np.array([0.4, 0.08]), 0.7
# A wrong reference kep adds a rate to every tissue, so only narrow spectra identify it.
LOG_RATE_VARIANCE_SD = 0.3


def derive_reference_input(
    times_s: np.ndarray, reference: np.ndarray, tissue: np.ndarray, reference_ve: float
) -> ContinuousInput:
    """Invert the extended Tofts model of a reference tissue for its plasma input.

    The reference tissue's kep and vp are those with which that input best explains `tissue`. Fitting
    `tissue` with the result is then the reference-region model, with vp in both tissues.

    Parameters
    ----------
    times_s, reference : (frames,) arrays
        The mean concentration of the reference tissue in mM.
    tissue : (voxels, frames) array
        In mM; NaN samples are missing.
    reference_ve : float
        It sets the input's scale, and so that of Ktrans, ve and vp.
    """
    arrival_s = find_arrival_time(reference, times_s)
    grid_s = build_grid(arrival_s, 3 * DELAY_SD_S + np.diff(times_s).min(), times_s[-1])
    model = TissueModel(times_s, tissue, grid_s, arrival_s, LOG_RATE_VARIANCE_SD)
    source = ContinuousInput(times_s, reference)
    curve = source.sample(grid_s)

    def evaluate_scores(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        kep, vp_ratio = (MUSCLE_PRIOR * np.exp(MUSCLE_PRIOR_SD * scores[:, :2])).T
        # In the Laplace domain, Cp = Cr (s + kep) / (vp (s + kep) + ve kep).
        leakage = convolve(source, grid_s, kep + kep / vp_ratio) * (kep / vp_ratio)[:, None]
        inputs = (curve - leakage) / (reference_ve * vp_ratio[:, None])
        inputs = average_window(grid_s, inputs, np.zeros(len(scores)), grid_s - DELAY_SD_S * scores[:, 2:])
        return inputs, model.compute_residuals(inputs)

    starts = [(0.0, score, 0.0) for score in (-1.0, 0.0, 1.0)]
    return ContinuousInput(grid_s, *estimate_posterior([evaluate_scores], starts))
