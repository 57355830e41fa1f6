"""The figures of one result, as its notebook and report show them. Each also takes an `Analysis`."""

from html import escape
from itertools import cycle

import numpy as np
import plotly.graph_objects as go

from dcelib.figures import curves, images
from dcelib.figures.montage import Montage
from dcelib.figures.style import (
    CONCENTRATION,
    GREY,
    PURPLE,
    RED,
    SERIES,
    SYMBOLS,
    TIME,
    Trace,
    compartment_colours,
    create_figure,
    format_compartment_title,
    format_map_title,
    get_roi_colour,
)
from dcelib.figures.view import View
from dcelib.results import Result, ResultSource

__all__ = [
    "anatomy",
    "compartment_maps",
    "enhanced_image",
    "input_function",
    "list_displayed_maps",
    "plot_montage",
    "plot_roi_curves",
    "tumour_curve",
    "voxel_maps",
]

DISPLAYED_MAPS = (*SYMBOLS, "early_enhancement", "late_enhancement", "ser", "r_squared")
MAX_MONTAGE_PIXELS = 640  # along a side, which bounds the page's size


def enhanced_image(source: ResultSource) -> np.ndarray:
    """Return (x, y, z): each voxel at its brightest, which shows vessels and tumour at once.

    Parameters
    ----------
    source : Result or Analysis

    Examples
    --------
    >>> enhanced_image(dcelib.Analysis(series="demo:phantom")).shape
    (72, 60, 8)
    """
    result = source.result
    image = result.enhanced_image
    return np.zeros(result.geometry.shape, np.float32) if image is None else image


def get_underlay(result: Result) -> np.ndarray:
    """Return (x, y, z): the scan before contrast, or for a series in mM its peak."""
    image = result.underlay
    return image if image is not None and image.any() else enhanced_image(result)


def list_displayed_maps(result: Result) -> list[str]:
    """Return the names of the maps that figures show: the model's parameters, and its goodness of fit.

    Parameters
    ----------
    result : Result

    Examples
    --------
    >>> list_displayed_maps(dcelib.Analysis(series="demo:phantom").result)[:3]
    ['ktrans', 'kep', 've']
    """
    maps, index = result.stored_maps, result.region_index
    return [name for name in DISPLAYED_MAPS if name in maps and np.nan_to_num(maps[name].values[index]).any()]


def anatomy(source: ResultSource) -> go.Figure:
    """Plot the scan before and after contrast with the ROIs' outlines, and the input function's voxels.

    Parameters
    ----------
    source : Result or Analysis

    Examples
    --------
    >>> figure = anatomy(dcelib.Analysis(series="demo:phantom"))
    """
    result = source.result
    view, shape = View.of(result.geometry), result.geometry.shape
    before, after = get_underlay(result), enhanced_image(result)
    middle = view.fullest_slice(result.region)
    panels = [("Peak enhancement", after, middle)]
    if before is not after and before.any():
        panels.insert(0, ("Before contrast", before, middle))
    artery = np.zeros(shape, bool)
    artery[tuple(result.input_function.voxels.T)] = True
    if artery.any() and not view.turn(artery)[:, :, middle].any():
        panels.append(("Input function", after, view.fullest_slice(artery)))

    outlines = [
        (roi.to_mask(shape), get_roi_colour(index), escape(roi.name)) for index, roi in enumerate(result.rois)
    ]
    outlines.append((artery, RED, "Input function's voxels"))
    titles = [f"{name}, slice {index}" for name, _, index in panels]
    figure = images.create_panels(titles, view.turn(artery).shape, view, bars=False)
    listed_names = set()
    for column, (_, volume, index) in enumerate(panels):
        axes = images.get_panel_axes(column)
        figure.add_trace(images.build_underlay(view.turn(volume)[:, :, index]) | axes)
        for mask, colour, name in outlines:
            if (section := view.turn(mask)[:, :, index]).any():
                outline = images.build_outline(section, colour, name)
                figure.add_trace(outline | axes | {"showlegend": name not in listed_names})
                listed_names.add(name)
    legend = {"x": 0.5, "xanchor": "center", "y": 0, "yanchor": "top"}
    return figure.update_layout(showlegend=True, legend=legend, margin_b=40, height=figure.layout.height + 25)


def sample_input_function(result: Result) -> tuple[np.ndarray, np.ndarray]:
    """Return fine times, and the plasma concentration in mM that the fits assumed at them."""
    times, continuous = result.times_s, result.input_function.continuous
    if continuous is None:
        return times, result.input_function.plasma
    fine_times = np.union1d(times, np.linspace(times[0], times[-1], 600))
    return fine_times, continuous.sample(fine_times)


def input_function(source: ResultSource) -> go.Figure:
    """Plot plasma concentration against time, with the baseline frames shaded.

    Parameters
    ----------
    source : Result or Analysis

    Examples
    --------
    >>> figure = input_function(dcelib.Analysis(series="demo:phantom"))
    """
    result = source.result
    times, plasma = result.times_s, result.input_function.plasma
    fine_times, fine_plasma = sample_input_function(result)
    dots = {"color": PURPLE, "size": 5}
    traces: list[Trace] = [
        {"x": fine_times, "y": fine_plasma, "name": "Input function", "mode": "lines", "line_color": PURPLE},
        {"x": times, "y": plasma, "name": "At the frames", "mode": "markers", "marker": dots},
    ]
    if "plasma" in result.truth:
        line = {"color": GREY, "dash": "dash"}
        traces.append(
            {"x": times, "y": result.truth["plasma"], "name": "Truth", "mode": "lines", "line": line}
        )
    figure = create_figure(traces, xaxis_title=TIME, yaxis_title="Plasma concentration (mM)")
    if (baseline := times[list(result.baseline_frames)]).size > 1:
        extent = {"x0": baseline[0], "x1": baseline[-1], "y0": 0, "y1": 1, "yref": "paper"}
        figure.add_shape(type="rect", fillcolor=GREY, opacity=0.12, line_width=0, layer="below", **extent)
    return figure


def tumour_curve(source: ResultSource, roi_index: int = 0) -> go.Figure:
    """Plot an ROI's mean curve, its compartment fit, and each compartment's part in it.

    Parameters
    ----------
    source : Result or Analysis
    roi_index : int
        The index in `Result.rois` of an ROI that has compartments.

    Examples
    --------
    >>> figure = tumour_curve(dcelib.Analysis(series="demo:phantom"))
    """
    result = source.result
    cam = result.rois[roi_index].compartments
    assert cam is not None
    local = np.nanmean(cam.local[cam.included], axis=0)
    return curves.plot_curve_parts(cam, result.times_s, cam.mean_curve, local, cam.fitted_curve)


def plot_roi_curves(source: ResultSource) -> go.Figure:
    """Plot each ROI's mean curve with the voxel model's fit to it.

    Parameters
    ----------
    source : Result or Analysis

    Examples
    --------
    >>> figure = plot_roi_curves(dcelib.Analysis(series="demo:phantom"))
    """
    result, traces = source.result, []
    for roi, colour in zip(result.rois, cycle(SERIES)):
        traces += curves.build_fit_traces(
            result.times_s, roi.mean_curve, roi.fitted_curve, escape(roi.name), colour
        )
    return create_figure(traces, xaxis_title=TIME, yaxis_title=CONCENTRATION, showlegend=True)


def compartment_maps(source: ResultSource, roi_index: int = 0) -> go.Figure:
    """Plot each compartment's local Ktrans, and the plasma volume (Chen eq. 29, Fig. 7c).

    Parameters
    ----------
    source : Result or Analysis
    roi_index : int
        The index in `Result.rois` of an ROI that has compartments.

    Examples
    --------
    >>> figure = compartment_maps(dcelib.Analysis(series="demo:phantom"))
    """
    result = source.result
    roi, shape = result.rois[roi_index], result.geometry.shape
    cam = roi.compartments
    assert cam is not None
    titles = list(map(format_compartment_title, cam.names))
    volumes = np.moveaxis(roi.to_volume(cam.local, shape), -1, 0)
    colours = dict(zip(titles, compartment_colours(cam.compartments)))
    return _plot_over_anatomy(result, roi.to_mask(shape), dict(zip(titles, volumes)), colours)


def voxel_maps(source: ResultSource) -> go.Figure:
    """Plot the voxel model's parameters and its goodness of fit, in the slice with most mapped voxels.

    Parameters
    ----------
    source : Result or Analysis

    Examples
    --------
    >>> figure = voxel_maps(dcelib.Analysis(series="demo:phantom"))
    """
    result = source.result
    maps = {name: result.stored_maps[name] for name in list_displayed_maps(result)}
    volumes = {format_map_title(name, image.unit): image.values for name, image in maps.items()}
    return _plot_over_anatomy(result, result.region, volumes)


def plot_montage(source: ResultSource, name: str | None = None) -> go.Figure:
    """Plot one map, by default the first parameter's, in every slice that was mapped.

    Parameters
    ----------
    source : Result or Analysis
    name : str, optional
        A key of `Result.maps`.

    Examples
    --------
    >>> figure = plot_montage(dcelib.Analysis(series="demo:phantom"), "ve")
    """
    result = source.result
    name = name or list_displayed_maps(result)[0]
    image, view = result.maps[name], View.of(result.geometry)
    montage = Montage.from_region(result.region, view)
    values = montage.tile(image.values)
    figure = images.create_panels([format_map_title(name, image.unit)], values.shape, view, labels=False)
    bar = {"y": 0, "yanchor": "top", "len": 0.3, **images.COLOUR_BAR}
    style = {"colorscale": "Viridis", "colorbar": bar, "hovertemplate": images.HOVER}
    figure.add_trace(images.build_underlay(montage.tile(get_underlay(result)), "#bbb", MAX_MONTAGE_PIXELS))
    figure.add_trace(images.build_heatmap(values, images.value_range(values), MAX_MONTAGE_PIXELS, **style))
    if len(result.rois) > 1:
        for index, roi in enumerate(result.rois):
            mask = montage.tile(roi.to_mask(result.geometry.shape), 0) > 0
            figure.add_trace(images.build_outline(mask, get_roi_colour(index), escape(roi.name), width=1))
    rows, columns = montage.corners.T
    labels = {"mode": "text", "textposition": "bottom right", "textfont_color": "white", "hoverinfo": "skip"}
    figure.add_scatter(x=columns, y=rows, text=list(map(str, montage.slices)), showlegend=False, **labels)
    return figure.update_layout(legend={"y": 0, "yanchor": "top"}, showlegend=len(result.rois) > 1)


def _plot_over_anatomy(
    result: Result, region: np.ndarray, volumes: dict[str, np.ndarray], colours: dict[str, str] | None = None
) -> go.Figure:
    view = View.of(result.geometry)
    index = view.fullest_slice(region)
    window = (*images.surroundings(view.turn(region)[:, :, index]), index)
    slices = {title: view.turn(volume)[window] for title, volume in volumes.items()}
    underlay = view.turn(get_underlay(result))[window]
    return images.maps(slices, underlay, view, colours=colours, columns=4 if len(slices) in (4, 7, 8) else 3)
