"""T1 and B1 maps and variable-flip-angle images, on the grid of the dynamic series."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dcelib.errors import Diagnostic, InputError, MissingValueError
from dcelib.readers.acquisition import get_common_value
from dcelib.readers.alignment import (
    Alignment,
    compute_index_map,
    create_overlap_error,
    has_other_frame_of_reference,
    resample_volume,
)
from dcelib.readers.registry import Source, name_source, read_stack
from dcelib.readers.stack import Note, ReadRequest, Stack, discard_diagnostic
from dcelib.study import FlipSeries, Study

T1_RANGE_S = (0.05, 10.0)
MEDIAN_T1_RANGE_S = (0.15, 6.0)  # from below fat's to above water's
B1_RATIO_RANGE = (0.3, 2.0)
# A body's median B1 is rarely under 70%, whereas B1 sequences have nominal angles of 30 to 90 degrees.
B1_PERCENT_RANGE = (70, 200)
MAX_NOMINAL_B1_FLIP = 90
MIN_COVERAGE = 0.95  # of the body, below which part of a map counts as missing
MAX_IMAGE_RESIDUAL = 0.2  # of a T1 map's variance; a frame that leaves less is the same image
MAX_SAMPLE_COUNT = 20_000


def _find_body(study: Study) -> np.ndarray:
    first = np.nan_to_num(study.signal[..., 0])
    return first >= first.mean()


def _resample_stack(
    name: str, role: str, stack: Stack, study: Study, alignment: Alignment, note: Note
) -> tuple[np.ndarray, float]:
    """Return the volumes of `stack` on the study's grid, and the fraction of the body that they cover."""
    if alignment == "voxel" and stack.data.shape[:3] != study.shape:
        alignment = "position"  # the setting is meant for the mask, and a coarse map must still work
    if has_other_frame_of_reference(stack, study, alignment):
        message = (
            f"{role} has another DICOM frame of reference than the scan, so its position is only a starting "
            "point for registration. Check that it is from this visit."
        )
        note(Diagnostic("frame_of_reference_differs", message, ("alignment", "motion")))
    index_map = compute_index_map(name, role, stack, study.geometry, alignment, note)
    volumes = [resample_volume(volume, index_map, study.shape) for volume in np.moveaxis(stack.data, 3, 0)]
    is_covered = np.isfinite(volumes[0])
    if not is_covered.any():
        raise create_overlap_error(name, stack, study.geometry)
    coverage = float(is_covered[_find_body(study)].mean()) if study.signal[..., 0].any() else 1.0
    if coverage < MIN_COVERAGE:
        message = f"{role} covers {coverage:.0%} of the body in the scan, and has no value elsewhere."
        note(Diagnostic("partial_coverage", message, ("alignment",)))
    return np.stack(volumes, axis=-1), coverage


def _read_map(
    source: Source, role: str, study: Study, alignment: Alignment, note: Note
) -> tuple[np.ndarray, float, Stack]:
    """Return a positive map on the study's grid (NaN where unknown), its median and its stack."""
    name, stack = name_source(source), read_stack(source, ReadRequest("map", note))
    if stack.volume_count > 1:
        raise InputError(f"{name} holds {stack.volume_count} volumes, but a map is one. Save it on its own.")
    known = np.where((stack.data > 0) & np.isfinite(stack.data), stack.data, np.float32(np.nan))
    if np.isnan(known).all():
        raise InputError(f"{name} is empty: no voxel is above zero. Is it the right file?")
    note = discard_diagnostic if isinstance(source, np.ndarray) else note
    values = _resample_stack(name, role, replace(stack, data=known), study, alignment, note)[0][..., 0]
    is_covered = np.isfinite(values)
    in_body = is_covered & _find_body(study)
    return values, float(np.median(values[in_body if in_body.any() else is_covered])), stack


def convert_t1_to_seconds(value: float, note: Note = discard_diagnostic) -> float:
    """Return a T1 that was given in seconds or in milliseconds, in seconds.

    Examples
    --------
    >>> convert_t1_to_seconds(1400)
    1.4
    """
    return value / _infer_t1_scale(value, T1_RANGE_S, "t1", "T1", note)


def _infer_t1_scale(value: float, limits_s: tuple[float, float], name: str, role: str, note: Note) -> int:
    """Return 1 if `value` is within `limits_s` as seconds, or 1000 if it is as milliseconds."""
    low, high = limits_s
    if low <= value <= high:
        return 1
    if not low <= value / 1000 <= high:
        raise InputError(f"{name} must be {low:g} to {high:g} s, or the same in ms; got {value:.4g}.", "t1")
    message = f"{role} of {value:.4g} was taken as milliseconds."
    note(Diagnostic("t1_in_milliseconds", message, ("t1",), "info"))
    return 1000


def read_t1_map(
    path: Source, study: Study, note: Note = discard_diagnostic, *, alignment: Alignment = "position"
) -> np.ndarray:
    """Read a T1 map in seconds or ms.

    Parameters
    ----------
    path
        An image in any supported format, a nibabel image or an array (x, y, z).
    study, note, alignment
        As for `read_rois`.

    Returns
    -------
    ndarray
        (x, y, z) seconds on the study's grid; NaN where the map has no value.

    Examples
    --------
    >>> study = Study(np.ones((2, 1, 1, 5)), np.eye(4))
    >>> read_t1_map(np.array([[[500]], [[1500]]]), study).ravel().tolist()
    [0.5, 1.5]
    """
    values, median, _ = _read_map(path, "The T1 map", study, alignment, note)
    if _is_image_of_series(values, study.signal):
        raise InputError(
            f"{name_source(path)} looks like an image of the scan before contrast or after, not a T1 map. "
            "Give a map, a value such as 1.4 s, or images at several flip angles.",
            "t1",
            "vfa",
        )
    name = f"The median T1 in {name_source(path)}"
    return values / np.float32(_infer_t1_scale(median, MEDIAN_T1_RANGE_S, name, "The map's median T1", note))


def _is_image_of_series(values: np.ndarray, signal: np.ndarray) -> bool:
    """Return whether a multiple of a frame, or of their mean or maximum, explains most of the variance.

    A true T1 falls as the signal rises.
    """
    indices = np.flatnonzero(np.isfinite(values) & (signal[..., 0] > 0))
    stride = len(indices) * max(signal.shape[3] // 100, 1) // MAX_SAMPLE_COUNT + 1
    voxels = np.unravel_index(indices[::stride], values.shape)
    y, frames = values[voxels].astype(float), np.nan_to_num(signal[voxels].astype(float))
    if not len(y):
        return False
    x = np.column_stack([frames, frames.mean(axis=1), frames.max(axis=1)])
    residual = y @ y - (y @ x) ** 2 / np.maximum((x**2).sum(axis=0), np.finfo(float).tiny)
    return bool(y.std() > 1e-3 * y.mean() and residual.min() < MAX_IMAGE_RESIDUAL * len(y) * y.var())


def read_b1_map(
    path: Source, study: Study, note: Note = discard_diagnostic, *, alignment: Alignment = "position"
) -> np.ndarray:
    """Read a B1 map: a ratio, percent, or angles whose nominal value the file states.

    Parameters
    ----------
    path
        An image in any supported format, a nibabel image or an array (x, y, z).
    study, note, alignment
        As for `read_rois`.

    Returns
    -------
    ndarray
        (x, y, z) actual over nominal flip angle on the study's grid; NaN where the map has no value.

    Examples
    --------
    >>> study = Study(np.ones((2, 1, 1, 5)), np.eye(4))
    >>> read_b1_map(np.array([[[75]], [[125]]]), study).ravel().tolist()
    [0.75, 1.25]
    """
    values, median, stack = _read_map(path, "The B1 map", study, alignment, note)
    if B1_RATIO_RANGE[0] <= median <= B1_RATIO_RANGE[1]:
        return values
    unit, flips = str(stack.header.get("Units", "")).lower(), stack.get_values("flip")
    if unit in ("%", "percent"):
        return values / np.float32(100)
    scales = {} if unit.startswith("deg") else {"percent": 100.0}
    if flips is not None and flips[0] > 0:  # Siemens stores tenths of a degree
        scales[f"degrees of a nominal {flips[0]:g}"] = flips[0]
        scales[f"tenths of a nominal {flips[0]:g} degrees"] = 10 * flips[0]
    low, high = B1_PERCENT_RANGE
    scales = {name: scale for name, scale in scales.items() if low <= 100 * median / scale <= high}
    if not scales:
        raise InputError(
            f"{name_source(path)} has a median of {median:.4g}, but a B1 map is near 1, or 100 in percent. "
            "If it holds flip angles in degrees, divide it by the nominal angle, or state that as FlipAngle "
            "in its sidecar. If it is in percent, divide it by 100.",
            "b1",
        )
    name = min(scales, key=lambda name: abs(np.log(median / scales[name])))
    if name != "percent" or median <= MAX_NOMINAL_B1_FLIP:
        message = (
            f"The B1 map, with a median of {median:.4g}, was taken as {name}. Such values may be percent or "
            "degrees; to be certain, save it as a ratio."
        )
        note(Diagnostic("b1_unit_assumed", message, ("b1",)))
    return values / np.float32(scales[name])


def read_vfa(
    path: Source,
    study: Study,
    flips: Sequence[float] | None = None,
    note: Note = discard_diagnostic,
    *,
    alignment: Alignment = "position",
) -> FlipSeries:
    """Read images at several flip angles.

    Parameters
    ----------
    path
        A 4-D image or array (x, y, z, flips), or a directory of volumes or DICOM.
    flips
        (flips,) degrees; by default as the files state them.
    study, note, alignment
        As for `read_rois`.

    Returns
    -------
    FlipSeries
        On the study's grid. Its `tr_ms` is None where the files do not state it.

    Examples
    --------
    >>> study = Study(np.ones((2, 1, 1, 5)), np.eye(4))
    >>> read_vfa(np.ones((2, 1, 1, 3)), study, [2, 10, 20]).signal.shape
    (2, 1, 1, 3)
    """
    name, stack = name_source(path), read_stack(path, ReadRequest("flip_angles", note))
    count, stated = stack.volume_count, stack.get_values("flip")
    if stated is not None and not np.ptp(stated) > 0:
        stated = None
    angles = stated if flips is None else np.asarray(flips, float)
    if count < 2:
        raise InputError(
            f"{name} holds one volume. Give a 4-D image or a directory of all the flip angles.", "vfa"
        )
    if angles is None or len(angles) != count:
        problem = "does not state different flip angles" if angles is None else f"not {len(angles)}"
        raise MissingValueError(
            f"{name} holds {count} volumes, and {problem}. Give the angle of each.", "vfa_flips"
        )
    if stated is not None and not np.allclose(angles, stated):
        if np.allclose(np.sort(angles), np.sort(stated)):
            angles = stated
        message = f"The files state flip angles of {stated.tolist()} degrees; {angles.tolist()} were used."
        note(Diagnostic("vfa_flips_differ", message, ("vfa_flips",)))
    tr_ms = get_common_value(stack, "tr_ms", discard_diagnostic)
    if tr_ms is None and "tr_ms" in stack.metadata:
        raise InputError(f"The images in {name} do not share one short TR. Give a T1 map instead.", "t1")
    note = discard_diagnostic if isinstance(path, np.ndarray) else note
    signal, _ = _resample_stack(name, "The flip-angle series", stack, study, alignment, note)
    return FlipSeries(signal, angles, tr_ms)


def convert_detected_flip_series(stack: Stack, study: Study, note: Note) -> FlipSeries | None:
    """Return the flip-angle images found beside the study, if they cover it, and note the decision."""
    flips, tr_ms = stack.get_values("flip"), get_common_value(stack, "tr_ms", discard_diagnostic)
    if flips is None or tr_ms is None:
        return None
    try:
        signal, coverage = _resample_stack("", "", stack, study, "position", discard_diagnostic)
    except InputError:
        return None
    angles = ", ".join(f"{flip:g}" for flip in flips)
    subject = f"The export holds images at flip angles {angles} and TR {tr_ms:g} ms"
    if coverage < MIN_COVERAGE:
        message = (
            f"{subject}, but they cover only {coverage:.0%} of the body. To fit T1 to them, give them as vfa."
        )
        note(Diagnostic("flip_series_excluded", message, ("vfa",)))
        return None
    message = f"{subject}. T1 is fitted to them unless t1 or vfa is given."
    note(Diagnostic("flip_series_found", message, ("t1", "vfa"), "info"))
    return FlipSeries(signal, flips, tr_ms)
