"""The numbers of a result as plain JSON types. docs/outputs.md describes the keys."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

import numpy as np
from pydantic_core import from_json, to_json

from dcelib.cam.result import Compartments
from dcelib.roi.statistics import Distribution, describe_distribution
from dcelib.settings import Settings

if TYPE_CHECKING:
    from dcelib.results.result import Result, ResultSource, RoiResult

FORMAT = 1  # keys are only ever added within a format
PARAMETERS = ("ktrans", "kep", "ve", "vp", "fp", "ps", "delay")
MEASURES = ("iauc60", "auc", "early_enhancement", "late_enhancement", "ser", "t1", "r_squared")
GOOD_FLAGS = (0, 8)  # of `voxels.uncertainty.FLAGS`


class CompartmentSummary(TypedDict):
    count: int
    method: str
    names: list[str]
    ktrans_per_min: list[float]
    kep_per_min: list[float]
    ktrans_interval: list[list[float | None]]
    kep_interval: list[list[float | None]]
    ktrans_source: NotRequired[list[str]]
    mean_fractions: list[float]
    partial_volume_fraction: float
    delay_s: float
    dropped_frames: int
    voxels_used: int
    voxels_excluded: int
    mdl: dict[str, float]


class VoxelSummary(TypedDict):
    model: str
    delay_fitted: bool
    region: str
    in_image: int
    in_region: int
    not_fitted: int
    at_bound: NotRequired[int | None]
    good_fit_fraction: NotRequired[float | None]
    maps: dict[str, Distribution]


class RoiSummary(TypedDict):
    label: int
    name: str
    voxel_count: int
    volume_ml: float
    voxels: VoxelSummary
    measures: dict[str, Distribution]
    mean_curve_fit: dict[str, float | None]
    compartments: CompartmentSummary | None


class Summary(TypedDict):
    """`summary.json`. Results of dcelib 0.1 lack the keys that are not required."""

    format: int
    version: str
    times_s: list[float]
    baseline_frames: list[int]
    acquisition: dict[str, dict[str, Any]]
    aif: dict[str, Any]
    compartments: CompartmentSummary | None
    voxels: VoxelSummary
    rois: NotRequired[list[RoiSummary]]
    motion: NotRequired[dict[str, Any] | None]
    diagnostics: NotRequired[list[dict[str, Any]]]
    warnings: list[str]
    credit: str
    truth: NotRequired[dict[str, list[float]]]


def build_summary(result: Result) -> Summary:
    """Summarise a result. `compartments` and `voxels` describe its first ROI."""
    input_function = result.input_function
    rois = [summarise_roi(result, roi) for roi in result.rois]
    content = {
        "format": FORMAT,
        "version": result.version,
        "times_s": result.times_s,
        "baseline_frames": result.baseline_frames,
        "acquisition": {name: entry._asdict() for name, entry in result.acquisition.items()},
        "aif": {
            "source": input_function.source,
            "voxels": input_function.voxels,
            "peak_plasma_mM": input_function.plasma.max(),
            "scale": asdict(input_function.scale),
            "candidates": [asdict(candidate) for candidate in input_function.candidates],
        },
        "compartments": rois[0]["compartments"] if rois else None,
        "voxels": rois[0]["voxels"] if rois else _summarise_voxels(result, result.region_index),
        "rois": rois,
        "motion": result.motion.summarize() if result.motion else None,
        "diagnostics": [asdict(diagnostic) for diagnostic in result.diagnostics],
        "warnings": [item.message for item in result.diagnostics if item.severity != "info"],
        "credit": result.credit,
    }
    if result.truth.keys() >= {"ktrans", "kep"}:
        content["truth"] = {f"{name}_per_min": result.truth[name] for name in ("ktrans", "kep")}
    return _convert_to_json_types(content)


def voxel_summary(source: ResultSource) -> VoxelSummary:
    """Return the voxel counts and each parameter's distribution, in the first ROI or the mapped region.

    Parameters
    ----------
    source : Result or Analysis

    Examples
    --------
    >>> voxel_summary(dcelib.Analysis(series="demo:phantom"))["maps"]["ktrans"]["unit"]
    '1/min'
    """
    return source.result.summary()["voxels"]


def format_setting(name: str, value: Any) -> str:
    """Format the value of the setting `name` with its unit."""
    if isinstance(value, str):
        return value
    return f"{value:.4g} {Settings.get_unit(name)}".removesuffix("fraction").strip()


def summarise_roi(result: Result, roi: RoiResult) -> RoiSummary:
    """Summarise one ROI from the maps."""
    cam = roi.compartments
    return _convert_to_json_types(
        {
            "label": roi.label,
            "name": roi.name,
            "voxel_count": len(roi.voxels),
            "volume_ml": float(
                f"{len(roi.voxels) * result.geometry.voxel_volume_ml:.12g}"
            ),  # no binary residue
            "voxels": _summarise_voxels(result, roi.index),
            "measures": _describe_maps(result, MEASURES, roi.index),
            "mean_curve_fit": roi.parameters,
            "compartments": _summarise_compartments(cam, result.settings.method) if cam else None,
        }
    )


def _summarise_compartments(cam: Compartments, method: str) -> dict[str, Any]:
    return {
        "count": cam.compartments,
        "method": method,
        "names": cam.names,
        "ktrans_per_min": cam.ktrans,
        "kep_per_min": cam.kep,
        "ktrans_interval": cam.ktrans_interval,
        "kep_interval": cam.kep_interval,
        "ktrans_source": cam.ktrans_source,
        "mean_fractions": np.nanmean(cam.fractions[cam.included], axis=0),
        "partial_volume_fraction": cam.partial_volume_fraction,
        "delay_s": cam.delay_s,
        "dropped_frames": cam.dropped_frames,
        "voxels_used": cam.included.sum(),
        "voxels_excluded": (~cam.included).sum(),
        "mdl": {int(count): length for count, length in cam.mdl.items()},
    }


def _summarise_voxels(result: Result, index: tuple[np.ndarray, ...]) -> dict[str, Any]:
    maps, voxel_count = _describe_maps(result, PARAMETERS, index), len(index[0])
    flags, bounds = (
        result.stored_maps[name].values[index] if name in result.stored_maps else np.full(voxel_count, np.nan)
        for name in ("flag", "bound")
    )
    for name, distribution in maps.items():
        within = describe_distribution(result.stored_maps[name].values[index][bounds == 0], "")
        distribution["median_within_bounds"] = within["median"] if within else None
    return {
        "model": result.settings.model,
        "delay_fitted": "delay" in result.stored_maps,
        "region": "tumour" if result.rois else "enhancing tissue",
        "in_image": result.region.size,
        "in_region": voxel_count,
        "not_fitted": voxel_count - (maps["ktrans"]["count"] if "ktrans" in maps else 0),
        "at_bound": np.sum(bounds > 0) if "bound" in result.stored_maps else None,
        "good_fit_fraction": np.isin(flags, GOOD_FLAGS).sum() / max(voxel_count, 1),
        "maps": maps,
    }


def _describe_maps(
    result: Result, names: tuple[str, ...], index: tuple[np.ndarray, ...]
) -> dict[str, Distribution]:
    images = {name: result.stored_maps[name] for name in names if name in result.stored_maps}
    distributions = {
        name: describe_distribution(image.values[index], image.unit) for name, image in images.items()
    }
    return {name: distribution for name, distribution in distributions.items() if distribution}


def _convert_to_json_types(content: Any) -> Any:
    """JSON has no NaN or infinity, so an unknown value or an open interval becomes None."""
    return from_json(to_json(content, inf_nan_mode="null", fallback=lambda array: array.tolist()))
