"""The height of an input function, from all evidence weighted by its uncertainty.

The unknown is the logarithm of the true tail over the tail that the dose predicts. A vessel either measures
it precisely, or is biased by inflow or partial volume, nearly always downwards. The most probable of these
hypotheses is adopted, so that a clean curve is left exactly as it was measured.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, ndtri

from dcelib.aif.measurement import Vessel, correct_vessel
from dcelib.aif.result import Evidence, Scale
from dcelib.aif.scan import Scan
from dcelib.relaxometry import spgr

__all__ = ["DOSE_SD", "Reading", "estimate_scale", "find_dilution_ratio", "read_vessel"]

# SDs are of logarithms.
DOSE_SD = 0.25  # between people: the tails of published populations differ by more than this
REFERENCE_SD = 0.25  # of muscle's ve between people and muscles
TISSUE_VOLUME_SD = 0.15  # of tissue concentration, mostly through its T1
VESSEL_SD = 0.02  # between clean vessels of one scan, beyond noise
BLOOD_T1_SD = 0.05  # between people; concentration is inversely proportional to it
MEDIAN_DEFICIT, MEAN_EXCESS, EXCESS_PROBABILITY = 1.0, 0.2, 0.1  # of a biased vessel
MILD_PROBABILITY, MILD_DEFICIT = 0.3, 0.12
SHARED_BIAS_PROBABILITY = 0.1  # as from earlier contrast or fat suppression, which affect all vessels
THIN_CLEAN_PROBABILITY = 0.4  # that a vessel with no voxel clear of its wall is unbiased
# For any other: its apparent proton density over that of tissue, and that probability. Blood has about 1.1.
CLEAN_PROBABILITIES = (1.2, 1.6), (0.95, 0.4)
MAX_VEIN_CLEAN_PROBABILITY = 0.75  # real veins read low for more causes, such as slow mixing
MIN_CORRECTION = BLOOD_T1_SD  # a curve that is probably clean is not adjusted by less than its own error
TYPICAL_PEAK_TO_TAIL = 7.0  # between Parker's 9 and that of a slower injection
PEAK_TO_TAIL_SDS = (1.5, 0.4)  # below and above it; slow frames and dispersion lower it often
RESOLVED_DENSITY, THIN_DENSITY = (1.05, 0.35), (0.55, 0.5)  # median and SD of M0 over that of tissue
_GRID = np.linspace(-7.5, 7.5, 3001)


@dataclass(frozen=True)
class Reading:
    """A measured tail over the tail that the dose predicts."""

    name: str
    ratio: float
    relative_sd: float
    clean_probability: float


def read_vessel(scan: Scan, vessel: Vessel, name: str, tissue_voxels: np.ndarray) -> Reading:
    """Return what `vessel` says about the tail, if its baseline is that of steady-state blood."""
    enhancement, tail = scan.enhancement, max(vessel.rise[scan.tail_frames].mean(), 1e-9)
    noise = max(enhancement.noise / np.sqrt(len(vessel.voxels)), tail * vessel.estimate_relative_noise(scan))
    error = noise / np.sqrt(len(scan.times_s[enhancement.baseline]))
    relative_error = error * (1 / vessel.baseline + 1 / tail) if vessel.blood else 0
    probability = float(np.interp(_estimate_density(scan, vessel, tissue_voxels), *CLEAN_PROBABILITIES))
    if not vessel.is_resolved:
        # The bias that a trace of the surroundings causes is proportional to their brightness.
        contrast = vessel.background_baseline / vessel.baseline if vessel.blood else 1.0
        probability *= THIN_CLEAN_PROBABILITY / max(contrast, 1)
    if name == "vein":
        probability = min(probability, MAX_VEIN_CLEAN_PROBABILITY)
    ratio = max(vessel.compute_tail_ratio(scan), 1e-3)
    return Reading(name, ratio, float(np.clip(np.hypot(relative_error, VESSEL_SD), 0, 1)), probability)


def estimate_scale(
    primary: Reading | None,
    vein: Reading | None = None,
    *,
    method: str = "auto",
    reference_factor: float | None = None,
    tissue_volume: float | None = None,
    is_concentration: bool = False,
) -> Scale:
    """Estimate the factor by which to multiply the tail of an input function.

    Parameters
    ----------
    primary
        The tail of the input function itself; None if that is the dose's prediction.
    vein
        The tail of a vein in the same scan.
    method
        "auto" weighs all evidence. "measured", "dose" and "reference" adopt that evidence alone.
    reference_factor
        The reference tissue's ve as fitted with the input function, over its typical ve.
    tissue_volume
        A lower bound of ve + vp in the ROIs, with the input function as measured.
    is_concentration
        Whether the readings are independent of blood's T1.

    Examples
    --------
    >>> estimate_scale(Reading("artery", 0.8, 0.02, 0.8), Reading("vein", 0.81, 0.02, 0.8)).factor
    1.0
    >>> round(estimate_scale(Reading("artery", 0.3, 0.02, 0.8), Reading("vein", 0.9, 0.02, 0.8)).factor, 1)
    3.0
    """
    ratio = primary.ratio if primary else 1.0
    estimates = {"dose": (1 / ratio, DOSE_SD)}
    if reference_factor:
        estimates["reference"] = (reference_factor, REFERENCE_SD)
    # On the grid of log factors. Student's t allows for a wrong dose, or for tissue that is not muscle.
    prior = np.prod([(1 + ((_GRID - np.log(f)) / sd) ** 2 / 4) ** -2.5 for f, sd in estimates.values()], 0)
    if tissue_volume:
        prior *= 0.02 + ndtr((_GRID - np.log(tissue_volume)) / TISSUE_VOLUME_SD)

    # The hypotheses: the primary reading is clean; only the vein is; neither is.
    clean, biased = _compute_likelihoods(primary, ratio)
    vein_clean, vein_biased = _compute_likelihoods(vein, ratio)
    # Slight inflow hardly shows in the baseline, and only a clean vein can reveal it.
    mild = (
        bool(primary) * MILD_PROBABILITY / MILD_DEFICIT * np.exp(-np.abs(_GRID) / MILD_DEFICIT) * (_GRID > 0)
    )
    likelihoods = np.array(
        [clean * (vein_clean + vein_biased), (biased + mild) * vein_clean, biased * vein_biased]
    )
    if primary or vein:
        kernel = _compute_bias_density(_GRID) * (_GRID[1] - _GRID[0])
        odds = SHARED_BIAS_PROBABILITY / (1 - SHARED_BIAS_PROBABILITY)
        likelihoods[2] += odds * np.convolve(likelihoods.sum(axis=0), kernel, "same")
    posterior = likelihoods * prior / np.sum(likelihoods * prior)
    probabilities = posterior.sum(axis=1)
    weights = dict.fromkeys(estimates, probabilities[2] / len(estimates))
    for reading, probability in zip((primary, vein), probabilities):
        if reading:
            estimates[reading.name] = (reading.ratio / ratio, reading.relative_sd)
            weights[reading.name] = probability

    best = int(probabilities.argmax())
    log_factor = _GRID[posterior[best].argmax()]
    if method in ("dose", "reference"):
        weights, log_factor = {method: 1.0}, np.log(estimates[method][0])
    elif method == "measured" or (abs(log_factor) < MIN_CORRECTION and (best == 0 or not primary)):
        method, log_factor = "measured" if primary else "dose", 0.0
    # The posterior has heavy tails, so this is the SD of the normal distribution with its 95% interval.
    distances = np.abs(_GRID - log_factor)
    relative_sd = np.quantile(distances, 0.95, weights=posterior.sum(axis=0), method="inverted_cdf") / ndtri(
        0.975
    )
    if (primary or vein) and not is_concentration:
        relative_sd = np.hypot(relative_sd, BLOOD_T1_SD)
    if tissue_volume:
        estimates["tissue_volume"] = (tissue_volume, TISSUE_VOLUME_SD)
    evidence = [
        Evidence(name, float(f), sd, float(weights.get(name, 0))) for name, (f, sd) in estimates.items()
    ]
    evidence.sort(key=lambda item: -item.weight)
    return Scale(float(np.exp(log_factor)), float(relative_sd), method, tuple(evidence))


def find_dilution_ratio(
    scan: Scan, vessels: list[Vessel], tail_ratio: float, tissue_voxels: np.ndarray
) -> float:
    """Return the tail ratio, up to `tail_ratio`, that inflow and partial volume account for.

    Those two dilute the signal, so their correction raises the first pass more than the tail. A bias that
    all `vessels` share may instead be a plain factor in mM, as from the relaxivity or blood's T1. The split
    is the one that gives the first vessel a plausible peak, and all a plausible proton density.
    """
    lowest = min(max(vessel.compute_tail_ratio(scan) for vessel in vessels), tail_ratio)
    ratios = np.geomspace(tail_ratio, max(lowest, 1e-3), 7)

    def compute_cost(ratio: float) -> float:
        corrected = [correct_vessel(scan, vessel, ratio) for vessel in vessels]
        blood = corrected[0].concentration
        excess = np.log(blood.max() / max(blood[scan.tail_frames].mean(), 1e-9) / TYPICAL_PEAK_TO_TAIL)
        cost = (excess / PEAK_TO_TAIL_SDS[int(excess > 0)]) ** 2
        for vessel in corrected:
            density, sd = RESOLVED_DENSITY if vessel.is_resolved else THIN_DENSITY
            cost += (np.log(_estimate_density(scan, vessel, tissue_voxels) / density) / sd) ** 2
        return float(np.nan_to_num(cost, nan=np.inf))

    return float(min(ratios, key=compute_cost))


def _estimate_density(scan: Scan, vessel: Vessel, tissue_voxels: np.ndarray) -> float:
    """The vessel's apparent M0 over that of the nearest tissue. Inflow raises it as it lowers the tail."""
    if vessel.blood is None or scan.get_tissue_t1 is None or not len(tissue_voxels):
        return 1.0
    distances = np.linalg.norm((tissue_voxels - vessel.voxels.mean(axis=0)) * scan.voxel_mm, axis=1)
    voxels = tissue_voxels[distances <= np.median(distances)]
    flip = vessel.blood.flip
    steady_state = spgr(scan.get_tissue_t1(voxels), flip, vessel.blood.tr_ms) / np.sin(np.deg2rad(flip))
    return float(vessel.gain / np.nanmedian(scan.enhancement.baseline_signal[tuple(voxels.T)] / steady_state))


def _compute_likelihoods(reading: Reading | None, ratio: float) -> tuple[np.ndarray, np.ndarray]:
    """The densities of `reading` jointly with its being clean, or biased, for the log factors of `ratio`."""
    if reading is None:
        return np.zeros_like(_GRID), np.ones_like(_GRID)
    deficit, sd = _GRID - np.log(reading.ratio / ratio), reading.relative_sd
    normal = np.exp(-((deficit / sd) ** 2) / 2) / (sd * np.sqrt(2 * np.pi))
    return reading.clean_probability * normal, (1 - reading.clean_probability) * _compute_bias_density(
        deficit
    )


def _compute_bias_density(deficit: np.ndarray) -> np.ndarray:
    return np.where(
        deficit >= 0,
        (1 - EXCESS_PROBABILITY) / MEDIAN_DEFICIT / (1 + np.abs(deficit) / MEDIAN_DEFICIT) ** 2,
        EXCESS_PROBABILITY / MEAN_EXCESS * np.exp(deficit / MEAN_EXCESS),
    )
