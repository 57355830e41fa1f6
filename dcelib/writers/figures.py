"""Static figures for a paper, as PDF, SVG and PNG. matplotlib draws them: plotly would need a browser."""

import re
from collections.abc import Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.colorizer import Colorizer, ColorizingArtist
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from dcelib._utils.progress import show_progress
from dcelib._utils.validation import validate_choice, validate_integer
from dcelib.errors import InputError
from dcelib.figures import images, overview, style
from dcelib.figures.montage import Montage
from dcelib.figures.view import View
from dcelib.report.methods import list_references, write_methods
from dcelib.results import Result, RoiResult

SUFFIXES = ("pdf", "svg", "png")
DPI = 300
PAGE_WIDTH_INCHES = 7.0  # two columns of a journal
RC_PARAMETERS: Any = {
    "font.size": 8,
    "pdf.fonttype": 42,  # embedded TrueType and SVG text stay editable, as journals ask
    "svg.fonttype": "none",
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "mathtext.default": "regular",
}


def write_export(
    result: Result,
    output_directory: Path,
    maps: Sequence[str] = (),
    slices: Sequence[int] = (),
    limits: Mapping[str, tuple[float, float]] | None = None,
) -> None:
    """Write a montage of each of `maps` over the anatomy, the curves, the compartments and `methods.txt`."""
    view, limits = View.of(result.geometry), limits or {}
    for name in (*maps, *limits):
        validate_choice(
            "maps", name, [name for name in result.maps if not name.startswith(("compartments", "fractions"))]
        )
    for index in slices:
        validate_integer("slices", index, 0, result.geometry.shape[view.axes[2]] - 1)
    for name, (low, high) in limits.items():
        if not -np.inf < low < high < np.inf:
            raise InputError(
                f"The limits of {name} must be finite and increase; got {low:g} and {high:g}.", "limits"
            )
    montage = Montage.from_region(result.region, view, slices)

    with rc_context(RC_PARAMETERS):
        figures = {"anatomy": _draw_montage(result, montage, overview.enhanced_image(result))}
        for name in maps or overview.list_displayed_maps(result):
            figures[name] = _draw_montage(
                result, montage, overview.get_underlay(result), name, limits.get(name)
            )
        figures["curves"] = _draw_curves(result)
        for number, roi in enumerate(result.rois, 1):
            if roi.compartments:
                figures["compartments" + (f"_roi{number}" if number > 1 else "")] = _draw_compartments(
                    result, roi
                )
        for name, figure in show_progress(figures.items(), "Drawing", len(figures), "figure"):
            figure.get_layout_engine().execute(figure)  # type: ignore[union-attr]
            figure.set_layout_engine(None)  # with any engine, each savefig draws twice
            for suffix in SUFFIXES:
                figure.savefig(output_directory / f"{name}.{suffix}", dpi=DPI)
    methods = write_methods(result)
    (output_directory / "methods.txt").write_text(
        "\n".join([methods, "", *list_references(methods), ""]), "utf-8"
    )


def _draw_montage(
    result: Result,
    montage: Montage,
    anatomy: np.ndarray,
    name: str | None = None,
    limits: tuple[float, float] | None = None,
) -> Figure:
    underlay, view = montage.tile(anatomy), montage.view
    aspect = view.aspect * underlay.shape[0] / underlay.shape[1]
    width = min(PAGE_WIDTH_INCHES, 3.5 * montage.column_count)
    figure = Figure((width, min((width - 0.8 * bool(name)) * aspect, 9) + 0.35), layout="constrained")
    axes = figure.add_subplot()
    # One RGBA image is resampled several times faster than two layers of floats.
    pixels = Colorizer("gray", Normalize(0, images.find_white_level(underlay))).to_rgba(underlay, bytes=True)
    if name:
        image = result.maps[name]
        values = montage.tile(image.values)
        scale = Colorizer(
            "viridis", Normalize(*(limits or images.value_range(image.values[result.region_index])))
        )
        has_value = np.isfinite(values)
        pixels[has_value] = scale.to_rgba(values[has_value], bytes=True)
        label = _convert_markup(style.format_map_title(name, image.unit))
        figure.colorbar(ColorizingArtist(scale), axes.inset_axes((1.02, 0, 0.13 / width, 1)), label=label)
    axes.imshow(pixels, aspect=view.aspect, interpolation="none")
    for index, roi in enumerate(result.rois):
        border = images.find_border(montage.tile(roi.to_mask(result.geometry.shape), 0) > 0)
        colour = style.get_roi_colour(index)
        axes.plot(*border, color=colour, linewidth=0.7, label=_escape(roi.name), scalex=False, scaley=False)
    for (row, column), index in zip(montage.corners, montage.slices):
        axes.annotate(str(index), (column, row), (2, -2), textcoords="offset points", color="white", va="top")
    left, right, top, _ = view.labels or ("",) * 4
    axes.set_title(f"{left} – {right}, {top} at the top" if top else "", fontsize=7, loc="right")
    if len(result.rois) > 1:
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, borderpad=0, fontsize=7)
    axes.set_axis_off()
    return figure


def _draw_curves(result: Result) -> Figure:
    figure = Figure((PAGE_WIDTH_INCHES, 2.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    _draw_fit(left, result.times_s, result.input_function.plasma, None, style.PURPLE, "Input function")
    left.plot(*overview.sample_input_function(result), color=style.PURPLE, linewidth=1)
    left.set(xlabel=style.TIME, ylabel="Plasma concentration (mM)")
    for index, roi in enumerate(result.rois):
        colour = style.SERIES[index % len(style.SERIES)]
        _draw_fit(right, result.times_s, roi.mean_curve, roi.fitted_curve, colour, _escape(roi.name))
    right.set(xlabel=style.TIME, ylabel=style.CONCENTRATION, visible=bool(result.rois))
    if result.rois:
        right.legend()
    return figure


def _draw_compartments(result: Result, roi: RoiResult) -> Figure:
    cam = roi.compartments
    assert cam is not None
    figure = Figure((PAGE_WIDTH_INCHES, 2.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    colours = style.compartment_colours(cam.compartments)
    points, corners = cam.hull.points[cam.included, :2], cam.hull.corners[:, :2]
    dominant = np.nan_to_num(cam.fractions[cam.included]).argmax(axis=1)
    dots: dict[str, Any] = {"markersize": 1.4, "markeredgewidth": 0, "alpha": 0.5, "rasterized": True}
    for index, colour in enumerate(colours):
        left.plot(*points[dominant == index].T, "o", color=colour, **dots)
    for edge in combinations(corners, 2):
        left.plot(*np.transpose(edge), color=style.GREY, linewidth=0.7)
    for corner, colour in zip(corners, colours):
        left.plot(*corner, "D", color=colour, markeredgecolor=style.INK)
    left.set_axis_off()
    _draw_fit(right, result.times_s, cam.mean_curve, cam.fitted_curve, style.INK, _escape(roi.name))
    for name, colour, weight, curve in zip(
        cam.names, colours, np.nanmean(cam.local[cam.included], axis=0), cam.basis
    ):
        right.plot(result.times_s, weight * curve, color=colour, linewidth=1, label=name)
    right.set(xlabel=style.TIME, ylabel=style.CONCENTRATION)
    figure.legend(loc="outside upper right", ncols=4)
    return figure


def _draw_fit(
    axes: Axes, times_s: np.ndarray, measured: np.ndarray, fit: np.ndarray | None, colour: str, label: str
) -> None:
    axes.plot(times_s, measured, ".", color=colour, markersize=3, label=label)
    if fit is not None:
        axes.plot(times_s, fit, color=colour, linewidth=1)


def _convert_markup(html: str) -> str:
    """Return a title's HTML superscripts and subscripts as mathtext."""
    return re.sub(
        r"<su([pb])>(.*?)</su.>", lambda match: f"${'^' if match[1] == 'p' else '_'}{{{match[2]}}}$", html
    )


def _escape(text: str) -> str:
    """Keep a user's text from being read as mathtext, or hidden from a legend by a leading underscore."""
    return re.sub("^_", " _", text.replace("$", r"\$"))
