"""Renders `report.html`."""

from dcelib.figures import curves, hull, motion, overview
from dcelib.figures.view import View
from dcelib.report import methods, tables
from dcelib.report.page import render_page
from dcelib.results import Result, ResultSource
from dcelib.settings import DEMO_PREFIX


def render(source: ResultSource) -> str:
    """Return the report as one HTML document, which opens offline and holds no input path.

    Parameters
    ----------
    source : Result or Analysis

    Examples
    --------
    >>> render(dcelib.Analysis(series="demo:phantom"))[:15]
    '<!doctype html>'
    """
    return render_bytes(source.result).decode()


def render_bytes(result: Result) -> bytes:
    """Return the content of `report.html`."""
    series = result.settings.series or ""
    return render_page(
        "analysis.html",
        demo_name=series.removeprefix(DEMO_PREFIX) if series.startswith(DEMO_PREFIX) else "",
        result=result,
        summary=result.summary(),
        methods=methods,
        view=View.of(result.geometry),
        tables=tables,
        overview=overview,
        curves=curves,
        hull=hull,
        motion=motion,
    )
