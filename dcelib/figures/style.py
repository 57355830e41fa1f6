"""The colours, labels and layout that every figure shares."""

from collections.abc import Iterable
from typing import Any

import plotly.graph_objects as go

# The properties of a plotly trace, with its "type" unless that is "scatter".
type Trace = dict[str, Any]

# Okabe and Ito's palette, which colour-blind readers can tell apart.
ORANGE, BLUE, GREEN, SKY, YELLOW, PURPLE, RED = (
    "#E69F00", "#0072B2", "#009E73", "#56B4E9", "#F0E442", "#CC79A7", "#D55E00",
)  # fmt: skip
DARK, INK, GREY, GRID = "#101418", "#1f2933", "#8a94a0", "#e6e9ed"
SERIES = [BLUE, ORANGE, GREEN, PURPLE, SKY, RED, INK, GREY]

KTRANS, KEP = "K<sup>trans</sup>", "k<sub>ep</sub>"
TIME, CONCENTRATION = "Time (s)", "Concentration (mM)"
SYMBOLS = {
    "ktrans": KTRANS,
    "kep": KEP,
    "ve": "v<sub>e</sub>",
    "vp": "v<sub>p</sub>",
    "fp": "F<sub>p</sub>",
    "ps": "PS",
    "delay": "Arrival delay",
}
MAP_LABELS = {
    **SYMBOLS,
    **{f"{name}_se": f"{symbol} standard error" for name, symbol in SYMBOLS.items()},
    "auc": "AUC",
    "iauc60": "iAUC60",
    "r_squared": "Goodness of fit, R²",
    "ser": "Signal enhancement ratio",
}

# Figures show patient data, so none offers a button that leads to another site.
CONFIG = {"displaylogo": False, "showSendToCloud": False, "responsive": True}

_AXIS = {"gridcolor": GRID, "zerolinecolor": GRID, "linecolor": GREY, "automargin": True}
TEMPLATE = {
    "layout": {
        "font": {"family": "system-ui, Segoe UI, Helvetica, Arial, sans-serif", "size": 13, "color": INK},
        "colorway": SERIES,
        "paper_bgcolor": "white",
        "plot_bgcolor": "white",
        "xaxis": _AXIS,
        "yaxis": _AXIS,
        "title": {"x": 0.01, "font": {"size": 15}},
        "legend": {"orientation": "h", "x": 0, "y": 1.0, "yanchor": "bottom"},
        "hovermode": "closest",
    }
}


def format_map_title(name: str, unit: str) -> str:
    """Return a map's symbol and unit, as HTML."""
    label = MAP_LABELS.get(name, name.replace("_", " ").capitalize())
    return f"{label} ({unit})".removesuffix(" ()")


def format_compartment_title(name: str) -> str:
    """Return the title of a compartment's map, as HTML."""
    return "Plasma: volume fraction" if name == "Plasma" else f"{name}: local {KTRANS} (1/min)"


def build_colour_scale(colour: str | None) -> str | list[list[Any]]:
    """Return a plotly colour scale from `DARK` to `colour`, or the default one."""
    return [[0, DARK], [1, colour]] if colour else "Viridis"


def get_roi_colour(index: int) -> str:
    """Return the colour of an ROI's outline, which must stand out on grey anatomy."""
    return [YELLOW, SKY, GREEN, PURPLE, ORANGE, BLUE][index % 6]


def compartment_colours(count: int) -> list[str]:
    """Return one colour per compartment: orange for the fastest, blue for the slowest, purple for plasma."""
    between = [GREEN, YELLOW, SKY][: max(count - 3, 0)]
    tissues = [ORANGE, *between, BLUE][: count - 1]
    return [*tissues, PURPLE]


def create_figure(traces: Iterable[Trace], height: int = 360, **layout: Any) -> go.Figure:
    """Return a figure in the shared style.

    plotly validates each trace object and each update again, so one call with dictionaries is several
    times faster than building a figure step by step.
    """
    return go.Figure(list(traces), _build_base_layout(height, layout) | layout)


def apply_style(figure: go.Figure, height: int = 360, **layout: Any) -> go.Figure:
    """Apply the shared style to an existing figure, such as a grid of subplots, and then `layout`."""
    return figure.update_layout(_build_base_layout(height, layout), overwrite=True).update_layout(**layout)


def _build_base_layout(height: int, layout: dict[str, Any]) -> dict[str, Any]:
    margin = {"l": 55, "r": 15, "t": 80 if layout.get("title") else 40, "b": 45}
    return {"template": TEMPLATE, "height": height, "margin": margin}
