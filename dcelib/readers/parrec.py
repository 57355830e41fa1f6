"""Philips PAR/REC."""

import math
import warnings
from pathlib import Path

import numpy as np
from nibabel import parrec

from dcelib._utils.files import DamagedFileError, translate_read_errors
from dcelib.errors import Diagnostic
from dcelib.readers.stack import (
    HeaderField,
    ReadRequest,
    Stack,
    check_size,
    note_incomplete_frame,
    reshape_to_volumes,
)
from dcelib.readers.timing import assess_times


def read_parrec(path: Path, request: ReadRequest) -> Stack:
    # Only floating-point values compare between series. A map's unit is that of the displayed value.
    scaling = "dv" if request.purpose == "map" else "fp"
    with translate_read_errors(path, "a PAR/REC image"), warnings.catch_warnings(action="ignore"):
        image = parrec.load(path.absolute(), strict_sort=True, permit_truncated=True)
        check_size(path, image.shape)
        header, slice_shape = image.header, image.shape[:2]
        stored = np.memmap(image.file_map["image"].filename, header.get_data_dtype(), "r")
        present_count = stored.size // math.prod(slice_shape)
        dynamics = header.image_defs["dynamic scan number"]
        is_last = dynamics == dynamics.max()
        is_aborted = is_last[:present_count].sum() < np.sum(dynamics == dynamics.min()) and not is_last.all()
        # nibabel's own truncation mixes up the slices of the complete frames.
        rows = np.flatnonzero(~(is_last & is_aborted))
        header = parrec.PARRECHeader(header.general_info, header.image_defs[rows], True, True)
        order = rows[header.get_sorted_slice_indices()]
        if len(order) < len(rows) or order.max() >= present_count:
            raise DamagedFileError(path)
        slices = stored[: present_count * math.prod(slice_shape)].reshape((*slice_shape, -1), order="F")
        data = np.array(slices[..., order].reshape(header.get_data_shape(), order="F"), np.float32)
        slope, intercept = header.get_data_scaling(scaling)
    data *= slope
    data += intercept
    volumes, note = image.header.image_defs[order[:: data.shape[2]]], request.note
    is_kept = np.ones(len(volumes), bool)
    for column in ("image_type_mr", "echo number"):
        is_kept &= volumes[column] == volumes[column][is_kept].min()
    if not is_kept.all():
        message = (
            f"Of {is_kept.size} volumes, the {is_kept.sum()} magnitude images of the first echo were read."
        )
        note(Diagnostic("images_excluded", message, severity="info"))
    volumes = volumes[is_kept]
    if is_aborted or len(set(dynamics)) < header.general_info["max_dynamics"]:
        note_incomplete_frame(note, len(volumes))
    tr_ms = header.general_info["repetition_time"][0]
    times_s = volumes["dyn_scan_begin_time"]
    metadata = {
        "times_s": assess_times(times_s, len(volumes), "the PAR file's dynamic scan times"),
        "flip": HeaderField(volumes["image_flip_angle"], "the PAR file's flip angle"),
        "tr_ms": HeaderField(np.full(len(volumes), tr_ms), "the PAR file's repetition time"),
    }
    return Stack(reshape_to_volumes(path, data)[..., is_kept], image.affine, True, metadata)
