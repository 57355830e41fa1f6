"""How the voxels of a mask or map correspond to those of the scan, and resampling between the two."""

from functools import partial
from itertools import product
from typing import Literal, get_args

import numpy as np
from nibabel.affines import apply_affine

from dcelib._utils.validation import validate_choice
from dcelib.errors import Diagnostic, InputError
from dcelib.readers.stack import Note, Stack, format_shape, has_default_affine
from dcelib.study import Geometry, Study

VOXEL_TOLERANCE = 0.02  # headers round their geometry

type Alignment = Literal["position", "coordinates", "voxel"]


def list_corners(low: np.ndarray | int, high: np.ndarray | tuple[int, ...]) -> np.ndarray:
    """Return the 8 corners of the box from `low` to `high`."""
    return np.array(list(product(*zip(np.broadcast_to(low, 3), high))))


def is_integer_map(index_map: np.ndarray) -> bool:
    """Return whether the voxels of two grids coincide, so that no interpolation is needed."""
    return np.array_equal(index_map, np.round(index_map)) and round(abs(np.linalg.det(index_map))) == 1


def has_other_frame_of_reference(stack: Stack, study: Study, alignment: Alignment) -> bool:
    """Return whether `alignment` would compare positions that DICOM states to be unrelated."""
    return alignment == "position" and len({stack.frame_of_reference, study.frame_of_reference} - {""}) > 1


def compute_index_map(
    name: str, role: str, stack: Stack, scan: Geometry, alignment: Alignment, note: Note
) -> np.ndarray:
    """Return the affine from the scan's voxel indices to those of `stack`, and note what it implies.

    `name` is the input's path, for errors. `role`, such as "The mask", stands for it in diagnostics.
    """
    validate_choice("alignment", alignment, get_args(Alignment.__value__))
    shape = stack.data.shape[:3]
    sizes = f"{format_shape(shape)} and the scan {format_shape(scan.shape)}"
    if alignment == "voxel":
        if shape != scan.shape:
            raise InputError(f"{name} is {sizes}, so they cannot be matched voxel for voxel.", "alignment")
        return np.eye(4)
    exact = np.linalg.solve(stack.affine, scan.affine)
    rounded, corners = np.round(exact), list_corners(0, np.subtract(scan.shape, 1))  # type: ignore[arg-type]
    mapped_corners = apply_affine(rounded, corners)
    rounding_error = np.abs(mapped_corners - apply_affine(exact, corners)).max()
    coincides = rounding_error < VOXEL_TOLERANCE and is_integer_map(rounded)
    if coincides and set(map(tuple, mapped_corners)) == set(
        map(tuple, list_corners(0, np.subtract(shape, 1)))
    ):
        return rounded
    if shape == scan.shape and not (stack.geometry.oriented and scan.oriented):
        message = f"{role} was matched to the scan voxel for voxel, because one of them states no position."
        note(Diagnostic("matched_by_voxel", message))
        return np.eye(4)
    if not (stack.oriented and (scan.oriented or has_default_affine(scan.affine))):
        raise InputError(
            f"{name} is {sizes}, and one of them states no position to align them by. Save it on the scan's "
            "grid."
        )
    voxel_mm = stack.geometry.voxel_mm
    if shape == scan.shape and np.allclose(voxel_mm, scan.voxel_mm, rtol=0.01):
        distance_mm = np.linalg.norm(apply_affine(stack.affine - scan.affine, corners), axis=1)
        message = (
            f"{role} has the scan's shape and voxel size, but its header puts its voxels up to "
            f"{distance_mm.max():.3g} mm from the scan's. It was aligned by position. If it was made on this "
            "scan, its origin or orientation is wrong: set alignment to voxel."
        )
        note(Diagnostic("origin_differs", message, ("alignment",)))
    elif not stack.segments:  # segmentation formats crop as a matter of course
        message = (
            f"{role} is {sizes}, with voxels of {format_voxel_size(voxel_mm)} and "
            f"{format_voxel_size(scan.voxel_mm)}. It was aligned by position. Check the overlay."
        )
        note(Diagnostic("grid_differs", message, ("alignment",)))
    return rounded if coincides else exact


def format_voxel_size(voxel_mm: np.ndarray) -> str:
    return " x ".join(f"{length:.3g}" for length in voxel_mm) + " mm"


def create_overlap_error(name: str, stack: Stack, scan: Geometry) -> InputError:
    centres = [apply_affine(grid.affine, np.subtract(grid.shape, 1) / 2) for grid in (stack.geometry, scan)]
    message = (
        f"{name} does not overlap the scan: 0% of it lies inside, and the centres of the two grids are "
        f"{np.linalg.norm(centres[0] - centres[1]):.3g} mm apart. If it is from another visit, register it."
    )
    if stack.geometry.shape == scan.shape:
        return InputError(f"{message} If only its header is wrong, set alignment to voxel.", "alignment")
    return InputError(message)


def resample_volume(volume: np.ndarray, index_map: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Interpolate linearly, in float32. NaN does not spread, and the result is NaN outside `volume`."""
    if volume.shape == shape and np.array_equal(index_map, np.eye(4)):
        return volume.astype(np.float32)
    from scipy.ndimage import affine_transform

    transform = partial(affine_transform, matrix=index_map, output_shape=shape, output=np.float32)
    is_known = np.isfinite(volume)
    weights = is_known.astype(np.float32)
    result = transform(
        np.where(is_known, volume, 0), order=0 if is_integer_map(index_map) else 1, mode="nearest"
    )
    is_covered = transform(weights, order=0, mode="grid-constant") > 0
    if not is_known.all():
        np.divide(result, transform(weights, order=1, mode="nearest"), out=result, where=is_covered)
    result[~is_covered] = np.nan
    return result
