"""The protocol values that headers state, checked and named as `Study.stated` holds them."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from dcelib import agents
from dcelib.errors import Diagnostic, InputError
from dcelib.readers.stack import HeaderField, Note, Stack
from dcelib.readers.timing import parse_time_of_day, subtract_times_of_day
from dcelib.settings import Settings

GAUSS_PER_TESLA, MIN_GAUSS = 10_000, 100  # some scanners state the field in gauss
# By name: the header values that show that a sequence is not a plain spoiled gradient echo.
SEQUENCES = {
    "echo_planar": {"ScanningSequence": "EP", "EchoPlanarPulseSequence": "YES"},
    "inversion_recovery": {"ScanningSequence": "IR"},
    "saturation_recovery": {"SaturationRecovery": "YES"},
    "spin_echo": {"ScanningSequence": "SE", "EchoPulseSequence": "SPIN"},
    "steady_state": {"SteadyStatePulseSequence": "FREE_PRECESSION"},
}


def get_common_value(stack: Stack, name: str, note: Note) -> float | None:
    """Return the value of the setting `name` that all volumes state alike, if it is in range."""
    values, source = stack.metadata.get(name, HeaderField(None, ""))
    if values is None or not np.isfinite(values).all():
        return None
    if np.ptp(values) > 0.01 * values.max():
        cause = f"varies between the volumes, from {values.min():g} to {values.max():g}"
    elif (value := _validate_setting(name, round(float(values[0]), 6))) is None:
        cause = f"is {values[0]:g}, which does not suit a spoiled gradient-echo scan"
    else:
        return value
    note(Diagnostic("stated_value_ignored", f"Not used: {source} {cause}.", (name,)))
    return None


def _validate_setting(name: str, value: float) -> float | None:
    try:
        return getattr(Settings(**{name: value}), name)
    except InputError:
        return None


def _get_number(header: Mapping[str, Any], keyword: str) -> float:
    try:
        return float(header.get(keyword, "nan"))
    except TypeError, ValueError:
        return np.nan


def _has_word(header: Mapping[str, Any], keyword: str, word: str) -> bool:
    return bool(re.search(f"(?<![A-Z]){word}(?![A-Z])", str(header.get(keyword, "")).upper()))


def collect_stated_values(stack: Stack, note: Note) -> dict[str, tuple[Any, str]]:
    """Return each stated value and its source. No header text is copied, since it may name the patient."""
    header, stated = stack.header, dict[str, tuple[Any, str]]()
    for name in ("tr_ms", "flip"):
        if (value := get_common_value(stack, name, note)) is not None:
            stated[name] = value, stack.metadata[name].source
    if (strength := _get_number(header, "MagneticFieldStrength")) > MIN_GAUSS:
        strength /= GAUSS_PER_TESLA
    if tesla := _validate_setting("field_strength", strength):
        stated["field_strength"] = tesla, "the header's field strength"

    names = (str(header.get(keyword, "")) for keyword in ("ContrastBolusAgent", "ContrastBolusIngredient"))
    if agent := agents.identify_agent(" ".join(names)):
        stated["agent"] = agent, "the header's ContrastBolusAgent"
    ml_per_kg = _get_number(header, "ContrastBolusVolume") / (_get_number(header, "PatientWeight") or np.nan)
    if ml_per_kg > 0:
        source = "the header's ContrastBolusVolume and PatientWeight"
        stated["contrast_ml_per_kg"] = round(ml_per_kg, 4), source
    clock_s = parse_time_of_day(str(header.get("ContrastBolusStartTime")))
    injection_s = subtract_times_of_day(clock_s, stack.start_s)
    if (times_s := stack.get_values("times_s")) is not None and 0 < injection_s < times_s[-1]:
        stated["injection_time_s"] = round(injection_s, 3), "the header's ContrastBolusStartTime"

    for name, marks in SEQUENCES.items():
        # Some makers mark a gradient echo with a fat-selective inversion as both GR and IR.
        is_also_gradient_echo = name != "echo_planar" and _has_word(header, "ScanningSequence", "GR")
        for keyword, word in marks.items():
            is_overruled = keyword == "ScanningSequence" and is_also_gradient_echo
            if _has_word(header, keyword, word) and not is_overruled:
                stated.setdefault("sequence", (name, f"the header's {keyword}"))
    if _has_word(header, "ScanOptions", "S?FS") or _has_word(header, "SpectrallySelectedSuppression", "FAT"):
        stated["fat_suppressed"] = True, "the header"
    if header.get("MRAcquisitionType") == "2D":
        stated["acquisition_type"] = "2D", "the header"
    return stated
