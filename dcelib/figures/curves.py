"""Figures of concentration against time."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import plotly.graph_objects as go
from numpy.typing import ArrayLike

from dcelib.cam.result import Compartments
from dcelib.figures.style import CONCENTRATION, INK, TIME, Trace, compartment_colours, create_figure


def lines(
    x: ArrayLike,
    series: Mapping[str, ArrayLike],
    x_title: str = TIME,
    y_title: str = CONCENTRATION,
    mode: str = "lines",
    **layout: Any,
) -> go.Figure:
    """Plot named curves against one x axis.

    Parameters
    ----------
    x : (n,) array_like
    series : mapping of str to (n,) array_like
        The curves by legend entry.
    x_title, y_title : str
    mode : str
        plotly's scatter mode, such as "lines+markers".
    **layout
        Further plotly layout properties.

    Examples
    --------
    >>> len(lines([0, 60], {"Plasma": [0, 5], "Tumour": [0, 0.4]}).data)
    2
    """
    traces = [{"x": x, "y": y, "name": name, "mode": mode} for name, y in series.items()]
    return create_figure(traces, xaxis_title=x_title, yaxis_title=y_title, **layout)


def compartment_curves(cam: Compartments, times_s: np.ndarray) -> go.Figure:
    """Plot the curve measured at each corner (dots) with the model's fit to it (Chen Fig. 7b).

    Each is scaled to a peak of one, since plasma would otherwise flatten the tissues.

    Parameters
    ----------
    cam : Compartments
    times_s : (frames,) ndarray

    Examples
    --------
    >>> analysis = dcelib.Analysis(series="demo:phantom")
    >>> figure = compartment_curves(analysis.compartments, analysis.times_s)
    """
    traces = []
    for name, colour, measured, model in zip(
        cam.names, compartment_colours(cam.compartments), cam.corner_curves, cam.basis
    ):
        fit = model * (measured @ model) / (model @ model)
        peak = np.abs(fit).max() or 1.0
        traces += build_fit_traces(times_s, measured / peak, fit / peak, name, colour)
    return create_figure(traces, xaxis_title=TIME, yaxis_title="Concentration / its peak")


def plot_curve_parts(
    cam: Compartments,
    times_s: np.ndarray,
    curve: np.ndarray,
    local: np.ndarray,
    fitted_curve: np.ndarray | None = None,
) -> go.Figure:
    """Plot `curve` (frames,), its fit, and each compartment's part for the weights `local` (Chen eq. 3)."""
    parts = local[:, None] * cam.basis
    total = parts.sum(axis=0) if fitted_curve is None else fitted_curve
    traces = build_fit_traces(times_s, curve, total, "Total", INK)
    for name, colour, part in zip(cam.names, compartment_colours(cam.compartments), parts):
        traces.append({"x": times_s, "y": part, "name": name, "mode": "lines", "line": {"color": colour}})
    return create_figure(traces, xaxis_title=TIME, yaxis_title=CONCENTRATION)


def build_fit_traces(
    times_s: np.ndarray, measured: np.ndarray, fit: np.ndarray | None, name: str, colour: str
) -> list[Trace]:
    """Return the traces of a measured curve (dots) and its fit (a line)."""
    shared = {"x": times_s, "name": name, "legendgroup": name}
    dots = {"color": colour, "size": 5, "opacity": 0.6}
    return [
        {"y": measured, "mode": "markers", "marker": dots, "showlegend": fit is None, **shared},
        {"y": fit, "mode": "lines", "line": {"color": colour}, "visible": fit is not None, **shared},
    ]
