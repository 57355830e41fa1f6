"""DICOM slices grouped into series and stacked into volumes, with their geometry and times."""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dcelib._utils.progress import show_progress
from dcelib.errors import Diagnostic, InputError
from dcelib.readers.dicom.headers import CLOCKS, Slice, read_slices
from dcelib.readers.dicom.pixels import read_pixels
from dcelib.readers.selection import (
    ECHO_TOLERANCE_MS,
    NON_MAGNITUDE_TYPES,
    PLANE_TOLERANCE_MM,
    Series,
    create_quantiser,
    get_dixon_rank,
    group_by,
    is_signal,
    read_selected_series,
)
from dcelib.readers.stack import (
    LPS_TO_RAS,
    POSITION_TOLERANCE_MM,
    HeaderField,
    Note,
    ReadRequest,
    Stack,
    check_size,
    note_incomplete_frame,
)
from dcelib.readers.timing import TIMING_SETTINGS, assess_times, check_not_interleaved, compute_elapsed_times

IS_TIME_OF_DAY = np.array([unit is None for unit in CLOCKS.values()])
# These may record the reconstruction, so they are used only where no other clock advances.
FALLBACK_CLOCKS = ("SeriesTime", "ContentTime")
MAX_CLOCK_ERROR = 0.02  # of the duration, between two clocks
MAX_POSITION_ERROR = 0.1  # in voxels, of a slice from the regular grid


def read_dicom(path: Path, files: list[Path], request: ReadRequest) -> Stack:
    """Return the series among `files` that `request` asks for. `path` is what the user gave."""
    with warnings.catch_warnings(action="ignore"):  # pydicom's warnings quote the header
        progress = show_progress(files, "Reading DICOM headers", unit="file")
        slices = [image for file in progress for image in read_slices(file)]
        if not slices:
            raise InputError(
                f"{path} holds DICOM, but no MR images that state their position. Give the directory of the "
                "scan; a segmentation or structure set is read only as a mask."
            )
        groups = group_by(slices, _get_series_key)
        quantise_plane = create_quantiser(PLANE_TOLERANCE_MM)
        series = [_describe_series(_keep_best_images(group, quantise_plane)) for group in groups]
        image_counts = {_get_series_key(group[0]): len(group) for group in groups}
        return read_selected_series(path, series, partial(_load_series, path, image_counts), request)


def _get_series_key(image: Slice) -> tuple[object, ...]:
    """One series may hold a whole flip-angle set, so the angle is part of the key."""
    uids = image.fields.get("StudyInstanceUID"), image.fields.get("SeriesInstanceUID")
    return *uids, image.series, f"{image.flip:.0f}"


def _keep_best_images(slices: list[Slice], quantise_plane: Callable[[Any], Any]) -> list[Slice]:
    """Return one series' best kind of image at its first echo, without copies."""

    def get_kind(image: Slice) -> tuple[object, ...]:
        marks = image.image_types & NON_MAGNITUDE_TYPES, "DERIVED" in image.image_types
        rank = get_dixon_rank(image.image_types, image.fields.get("SeriesDescription", ""))
        return image.size, quantise_plane(image.plane), marks, rank

    def rank_group(group: list[Slice]) -> tuple[int, ...]:
        types, description = group[0].image_types, group[0].fields.get("SeriesDescription", "")
        rank = get_dixon_rank(types, description)
        return is_signal(types, description), rank, len(group), "DERIVED" not in types

    def get_identity(image: Slice) -> tuple[object, ...]:
        # A second export gives new UIDs to the same images, so those count only where numbers are absent.
        uid = "" if image.counters[-1] else image.fields.get("SOPInstanceUID", image.block.file)
        return image.position, *map(image.fields.get, CLOCKS), image.counters, image.frame, uid

    best = max(group_by(slices, get_kind), key=rank_group)
    max_echo_ms = min(image.echo_ms for image in best) + ECHO_TOLERANCE_MS
    first_echo = [image for image in best if image.echo_ms <= max_echo_ms]
    return [copies[0] for copies in group_by(first_echo, get_identity)]


def _describe_series(slices: list[Slice]) -> Series:
    first = min(slices, key=lambda image: image.counters)
    slice_count = int(_compute_slice_indices(slices).max()) + 1
    return Series(
        slices,
        (first.series,),
        (*first.size, slice_count, round(len(slices) / slice_count)),
        first.plane,
        first.fields.get("StudyInstanceUID", ""),
        first.fields.get("SeriesDescription", ""),
        first.image_types,
        first.flip,
        first.tr_ms,
        first.echo_ms,
        _get_time_of_day(np.array([first.clocks])),
    )


def _get_time_of_day(clocks: np.ndarray) -> float:
    """Return the median of the most trusted time of day in `clocks` (slices, clocks), or NaN."""
    for clock_s in clocks.T[IS_TIME_OF_DAY]:
        if np.isfinite(clock_s).all():
            elapsed_s = compute_elapsed_times(clock_s)
            return float(clock_s[elapsed_s.argmin()] + np.median(elapsed_s))
    return np.nan


def _compute_slice_indices(slices: list[Slice]) -> np.ndarray:
    """Return each image's slice index, counted along the normal."""
    normal = np.cross(slices[0].plane[:3], slices[0].plane[3:])
    depths = np.array([image.position for image in slices]) @ normal / np.linalg.norm(normal)
    ordered = np.sort(depths)
    return np.searchsorted(ordered[1:][np.diff(ordered) > POSITION_TOLERANCE_MM], depths, side="right")


def _load_series(path: Path, image_counts: dict[Any, int], series: Series, request: ReadRequest) -> Stack:
    slices, note = list(series.items), request.note
    subject = f"{series.title.capitalize()} in {path}"
    if excluded_count := sum(map(image_counts.__getitem__, set(map(_get_series_key, slices)))) - len(slices):
        message = (
            f"{excluded_count} images of {series.title} were left out: copies, later echoes or other kinds "
            "of image."
        )
        note(Diagnostic("images_excluded", message, severity="info"))
    stated_clocks = np.array([image.clocks for image in slices])
    clocks = np.where(np.isnan(stated_clocks).any(axis=0), 0, stated_clocks)
    for column in np.flatnonzero(IS_TIME_OF_DAY):
        clocks[:, column] = compute_elapsed_times(clocks[:, column])
    index = _arrange_slices(subject, slices, clocks, request)
    check_size(path, (*slices[0].size, *index.shape[::-1]))
    affine = _compute_affine(subject, slices, index)
    volumes = [[slices[each] for each in row] for row in index]
    stated = {
        "flip": HeaderField(np.array([volume[0].flip for volume in volumes]), "DICOM FlipAngle"),
        "tr_ms": HeaderField(np.array([volume[0].tr_ms for volume in volumes]), "DICOM RepetitionTime"),
    }
    metadata = {name: entry for name, entry in stated.items() if np.all(np.asarray(entry.values) > 0)}
    start_s = _get_time_of_day(stated_clocks[index[0]])
    if request.purpose == "series":
        metadata["times_s"], offset_s = _select_clock(subject, clocks[index], series.title, note)
        start_s += offset_s
        has_gap = np.diff([volume[0].counters[0] for volume in volumes]) > 1
        if metadata["times_s"].values is None and has_gap.any():
            message = f"Frames are missing after frame {has_gap.argmax()}. Give a table of times."
            note(Diagnostic("frames_missing", message, ("times",)))
    if request.purpose != "map":
        _check_philips_scaling(subject, slices, request)
    data = read_pixels([image for volume in volumes for image in volume], request.purpose != "map")
    data = data.reshape(*index.shape, *data.shape[1:]).T
    header = volumes[0][0].fields | volumes[-1][0].fields  # only later frames may name the agent
    files = list(dict.fromkeys(image.block.file for image in volumes[0]))
    return Stack(data, affine, True, metadata, header, start_s, dicom_files=files)


def _check_philips_scaling(subject: str, slices: list[Slice], request: ReadRequest) -> None:
    """Philips scales each series separately, and only a private tag records how."""
    unknown = [
        image
        for image in slices
        if "PhilipsScaleSlope" not in image.fields
        and image.fields.get("Manufacturer", "")[:7].upper() == "PHILIPS"
    ]
    if not unknown or len({image.series for image in slices}) < 2:
        return
    cause = "Philips's scale slope (2005,100E), without which the signal of separate series is not comparable"
    remedy = "Export the images with their private tags"
    if request.purpose == "flip_angles" and len({image.slope for image in slices}) > 1:
        raise InputError(f"{subject} lacks {cause}. {remedy}, or give T1 as a value or a map.", "t1")
    request.note(Diagnostic("philips_scale_unknown", f"The images lack {cause}. {remedy}."))


def _arrange_slices(
    subject: str, slices: list[Slice], clocks: np.ndarray, request: ReadRequest
) -> np.ndarray:
    """Return the index in `slices` of each image, as (volumes, slices), without an incomplete last frame."""
    slice_indices = _compute_slice_indices(slices)
    temporal, acquisition, instance = np.array([image.counters for image in slices]).T
    series, frame = np.array([(image.series, image.frame) for image in slices]).T
    trusted, fallback = np.split(clocks.T, [-len(FALLBACK_CLOCKS)])
    # Instance numbers are the last resort, and file names never count.
    keys = np.array([slice_indices, temporal, *trusted, series, acquisition, *fallback, instance, frame])
    order = np.lexsort(keys[::-1])
    if not np.diff(keys[:, order]).any(axis=0).all():
        raise InputError(f"{subject} has no times or numbers that put its frames in order. Export it again.")
    counts = np.bincount(slice_indices)
    columns = np.split(order, np.cumsum(counts)[:-1])
    index = np.column_stack([column[: counts.min()] for column in columns])
    can_truncate = request.purpose == "series" and counts.max() > 2
    if not np.ptp(counts):
        is_truncated = any(slices[each].frame >= slices[each].block.frame_count for each in index[-1])
        if not (can_truncate and is_truncated):
            return index
        index = index[:-1]
    elif not (can_truncate and np.ptp(counts) == 1 and _is_only_last_frame_incomplete(keys, columns, index)):
        expected_count = int(np.ceil(np.median(counts)))
        z = np.argmax(counts != expected_count)
        raise InputError(
            f"{subject} has {counts[z]} images of slice {z + 1} but {expected_count} of other slices: a "
            f"file is {'missing' if counts[z] < expected_count else 'repeated'}, or the slices move. Export "
            "it again."
        )
    note_incomplete_frame(request.note, len(index))
    return index


def _is_only_last_frame_incomplete(keys: np.ndarray, columns: list[np.ndarray], index: np.ndarray) -> bool:
    """Return whether each row of `index` is one frame, and the images left over in `columns` follow them."""
    surplus = [column[-1] for column in columns if len(column) > len(index)]
    longest = max(columns, key=len)
    for key in keys:
        if (steps := np.diff(key[longest])).min() > 0:
            # A file that is missing earlier shifts the rest of its slice by a frame.
            lags = key[index] - key[longest[:-1], None]
            is_in_step = np.ptp(lags, axis=0).max() < steps.min() / 2
            return bool(is_in_step and key[surplus].min() > key[index].max())
    return False


def _compute_affine(subject: str, slices: list[Slice], index: np.ndarray) -> np.ndarray:
    positions = np.array([image.position for image in slices])[index]
    row_step, column_step = np.reshape(slices[0].plane, (2, 3))
    origin, count = positions[0, 0], index.shape[1]
    if count > 1:
        slice_step = (positions[0, -1] - origin) / (count - 1)
    else:
        normal = np.cross(row_step, column_step)
        slice_step = normal * slices[0].thickness / np.linalg.norm(normal)
    affine = np.eye(4)
    affine[:3] = np.column_stack([row_step, column_step, slice_step, origin])
    # In voxels, how far each image lies from its position on the grid.
    errors = (positions - origin) @ np.linalg.inv(affine[:3, :3]).T - np.outer(np.arange(count), [0, 0, 1])
    if not np.abs(errors).max() <= MAX_POSITION_ERROR:
        raise InputError(
            f"{subject} has unevenly spaced slices: one is missing, or they move. Export it again, or "
            "resample it to one grid."
        )
    return LPS_TO_RAS @ affine


def _select_clock(subject: str, clocks: np.ndarray, title: str, note: Note) -> tuple[HeaderField, float]:
    """Return frame times from the best of `clocks` (frames, slices, clocks) that advances.

    The second value is the first frame's delay after the time of day, where that is the series' start.
    """
    by_name = dict(zip(CLOCKS, clocks.transpose(2, 0, 1)))
    advancing = {name: clock for name, clock in by_name.items() if np.ptp(clock, axis=0).any()}
    medians = {name: np.median(clock, axis=1) for name, clock in advancing.items()}
    candidates = {name: assess_times(t, len(t), f"DICOM {name} of {title}") for name, t in medians.items()}
    usable = {name: entry.values for name, entry in candidates.items() if entry.values is not None}
    if not usable.keys() - {*FALLBACK_CLOCKS}:
        for name in medians.keys() - {*FALLBACK_CLOCKS}:
            check_not_interleaved(subject, medians[name])
    if not usable:
        return [*candidates.values(), HeaderField(None, f"no time in the DICOM headers of {title} advances")][
            0
        ], 0
    best, *others = usable
    if best in FALLBACK_CLOCKS:
        message = f"Frames are timed by {best}, which may be when they were reconstructed. Check the times."
        note(Diagnostic("frame_time_uncertain", message, TIMING_SETTINGS))
    elif (is_not_increasing := np.diff(advancing[best], axis=0) <= 0).any():
        frame, slice_index = np.argwhere(is_not_increasing)[0]
        raise InputError(f"Slice {slice_index + 1} of frame {frame} in {title} is repeated. Export it again.")
    offset_s = medians[best][0] if CLOCKS[best] else 0
    for other in (name for name in others if name not in FALLBACK_CLOCKS):
        difference_s = np.abs(usable[other] - usable[best]).max()
        if 0 < difference_s <= 1 and not (usable[best] % 1).any():  # a clock of whole seconds
            best = other
        elif difference_s > max(1, MAX_CLOCK_ERROR * usable[best][-1]):
            message = f"Frames are timed by {best}; {other} is up to {difference_s:.3g} s off. Check them."
            note(Diagnostic("clocks_disagree", message, TIMING_SETTINGS))
    return candidates[best], offset_s
