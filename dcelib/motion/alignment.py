"""Registration of single images: flip-angle images and maps to a series, and one visit to another."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from dcelib._utils.validation import validate_array, validate_choice
from dcelib.errors import InputError
from dcelib.motion.field import FieldBasis
from dcelib.motion.pyramid import (
    MIN_IMAGE_WIDTH,
    Level,
    build_level,
    find_body,
    plan_level_shapes,
    reduce_series,
)
from dcelib.motion.registration import BlockMatch, Schedule, match_blocks, refine_fields, warp_images
from dcelib.motion.resampling import fill_gaps, resample_map, resample_volume

__all__ = ["VisitRegistration", "align_images", "register_visits"]

RIGID_SCHEDULE = Schedule(noise_inflation=None, max_steps=10)
DEFORMABLE_SCHEDULE = Schedule(noise_inflation=6, max_steps=5)
MIN_DISPLACEMENT_VOXELS = 0.3  # RMS over the body; between contrasts, less may be the registration's error
MIN_AGREEMENT = 0.25  # mean squared local correlation; unrelated images reach about 0.1
MIN_AGREEMENT_GAIN = 1.05


def align_images(
    images: np.ndarray, reference: np.ndarray, voxel_size_mm: np.ndarray, is_rigid: bool, is_map: bool = False
) -> tuple[np.ndarray, float]:
    """Move each of `images` (x, y, z, n) to the position of `reference` (x, y, z).

    Returns the images and the largest RMS displacement in mm. An image that is in position already stays as
    it is, and if all are, `images` itself is returned with 0. `is_map` marks a quantitative map that rises
    with the signal, such as 1 / T1. It is interpolated linearly, and its extreme values are ignored.
    """
    if sorted(reference.shape)[1] < MIN_IMAGE_WIDTH:
        return images, 0.0
    basis = FieldBasis(reference.shape[::-1], voxel_size_mm[::-1])
    reference = fill_gaps(reference.T)
    body = find_body(reference)
    aligned, largest_mm = images, 0.0
    for index, image in enumerate(images.T):
        features = fill_gaps(image)
        if is_map:
            features = np.clip(features, *np.quantile(features[body], [0.02, 0.98]))
        field, before, after = _register_image(features, reference, basis, is_rigid)
        offsets = basis.compute_offsets(field, basis.shape)
        rms_voxels = np.sqrt(np.mean(offsets[:, body] ** 2, axis=1))
        if np.linalg.norm(rms_voxels) < MIN_DISPLACEMENT_VOXELS or after < max(
            MIN_AGREEMENT, MIN_AGREEMENT_GAIN * before
        ):
            continue
        if aligned is images:
            aligned = images.astype(np.float32, order="F")
        if is_map:
            aligned.T[index] = resample_map(image, offsets)
        else:
            resample_volume(image, offsets, aligned.T[index])
        largest_mm = max(largest_mm, float(np.linalg.norm(rms_voxels * basis.voxel_size_mm)))
    return aligned, largest_mm


@dataclass(frozen=True, eq=False)
class VisitRegistration:
    """The result of `register_visits`.

    Attributes
    ----------
    coordinates
        (3, x, y, z): for each voxel of the fixed image, its tissue's voxel coordinates in the moving one.
    moving_shape
        The shape of the moving image.
    correlation
        The RMS local correlation of the two images over the body, after registration, from 0 to 1.
    """

    coordinates: np.ndarray
    moving_shape: tuple[int, ...]
    correlation: float

    def resample_map(self, values: ArrayLike) -> np.ndarray:
        """Return a map of the moving visit on the fixed grid: linear, and NaN where most weight is on NaN."""
        array = validate_array("values", values)
        if array.shape != self.moving_shape:
            raise InputError(
                f"values must have the moving image's shape {self.moving_shape}; got {array.shape}."
            )
        is_known = np.isfinite(array)
        total, weight = (
            ndimage.map_coordinates(part.astype(np.float32), self.coordinates, order=1, mode="nearest")
            for part in (np.where(is_known, array, 0), is_known)
        )
        sizes = np.reshape(self.moving_shape, (3, 1, 1, 1))
        is_inside = (np.abs(self.coordinates - (sizes - 1) / 2) <= sizes / 2).all(axis=0)
        return np.divide(total, weight, out=np.full_like(total, np.nan), where=is_inside & (weight >= 0.5))

    def resample_mask(self, mask: ArrayLike) -> np.ndarray:
        """Return an ROI of the moving visit on the fixed grid."""
        return self.resample_map((np.asarray(mask) != 0).astype(np.float32)) >= 0.5


def register_visits(
    fixed: ArrayLike,
    fixed_affine: ArrayLike,
    moving: ArrayLike,
    moving_affine: ArrayLike,
    method: str = "deformable",
) -> VisitRegistration:
    """Register one visit's anatomy to another's, to carry ROIs and maps across.

    The grids may differ. The affines supply voxel sizes and orientation; their origins are not trusted, as
    the table moves between visits. A tumour that has changed does not drive the registration: it follows the
    tissue around it.

    Parameters
    ----------
    fixed, moving
        (x, y, z) images of similar contrast, such as the mean of each visit's frames before contrast.
    fixed_affine, moving_affine
        (4, 4): voxel indices to mm.
    method
        "deformable" or "rigid".

    Returns
    -------
    VisitRegistration
        Resamples maps and masks from the grid of `moving` to that of `fixed`.

    Examples
    --------
    >>> from dcelib.phantoms.scanner import simulate_scan
    >>> first, second = simulate_scan(0, subject=0), simulate_scan(1, subject=0, offset_mm=(9, -6, 0))
    >>> fixed, moving = first.signal[..., 0], second.signal[..., 0]
    >>> registration = register_visits(fixed, first.affine, moving, second.affine)
    >>> carried = registration.resample_mask(second.tumour)
    >>> bool((carried & first.tumour).sum() > 0.9 * first.tumour.sum())
    True
    """
    validate_choice("method", method, ("deformable", "rigid"))
    fixed_image, fixed_matrix = _validate_visit("fixed", fixed, fixed_affine)
    moving_image, moving_matrix = _validate_visit("moving", moving, moving_affine)
    basis = FieldBasis(fixed_image.shape[::-1], np.linalg.norm(fixed_matrix, axis=0)[::-1])
    matrix = np.linalg.solve(moving_matrix, fixed_matrix)  # fixed voxels to moving voxels

    def register(offset: np.ndarray, is_rigid: bool) -> tuple[np.ndarray, float]:
        resampled = ndimage.affine_transform(
            moving_image, matrix, offset, fixed_image.shape, order=1, mode="nearest"
        )
        field, _, agreement = _register_image(resampled.T, fixed_image.T, basis, is_rigid)
        return basis.compute_offsets(field, basis.shape)[::-1].transpose(0, 3, 2, 1), agreement

    # Start from the better of two guesses: the centres of the images coincide, or those of the bodies.
    images = moving_image, fixed_image
    centres = [(np.array(image.shape) - 1) / 2 for image in images]
    centroids = [np.array(ndimage.center_of_mass(find_body(image))) for image in images]
    offsets = [moving_point - matrix @ fixed_point for moving_point, fixed_point in (centres, centroids)]
    offset = max(offsets, key=lambda guess: register(guess, is_rigid=True)[1])
    displacement, agreement = register(offset, method == "rigid")
    coordinates = np.tensordot(matrix, np.indices(fixed_image.shape, np.float32) + displacement, 1)
    coordinates = (coordinates + offset[:, None, None, None]).astype(np.float32)
    return VisitRegistration(coordinates, moving_image.shape, float(np.sqrt(agreement)))


def _register_image(
    image: np.ndarray, target: np.ndarray, basis: FieldBasis, is_rigid: bool
) -> tuple[np.ndarray, float, float]:
    """The field (3, modes), and the mean squared local correlation over the body before and after it."""
    shapes = plan_level_shapes(basis.shape, basis.voxel_size_mm)
    working = [reduce_series(volume[None], shapes[-1]) for volume in (image, target)]
    pairs = [
        (build_level(working[0], shape, basis), build_level(working[1], shape, basis)) for shape in shapes
    ]

    def compare(moving: Level, fixed: Level, warped: np.ndarray, missing: np.ndarray) -> BlockMatch:
        return match_blocks(moving, warped, missing, fixed.images)

    fields = rigid = zero = np.zeros((1, 3, len(basis.orders)))
    for pair in pairs:
        fields = rigid = refine_fields(pair[0], basis, fields, partial(compare, *pair), RIGID_SCHEDULE)[0]
    for pair in [] if is_rigid else pairs[1:] or pairs:
        fields = refine_fields(pair[0], basis, fields, partial(compare, *pair), DEFORMABLE_SCHEDULE, rigid)[0]

    moving, fixed = pairs[-1]
    body = find_body(working[1][0], fixed.block_counts).ravel()
    before, after = (
        float(
            np.mean(
                compare(moving, fixed, *warp_images(moving.images, basis, trial)).correlation[0, body] ** 2
            )
        )
        for trial in (zero, fields)
    )
    return fields[0], before, after


def _validate_visit(name: str, image: ArrayLike, affine: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """The image without gaps, and the affine's linear part."""
    array, matrix = validate_array(name, image), validate_array(f"{name}_affine", affine).astype(float)
    if array.ndim != 3 or sorted(array.shape)[1] < MIN_IMAGE_WIDTH or not np.isfinite(array).any():
        raise InputError(
            f"{name} must be an (x, y, z) image at least {MIN_IMAGE_WIDTH} voxels wide, with finite values; "
            f"got shape {array.shape}."
        )
    if matrix.shape != (4, 4) or not np.isfinite(matrix).all() or np.linalg.matrix_rank(matrix[:3, :3]) < 3:
        raise InputError(f"{name}_affine must be an invertible 4 x 4 matrix; got {matrix.tolist()}.")
    return fill_gaps(array), matrix[:3, :3]
