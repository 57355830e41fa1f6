"""A result as tables: one row for each ROI, and curves against time."""

from itertools import chain, zip_longest
from typing import TYPE_CHECKING, Any

import numpy as np

from dcelib.results.result import Result, ResultSource
from dcelib.results.summary import RoiSummary, summarise_roi

if TYPE_CHECKING:
    import pandas as pd

# A table by column name. Saving a result does without pandas, whose import takes a twentieth of a run.
type Columns = dict[str, Any]

UNIT_SUFFIXES = {"1/min": "_per_min", "s": "_s", "mM min": "_mM_min"}
STATISTICS = ("mean", "sd", "median", "q1", "q3")
ROI_COLUMNS = [
    "label",
    "name",
    "voxel_count",
    "volume_ml",
    "fitted_count",
    "at_bound_count",
    "good_fit_fraction",
]


def compute_roi_table(source: ResultSource) -> pd.DataFrame:
    """Return `rois.csv`: each ROI's size, fit quality, map statistics, mean-curve fit and compartments.

    Parameters
    ----------
    source : Result or Analysis

    Returns
    -------
    pandas.DataFrame
        One row for each ROI.

    Examples
    --------
    >>> compute_roi_table(dcelib.Analysis(series="demo:phantom"))[["name", "voxel_count"]].values.tolist()
    [['Tumour', 2118]]
    """
    import pandas as pd

    return pd.DataFrame(build_roi_table(source.result))


def build_roi_table(result: Result) -> Columns:
    """Return `rois.csv`, with NaN in the columns that only other ROIs have."""
    rois = result.summary().get("rois") or [summarise_roi(result, roi) for roi in result.rois]
    rows = list(map(flatten_roi_summary, rois))
    return {
        name: [row.get(name, np.nan) for row in rows] for name in dict.fromkeys(chain(ROI_COLUMNS, *rows))
    }


def flatten_roi_summary(roi: RoiSummary) -> dict[str, Any]:
    """Return an entry of a summary's `rois` as a row of `rois.csv`."""
    voxels = roi["voxels"]
    size = roi["label"], roi["name"], roi["voxel_count"], roi["volume_ml"]
    quality = roi["voxel_count"] - voxels["not_fitted"], voxels["at_bound"], voxels["good_fit_fraction"]
    row: dict[str, Any] = dict(zip(ROI_COLUMNS, size + quality))
    for name, entry in (voxels["maps"] | roi["measures"]).items():
        unit = UNIT_SUFFIXES.get(entry["unit"], "")
        values = entry["mean"], entry["sd"], entry["median"], *entry["quartiles"]
        row |= {f"{name}_{statistic}{unit}": value for statistic, value in zip(STATISTICS, values)}
        if "median_within_bounds" in entry:
            row[f"{name}_median_within_bounds{unit}"] = entry["median_within_bounds"]
        if name in roi["mean_curve_fit"]:
            row[f"{name}_of_mean_curve{unit}"] = roi["mean_curve_fit"][name]
    if cam := roi["compartments"]:
        row["compartments"] = cam["count"]
        for name, *constants in zip(
            cam["names"], cam["ktrans_per_min"], cam["kep_per_min"], cam["mean_fractions"]
        ):
            columns = ("ktrans_{}_per_min", "kep_{}_per_min", "fraction_{}")
            row |= {column.format(_to_column(name)): value for column, value in zip(columns, constants)}
    return row


def build_aif_table(result: Result) -> Columns:
    """Return `aif.csv`: the plasma concentration at each frame."""
    return {"time_s": result.times_s, "plasma_mM": result.input_function.plasma}


def build_compartment_curve_table(result: Result) -> Columns:
    """Return `curves.csv`: the first ROI's mean curve, and that of a voxel filled by each compartment."""
    cam = result.compartments
    assert cam is not None
    filled = np.append(cam.ktrans, 1)[:, None] * cam.basis
    columns = {f"{_to_column(name)}_mM": curve for name, curve in zip(cam.names, filled)}
    return {"time_s": result.times_s, "tumour_mM": cam.mean_curve, **columns}


def build_roi_curve_table(result: Result) -> Columns:
    """Return `roi_curves.csv`: each ROI's mean curve and the voxel model's fit to it, frame by frame."""
    rows = [
        (roi.label, roi.name, *values)
        for roi in result.rois
        for values in zip_longest(
            result.times_s, roi.mean_curve, () if roi.fitted_curve is None else roi.fitted_curve
        )
    ]
    return dict(zip(("label", "name", "time_s", "mean_mM", "fitted_mM"), zip(*rows)))


def _to_column(name: str) -> str:
    return name.lower().replace(" ", "_")
