"""Figures of the convex analysis."""

from itertools import combinations
from typing import Any

import numpy as np
import plotly.graph_objects as go
from plotly.colors import hex_to_rgb

from dcelib.cam.result import Compartments
from dcelib.figures.style import BLUE, GREY, INK, RED, Trace, compartment_colours, create_figure

MAX_POINTS = 5000  # more would only overlap, and enlarge the page
AXIS_PADDING = 0.12  # of the range, on each side


def blend_colours(fractions: np.ndarray) -> np.ndarray:
    """Return (..., 3) RGB values: the compartments' colours, weighted by `fractions` (..., J)."""
    return fractions @ np.array([hex_to_rgb(c) for c in compartment_colours(fractions.shape[-1])])


def hull(cam: Compartments, flat: bool = False) -> go.Figure:
    """Plot the voxels, cluster centres and corners in the scatter simplex (Chen Fig. 7a).

    Parameters
    ----------
    cam : Compartments
    flat : bool
        Plot two dimensions even where J is 4 or more, which otherwise gives three.

    Returns
    -------
    plotly.graph_objects.Figure
        Its first J traces are the voxels, by largest compartment, with their row indices as `customdata`.

    Examples
    --------
    >>> figure = hull(dcelib.Analysis(series="demo:phantom").compartments)
    """
    points, corners = cam.hull.points, cam.hull.corners
    is_3d = not flat and points.shape[1] == 3
    axis_names, trace_type = ("xyz", "scatter3d") if is_3d else ("xy", "scatter")
    scale = 0.55 if is_3d else 1.0  # WebGL draws markers larger

    def build_trace(positions: np.ndarray, mode: str = "markers", **style: Any) -> Trace:
        return dict(zip(axis_names, positions.T.astype(np.float32)), type=trace_type, mode=mode, **style)

    rows = np.flatnonzero(cam.included & np.isfinite(points).all(axis=1))
    rows = rows[:: -(-len(rows) // MAX_POINTS) or 1]
    largest = np.nan_to_num(cam.fractions[rows]).argmax(axis=1)
    colours = compartment_colours(cam.compartments)
    traces = []
    for index, (name, colour) in enumerate(zip(cam.names, colours)):
        members, label = rows[largest == index], f"Mostly {name.lower()}"
        dots = {"color": colour, "size": 4 * scale, "opacity": 0.45}
        traces.append(
            build_trace(points[members], customdata=members, marker=dots, name=label, hoverinfo="name")
        )

    gap = np.full(corners.shape[1], np.nan)
    edges = np.vstack([(start, end, gap) for start, end in combinations(corners, 2)])
    is_below = (corners[:, 1] < corners[:, 1].mean()) & (not is_3d)  # keeps the labels off the voxels
    labels = {"text": cam.names, "textposition": np.where(is_below, "bottom center", "top center")}
    rings = {"color": INK, "size": 8 * scale, "symbol": "circle-open"}
    diamonds = {"color": colours, "size": 15 * scale, "symbol": "diamond", "line": {"color": INK, "width": 1}}
    traces += [
        build_trace(edges, "lines", line={"color": GREY, "width": 1.5}, showlegend=False),
        build_trace(cam.hull.centres, marker=rings, name="Clusters", hoverinfo="name"),
        build_trace(
            corners, "markers+text", marker=diamonds, name="Corners", hoverinfo="text", showlegend=False
        )
        | labels,
    ]
    # Percentiles, so that a few outliers do not shrink the simplex.
    extent = np.vstack([corners, np.percentile(points[rows], [1, 99], axis=0)])
    padding = AXIS_PADDING * np.ptp(extent, axis=0)
    axes: dict[str, Any] = {
        f"{name}axis": {"range": [low, high], "visible": False}
        for name, low, high in zip(axis_names, extent.min(axis=0) - padding, extent.max(axis=0) + padding)
    }
    layout: dict[str, Any] = {"scene": {**axes, "aspectmode": "cube"}} if is_3d else axes
    margin = {"l": 5, "r": 5, "t": 40, "b": 5}
    return create_figure(traces, 420, legend={"itemsizing": "constant"}, margin=margin, **layout)


def mdl(cam: Compartments) -> go.Figure:
    """Plot the description length against J, above its minimum, with a ring at the J in use (Chen Fig. 5).

    Parameters
    ----------
    cam : Compartments

    Examples
    --------
    >>> figure = mdl(dcelib.Analysis(series="demo:phantom").compartments)
    """
    counts, lengths = np.array(sorted(cam.mdl.items())).T
    excess, is_used = lengths - lengths.min(), counts == cam.compartments
    ring = {"color": RED, "size": 16, "symbol": "circle-open", "line": {"width": 2}}
    traces = [
        {"x": counts, "y": excess, "mode": "lines+markers", "line": {"color": BLUE}, "name": "MDL"},
        {"x": counts[is_used], "y": excess[is_used], "mode": "markers", "marker": ring, "name": "In use"},
    ]
    x_axis = {"title": "Compartments J, plasma included", "dtick": 1}
    return create_figure(
        traces, xaxis=x_axis, yaxis_title="Description length above the least", showlegend=False
    )
