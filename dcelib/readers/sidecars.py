"""The timing, TR and flip angle stated beside an image, in a BIDS or dcm2niix .json or a Madym .xtr."""

import glob
import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dcelib._utils.files import read_small_file, translate_read_errors
from dcelib.errors import Diagnostic, InputError
from dcelib.readers.stack import HeaderField, Note, ReadRequest, Stack, discard_diagnostic
from dcelib.readers.timing import (
    DAY_S,
    MIN_FRAME_TIME_S,
    TIMING_SETTINGS,
    assess_header_step,
    assess_times,
    parse_time_of_day,
)

LIST_FIELDS = ("FlipAngle", "RepetitionTimeExcitation", "EchoTime", "VolumeTiming", "FrameTimesStart")
SCALAR_FIELDS = (
    "RepetitionTime",
    "SeriesNumber",
    "EchoNumber",
    "AcquisitionDuration",
    "TriggerDelayTime",
    "PhilipsRescaleSlope",
    "PhilipsScaleSlope",
)
# A series that dcm2niix cut at midnight appears to end less than one true frame time before it.
MAX_MIDNIGHT_GAP_S = 180
MAX_DURATION_ERROR = 0.25  # allows for dummy scans and dead time
BIDS_DEPTH = 4  # data type, session, subject and root


def strip_extensions(path: Path) -> str:
    """Return the file name without its format's and its compression's extension."""
    return re.sub(r"(?<=.)\.[^.]+(\.(gz|bz2|zst))?$", "", path.name, count=1, flags=re.IGNORECASE)


def get_stem(path: str | Path) -> str:
    """Return the file name without extensions such as .nii.gz or .seg.nrrd."""
    return re.sub(r"\.(seg|seq)$", "", strip_extensions(Path(path)))


def list_sidecars(image: Path) -> list[Path]:
    """Return the sidecars of `image`, each overriding the earlier ones. In BIDS it inherits from above."""
    stem = strip_extensions(image)
    own = [path for suffix in (".json", ".xtr") if (path := image.with_name(stem + suffix)).is_file()][:1]
    parents = image.absolute().parents[:BIDS_DEPTH] if stem.startswith("sub-") else ()
    root = next((each for each in parents if (each / "dataset_description.json").is_file()), None)
    *entities, suffix = stem.split("_")
    inherited = [
        path
        for directory in reversed(parents)
        if root and directory.is_relative_to(root)
        for path in sorted(directory.glob(f"*{glob.escape(suffix)}.json"), key=lambda path: len(path.name))
        if path.stem != stem and {*path.stem.split("_")} <= {*entities, suffix}
    ]
    return inherited + own


def read_sidecar(image: Path) -> dict[str, Any]:
    """Return the fields of the sidecars of `image`, if any, under their BIDS names and in BIDS units."""
    return {key: value for path in list_sidecars(image) for key, value in _parse_sidecar(path).items()}


def _parse_sidecar(path: Path) -> dict[str, Any]:
    content = read_small_file(path)
    with translate_read_errors(path, "a sidecar"):
        if path.suffix == ".xtr":
            return _parse_xtr(content.decode("latin-1"))
        # Only numbers and ASCII keywords are used, so a wrongly encoded name does no harm.
        fields = json.loads(content.decode(json.detect_encoding(content), "replace"))
    if not isinstance(fields, dict):
        raise InputError(f"{path} is not a sidecar in BIDS form: it must hold one JSON object.")
    fields = {key: value for key, value in fields.items() if value not in (None, "", "n/a", [])}
    for key in fields.keys() & {*LIST_FIELDS, *SCALAR_FIELDS}:
        try:
            fields[key] = np.array(fields[key], float).ravel() if key in LIST_FIELDS else float(fields[key])
        except TypeError, ValueError:
            raise InputError(f"{key} in the sidecar {path} must be a number, in BIDS units.") from None
    return fields


def _parse_xtr(text: str) -> dict[str, Any]:
    # Both layouts give a name and then numbers, of which the last is the value.
    lines = re.findall(r"^([a-z ]+):?\s(?:.*\s)?([\d.]+)[ \t\r]*$", text.lower(), re.MULTILINE)
    values = {name.replace(" ", ""): float(number) for name, number in lines}
    fields: dict[str, Any] = {}
    if values.get("flipangle"):
        fields["FlipAngle"] = np.array([values["flipangle"]])
    if values.get("tr"):
        fields["RepetitionTimeExcitation"] = np.array([values["tr"] / 1000])
    if "timestamp" in values:
        fields["AcquisitionTime"] = f"{values['timestamp']:013.6f}"
    return fields


def get_start_time(fields: dict[str, Any]) -> float:
    """Return the time of day of the first volume in seconds, or NaN."""
    text = fields.get("AcquisitionTime") or str(fields.get("AcquisitionDateTime", "")).partition("T")[2]
    return parse_time_of_day(re.split("[-+Z]", str(text))[0])


def get_acquisition_metadata(fields: dict[str, Any], volume_count: int, note: Note) -> dict[str, HeaderField]:
    """Return the flip angle and TR that the sidecar's `fields` state for each volume."""
    metadata = {}
    if len(fields.get("FlipAngle", ())) in (1, volume_count):
        metadata["flip"] = HeaderField(
            np.resize(fields["FlipAngle"], volume_count), "the sidecar's flip angle"
        )
    if "RepetitionTimeExcitation" in fields:
        tr = np.resize(fields["RepetitionTimeExcitation"], volume_count)
        if is_milliseconds := tr[0] >= MIN_FRAME_TIME_S:
            message = f"The sidecar's RepetitionTimeExcitation of {tr[0]:g} was taken as ms, not seconds."
            note(Diagnostic("tr_in_milliseconds", message, ("tr_ms",)))
        metadata["tr_ms"] = HeaderField(tr if is_milliseconds else 1000 * tr, "the sidecar's excitation TR")
    elif 0 < (tr_s := fields.get("RepetitionTime", 0)) < MIN_FRAME_TIME_S:
        metadata["tr_ms"] = HeaderField(np.full(volume_count, 1000 * tr_s), "the sidecar's RepetitionTime")
    return metadata


def apply_sidecar(
    path: Path | None, stack: Stack, step: float, unit: str, request: ReadRequest, is_truncated: bool
) -> Stack:
    """Return `stack` with what its sidecar and its header's time `step`, in `unit`, add to its metadata.

    With `is_truncated`, the sidecar may list a last frame that the stack lacks.
    """
    fields = read_sidecar(path) if path else {}
    for key in fields.keys() & LIST_FIELDS if is_truncated else ():
        fields[key] = fields[key][: stack.volume_count]
    note = discard_diagnostic if request.purpose == "map" else request.note
    metadata = stack.metadata | get_acquisition_metadata(fields, stack.volume_count, note)
    stack = replace(
        stack, metadata=metadata, header={**stack.header, **fields}, start_s=get_start_time(fields)
    )
    if request.purpose == "series" and stack.volume_count > 1 and stack.get_values("times_s") is None:
        times = _get_frame_times(stack, step, unit, note)
        metadata["times_s"] = metadata.get("times_s", times) if times.values is None else times
    gain = fields.get("PhilipsRescaleSlope", 0) * fields.get("PhilipsScaleSlope", 0)
    if request.purpose != "map" and gain > 0 and fields.get("UsePhilipsFloatNotDisplayScaling") == 0:
        return replace(stack, data=np.divide(stack.data, gain, dtype=np.float32))
    return stack


def _get_frame_times(stack: Stack, step: float, unit: str, note: Note) -> HeaderField:
    fields, frame_count = stack.header, stack.volume_count
    for key in ("VolumeTiming", "FrameTimesStart"):
        if key in fields:
            return assess_times(fields[key], frame_count, f"the sidecar's {key}")
    tr_ms = None if (values := stack.get_values("tr_ms")) is None else values[0]
    interval_s = fields.get("RepetitionTime", 0)
    if interval_s < MIN_FRAME_TIME_S or interval_s in fields.get("RepetitionTimeExcitation", ()):
        times = assess_header_step(step, unit, frame_count, tr_ms, note)
    else:
        source = f"the sidecar's RepetitionTime of {interval_s:g} s"
        header = assess_header_step(step, unit, frame_count, tr_ms, discard_diagnostic)
        if header.values is not None and not np.isclose(header.values[1], interval_s, rtol=0.01):
            return HeaderField(None, f"{source} disagrees with {header.source}")
        if header.values is None and tr_ms is None:
            message = f"Frames are timed by {source}. If that is the TR in ms, give the frame time."
            note(Diagnostic("frame_time_uncertain", message, TIMING_SETTINGS))
        times = assess_times(np.arange(frame_count) * interval_s, frame_count, source)
    if times.values is None:
        return times
    duration_s = times.values[-1]
    if -1 < DAY_S - stack.start_s - duration_s < min(duration_s, MAX_MIDNIGHT_GAP_S):
        return HeaderField(
            None,
            f"{times.source} ends the scan just before midnight, which is what dcm2niix writes for a scan "
            "that crosses midnight",
        )
    # Makers state the duration of either one frame or the whole scan.
    stated_s = fields.get("AcquisitionDuration", np.nan)
    step_s = times.values[1]
    if min(abs(stated_s / step_s - 1), abs(stated_s / (duration_s + step_s) - 1)) > MAX_DURATION_ERROR:
        message = (
            f"Frames are timed by {times.source}, but the sidecar's AcquisitionDuration of {stated_s:g} s "
            "fits neither one frame nor all of them. Check the frame time."
        )
        note(Diagnostic("frame_time_uncertain", message, TIMING_SETTINGS))
    elif fields.get("ConversionSoftware") == "dcm2niix":
        message = (
            f"Frames are timed by {times.source}, which dcm2niix derives as a mean. If the frames are "
            "uneven or the scan has a pause, give the DICOM files or a table of times."
        )
        note(Diagnostic("frame_time_is_mean", message, TIMING_SETTINGS))
    return times
