"""A population curve on the clock of a scan."""

import numpy as np

from dcelib._utils.curves import find_arrival_time, interpolate_missing_samples
from dcelib.bolus import align_input
from dcelib.kinetics import ContinuousInput
from dcelib.population import CURVES

__all__ = ["fit_population_input"]

POPULATION_STEP_S = 0.5
TISSUE_LAG_S = 8.0  # from the start of a population curve until tissue reaches a tenth of its peak


def fit_population_input(name: str, times_s: np.ndarray, tissue: np.ndarray) -> ContinuousInput:
    """Fit the arrival and the injection duration of a population curve to tissue curves.

    Parameters
    ----------
    name : {"parker", "georgiou", "preclinical"}
    times_s : (frames,) array
    tissue : (voxels, frames) array
        Concentration in mM; NaN samples are missing.

    Returns
    -------
    ContinuousInput
        Whole-blood mM at the standard dose, as it reaches that tissue.
    """
    filled = interpolate_missing_samples(tissue[:: len(tissue) // 1000 + 1], times_s)
    filled = filled[np.isfinite(filled[:, 0])]
    median = np.median(filled, axis=0) if len(filled) else np.zeros(len(times_s))
    # The tissue first enhances somewhere in this interval.
    frame = np.searchsorted(times_s, find_arrival_time(median, times_s), "right").clip(1, len(times_s) - 1)
    onset_range_s = times_s[frame - 1 : frame + 1]
    elapsed_s = np.arange(-30, np.ptp(times_s) + 200, POPULATION_STEP_S)
    return align_input(
        ContinuousInput(elapsed_s, CURVES[name](elapsed_s)),
        times_s,
        tissue,
        delay_mean_s=onset_range_s.mean() - TISSUE_LAG_S,
        delay_sd_s=min(np.ptp(onset_range_s) / 2, 60) + TISSUE_LAG_S,
        broaden=True,
    )
