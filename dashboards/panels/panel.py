"""A panel is a function of the scene that returns HTML, a plotly figure or a `Content` of messages.d.ts."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import plotly.graph_objects as go
from jinja2 import Environment, FileSystemLoader

from dcelib.errors import InputError
from dcelib.figures.style import CONCENTRATION, CONFIG, TIME
from dcelib.report.tables import format_number

from .controls import format_finding
from .scene import Scene
from .transport import Message

logger = logging.getLogger(__name__)

WEB_DIRECTORY = Path(__file__).parents[1] / "web"
TEMPLATES = Environment(loader=FileSystemLoader(WEB_DIRECTORY), autoescape=True)
TEMPLATES.filters |= {"number": format_number, "format_finding": format_finding}
parts: Any = TEMPLATES.get_template("parts.html").module

type Content = str | go.Figure | Message
type Renderer = Callable[[Scene], Content]
_PANELS: dict[str, tuple[Renderer, tuple[str, ...]]] = {}


def register_panel(*fields: str) -> Callable[[Renderer], Renderer]:
    """Fill the element `data-panel=NAME` with `render_NAME`, which reads the result and these `fields`."""

    def register(render: Renderer) -> Renderer:
        _PANELS[render.__name__.removeprefix("render_")] = (render, ("result", "is_failed", *fields))
        return render

    return register


def get_inputs(name: str, scene: Scene) -> list[object]:
    """Return the values that a panel depends on. Results compare by identity."""
    return [getattr(scene, field) for field in _PANELS[name][1]]


def render_panel(name: str, scene: Scene) -> Message:
    """Return a panel's content. An error replaces that panel alone, so that none keeps an old number."""
    try:
        content = _PANELS[name][0](scene)
    except InputError as error:
        content = parts.hint(format_finding(error))
    except Exception as error:
        logger.exception("Panel %s failed", name)
        content = parts.hint(f"This panel failed unexpectedly ({type(error).__name__}: {error}).")
    if isinstance(content, str):
        return {"kind": "html", "html": str(content)}
    if isinstance(content, go.Figure):
        config = CONFIG | {"responsive": False, "displayModeBar": False}
        content.update_layout(font_size=11).update_xaxes(title_font_size=11).update_yaxes(title_font_size=11)
        return {"kind": "figure", "json": content.to_json(), "config": config}
    return content


def create_series(name: str, x: Any, y: Any, colour: str, style: str = "line") -> Message:
    arrays = {"x": np.asarray(x, np.float32), "y": np.asarray(y, np.float32)}
    return {"name": name, "colour": colour, "style": style, **arrays}


def create_chart(
    series: list[Message], y_title: str = CONCENTRATION, x_title: str = TIME, legend: bool = False
) -> Message:
    return {"kind": "chart", "series": series, "x_title": x_title, "y_title": y_title, "legend": legend}
