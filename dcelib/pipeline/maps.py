"""The voxel map stages."""

from dataclasses import dataclass, replace

import numpy as np

from dcelib import bolus
from dcelib._utils.curves import has_slow_frames, interpolate_missing_samples
from dcelib._utils.progress import show_progress
from dcelib.agents import SCALED_PARAMETERS
from dcelib.aif.scan import MUSCLE_VE
from dcelib.errors import Diagnostic, InputError, MissingValueError
from dcelib.kinetics import ContinuousInput
from dcelib.pipeline.cache import record_diagnostics, stage
from dcelib.pipeline.input_function import InputFunctionStages
from dcelib.voxels import (
    MODELS,
    Map,
    VoxelFit,
    compute_enhancement_maps,
    estimate_vp_penalty,
    fit_voxels,
    voxel_maps,
)
from dcelib.voxels.uncertainty import BOUNDS, DELAY_BOUND, RATE_BOUND, VOLUME_BOUND

CHUNK_SAMPLES = 8_000_000  # fitted at a time, which bounds the memory that a whole scan needs
MAX_SAMPLED_VOXELS = 4000  # from which a region's delay and noise are estimated
MIN_ENHANCED_FRAMES = 3  # with fewer, the bolus's arrival is as unknown as the tissue's parameters
MAX_ENHANCEMENT_MAP_FRAMES = 8  # clinical breast protocols have up to this many
MAX_BOUND_FRACTION = 0.1  # of the voxels; noise alone puts a few percent at a bound
MAX_RECONSTRUCTION_SD = 0.05  # of Ktrans; beyond it, the unsampled first pass is a warning
MUSCLE_VE_RELATIVE_SD = 0.25
MAX_PROPAGATED_MODES = 6

type RoiFit = tuple[np.ndarray, np.ndarray | None, dict[str, float]]


@dataclass(frozen=True, eq=False)
class RegionModel:
    """The kinetic model as it applies to one ROI, or without an ROI to all enhancing tissue."""

    mask: np.ndarray
    times_s: np.ndarray
    source: ContinuousInput
    model: str
    delay: bool
    vp_penalty: float

    def fit_curves(self, curves: np.ndarray) -> VoxelFit:
        return fit_voxels(
            curves, self.times_s, self.source, self.model, self.delay, vp_penalty=self.vp_penalty
        )

    def compute_maps(self, curves: np.ndarray) -> dict[str, Map]:
        arguments = curves, self.times_s, self.source, self.model, self.delay
        return voxel_maps(*arguments, vp_penalty=self.vp_penalty).maps

    def get_parameters(self, fit: VoxelFit) -> dict[str, float]:
        """Return the parameters of the fit of one curve, by their maps' names."""
        values = {name: float(getattr(fit, name)) for name in MODELS[self.model].parameters}
        return values | ({"delay": float(fit.delay_s)} if self.delay else {})

    def estimate_input_errors(self, curve: np.ndarray) -> dict[str, float]:
        """Return the relative SD that the input's error modes give each parameter of the typical `curve`."""
        modes = self.source.error_modes[:MAX_PROPAGATED_MODES]
        inputs = [replace(self.source, plasma=self.source.plasma + mode) for mode in modes]
        fits = [replace(self, source=source).fit_curves(curve) for source in [self.source, *inputs]]
        errors = {}
        for name in MODELS[self.model].parameters:
            value, *perturbed = (float(getattr(fit, name)) for fit in fits)
            errors[name] = float(np.linalg.norm(np.divide(perturbed, value) - 1)) if value > 0 else 0.0
        return errors


class MapStages(InputFunctionStages):
    """Fits the voxel model."""

    @stage
    def region(self) -> np.ndarray:
        """(x, y, z) bool: the voxels that are mapped. All ROIs, or without one all enhancing tissue."""
        if self.rois:
            return np.logical_or.reduce([roi.mask for roi in self.rois])
        message = (
            "No tumour was marked, so there is no compartment analysis (CAM-CM), and the maps cover all "
            "enhancing tissue. Give a mask or a seed voxel for compartments."
        )
        record_diagnostics(Diagnostic("no_roi", message, ("mask", "seed_voxel")))
        return self.enhancement.enhancing

    @stage
    def fits_delay(self) -> bool:
        """Whether each voxel has its own arrival delay."""
        delay = self.get_setting("delay")
        if delay != "auto":
            return delay
        return not has_slow_frames(self.times_s) and len(self.times_s) > MODELS[self._model].unknown_count + 1

    @stage
    def maps(self) -> dict[str, Map]:
        """The voxel maps by name, each (x, y, z) and NaN where nothing was fitted."""
        maps: dict[str, Map] = {}
        incomplete_count, voxel_count = 0, int(self.region.sum())
        remaining = self.region.copy(order="F")  # a voxel in several ROIs belongs to the first
        with show_progress(None, "Fitting", voxel_count, "voxel") as progress:
            for region_model in self._region_models:
                voxels = np.argwhere((region_model.mask & remaining).T)[:, ::-1]  # in the order of the files
                remaining &= ~region_model.mask
                input_errors = self._estimate_input_errors(region_model)
                chunk_size = max(CHUNK_SAMPLES // len(self.times_s), 1)
                for start in range(0, len(voxels), chunk_size):
                    chunk = voxels[start : start + chunk_size]
                    curves = self.curves(chunk)
                    incomplete_count += np.isnan(np.einsum("vf->v", curves)).sum()
                    chunk_maps = region_model.compute_maps(curves)
                    for name, relative_sd in input_errors.items():
                        error = chunk_maps[f"{name}_se"].values
                        np.hypot(error, relative_sd * chunk_maps[name].values, out=error)
                    self._store_maps(maps, chunk_maps, chunk)
                    progress.update(len(chunk))
        if maps:
            _diagnose_maps(
                {name: maps[name].values[self.region] for name in ("ktrans", "bound")}, incomplete_count
            )
        if not self.is_concentration and (not maps or len(self.times_s) <= MAX_ENHANCEMENT_MAP_FRAMES):
            voxels, first = np.argwhere(self.region), self.enhancement.baseline.stop
            index, elapsed_s = tuple(voxels.T), self.times_s[first:] - self.times_s[first - 1]
            signal, baseline = self.signal[index][:, first:], self.enhancement.baseline_signal[index]
            self._store_maps(maps, compute_enhancement_maps(signal, baseline, elapsed_s), voxels)
        return maps

    @stage
    def roi_fits(self) -> tuple[RoiFit, ...]:
        """For each ROI: its mean curve, the model's fit of it, and that fit's parameters by name.

        Both curves average the valid samples alone. The parameters describe the whole ROI.
        """
        region_models = self._region_models or (None,) * len(self.rois)
        return tuple(_fit_mean_curve(*pair) for pair in zip(self.roi_curves, region_models))

    def fit_curves(self, voxels: np.ndarray) -> np.ndarray:
        """Return the fitted curves (n, frames) in mM of `voxels` (n, 3), as in the maps.

        Voxels outside every ROI are fitted like the first ROI. All are NaN where there is no kinetic fit.
        """
        fitted = np.full((len(voxels), len(self.times_s)), np.nan)
        if self._region_models:
            owners = np.argmax([item.mask[tuple(voxels.T)] for item in self._region_models], axis=0)
            for owner in np.unique(owners):
                curves = self.curves(voxels[owners == owner])
                fitted[owners == owner] = self._region_models[owner].fit_curves(curves).curves()
        return fitted

    @property
    def _model(self) -> str:
        model = self.get_setting("model")
        return "extended_tofts" if model == "reference_region" else model

    @stage
    def _region_models(self) -> tuple[RegionModel, ...]:
        """One for each ROI or for all enhancing tissue, or none where the frames are too few."""
        frame_count, model = len(self.times_s), MODELS[self._model]
        enhanced_count, unknown_count = frame_count - self.enhancement.baseline.stop, model.unknown_count
        if (
            enhanced_count < max(MIN_ENHANCED_FRAMES, unknown_count)
            or frame_count <= unknown_count + self.fits_delay
        ):
            message = (
                f"There is no kinetic fit: {enhanced_count} frames after contrast cannot determine both the "
                f"arrival of the bolus and the {unknown_count} parameters of the {model.title} model."
            )
            if self.is_concentration:
                raise InputError(f"{message} Give more frames or a simpler model.", "model", "delay")
            message += " The maps show early and late enhancement, and the signal enhancement ratio (SER)."
            record_diagnostics(
                Diagnostic("too_few_frames_for_kinetics", message, ("model", "delay"), "error")
            )
            return ()
        return tuple(map(self._build_region_model, [roi.mask for roi in self.rois] or [self.region]))

    def _build_region_model(self, mask: np.ndarray) -> RegionModel:
        times_s, source = self.times_s, self._source
        is_slow, vp_penalty = has_slow_frames(times_s), 0.0
        if is_slow and self.get_setting("delay") == "auto" and not self.fits_delay:
            # One voxel cannot show its delay, but the region can. Some inputs are on the tissue's clock.
            is_aligned = self.get_setting("model") == "reference_region"
            is_aligned = is_aligned or self.input_function.source == "population"
            if not is_aligned or len(self.rois) > 1:
                mean_s = 0.0 if is_aligned else bolus.DELAY_MEAN_S
                # An exact input, such as a finely tabulated one, still lacks the frames' blur.
                tissue, broaden = self._sample_curves(mask), not len(source.error_modes)
                source = bolus.align_input(source, times_s, tissue, delay_mean_s=mean_s, broaden=broaden)
        if is_slow and self._model == "extended_tofts":
            vp_penalty = estimate_vp_penalty(self._sample_curves(mask), times_s, source)
        return RegionModel(mask, times_s, source, self._model, self.fits_delay, vp_penalty)

    @stage
    def _source(self) -> ContinuousInput:
        """The input function of the voxel model."""
        if self.get_setting("model") != "reference_region":
            return self.input_function.continuous or ContinuousInput(self.times_s, self.input_function.plasma)
        if self.aligned_reference_mask is None:
            message = "The reference-region model needs a mask of a reference tissue, usually muscle."
            raise MissingValueError(message, "reference_mask")
        reference = interpolate_missing_samples(
            self.curves(np.argwhere(self.aligned_reference_mask)), self.times_s
        )
        reference = reference[np.isfinite(reference[:, 0])]
        if not (len(reference) and reference[:, -1].mean() > 0):
            raise InputError("The reference tissue does not enhance. Mark muscle.", "reference_mask")
        tissue, ve = self._sample_curves(self.region), self.get_setting("reference_ve") or MUSCLE_VE
        return bolus.derive_reference_input(self.times_s, reference.mean(axis=0, dtype=float), tissue, ve)

    def _sample_curves(self, mask: np.ndarray) -> np.ndarray:
        voxels = np.argwhere(mask)
        return self.curves(voxels[:: len(voxels) // MAX_SAMPLED_VOXELS + 1])

    def _estimate_input_errors(self, region_model: RegionModel) -> dict[str, float]:
        """Return the relative SD that the input function gives each parameter, in every voxel alike."""
        errors = dict.fromkeys(MODELS[self._model].parameters, 0.0)
        if len(region_model.source.error_modes):
            errors = region_model.estimate_input_errors(
                _average_curves(self._sample_curves(region_model.mask))
            )
        if self.get_setting("model") == "reference_region":
            scale_sd = 0.0 if self.get_setting("reference_ve") else MUSCLE_VE_RELATIVE_SD
        else:
            scale_sd = self.input_function.scale.relative_sd
            if errors["ktrans"] > MAX_RECONSTRUCTION_SD:
                message = (
                    "The frames do not resolve the first pass of the bolus, so its course between them is "
                    "inferred. The standard errors include that uncertainty, which the voxels share."
                )
                record_diagnostics(Diagnostic("first_pass_inferred", message))
        scale_sd = np.hypot(scale_sd, self.tissue_t1_sd)
        errors = {name: np.hypot(sd, scale_sd * (name in SCALED_PARAMETERS)) for name, sd in errors.items()}
        return {name: float(sd) for name, sd in errors.items() if sd > 0}

    def _store_maps(self, maps: dict[str, Map], chunk_maps: dict[str, Map], voxels: np.ndarray) -> None:
        """Copy the values of `voxels` (n, 3) into the volumes of `maps`, creating those that are missing."""
        index = np.ravel_multi_index(tuple(voxels.T), self.study.shape, order="F")
        for name, image in chunk_maps.items():
            if name not in maps:
                maps[name] = replace(image, values=np.full(self.study.shape, np.nan, np.float32, "F"))
            maps[name].values.T.reshape(-1)[index] = image.values


def _average_curves(curves: np.ndarray) -> np.ndarray:
    """Average the valid samples of `curves` (voxels, frames); a frame without one is NaN."""
    valid = np.isfinite(curves)
    with np.errstate(invalid="ignore"):
        return np.sum(curves, axis=0, where=valid, dtype=float) / valid.sum(axis=0)


def _fit_mean_curve(curves: np.ndarray, region_model: RegionModel | None) -> RoiFit:
    mean_curve = _average_curves(curves)
    if region_model is None:
        return mean_curve, None, {}
    # Missing samples are not random: the brightest voxels saturate. Their fits fill them for the ROI's fit.
    incomplete = np.flatnonzero(np.isnan(np.einsum("vf->v", curves)))
    filled = curves.copy()
    fitted = region_model.fit_curves(curves[incomplete]).curves()
    filled[incomplete] = np.where(np.isnan(curves[incomplete]), fitted, curves[incomplete])
    complete_curve = np.where(np.isnan(mean_curve), np.nan, _average_curves(filled))
    fit = region_model.fit_curves(complete_curve)
    if np.isnan(fit.residual):
        return mean_curve, None, {}
    return (
        mean_curve,
        fit.curves() + np.nan_to_num(mean_curve - complete_curve),
        region_model.get_parameters(fit),
    )


def _diagnose_maps(values: dict[str, np.ndarray], incomplete_count: int) -> None:
    """Record what is doubtful about the mapped voxels' `values`, or raise if none was fitted."""
    voxel_count, unfitted_count = len(values["ktrans"]), np.isnan(values["ktrans"]).sum()
    if unfitted_count == voxel_count:
        raise InputError(
            "No voxel could be fitted. Check that the mask covers enhancing tissue, and that T1, TR and the "
            "flip angle are right.",
            *("mask", "t1", "tr_ms", "flip"),
        )
    if max(incomplete_count, unfitted_count) > 0.01 * voxel_count:
        message = (
            f"Of {voxel_count:,} voxels, {incomplete_count:,} have saturated or missing samples, which were "
            f"left out, and {unfitted_count:,} have no fit. The flag map gives each voxel's reason."
        )
        record_diagnostics(Diagnostic("invalid_samples", message, ("t1", "flip")))
    remedies = {
        DELAY_BOUND: (
            "Check for motion, and that the input function's timing suits this tissue.",
            ("aif", "delay"),
        ),
        RATE_BOUND: ("They may be vessels, or fill before the input function does.", ("mask", "aif")),
        VOLUME_BOUND: (
            "The input function may be too low, or washout has not begun.",
            ("aif_scale", "model"),
        ),
    }
    for code, (remedy, settings) in remedies.items():
        if (fraction := np.mean(values["bound"] == code)) > MAX_BOUND_FRACTION:
            message = f"In {fraction:.0%} of the voxels {BOUNDS[code]}, which biases their values. {remedy}"
            record_diagnostics(
                Diagnostic("voxels_at_bound", f"{message} The bound map marks them.", settings)
            )
