"""What every image reader receives and returns, and the limits that each checks before it allocates."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from dcelib.errors import Diagnostic, InputError
from dcelib.study import Geometry

MAX_VOXELS = 150_000_000  # in one frame; 512 x 512 x 256 is 67 million
MAX_FRAMES = 10_000
MAX_SAMPLES = 5_000_000_000  # voxels times frames
POSITION_TOLERANCE_MM = 0.05
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])

type Note = Callable[..., None]


def discard_diagnostic(diagnostic: Diagnostic) -> None:
    """Discard `diagnostic`: the default `Note`."""


@dataclass(frozen=True)
class ReadRequest:
    """What an input is read as. Series and flip angles need comparable signal; a map keeps its own unit."""

    purpose: Literal["series", "flip_angles", "map"]
    note: Note = discard_diagnostic
    series_number: int | None = None


class HeaderField(NamedTuple):
    """One value per volume and its source; or None and the reason why there is none."""

    values: np.ndarray | None
    source: str


class Segment(NamedTuple):
    """A region that a segmentation declares: the voxels of volume `layer` that equal `value`."""

    label: int
    name: str
    layer: int
    value: float


@dataclass(frozen=True)
class Stack:
    """Volumes on one grid: frames in time, flip angles, layers of segments, or a single map."""

    data: np.ndarray  # (x, y, z, volumes)
    affine: np.ndarray  # voxel indices to RAS+ mm
    oriented: bool = True
    metadata: dict[str, HeaderField] = field(default_factory=dict)  # times_s, flip, tr_ms
    header: Mapping[str, Any] = field(default_factory=dict)  # by DICOM keyword; may identify the patient
    start_s: float = math.nan  # the first volume's time of day
    segments: tuple[Segment, ...] = ()
    dicom_files: Sequence[Path] = ()  # of the first volume, in slice order
    flip_stack: Stack | None = None  # flip-angle images from the same export

    @property
    def volume_count(self) -> int:
        return self.data.shape[3]

    @property
    def geometry(self) -> Geometry:
        is_oriented = self.oriented and not has_default_affine(self.affine)
        return Geometry(self.data.shape[:3], self.affine, is_oriented)

    @property
    def times(self) -> HeaderField:
        return self.metadata.get("times_s", HeaderField(None, "the files state no frame times"))

    @property
    def frame_of_reference(self) -> str:
        """A digest of DICOM's FrameOfReferenceUID, which can hold a date; empty where it is not stated."""
        uid = str(self.header.get("FrameOfReferenceUID") or "")
        return uid and sha256(uid.encode()).hexdigest()

    def get_values(self, name: str) -> np.ndarray | None:
        return self.metadata[name].values if name in self.metadata else None


def has_default_affine(affine: np.ndarray) -> bool:
    """Return whether `affine` is what a script or ITK writes for an array that has no position."""
    return np.array_equal(np.abs(affine), np.eye(4))


def get_volume_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """Return `shape` (x, y, ...) as (x, y, z, volumes)."""
    return (*(*shape, 1, 1)[:3], math.prod(shape[3:]))


def format_shape(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape))


def check_size(path: Path | str, shape: Sequence[int]) -> None:
    """Raise `InputError` unless an image of `shape` (x, y, z, ...) is within the limits."""
    voxel_count, frame_count = math.prod(map(int, shape[:3])), math.prod(map(int, shape[3:]))
    if min(shape, default=0) < 1:
        raise InputError(f"{path} claims a size of {format_shape(shape)}, which is empty. Export it again.")
    if voxel_count > MAX_VOXELS or frame_count > MAX_FRAMES or voxel_count * frame_count > MAX_SAMPLES:
        raise InputError(
            f"{path} claims a size of {format_shape(shape)}, beyond the limit of {MAX_VOXELS:,} voxels, "
            f"{MAX_FRAMES:,} frames and {MAX_SAMPLES:,} values. Crop it, or export it again."
        )


def reshape_to_volumes(path: Path | str, data: np.ndarray) -> np.ndarray:
    """Return `data` (x, y, ...) as (x, y, z, volumes)."""
    if sum(length > 1 for length in data.shape[3:]) > 1:
        raise InputError(f"{path} is {format_shape(data.shape)}. Save one echo or channel as x, y, z, time.")
    return data.reshape(get_volume_shape(data.shape), order="F")


def create_colour_error(path: Path | str) -> InputError:
    return InputError(f"{path} holds colours, not one number for each voxel. Export it in grey values.")


def note_incomplete_frame(note: Note, frame_count: int) -> None:
    message = (
        f"The last frame is incomplete, as in an aborted scan, so the {frame_count} complete frames were "
        "read. If the scan did finish, copy or export it again."
    )
    note(Diagnostic("incomplete_last_frame", message))


def truncate_stack(stack: Stack, volume_count: int) -> Stack:
    """Return the first `volume_count` volumes of `stack`."""
    metadata = {
        name: entry if entry.values is None else entry._replace(values=entry.values[:volume_count])
        for name, entry in stack.metadata.items()
    }
    return replace(stack, data=stack.data[..., :volume_count], metadata=metadata)


def merge_metadata(metadata: Sequence[dict[str, HeaderField]]) -> dict[str, HeaderField]:
    """Return the flip angle and TR of consecutive stacks, where each of them states it."""
    return {
        name: HeaderField(
            np.hstack([np.asarray(each[name].values) for each in metadata]), metadata[0][name].source
        )
        for name in {"flip", "tr_ms"}.intersection(*metadata)
    }


def have_same_grid(first: Stack, second: Stack) -> bool:
    return first.data.shape[:3] == second.data.shape[:3] and bool(
        np.abs(first.affine - second.affine).max() <= POSITION_TOLERANCE_MM
    )
