"""CAM-CM: convex analysis of mixtures with compartment modelling (Chen 2011)."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike
from scipy.interpolate import CubicSpline
from threadpoolctl import ThreadpoolController

from dcelib._utils import validation
from dcelib.cam import robust, scaling, steps
from dcelib.cam.result import Compartments, Hull
from dcelib.errors import InputError
from dcelib.kinetics import ContinuousInput, Convolution

__all__ = ["Compartments", "Hull", "Method", "cam_cm"]

Method = Literal["robust", "paper"]

MIN_FRAME_COUNT, MIN_VOXEL_COUNT = 6, 10
MAX_FRAME_COUNT = 160  # a longer series is averaged in bins, because the fit is cubic in its frames
BIN_COUNT = 128  # gives bins under 1 s wide at the bolus in a scan of an hour
PURE_FRACTION = 0.75  # halfway between a pure voxel and an even mixture of two compartments
MIN_VALID_FRACTION = 0.2  # a frame that is valid in fewer of the voxels is left out


# These matrices are too small to gain from threads, and the last digits would depend on their number.
@ThreadpoolController().wrap(limits=1, user_api="blas")
def cam_cm(
    curves: ArrayLike,
    times_s: ArrayLike,
    aif: ArrayLike | ContinuousInput | None = None,
    compartments: int | Literal["auto"] | None = None,
    method: Method = "robust",
    convolution: Convolution = "continuous",
    seed: int = 0,
    *,
    intensity_threshold: float = 0.05,
    variation_threshold: float = 0.05,
    dropped_frames: int | None = None,
    clusters: int | None = None,
    plasma_scale: Callable[[np.ndarray], float] | None = None,
    scale_sd: float | None = None,
    shape_sd: float = 0.0,
    bounded: bool = False,
    resampled_voxels: np.ndarray | None = None,
    cache: dict[str, Any] | None = None,
) -> Compartments:
    """Split a tumour's curves into tissue compartments and plasma.

    Parameters
    ----------
    curves : (voxels, frames) array
        Concentration in mM. NaN and masked samples are missing.
    times_s : (frames,) array
    aif : (frames,) array or ContinuousInput, optional
        Plasma concentration in mM. Without it, the input function is estimated from the tumour.
    compartments : int, optional
        J, from 2 to 6, plasma included. By default the data choose.
    method : {"robust", "paper"}
    convolution : {"continuous", "rectangle"}
        "rectangle" is for data simulated with the papers' sum (eq. 27).
    seed : int
        Seeds the sampling of voxels.
    intensity_threshold, variation_threshold : float
        The filters of section III-A.
    dropped_frames : int, optional
        Leading frames to ignore. By default none, or with `method="paper"` those before uptake.
    clusters : int, optional
        The number of clusters. The robust method only draws them.
    plasma_scale : callable, optional
        Blind only: maps the estimated plasma curve to the factor by which to multiply it. Without it, the
        plasma compartment is taken as pure plasma.
    scale_sd : float, optional
        The SD of the log of the input function's height, which widens `ktrans_interval`. The default is 0,
        or 0.2 with `plasma_scale`.
    shape_sd : float
        The least relative SD to assume for the input function's shape. A larger one is found from the data.
    bounded : bool
        Enforce ve + vp <= 1 in every compartment and voxel. It presumes that the input's height is right.
    resampled_voxels : (voxels, 3) int array, optional
        The indices of `curves` in a series that was resampled for motion. With `aif`, the rates are then
        fitted to local means, which the changing blur of interpolation does not affect.
    cache : dict, optional
        Pass one dictionary to calls that differ only in `compartments`, and they share their fits.

    Returns
    -------
    Compartments

    Examples
    --------
    >>> from dcelib.phantoms.mixtures import mixture_phantom
    >>> tumour = mixture_phantom(kep=(1.5, 0.3))
    >>> cam_cm(tumour.curves, tumour.times_s, tumour.plasma).kep.round(1)
    array([1.5, 0.3])
    """
    validation.validate_choice("method", method, get_args(Method))
    validation.validate_choice("convolution", convolution, get_args(Convolution))
    count = None
    if compartments not in (None, "auto"):
        count = validation.validate_integer("compartments", compartments, 2, steps.COMPARTMENT_COUNTS[-1])
    validation.validate_integer("seed", seed, 0)
    if clusters is not None:
        validation.validate_integer("clusters", clusters, count or 2)
    validation.validate_fraction("intensity_threshold", intensity_threshold)
    validation.validate_fraction("variation_threshold", variation_threshold)
    validation.validate_fraction("shape_sd", shape_sd)
    if scale_sd is not None and not 0 <= scale_sd < np.inf:
        raise InputError(f"scale_sd must be finite and at least 0; got {scale_sd!r}.")
    measured, times = _validate_curves(curves, times_s)
    if resampled_voxels is not None and np.shape(resampled_voxels) != (len(measured), 3):
        raise InputError(
            f"resampled_voxels must have shape {(len(measured), 3)}; got {np.shape(resampled_voxels)}."
        )
    if dropped_frames is not None:
        validation.validate_integer("dropped_frames", dropped_frames, 0, len(times) - MIN_FRAME_COUNT)
    continuous = aif if isinstance(aif, ContinuousInput) else None
    plasma = None
    if aif is not None:
        plasma = validation.validate_plasma(
            aif.sample(times) if isinstance(aif, ContinuousInput) else aif, times
        )

    starts, binned = np.arange(len(times)), measured
    if is_binned := len(times) > MAX_FRAME_COUNT:
        arrival_s = times[steps.count_baseline_frames(measured, times)]
        starts = np.union1d(steps.select_bins(times, arrival_s, BIN_COUNT), dropped_frames or 0)
        binned = steps.average_bins(measured, starts)
    bin_times = steps.average_bins(times, starts)
    bin_plasma = None if plasma is None else steps.average_bins(plasma, starts)
    bin_convolution = "continuous" if is_binned else convolution
    dropped_bins = int(np.searchsorted(starts, dropped_frames or 0))

    imputed = steps.impute_missing_samples(binned.astype(float, copy=False), bin_times)
    # The paper's reference is the highest curve, which an outlier can set.
    quantile = 1.0 if method == "paper" else 0.95
    included = steps.filter_voxels(imputed, intensity_threshold, variation_threshold, quantile)
    if included.sum() < MIN_VOXEL_COUNT:
        raise InputError(
            f"Only {included.sum()} of {len(included)} voxels enhance, and CAM-CM needs at least "
            f"{MIN_VOXEL_COUNT}. Check that the mask covers the tumour, or lower the thresholds.",
            "intensity_threshold",
            "variation_threshold",
        )
    arguments = (count, bin_convolution, seed, included, clusters)
    if method == "paper":
        from dcelib.cam import paper  # scikit-learn is slow to import

        if dropped_frames is None:
            dropped_bins = steps.count_baseline_frames(imputed[included], bin_times)
        result = paper.unmix(imputed, bin_times, bin_plasma, *arguments, dropped_bins)
    else:
        is_valid = np.isfinite(binned).mean(axis=0, where=included[:, None]) > MIN_VALID_FRACTION
        weights = np.diff(starts, append=len(times)) * is_valid * (np.arange(len(starts)) >= dropped_bins)
        source = continuous or bin_plasma
        result = robust.unmix(
            imputed, bin_times, source, *arguments, weights, shape_sd, bounded, resampled_voxels, cache
        )
    if is_binned:
        result = _expand_bins(result, starts, times, convolution)
    result = replace(result, plasma=result.basis[-1] if plasma is None else plasma)
    result = scaling.apply_scale(result, plasma_scale, scale_sd)
    result = scaling.bound_volumes(result) if bounded else scaling.diagnose_volumes(result)
    return _add_mean_curves(_add_fractions(result), measured)


def _validate_curves(curves: ArrayLike, times_s: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    times = validation.validate_times(times_s)
    measured = validation.validate_curves(curves, times)
    if measured.ndim != 2 or not len(measured):
        raise InputError(
            f"curves must have shape (voxels, frames), as series[mask] has; got {measured.shape}."
        )
    if len(times) < MIN_FRAME_COUNT:
        raise InputError(f"CAM-CM needs at least {MIN_FRAME_COUNT} frames; got {len(times)}.")
    return measured, times


def _expand_bins(
    result: Compartments, starts: np.ndarray, times_s: np.ndarray, convolution: Convolution
) -> Compartments:
    """Interpolate the curves of a result that was fitted to bins of frames."""
    curves = np.array([result.basis, result.corner_curves])
    basis, corner_curves = CubicSpline(steps.average_bins(times_s, starts), curves, axis=-1)(times_s)
    local = result.local.copy()
    if convolution == "rectangle":  # on frames this fine, the sum is the integral plus half a step of plasma
        half_step_min = np.diff(times_s).mean() / 120
        basis[:-1] += half_step_min * basis[-1]
        local[:, -1] = np.maximum(local[:, -1] - half_step_min * local[:, :-1].sum(axis=1), 0)
    dropped_frames = int(starts[result.dropped_frames])
    return replace(
        result, basis=basis, corner_curves=corner_curves, local=local, dropped_frames=dropped_frames
    )


def _add_fractions(result: Compartments) -> Compartments:
    volumes = result.local / np.append(np.where(result.ktrans > 0, result.ktrans, np.inf), 1.0)
    total = volumes.sum(axis=1, keepdims=True)
    fractions = volumes / np.where(total > 0, total, np.nan)
    is_mixed = fractions[result.included].max(axis=1) < PURE_FRACTION
    return replace(result, fractions=fractions, partial_volume_fraction=float(is_mixed.mean()))


def _add_mean_curves(result: Compartments, curves: np.ndarray) -> Compartments:
    """Average the data and the fit over the same samples: bright voxels are missing where they saturate."""
    is_valid = np.isfinite(curves) & result.included[:, None]
    counts = is_valid.sum(axis=0)
    mean = curves.sum(axis=0, dtype=float, where=is_valid) / np.where(counts, counts, np.nan)
    is_valid[:, counts == 0] = result.included[:, None]
    weights = np.einsum("vj,vf->jf", np.nan_to_num(result.local), is_valid) / is_valid.sum(axis=0)
    return replace(result, mean_curve=mean, fitted_curve=(weights * result.basis).sum(axis=0))
