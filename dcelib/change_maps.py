"""Visits registered to the first: its ROIs carried to the others, and each voxel's change."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from dcelib import longitudinal
from dcelib.errors import InputError
from dcelib.motion import register_visits
from dcelib.repeatability import Z
from dcelib.results import Result, ResultSource
from dcelib.roi.run_length import encode_outlines

if TYPE_CHECKING:
    from dcelib.pipeline.analysis import Analysis

__all__ = ["ChangeMap", "carry_rois", "compute_change_maps", "summarise_change_maps"]

MIN_CORRELATION = 0.7  # of two registered images; below it they share under half of their variance
# The SD of a position that is known to within a voxel, as a fraction of the voxel.
POSITION_SD = 12**-0.5


@dataclass(frozen=True)
class ChangeMap:
    """One parameter at a later visit against the first. Arrays are on the first visit's grid."""

    ratio: np.ndarray  # (x, y, z) later over first; NaN outside the ROI and where either has no value
    direction: np.ndarray  # (x, y, z) +1 or -1 where the change exceeds its 95% limit, else 0; NaN as `ratio`
    correlation: float  # RMS local correlation of the two anatomical images after registration

    @property
    def is_registered(self) -> bool:
        """Whether the images agree well enough to compare voxels. If not, the arrays are all NaN."""
        return self.correlation >= MIN_CORRELATION


def carry_rois(visits: Mapping[str, Analysis]) -> dict[str, Analysis]:
    """Give each visit that has no ROI those of the first visit, registered to its anatomy.

    Parameters
    ----------
    visits
        Analyses by label, in time order.

    Returns
    -------
    dict
        The analyses under the same labels. One that had an ROI is unchanged.

    Raises
    ------
    InputError
        If a visit's anatomy does not match the first visit's after registration.
    """
    first, carried = next(iter(visits.values())), dict(visits)
    for label, analysis in visits.items():
        if analysis.rois or not first.rois:
            continue
        registration = register_visits(*_get_anatomy(analysis), *_get_anatomy(first))
        rois = [replace(roi, mask=registration.resample_mask(roi.mask)) for roi in first.rois]
        rois = [roi for roi in rois if roi.mask.any()]
        if not rois or not registration.correlation >= MIN_CORRELATION:
            raise InputError(
                f"Visit {label} has no mask, and the first visit's could not be carried to it: the "
                f"registered images correlate by {registration.correlation:.2f}. Give it a mask of its own.",
                "mask",
            )
        carried[label] = analysis.replace(outline=encode_outlines(rois))
    return carried


def compute_change_maps(
    visits: Mapping[str, ResultSource], parameter: str = "ktrans", roi: str | None = None
) -> dict[str, ChangeMap]:
    """Register each later visit to the first, and compare a parameter's maps voxel by voxel.

    Parameters
    ----------
    visits
        Results or analyses by label, in time order.
    parameter
        A map that has standard errors, such as "ktrans" or "ve".
    roi
        The name of an ROI of the first visit; the default is its first.

    Returns
    -------
    dict
        A `ChangeMap` for each visit but the first.

    Notes
    -----
    A voxel's limit combines both fits' standard errors, which include their input functions', and the
    change that an error of position would cause in the first visit's map.

    Examples
    --------
    >>> from dcelib import Analysis
    >>> from dcelib.phantoms.scanner import simulate_scan
    >>> scans = (simulate_scan(seed, subject=0, shape=(48, 40, 4), frame_time=6) for seed in (0, 1))
    >>> visits = {label: Analysis(series=scan, compartments="none") for label, scan in zip("ab", scans)}
    >>> compute_change_maps(visits)["b"].is_registered
    True
    """
    results = {label: source.result for label, source in visits.items()}
    for label, result in results.items():
        if f"{parameter}_se" not in result.maps or result.underlay is None:
            raise InputError(
                f"Visit {label} has no map of {parameter} with standard errors and anatomy. Choose another "
                "parameter, or analyse it again."
            )
    (first_label, first), *later = results.items()
    indices = longitudinal.match_rois({label: result.summary() for label, result in results.items()})
    index = indices.get(roi or next(iter(indices)), {}).get(first_label)
    if index is None:
        raise InputError(f"roi must name an ROI of visit {first_label}; got {roi!r}.")
    mask = first.rois[index].to_mask(first.geometry.shape) if first.rois else first.region
    map_names = parameter, f"{parameter}_se"
    before, before_sd = (first.maps[name].values for name in map_names)
    position_variance = POSITION_SD**2 * _compute_squared_gradient(before)
    change_maps = {}
    for label, result in later:
        registration = register_visits(*_get_anatomy(first), *_get_anatomy(result))
        after, after_sd = (registration.resample_map(result.maps[name].values) for name in map_names)
        valid = mask & (before > 0) & (after >= 0) & (registration.correlation >= MIN_CORRELATION)
        ratio = np.divide(after, before, out=np.full(mask.shape, np.nan), where=valid)
        shared = longitudinal.get_shared_variance(parameter, first.summary(), result.summary())
        variance = np.maximum(before_sd**2 + after_sd**2 - shared * (before**2 + after**2), 0)
        exceeds = np.abs(after - before) > Z * np.sqrt(variance + position_variance)
        change_maps[label] = ChangeMap(ratio, np.sign(ratio - 1) * exceeds, float(registration.correlation))
    return change_maps


def summarise_change_maps(change_maps: Mapping[str, ChangeMap]) -> pd.DataFrame:
    """Tabulate the `change_maps` of `compute_change_maps`.

    Returns
    -------
    pandas.DataFrame
        One row for each visit: the images' ``correlation``, the compared voxels' ``voxel_count`` and
        ``median_ratio``, and their ``decreased_fraction`` and ``increased_fraction``.
    """
    rows = {}
    for label, change in change_maps.items():
        valid = np.isfinite(change.ratio)
        direction = pd.Series(change.direction[valid])
        rows[label] = {
            "correlation": change.correlation,
            "voxel_count": valid.sum(),
            "median_ratio": pd.Series(change.ratio[valid]).median(),
            "decreased_fraction": (direction < 0).mean(),
            "increased_fraction": (direction > 0).mean(),
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("visit")


def _get_anatomy(source: Analysis | Result) -> tuple[np.ndarray, np.ndarray]:
    """The image before contrast (for a series in mM, its peak), and its affine."""
    if isinstance(source, Result):
        baseline, peak, geometry = source.underlay, source.enhanced_image, source.geometry
    else:
        baseline, peak, geometry = (
            source.enhancement.baseline_signal,
            source.enhancement.peak,
            source.study.geometry,
        )
    assert baseline is not None and peak is not None
    return np.nan_to_num(baseline if np.nan_to_num(baseline).any() else peak), geometry.affine


def _compute_squared_gradient(values: np.ndarray) -> np.ndarray:
    """Per voxel squared, summed over the axes; each is the mean over the neighbours that have a value."""
    total = np.zeros(values.shape, np.float32)
    for axis in range(3):
        steps = np.diff(values, axis=axis, prepend=np.float32(np.nan), append=np.float32(np.nan)) ** 2
        sides = np.stack([np.delete(steps, index, axis) for index in (0, -1)])
        total += np.nansum(sides, axis=0) / np.maximum(np.isfinite(sides).sum(axis=0), 1)
    return total
