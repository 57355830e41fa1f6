"""A directory of image files: one for each frame or flip angle, or a whole study as dcm2niix converts it."""

import logging
import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from natsort import natsorted, ns

from dcelib._utils.files import DamagedFileError
from dcelib._utils.progress import show_progress
from dcelib.errors import Diagnostic, InputError
from dcelib.readers.selection import (
    NON_MAGNITUDE_TYPES,
    Series,
    get_dixon_rank,
    group_by,
    parse_image_types,
    read_selected_series,
)
from dcelib.readers.sidecars import get_acquisition_metadata, get_start_time, get_stem, read_sidecar
from dcelib.readers.stack import (
    MAX_FRAMES,
    HeaderField,
    ReadRequest,
    Stack,
    check_size,
    discard_diagnostic,
    format_shape,
    have_same_grid,
    merge_metadata,
    note_incomplete_frame,
    truncate_stack,
)
from dcelib.readers.timing import assess_times, check_not_interleaved, compute_elapsed_times

logger = logging.getLogger(__name__)

NON_FRAME_NAME = re.compile(
    r"(?<![a-z])(ph$|real|imaginary|sub(?![-\d])|subtraction|mask|roi|seg|t?b1(map)?|t1_?map)(?![a-z])"
)
ECHO_IN_NAME = re.compile(r"_(?:e|echo-?)(\d+)(?=_|$)")
TRIGGER_IN_NAME = re.compile(r"_t\d+(?=_|$)")  # dcm2niix omits it where the trigger time is 0


class ImageFile(NamedTuple):
    """An opened image."""

    read_grid: Callable[[], tuple[tuple[int, ...], np.ndarray]]  # (x, y, z, volumes) and the affine
    read: Callable[[ReadRequest], Stack]


type Opener = Callable[[Path], ImageFile]


def read_volumes(files: list[Path], request: ReadRequest, open_file: Opener) -> Stack:
    """Stack those of `files` that form one series: by their sidecars if possible, else by their names."""
    directory = files[0].parent
    if len(files) > MAX_FRAMES:
        raise InputError(f"{directory} holds {len(files):,} images, beyond the limit of {MAX_FRAMES:,}.")
    sidecars = {file: read_sidecar(file) for file in natsorted(files, key=get_stem, alg=ns.IGNORECASE)}
    magnitudes = [
        file for file, fields in sidecars.items() if not NON_MAGNITUDE_TYPES & _get_image_types(fields)
    ]
    images = [
        file
        for file in magnitudes
        if "ORIGINAL" in _get_image_types(sidecars[file]) or not NON_FRAME_NAME.search(get_stem(file).lower())
    ]
    images = images or magnitudes or list(sidecars)
    described = {f for f in images if "FlipAngle" in sidecars[f] or get_start_time(sidecars[f]) >= 0}
    load = partial(_load_files, sidecars=sidecars, open_file=open_file)
    # Sidecars decide unless an image without one may be a frame too.
    patterns = {_get_name_pattern(file) for file in described}
    others = [file for file in images if file not in described]
    if len(described) > len(others) and not any(_may_be_frame(file, patterns) for file in others):
        _note_excluded(others, request)
        series = [
            _describe_file(file, sidecars[file], open_file(file)) for file in images if file in described
        ]
        return read_selected_series(directory, series, lambda run, each: load([*run.items], each), request)
    selected = _select_by_name(images, sidecars)
    _note_excluded(sorted(set(images) - set(selected)), request)
    return load(selected, request)


def _get_image_types(fields: dict[str, Any]) -> frozenset[str]:
    return parse_image_types(str(fields.get("ImageType", "")))


def _get_name_pattern(file: Path) -> str:
    return re.sub(r"\d+", "#", TRIGGER_IN_NAME.sub("", get_stem(file).lower()))


def _may_be_frame(file: Path, patterns: set[str]) -> bool:
    """Return whether the name suggests a frame of a series that is named by one of `patterns`."""
    pattern = _get_name_pattern(file)
    return pattern in patterns or bool(re.search("pre|base", pattern))


def _get_echo(file: Path, fields: dict[str, Any]) -> float:
    """Return the echo time in ms, or else the echo number, which sorts alike."""
    if "EchoTime" in fields:
        return 1000 * float(fields["EchoTime"][0])
    match = ECHO_IN_NAME.search(get_stem(file).lower())
    return fields.get("EchoNumber", float(match[1]) if match else 0)


def _get_description(file: Path, fields: dict[str, Any]) -> str:
    """Return the series description, or the file's stem if only that names a Dixon component."""
    description, stem = str(fields.get("SeriesDescription", "")), get_stem(file)
    is_stem_better = get_dixon_rank(frozenset(), stem) and not get_dixon_rank(frozenset(), description)
    return stem if is_stem_better or not description else description


def _describe_file(file: Path, fields: dict[str, Any], image: ImageFile) -> Series:
    shape, affine = image.read_grid()
    metadata = get_acquisition_metadata(fields, shape[3], discard_diagnostic)
    values = {name: float(entry.values[0]) for name, entry in metadata.items() if entry.values is not None}
    if "tr_ms" not in values and (shape[3] == 1 or "ConversionSoftware" in fields):
        values["tr_ms"] = 1000 * fields.get("RepetitionTime", math.nan)
    return Series(
        [file],
        (int(np.nan_to_num(fields.get("SeriesNumber", 0))),),
        shape,
        tuple(affine[:3, :2].ravel()),
        description=_get_description(file, fields),
        image_types=_get_image_types(fields),
        flip=values.get("flip", math.nan),
        tr_ms=values.get("tr_ms", math.nan),
        echo_ms=_get_echo(file, fields),
        start_s=get_start_time(fields),
    )


def _format_names(files: list[Path]) -> str:
    return ", ".join(file.name for file in files[:5]) + (", ..." if len(files) > 5 else "")


def _note_excluded(files: list[Path], request: ReadRequest) -> None:
    if files:
        logger.info("Not part of the series: %s", _format_names(files))
        message = (
            f"{len(files)} image(s) in the directory are not named like the frames, and were left out. "
            "If one is a frame, name it like the others."
        )
        request.note(Diagnostic("files_excluded", message))


def _select_by_name(files: list[Path], sidecars: dict[Path, dict[str, Any]]) -> list[Path]:
    """Return the files of one echo and Dixon component whose names differ only in their numbers."""

    def rank(file: Path) -> tuple[int, float]:
        return get_dixon_rank(_get_image_types(sidecars[file]), get_stem(file)), -_get_echo(file, {})

    components = group_by(files, rank)
    largest_count = max(map(len, components))
    files = max((group for group in components if 2 * len(group) > largest_count), key=lambda g: rank(g[0]))
    series, *others = sorted(group_by(files, _get_name_pattern), key=len, reverse=True)
    if len(series) == 1:
        return files
    pattern = _get_name_pattern(series[0])
    conflicts = [
        group[0]
        for group in others
        if 2 * len(group) > len(series)
        or _may_be_frame(group[0], set())
        or pattern.endswith(_get_name_pattern(group[0]))  # GE prefixes only the post-contrast phases
    ]
    if conflicts:
        raise InputError(
            f"{files[0].parent} holds several name patterns: {_format_names([series[0], *conflicts])}. "
            "Keep one series in the directory, with names that differ only in a number."
        )
    return series


def _sort_by_time(
    files: list[Path], sidecars: dict[Path, dict[str, Any]], request: ReadRequest
) -> tuple[list[Path], HeaderField]:
    """Return `files` in the order of their sidecars' times, or else of their names, and the frame times."""
    times = HeaderField(None, "not every volume has a sidecar with its time")
    clock_s = np.array([get_start_time(sidecars[file]) for file in files])
    triggers = np.array([sidecars[file].get("TriggerDelayTime", 0) for file in files])
    # dcm2niix has written the trigger time both in ms and in seconds; only one of them is credible.
    clocks = [(triggers / scale, "TriggerDelayTime") for scale in (1000, 1) if triggers.any()]
    if np.isfinite(clock_s).all():
        clocks.insert(0, (compute_elapsed_times(clock_s), "the time of day"))
    for elapsed_s, name in clocks:
        times = assess_times(np.sort(elapsed_s), len(files), f"{name} in each volume's sidecar")
        if times.values is not None:
            return [files[index] for index in elapsed_s.argsort()], times
    for elapsed_s, _ in clocks:
        check_not_interleaved(str(files[0].parent), elapsed_s)
    if len({sidecars[file].get("SeriesNumber") for file in files} - {None}) == len(files):
        return sorted(files, key=lambda file: sidecars[file]["SeriesNumber"]), times
    if len({_get_name_pattern(file).replace("#", "") for file in files}) > 1:
        raise InputError(
            f"The order of {_format_names(files)} in {files[0].parent} is unknown. Give one 4-D file, or "
            "number the volumes."
        )
    numbers = [re.findall(r"\d+", file.name) for file in files]
    if len(set(map(len, numbers))) == 1:
        steps = np.abs(np.diff(np.array(numbers, float), axis=0)).max(axis=1, initial=0)
        if np.median(steps) == 1 and (steps != 1).any():
            message = (
                f"The files' numbering has a gap after frame {np.argmax(steps != 1)}. If a frame is missing, "
                "give a table of times."
            )
            request.note(Diagnostic("frames_missing", message, ("times",)))
    return files, times


def _load_files(
    files: list[Path], request: ReadRequest, sidecars: dict[Path, dict[str, Any]], open_file: Opener
) -> Stack:
    if len(files) == 1:
        return open_file(files[0]).read(request)
    members, is_series, metadata = set(files), request.purpose == "series", {}
    files = [file for file in sidecars if file in members]
    if is_series:
        files, metadata["times_s"] = _sort_by_time(files, sidecars, request)
    first = open_file(files[0]).read(request)
    check_size(files[0].parent, (*first.data.shape, len(files)))
    data = np.empty((*first.data.shape, len(files)), first.data.dtype, order="F")
    stated: list[dict[str, HeaderField]] = []
    for index, file in enumerate(show_progress(files, "Reading volumes", unit="file")):
        may_be_incomplete = is_series and index == len(files) - 1 > 1
        try:
            stack = open_file(file).read(replace(request, note=discard_diagnostic)) if index else first
        except DamagedFileError:
            if may_be_incomplete:
                break
            raise
        shape = stack.data.shape
        if may_be_incomplete and shape[:2] == data.shape[:2] and shape[2] < data.shape[2]:
            break
        if shape != first.data.shape or (is_series and stack.volume_count > 1):
            raise InputError(
                f"{file} is {format_shape(shape)}, which is not one volume like the others. Give one 4-D "
                "file, or a directory with only one series' volumes."
            )
        if not have_same_grid(stack, first):
            raise InputError(f"{file} lies elsewhere than {files[0].name}. Resample the volumes to one grid.")
        data = data.astype(np.promote_types(data.dtype, stack.data.dtype), copy=False)
        data[..., index] = stack.data
        stated.append(stack.metadata)
    merged = replace(
        first,
        data=data.reshape((*data.shape[:3], -1), order="F"),
        metadata=metadata | merge_metadata(stated),
        header={**sidecars[files[-1]], **first.header},
    )
    if len(stated) < len(files):
        note_incomplete_frame(request.note, len(stated))
        return truncate_stack(merged, len(stated))
    return merged
