"""The delay and broadening of a known input function, fitted to tissue curves."""

from itertools import product

import numpy as np

from dcelib._utils.curves import find_arrival_time
from dcelib.bolus.grid import average_window, build_grid
from dcelib.bolus.posterior import compress_modes, estimate_posterior
from dcelib.bolus.tissue import TissueModel
from dcelib.kinetics import ContinuousInput

DELAY_MEAN_S, DELAY_SD_S = 3.0, 4.0  # from an artery to the tissue


def align_input(
    source: ContinuousInput,
    times_s: np.ndarray,
    tissue: np.ndarray,
    *,
    delay_mean_s: float = DELAY_MEAN_S,
    delay_sd_s: float = DELAY_SD_S,
    broaden: bool = False,
) -> ContinuousInput:
    """Delay `source` to fit `tissue` (voxels, frames) in mM, given a normal prior for that delay.

    `broaden` also fits a duration over which the input is spread, by the injection or by the frames.

    Parameters
    ----------
    source : ContinuousInput
    times_s : (frames,) array
    tissue : (voxels, frames) array
        NaN samples are missing.
    delay_mean_s, delay_sd_s : float
    broaden : bool

    Returns
    -------
    ContinuousInput
        The input as it reaches `tissue`, with the errors of that fit.
    """
    frame_s = np.diff(times_s).min()
    arrival_s = find_arrival_time(source.plasma, source.times_s) + delay_mean_s
    typical_duration_s = max(frame_s, 15.0) * broaden  # 20 mL at 1.3 mL/s takes 15 s
    grid_s = build_grid(arrival_s, 3 * delay_sd_s + typical_duration_s, times_s[-1])
    model = TissueModel(times_s, tissue, grid_s, arrival_s)
    plasma = source.sample(grid_s - delay_mean_s)

    def evaluate_scores(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        duration_s = typical_duration_s * np.maximum(0.3 + 0.7 * scores[:, 1], 0)
        inputs = np.tile(plasma, (len(scores), 1))
        inputs = average_window(grid_s, inputs, duration_s, grid_s - delay_sd_s * scores[:, :1])
        return inputs, model.compute_residuals(inputs)

    starts = list(product((-1.0, -0.3, 0.3, 1.0), (-0.5, 1.0) if broaden else (0.0,)))
    mean, error_modes = estimate_posterior([evaluate_scores], starts)
    inherited = [np.interp(grid_s - delay_mean_s, source.times_s, mode) for mode in source.error_modes]
    return ContinuousInput(grid_s, mean, compress_modes(error_modes, *inherited))
