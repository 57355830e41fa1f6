"""One self-contained HTML page: it opens offline and requests nothing from another host."""

from functools import cache
from typing import Any

import plotly.graph_objects as go
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from plotly.io import to_html
from plotly.offline import get_plotlyjs

from dcelib import __version__
from dcelib.figures.style import CONFIG


def render_figure(figure: go.Figure | dict[str, Any], include_plotlyjs: bool = False) -> Markup:
    """Return a figure, or its JSON content, as an HTML fragment."""
    options = {"full_html": False, "validate": False, "default_height": f"{figure['layout']['height']}px"}
    return Markup(to_html(figure, CONFIG, include_plotlyjs=include_plotlyjs, **options))


_TEMPLATES = Environment(loader=PackageLoader("dcelib.report"), autoescape=True, undefined=StrictUndefined)
_TEMPLATES.globals |= {"plot": render_figure, "version": __version__}


def render_page(template: str, **context: Any) -> bytes:
    """Fill a template that extends `base.html`, as UTF-8. It draws a figure with `{{ plot(figure) }}`."""
    page = _TEMPLATES.get_template(template).render(**context).encode()
    return page.replace(b"<!-- plotly.js -->", _read_plotly_script(), 1)


@cache
def _read_plotly_script() -> bytes:
    """Return the 5 MB script as bytes: as text in a template, copying it took a fifth of a report's time."""
    return b"<script>" + get_plotlyjs().encode() + b"</script>"
