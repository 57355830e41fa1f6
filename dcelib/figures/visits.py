"""One ROI's visits side by side on common scales (Chen Figs. 8-10)."""

from collections.abc import Mapping
from html import escape
from itertools import combinations
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from markupsafe import Markup
from plotly.subplots import make_subplots

from dcelib import kinetics, longitudinal
from dcelib.cam.result import Compartments
from dcelib.errors import InputError
from dcelib.figures import images
from dcelib.figures.formatting import Table, format_with_range
from dcelib.figures.hull import MAX_POINTS
from dcelib.figures.overview import get_underlay
from dcelib.figures.style import (
    BLUE,
    GREY,
    INK,
    KTRANS,
    PURPLE,
    RED,
    SYMBOLS,
    TIME,
    apply_style,
    build_colour_scale,
    compartment_colours,
    format_compartment_title,
)
from dcelib.figures.view import View
from dcelib.results import Result, ResultSource, RoiResult

if TYPE_CHECKING:
    from dcelib.change_maps import ChangeMap

__all__ = ["curves", "hulls", "maps", "plot_change_maps", "table", "trends"]

type Visits = Mapping[str, ResultSource]
LABELS = {**SYMBOLS, "partial_volume_fraction": "Partial-volume fraction", "volume": "Volume"}
MAX_LOG2_RATIO = 3
TREND_PARAMETERS = ("ktrans", "kep", "volume", "partial_volume_fraction")


class _Visit(NamedTuple):
    """A visit that has compartments."""

    column: int
    result: Result
    roi: RoiResult
    cam: Compartments
    names: list[str]  # by track, plasma last


def hulls(visits: Visits, roi: str | None = None) -> go.Figure:
    """Plot every visit's simplex in one shared plane, so that a corner moves only if its kep does.

    Curves are redrawn with the first visit's input function, since each injection would shift the plane.

    Parameters
    ----------
    visits
        Results or analyses by label, in time order.
    roi
        The ROI's name; by default the first.

    Examples
    --------
    >>> visits = {"Baseline": dcelib.Analysis(series="demo:phantom")}
    >>> figure = hulls(visits)
    """
    columns, colours = _list_visits(visits, roi, required=True)
    first, reference = columns[0].result, columns[0].cam
    corners, voxel_points = [], []
    for _, _, region, cam, _ in columns:
        rows = np.flatnonzero(cam.included)[:: -(-cam.included.sum() * 2 // MAX_POINTS)]
        fitted = cam.local[rows] @ cam.basis
        measured = fitted if region.curves is None else region.curves[rows]
        # Unconstrained weights, or noise would seem to stop at the hull.
        weights = np.where(np.isnan(measured), fitted, measured) @ np.linalg.pinv(cam.basis)
        basis = kinetics.basis(reference.plasma, first.times_s, cam.kep)
        corners.append(basis / basis.sum(axis=1, keepdims=True))
        voxel_points.append(
            (weights @ basis / (weights @ basis.sum(axis=1))[:, None], cam.fractions[rows].argmax(1))
        )
    all_corners = np.vstack(corners)
    plane = np.linalg.svd(all_corners - all_corners.mean(axis=0), full_matrices=False)[2][:2].T
    # Plasma is at the lower right.
    plane *= np.where((corners[0][-1] - all_corners.mean(axis=0)) @ plane * [1, -1] < 0, -1, 1)

    figure = _create_grid(visits, 1)
    for (column, *_, names), ends, (points, largest) in zip(columns, corners, voxel_points):
        palette, ends, points = np.array([colours[name] for name in names]), ends @ plane, points @ plane
        outside = np.where(ends[:, 1] > ends[:, 1].mean(), "top center", "bottom center")
        edges = np.vstack([(a, b, [np.nan] * 2) for a, b in combinations(ends, 2)])
        corner_marker = {
            "color": palette,
            "size": 13,
            "symbol": "diamond",
            "line": {"color": INK, "width": 1},
        }
        for (x, y), style in [
            (points.T, {"mode": "markers", "marker": {"color": palette[largest], "size": 3, "opacity": 0.4}}),
            (edges.T, {"mode": "lines", "line": {"color": GREY, "width": 1.5}}),
            (
                ends.T,
                {"mode": "markers+text", "marker": corner_marker, "text": names, "textposition": outside},
            ),
        ]:
            figure.add_scatter(
                x=x.astype("f4"), y=y.astype("f4"), hoverinfo="skip", row=1, col=column, **style
            )
    extent = np.vstack(
        [all_corners @ plane, *(np.percentile(p @ plane, [5, 95], axis=0) for p, _ in voxel_points)]
    )
    for update, along in zip([figure.update_xaxes, figure.update_yaxes], extent.T):
        ends = np.array([along.min(), along.max()]) + max(
            np.ptp(along), 0.3 * np.ptp(extent[:, 0])
        ) * np.array([-0.18, 0.18])
        update(range=ends, showticklabels=False, showgrid=False, zeroline=False, showline=True, mirror=True)
    return apply_style(figure, 320, showlegend=False, margin={"l": 5, "r": 5, "b": 10})


def curves(visits: Visits, roi: str | None = None) -> go.Figure:
    """Plot the tumour's mean curve with each compartment's part, the pure tissues, and the input function.

    Parameters
    ----------
    visits
        Results or analyses by label, in time order.
    roi
        The ROI's name; by default the first.

    Examples
    --------
    >>> visits = {"Baseline": dcelib.Analysis(series="demo:phantom")}
    >>> figure = curves(visits)
    """
    columns, colours = _list_visits(visits, roi, required=True)
    figure = _create_grid(visits, 3, shared_xaxes="all", shared_yaxes=True)
    listed: set[str] = set()

    def add_curve(row: int, column: int, times: np.ndarray, curve: np.ndarray, name: str) -> None:
        style = {"mode": "lines" if name in colours else "markers", "showlegend": name not in listed}
        marker = {"color": colours.get(name, INK), "size": 4}
        figure.add_scatter(
            x=times, y=curve, name=name, legendgroup=name, marker=marker, row=row, col=column, **style
        )
        listed.add(name)

    for column, result, region, cam, names in columns:
        times = result.times_s
        measured = region.mean_curve if region.curves is None else np.nanmean(region.curves[cam.included], 0)
        add_curve(1, column, times, measured, "Measured")
        for name, share, curve in zip(names, np.nanmean(cam.local[cam.included], axis=0), cam.basis):
            add_curve(1, column, times, share * curve, name)
        for name, ktrans, curve in zip(names, cam.ktrans, cam.basis):
            add_curve(2, column, times, ktrans * curve, name)
        add_curve(3, column, times, cam.plasma, names[-1])
    for row, title in enumerate(["Whole tumour (mM)", "Pure tissue (mM)", "Input function (mM)"], 1):
        figure.update_yaxes(title=title, row=row, col=1)
    figure.update_xaxes(title=TIME, row=3)
    return apply_style(figure, 660, legend_y=1.05, margin_t=65)


def maps(visits: Visits, roi: str | None = None) -> go.Figure:
    """Plot each visit's fullest slice at one magnification, unregistered. A row shares its colour scale.

    Parameters
    ----------
    visits
        Results or analyses by label, in time order.
    roi
        The ROI's name; by default the first.

    Examples
    --------
    >>> visits = {"Baseline": dcelib.Analysis(series="demo:phantom")}
    >>> figure = maps(visits)
    """
    columns, colours = _list_visits(visits, roi)
    volumes: dict[str, dict[int, np.ndarray]] = {name: {} for name in colours}
    for column, result, region, cam, names in columns:
        for name, volume in zip(
            names, np.moveaxis(region.to_volume(cam.local, result.geometry.shape), -1, 0)
        ):
            volumes[name][column] = volume
    results, indices = [source.result for source in visits.values()], _match_roi(visits, roi)[0]
    masks = [
        result.rois[indices[label]].to_mask(result.geometry.shape)
        if result.rois and label in indices
        else result.region
        for label, result in zip(visits, results)
    ]
    volumes[""] = {
        column: np.where(mask, result.maps["ktrans"].values, np.nan)
        for column, (label, result, mask) in enumerate(zip(visits, results, masks), 1)
        if label in indices
    }
    limits = {
        name: images.value_range(np.hstack([v[np.isfinite(v)] for v in row.values()]))
        for name, row in volumes.items()
    }
    titles = {name: format_compartment_title(name) for name in colours} | {"": f"Voxel fit: {KTRANS} (1/min)"}

    figure, widest_mm = _create_grid(visits, len(volumes), vertical_spacing=0.015), 0.0
    for column, (result, mask) in enumerate(zip(results, masks), 1):
        view = View.of(result.geometry)
        k = view.fullest_slice(mask)
        window = (*images.surroundings(view.turn(mask)[:, :, k]), k)
        anatomy = view.turn(get_underlay(result))[window]
        pixel_mm = result.geometry.voxel_mm[list(view.axes[:2])]
        widest_mm = max(widest_mm, *(pixel_mm * anatomy.shape))
        for row, (name, by_column) in enumerate(volumes.items(), 1):
            traces = [images.build_underlay(anatomy)]
            if column in by_column:
                bottom, top = figure.get_subplot(row, column).yaxis.domain
                bar = {"y": (bottom + top) / 2, "len": top - bottom, "thickness": 10, "outlinewidth": 0}
                image = images.build_heatmap(
                    view.turn(by_column[column])[window],
                    limits[name],
                    colorscale=build_colour_scale(colours.get(name)),
                    colorbar={**bar, "title": {"text": titles[name], "side": "right", "font_size": 12}},
                    showscale=column == min(by_column),
                    hovertemplate="%{z:.3g}<extra></extra>",
                )
                traces.append(image)
            else:
                figure.add_annotation(
                    x=0,
                    y=0,
                    text="Not found",
                    showarrow=False,
                    bgcolor="white",
                    row=row,
                    col=column,
                    exclude_empty_subplots=False,
                )
            for trace in traces:
                (y0, x0), (dy, dx) = -pixel_mm * np.subtract(anatomy.shape, 1) / 2, pixel_mm * trace["dx"]
                figure.add_trace(trace | {"x0": x0, "y0": y0, "dx": dx, "dy": dy}, row, column)
    figure.update_xaxes(range=[-widest_mm / 2, widest_mm / 2], visible=False, constrain="domain")
    figure.update_yaxes(range=[widest_mm / 2, -widest_mm / 2], visible=False, constrain="domain")
    figure.for_each_yaxis(lambda axis: axis.update(scaleanchor=axis.anchor))
    return apply_style(figure, 50 + 215 * len(volumes), plot_bgcolor="black", margin={"l": 5, "b": 10})


def plot_change_maps(first: ResultSource, change_maps: Mapping[str, ChangeMap]) -> go.Figure:
    """Plot each visit's ratio to the `first` on that visit's anatomy; below, only the significant voxels.

    Parameters
    ----------
    first
        The first visit's result or analysis.
    change_maps
        What `dcelib.change_maps.compute_change_maps` returns.

    Examples
    --------
    >>> first = dcelib.Analysis(series="demo:phantom").result
    >>> ratios = dcelib.change_maps.compute_change_maps({"Baseline": first, "Week 2": first})
    >>> figure = plot_change_maps(first, ratios)
    """
    result = first.result
    view = View.of(result.geometry)
    compared = np.any([np.isfinite(change.ratio) for change in change_maps.values()], axis=0)
    region = compared if compared.any() else result.region
    k = view.fullest_slice(region)
    window = (*images.surroundings(view.turn(region)[:, :, k]), k)
    anatomy = view.turn(get_underlay(result))[window]
    titles = [escape(label) + ": not registered" * (not c.is_registered) for label, c in change_maps.items()]
    titles += [f"{escape(label)}: beyond the 95% limit" for label in change_maps]
    figure = images.create_panels(titles, anatomy.shape, view, len(change_maps), bars=False)
    ratios = [change.ratio for change in change_maps.values()]
    ratios += [np.where(change.direction != 0, change.ratio, np.nan) for change in change_maps.values()]
    exponents = np.arange(-MAX_LOG2_RATIO, MAX_LOG2_RATIO + 1)
    ticks = {"tickvals": exponents, "ticktext": [f"{2.0**n:g}" for n in exponents]}
    for index, ratio in enumerate(ratios):
        axes = images.get_panel_axes(index)
        image = images.build_heatmap(
            np.log2(np.maximum(view.turn(ratio)[window], 1e-3)),
            (-MAX_LOG2_RATIO, MAX_LOG2_RATIO),
            colorscale=[[0, BLUE], [0.5, "white"], [1, RED]],
            colorbar={"title": "Ratio", "thickness": 10, "outlinewidth": 0, **ticks},
            showscale=not index,
            hovertemplate="log<sub>2</sub> ratio %{z:.2f}<extra></extra>",
        )
        figure.add_traces([images.build_underlay(anatomy, "#999") | axes, image | axes])
    return figure


def trends(changes: pd.DataFrame) -> go.Figure:
    """Plot `longitudinal.changes`, one row for each ROI, with 95% intervals and any column `truth`.

    Rates and volume have logarithmic axes. A ring marks a change from the first visit that exceeds the
    repeatability coefficient, and a compartment that is not comparable is not joined to the others.

    Parameters
    ----------
    changes
        What `dcelib.longitudinal.changes` returns.

    Examples
    --------
    >>> summary = dcelib.Analysis(series="demo:phantom").summary()
    >>> changes = longitudinal.changes({"Baseline": summary, "Week 2": summary})
    >>> figure = trends(changes)
    """
    units = dict(zip(changes["parameter"], changes["unit"]))
    parameters = [name for name in TREND_PARAMETERS if name in units]
    titles = [_format_label(name, "", units[name]) for name in parameters]
    rois, order = changes["roi"].unique(), changes["visit"].unique()
    figure = make_subplots(
        len(rois),
        len(parameters),
        subplot_titles=titles,
        horizontal_spacing=0.06,
        vertical_spacing=0.22 / len(rois),
    )
    listed: set[str] = set()

    def add_points(rows: pd.DataFrame, y: str, name: str, **style: Any) -> None:
        shown = bool(name and name not in listed and rows[y].notna().any())
        x = list(map(escape, rows["visit"]))
        figure.add_scatter(x=x, y=rows[y], name=name, legendgroup=name, showlegend=shown, **style)
        listed.update([name] * shown)

    for row, (roi, own) in enumerate(changes.groupby("roi", sort=False), 1):
        rates = own[(own["parameter"] == "kep") & (own["part"] != longitudinal.MEDIAN)]
        tissues = max((list(group["part"]) for _, group in rates.groupby("visit")), key=len, default=[])
        colours = dict(zip(tissues, compartment_colours(len(tissues) + 1)))
        colours |= {"": PURPLE, longitudinal.MEDIAN: GREY}
        for column, parameter in enumerate(parameters, 1):
            rows, cell = own[own["parameter"] == parameter], {"row": row, "col": column}
            for part, line in rows.groupby("part", sort=False):
                name = "Median of the voxel fits" if part == longitudinal.MEDIAN else part
                joined = line[line["comparable"]].set_index("visit").reindex(order).reset_index()
                for points, mode in [(joined, "lines+markers"), (line[~line["comparable"]], "markers")]:
                    above, below = points["high"] - points["value"], points["value"] - points["low"]
                    bars = {"array": above, "arrayminus": below, "thickness": 1.2}
                    add_points(
                        points, "value", name, mode=mode, marker_color=colours[part], error_y=bars, **cell
                    )
            marks = [
                (rows[rows["exceeds"].eq(True)], "value", "Beyond repeatability", "circle-open", RED, 16)
            ]
            marks += [(rows, "truth", "Truth", "x-thin-open", INK, 9)] if "truth" in rows else []
            for points, y, name, symbol, colour, size in marks:
                marker = {"symbol": symbol, "color": colour, "size": size, "line_width": 1.5}
                add_points(points, y, name, mode="markers", marker=marker, **cell)
            values = rows["value"]
            if parameter != "partial_volume_fraction" and values.min() > 0:
                limits = np.log10([values.min() / 1.5, values.max() * 1.5])
                figure.update_yaxes(
                    type="log",
                    range=limits,
                    minorloglabels="complete",
                    dtick="D2" if np.ptp(limits) > 0.7 else None,
                    **cell,
                )
        figure.update_yaxes(title=escape(str(roi)) if len(rois) > 1 else None, row=row, col=1)
    figure.update_annotations(font_size=14).update_xaxes(type="category").update_yaxes(rangemode="tozero")
    return apply_style(figure, 100 + 300 * len(rois), legend_y=1 + 0.12 / len(rois), margin_t=75)


def table(changes: pd.DataFrame) -> Table:
    """Return `longitudinal.changes` with a column for each visit (Chen Table III).

    Parameters
    ----------
    changes
        What `dcelib.longitudinal.changes` returns.

    Examples
    --------
    >>> summary = dcelib.Analysis(series="demo:phantom").summary()
    >>> changes = longitudinal.changes({"Baseline": summary, "Week 2": summary})
    >>> table(changes).headers
    ['Quantity', 'Baseline', 'Week 2']
    """

    def format_cell(row: Any) -> Markup:
        change = "" if np.isnan(row.change) else f"{row.change:+z.0%}"
        template = Markup(" <b>{} *</b>" if row.exceeds else " <i>{}</i>")
        return format_with_range(row.value, [row.low, row.high]) + template.format(
            change if row.comparable else "not comparable"
        )

    order, rows, has_several = list(changes["visit"].unique()), [], changes["roi"].nunique() > 1
    for (roi, *quantity), group in changes.groupby(["roi", "parameter", "part", "unit"], sort=False):
        cells = {row.visit: format_cell(row) for row in group.itertuples()}
        rows.append(
            [*[roi] * has_several, _format_label(*quantity), *(cells.get(visit, "–") for visit in order)]
        )
    return Table([*["ROI"] * has_several, "Quantity", *order], rows)


def _format_label(parameter: str, part: str, unit: str) -> Markup:
    suffix = f", {part.lower()}" * bool(part) + f" ({unit})" * (unit not in ("", "fraction"))
    return Markup(LABELS[parameter]) + suffix


def _match_roi(visits: Visits, roi: str | None) -> tuple[dict[str, int], dict[str, list[str]]]:
    """The ROI's index and its tissues' names, at each visit that has it."""
    summaries = {label: source.result.summary() for label, source in visits.items()}
    names = longitudinal.name_tissues(longitudinal.select_roi(summaries, roi))
    indices = longitudinal.match_rois(summaries)
    return indices[roi or next(iter(indices))], names


def _list_visits(
    visits: Visits, roi: str | None, required: bool = False
) -> tuple[list[_Visit], dict[str, str]]:
    """The visits at which the ROI has compartments, and each compartment's colour."""
    indices, names = _match_roi(visits, roi)
    columns = []
    for column, (label, source) in enumerate(visits.items(), 1):
        region = source.result.rois[indices[label]] if names.get(label) else None
        if region and region.compartments:
            columns.append(
                _Visit(column, source.result, region, region.compartments, [*names[label], "Plasma"])
            )
    if required and not columns:
        raise InputError("No visit has compartments in this ROI. Give each a mask.", "mask", "compartments")
    longest = max((visit.names for visit in columns), key=len, default=[])
    return columns, dict(zip(longest, compartment_colours(len(longest)))) if longest else {}


def _create_grid(visits: Visits, rows: int, **options: Any) -> go.Figure:
    spacing = {"horizontal_spacing": 0.06 / len(visits), "vertical_spacing": 0.04}
    figure = make_subplots(rows, len(visits), subplot_titles=list(map(escape, visits)), **spacing | options)
    return figure.update_annotations(font_size=14, yshift=2)
