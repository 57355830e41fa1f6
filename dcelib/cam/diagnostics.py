"""Where the data cannot support a result."""

from collections.abc import Iterator

import numpy as np

from dcelib._utils.curves import DELAY_RANGE_S, has_first_pass
from dcelib.cam import facets, noise, steps
from dcelib.cam.input_model import RATE_RANGE
from dcelib.cam.result import Compartments
from dcelib.cam.sample import VoxelSample
from dcelib.cam.selection import Model
from dcelib.cam.volumes import PureWeights
from dcelib.errors import Diagnostic

__all__ = ["diagnose_fit"]

# These thresholds select messages, and change no number.
MIN_VOXEL_COUNT, MIN_FRAME_COUNT = 100, 12
MIN_SIGNAL_NORM = 3.0  # of the median curve, in noise SDs
MAX_INTERVAL_RATIO = 3.0
MIN_RATE_RATIO = 1.5
MIN_CORNER_FRACTION = 0.8
MAX_SHAPE_SD = 0.1
MAX_DISCRETE_COUNT = 4  # more compartments than this approximate a continuum
CONTINUUM_VOXEL_COUNT, CONTINUUM_RATES = 300, np.geomspace(0.02, 6, 60)
MAX_VOXEL_GAIN, MIN_MEAN_GAIN = 20, 0.5  # of chi-square, by a rate for each voxel


def diagnose_fit(
    result: Compartments, sample: VoxelSample, model: Model, pure: PureWeights
) -> tuple[Diagnostic, ...]:
    """Return the diagnostics of a robust result."""
    return (
        *_diagnose_data(result, sample),
        *_diagnose_model(result, sample, model),
        *_diagnose_rates(result),
        *(_diagnose_blind_estimate(result, model) if result.blind else ()),
        *_diagnose_ktrans(result, pure),
    )


def _diagnose_data(result: Compartments, sample: VoxelSample) -> Iterator[Diagnostic]:
    voxel_count, dims = sample.scaled.shape
    frame_count = len(sample.sampling.times_s) - max(sample.baseline_count, result.dropped_frames)
    consequence = "too few to tell compartments apart reliably. Rely on the voxel maps."
    if voxel_count < MIN_VOXEL_COUNT:
        yield Diagnostic("cam_few_voxels", f"Only {voxel_count} voxels are usable, {consequence}", ("mask",))
    if frame_count < MIN_FRAME_COUNT:
        yield Diagnostic("cam_few_frames", f"Only {frame_count} frames follow the bolus, {consequence}")
    if np.median(noise.compute_norms(sample.scaled)) ** 2 < dims + MIN_SIGNAL_NORM**2:
        message = "The curves hardly exceed their noise, and the compartments may be noise. Check the mask."
        yield Diagnostic("cam_low_signal", message, ("mask",))
    if result.delay_s in DELAY_RANGE_S:
        message = (
            f"The tumour's delay ended at the limit of the search ({result.delay_s:.0f} s). "
            "Check that the input function is on the same clock as the scan."
        )
        yield Diagnostic("cam_delay_at_limit", message, ("aif",))


def _diagnose_model(result: Compartments, sample: VoxelSample, model: Model) -> Iterator[Diagnostic]:
    supported = min(result.mdl, key=result.mdl.__getitem__)
    if supported != result.compartments:
        effect = "some may not be real" if supported < result.compartments else "each rate is a blend"
        message = (
            f"{result.compartments} compartments were asked for, but the data support {supported}, "
            f"so {effect}."
        )
        yield Diagnostic("cam_count_unsupported", message, ("compartments",))
    if supported > MAX_DISCRETE_COUNT or _is_continuum(sample, model):
        message = (
            "The rates vary from voxel to voxel more than a few shared compartments explain. The tumour may "
            "hold a continuum of rates, which the compartments only summarise. See the voxel map of kep."
        )
        yield Diagnostic("cam_rate_continuum", message)
    elif model.patterns[0] + model.negativity > 1 + model.tolerance:
        message = (
            "The curves share a pattern that the compartments do not explain, such as motion or a spread of "
            "arrival times. The intervals are widened for it."
        )
        yield Diagnostic("cam_unexplained_pattern", message, ("motion",), "info")
    if model.space.shape_sd > MAX_SHAPE_SD:
        message = (
            f"The tumour's curves imply an input function that differs in shape from the given one by about "
            f"{model.space.shape_sd:.0%}. The compartments use the adjusted curve, with wider intervals."
        )
        yield Diagnostic("cam_input_adjusted", message, ("aif",), "info")


def _is_continuum(sample: VoxelSample, model: Model) -> bool:
    """Test whether plasma and one tissue with each voxel's own rate fit better, by Akaike's criterion."""
    white, sampling = sample.scaled[:CONTINUUM_VOXEL_COUNT], sample.sampling
    basis, rates = model.space.basis, CONTINUUM_RATES
    rows = basis @ sampling.whitener
    mixed = noise.compute_norms(steps.fit_nonnegative_weights(white, rows) @ rows) ** 2
    if sample.aif is None:
        tissues = basis[-1] @ sampling.compute_operators(rates)
    else:
        tissues = sample.input_model.compute_nominal_basis(rates, np.array([model.space.delay_s]))[0, :-1]
    tissues = np.vstack([tissues @ sampling.whitener, rows[:-1]])
    plasma = rows[-1] / np.linalg.norm(rows[-1])
    tissues -= np.outer(tissues @ plasma, plasma)
    single = (white @ plasma) ** 2 + ((white @ tissues.T / noise.compute_norms(tissues)) ** 2).max(axis=1)
    gains = np.clip(single - mixed, -MAX_VOXEL_GAIN, MAX_VOXEL_GAIN) + len(rows) - 4
    return bool(gains.mean() > MIN_MEAN_GAIN + 3 * gains.std() / np.sqrt(len(gains)))


def _diagnose_rates(result: Compartments) -> Iterator[Diagnostic]:
    names = [name.lower() for name in result.names[:-1]]
    for name, kep, (low, high) in zip(names, result.kep, result.kep_interval):
        if steps.is_at_limit(kep, RATE_RANGE):
            message = (
                f"The {name} compartment's kep ended at the limit of the search ({kep:.2g}/min). The "
                f"frames cannot {'see it wash out' if kep < 1 else 'tell it from plasma'}: do not rely on it."
            )
            yield Diagnostic("cam_rate_at_limit", message, ("compartments",))
        elif high > MAX_INTERVAL_RATIO * low:
            message = f"The {name} kep may be from {low:.2g} to {high:.2g}/min. Report it with its interval."
            yield Diagnostic("cam_rate_uncertain", message)
    for index in np.flatnonzero(result.kep[:-1] < MIN_RATE_RATIO * result.kep[1:]):
        message = (
            f"The {names[index]} and {names[index + 1]} compartments' rates nearly coincide: they may be one."
        )
        yield Diagnostic("cam_rates_coincide", message, ("compartments",))


def _diagnose_blind_estimate(result: Compartments, model: Model) -> Iterator[Diagnostic]:
    causes = []
    if result.compartments == 2:
        assumption = (
            "that some voxels hold plasma alone" if model.facets[0].support else "a usual plasma curve"
        )
        causes.append(f"with one tissue, these values assume {assumption}")
    else:
        causes += [
            f"almost no voxel is free of the {name.lower()} compartment"
            for name, facet in zip(result.names, model.facets)
            if facet.support < facets.MIN_SUPPORT
        ]
    if not has_first_pass(result.plasma):
        causes.append("the estimated plasma curve has no clear first pass, so it probably holds tissue too")
    if any(steps.is_at_limit(kep, RATE_RANGE) for kep in result.kep):
        causes.append("a rate is at the limit of the search")
    if causes:
        message = (
            f"Without an input function, these data do not identify kep or Ktrans: {'; '.join(causes)}. "
            "They may be severalfold off. Give an input function to measure them."
        )
        yield Diagnostic("cam_not_identifiable", message, ("aif",))


def _diagnose_ktrans(result: Compartments, pure: PureWeights) -> Iterator[Diagnostic]:
    for name, is_intercept, fraction in zip(result.names[:-1], pure.is_intercept, pure.max_fraction):
        if not is_intercept:
            message = (
                "The voxels differ too much in their total uptake to show what a pure voxel would be, so the "
                f"{name.lower()} compartment's Ktrans is an upper percentile of its local values."
            )
            yield Diagnostic("cam_ktrans_percentile", message, severity="info")
        elif fraction < MIN_CORNER_FRACTION:
            message = (
                f"No voxel is near the {name.lower()} corner (the purest hold {fraction:.0%} of it), so its "
                "Ktrans is an extrapolation that takes each voxel to be filled by the compartments."
            )
            yield Diagnostic("cam_ktrans_extrapolated", message, severity="info")
