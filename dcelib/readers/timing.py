"""Times of day, and which of the frame times that files offer are credible."""

import re

import numpy as np

from dcelib.errors import Diagnostic, InputError
from dcelib.readers.stack import HeaderField, Note

DAY_S = 86_400
# Anything shorter is the sequence's TR; anything longer is in milliseconds.
MIN_FRAME_TIME_S, MAX_FRAME_TIME_S = 0.5, 600
SECONDS_PER_UNIT = {"sec": 1.0, "msec": 1e-3, "usec": 1e-6, "min": 60.0}
# A step of exactly 1 s is a converter's default, unless it makes the series as long as a short DCE scan.
MIN_ONE_SECOND_FRAME_COUNT = 120
TIMING_SETTINGS = ("frame_time", "times")
_CLOCK = re.compile(r"(\d\d?):(\d\d?):(\d\d?(?:\.\d*)?)|(\d\d?)(\d\d)(\d\d(?:\.\d*)?)")


def parse_time_of_day(text: str) -> float:
    """Return the seconds since midnight of HH:MM:SS.f or HHMMSS.f, and NaN for anything else."""
    if not (match := _CLOCK.fullmatch(text.strip())):
        return np.nan
    hours, minutes, seconds = (float(part) for part in match.groups() if part)
    return 3600 * hours + 60 * minutes + seconds


def compute_elapsed_times(clock_s: np.ndarray) -> np.ndarray:
    """Return times of day, in any order, as seconds since the first, which follows the longest gap."""
    ordered = np.sort(clock_s, axis=None)
    gaps = np.diff(ordered, prepend=ordered[-1] - DAY_S)
    return (clock_s - ordered[gaps.argmax()]) % DAY_S


def subtract_times_of_day(later_s: float, earlier_s: float) -> float:
    """Return the signed difference of two times of day that lie within 12 hours."""
    return (later_s - earlier_s + DAY_S / 2) % DAY_S - DAY_S / 2


def assess_times(times_s: np.ndarray, frame_count: int, source: str) -> HeaderField:
    """Return the times from the first frame, or why they cannot be those of `frame_count` frames."""
    if times_s.shape != (frame_count,):
        return HeaderField(None, f"{source} lists {times_s.size} times for {frame_count} frames")
    steps = np.diff(times_s)
    if not (steps > 0).all():
        return HeaderField(None, f"{source} does not increase from frame {np.argmin(steps > 0)} to the next")
    if frame_count > 1 and not MIN_FRAME_TIME_S <= round(np.median(steps), 6) <= MAX_FRAME_TIME_S:
        return HeaderField(
            None, f"{source} puts the frames {np.median(steps):g} s apart, which is not credible"
        )
    return HeaderField(np.round(times_s - times_s[0], 6), source)


def check_not_interleaved(subject: str, times_s: np.ndarray) -> None:
    """Raise `InputError` if volumes come in simultaneous groups, as unlabelled echoes or Dixon images do."""
    ordered = np.sort(times_s)
    starts = np.flatnonzero(np.diff(ordered, prepend=-np.inf) >= MIN_FRAME_TIME_S / 2)
    sizes = np.diff(starts, append=len(ordered))
    # Fast frames share a time too, on a clock of whole seconds.
    if len(starts) > 1 and sizes.min() > 1 and np.diff(ordered[starts]).min() > 1:
        raise InputError(
            f"{subject} has {sizes.min()} volumes at each time, such as echoes or fat and water images, and "
            "the headers do not tell them apart. Give a directory with only one kind."
        )


def assess_header_step(
    step: float, unit: str, frame_count: int, tr_ms: float | None, note: Note
) -> HeaderField:
    """Return frame times from an image header's fourth spacing, where converters also write TR or 1."""
    has_unit = unit in SECONDS_PER_UNIT
    source = f"the header's time step of {step:g} " + (unit if has_unit else "with no unit")
    step_s = step * SECONDS_PER_UNIT.get(unit, 1)
    if not step > 0:
        return HeaderField(None, "the header holds no time step")
    if step == 1 and (unit != "sec" or frame_count < MIN_ONE_SECOND_FRAME_COUNT):
        return HeaderField(None, f"{source} is what converters write by default")
    if step_s < MIN_FRAME_TIME_S:
        return HeaderField(None, f"{source} is too short for a frame, and is probably the sequence's TR")
    if step > MAX_FRAME_TIME_S and step_s == step:
        step_s, source = step / 1000, f"{source}, taken as milliseconds"
    elif not has_unit and (tr_ms is None or np.isclose(step, tr_ms, rtol=1e-3)):
        return HeaderField(None, f"{source} may be seconds or the sequence's TR in ms")
    times = assess_times(np.arange(frame_count) * step_s, frame_count, source)
    if times.values is not None and (not has_unit or (unit == "sec" and (step == 1 or step_s != step))):
        message = f"Frames are {step_s:g} s apart by {source}. If that is wrong, give the frame time."
        note(Diagnostic("frame_time_uncertain", message, TIMING_SETTINGS))
    return times
