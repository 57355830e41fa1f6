"""Drawn ROIs as text, so that one `settings.yaml` carries them.

The text is JSON: {"shape": [x, y, z], "rois": [{"label": 1, "name": "Tumour", "runs": "7+3 15+2"}]}.
A run is START+LENGTH in C order. Format 1 stored the runs of one ROI alone, without the grid.
"""

import re
from collections.abc import Iterable

import numpy as np
from pydantic import BaseModel, ValidationError

from dcelib.errors import InputError
from dcelib.study import Roi

__all__ = ["decode_outlines", "decode_runs", "encode_outlines", "encode_runs"]


class _Outline(BaseModel):
    label: int = 1
    name: str = "Tumour"
    runs: str


class _Drawing(BaseModel):
    shape: tuple[int, ...]
    rois: list[_Outline]


def encode_outlines(rois: Iterable[Roi]) -> str:
    """Return the value of the `outline` setting for any number of ROIs on one grid."""
    rois = list(rois)
    outlines = [_Outline(label=roi.label, name=roi.name, runs=encode_runs(roi.mask)) for roi in rois]
    return _Drawing(shape=rois[0].mask.shape if rois else (), rois=outlines).model_dump_json()


def decode_outlines(text: str, shape: tuple[int, ...]) -> tuple[Roi, ...]:
    """Return the ROIs of an `outline` setting, which must have been drawn on a grid of `shape`."""
    try:
        drawing = _Drawing.model_validate_json(text) if text.startswith("{") else None
    except ValidationError:
        raise InputError("outline is not a drawing from the dashboard. Draw it again.", "outline") from None
    drawing = drawing or _Drawing(shape=shape, rois=[_Outline(runs=text)])
    if drawing.rois and drawing.shape != tuple(shape):
        raise InputError(
            f"outline was drawn on a grid of {drawing.shape}, but this scan's is {tuple(shape)}. "
            "Draw it again, or give it as a mask file.",
            "outline",
            "mask",
        )
    return tuple(Roi(roi.label, roi.name, decode_runs(roi.runs, shape)) for roi in drawing.rois)


def encode_runs(mask: np.ndarray) -> str:
    edges = np.flatnonzero(np.diff(mask.ravel(), prepend=False, append=False)).reshape(-1, 2)
    return " ".join(f"{start}+{stop - start}" for start, stop in edges)


def decode_runs(runs: str, shape: tuple[int, ...]) -> np.ndarray:
    mask = np.zeros(shape, bool)
    for run in runs.split():
        match = re.fullmatch(r"(\d+)\+(\d+)", run)
        if not match or int(match[1]) + int(match[2]) > mask.size:
            raise InputError(f"The outline's run {run!r} does not fit this scan. Draw it again.", "outline")
        mask.flat[int(match[1]) : int(match[1]) + int(match[2])] = True
    return mask
