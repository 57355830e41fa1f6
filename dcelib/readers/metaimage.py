"""ITK's MetaImage: a .mha file, or a .mhd header with a data file."""

import math
import re
from pathlib import Path

import numpy as np

from dcelib._utils.files import MAX_TEXT_BYTES, DamagedFileError, translate_read_errors
from dcelib.errors import InputError
from dcelib.readers.raw import read_voxels
from dcelib.readers.sidecars import apply_sidecar
from dcelib.readers.stack import LPS_TO_RAS, ReadRequest, Stack, check_size, reshape_to_volumes

# MetaIO's LONG has 4 bytes on every platform.
SIGNED_TYPES = {"CHAR": "i1", "SHORT": "i2", "INT": "i4", "LONG": "i4", "LONG_LONG": "i8"}
ELEMENT_TYPES = (
    {f"MET_{name}": code for name, code in SIGNED_TYPES.items()}
    | {f"MET_U{name}": code.replace("i", "u") for name, code in SIGNED_TYPES.items()}
    | {"MET_FLOAT": "f4", "MET_DOUBLE": "f8"}
)


def _read_header(path: Path) -> tuple[dict[str, str], Path, int]:
    """Return the fields, the data file and the offset of the voxels in it."""
    fields: dict[str, str] = {}
    with translate_read_errors(path), path.open("rb") as stream:
        while "ElementDataFile" not in fields:  # always the last field
            if not (line := stream.readline(MAX_TEXT_BYTES)) or stream.tell() >= MAX_TEXT_BYTES:
                raise DamagedFileError(path, "a MetaImage")
            key, _, value = line.decode(errors="surrogateescape").partition("=")
            fields[key.strip()] = value.strip()
        name = fields["ElementDataFile"]
        return (fields, path, stream.tell()) if name.upper() == "LOCAL" else (fields, path.parent / name, 0)


def list_data_files(path: Path) -> list[Path]:
    """Return the file that holds the voxels."""
    return [_read_header(path)[1]]


def read_metaimage(path: Path, request: ReadRequest) -> Stack:
    fields, data_file, offset = _read_header(path)

    def get_numbers(*keys: str, default: object = ()) -> np.ndarray:
        return np.array(next((fields[key].split() for key in keys if key in fields), default), float)

    def is_true(key: str, default: str = "False") -> bool:
        return fields.get(key, default).lower() in ("true", "1")

    is_list = re.match(r"LIST|.*%\d*d", fields["ElementDataFile"])
    if is_list or not is_true("BinaryData", "True") or fields.get("ElementType") not in ELEMENT_TYPES:
        raise InputError(
            f"{path} has text data, a list of data files or an element type that is not supported. Save it "
            "as one binary .mha file."
        )
    with translate_read_errors(path, "a MetaImage"):
        sizes = [int(size) for size in fields.get("DimSize", "").split()]
        axis_count = len(sizes)
        spacings = get_numbers("ElementSpacing", "ElementSize", default=np.ones(axis_count))
        origin = get_numbers("Offset", "Position", "Origin", default=np.zeros(axis_count)).reshape(axis_count)
        directions = get_numbers("TransformMatrix", "Rotation", "Orientation", default=np.eye(axis_count))
        steps = directions.reshape(axis_count, axis_count).T * spacings
        channel_count = int(fields.get("ElementNumberOfChannels", 1))
        skip = int(fields.get("HeaderSize", 0))
    check_size(path, (*(*sizes, 1, 1)[: max(axis_count, 3)], channel_count) if sizes else ())
    is_big_endian = is_true("BinaryDataByteOrderMSB") or is_true("ElementByteOrderMSB")
    dtype = np.dtype("<>"[is_big_endian] + ELEMENT_TYPES[fields["ElementType"]])
    data = read_voxels(
        data_file,
        sizes if channel_count == 1 else [channel_count, *sizes],
        dtype,
        request,
        encoding="zlib" if is_true("CompressedData") else "raw",
        offset=offset + max(skip, 0),
        skip=min(skip, 0),
        is_time_last=channel_count == 1,
    )
    if channel_count > 1:  # ITK stores a series as a vector image too
        data = np.expand_dims(np.moveaxis(data, 0, -1), tuple(range(axis_count, 3)))
    affine, count = np.eye(4), min(axis_count, 3)
    affine[:count, :count], affine[:count, 3] = steps[:count, :count], origin[:count]
    if not (np.isfinite(affine).all() and np.linalg.det(affine)):
        raise DamagedFileError(path, "a MetaImage")
    oriented = axis_count > 2 and bool(fields.keys() & {"TransformMatrix", "Rotation", "Orientation"})
    stack = Stack(reshape_to_volumes(path, data), LPS_TO_RAS @ affine, oriented)
    step = float(steps[3, 3]) if axis_count > 3 else 0
    return apply_sidecar(path, stack, step, "", request, data.size < math.prod(sizes))
