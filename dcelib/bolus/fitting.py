"""One bolus fitted to an artery, a vein and tissue together, each weighted by its uncertainty."""

from functools import partial

import numpy as np

from dcelib.bolus.alignment import DELAY_MEAN_S, DELAY_SD_S
from dcelib.bolus.grid import GRID_STEP_S, MIXING_TIME_S, average_window, build_grid
from dcelib.bolus.posterior import estimate_posterior
from dcelib.bolus.shape import BOLUS_PRIOR, compute_bolus
from dcelib.bolus.tissue import TissueModel
from dcelib.bolus.vessel import SAMPLE_TOLERANCE, BloodSamples, VesselModel
from dcelib.kinetics import ContinuousInput, convolve

MAX_RESOLVED_INTERVAL_S = 6.0  # up to here, aliasing changes the area of Parker's first pass by under 1%
# From artery to vein. Each row is the median, and the SD of the logarithm.
TRANSIT_PRIOR = np.array(
    [
        (6.0, 0.5),  # delay, s
        (6.0, 0.6),  # exponential dispersion, s
        (2.0, 0.9),  # uniform spread of the delay, s
        (0.005, 2.2),  # fraction that the drained tissue extracts: none in the brain, a third in a limb
    ]
)
RETURN_RATE_PER_MIN = 0.4  # of the extracted fraction; muscle's kep
# The indices of the scores. Each vessel has a gain and an exponent; those of `TRANSIT_PRIOR` come last.
ARRIVAL, TISSUE_DELAY = 0, 1
DISTORTIONS, SHAPE = (slice(2, 4), slice(4, 6)), slice(6, 6 + len(BOLUS_PRIOR))


def fit_bolus(
    times_s: np.ndarray,
    artery: BloodSamples | None,
    vein: BloodSamples | None = None,
    tissue: np.ndarray | None = None,
    tissue_times_s: np.ndarray | None = None,
) -> ContinuousInput:
    """Estimate the arterial curve, with the frames' blur, from an artery, a vein or both.

    A vein's first pass has the artery's area and is wider, so slow frames and saturation affect it less.

    Parameters
    ----------
    times_s : (frames,) array
    artery, vein : BloodSamples or None
        At least one, sampled at `times_s`.
    tissue : (voxels, frames) array, optional
        Concentration in mM of the tissue that the artery supplies; NaN samples are missing.
    tissue_times_s : (frames,) array, optional
        The frame times of `tissue`, if they differ from `times_s`.

    Examples
    --------
    >>> from dcelib.kinetics import convolve
    >>> from dcelib.population import parker
    >>> times_s = np.arange(0.0, 300, 2)
    >>> venous = 10 * convolve(parker(times_s, arrival_s=30), times_s, 10, delay_s=6)
    >>> bool(fit_bolus(times_s, None, BloodSamples(venous)).plasma.max() > 1.3 * venous.max())
    True
    """
    vessels = [samples for samples in (artery, vein) if samples]
    tissue_times_s = times_s if tissue_times_s is None else tissue_times_s
    onset_range_s, plasma = vessels[0].find_onset_interval(times_s), vessels[0].plasma
    frame_s, rise_s = np.diff(times_s).min(), 1.5 * BOLUS_PRIOR[0, 0]
    venous_delay_s = 0 if artery else TRANSIT_PRIOR[0, 0]
    arrival_s = onset_range_s.mean() - venous_delay_s
    arrival_sd_s = (np.ptp(onset_range_s) + rise_s) / 2 + venous_delay_s
    grid_s = build_grid(arrival_s, min(arrival_sd_s + frame_s / 2, 150), max(times_s[-1], tissue_times_s[-1]))
    is_known = np.isfinite(plasma)
    tail_mm = np.interp(arrival_s + arrival_sd_s + MIXING_TIME_S, times_s[is_known], plasma[is_known])
    tail_mm = max(tail_mm, 0.02 * plasma[is_known].max())
    models = [VesselModel(times_s, item, grid_s, arrival_s, tail_mm, item is vein) for item in vessels]
    tissue_model = None if tissue is None else TissueModel(tissue_times_s, tissue, grid_s, arrival_s)
    # The family is approximate, so the vessels' relative misfits are restored, each by its precision.
    precisions = np.array([model.precision for model in models])
    shares = precisions / (precisions.sum(axis=0) + SAMPLE_TOLERANCE**-2)
    if vein:
        return_operator = RETURN_RATE_PER_MIN * convolve(np.eye(len(grid_s)), grid_s, RETURN_RATE_PER_MIN)

    def compute_venous_curves(bolus: np.ndarray, scores: np.ndarray) -> np.ndarray:
        transit = TRANSIT_PRIOR[:, 0] * np.exp(TRANSIT_PRIOR[:, 1] * scores[:, SHAPE.stop :])
        delay_s, dispersion_s, spread_s, extraction = transit.T[..., None]
        curves = bolus + np.tanh(extraction) * (bolus @ return_operator - bolus)
        curves = 60 / dispersion_s * convolve(curves, grid_s, 60 / dispersion_s[:, 0])
        return average_window(grid_s, curves, spread_s[:, 0], grid_s - delay_s)

    def evaluate_bolus(blur: int, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        peak_s = arrival_s + rise_s + arrival_sd_s * scores[:, ARRIVAL, None]
        bolus = tail_mm * compute_bolus(grid_s - peak_s, scores[:, SHAPE])
        duration_s = np.full(len(scores), blur * frame_s)
        correction, residuals = np.ones_like(bolus), []
        for model, share, distortion in zip(models, shares, DISTORTIONS):
            curves = compute_venous_curves(bolus, scores) if model.is_venous else bolus
            misfit, vessel_residuals = model.compare_curves(curves, duration_s, scores[:, distortion])
            correction += share * misfit
            residuals.append(vessel_residuals)
        inputs = average_window(grid_s, bolus, duration_s, grid_s) * correction
        if tissue_model:
            delay_s = DELAY_MEAN_S + DELAY_SD_S * scores[:, TISSUE_DELAY, None]
            delayed = average_window(grid_s, inputs, np.zeros(len(inputs)), grid_s - delay_s)
            residuals.append(tissue_model.compute_residuals(delayed))
        return inputs, np.hstack(residuals)

    # A Cartesian frame averages little of its interval, and a radial one all of it.
    blurs = (0, 1) if frame_s > MAX_RESOLVED_INTERVAL_S else (0,)
    starts = np.zeros((3, SHAPE.stop + len(TRANSIT_PRIOR) * bool(vein)))
    starts[:, ARRIVAL] = -0.9, -0.2, 0.5
    mean, error_modes = estimate_posterior([partial(evaluate_bolus, blur) for blur in blurs], starts)
    # An earlier test bolus lies outside the model, and is taken as measured.
    early_s = times_s - models[0].lag_s
    is_early = is_known & (early_s < grid_s[0] - GRID_STEP_S / 2)
    return ContinuousInput(
        np.append(early_s[is_early], grid_s),
        np.append(plasma[is_early], mean),
        np.pad(error_modes, ((0, 0), (is_early.sum(), 0))),
    )
