"""Figures of many subjects: a cohort by visit, and agreement between two scans."""

from collections.abc import Mapping
from html import escape

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from dcelib.figures.style import BLUE, GREY, INK, KEP, KTRANS, apply_style
from dcelib.repeatability import Repeatability

__all__ = ["bland_altman"]

PLOTTED_COLUMNS = {
    "ktrans_median_per_min": f"Median {KTRANS} (1/min)",
    "ktrans_fast_per_min": f"Fast {KTRANS} (1/min)",
    "kep_fast_per_min": f"Fast {KEP} (1/min)",
}


def plot_cohort(cohort: pd.DataFrame) -> go.Figure:
    """Plot `PLOTTED_COLUMNS` of `cohort.csv` against visit, with each subject's studies joined."""
    shown = [name for name in PLOTTED_COLUMNS if name in cohort]
    figure = make_subplots(1, len(shown), subplot_titles=[PLOTTED_COLUMNS[name] for name in shown])
    visits = list(cohort["visit"].unique())
    subject = pd.factorize(cohort["subject"])[0]
    # Each subject keeps one small sideways offset, so that equal values do not hide each other.
    x = cohort["visit"].map(visits.index).to_numpy(float) + 0.3 * (
        (subject + 0.5) / (subject.max() + 1) - 0.5
    )
    order = np.lexsort((x, subject))
    breaks = np.flatnonzero(np.diff(subject[order])) + 1
    dots = {"color": BLUE, "size": 8, "symbol": np.where(cohort["doubts"] == "", "circle", "circle-open")}
    labels = [escape(f"{row.subject}, visit {row.visit}", quote=False) for row in cohort.itertuples()]
    for column, name in enumerate(shown, 1):
        y = cohort[name].to_numpy(float)
        path_x, path_y = (np.insert(along[order], breaks, np.nan) for along in (x, y))
        lines = go.Scatter(
            x=path_x, y=path_y, mode="lines", line={"color": GREY, "width": 1}, hoverinfo="skip"
        )
        points = go.Scatter(x=x, y=y, mode="markers", marker=dots, text=labels, hoverinfo="text+y")
        figure.add_traces([lines, points], 1, column)
    ticks = {"tickvals": np.arange(len(visits)), "ticktext": [escape(visit, quote=False) for visit in visits]}
    figure.update_xaxes(title="Visit", range=[-0.5, len(visits) - 0.5], zeroline=False, **ticks)
    figure.update_yaxes(rangemode="tozero").update_annotations(font_size=14)
    return apply_style(figure, showlegend=False)


def bland_altman(results: Mapping[str, Repeatability], columns: int = 3) -> go.Figure:
    """Plot difference against mean for each result (Lin Fig. 7); on the log scale, the scans' ratio.

    The solid line is the mean difference, shaded with its 95% interval. Dots mark the limits of agreement.

    Parameters
    ----------
    results
        By the title of its panel.
    columns
        The number of panels in a row.

    Examples
    --------
    >>> result = dcelib.repeatability.repeatability([0.10, 0.21, 0.39], [0.11, 0.20, 0.41])
    >>> figure = bland_altman({"Ktrans": result})
    """
    columns = min(columns, len(results))
    rows = -(-len(results) // columns)
    titles = [escape(name, quote=False).replace(" (", "<br>(") for name in results]
    figure = make_subplots(
        rows, columns, subplot_titles=titles, vertical_spacing=0.4 / rows, horizontal_spacing=0.09
    )
    for index, result in enumerate(results.values()):
        cell_position = {"row": index // columns + 1, "col": index % columns + 1}
        y = _compute_differences(result)
        figure.add_scatter(
            x=(result.first + result.second) / 2,
            y=y,
            mode="markers",
            marker={"color": BLUE, "size": 8},
            name="",
            **cell_position,
        )
        bias = result.mean_difference
        figure.add_hrect(
            bias.low, bias.high, fillcolor=GREY, opacity=0.18, line_width=0, layer="below", **cell_position
        )
        for level, dash in [(bias, "solid"), (result.lower_limit, "dot"), (result.upper_limit, "dot")]:
            figure.add_hline(
                level.value, line={"color": INK, "width": 1.2, "dash": dash}, opacity=1, **cell_position
            )
        figure.update_xaxes(title={"text": "Mean of the two scans", "standoff": 5}, **cell_position)
        title = {"text": "Second / first" if result.log else "Second − first", "standoff": 5}
        # Ratios share one range, so that the panels can be compared.
        group = [other for other in results.values() if other.log] if result.log else [result]
        levels = np.hstack(
            [np.r_[_compute_differences(r), r.lower_limit[0], r.upper_limit[0]] for r in group]
        )
        levels = np.log10(levels) if result.log else levels
        limits = [levels.min() - 0.1 * np.ptp(levels), levels.max() + 0.1 * np.ptp(levels)]
        figure.update_yaxes(
            title=title, type="log" if result.log else "linear", range=limits, **cell_position
        )
    return apply_style(figure.update_annotations(font_size=14), 330 * rows, showlegend=False, margin_t=55)


def _compute_differences(result: Repeatability) -> np.ndarray:
    return result.second / result.first if result.log else result.second - result.first
