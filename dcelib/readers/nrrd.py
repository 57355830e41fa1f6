"""NRRD, with the multivolume, sequence and segmentation fields of 3D Slicer."""

import io
import re
from pathlib import Path
from typing import Any

import nrrd
import numpy as np

from dcelib._utils.files import MAX_TEXT_BYTES, DamagedFileError, translate_read_errors
from dcelib.errors import InputError
from dcelib.readers.raw import read_voxels
from dcelib.readers.sidecars import apply_sidecar
from dcelib.readers.stack import (
    HeaderField,
    ReadRequest,
    Segment,
    Stack,
    check_size,
    create_colour_error,
    reshape_to_volumes,
)
from dcelib.readers.timing import (
    MIN_ONE_SECOND_FRAME_COUNT,
    SECONDS_PER_UNIT,
    assess_times,
    compute_elapsed_times,
)

ENCODINGS = {"raw": "raw", "gz": "gzip", "gzip": "gzip", "bz2": "bzip2", "bzip2": "bzip2"}
TEXT_ENCODINGS = ("ascii", "text", "txt")
SPATIAL_KINDS = ("domain", "space", "none", "???")
MM_PER_UNIT = {"m": 1000, "cm": 10, "mm": 1, "": 1, "um": 1e-3, "µm": 1e-3, "micron": 1e-3, "microns": 1e-3}
TIME_UNITS = {"s": "sec", "sec": "sec", "second": "sec", "seconds": "sec", "ms": "msec", "msec": "msec"}
# Slicer gives the values of these DICOM tags in ms, whether or not it writes the unit.
MILLISECOND_INDICES = ("triggertime", "acquisitiontime", "seriestime", "contenttime")
# The keys of Slicer, dcm2niix and ITK for each entry.
METADATA_KEYS = {
    "flip": ("MultiVolume.DICOM.FlipAngle", "DICOM_0018_1314_FlipAngle", "0018|1314"),
    "tr_ms": ("MultiVolume.DICOM.RepetitionTime", "DICOM_0018_0080_RepetitionTime", "0018|0080"),
}


def _read_header(path: Path) -> tuple[dict[str, Any], dict[str, str], int]:
    """Return the standard fields, the key-value pairs and the header's length in bytes."""
    lines, pairs = list[str](), {}
    with translate_read_errors(path, "an NRRD image"), path.open("rb") as stream:
        while (line := stream.readline(MAX_TEXT_BYTES).rstrip()) and stream.tell() < MAX_TEXT_BYTES:
            # pynrrd takes Slicer's "space:=" for a second "space:" field, and drops non-ASCII letters.
            text = line.decode(errors="replace")
            if pair := re.fullmatch(r"((?:(?!: ).)*?):=(.*)", text):
                pairs[pair[1]] = pair[2].strip()
            elif not (lines and re.match(r"data ?file: LIST", lines[-1])):
                lines.append(text)
        fields = nrrd.read_header(lines or [""])
        if not {"sizes", "type", "encoding"} <= fields.keys():
            raise DamagedFileError(path, "an NRRD image")
        return fields, pairs, stream.tell()


def list_data_files(path: Path) -> list[Path]:
    """Return the file that a detached header refers to."""
    fields, _, _ = _read_header(path)
    return [path.parent / fields[key] for key in ("datafile", "data file") if key in fields]


def read_nrrd(path: Path, request: ReadRequest) -> Stack:
    fields, pairs, header_size = _read_header(path)
    sizes = fields["sizes"]
    kinds = [kind.lower() for kind in fields.get("kinds", ["domain"] * len(sizes))]
    if any("color" in kind for kind in kinds):
        raise create_colour_error(path)
    spacings = np.abs(fields.get("spacings", np.full(len(sizes), np.nan)))
    directions = np.nan_to_num(np.asarray(fields.get("space directions", np.diag(np.ones(len(sizes))))))
    units = fields.get("units", [""] * len(sizes))
    if not len(sizes) == len(kinds) == len(spacings) == len(directions) == len(units):
        raise DamagedFileError(path, "an NRRD image")
    has_directions = "space directions" in fields
    spatial_axes = [
        axis
        for axis, kind in enumerate(kinds)
        if kind in SPATIAL_KINDS
        and directions[axis, : 3 if has_directions else None].any()
        and units[axis] not in TIME_UNITS
        and not (np.isnan(spacings[axis]) and np.isfinite(spacings).sum() >= 3)
    ][:3]
    other_axes = [axis for axis in range(len(sizes)) if axis not in spatial_axes]
    shape = (*(*sizes[spatial_axes], 1, 1, 1)[:3], *sizes[other_axes])
    check_size(path, shape)
    data = _read_data(path, fields, header_size, request, other_axes == [3])
    if "complex" in kinds:
        data = np.linalg.norm(data, axis=kinds.index("complex"), keepdims=True).astype(np.float32)
    data = data.transpose(spatial_axes + other_axes)
    data = reshape_to_volumes(path, np.expand_dims(data, tuple(range(len(spatial_axes), 3))))

    affine, spatial_count = np.eye(4), len(spatial_axes)
    space = fields.get("space", "LPS").upper()  # ITK names no space for 2-D and 4-D images, and means LPS
    sides = "".join(word[:1] for word in space.split("-")) if "-" in space else space
    is_anatomical = bool(re.match("[LR][AP][SI]", sides))
    if has_directions:
        row_count = min(directions.shape[1], 3)
        affine[:row_count, :spatial_count] = directions[spatial_axes, :row_count].T
        affine[:row_count, 3] = np.nan_to_num(fields.get("space origin", np.zeros(3))[:row_count])
        for row, unit in enumerate(fields.get("space units", [])[:row_count]):
            affine[row] *= _get_length_scale(path, unit)
        if spatial_count == 2:
            normal = np.cross(affine[:3, 0], affine[:3, 1])
            affine[:3, 2] = normal / (np.linalg.norm(normal) or 1)
        if is_anatomical:
            affine[:3] *= [[-1 if side in "LPI" else 1] for side in sides[:3]]
    else:
        for column, axis in enumerate(spatial_axes):
            scale = _get_length_scale(path, units[axis])
            affine[column, column] = (np.nan_to_num(spacings[axis]) or 1) * scale
    if not np.linalg.det(affine):
        raise DamagedFileError(path, "an NRRD image")

    step, unit, metadata = 0.0, "", {}
    with translate_read_errors(path, "an NRRD image"):
        for name, keys in METADATA_KEYS.items():
            if key := next((key for key in keys if re.fullmatch(r"[\d.]+", pairs.get(key, ""))), None):
                metadata[name] = HeaderField(np.full(data.shape[3], float(pairs[key])), f"the header's {key}")
        segments = _parse_segments(pairs)
    if other_axes:
        axis = max(other_axes, key=lambda axis: (kinds[axis] != "complex", sizes[axis]))
        step, unit = spacings[axis], units[axis]
        if has_directions and directions.shape[1] > 3:
            step, unit = directions[axis, 3], [*fields.get("space units", [])[3:], unit][0]
        label = [*fields.get("labels", [])[axis:], ""][0]
        metadata |= _get_index_metadata(pairs, axis, label, units[axis], int(sizes[axis]), data.shape[3])
    oriented = has_directions and is_anatomical and directions.shape[1] > 2
    stack = Stack(data, affine, oriented, metadata, segments=segments)
    if unit == "min":
        step, unit = 60 * step, "s"
    is_truncated = data.size < sizes.prod()
    return apply_sidecar(path, stack, float(step), TIME_UNITS.get(unit, ""), request, is_truncated)


def _get_length_scale(path: Path, unit: str) -> float:
    name = re.sub("met(er|re)s?$", "m", unit.lower()).replace("milli", "m").replace("centi", "c")
    name = name.replace("microm", "um").replace("μ", "u")
    if name not in MM_PER_UNIT:
        raise InputError(f"{path} gives lengths in an unsupported unit. Save it in mm, cm, m or um.")
    return MM_PER_UNIT[name]


def _read_data(
    path: Path, fields: dict[str, Any], header_size: int, request: ReadRequest, is_time_last: bool
) -> np.ndarray:
    encoding, data_file = fields["encoding"].lower(), fields.get("datafile", fields.get("data file"))
    if encoding not in (*ENCODINGS, *TEXT_ENCODINGS) or re.match(r"LIST|.*%\d*d\S* -?\d", data_file or ""):
        raise InputError(
            f"{path} is hex-encoded or has a list of data files, which is not supported. Save it as one file."
        )
    file, offset = (path.parent / data_file, 0) if data_file else (path, header_size)
    with translate_read_errors(file, "an NRRD image"), file.open("rb") as stream:
        stream.seek(offset)
        if encoding in TEXT_ENCODINGS:
            return nrrd.read_data(fields, stream, str(path))
        for _ in range(min(fields.get("lineskip", fields.get("line skip", 0)), MAX_TEXT_BYTES)):
            stream.readline()
        offset = stream.tell()
        # pynrrd's table of types is private, so one sample is decoded instead.
        sample = {"dimension": 1, "sizes": np.array([1]), "encoding": "raw", "type": fields["type"]}
        sample["endian"] = fields.get("endian", "little")
        dtype = nrrd.read_data(sample, io.BytesIO(bytes(8))).dtype
    return read_voxels(
        file,
        fields["sizes"],
        dtype,
        request,
        encoding=ENCODINGS[encoding],
        offset=offset,
        skip=fields.get("byteskip", fields.get("byte skip", 0)),
        is_time_last=is_time_last,
    )


def _get_index_metadata(
    pairs: dict[str, str], axis: int, label: str, unit: str, stated_count: int, volume_count: int
) -> dict[str, HeaderField]:
    """Return the frame times or flip angles that index a Slicer multivolume or sequence."""
    key = "MultiVolume.FrameLabels"
    if key in pairs:
        label = pairs.get("MultiVolume.FrameIdentifyingDICOMTagName", "")
        unit = pairs.get("MultiVolume.FrameIdentifyingDICOMTagUnits", "")
    elif (key := f"axis {axis} index values") not in pairs:
        return {}
    source, label = f"the header's {key}", label.lower()
    try:
        values = np.array(pairs[key].replace(",", " ").split(), float)
    except ValueError:
        return {"times_s": HeaderField(None, f"{source} are not numbers")}
    if len(values) == stated_count:
        values = values[:volume_count]
    if label == "flipangle" and len(values) == volume_count:
        return {"flip": HeaderField(values, source)}
    unit = TIME_UNITS.get(unit.lower(), unit.lower())
    if not unit and not (np.diff(values) == 1).all():  # 0, 1, 2 are Slicer's default indices
        unit = "msec" if label in MILLISECOND_INDICES else "sec" if label == "time" else ""
    is_default = unit == "sec" and (np.diff(values) == 1).all() and volume_count < MIN_ONE_SECOND_FRAME_COUNT
    is_time = unit in SECONDS_PER_UNIT and label not in ("echotime", "repetitiontime")
    if not is_time or is_default or not len(values):
        return {"times_s": HeaderField(None, f"{source} are not frame times")}
    elapsed_s = compute_elapsed_times(values * SECONDS_PER_UNIT[unit])
    return {"times_s": assess_times(elapsed_s, volume_count, source)}


def _parse_segments(pairs: dict[str, str]) -> tuple[Segment, ...]:
    segments = []
    for index in sorted({int(match[1]) for key in pairs if (match := re.match(r"Segment(\d+)_", key))}):
        name, value = pairs.get(f"Segment{index}_Name", ""), pairs.get(f"Segment{index}_LabelValue")
        # Before Slicer 4.11 each segment had a binary layer of its own, and no label value.
        layer = int(pairs.get(f"Segment{index}_Layer", index if value is None else 0))
        segments.append(Segment(index + 1 if value is None else int(value), name, layer, int(value or 1)))
    return tuple(segments)
