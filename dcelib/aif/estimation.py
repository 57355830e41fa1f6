"""One input function for a scan: an artery's, else a vein's or the tissue's, else a population's."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from dcelib._utils.curves import has_first_pass, has_slow_frames
from dcelib.aif import tissue as tissue_fits
from dcelib.aif.calibration import Reading, estimate_scale, find_dilution_ratio, read_vessel
from dcelib.aif.detection import Vessels, find_vessels
from dcelib.aif.measurement import Vessel, correct_vessel, measure_vessel
from dcelib.aif.reconstruction import fit_population_input
from dcelib.aif.result import InputFunction, Scale
from dcelib.aif.scan import Scan
from dcelib.bolus import BloodSamples, fit_bolus, interpolate_input
from dcelib.bolus.fitting import MAX_RESOLVED_INTERVAL_S
from dcelib.cam import cam_cm
from dcelib.errors import Diagnostic, InputError
from dcelib.kinetics import ContinuousInput
from dcelib.population import STANDARD_DOSE

__all__ = ["estimate_input", "get_population_input", "get_tabulated_input", "measure_input"]

MIN_FRAME_COUNT = 8  # fewer cannot tell a vessel from a lesion that washes out
MIN_TISSUE_COUNT = 20  # curves; fewer say little about their input
MAX_TAIL_DEVIATION = 2.0  # people differ from the population's tail by less than this factor
MISFIT_MARGIN = 2.0  # of `compute_misfit`; a smaller difference is within the error of the model
MAX_VEIN_DEVIATION = 1.1  # a vein within this factor of the adopted tail counts as clean
MAX_ARTERY_FACTOR = 3.0  # beyond it, or in a thin artery, the errors of the correction rival a vein's
MAX_PRECISE_NOISE = 0.08  # over the tail
MAX_CENSORED_FRACTION = 0.2  # of a vein's samples
DISTORTION_PER_LOG_FACTOR = 0.05  # correcting a tail 8-fold leaves an error of 0.1 in the curve's exponent
MAX_BASELINE_ERROR = 0.05  # relative; concentration inherits at least as much


def estimate_input(
    scan: Scan, scale_method: str = "auto", voxel_count: int | None = None, is_blind: bool = False
) -> InputFunction:
    """Estimate the input function of a scan.

    Parameters
    ----------
    scan
        The series and its acquisition.
    scale_method
        What sets the height: "auto", "measured", "dose" or "reference".
    voxel_count
        The number of arterial voxels to average; by default, all that blood fills.
    is_blind
        Whether to ignore the vessels, and use the tissue alone.

    Examples
    --------
    >>> from dcelib.population import parker
    >>> from dcelib.preprocessing import compute_enhancement
    >>> times_s = np.arange(0.0, 240, 3)
    >>> series = np.zeros((12, 12, 3, len(times_s)))
    >>> series[4:8, 4:8] = parker(times_s, arrival_s=30)
    >>> enhancement = compute_enhancement(series, times_s, is_concentration=True)
    >>> estimate_input(Scan(series, times_s, enhancement, haematocrit=0.42)).source
    'artery'
    """
    if len(scan.times_s) < MIN_FRAME_COUNT and not is_blind:
        return _estimate_without_artery(
            scan, Vessels(None, None, (), *tissue_fits.sample_tissue(scan)), scale_method
        )
    vessels = find_vessels(scan)
    if is_blind:
        if blind := _estimate_blind(scan, vessels.tissue, is_required=True):
            return _calibrate_estimate(scan, blind, "blind", None, scale_method)
        message = "The tissue curves do not determine a blind input function. Use auto or a population curve."
        raise InputError(message, "aif")
    if artery := vessels.artery:
        artery = measure_vessel(scan, artery.extent, voxel_count) if voxel_count else artery
        result = _calibrate_artery(scan, artery, vessels, scale_method)
    else:
        result = _estimate_without_artery(scan, vessels, scale_method)
    return replace(result, candidates=vessels.candidates)


def measure_input(
    scan: Scan, voxels: np.ndarray, scale_method: str = "auto", voxel_count: int | None = None
) -> InputFunction:
    """Measure the input function in the fullest of the marked `voxels` (n, 3); see `estimate_input`.

    Parameters
    ----------
    scan : Scan
        The series and its acquisition.
    voxels : (n, 3) int array
    scale_method : {"auto", "measured", "dose", "reference"}
        What sets the height.
    voxel_count : int, optional
        The number of voxels to average; by default, all that blood fills.
    """
    voxels = voxels[scan.enhancement.enhancing[tuple(voxels.T)]]
    if not len(voxels):
        message = "No voxel marked for the input function enhances. Mark the inside of an artery."
        raise InputError(message, "aif", "artery_voxel")
    vessel, vessels = measure_vessel(scan, voxels, voxel_count), find_vessels(scan)
    if not vessel.is_measurable(scan):
        message = (
            "The marked blood is saturated, clipped or missing in most frames, so it gives no input "
            "function. Check the flip angle and TR, or mark another artery."
        )
        raise InputError(message, "flip", "tr_ms", "aif")
    vein = vessels.vein
    if vein and vein.find_arrival_time(scan.times_s) < vessel.find_arrival_time(scan.times_s) + 2:
        vessels = replace(vessels, vein=None)  # the marked vessel does not feed it, or is that vein
    result = _calibrate_artery(scan, vessel, vessels, scale_method)
    result = replace(result, source="mask", candidates=vessels.candidates)
    if has_first_pass(result.plasma) or has_slow_frames(scan.times_s):
        return result
    message = "The voxels marked for the input function show no first pass. Check that they lie in an artery."
    return result.add_diagnostics(Diagnostic("aif_without_first_pass", message, ("aif", "artery_voxel")))


def get_population_input(scan: Scan, name: str = "parker", scale_method: str = "auto") -> InputFunction:
    """Return one of `population.CURVES` for the scan's dose, with its arrival fitted to the tissue.

    Parameters
    ----------
    scan : Scan
        The series and its acquisition.
    name : {"parker", "georgiou", "preclinical"}
    scale_method : {"auto", "measured", "dose", "reference"}
        What sets the height.
    """
    curve = _fit_population(scan, name, _select_tissue(scan, tissue_fits.sample_tissue(scan)[0]))
    # The curve was asked for by name, so only a reference tissue may change its height.
    is_fixed = scale_method != "reference" and (scale_method != "auto" or scan.reference_mask is None)
    scale = _weigh_evidence(scan, curve, 1.0, None, None, "dose" if is_fixed else scale_method)
    return _create_input(scan, curve.scale(scale.factor), "population", scale)


def get_tabulated_input(
    scan: Scan, sample_times_s: np.ndarray, plasma: np.ndarray, scale_method: str = "auto"
) -> InputFunction:
    """Return the `plasma` mM at `sample_times_s`, rescaled only if `scale_method` is dose or reference.

    Parameters
    ----------
    scan : Scan
        The series and its acquisition.
    sample_times_s, plasma : (samples,) arrays
        On the clock of the frames, at any spacing.
    scale_method : {"auto", "measured", "dose", "reference"}
        What sets the height.
    """
    tissue = _select_tissue(scan, tissue_fits.sample_tissue(scan)[0])
    curve = interpolate_input(sample_times_s, plasma, tissue, tissue_times_s=scan.times_s)
    reading = Reading("file", max(_compute_tail_ratio(scan, curve), 1e-3), 0.02, 1.0)
    if scale_method in ("dose", "reference"):
        scale = _weigh_evidence(scan, curve, 1.0, reading, None, scale_method)
        return _create_input(scan, curve.scale(scale.factor), "file", scale)
    return _create_input(scan, curve, "file", Scale()).add_diagnostics(*_check_tail(scan, reading.ratio))


def _calibrate_artery(scan: Scan, artery: Vessel, vessels: Vessels, scale_method: str) -> InputFunction:
    reading = read_vessel(scan, artery, "artery", vessels.tissue_voxels)
    vein_reading = _read_vein(scan, vessels)
    tissue, is_censored, is_joint = _select_tissue(scan, vessels.tissue), artery.is_censored, False
    # Fast and precise samples show details of the first pass that the parametric bolus lacks.
    shows_details = np.median(np.diff(scan.times_s)) <= MAX_RESOLVED_INTERVAL_S
    shows_details &= artery.estimate_relative_noise(scan) < MAX_PRECISE_NOISE

    def build_curve(factor: float) -> ContinuousInput:
        nonlocal is_censored, is_joint
        vessel, vein, gain = _correct_bias(scan, artery, vessels.vein, factor, vessels.tissue_voxels)
        is_censored = vessel.is_censored
        arterial, venous = _get_samples(scan, artery, vessel, vessels.tissue), None
        if vessels.vein and vein and vein.is_resolved and _is_usable(vein):
            venous = _get_samples(scan, vessels.vein, vein, vessels.tissue)
        is_poor = factor > (MAX_ARTERY_FACTOR if artery.is_resolved else 1)
        if is_joint := bool(venous) and is_poor and not shows_details:
            return fit_bolus(scan.times_s, arterial, venous, tissue).scale(gain)
        return interpolate_input(scan.times_s, arterial, tissue, vein=venous).scale(gain)

    curve, scale = _calibrate_curve(scan, build_curve, reading, vein_reading, scale_method)
    diagnostics = _describe_scale(scan, scale, reading)
    if is_joint:
        message = "The artery needed a large correction, so one curve is fitted to it, a vein and the tissue."
        diagnostics.append(Diagnostic("aif_fitted_with_vein", message, ("aif", "aif_scale"), "info"))
    if is_censored.any():
        message = (
            f"The blood signal is saturated or clipped in {is_censored.sum()} of {len(is_censored)} frames. "
            "The input function there is inferred from the tissue, so vp and Ktrans are less certain."
        )
        diagnostics.append(Diagnostic("aif_saturated", message, ("flip", "aif")))
    return replace(
        _create_input(scan, curve, "artery", scale), voxels=artery.voxels, diagnostics=tuple(diagnostics)
    )


def _estimate_without_artery(scan: Scan, vessels: Vessels, scale_method: str) -> InputFunction:
    """Use the first that the tissue supports of the vein, the blind estimate and the population curve."""
    vein, tissue = vessels.vein, vessels.tissue
    reading = _read_vein(scan, vessels)
    if vein and reading and len(tissue) >= MIN_TISSUE_COUNT and _is_usable(vein):
        curve, scale = _deconvolve_vein(scan, vein, vessels, reading, scale_method)
        if vein.is_resolved or _outperforms_population(scan, curve, tissue):
            message = (
                "No artery was found. The input function is estimated from a vein, whose delay and "
                "dispersion are removed with the help of the tissue."
            )
            diagnostics = (
                Diagnostic("aif_from_vein", message, ("aif",)),
                *_describe_scale(scan, scale, reading),
            )
            return _create_input(scan, curve, "blind", scale).add_diagnostics(*diagnostics)
    blind = None if has_slow_frames(scan.times_s) else _estimate_blind(scan, tissue, is_required=False)
    if blind and _outperforms_population(scan, blind, tissue):
        return _calibrate_estimate(scan, blind, "blind", reading, scale_method)
    population = _fit_population(scan, "parker", _select_tissue(scan, tissue))
    return _calibrate_estimate(scan, population, "population", reading, scale_method)


def _deconvolve_vein(
    scan: Scan, vein: Vessel, vessels: Vessels, reading: Reading, scale_method: str
) -> tuple[ContinuousInput, Scale]:
    """Return the calibrated arterial curve that `vein` implies."""
    tissue = _select_tissue(scan, vessels.tissue)

    def build_curve(factor: float) -> ContinuousInput:
        vessel, _, gain = _correct_bias(scan, vein, None, factor, vessels.tissue_voxels)
        venous = _get_samples(scan, vein, vessel, vessels.tissue)
        return fit_bolus(scan.times_s, None, venous, tissue).scale(gain)

    return _calibrate_curve(scan, build_curve, reading, None, scale_method)


def _is_usable(vein: Vessel) -> bool:
    return bool(vein.is_censored.mean() < MAX_CENSORED_FRACTION)


def _estimate_blind(scan: Scan, tissue: np.ndarray, is_required: bool) -> ContinuousInput | None:
    """The plasma compartment of CAM-CM (Chen 2011), with the tail that the dose predicts.

    It is estimated in all enhancing `tissue` and in the ROIs, whose few tissue types often give a better
    simplex. The estimate that better fits `tissue` is returned.
    """
    samples = [tissue] if scan.roi_mask is None else [tissue, tissue_fits.sample_mask(scan, scan.roi_mask)]
    curves = []
    for sample in samples:
        with suppress(InputError):
            result = cam_cm(sample, scan.times_s)
            curve = ContinuousInput(scan.times_s, result.plasma)
            is_credible = result.identifiable and has_first_pass(result.plasma)
            if (ratio := _compute_tail_ratio(scan, curve)) > 0 and (is_credible or is_required):
                curves.append(curve.scale(1 / ratio))
    if len(curves) < 2:
        return curves[0] if curves else None
    return min(curves, key=lambda curve: tissue_fits.compute_misfit(curve, scan.times_s, tissue))


def _outperforms_population(scan: Scan, curve: ContinuousInput, tissue: np.ndarray) -> bool:
    if len(tissue) < MIN_TISSUE_COUNT:
        return False
    curves = curve, _fit_population(scan, "parker", tissue)
    misfit, population_misfit = (tissue_fits.compute_misfit(item, scan.times_s, tissue) for item in curves)
    return misfit < population_misfit - MISFIT_MARGIN


def _calibrate_estimate(
    scan: Scan, curve: ContinuousInput, source: str, vein: Reading | None, scale_method: str
) -> InputFunction:
    """Calibrate a blind or population `curve`, whose tail is the one that the dose predicts."""
    scale = _weigh_evidence(scan, curve, 1.0, None, vein, scale_method)
    origin = "estimated blind, from the tissue" if source == "blind" else "Parker's population curve"
    message = (
        f"With no artery to measure, the input function is {origin}. Its height, and with it Ktrans, ve and "
        f"vp, is uncertain by {scale.relative_sd:.0%}."
    )
    settings = ("aif", "dose", "reference_mask")
    diagnostic = (
        Diagnostic("aif_blind", message, settings)
        if source == "blind"
        else Diagnostic("aif_population", message, settings)
    )
    return _create_input(scan, curve.scale(scale.factor), source, scale).add_diagnostics(diagnostic)


def _read_vein(scan: Scan, vessels: Vessels) -> Reading | None:
    return read_vessel(scan, vessels.vein, "vein", vessels.tissue_voxels) if vessels.vein else None


def _correct_bias(
    scan: Scan, vessel: Vessel, vein: Vessel | None, factor: float, tissue_voxels: np.ndarray
) -> tuple[Vessel, Vessel | None, float]:
    """Multiply the tail by `factor`: return both vessels without dilution, and the remaining factor in mM."""
    target = ratio = factor * max(vessel.compute_tail_ratio(scan), 1e-3)
    is_vein_low = vein and target > MAX_VEIN_DEVIATION * vein.compute_tail_ratio(scan)
    if factor != 1 and (is_vein_low or not vein):
        ratio = find_dilution_ratio(scan, [vessel, vein] if vein else [vessel], target, tissue_voxels)
    if vein:
        vein = correct_vessel(scan, vein, ratio) if is_vein_low or factor != 1 else vein.rescale(scan, ratio)
    return vessel if factor == 1 else correct_vessel(scan, vessel, ratio, vein), vein, target / ratio


def _calibrate_curve(
    scan: Scan,
    build_curve: Callable[[float], ContinuousInput],
    reading: Reading,
    vein: Reading | None,
    scale_method: str,
) -> tuple[ContinuousInput, Scale]:
    """Calibrate a vessel; `build_curve` returns it with its tail multiplied by a factor.

    The tissue's evidence depends on the shape of the curve, so the vessels and the dose are weighed first.
    """
    factor = 1.0 if scale_method == "measured" else estimate_scale(reading, vein).factor
    curve = build_curve(factor)
    scale = _weigh_evidence(scan, curve, factor, reading, vein, scale_method)
    if scale_method == "auto" and (factor == 1) != (scale.factor == 1):
        return build_curve(scale.factor), scale
    return curve.scale(scale.factor / factor), scale


def _weigh_evidence(
    scan: Scan,
    curve: ContinuousInput,
    factor: float,
    primary: Reading | None,
    vein: Reading | None,
    method: str,
) -> Scale:
    """Estimate the scale with the evidence of the tissue, from a `curve` already multiplied by `factor`."""
    reference_factor = tissue_fits.estimate_reference_factor(scan, curve)
    if method == "reference" and reference_factor is None:
        message = "aif_scale is reference, so reference_mask must mark tissue that enhances, such as muscle."
        raise InputError(message, "reference_mask", "aif_scale")
    tissue_volume = tissue_fits.estimate_tissue_volume(scan, curve)
    return estimate_scale(
        primary,
        vein,
        method=method,
        reference_factor=reference_factor and factor * reference_factor,
        tissue_volume=tissue_volume and factor * tissue_volume,
        is_concentration=scan.blood is None,
    )


def _get_samples(scan: Scan, measured: Vessel, vessel: Vessel, tissue: np.ndarray) -> BloodSamples:
    """The plasma curve of `vessel`, which is `measured` after its correction, denoised with `tissue`."""
    blood, is_censored, to_plasma = vessel.concentration, vessel.is_censored, 1 / (1 - scan.haematocrit)
    if not is_censored.any():
        blood = tissue_fits.denoise_input(scan, blood, tissue)
    # Before the bolus there is only noise, unless the baseline was given too long.
    blood = np.where(
        (np.arange(len(blood)) < scan.enhancement.baseline.stop - 1) & (blood < 0.2 * blood.max()), 0, blood
    )
    half_saturation_mm = np.inf
    if vessel.blood:
        half_rise = (1 - vessel.blood.compute_signal(0.0, vessel.inflow)) / 2
        half_saturation_mm = to_plasma * float(vessel.blood.compute_concentration(half_rise, vessel.inflow))
    factor = max(vessel.compute_tail_ratio(scan), 1e-3) / max(measured.compute_tail_ratio(scan), 1e-3)
    return BloodSamples(
        np.where(is_censored | vessel.is_missing, np.nan, to_plasma * blood),
        np.where(is_censored, to_plasma * blood, 0),
        half_saturation_mm,
        DISTORTION_PER_LOG_FACTOR * abs(np.log(factor)),
    )


def _select_tissue(scan: Scan, sample: np.ndarray) -> np.ndarray:
    """The curves of the ROIs if there are enough, since they matter most; otherwise `sample`."""
    curves = () if scan.roi_mask is None else tissue_fits.sample_mask(scan, scan.roi_mask)
    return np.asarray(curves) if len(curves) >= MIN_TISSUE_COUNT else sample


def _fit_population(scan: Scan, name: str, tissue: np.ndarray) -> ContinuousInput:
    return fit_population_input(name, scan.times_s, tissue).scale(
        scan.dose / STANDARD_DOSE / (1 - scan.haematocrit)
    )


def _compute_tail_ratio(scan: Scan, curve: ContinuousInput) -> float:
    tail = curve.sample(scan.times_s[scan.tail_frames]).mean() * (1 - scan.haematocrit)
    return float(tail / scan.get_expected_tail(scan.enhancement.arrival_s).mean())


def _create_input(scan: Scan, curve: ContinuousInput, source: str, scale: Scale) -> InputFunction:
    return InputFunction(curve.sample(scan.times_s), source, continuous=curve, scale=scale)


def _describe_scale(scan: Scan, scale: Scale, reading: Reading) -> list[Diagnostic]:
    if scale.method == "measured":
        diagnostics = _check_tail(scan, reading.ratio)
        if reading.relative_sd > MAX_BASELINE_ERROR:
            message = (
                f"The {reading.name} has a noisy baseline, so the input function's height, and with it "
                f"Ktrans, ve and vp, is uncertain by {scale.relative_sd:.0%}."
            )
            diagnostics.append(Diagnostic("aif_noisy_baseline", message, ("aif", "aif_voxels")))
        return diagnostics
    source = {"dose": "the dose", "reference": "the reference tissue"}.get(scale.evidence[0].name, "a vein")
    message = (
        f"The tail of the input function was multiplied by {scale.factor:.3g}, mainly on the evidence of "
        f"{source}. Its height, and with it Ktrans, ve and vp, is uncertain by {scale.relative_sd:.0%}."
    )
    if scale.method != "auto":
        return [Diagnostic("aif_rescaled", message, ("aif_scale",), "info")]
    message += " Inflow, partial volume or contrast from an earlier injection can bias a vessel in this way."
    return [Diagnostic("aif_rescaled", message, ("aif_scale", "dose", "reference_mask"))]


def _check_tail(scan: Scan, ratio: float) -> list[Diagnostic]:
    if 1 / MAX_TAIL_DEVIATION <= ratio <= MAX_TAIL_DEVIATION:
        return []
    message = (
        f"The input function's tail is {ratio:.2g} times what {scan.dose:g} mmol/kg gives in a typical "
        f"adult, so Ktrans, ve and vp may be too {'high' if ratio < 1 else 'low'}. Check the dose, the flip "
        "angle and the units."
    )
    return [Diagnostic("aif_dose_mismatch", message, ("dose", "aif_scale"))]
