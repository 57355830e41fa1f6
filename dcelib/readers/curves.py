"""Frame times and input functions from tables or arrays."""

import re
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from dcelib._utils.validation import validate_plasma, validate_times
from dcelib.errors import Diagnostic, InputError
from dcelib.readers.stack import Note, discard_diagnostic
from dcelib.readers.timing import DAY_S, MAX_FRAME_TIME_S, MIN_FRAME_TIME_S, compute_elapsed_times
from dcelib.tables import normalise, parse_numbers, read_table

if TYPE_CHECKING:
    import pandas as pd

TIME = r"(\w+_)?(t|times?|timing|(date)?time(s|sec|min|ms|stamp)?|seconds|minutes)(_|$)"
FRAME_INDEX = r"(\w+_)?(frames?|index|idx|volumes?|dynamics?|phases?|number|no|n|timepoints?|points?)(_\w+)?$"
PLASMA, BLOOD = r"(\w+_)?(plasma|cp|c_p)", r"(\w+_)?(blood|cb|c_b)"
ANY_CURVE = r"(\w+_)?(aif|conc|c(_|$)|ca(_|$))"
SECONDS_PER_UNIT = {
    "ms|msec|milliseconds?": 1e-3,
    "mins?|minutes?": 60,
    "h|hours?": 3600,
    "s|secs?|seconds?": 1,
}
PREFIXES = {"n": 1e-9, "nano": 1e-9, "u": 1e-6, "micro": 1e-6, "m": 1e-3, "milli": 1e-3, "": 1}
LITRES = dict.fromkeys(["l", "liter", "litre", "dm3"], 1.0) | dict.fromkeys(["ml", "cm3", "cc"], 1e-3)
LITRES |= {"dl": 0.1, "ul": 1e-6, "mm3": 1e-6, "m3": 1e3}
# In a normalised header: mM, micromolar, mmol, µmol/mL, mol m^-3 and the like.
CONCENTRATION_UNIT = re.compile(
    rf"(?:^|_)({'|'.join(PREFIXES)})"
    rf"(?:mol(?:es?|ar)?(?:_?(?:per_)?({'|'.join(LITRES).replace('3', '_?3')}))?|_?m)(?:_|$)"
)
MASS_UNIT = re.compile(r"(^|_)[mun]?g_(per_)?[mud]?l(_|$)")
CLOCK = re.compile(r"(?:(\d+):)?(\d+):(\d\d?(?:[.,]\d*)?) ?([AP]M)?", re.IGNORECASE)
UNIT_REMEDY = "Name the column time_s, time_min or time_ms by its unit."
PEAK_RANGE_MM = (0.05, 100)


def _read_curves(path: str | Path) -> pd.DataFrame:
    """Return the table, with a row of units below the header made part of the names."""
    table = read_table(path, TIME, exact_text=False)
    cells = table.iloc[0].tolist() if len(table) else []
    units = [normalise(cell) for cell in cells]
    has_unit = any(_get_time_scale(unit) or CONCENTRATION_UNIT.search(unit) for unit in units)
    if has_unit and not any(re.match(r"[-+.,]?\d", cell) for cell in cells):
        names = [normalise(f"{name} {unit}") for name, unit in zip(table.columns, units)]
        return table[1:].set_axis(names, axis=1)
    return table


def _get_time_scale(column: str) -> float | None:
    words = re.sub("^time(?!s_|s$)", "", column).split("_")
    scales = (scale for unit, scale in SECONDS_PER_UNIT.items() for word in words if re.fullmatch(unit, word))
    return next(scales, None)


def _find_column(table: pd.DataFrame, path: str | Path, patterns: list[str], expected: str) -> str:
    """Return the only column, or the only one that matches the first pattern that any does."""
    for pattern in [f"{expected.lower()}$", *patterns, ""]:
        if matches := [name for name in table.columns if re.match(pattern, name)]:
            break
    if len(matches) > 1:  # "Time point" beside "Time (s)"
        indices = [name for name in matches if re.match(FRAME_INDEX, name) and not _get_time_scale(name)]
        matches = [name for name in matches if name not in indices]
    if len(matches) != 1:
        raise InputError(
            f"{path} has the columns {', '.join(table.columns[:12])}. Name the right one {expected}."
        )
    return matches[0]


def _parse_clock_times(table: pd.DataFrame, column: str, path: str | Path) -> np.ndarray:
    """Return seconds from ISO date-times, HH:MM:SS or MM:SS. Only the last keeps its own zero."""
    seconds, has_hours = [], "hh_mm" in column
    for line, cell in table[column].items():
        if match := CLOCK.fullmatch(cell):
            hours, minutes, second = (float((part or "0").replace(",", ".")) for part in match.groups()[:3])
            if not match[1] and ("hh_mm" in column or match[4]) and "ss" not in column:
                hours, minutes, second = minutes, second, 0
            if match[4]:
                hours = hours % 12 + 12 * (match[4].upper() == "PM")
            has_hours |= bool(match[1] or match[4])
            seconds.append(3600 * hours + 60 * minutes + second)
            continue
        try:
            timestamp = datetime.fromisoformat(cell) if ":" in cell else None
        except ValueError:
            timestamp = None
        if timestamp is None:
            raise InputError(
                f"Line {line} of {path}: {column} is {cell[:40]!r}, not MM:SS, HH:MM:SS or an ISO date-time."
            )
        has_hours = True
        seconds.append(timestamp.replace(tzinfo=timestamp.tzinfo or UTC).timestamp())
    times_s = np.array(seconds)
    if has_hours:
        is_duration = times_s[0] < MAX_FRAME_TIME_S and times_s.max() < DAY_S / 2
        return times_s if is_duration else np.round(compute_elapsed_times(times_s % DAY_S), 6)
    # Frames of a minute or two, written as times of day, look like frames of a second or two.
    if times_s[0] > 60 and np.median(np.diff(times_s)) <= 3 and not re.search("ss|sec|_s$", column):
        raise InputError(f"{column} in {path} may be HH:MM or MM:SS. Write HH:MM:SS, or give seconds.")
    return times_s


def _parse_times(table: pd.DataFrame, column: str, path: str | Path, note: Note) -> np.ndarray:
    """Return the increasing times of `column` in seconds."""
    scale = _get_time_scale(column)
    if any(":" in cell for cell in table[column]):
        times_s = _parse_clock_times(table, column, path)
    else:
        times_s = parse_numbers(table, column, path) * (scale or 1)
        if scale is None:
            is_index = re.match(FRAME_INDEX, column) and not re.match(r"frames?_(start|time)", column)
            if is_index or (table.shape[1] == 1 and (np.diff(times_s) == 1).all()):
                raise InputError(f"{column} in {path} holds frame numbers, not times. {UNIT_REMEDY}")
            message = "The table's times have no unit, and were taken as seconds."
            note(Diagnostic("time_unit_assumed", message, ("times", "aif")))
    if (is_not_increasing := np.diff(times_s) <= 0).any():
        raise InputError(
            f"Line {table.index[is_not_increasing.argmax() + 1]} of {path}: the time does not increase. "
            "Sort the rows, and write numbers without thousands separators."
        )
    return times_s


def read_times(
    path: str | Path | np.ndarray, frame_count: int, note: Note = discard_diagnostic
) -> np.ndarray:
    """Read frame times.

    Parameters
    ----------
    path
        A table with one column or row of times, or an array (frames,) of seconds.
    frame_count
        The number of times expected.
    note
        Called with each `Diagnostic`.

    Returns
    -------
    ndarray
        (frame_count,) seconds from the first frame.

    Examples
    --------
    >>> _ = Path("times.csv").write_text("time_min\\n1\\n1.5\\n2.5")
    >>> read_times("times.csv", 3).tolist()
    [0.0, 30.0, 90.0]
    """
    if not isinstance(path, str | Path):
        times_s = validate_times(path)
        if len(times_s) != frame_count:
            raise InputError(
                f"times has {len(times_s)} values, but the scan has {frame_count} frames.", "times"
            )
        return times_s - times_s[0]
    table = _read_curves(path)
    if len(table) == 1:
        table = table.set_axis(["time"]).T.set_axis(table.index.repeat(table.shape[1]))
    column = _find_column(table, path, [TIME], "time_s")
    if len(table) != frame_count:
        raise InputError(
            f"{path} lists {len(table)} times, but the scan has {frame_count} frames. Give one for each."
        )
    times_s = _parse_times(table, column, path, note)
    step_s = np.median(np.diff(times_s))
    if step_s > MAX_FRAME_TIME_S or (step_s < MIN_FRAME_TIME_S and _get_time_scale(column) is None):
        raise InputError(f"{path} puts the frames {step_s:g} s apart. {UNIT_REMEDY}")
    return times_s - times_s[0]


def read_aif(
    path: str | Path | np.ndarray, times_s: np.ndarray, haematocrit: float, note: Note = discard_diagnostic
) -> np.ndarray:
    """Read an input function at the frame times.

    Parameters
    ----------
    path, times_s, haematocrit, note
        As for `read_aif_samples`.

    Returns
    -------
    ndarray
        (frames,) plasma mM.

    Examples
    --------
    >>> _ = Path("aif.csv").write_text("Time (min);Blood (mM)\\n0;0\\n0,5;2\\n1;1")
    >>> read_aif("aif.csv", np.array([0.0, 30, 60]), haematocrit=0.5).tolist()
    [0.0, 4.0, 2.0]
    """
    sample_times_s, plasma = read_aif_samples(path, times_s, haematocrit, note)
    if np.array_equal(sample_times_s, times_s):
        return plasma
    from scipy.interpolate import PchipInterpolator

    values = PchipInterpolator(sample_times_s, plasma)(np.clip(times_s, *sample_times_s[[0, -1]]))
    return np.where(times_s < sample_times_s[0], 0, values)


def read_aif_samples(
    path: str | Path | np.ndarray, times_s: np.ndarray, haematocrit: float, note: Note = discard_diagnostic
) -> tuple[np.ndarray, np.ndarray]:
    """Read an input function on its own time grid.

    Parameters
    ----------
    path
        A table of times and concentrations, or an array of plasma mM at the frames.
    times_s
        (frames,) the scan's times, which the table must cover.
    haematocrit
        Converts a column that is named as blood.
    note
        Called with each `Diagnostic`.

    Returns
    -------
    sample_times_s, plasma : ndarray
        (samples,) seconds from the first frame, and mM.

    Examples
    --------
    >>> _ = Path("aif.csv").write_text("Time (min);Blood (mM)\\n0;0\\n0,5;2\\n1;1")
    >>> read_aif_samples("aif.csv", np.arange(0.0, 61, 10), haematocrit=0.5)
    (array([ 0., 30., 60.]), array([0., 4., 2.]))
    """
    if not isinstance(path, str | Path):
        return times_s, validate_plasma(path, times_s)
    table = _read_curves(path)
    if len(table) < 3:
        raise InputError(
            f"{path} has {len(table)} rows of values. Give time_s and plasma_mM, one sample a row."
        )
    if table.shape[1] == 1 and not re.match(TIME, table.columns[0]) and len(table) == len(times_s):
        return times_s, _parse_plasma(table, path, haematocrit, note)
    if table.shape[1] == 1:
        raise InputError(f"{path} has one column. Give two, named time_s and plasma_mM.")
    is_unnamed_pair = list(table.columns) == ["column_1", "column_2"]
    column = "column_1" if is_unnamed_pair else _find_column(table, path, [TIME], "time_s")
    sample_times_s = _parse_times(table, column, path, note)
    plasma = _parse_plasma(table.drop(columns=column), path, haematocrit, note)
    step_s, duration_s = np.median(np.diff(times_s)), times_s[-1] - times_s[0]
    # One row for each frame, whatever the clock read at the first.
    if len(sample_times_s) == len(times_s) and np.ptp(sample_times_s - times_s) < 0.02 * step_s:
        return times_s, plasma
    starts_late = sample_times_s[0] > times_s[0] + step_s and plasma[0] > 0.1 * plasma.max()
    ends_early = sample_times_s[-1] < times_s[-1] - max(1.5 * step_s, 0.02 * duration_s)
    peak_s = sample_times_s[plasma.argmax()]
    if starts_late or ends_early or not times_s[0] <= peak_s <= times_s[-1]:
        raise InputError(
            f"{path} runs from {sample_times_s[0]:g} to {sample_times_s[-1]:g} s and peaks at {peak_s:g} s, "
            f"but the scan lasts {duration_s:g} s. Cover the scan and count from its first frame. "
            f"{UNIT_REMEDY}"
        )
    message = "The input function is on another time grid, and was interpolated with the first frame at 0 s."
    note(Diagnostic("aif_interpolated", message, ("aif",)))
    return sample_times_s, plasma


def _parse_plasma(table: pd.DataFrame, path: str | Path, haematocrit: float, note: Note) -> np.ndarray:
    column = _find_column(table, path, [PLASMA, BLOOD, ANY_CURVE], "plasma_mM")
    if MASS_UNIT.search(column):
        raise InputError(f"{column} in {path} is a mass concentration. Convert it to mM.")
    values = parse_numbers(table, column, path)
    if unit := CONCENTRATION_UNIT.search(column):
        values *= 1000 * PREFIXES[unit[1]] / LITRES[(unit[2] or "l").replace("_", "")]
    if not PEAK_RANGE_MM[0] <= values.max() <= PEAK_RANGE_MM[1]:
        raise InputError(
            f"The curve in {path} peaks at {values.max():.4g} mM, which is no arterial concentration. "
            "Convert signal to mM, or name the column by its unit, such as plasma_uM."
        )
    if re.match(PLASMA, column):
        return values
    if re.match(BLOOD, column):
        message = f"The table holds blood, which was converted to plasma at haematocrit {haematocrit:g}."
        note(Diagnostic("aif_converted_to_plasma", message, ("haematocrit",), "info"))
        return values / (1 - haematocrit)
    message = "The table's curve was taken as plasma. If it is whole blood, name the column blood_mM."
    note(Diagnostic("aif_assumed_plasma", message, ("aif",)))
    return values
