"""The tables of one result, for the notebook, the report and the dashboard. Each also takes an `Analysis`."""

from typing import Any

import numpy as np
from markupsafe import Markup

from dcelib.figures.formatting import Table, format_number, format_with_range
from dcelib.figures.style import KEP, KTRANS, SYMBOLS, compartment_colours, format_map_title
from dcelib.results import ResultSource
from dcelib.results.summary import format_setting
from dcelib.settings import Settings

__all__ = [
    "acquisition",
    "compartments",
    "tabulate_aif_evidence",
    "tabulate_rois",
    "tabulate_settings",
    "tabulate_vessels",
    "voxels",
    "warnings",
]

EVIDENCE_LABELS = {"tissue_volume": "ve + vp ≤ 1 (a lower bound)", "reference": "Reference tissue"}
KTRANS_SOURCE_LABELS = {"percentile": "a percentile of the voxels", "bound": "limited by ve ≤ 1"}


def compartments(source: ResultSource, roi_index: int = 0) -> Table:
    """Tabulate each compartment's constants with 95% intervals, beside the truth where that is known."""
    result = source.result
    cam, truth = result.rois[roi_index].compartments, result.truth
    assert cam is not None
    swatch = Markup('<span style="color:{}">■</span> {}')
    columns: dict[str, list[Any]] = {
        "Compartment": list(map(swatch.format, compartment_colours(cam.compartments), cam.names))
    }
    for name, symbol in [("ktrans", KTRANS), ("kep", KEP)]:
        estimates = map(format_with_range, getattr(cam, name), getattr(cam, f"{name}_interval"))
        columns[Markup(f"{symbol} (1/min)")] = [*estimates, "–"]
        if name in truth:  # where J is wrong, each tissue stands beside the true one of nearest rate
            nearest = np.abs(np.log(cam.kep[:, None] / truth["kep"])).argmin(axis=1)
            rows = range(len(cam.kep)) if len(truth["kep"]) == len(cam.kep) else nearest
            columns[Markup(f"True {symbol}")] = [*(format_number(truth[name][row]) for row in rows), "–"]
    # Over all the ROI's voxels, so that a threshold does not move it.
    columns["Share of tumour"] = [f"{share:.0%}" for share in np.nanmean(cam.fractions, axis=0)]
    notes = [KTRANS_SOURCE_LABELS.get(origin, "") for origin in cam.ktrans_source]
    if any(notes):
        columns[Markup(f"{KTRANS} is")] = [*notes, ""]
    return Table(list(columns), list(zip(*columns.values())))


def voxels(source: ResultSource, roi_index: int = 0) -> Table:
    """Tabulate the median and quartiles of each voxel map, in an ROI or else in the mapped region."""
    summary = source.result.summary()
    maps = (summary["rois"][roi_index] if roi_index else summary)["voxels"]["maps"]
    rows = [
        [
            Markup(SYMBOLS[name]),
            format_with_range(entry["median"], entry["quartiles"]),
            entry["unit"],
            f"{entry['count']:,}",
        ]
        for name, entry in maps.items()
    ]
    return Table(["Parameter", "Median (quartiles)", "Unit", "Voxels with a value"], rows)


def tabulate_rois(source: ResultSource) -> Table:
    """Tabulate each ROI's size, fit quality and the median and quartiles of its main parameters."""
    result = source.result
    names = [name for name in ("ktrans", "ve", "vp", "ser") if name in result.stored_maps]
    titles = [Markup(format_map_title(name, result.stored_maps[name].unit)) for name in names]
    rows = []
    for roi in result.summary().get("rois", []):
        entries = map((roi["voxels"]["maps"] | roi["measures"]).get, names)
        rows.append(
            [
                roi["name"],
                f"{roi['voxel_count']:,}",
                format_number(roi["volume_ml"]),
                f"{roi['voxels']['good_fit_fraction']:.0%}",
                *(
                    format_with_range(entry["median"], entry["quartiles"]) if entry else "–"
                    for entry in entries
                ),
            ]
        )
    return Table(["ROI", "Voxels", "Volume (mL)", "Good fits", *titles], rows)


def tabulate_aif_evidence(source: ResultSource) -> Table:
    """Tabulate the evidence for the input function's height."""
    scale = source.result.summary()["aif"].get("scale") or {"evidence": []}
    rows = [
        [
            EVIDENCE_LABELS.get(entry["name"], entry["name"].capitalize()),
            format_number(entry["factor"]),
            "–" if entry["relative_sd"] is None else f"{entry['relative_sd']:.0%}",
            f"{entry['weight']:.0%}",
        ]
        for entry in scale["evidence"]
    ]
    return Table(["Evidence", "Factor that it implies", "SD", "Weight"], rows)


def tabulate_vessels(source: ResultSource) -> Table:
    """Tabulate the candidate vessels in rank order, with why each won or lost."""
    candidates = source.result.summary()["aif"].get("candidates", [])
    rows = [
        [entry["kind"], ", ".join(map(str, entry["voxel"])), entry["voxel_count"], entry["reason"]]
        for entry in candidates
    ]
    return Table(["Kind", "Voxel", "Size", "Reason"], rows)


def acquisition(source: ResultSource) -> Table:
    """Tabulate each acquisition value that the analysis used, and where it came from."""
    values, rows = source.result.acquisition, []
    for name in (name for name in Settings.model_fields if name in values):
        value, origin = values[name]
        label = Markup("<b>{}</b>").format(origin) if origin.startswith("assumed") else origin
        rows.append([Settings.get_label(name), format_setting(name, value), label])
    return Table(["Quantity", "Value", "Source"], rows)


def tabulate_settings(source: ResultSource) -> Table:
    """Tabulate the settings that have a value, without paths, which may name the patient."""
    values = source.result.settings.redact_paths().model_dump(exclude_none=True)
    if "outline" in values:
        values["outline"] = "drawn in the dashboard"
    return Table(["Setting", "Value"], list(values.items()))


def warnings(source: ResultSource) -> Table:
    """Tabulate the diagnostics that may affect the answer."""
    return Table(["Warnings"], [[warning] for warning in source.result.summary()["warnings"]] or [["None."]])
