"""DICOM SEG and RTSTRUCT as regions."""

import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.affines import apply_affine
from pydicom import Dataset

from dcelib._utils.files import DamagedFileError, translate_read_errors
from dcelib.errors import Diagnostic, InputError
from dcelib.readers.dicom.headers import read_dataset
from dcelib.readers.dicom.pixels import decode_frames
from dcelib.readers.regions import Region
from dcelib.readers.selection import group_by
from dcelib.readers.stack import LPS_TO_RAS, POSITION_TOLERANCE_MM, Note, Segment, Stack, check_size
from dcelib.study import Geometry

CLOSED_CONTOUR_TYPES = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")
MAX_PLANE_ERROR_MM = 0.5
SLICE_TOLERANCE = 0.1  # of the slice spacing


def read_segmentation(file: Path, scan: Geometry | None, note: Note) -> list[Region]:
    """Return the regions of a SEG or RTSTRUCT `file`.

    Contours are rasterised on the grid of `scan`; without one, their regions cannot be loaded.
    """
    with warnings.catch_warnings(action="ignore"):  # pydicom's warnings quote the header
        dataset = read_dataset(file)
        is_seg = dataset.Modality == "SEG"
        regions = _read_seg(file, dataset, scan) if is_seg else _read_contours(file, dataset, scan, note)
    if not regions:
        raise InputError(f"{file} is empty: it holds no segment or closed contour.")
    return regions


def _create_grid(shape: tuple[int, ...], affine: np.ndarray, frame_uid: str | None) -> Stack:
    """Return a stack without voxels, marked as a segmentation."""
    data, header = np.broadcast_to(False, (*shape, 1)), {"FrameOfReferenceUID": frame_uid}
    return Stack(data, affine, header=header, segments=(Segment(0, "", 0, 0),))


def _find_spacing(depths: np.ndarray, candidates: list[float]) -> float:
    """Return the first of `candidates` and the smallest gap on whose multiples all `depths` lie, or 0."""
    gaps = np.diff(np.sort(depths))
    gaps = gaps[gaps > POSITION_TOLERANCE_MM]
    span = np.ptp(depths)
    smallest = [span / round(span / gaps.min())] if gaps.size else []
    for spacing in [*candidates, *smallest]:
        if spacing > POSITION_TOLERANCE_MM:
            steps = (depths - depths.min()) / spacing
            if np.abs(steps - np.round(steps)).max() < SLICE_TOLERANCE:
                return float(spacing)
    return 0


def _read_seg(file: Path, dataset: Dataset, scan: Geometry | None) -> list[Region]:
    def get_macros(keyword: str) -> list[Dataset]:
        """Return each frame's item of a functional group: its own, or else the shared one."""
        shared = (dataset.get("SharedFunctionalGroupsSequence") or [{}])[0].get(keyword) or [Dataset()]
        return [(groups.get(keyword) or shared)[0] for groups in dataset.PerFrameFunctionalGroupsSequence]

    with translate_read_errors(file, "a DICOM segmentation"):
        positions = np.array([m.ImagePositionPatient for m in get_macros("PlanePositionSequence")], float)
        cosines = np.array([m.ImageOrientationPatient for m in get_macros("PlaneOrientationSequence")], float)
        measures = get_macros("PixelMeasuresSequence")[0]
        steps = cosines[0].reshape(2, 3) * np.array(measures.PixelSpacing, float).reshape(2, 1)[::-1]
        normal = np.cross(*steps) / np.linalg.norm(np.cross(*steps))
        stated = [abs(float(measures.get(key) or 0)) for key in ("SpacingBetweenSlices", "SliceThickness")]
        numbers = [m.get("ReferencedSegmentNumber") for m in get_macros("SegmentIdentificationSequence")]
        names = {int(s.SegmentNumber): str(s.get("SegmentLabel") or "") for s in dataset.SegmentSequence}
        is_label_map = dataset.SegmentationType == "LABELMAP"
        threshold = int(dataset.get("MaximumFractionalValue") or 1) / 2
        size = int(dataset.Columns), int(dataset.Rows)
    depths = positions @ normal
    # Empty slices are omitted, so gaps do not give the spacing. Writers often state the thickness as spacing.
    spacing = _find_spacing(depths, [stated[0], *_get_slice_spacings(scan, normal), stated[1]])
    if not spacing and not np.ptp(depths) > POSITION_TOLERANCE_MM:
        spacing = 1
    if not spacing or np.ptp(cosines, axis=0).max() > 1e-3:
        raise InputError(f"{file} has slices that lie on no regular grid, which is not supported.")
    affine = np.eye(4)
    affine[:3] = np.column_stack([*steps, spacing * normal, positions[depths.argmin()]])
    corners = np.round(apply_affine(np.linalg.inv(affine), positions)).astype(int)
    affine[:3, 3] = apply_affine(affine, corners.min(axis=0))
    corners -= corners.min(axis=0)
    shape = tuple(map(int, corners.max(axis=0) + np.array([*size, 1])))
    check_size(file, shape)

    def load(number: int) -> np.ndarray:
        indices = [index for index, each in enumerate(numbers) if is_label_map or each == number]
        volume = np.zeros(shape, bool, order="F")
        with warnings.catch_warnings(action="ignore"):
            # With no index, zip stops before decoding anything.
            for (x, y, z), image in zip(corners[indices], decode_frames(file, dataset, indices)):
                is_inside = image == number if is_label_map else image >= threshold
                volume[x : x + size[0], y : y + size[1], z] |= is_inside.T
        return volume

    grid = _create_grid(shape, LPS_TO_RAS @ affine, dataset.get("FrameOfReferenceUID"))
    return [Region(number, name, partial(load, number), grid) for number, name in names.items() if number]


def _get_slice_spacings(scan: Geometry | None, normal_lps: np.ndarray) -> list[float]:
    """Return the scan's spacing along `normal_lps`, in a list, if its slices have that normal."""
    if scan is None:
        return []
    steps = np.abs(normal_lps @ (LPS_TO_RAS @ scan.affine)[:3, :3])
    return [float(steps.max())] if np.sort(steps)[1] < 1e-3 * steps.max() else []


def _read_contours(file: Path, dataset: Dataset, scan: Geometry | None, note: Note) -> list[Region]:
    polygons = defaultdict(list)
    with translate_read_errors(file, "a DICOM structure set"):
        structures = {int(each.ROINumber): each for each in dataset.StructureSetROISequence}
        for structure in dataset.ROIContourSequence:
            for contour in structure.get("ContourSequence") or ():
                if contour.ContourGeometricType in CLOSED_CONTOUR_TYPES:
                    points = apply_affine(LPS_TO_RAS, _parse_points(contour))
                    polygons[int(structure.ReferencedROINumber)].append(points)
    contours = [polygon for group in polygons.values() for polygon in group]
    if not all(len(polygon) and np.isfinite(polygon).all() for polygon in contours):
        raise DamagedFileError(file)
    if excluded := sorted(structures.keys() - polygons.keys()):
        message = f"The structures {', '.join(map(str, excluded))} have no closed contour, and were left out."
        note(Diagnostic("roi_excluded", message, severity="info"))
    if scan is not None and not scan.oriented:
        raise InputError(f"{file} holds contours, but the scan states no position to align them by.")
    planes = np.array([(_compute_normal(polygon), polygon.mean(axis=0)) for polygon in contours])
    regions = []
    for number, group in sorted(polygons.items()):
        structure = structures.get(number, Dataset())
        shape, affine = _compute_contour_grid(file, group, planes, scan) if scan else ((0, 0, 0), np.eye(4))
        grid = _create_grid(shape, affine, structure.get("ReferencedFrameOfReferenceUID"))
        name = str(structure.get("ROIName") or "")
        regions.append(Region(number, name, partial(_rasterise_contours, group, grid), grid))
    return regions


def _parse_points(contour: Dataset) -> np.ndarray:
    """Return (points, 3), from the raw text: pydicom would create an object for each number."""
    value: Any = getattr(contour.get_item("ContourData"), "value", None) or ()
    numbers = value.strip(b"\0 ").split(b"\\") if isinstance(value, bytes) else value
    return np.array(numbers, float).reshape(-1, 3)


def _compute_normal(polygon: np.ndarray) -> np.ndarray:
    """Return twice the vector area of `polygon`."""
    return np.cross(polygon - polygon[0], np.roll(polygon, -1, axis=0) - polygon[0]).sum(axis=0)


def _compute_contour_grid(
    file: Path, polygons: list[np.ndarray], planes: np.ndarray, scan: Geometry
) -> tuple[tuple[int, ...], np.ndarray]:
    """Return the shape and affine of a grid with a slice on each polygon: part of the scan's if possible.

    `planes` (n, 2, 3) holds the normal and the centre of every contour in the file.
    """
    normal = max(map(_compute_normal, polygons), key=np.linalg.norm)  # the largest is the most accurate
    if np.linalg.norm(normal) < POSITION_TOLERANCE_MM**2:
        normal = np.linalg.inv(scan.affine)[scan.slice_axis, :3]
    normal = normal / np.linalg.norm(normal)
    if max(np.ptp(polygon @ normal) for polygon in polygons) > MAX_PLANE_ERROR_MM:
        raise InputError(f"{file} holds contours that are not parallel, which is not supported.")
    axes = np.roll(np.arange(3), 2 - np.abs(normal @ scan.affine[:3, :3] / scan.voxel_mm).argmax())
    affine, vertices = scan.affine[:, [*axes, 3]], np.concatenate(polygons)
    centres = planes[np.abs(planes[:, 0] @ normal) >= 0.9999 * np.linalg.norm(planes[:, 0], axis=1), 1]
    levels = apply_affine(np.linalg.inv(affine), np.concatenate([centres, vertices]))[:, 2]
    gaps = np.diff(np.unique(np.round(levels))).astype(int)
    skips_slices = len(gaps) > 1 and np.gcd.reduce(gaps) > 1
    if skips_slices or np.abs(levels - np.round(levels)).max() > SLICE_TOLERANCE:
        # They were drawn on another series. Each contour stands for a slab as thick as its slice spacing.
        depths = np.array([np.mean(polygon @ normal) for polygon in polygons])
        spacing = _find_spacing(np.concatenate([centres @ normal, depths]), []) or _find_spacing(depths, [])
        if not spacing and np.ptp(depths) > POSITION_TOLERANCE_MM:
            raise InputError(f"{file} holds contours on unevenly spaced slices, which is not supported.")
        row = affine[:3, 0] - (affine[:3, 0] @ normal) * normal
        row /= np.linalg.norm(row)
        # Finer than the scan, so that resampling adds little error, but not for the outline of the body.
        step = np.clip(np.ptp(vertices, axis=0).max() / 256, scan.voxel_mm.min() / 3, scan.voxel_mm.min())
        thickness = spacing or scan.voxel_mm[axes[2]]
        steps = [step * row, step * np.cross(normal, row), thickness * normal]
        affine[:3] = np.column_stack([*steps, polygons[0].mean(axis=0)])
    points = apply_affine(np.linalg.inv(affine), vertices)
    low, high = np.round(points.min(axis=0)) - 1, np.round(points.max(axis=0)) + 1
    affine[:3, 3] = apply_affine(affine, low)
    shape = tuple(int(length) for length in high - low + 1)
    check_size(file, shape)
    return shape, affine


def _rasterise_contours(polygons: list[np.ndarray], grid: Stack) -> np.ndarray:
    """Return the voxels whose centres lie inside an odd number of `polygons`: inner ones are holes."""
    volume = np.zeros(grid.data.shape[:3], bool)
    polygons = [apply_affine(np.linalg.inv(grid.affine), polygon) for polygon in polygons]
    for group in group_by(polygons, lambda polygon: round(polygon[:, 2].mean())):
        z = round(group[0][:, 2].mean())
        # Contours traced from a mask run through the centres of its edge voxels, which belong to it.
        is_traced = all(np.abs(polygon[:, :2] - np.round(polygon[:, :2])).max() < 0.01 for polygon in group)
        for polygon in group:
            volume[..., z] ^= _fill_polygon((polygon.round() if is_traced else polygon)[:, :2], volume.shape)
        for polygon in group * is_traced:
            vertices = np.round(polygon[:, :2]).astype(int)
            for start, step in zip(vertices, np.roll(vertices, -1, axis=0) - vertices):
                count = max(np.gcd(*step), 1)
                volume[*(start + np.outer(np.arange(count), step // count)).T, z] = True
    if not volume.any():  # smaller than a voxel
        volume[*np.round(polygons[0].mean(axis=0)).astype(int)] = True
    return volume


def _fill_polygon(vertices: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return the pixels inside `vertices` (n, 2), by the parity of the edges crossed along each row."""
    (x0, y0), (x1, y1) = vertices.T, np.roll(vertices, -1, axis=0).T
    rows = np.arange(shape[1])[:, None]
    row, edge = np.nonzero((y0 <= rows) != (y1 <= rows))
    crossings = x0[edge] + (row - y0[edge]) * (x1 - x0)[edge] / (y1 - y0)[edge]
    toggles = np.zeros(shape[:2], int)
    np.add.at(toggles, (np.ceil(crossings).astype(int), row), 1)
    return toggles.cumsum(axis=0) % 2 == 1
