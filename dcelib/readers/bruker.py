"""Bruker ParaVision studies: the reconstructed 2dseq images of each scan, through brukerapi."""

import math
import os
import re
import shutil
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from natsort import natsorted

from dcelib._utils.files import DamagedFileError, translate_read_errors
from dcelib.errors import Diagnostic, InputError
from dcelib.readers.selection import Series, group_by, read_selected_series
from dcelib.readers.stack import (
    LPS_TO_RAS,
    HeaderField,
    ReadRequest,
    Stack,
    check_size,
    have_same_grid,
    merge_metadata,
    note_incomplete_frame,
    truncate_stack,
)
from dcelib.readers.timing import assess_times, compute_elapsed_times, parse_time_of_day

IMAGE_NAME = "2dseq"
PROTON_MHZ_PER_TESLA = 42.577
REPETITION_GROUPS = ("FG_CYCLE", "FG_MOVIE")
FORMAT_NAME = "a ParaVision image"


class Scan(NamedTuple):
    """One reconstruction: brukerapi's dataset, with its voxels unread, and its geometry."""

    file: Path
    dataset: Any
    shape: tuple[int, ...]  # (x, y, z, repetitions)
    affine: np.ndarray


def list_parameter_files(file: Path) -> list[Path]:
    """Return the files that brukerapi may read beside the 2dseq `file`."""
    scan_directory = file.absolute().parent.parent.parent
    beside = [file.with_name(name) for name in ("visu_pars", "reco", "d3proc")]
    return [*beside, *(scan_directory / name for name in ("acqp", "method", "configscan"))]


def read_bruker(path: Path, files: list[Path], request: ReadRequest) -> Stack:
    """Return the scan among the 2dseq `files` that `request` asks for. `path` is what the user gave."""
    # Later reconstructions of a scan are derived images.
    files = [group[0] for group in group_by(natsorted(files, key=str), lambda file: file.parent.parent)]
    with warnings.catch_warnings(action="ignore"):
        scans = [scan for file in files if (scan := _open_scan(file))]
        if not scans:
            raise InputError(
                f"{path} holds only spectra or scans of several slice packages, which are not supported."
            )
        return read_selected_series(path, list(map(_describe_scan, scans)), _load_series, request)


def _get_parameter(dataset: Any, name: str, default: Any = math.nan) -> Any:
    """Return the first value of a parameter, as text or as a number like `default`."""
    with translate_read_errors(dataset.path.with_name("visu_pars"), FORMAT_NAME):
        value = next(iter(np.ravel(dataset[name].value).tolist()), default) if name in dataset else default
        return str(value) if isinstance(default, str) else float(value)


def _open_scan(file: Path) -> Scan | None:
    from brukerapi.dataset import LOAD_STAGES, Dataset

    if not file.with_name("visu_pars").is_file():
        raise InputError(f"{file} has no visu_pars beside it. Copy the whole scan directory.")
    with translate_read_errors(file.with_name("visu_pars"), FORMAT_NAME):
        dataset = Dataset(file.absolute(), load=LOAD_STAGES["parameters"])
        is_spatial = set(np.ravel(dataset["VisuCoreDimDesc"].value)) == {"spatial"}
        is_image = is_spatial and not _get_parameter(dataset, "VisuCoreDim") < 2
        if not is_image or len(dataset.slice_packages_index()) > 1:
            return None
        dataset.load_properties()
        if not all(hasattr(dataset, name) for name in ("dim_type", "shape_final", "numpy_dtype")):
            raise DamagedFileError(file.with_name("visu_pars"))
        sizes = dict(zip(map(str, dataset.dim_type), map(int, dataset.shape_final)))
        shape = (*map(int, np.ravel(dataset["VisuCoreSize"].value)), sizes.get("FG_SLICE", 1))[:3]
        repetition_count = math.prod(sizes.get(group, 1) for group in REPETITION_GROUPS)
        return Scan(file, dataset, (*shape, repetition_count), LPS_TO_RAS @ dataset.affine)


def _describe_scan(scan: Scan) -> Series:
    dataset, directory_name = scan.dataset, scan.file.absolute().parent.parent.parent.name
    clock = re.search(r"\d\d?:\d\d:\d\d([.,]\d+)?", _get_parameter(dataset, "VisuAcqDate", ""))
    frame_type = _get_parameter(dataset, "VisuCoreFrameType", "")
    return Series(
        [scan],
        (int(directory_name) if directory_name.isdecimal() else 0,),
        scan.shape,
        tuple(scan.affine[:3, :2].ravel()),
        _get_parameter(dataset, "VisuStudyUid", ""),
        _get_parameter(dataset, "VisuAcquisitionProtocol", ""),
        frozenset({"ORIGINAL", "PHASE"} if frame_type == "PHASE_IMAGE" else {"ORIGINAL"}),
        _get_parameter(dataset, "VisuAcqFlipAngle"),
        _get_parameter(dataset, "VisuAcqRepetitionTime"),
        _get_parameter(dataset, "VisuAcqEchoTime", 0),
        parse_time_of_day(clock[0].replace(",", ".")) if clock else math.nan,
    )


def _load_series(series: Series, request: ReadRequest) -> Stack:
    scans = list(series.items)
    stacks = [_load_scan(scan, request) for scan in scans]
    if len(stacks) == 1:
        return stacks[0]
    if not all(have_same_grid(stack, stacks[0]) for stack in stacks):
        raise InputError(f"The scans of {series.title} lie on different grids. Resample them to one.")
    if len({_read_receiver_gain(scan) for scan in scans}) > 1:
        message = f"The receiver gain differs within {series.title}, so the signals may not be comparable."
        request.note(Diagnostic("receiver_gain_differs", message))
    metadata = merge_metadata([stack.metadata for stack in stacks])
    data = np.concatenate([stack.data for stack in stacks], axis=3)
    if np.isfinite(clock_s := np.array([stack.start_s for stack in stacks])).all():
        elapsed_s = compute_elapsed_times(clock_s)
        metadata["times_s"] = assess_times(elapsed_s, data.shape[3], "each scan's VisuAcqDate")
    return replace(stacks[0], data=data, metadata=metadata)


def _read_receiver_gain(scan: Scan) -> str | None:
    if not scan.file.absolute().parent.parent.with_name("acqp").is_file():
        return None
    with translate_read_errors(scan.file, FORMAT_NAME):
        scan.dataset.add_parameter_file("acqp")
    return _get_parameter(scan.dataset, "RG", "")


def _load_scan(scan: Scan, request: ReadRequest) -> Stack:
    from brukerapi.dataset import Dataset

    dataset, stated_count = scan.dataset, scan.shape[3]
    check_size(scan.file, scan.shape)
    with translate_read_errors(scan.file, FORMAT_NAME), tempfile.TemporaryDirectory() as directory:
        file = scan.file.absolute()
        size = math.prod(map(int, dataset.shape_final)) * dataset.numpy_dtype.itemsize
        complete_count = min(file.stat().st_size * stated_count // size, stated_count)
        if complete_count < stated_count:
            if complete_count < 2 or dataset.dim_type[-1] not in REPETITION_GROUPS:
                raise DamagedFileError(scan.file)
            # brukerapi reads only whole files, so a copy of an aborted scan is padded.
            shutil.copyfile(file.with_name("visu_pars"), Path(directory, "visu_pars"))
            file = shutil.copyfile(file, Path(directory, IMAGE_NAME))
            os.truncate(file, size)
        loaded = Dataset(file)
        data, groups = loaded.data, list(map(str, loaded.dim_type))
    data = (np.abs(data) if data.dtype.kind == "c" else data).astype(np.float32)
    kept_groups = ("spatial", "FG_SLICE", *REPETITION_GROUPS)
    if any(size > 1 and group not in kept_groups for group, size in zip(groups, data.shape)):
        message = "Only the first echo or component of the scan was read."
        request.note(Diagnostic("images_excluded", message, severity="info"))
    axes = sorted(range(data.ndim), key=lambda axis: (*kept_groups, groups[axis]).index(groups[axis]))
    data = data.transpose(axes)[tuple(slice(None) if groups[axis] in kept_groups else 0 for axis in axes)]
    if data.size != math.prod(scan.shape):
        raise InputError(f"{scan.file} holds several 3-D slabs, which is not supported.")
    series = _describe_scan(scan)
    step_s = _get_parameter(dataset, "VisuAcqScanTime") / 1000 / stated_count
    source = f"VisuAcqScanTime over {stated_count} repetitions"
    stated = [("flip", series.flip, "VisuAcqFlipAngle"), ("tr_ms", series.tr_ms, "VisuAcqRepetitionTime")]
    metadata = {
        name: HeaderField(np.full(stated_count, float(value)), key)
        for name, value, key in stated
        if value > 0
    }
    metadata["times_s"] = assess_times(step_s * np.arange(stated_count), stated_count, source)
    sequence = _get_parameter(dataset, "VisuAcqSequenceName", "")
    frequency_mhz = _get_parameter(dataset, "VisuAcqImagingFrequency")
    header = {
        "MagneticFieldStrength": round(frequency_mhz / PROTON_MHZ_PER_TESLA, 2),
        "MRAcquisitionType": f"{_get_parameter(dataset, 'VisuCoreDim'):g}D",
        "ScanningSequence": "EP" if "EPI" in sequence else "SE" if re.search("RARE|MSME", sequence) else "",
    }
    stack = Stack(data.reshape(scan.shape, order="F"), scan.affine, True, metadata, header, series.start_s)
    if complete_count < stated_count:
        note_incomplete_frame(request.note, complete_count)
    return truncate_stack(stack, complete_count)
