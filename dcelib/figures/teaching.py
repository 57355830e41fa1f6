"""What the teaching notebooks draw with: figures in a row, and sliders that redraw them."""

from collections.abc import Callable

import ipywidgets
import numpy as np
import plotly.graph_objects as go
from IPython import get_ipython
from IPython.display import display

from dcelib.cam.steps import project
from dcelib.figures.style import GREY, INK, RED, apply_style, compartment_colours

__all__ = ["live", "on_triangle", "side_by_side", "slider", "triangle"]


def slider(
    label: str, low: float, high: float, step: float, value: float, *, continuous_update: bool = True
) -> ipywidgets.FloatSlider:
    """Create a slider for `live`.

    Parameters
    ----------
    label
        With the unit.
    low, high, step, value
        The range, the step and the initial value.
    continuous_update
        False redraws only on release, for slow figures.

    Examples
    --------
    >>> slider("Ktrans (1/min)", 0, 1, 0.05, 0.25).value
    0.25
    """
    return ipywidgets.FloatSlider(
        value,
        min=low,
        max=high,
        step=step,
        description=label,
        continuous_update=continuous_update,
        readout_format=".3f" if step < 0.01 else ".2f" if step < 1 else ".0f",
        style={"description_width": "initial"},
        layout={"width": f"{20 + len(label) // 2}em"},
    )


def live(draw: Callable[..., go.Figure], **sliders: ipywidgets.FloatSlider) -> None:
    """Show `draw(**values)` under its sliders, and update its data and title when a slider changes.

    A widget would be blank in the page that a batch run exports, so that shows a static figure instead.

    Parameters
    ----------
    draw
        Returns a figure, with the same traces each time.
    **sliders
        A `slider` for each parameter of `draw`.

    Examples
    --------
    >>> def draw(slope):
    ...     return go.Figure(go.Scatter(x=[0, 1], y=[0, slope]))
    >>> live(draw, slope=slider("Slope", 0, 2, 0.1, 1))  # doctest: +SKIP
    """

    def draw_current() -> go.Figure:
        return draw(**{name: control.value for name, control in sliders.items()})

    if not get_ipython().get_parent()["content"].get("allow_stdin"):
        display(draw_current())
        values = ", ".join(f"{control.description} = {control.value:g}" for control in sliders.values())
        print(f"Sliders in JupyterLab: {values}")
        return

    first = draw_current()
    for trace in first.data:
        trace.update(_serialise_data(trace), overwrite=True)
    widget = go.FigureWidget(first)

    def update_widget(_: object) -> None:
        figure = draw_current()
        # One message for all traces: one for each would make the browser render repeatedly.
        with widget.batch_update():
            for trace, source in zip(widget.data, figure.data):
                trace.update(_serialise_data(source))
            widget.layout.title.text = figure.layout.title.text

    for control in sliders.values():
        control.observe(update_widget, "value")
    display(ipywidgets.HBox(list(sliders.values()), layout={"flex_flow": "row wrap"}), widget)


def _serialise_data(trace: go.Scatter | go.Heatmap) -> dict[str, list]:
    """The trace's arrays as lists, with None for NaN: a widget's messages are strict JSON."""
    arrays = {axis: np.asarray(trace[axis], float) for axis in ("z" if trace.type == "heatmap" else "xy")}
    return {
        axis: np.where(np.isfinite(values), values, np.array(None)).tolist()
        for axis, values in arrays.items()
    }


def side_by_side(left: go.Figure, right: go.Figure, title: str | None = None) -> go.Figure:
    """Combine two figures in a row, each under its own legend.

    Parameters
    ----------
    left, right
        Figures of one panel each.
    title
        Of the whole figure.

    Examples
    --------
    >>> figure = go.Figure(go.Scatter(y=[0, 1]))
    >>> len(side_by_side(figure, figure).data)
    2
    """
    moved = [
        trace.to_plotly_json() | {"xaxis": "x2", "yaxis": "y2", "legend": "legend2"} for trace in right.data
    ]
    layout = {
        "xaxis": left.layout.xaxis.to_plotly_json() | {"domain": [0, 0.44]},
        "yaxis": left.layout.yaxis.to_plotly_json(),
        "xaxis2": right.layout.xaxis.to_plotly_json() | {"domain": [0.56, 1], "anchor": "y2"},
        "yaxis2": right.layout.yaxis.to_plotly_json() | {"anchor": "x2"},
        "legend2": {"orientation": "h", "x": 0.56, "y": 1.0, "yanchor": "bottom"},
    }
    return apply_style(go.Figure([*left.data, *moved], layout), 400, title=title, showlegend=True)


def on_triangle(shapes: np.ndarray, pure: np.ndarray) -> np.ndarray:
    """Project curves onto the plane of three pure curves.

    Parameters
    ----------
    shapes, pure
        (n, frames) and (3, frames), each normalised to a sum of 1.

    Returns
    -------
    ndarray
        (n, 2) coordinates.

    Examples
    --------
    >>> on_triangle(np.array([[0.2, 0.3, 0.5]]), np.eye(3)).shape
    (1, 2)
    """
    return project(shapes, np.zeros(len(shapes), int), pure, pure).points


def triangle(pure: np.ndarray, voxels: np.ndarray, marked: np.ndarray, name: str) -> go.Figure:
    """Plot the triangle of three pure curves, with other curves as points.

    Parameters
    ----------
    pure
        (3, frames): fast, slow and plasma. All curves are normalised to a sum of 1.
    voxels, marked
        (n, frames), drawn as dots and as rings.
    name
        The legend's label of `marked`.

    Examples
    --------
    >>> mixed = np.array([[0.2, 0.3, 0.5]])
    >>> figure = triangle(np.eye(3), mixed, mixed, "Mixture")
    """

    def get_coordinates(shapes: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip("xy", on_triangle(shapes, pure).T))

    corners = get_coordinates(pure[[0, 1, 2, 0]])
    corner_marker = {"color": compartment_colours(3), "size": 13, "symbol": "diamond"}
    rings = {"color": RED, "size": 13, "symbol": "circle-open", "line": {"width": 2}}
    traces = [
        go.Scatter(**corners, mode="lines", line={"color": INK, "width": 1}, showlegend=False),
        go.Scatter(
            **get_coordinates(voxels), mode="markers", marker={"color": GREY, "size": 4}, name="Voxels"
        ),
        go.Scatter(
            **get_coordinates(pure),
            mode="markers+text",
            marker=corner_marker,
            text=["Fast", "Slow", "Plasma"],
            textposition=["bottom center", "bottom center", "top center"],
            showlegend=False,
        ),
        go.Scatter(**get_coordinates(marked), mode="markers", marker=rings, name=name),
    ]
    axes = {
        f"{axis}axis": {"range": [v.min() - 0.2 * np.ptp(v), v.max() + 0.2 * np.ptp(v)], "visible": False}
        for axis, v in corners.items()
    }
    return apply_style(go.Figure(traces), 400, **axes)
