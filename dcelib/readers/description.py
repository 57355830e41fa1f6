"""What an input holds, as text for `dcelib inspect`."""

from pathlib import Path

import numpy as np
from nibabel.orientations import aff2axcodes

from dcelib.errors import Diagnostic, InputError
from dcelib.readers.alignment import format_voxel_size
from dcelib.readers.regions import Region, find_regions
from dcelib.readers.registry import is_segmentation, read_stack
from dcelib.readers.rois import MAX_ROI_COUNT, list_regions
from dcelib.readers.series import create_study
from dcelib.readers.stack import ReadRequest, Stack, discard_diagnostic, format_shape
from dcelib.study import Study

STATED_LABELS = {
    "tr_ms": ("TR", " ms"),
    "flip": ("Flip angle", " degrees"),
    "field_strength": ("Field", " T"),
    "agent": ("Agent", ""),
    "contrast_ml_per_kg": ("Injected", " mL/kg"),
    "injection_time_s": ("Injection", " s after the first frame"),
    "sequence": ("Sequence", ""),
}

type Rows = list[tuple[str, str]]


def describe(path: str | Path, series_number: int | None = None) -> str:
    """Describe what a series, mask or map states, and where each value comes from.

    Parameters
    ----------
    path, series_number
        As for `read_study`.

    Returns
    -------
    str
        The lines that ``dcelib inspect`` prints.

    Examples
    --------
    >>> import nibabel
    >>> nibabel.Nifti1Image(np.ones((8, 8, 2), "u1"), np.diag([1, 1, 4, 1])).to_filename("mask.nii")
    >>> print(describe("mask.nii").splitlines()[0])
    Grid         8 x 8 x 2 voxels of 1 x 1 x 4 mm
    """
    diagnostics: list[Diagnostic] = []
    if is_segmentation(path):
        regions = list_regions(path, None, diagnostics.append)
        rows = _describe_grid(regions[0].stack) if regions[0].stack.data.size else []
        rows += _describe_regions(regions)
    else:
        stack = read_stack(path, ReadRequest("series", diagnostics.append, series_number))
        if stack.volume_count > 1 and not stack.segments and not _is_binary(stack):
            study = create_study(stack, diagnostics)
            rows, diagnostics = _describe_grid(stack) + _describe_series(study), list(study.diagnostics)
        else:
            is_philips = stack.dicom_files or Path(path).suffix.lower() in (".par", ".rec")
            if is_philips and series_number is None:
                stack = read_stack(path, ReadRequest("map"))  # in the unit of a map
            rows = _describe_grid(stack) + _describe_volume(stack)
    rows += [("Note" if each.severity == "info" else "Warning", each.message) for each in diagnostics]
    return "\n".join(f"{label:<12} {text}" for label, text in rows)


def _is_binary(stack: Stack) -> bool:
    return stack.data.dtype.kind in "iub" and stack.data.max() <= 1


def _describe_grid(stack: Stack) -> Rows:
    grid = stack.geometry
    axes = "".join(aff2axcodes(grid.affine)) if grid.oriented else "not stated; left and right are unknown"
    size = f"{format_shape(grid.shape)} voxels of {format_voxel_size(grid.voxel_mm)}"
    return [("Grid", size), ("Orientation", axes)]


def _describe_series(study: Study) -> Rows:
    timing = f"unknown: {study.sources['times_s']}. Give frame_time or times."
    if study.times_s is not None:
        steps = np.diff(study.times_s)
        is_even = np.ptp(steps) < 0.02 * steps.mean()
        step = f"{steps.mean():.4g}" if is_even else f"{min(steps):.4g} to {max(steps):.4g}"
        timing = f"{step} s apart, {study.times_s[-1]:.4g} s in all, from {study.sources['times_s']}"
    rows = [("Frames", f"{study.signal.shape[3]}, held as {study.signal.dtype}"), ("Timing", timing)]
    for name, (label, unit) in STATED_LABELS.items():
        if (value := study.stated.get(name)) is not None:
            text = value if isinstance(value, str) else f"{value:g}"
            rows.append((label, f"{text}{unit}, from {study.sources[name]}"))
        elif name in ("tr_ms", "flip"):
            rows.append((label, f"not stated. Give {name}."))
    return rows


def _describe_volume(stack: Stack) -> Rows:
    values = stack.data[np.isfinite(stack.data) & (stack.data != 0)]
    if not values.size:
        return [("Values", "none: every voxel is zero or NaN")]
    summary = (
        f"{values.min():.4g} to {values.max():.4g}, median {np.median(values):.4g}, in the "
        f"{values.size / stack.data.size:.1%} of voxels that are not zero"
    )
    rows = [("Volumes", f"{stack.volume_count}: a mask or a map, not a dynamic series"), ("Values", summary)]
    try:
        return rows + _describe_regions(find_regions("", stack, discard_diagnostic))
    except InputError:  # an image or a map
        return rows


def _describe_regions(regions: list[Region]) -> Rows:
    rows = []
    for region in regions[:MAX_ROI_COUNT]:
        parts = [region.name] * bool(region.name)
        if region.stack.data.size:
            count = np.count_nonzero(region.load())
            parts.append(f"{count:,} voxels, {count * region.stack.geometry.voxel_volume_ml:.4g} mL")
        rows.append((f"Label {region.label}", ", ".join(parts) or "contours"))
    return rows + [("", f"and {len(regions) - MAX_ROI_COUNT} more labels")] * (len(regions) > MAX_ROI_COUNT)
