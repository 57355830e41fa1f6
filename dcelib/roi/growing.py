"""A lesion's mask, grown from one voxel.

Candidates are the contours around the seed, in its slice, of several images of enhancement. The one whose
edge is steepest all the way round is followed through the neighbouring slices.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from dcelib.errors import Diagnostic, InputError
from dcelib.preprocessing.enhancement import Enhancement

__all__ = ["GrownLesion", "grow_lesion"]

# These constants were chosen on simulated scans, with the demo scans in view.
SEARCH_RADIUS_MM = 100.0  # in the slice
SMOOTHING_SD = 0.6  # voxels
LEVEL_COUNT = 36
MIN_AREA = 9  # voxels
MAX_BODY_FRACTION = 0.3  # of the body's cross-section; more is an organ
NECK_RATIO = 0.5  # parts narrower than this fraction of the lesion's width are vessels or bridges
EDGE_QUANTILE = 0.1  # of the gradient along a contour: an edge that is open on one side scores low
# A contour's score is its edge over powers of its surroundings' spread and of its area in voxels. Without
# the area, an organ beats the lesion in it.
SPREAD_OFFSET, SPREAD_EXPONENT, AREA_OFFSET, SIZE_EXPONENT = 0.4, 1.5, 100, 0.75
MAX_ORGAN_SPREAD = 0.2  # an organ around a lesion is more uniform than this
MAX_HOT_SPOT_RATIO = 8  # of areas: an isolated tumour may be this much larger than its brightest part
MAX_ISOLATED_FRACTION = 0.1  # of an isolated tumour's surroundings may enhance, as passing vessels do
MAX_OPEN_FRACTION = 0.3  # of a mask's edge may lack contrast without a diagnostic
MIN_EDGE_GRADIENT = 0.05  # of the lesion's height, for each voxel: less is no edge
MAX_SECTION_RATIO = 4  # of another slice's area to the seed's, without a diagnostic
RIVAL_AREA_RATIO, RIVAL_SCORE_RATIO = 0.2, 0.7  # a contour this small with this score is a rival
MIN_ENHANCING_FRACTION = 0.2  # of a section; a necrotic core can be the rest
MIN_BASELINE_FRACTION = 0.3  # of the slice's mean; dividing by less would amplify noise
MAX_SEED_OFFSET, MAX_BRIGHTNESS_RATIO = 0.5, 1.5  # in radii, and over the seed's level
MIN_OVERLAP, MAX_REFINED_RATIO = 0.7, 2.5  # of contours that show one lesion: Jaccard index, and areas
MIN_TUMOUR_UPTAKE = 0.2  # of a hot spot's, in the rest of its tumour
# Between slices: the growth of the area before and after it has tapered to TAPERED_AREA of its maximum.
MAX_GROWTH, MAX_TAPERED_GROWTH, TAPERED_AREA = 3, 1.5, 0.5
MIN_RELATIVE_AREA = 0.05  # only a vessel could continue from a smaller section
VESSEL_PEAK_RATIO, FAT_BASELINE_RATIO = 1.5, 1.4  # over the lesion's high values


@dataclass(frozen=True)
class GrownLesion:
    """A lesion's mask, and what casts doubt on it."""

    mask: np.ndarray  # (x, y, z) bool
    diagnostics: tuple[Diagnostic, ...] = ()


@dataclass(frozen=True)
class _Contour:
    section: np.ndarray  # the inside, in the seed's slice
    threshold: Callable[[int], np.ndarray]  # the voxels of a slice that are above the contour's level
    image: np.ndarray  # (slices, rows, columns)
    level: float = 0.0
    half_maximum: float = 0.0  # the level midway between the inside and the surroundings
    score: float = 0.0
    spread: float = 0.0  # the interquartile range of the surroundings, relative to the lesion's height
    open_fraction: float = 0.0  # of the contour, where there is no edge


def grow_lesion(
    enhancement: Enhancement,
    seed_voxel: Sequence[int],
    voxel_mm: ArrayLike = (1, 1, 1),
    max_volume_ml: float | None = None,
) -> GrownLesion:
    """Find the enhancing lesion around a voxel, with its core.

    Parameters
    ----------
    enhancement
    seed_voxel
        (i, j, k), from 0.
    voxel_mm
        The voxel size.
    max_volume_ml
        The best contour within this volume is taken. If there is none, the lesion is cut to it.

    Returns
    -------
    GrownLesion
        The mask, with a diagnostic if it may have leaked or was cut.
    """
    shape, seed = enhancement.uptake.shape, tuple(int(index) for index in seed_voxel)
    if not all(0 <= index < size for index, size in zip(seed, shape)):
        message = f"The seed voxel {seed} lies outside the image of {shape}; indices count from 0."
        raise InputError(message, "seed_voxel")
    axis, spacing = enhancement.slice_axis, np.asarray(voxel_mm, float)
    radii = np.where(np.arange(3) == axis, shape, SEARCH_RADIUS_MM / spacing).astype(int)
    box = tuple(slice(max(index - radius, 0), index + radius + 1) for index, radius in zip(seed, radii))
    early, uptake, baseline, peak, enhancing = (
        np.moveaxis(getattr(enhancement, name)[box], axis, 0)
        for name in ("early", "uptake", "baseline_signal", "peak", "enhancing")
    )
    z, start = seed[axis], np.zeros(uptake.shape[1:], bool)
    start[tuple(np.delete(np.subtract(seed, [part.start for part in box]), axis))] = True
    # A lesion may differ from its organ only in its first pass, or by being darker before contrast.
    images = [uptake, early]
    if np.nanmax(baseline[z], initial=0) > 0:
        images.append(uptake / np.fmax(baseline, MIN_BASELINE_FRACTION * np.nanmean(baseline[z])))
    max_area = MAX_BODY_FRACTION * enhancement.body_area(z)

    smoothed = _smooth_slice(uptake, z)
    seed_level = _find_enclosing_level(smoothed, start)

    def is_plausible(section: np.ndarray) -> bool:
        return bool(
            MIN_AREA <= section.sum() <= max_area and enhancing[z][section].mean() > MIN_ENHANCING_FRACTION
        )

    def is_candidate(section: np.ndarray) -> bool:
        if not is_plausible(section):
            return False
        # A contour that lies to one side of the seed and is far brighter has taken in another organ.
        offset = np.linalg.norm(np.argwhere(section).mean(axis=0) - np.argwhere(start))
        is_off_centre = offset > MAX_SEED_OFFSET * np.sqrt(section.sum() / np.pi)
        return not (
            is_off_centre and np.quantile(smoothed[section], 0.75) > MAX_BRIGHTNESS_RATIO * seed_level
        )

    contours = [contour for image in images for contour in _find_contours(image, z, start, is_candidate)]
    contours.sort(key=lambda contour: -contour.score)
    if contours:
        contours.insert(0, _refine_contour(contours, uptake))
    isolated = _find_isolated_tumour(enhancing, uptake, z, start, is_plausible)
    if isolated and (not contours or _is_hot_spot(contours[0], isolated.section, uptake[z])):
        contours.insert(0, isolated)
    if not contours:
        raise InputError(
            f"No enhancing lesion stands out around the seed voxel {seed}. "
            "Put the seed near the tumour's middle, or give a mask.",
            "seed_voxel",
            "mask",
        )

    voxel_ml = spacing.prod() / 1000
    max_count = np.inf if max_volume_ml is None else max(int(max_volume_ml / voxel_ml), 1)
    for contour in [contour for contour in contours if contour.section.sum() <= max_count] + contours[:1]:
        region = _trim_surface(_follow_slices(contour, z, len(uptake)), peak, baseline)
        if region.sum() <= max_count:
            break
    mask = np.zeros(shape, bool)
    mask[box] = np.moveaxis(region, 0, axis)
    if mask.sum() > max_count:
        voxels = np.argwhere(mask)
        farthest = np.argsort(np.linalg.norm((voxels - seed) * spacing, axis=1))[int(max_count) :]
        mask[tuple(voxels[farthest].T)] = False
        message = (
            f"No edge encloses {max_volume_ml:g} mL or less, so the lesion was cut to that around the seed."
        )
        return GrownLesion(mask, (Diagnostic("seed_volume_limited", message, ("seed_volume_ml", "mask")),))
    if causes := list(_find_leak_causes(contour, contours, region)):
        message = (
            f"The lesion grown from the seed ({mask.sum() * voxel_ml:.3g} mL) may have leaked into other "
            f"tissue: {'; '.join(causes)}. Check its outline, and limit its volume or give a mask."
        )
        return GrownLesion(mask, (Diagnostic("seed_leaked", message, ("seed_volume_ml", "mask")),))
    return GrownLesion(mask)


def _smooth_slice(image: np.ndarray, z: int) -> np.ndarray:
    return ndimage.gaussian_filter(np.nan_to_num(image[z]), SMOOTHING_SD)


def _find_enclosing_level(plane: np.ndarray, start: np.ndarray) -> float:
    """Return the highest level whose contour encloses `start`: its own, or that of a rim around it."""
    levels = np.geomspace(1, 0.01, 2 * LEVEL_COUNT) * max(plane.max(), 1e-12)
    return next((level for level in levels if ndimage.binary_fill_holes(plane > level)[start].all()), 0.0)


def _refine_contour(contours: list[_Contour], uptake: np.ndarray) -> _Contour:
    """Move the first of `contours` to its half maximum, in `uptake` if that shows the same region."""
    best = contours[0]
    similar = [
        other
        for other in contours
        if (other.section & best.section).sum() > MIN_OVERLAP * (other.section | best.section).sum()
    ]
    best = next((other for other in similar if other.image is uptake), best)  # motion distorts it least
    rivals = [
        c
        for c in contours
        if c.image is best.image and c.section.sum() < MAX_REFINED_RATIO * best.section.sum()
    ]
    return replace(
        min(rivals, key=lambda other: abs(other.level - best.half_maximum)), score=contours[0].score
    )


def _find_contours(
    image: np.ndarray, z: int, start: np.ndarray, is_plausible: Callable[[np.ndarray], bool]
) -> Iterator[_Contour]:
    """Yield the scored contours of slice `z` of `image` that enclose `start`."""
    plane = _smooth_slice(image, z)
    gradient = ndimage.gaussian_gradient_magnitude(plane, SMOOTHING_SD)
    top = _find_enclosing_level(plane, start)
    for level in top * np.linspace(1, 0, LEVEL_COUNT, endpoint=False) if top else ():
        section = _select_section(plane > level, start)
        if not is_plausible(section):
            continue
        area, height = section.sum(), max(np.quantile(plane[section], 0.75), top)
        edge = gradient[ndimage.binary_dilation(section) ^ ndimage.binary_erosion(section, border_value=1)]
        surroundings = _get_surroundings(section)
        # Noise makes edges too. A hot spot has a weak side, and both tumour and background around it.
        strength = (np.quantile(edge, EDGE_QUANTILE) - np.quantile(gradient[surroundings], 0.25)) / height
        spread = np.ptp(np.quantile(plane[surroundings], [0.25, 0.75])) / height
        yield _Contour(
            section,
            partial(lambda level, index: _smooth_slice(image, index) > level, level),
            image,
            level,
            (np.median(plane[section]) + np.median(plane[surroundings])) / 2,
            strength / (SPREAD_OFFSET + spread) ** SPREAD_EXPONENT / (AREA_OFFSET + area) ** SIZE_EXPONENT,
            float(spread),
            float(np.mean(edge < MIN_EDGE_GRADIENT * height)),
        )


def _find_isolated_tumour(
    enhancing: np.ndarray,
    uptake: np.ndarray,
    z: int,
    start: np.ndarray,
    is_plausible: Callable[[np.ndarray], bool],
) -> _Contour | None:
    """Return the enhancing region around `start`, if its surroundings do not enhance, as in the brain.

    Gaps in the rim around a necrotic core are closed with the smallest disc that does so.
    """

    def close_gaps(radius: int, index: int) -> np.ndarray:
        if not radius or not enhancing[index].any():
            return enhancing[index]
        labels = ndimage.label(enhancing[index])[0]
        clusters = enhancing[index] & (np.bincount(labels.ravel()) >= MIN_AREA)[labels]
        return ndimage.distance_transform_edt(ndimage.distance_transform_edt(~clusters) <= radius) > radius

    for radius in 0, 2, 4, 8, 16:
        section = _select_section(close_gaps(radius, z), start)
        if is_plausible(section):
            is_isolated = enhancing[z][_get_surroundings(section)].mean() < MAX_ISOLATED_FRACTION
            return _Contour(section, partial(close_gaps, radius), uptake) if is_isolated else None
    return None


def _is_hot_spot(contour: _Contour, tumour: np.ndarray, uptake: np.ndarray) -> bool:
    """Test whether `contour` is only the bright part of `tumour`, and not a lesion in an organ."""
    if contour.spread > MAX_ORGAN_SPREAD:
        return True
    remainder = tumour & ~ndimage.binary_dilation(contour.section, iterations=2)
    is_bright = remainder.any() and np.nanmean(uptake[remainder]) > MIN_TUMOUR_UPTAKE * np.nanmean(
        uptake[contour.section]
    )
    return bool(is_bright and tumour.sum() < MAX_HOT_SPOT_RATIO * contour.section.sum())


def _find_leak_causes(contour: _Contour, contours: list[_Contour], region: np.ndarray) -> Iterator[str]:
    area = contour.section.sum()
    if contour.open_fraction > MAX_OPEN_FRACTION:
        yield f"{contour.open_fraction:.0%} of its outline follows no edge"
    if region.sum(axis=(1, 2)).max() > MAX_SECTION_RATIO * area:
        yield "it is far wider in other slices than in the seed's"
    small = [other for other in contours if other.section.sum() < RIVAL_AREA_RATIO * area]
    if any(other.score > RIVAL_SCORE_RATIO * contour.score > 0 for other in small):
        yield "a much smaller region around the seed stands out too"


def _get_surroundings(section: np.ndarray) -> np.ndarray:
    """Mask the voxels around `section`, out to half its radius."""
    distance = ndimage.distance_transform_edt(~section)
    return (distance > 0) & (distance <= max(0.5 * np.sqrt(section.sum() / np.pi), 4))


def _follow_slices(contour: _Contour, z: int, slice_count: int) -> np.ndarray:
    """Extend the contour from slice `z` in both directions, to a (slices, rows, columns) mask."""
    mask = np.zeros((slice_count, *contour.section.shape), bool)
    mask[z] = contour.section
    for step, end in (1, slice_count), (-1, -1):
        has_tapered = False
        for index in range(z + step, end, step):
            previous = mask[index - step]
            section = _select_section(contour.threshold(index), previous)
            # A section that is mostly new, or widens after the lesion has tapered, is something else.
            if section.sum() > (MAX_TAPERED_GROWTH if has_tapered else MAX_GROWTH) * previous.sum():
                section &= ndimage.binary_erosion(previous)
            mask[index] = section
            relative_area = section.sum() / mask.sum(axis=(1, 2)).max()
            has_tapered = relative_area < TAPERED_AREA
            if relative_area < MIN_RELATIVE_AREA:
                break
    return mask


def _trim_surface(mask: np.ndarray, peak: np.ndarray, baseline: np.ndarray) -> np.ndarray:
    """Remove the surface voxels that are a passing vessel or fat."""
    box = ndimage.find_objects(ndimage.maximum_filter(mask, 3).astype(np.uint8))[0]
    inside = mask[box]
    is_vessel = peak[box] > VESSEL_PEAK_RATIO * np.nanquantile(peak[box][inside], 0.9)
    is_fat = baseline[box] > FAT_BASELINE_RATIO * np.nanquantile(baseline[box][inside], 0.75)
    cross = ndimage.generate_binary_structure(2, 1)[None]
    trimmed = ndimage.binary_erosion(inside, cross, 2, is_vessel | is_fat, border_value=1)
    mask[box] = trimmed if trimmed.any() else inside
    return mask


def _select_section(above: np.ndarray, start: np.ndarray) -> np.ndarray:
    """Return the part of `above` that overlaps `start` most, with holes filled and thin branches cut."""
    region = _select_component(ndimage.binary_fill_holes(above), start)
    if not region.any():
        return region
    depth = ndimage.distance_transform_edt(np.pad(region, 1))[1:-1, 1:-1]
    distance = ndimage.distance_transform_edt(~start)
    # The lesion's half-width is the radius of the largest disc that fits in the region and reaches `start`.
    radius = NECK_RATIO * depth[depth > distance].max()
    core = _select_component(depth > radius, distance <= radius + 1)
    return region & (ndimage.distance_transform_edt(~core) <= radius + 1) if core.any() else core


def _select_component(mask: np.ndarray, start: np.ndarray) -> np.ndarray:
    labels = ndimage.label(mask)[0]
    overlapping = labels[start & mask]
    return labels == (np.bincount(overlapping).argmax() if overlapping.size else -1)
