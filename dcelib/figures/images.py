"""Figures of image slices. Every image here is (rows, columns), with row 0 at the top."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go

from dcelib.figures.style import Trace, build_colour_scale, create_figure
from dcelib.figures.view import View

MAX_PIXELS = 256  # along a side; larger images are subsampled so that a page's size is bounded
COLUMN_GAP = 0.025  # of the figure's width
COLOUR_BAR = {"orientation": "h", "thickness": 10, "outlinewidth": 0, "nticks": 5}
HIDDEN_AXIS = {"visible": False, "constrain": "domain"}
DIRECTION_POSITIONS = [{"x": 0, "y": 0.5}, {"x": 1, "y": 0.5}, {"x": 0.5, "y": 1}, {"x": 0.5, "y": 0}]
HOVER = "%{z:.3g}<extra></extra>"


def value_range(values: np.ndarray) -> tuple[float, float]:
    """Return colour limits that ignore outliers. They start at zero unless `values` are negative."""
    finite = values[np.isfinite(values)]
    low, upper_decile, high = np.percentile(finite, [2, 90, 98]) if finite.size else (0, 1, 1)
    high = min(high, max(2 * upper_decile, high / 5))  # but a sparse map's scale is not set by its noise
    low = min(low, 0)
    return float(low), float(high if high > low else finite.max(initial=low) or low + 1)


def build_heatmap(
    image: np.ndarray, limits: tuple[float, float], max_pixels: int = MAX_PIXELS, **style: Any
) -> Trace:
    """Return `image` as a trace whose x and y are its columns and rows."""
    step = -(-max(image.shape) // max_pixels)
    values = image[::step, ::step].astype(np.float32)
    grid = {"z": values, "dx": step, "dy": step, "zmin": limits[0], "zmax": limits[1]}
    return {"type": "heatmap", "hoverongaps": False, **grid, **style}


def find_white_level(anatomy: np.ndarray) -> float:
    """Return the signal that shows as white. Vessels may saturate, or they would leave the tissue black."""
    finite = anatomy[np.isfinite(anatomy) & (anatomy > 0)]
    bright, brightest = np.percentile(finite, [93, 99.7]) if finite.size else (1, 1)
    return float(min(brightest, 1.6 * bright))


def build_underlay(anatomy: np.ndarray, brightest: str = "white", max_pixels: int = MAX_PIXELS) -> Trace:
    """Return an anatomical image as a greyscale trace."""
    style = {"colorscale": [[0, "black"], [1, brightest]], "showscale": False, "hoverinfo": "none"}
    return build_heatmap(np.nan_to_num(anatomy), (0, find_white_level(anatomy)), max_pixels, **style)


def find_border(mask: np.ndarray) -> np.ndarray:
    """Return (2, n): x and y of the voxel edges around `mask`, as one line with NaN between edges."""
    padded = np.pad(mask, 1)
    vertical = np.argwhere(np.diff(padded, axis=1)[1:-1])[:, None] + [[-0.5, -0.5], [0.5, -0.5]]
    horizontal = np.argwhere(np.diff(padded, axis=0)[:, 1:-1])[:, None] + [[-0.5, -0.5], [-0.5, 0.5]]
    edges = np.insert(np.vstack([vertical, horizontal]), 2, np.nan, axis=1)
    return edges.reshape(-1, 2).T[::-1].astype(np.float32)


def build_outline(mask: np.ndarray, colour: str, name: str, width: int = 2) -> Trace:
    """Return the border of a region as a trace."""
    (x, y), line = find_border(mask), {"color": colour, "width": width}
    return {"x": x, "y": y, "mode": "lines", "line": line, "name": name, "hoverinfo": "skip"}


def surroundings(mask: np.ndarray) -> tuple[slice, slice]:
    """Return the rows and columns of a roughly square window around `mask`, with a margin."""
    indices = np.argwhere(mask) if mask.any() else np.array([(0, 0), mask.shape])
    middle = (indices.min(axis=0) + indices.max(axis=0)) // 2
    half = int(0.65 * np.ptp(indices, axis=0).max()) + 4
    rows, columns = (slice(max(centre - half, 0), centre + half + 1) for centre in middle)
    return rows, columns


def create_panels(
    titles: Sequence[str],
    shape: tuple[int, ...],
    view: View | None = None,
    columns: int = 3,
    bars: bool = True,
    labels: bool = True,
) -> go.Figure:
    """Return an empty grid of images at their true aspect ratio, labelled with the patient's directions."""
    columns = min(columns, len(titles))
    rows = -(-len(titles) // columns)
    aspect = view.aspect if view else 1.0
    panel_height = np.clip(1000 / columns * aspect * shape[0] / shape[1], 120, 420 if columns < 3 else 290)
    gap = 105 if bars else 50
    height = rows * (panel_height + gap)
    layout: dict[str, Any] = {"annotations": []}
    x_step, y_gap = (1 + COLUMN_GAP) / columns, gap / (height - gap)
    y_step = (1 + y_gap) / rows
    for index, title in enumerate(titles):
        row, column = divmod(index, columns)
        x, y = get_panel_axes(index).values()
        x_domain = np.clip([column * x_step, (column + 1) * x_step - COLUMN_GAP], 0, 1).tolist()
        y_domain = np.clip([1 - (row + 1) * y_step + y_gap, 1 - row * y_step], 0, 1).tolist()
        x_axis = {"range": [-0.5, shape[1] - 0.5], "domain": x_domain, "anchor": y, **HIDDEN_AXIS}
        y_axis = {"range": [shape[0] - 0.5, -0.5], "domain": y_domain, "anchor": x, **HIDDEN_AXIS}
        layout[f"xaxis{x[1:]}"] = x_axis
        layout[f"yaxis{y[1:]}"] = y_axis | {"scaleanchor": x, "scaleratio": aspect}
        texts = [{"text": title, "x": 0.5, "y": 1, "yanchor": "bottom", "font": {"size": 14}}]
        for label, position in zip(view.labels if view and labels else (), DIRECTION_POSITIONS):
            texts.append({"text": label, "font": {"color": "white"}, "bgcolor": "#333", **position})
        reference = {"xref": f"{x} domain", "yref": f"{y} domain", "showarrow": False}
        layout["annotations"] += [text | reference for text in texts]
    return create_figure([], int(height), margin={"l": 5, "r": 5, "t": 35, "b": gap - 35}, **layout)


def get_panel_axes(index: int) -> dict[str, str]:
    """Return the properties that put a trace in a panel of `create_panels`, counted from 0."""
    suffix = index + 1 if index else ""
    return {"xaxis": f"x{suffix}", "yaxis": f"y{suffix}"}


def maps(
    images: Mapping[str, np.ndarray],
    anatomy: np.ndarray | None = None,
    view: View | None = None,
    limits: Mapping[str, tuple[float, float]] | None = None,
    colours: Mapping[str, str] | None = None,
    columns: int = 3,
) -> go.Figure:
    """Plot images side by side, each with a colour bar.

    Parameters
    ----------
    images : mapping of str to (rows, columns) ndarray
        By title, which includes the unit.
    anatomy : (rows, columns) ndarray, optional
        Shown in grey where an image is NaN.
    view : View, optional
        Supplies the aspect ratio and the patient's directions.
    limits : mapping of str to (low, high), optional
        Colour limits by title.
    colours : mapping of str to str, optional
        By title, one colour whose shades replace the default colour scale.
    columns : int

    Examples
    --------
    >>> figure = maps({"Ktrans (1/min)": np.eye(8)}, limits={"Ktrans (1/min)": (0, 2)})
    """
    underlay = [] if anatomy is None else [build_underlay(anatomy, "#999")]
    figure = create_panels(list(images), next(iter(images.values())).shape, view, columns)
    for index, (title, image) in enumerate(images.items()):
        axes = get_panel_axes(index)
        (left, right), (bottom, _) = (figure.layout[f"{axis}{index + 1}"].domain for axis in axes)
        bar = {"x": (left + right) / 2, "y": bottom, "yanchor": "top", "len": min(0.75 * (right - left), 0.3)}
        trace = build_heatmap(
            image,
            (limits or {}).get(title) or value_range(image),
            colorscale=build_colour_scale((colours or {}).get(title)),
            colorbar=bar | COLOUR_BAR,
            hovertemplate=HOVER,
        )
        figure.add_traces([layer | axes for layer in (*underlay, trace)])
    return figure
