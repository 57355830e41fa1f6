"""The dynamic series, from whichever kind of file or directory holds it."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dcelib.errors import Diagnostic, InputError
from dcelib.readers.acquisition import collect_stated_values
from dcelib.readers.maps import convert_detected_flip_series
from dcelib.readers.registry import Source, name_source, open_input, read_stack
from dcelib.readers.stack import Note, ReadRequest, Stack, format_shape, note_incomplete_frame, truncate_stack
from dcelib.study import Study

MIN_PAUSE_RATIO = 1.8  # to the steps on both sides; a missing frame gives 2
MAX_TISSUE_MM = 20


def read_study(path: Source, series_number: int | None = None) -> Study:
    """Read a dynamic series.

    Parameters
    ----------
    path
        A 4-D image; a directory or zip archive of DICOM, of volumes or of a ParaVision study; a nibabel
        image; or an array (x, y, z, frames).
    series_number
        The series to read, where there are several candidates.

    Returns
    -------
    Study
        Where the frame times are absent or not credible, `times_s` is None and `sources["times_s"]` gives
        the reason.

    Examples
    --------
    >>> read_study(np.ones((8, 8, 2, 30))).shape
    (8, 8, 2)
    """
    diagnostics: list[Diagnostic] = []
    stack = read_stack(path, ReadRequest("series", diagnostics.append, series_number))
    if stack.volume_count < 2:
        raise InputError(
            f"{name_source(path)} holds one volume of {format_shape(stack.data.shape[:3])}, not a dynamic "
            "series. Give a 4-D image (x, y, z, time; z may be 1) or the directory of all the frames."
        )
    return create_study(stack, diagnostics)


def create_study(stack: Stack, diagnostics: list[Diagnostic]) -> Study:
    """Return the `Study` of a stack of several volumes, whose reader gave `diagnostics`."""
    note = diagnostics.append
    stack = _drop_padded_frames(stack, note)
    times = stack.times
    if times.values is not None:
        _note_pause(times.values, note)
    stated = collect_stated_values(stack, note)
    study = Study(
        stack.data,
        stack.affine,
        times.values,
        {name: value for name, (value, _) in stated.items()},
        {"times_s": times.source} | {name: source for name, (_, source) in stated.items()},
        oriented=stack.geometry.oriented,
        frame_of_reference=stack.frame_of_reference,
    )
    vfa = convert_detected_flip_series(stack.flip_stack, study, note) if stack.flip_stack else None
    return replace(study, vfa=vfa, diagnostics=tuple(dict.fromkeys(diagnostics)))


def _drop_padded_frames(stack: Stack, note: Note) -> Stack:
    """Scanners and converters fill the slices that an aborted scan did not reach with zeros."""
    count = stack.volume_count
    while count > 2 and not stack.data[..., count - 1].any():
        count -= 1
    if count > 2:
        is_filled = stack.data[..., count - 3 : count].any(axis=(0, 1))
        # A slice at the edge of a registered series may be empty in any frame.
        is_cut = is_filled[:, 0] & is_filled[:, 1] & ~is_filled[:, 2]
        count -= bool(is_cut.any())
    if count == stack.volume_count or not stack.data[..., count - 1].any():
        return stack
    note_incomplete_frame(note, count)
    return truncate_stack(stack, count)


def _note_pause(times_s: np.ndarray, note: Note) -> None:
    steps = np.diff(times_s)
    pauses = np.flatnonzero(steps[1:-1] > MIN_PAUSE_RATIO * np.maximum(steps[:-2], steps[2:])) + 1
    if pauses.size:
        message = f"The frame times include a pause of {steps[pauses[0]]:.3g} s after frame {pauses[0]}."
        note(Diagnostic("pause_in_frames", message, severity="info"))


def read_source_datasets(path: str | Path, series_number: int | None = None) -> tuple[Study, list[Any]]:
    """Read a DICOM series with the headers of its first frame, which identify the patient.

    Parameters
    ----------
    path, series_number
        As for `read_study`.

    Returns
    -------
    study : Study
        ``study.signal[x, y]`` is the pixel in row y and column x.
    datasets : list of pydicom.Dataset
        One for each file of the first frame, in slice order and without pixels.

    Examples
    --------
    >>> study, datasets = read_source_datasets("visit1/")  # doctest: +SKIP
    """
    from dcelib.readers.dicom.headers import read_dataset

    with open_input(Path(path)) as location, warnings.catch_warnings(action="ignore"):
        stack = read_stack(location, ReadRequest("series", series_number=series_number))
        if not stack.dicom_files:
            raise InputError(f"{path} is not DICOM, so it has no study or frame of reference.", "series")
        return create_study(stack, []), [
            read_dataset(file, stop_before_pixels=True) for file in stack.dicom_files
        ]


def check_concentration(signal: np.ndarray) -> None:
    """Raise `InputError` if `signal` (..., frames), which is declared to be in mM, cannot be.

    Examples
    --------
    >>> check_concentration(np.array([[0, 0, 0.4, 0.5, 0.3]]))
    """
    count = int(np.prod(signal.shape[:-1]))
    chosen = np.random.default_rng(0).choice(count, min(count, 20_000), replace=False)
    curves = signal[np.unravel_index(chosen, signal.shape[:-1])].astype(float)
    curves = curves[np.isfinite(curves).all(axis=1) & curves.any(axis=1)]
    if not len(curves):
        return
    levels = np.median(curves, axis=1)
    bright = curves[levels >= np.quantile(levels, 0.9)]
    level, (first, second) = np.median(bright), np.median(bright[:, :2], axis=0)
    if level > MAX_TISSUE_MM:
        cause = f"its values reach {level:.4g}, far more than tissue holds in mM"
    elif first > 0.1 * level > 0 and abs(second - first) < 0.05 * first:
        cause = f"it rests at {first:.3g} before the bolus, not at zero"
    else:
        return
    raise InputError(
        f"The series looks like signal: {cause}. Do not declare it as concentration, or convert it to mM.",
        "concentration",
    )
