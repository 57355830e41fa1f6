"""`result.npz`: the curves, fits and hulls of a result, as JSON that refers to arrays. Nothing is pickled."""

import json
from dataclasses import asdict, dataclass, fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ConfigDict, TypeAdapter

from dcelib.aif import InputFunction
from dcelib.errors import Diagnostic
from dcelib.motion import Motion
from dcelib.results.result import Result, RoiResult
from dcelib.study import Geometry

ARCHIVE_NAME = "result.npz"


@dataclass(frozen=True)
class _Contents:
    """The archived fields of `Result`. A field added to any of these types needs a default."""

    geometry: Geometry
    input_function: InputFunction
    rois: tuple[RoiResult, ...]
    diagnostics: tuple[Diagnostic, ...]
    motion: Motion | None
    seed_voxel: tuple[int, ...] | None
    truth: dict[str, np.ndarray]


def write_archive(result: Result, directory: Path) -> None:
    arrays: dict[str, Any] = {}

    def encode(value: Any) -> Any:
        match value:
            case Diagnostic():
                return {"$diagnostic": asdict(value)}
            case np.ndarray():
                arrays[key := str(len(arrays))] = value
                return {"$array": key}
            case np.generic():
                return value.item()
            case dict():
                return {str(key): encode(item) for key, item in value.items()}
            case tuple() | list():
                return [encode(item) for item in value]
            case _ if is_dataclass(value):
                return {item.name: encode(getattr(value, item.name)) for item in fields(value) if item.init}
        return value

    text = json.dumps({item.name: encode(getattr(result, item.name)) for item in fields(_Contents)})
    region = np.packbits(result.region)
    np.savez(directory / ARCHIVE_NAME, allow_pickle=False, contents=np.bytes_(text), region=region, **arrays)


def read_archive(directory: Path) -> dict[str, Any]:
    """Return the archived fields of `Result` by name."""
    with np.load(directory / ARCHIVE_NAME) as arrays:

        def decode(entry: dict[str, Any]) -> Any:
            if stored := entry.get("$diagnostic"):
                return Diagnostic(**stored | {"settings": tuple(stored["settings"])})
            return arrays[entry["$array"]] if "$array" in entry else entry

        (contents,) = _get_adapter().validate_python(
            [json.loads(arrays["contents"].item(), object_hook=decode)]
        )
        shape = contents.geometry.shape
        region = np.unpackbits(arrays["region"], count=np.prod(shape)).reshape(shape).view(bool)
    return {**vars(contents), "region": region}


@cache
def _get_adapter() -> TypeAdapter[tuple[_Contents]]:
    # pydantic takes a config for a container of dataclasses, but not for a dataclass itself.
    return TypeAdapter(tuple[_Contents], config=ConfigDict(arbitrary_types_allowed=True))
