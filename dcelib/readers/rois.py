"""Regions of interest from masks, label images and segmentations, on the grid of the dynamic series."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from natsort import natsorted
from nibabel.affines import apply_affine, from_matvec

from dcelib._utils.files import walk_files
from dcelib.errors import Diagnostic, InputError, MissingValueError
from dcelib.readers.alignment import (
    Alignment,
    compute_index_map,
    create_overlap_error,
    has_other_frame_of_reference,
    is_integer_map,
    list_corners,
    resample_volume,
)
from dcelib.readers.regions import Region, find_regions
from dcelib.readers.registry import (
    IMAGE_SUFFIXES,
    OUTPUT_MARKERS,
    Source,
    is_segmentation,
    name_source,
    open_input,
    read_stack,
)
from dcelib.readers.sidecars import get_stem
from dcelib.readers.stack import Note, ReadRequest, discard_diagnostic
from dcelib.study import Geometry, Roi, Study
from dcelib.tables import normalise

MAX_ROI_COUNT = 64
MIN_REPORTED_OUTSIDE_FRACTION = 0.01
MAX_VOLUME_CHANGE = 0.2  # by resampling, beyond which it is a warning
# A file's name may identify the patient, so only these words of it, with a short number, name its ROI.
ANATOMICAL_WORDS = """tumou?r lesion mass nodule node lymph metastasis primary gtv ctv ptv core rim necrosis
    o?edema cyst normal control reference whole left right upper lower anterior posterior peripheral
    transition zone pz tz gland prostate breast liver kidney spleen pancreas lung brain cervix uterus rectum
    bladder bone marrow muscle fat parenchyma artery aorta vein"""
ANATOMICAL_TERM = re.compile(
    rf"(?<![^\W\d_])(?:{'|'.join(ANATOMICAL_WORDS.split())})(?![^\W\d_])(?:[ _-]?\d\d?(?![ _.-]?\d))?",
    re.IGNORECASE,
)

type Label = int | str


@dataclass(frozen=True, eq=False)
class _Candidate:
    """A region and how it is referred to. Diagnostics use the roles, which hold no file name."""

    region: Region
    source: Source
    name: str
    subject: str  # for errors
    role: str
    file_role: str


class _AbsentRegionError(InputError):
    """A region without a voxel in the scan, which is skipped unless it was asked for."""


def list_regions(source: Source, scan: Geometry | None, note: Note) -> list[Region]:
    """Return the regions in one input. Contours have no grid of their own, and use that of `scan`."""
    if is_segmentation(source):
        from dcelib.readers.dicom.segmentations import read_segmentation

        return read_segmentation(Path(str(source)), scan, note)
    return find_regions(name_source(source), read_stack(source, ReadRequest("map", note)), note)


def _list_mask_files(directory: Path) -> list[Path]:
    """Return the mask files under `directory`; or `directory`, if it holds a mask as DICOM slices."""
    files = natsorted(walk_files(directory, OUTPUT_MARKERS), key=str)
    masks = [file for file in files if file.name.lower().endswith(IMAGE_SUFFIXES)]
    return [*masks, *filter(is_segmentation, files)] or [directory]


def read_rois(
    paths: Source | Sequence[Source],
    study: Study,
    labels: Label | Sequence[Label] | None = None,
    note: Note = discard_diagnostic,
    *,
    alignment: Alignment = "position",
) -> tuple[Roi, ...]:
    """Read regions of interest onto the grid of `study`.

    Parameters
    ----------
    paths
        One or several masks, label images, 3D Slicer segmentations, DICOM SEG or RTSTRUCT files,
        directories of those, nibabel images or arrays.
    study
        The scan.
    labels
        The regions to read, by label value or by name; by default all.
    note
        Called with each `Diagnostic`.
    alignment
        "position" uses the headers' geometry, and refuses another DICOM frame of reference; "coordinates"
        accepts one. "voxel" ignores the geometry, and needs the scan's shape.

    Returns
    -------
    tuple of Roi
        In the order of `labels`, or else of the files. Each has at least one voxel, and they may overlap.
        Labels are the files' own values and may repeat; names are unique.

    Examples
    --------
    >>> study = Study(np.ones((2, 1, 1, 5)), np.eye(4))
    >>> [(roi.label, roi.name) for roi in read_rois(np.array([[[3]], [[7]]]), study)]
    [(3, 'ROI 3'), (7, 'ROI 7')]
    """
    return _read_rois(paths, study, labels, note, alignment, is_single=False)


def read_mask(
    path: Source,
    study: Study,
    label: Label | None = None,
    note: Note = discard_diagnostic,
    *,
    alignment: Alignment = "position",
) -> np.ndarray:
    """Read one region.

    Parameters
    ----------
    path, study, note, alignment
        As for `read_rois`.
    label
        Its value or name, where the file holds several.

    Returns
    -------
    ndarray
        (x, y, z) bool on the study's grid.

    Examples
    --------
    >>> study = Study(np.ones((2, 1, 1, 5)), np.eye(4))
    >>> read_mask(np.array([[[3]], [[7]]]), study, 7).ravel().tolist()
    [False, True]
    """
    return _read_rois(path, study, label, note, alignment, is_single=True)[0].mask


def _read_rois(
    paths: Source | Sequence[Source],
    study: Study,
    labels: Label | Sequence[Label] | None,
    note: Note,
    alignment: Alignment,
    is_single: bool,
) -> tuple[Roi, ...]:
    given: list[Any] = list(paths) if isinstance(paths, list | tuple) else [paths]
    subject, scan = ", ".join(map(name_source, given)), study.geometry
    with ExitStack() as context:
        sources: list[Source] = []
        for source in given:
            if isinstance(source, str | Path):
                source = context.enter_context(open_input(Path(source)))
            sources += _list_mask_files(source) if isinstance(source, Path) and source.is_dir() else [source]
        candidates = _list_candidates(sources, scan, note)
        selected = _select_candidates(subject, candidates, labels)
        if is_single and len(selected) > 1:
            raise _create_label_error(subject, selected, "Choose one.")
        if len(selected) > MAX_ROI_COUNT:
            raise MissingValueError(
                f"{subject} holds {len(selected)} regions, beyond the limit of {MAX_ROI_COUNT}. Choose some "
                "by label.",
                "mask_label",
            )
        rois, errors, diagnostics = [], [], list[Diagnostic]()
        for candidate in selected:
            try:
                rois.append(_create_roi(candidate, study, alignment, diagnostics.append))
            except _AbsentRegionError as error:
                errors.append(InputError(*error.args))
                message = f"{candidate.role} is empty or lies outside the scan, and was left out."
                diagnostics.append(Diagnostic("roi_excluded", message, ("mask_label", "alignment")))
        if errors and (labels is not None or not rois):
            raise errors[0]
    for diagnostic in dict.fromkeys(diagnostics):  # regions of one file share those about its grid
        note(diagnostic)
    return tuple(rois)


def _create_roi(candidate: _Candidate, study: Study, alignment: Alignment, note: Note) -> Roi:
    region, subject, scan = candidate.region, candidate.subject, study.geometry
    if has_other_frame_of_reference(region.stack, study, alignment):
        raise InputError(
            f"{subject} has another DICOM frame of reference than the scan: it was drawn at another visit or "
            "after repositioning. Register it to this scan. If only its UID differs, as after separate "
            "anonymisation, set alignment to coordinates.",
            "alignment",
        )
    grid_note = discard_diagnostic if isinstance(candidate.source, np.ndarray) else note
    index_map = compute_index_map(subject, candidate.file_role, region.stack, scan, alignment, grid_note)
    if not (volume := region.load()).any():
        raise _AbsentRegionError(f"{subject} is empty. Draw the region and save it again.")
    if (mask := _resample_region(candidate.role, volume, index_map, scan, note)) is None:
        raise _AbsentRegionError(*create_overlap_error(subject, region.stack, scan).args)
    return Roi(region.label, candidate.name, mask)


def _list_candidates(sources: list[Source], scan: Geometry, note: Note) -> list[_Candidate]:
    """Return every region, uniquely named. Files' names are used only to tell several apart."""
    candidates, name_counts = [], Counter[str]()
    for number, source in enumerate(sources, 1):
        regions = list_regions(source, scan, note)
        file_role = "The mask" if len(sources) == 1 else f"Mask {number}"
        for region in regions:
            name, role, subject = region.name, file_role, name_source(source)
            if not name and len(sources) > 1:
                terms = ANATOMICAL_TERM.findall(get_stem(source)) if isinstance(source, Path) else []
                name = " ".join(terms).replace("_", " ") or file_role
                name += f" {region.label}" * (len(regions) > 1)
            name = base = name or f"ROI {region.label}"
            while name_counts[name.casefold()]:
                name_counts[base.casefold()] += 1
                name = f"{base} ({name_counts[base.casefold()]})"
            name_counts[name.casefold()] = 1
            if len(regions) > 1:
                role, subject = (f"Label {region.label} of {each}" for each in (role.lower(), subject))
            candidates.append(_Candidate(region, source, name, subject, role, file_role))
    return candidates


def _create_label_error(subject: str, candidates: list[_Candidate], remedy: str) -> InputError:
    choices = [
        f"{each.region.label} ({np.count_nonzero(each.region.load())} voxels)"
        + f" named {each.name!r}" * (each.name != f"ROI {each.region.label}")
        for each in candidates[:MAX_ROI_COUNT]
    ]
    return MissingValueError(f"{subject} holds the labels {', '.join(choices)}. {remedy}", "mask_label")


def _select_candidates(
    subject: str, candidates: list[_Candidate], labels: Label | Sequence[Label] | None
) -> list[_Candidate]:
    """Return the candidates that `labels` name, in that order."""
    if labels is None:
        return candidates
    selected = []
    for label in map(str, np.atleast_1d(np.array(labels, object))):
        matches = (
            [each for each in candidates if str(each.region.label) == label.strip()]
            or [each for each in candidates if each.name == label]
            or [each for each in candidates if normalise(each.name) == normalise(label)]
        )
        if not matches:
            raise _create_label_error(subject, candidates, f"There is no label {label}.")
        selected += matches
    return list(dict.fromkeys(selected))


def _resample_region(
    role: str, volume: np.ndarray, index_map: np.ndarray, scan: Geometry, note: Note
) -> np.ndarray | None:
    """Return the non-empty `volume` on the scan's grid, or None if it lies outside; note the effect."""
    if volume.shape == scan.shape and np.array_equal(index_map, np.eye(4)):
        return np.ascontiguousarray(volume)
    inverse, voxels = np.linalg.inv(index_map), np.argwhere(volume)
    centres = apply_affine(inverse, voxels)
    is_inside = ((centres >= -0.5) & (centres < np.subtract(scan.shape, 0.5))).all(axis=1)
    # Only the region's bounding box is interpolated, with a margin of one voxel.
    low, high = np.maximum(voxels.min(axis=0) - 1, 0), voxels.max(axis=0) + 2
    corners = apply_affine(inverse, list_corners(low - 0.5, high - 0.5))
    start = np.clip(np.floor(corners.min(axis=0)), 0, scan.shape).astype(int)
    stop = np.clip(np.ceil(corners.max(axis=0)) + 1, 0, scan.shape).astype(int)
    mask = np.zeros(scan.shape, bool)
    if (stop > start).all():
        box_map = from_matvec(np.eye(3), -low) @ index_map @ from_matvec(np.eye(3), start)
        cropped = volume[*map(slice, low, high)].astype(np.float32)
        fraction = resample_volume(cropped, box_map, tuple(stop - start))
        box = fraction > 0.5
        # Edge voxels that are exactly half inside would otherwise all join the region, or all leave it.
        box.flat[np.flatnonzero(fraction == 0.5)[::2]] = True
        mask[*map(slice, start, stop)] = box
    if not mask.any() and not is_inside.any():
        return None
    if not mask.any():  # thinner than the scan's voxels, and between their centres
        indices = np.floor(centres[is_inside] + 0.5).astype(int)
        nearest, counts = np.unique(indices, axis=0, return_counts=True)
        mask[*nearest[2 * counts > counts.max()].T] = True
    if (outside_fraction := 1 - is_inside.mean()) >= MIN_REPORTED_OUTSIDE_FRACTION:
        message = f"{role}: {is_inside.mean():.0%} lies inside the scan, and {outside_fraction:.0%} outside."
        note(Diagnostic("roi_partly_outside", message, ("alignment",)))
    if not is_integer_map(index_map) and is_inside.any():
        shift = np.argwhere(mask).mean(axis=0) - centres[is_inside].mean(axis=0)
        before_ml = is_inside.sum() * abs(np.linalg.det(inverse)) * scan.voxel_volume_ml
        after_ml = mask.sum() * scan.voxel_volume_ml
        message = (
            f"{role} was resampled to the scan's grid: {is_inside.mean():.0%} lies inside the scan, its "
            f"centre moved by {np.linalg.norm(scan.affine[:3, :3] @ shift):.2f} mm, and its volume went from "
            f"{before_ml:.3g} to {after_ml:.3g} mL."
        )
        is_large = abs(after_ml / before_ml - 1) > MAX_VOLUME_CHANGE
        note(Diagnostic("roi_resampled", message, ("alignment",), "warning" if is_large else "info"))
    return mask
