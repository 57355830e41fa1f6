"""The figures of Chen 2011's experiments that no analysis needs."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from dcelib.figures import images
from dcelib.figures.style import INK, SERIES, SYMBOLS, apply_style, compartment_colours
from dcelib.phantoms.chen import METHODS, PARAMETERS, SETTING, ChenPhantom

_COLOURS = dict(zip(METHODS, [SERIES[i] for i in (1, 3, 4, 0, 2, 6)]))
_NAMES = ("fast", "slow", "plasma")


def local_maps(phantom: ChenPhantom, estimates: Mapping[str, np.ndarray]) -> go.Figure:
    """A row of three maps for each named (voxels, 3) estimate (Figs. 3 and 4).

    Each map is divided by its compartment's true constant, so that one means a pure voxel.
    """
    pure_weights = np.append(phantom.ktrans, 1.0)
    panels, colours = {}, {}
    for name, local in estimates.items():
        for j, colour in enumerate(compartment_colours(3)):
            title = f"{name}: {_NAMES[j]}"
            panels[title], colours[title] = phantom.image(local[:, j] / pure_weights[j]), colour
    limits = dict.fromkeys(panels, (0.0, 1.5))
    return images.maps(panels, limits=limits, colours=colours)


def estimates(table: pd.DataFrame) -> go.Figure:
    """Plot Table I: each mean over its truth, ours as a dot and the paper's as a ring."""
    titles = [f"{SYMBOLS[symbol]}, {tissue}" for symbol, tissue in (p.split("_") for p in PARAMETERS)]
    figure = make_subplots(2, 2, subplot_titles=titles, vertical_spacing=0.2, horizontal_spacing=0.07)
    table = table.sort_values(SETTING, ascending=[True, False])
    for (parameter, method, source), rows in table.groupby(["parameter", "method", "source"]):
        panel = PARAMETERS.index(parameter)
        ring = {"symbol": "circle-open", "size": 11, "line": {"width": 1.5}} if source == "paper" else {}
        figure.add_scatter(
            x=[[f"Scenario {s}" for s in rows.scenario], [f"{snr:g} dB" for snr in rows.snr_db]],
            y=rows["mean"] / rows.truth,
            mode="markers",
            marker={"color": _COLOURS[method], "size": 4 if method == "robust_with_input" else 8} | ring,
            name=METHODS[method] + (" (paper)" if source == "paper" else ""),
            legendgroup=method + source,
            showlegend=not panel,
            row=panel // 2 + 1,
            col=panel % 2 + 1,
        )
    figure.add_hline(1, line={"color": INK, "width": 1}, layer="below")
    figure.update_yaxes(type="log", tickvals=[0.1, 0.2, 0.5, 1, 2, 3, 5, 10, 20, 50])
    figure.update_yaxes(title="Mean estimate / truth", col=1).update_xaxes(tickfont_size=10, showgrid=False)
    return apply_style(figure, 720, legend_y=1.07).update_layout(margin_t=100)


def description_lengths(runs: pd.DataFrame, method: str) -> go.Figure:
    """Plot MDL against J for each replicate of `method`, by scenario, and mark its minimum (Fig. 5)."""
    scenarios = runs[runs.method == method].groupby("scenario")
    titles = [f"Scenario {scenario}" for scenario in scenarios.groups]
    figure = make_subplots(1, len(titles), subplot_titles=titles)
    for column, (_, rows) in enumerate(scenarios, 1):
        lengths = rows.filter(like="mdl_").rename(columns=lambda name: int(name[4:])).sort_index(axis=1)
        excess = lengths.sub(lengths.min(axis=1), axis=0)
        for _, curve in excess.iterrows():
            figure.add_scatter(x=curve.index, y=curve, mode="lines", line_color=INK, row=1, col=column)
        marker = {"color": _COLOURS[method], "size": 10}
        figure.add_scatter(x=rows.chosen, y=0 * rows.chosen, mode="markers", marker=marker, row=1, col=column)
    figure.update_traces(opacity=0.4, line_width=1).update_xaxes(title="J", dtick=1)
    title = f"{METHODS[method]} at {runs.snr_db.min():g} dB"
    return apply_style(figure, 320, title=title, showlegend=False, yaxis_title="MDL above its minimum")
