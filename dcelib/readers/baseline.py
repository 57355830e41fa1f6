"""Joining a separately acquired pre-contrast series to the dynamic series."""

from dataclasses import replace

import numpy as np

from dcelib.errors import Diagnostic
from dcelib.readers.stack import HeaderField, Note, Stack, have_same_grid, merge_metadata
from dcelib.readers.timing import subtract_times_of_day

# Natural logarithms of signal ratios. At one gain, noise and breathing move the estimate by up to 0.08 in
# simulated scans, and contrast raises it by up to 0.07 in the liver demo and 0.09 in the breast demo.
MAX_GAIN_ERROR, MAX_BACKGROUND_ENHANCEMENT = 0.1, 0.05
MAX_STATIC_CHANGE = 0.07  # of air or fat over the series; muscle still rises by more
CLASS_COUNT = 4  # of brightness: air or fat then fills most of one class
FLAT_FRACTION = 0.25  # of each class: the voxels farthest from an edge, which motion changes least
MIN_VOXEL_COUNT = 1000  # fewer leave more noise than `MAX_GAIN_ERROR`
MAX_VOXEL_COUNT, MAX_FRAME_COUNT = 200_000, 6


def find_gain_mismatch(before: np.ndarray, series: np.ndarray) -> float | None:
    """Return the gain of `series` (x, y, z, frames) over that of the volume `before`, if it is not 1.

    Contrast hardly brightens air or fat, so the class of voxels that brightens least shows the gain.
    """
    slices = slice(None, None, before.size // MAX_VOXEL_COUNT + 1)
    frames = np.unique(np.linspace(0, series.shape[3] - 1, MAX_FRAME_COUNT).astype(int))
    volumes = np.array([before[..., slices], *(series[:, :, slices, frame] for frame in frames)], np.float32)
    if (log_ratios := _compute_class_log_ratios(volumes)) is None:
        return None
    first, least = log_ratios[:, 0], log_ratios[log_ratios.mean(axis=1).argmin()]
    if np.ptp(first) < MAX_GAIN_ERROR:  # the first frame precedes the contrast
        log_gain, allowance = np.median(first), 0.0
    elif np.ptp(least) < MAX_STATIC_CHANGE:
        log_gain, allowance = np.median(least), MAX_BACKGROUND_ENHANCEMENT
    else:  # every class enhances, as in a cropped image, so only darkening is evidence
        log_gain, allowance = least[0], np.inf
    return None if -MAX_GAIN_ERROR <= log_gain <= MAX_GAIN_ERROR + allowance else float(np.exp(log_gain))


def _compute_class_log_ratios(volumes: np.ndarray) -> np.ndarray | None:
    """Return (classes, volumes - 1): the median log ratio of each later volume to the first."""
    from scipy.ndimage import morphological_gradient, uniform_filter

    neighbourhood = (1, 3, 3, 1)
    is_valid = (np.isfinite(volumes) & (volumes > 0)).all(axis=0)
    if is_valid.sum() < MIN_VOXEL_COUNT:
        return None
    smoothed = uniform_filter(np.where(is_valid, volumes, 0), neighbourhood)
    logs = np.log(np.maximum(smoothed, np.finfo(np.float32).tiny))
    gradients = morphological_gradient(logs, neighbourhood).mean(axis=0)[is_valid]
    logs = logs[:, is_valid]
    # Means over all volumes favour none, so selecting by them does not bias the ratios.
    classes = np.array_split(logs.mean(axis=0).argsort(), CLASS_COUNT)
    flat = [each[gradients[each] <= np.quantile(gradients[each], FLAT_FRACTION)] for each in classes]
    return np.array([np.median(logs[1:, each] - logs[0, each], axis=1) for each in flat])


def prepend_baseline(baseline: Stack, dynamic: Stack, title: str, is_forced: bool, note: Note) -> Stack:
    """Return `dynamic` preceded by `baseline` if their grids and gains agree, and note the decision.

    With `is_forced`, a different gain does not prevent the join.
    """
    subject = f"{title.capitalize()}, with {baseline.volume_count} pre-contrast frame(s),"
    remedy = "Check that the dynamic series starts before the contrast arrives."
    if not have_same_grid(baseline, dynamic):
        message = f"{subject} was not joined to the dynamic series: its slices lie elsewhere. {remedy}"
        note(Diagnostic("baseline_series_excluded", message))
        return dynamic
    if ratio := find_gain_mismatch(baseline.data[..., -1], dynamic.data):
        cause = f"the least enhancing voxels are {ratio:.2f} times as bright in the dynamic series"
        if not is_forced:
            message = (
                f"{subject} was not joined, because its gain differs: {cause}. {remedy} To join it "
                "regardless, give its series number."
            )
            note(Diagnostic("baseline_series_excluded", message, ("series_number",)))
            return dynamic
        note(Diagnostic("baseline_gain_differs", f"{subject} has another gain: {cause}."))
    message = f"{subject} was joined to the dynamic series, and times count from its first frame."
    note(Diagnostic("baseline_series_joined", message, severity="info"))
    count = baseline.volume_count
    shape = (*dynamic.data.shape[:3], count + dynamic.volume_count)
    data = np.empty(shape, np.result_type(baseline.data, dynamic.data), order="F")
    data[..., :count], data[..., count:] = baseline.data, dynamic.data
    metadata = merge_metadata([baseline.metadata, dynamic.metadata]) | {
        "times_s": _join_times(baseline, dynamic, note)
    }
    return replace(
        dynamic, data=data, metadata=metadata, start_s=baseline.start_s, dicom_files=baseline.dicom_files
    )


def check_first_frame_gain(stack: Stack, note: Note) -> None:
    """Note a change of gain after the first frame of a scan that has a series for each frame."""
    if stack.volume_count > 2 and (ratio := find_gain_mismatch(stack.data[..., 0], stack.data[..., 1:])):
        message = (
            f"The first frame is a series of its own, and seems to have another gain: the least enhancing "
            f"voxels are {ratio:.2f} times as bright in the next. If so, remove its files or correct it."
        )
        note(Diagnostic("baseline_gain_differs", message))


def _join_times(baseline: Stack, dynamic: Stack, note: Note) -> HeaderField:
    times = dynamic.times
    if times.values is None or len(times.values) < 2:
        return times._replace(values=None)
    step_s, baseline_s = times.values[1], baseline.get_values("times_s")
    if baseline_s is None:
        baseline_s = step_s * np.arange(baseline.volume_count)
    offset_s = subtract_times_of_day(dynamic.start_s, baseline.start_s)
    if not offset_s > baseline_s[-1]:
        offset_s = baseline_s[-1] + step_s
        message = "The gap after the pre-contrast series is not stated, so one frame time was assumed."
        note(Diagnostic("baseline_gap_assumed", message, ("times",)))
    return times._replace(values=np.round(np.concatenate([baseline_s, offset_s + times.values]), 6))
