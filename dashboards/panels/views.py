"""The panels of one result."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from markupsafe import Markup

from dcelib.errors import InputError
from dcelib.figures import motion as motion_figures
from dcelib.figures.hull import blend_colours
from dcelib.figures.style import (
    BLUE,
    DARK,
    GREY,
    INK,
    KTRANS,
    PURPLE,
    RED,
    SYMBOLS,
    compartment_colours,
    format_map_title,
)
from dcelib.report import tables
from dcelib.report.methods import describe_aif_source
from dcelib.results import Result

from .controls import CHOICE_LABELS
from .drawing import flatten_voxels
from .images import create_colour_layer, create_map_layer
from .panel import Content, create_chart, create_series, parts, register_panel
from .scene import Scene
from .transport import Message

TILE_MAPS = (*SYMBOLS, "r_squared")


@register_panel("roi_name")
def render_hull(scene: Scene) -> Content:
    roi, cam = scene.get_roi(), scene.get_compartments()
    rows = cam.included & np.isfinite(cam.hull.points).all(axis=1)
    if not rows.any():
        raise InputError("Results of dcelib 0.1 store no hull. Reanalyse the scan to see it.")
    points = {"points": cam.hull.points[rows], "centres": cam.hull.centres, "corners": cam.hull.corners}
    return {
        "kind": "hull",
        **{
            name: np.pad(xy, [(0, 0), (0, 3 - xy.shape[1])]).astype(np.float32) for name, xy in points.items()
        },
        "voxels": flatten_voxels(roi.voxels[rows], scene.get_result().geometry.shape),
        "compartments": np.nan_to_num(cam.fractions[rows]).argmax(axis=1).astype(np.uint8),
        "names": cam.names,
        "colours": compartment_colours(cam.compartments),
    }


@register_panel("roi_name")
def render_mdl(scene: Scene) -> Content:
    if not (cam := scene.compartments) or not cam.mdl:
        return ""
    counts = np.array(sorted(cam.mdl))
    excess = np.array([cam.mdl[count] for count in counts]) - min(cam.mdl.values())
    used = counts == cam.compartments
    series = [
        create_series("Description length", counts, excess, BLUE),
        create_series("J in use", counts[used], excess[used], RED, "marker"),
    ]
    return create_chart(series, "MDL", x_title="")


@register_panel("roi_name")
def render_excluded(scene: Scene) -> Content:
    cam = scene.compartments
    return parts.excluded((~cam.included).sum(), len(cam.included)) if cam else ""


@register_panel("roi_name", "overlay")
def render_overlay(scene: Scene) -> Content:
    content: Message = {"kind": "overlay", "layer": None, "artery": [], "name": scene.overlay}
    choices = {"none": "anatomy only", "composite": "composite"}
    if result := scene.result:
        maps = {name: image for name, image in result.stored_maps.items() if image.values.ndim == 3}
        maps = {name: image for name, image in maps.items() if not image.codes}
        choices |= {
            name: Markup(format_map_title(name, image.unit)).striptags() for name, image in maps.items()
        }
        name = scene.overlay if scene.overlay in choices else "composite"
        if name == "composite" and not any(roi.compartments for roi in result.rois):
            name = "ktrans" if "ktrans" in maps else "none"
        if name in maps:
            content["layer"] = _create_parameter_layer(result, name, np.argwhere(result.region))
        elif name == "composite" and scene.compartments:
            content["layer"] = _create_composite_layer(scene)
        content["name"] = name
        content["artery"] = flatten_voxels(result.input_function.voxels, result.geometry.shape)
    return content | {"choices": list(choices.items())}


@register_panel("roi_name")
def render_compartment_maps(scene: Scene) -> Content:
    cam, voxels = scene.get_compartments(), scene.get_roi().voxels
    titles = [*(f"{Markup.escape(name)} {KTRANS}" for name in cam.names[:-1]), "Plasma fraction"]
    layers = [
        create_map_layer(title, voxels, values, [DARK, colour])
        for title, values, colour in zip(titles, cam.local.T, compartment_colours(cam.compartments))
    ]
    return {"kind": "tiles", "layers": [_create_composite_layer(scene), *layers]}


@register_panel("roi_name")
def render_voxel_maps(scene: Scene) -> Content:
    result = scene.get_result()
    voxels = scene.get_roi().voxels if result.rois else np.argwhere(result.region)
    maps = {name: result.stored_maps[name].values for name in TILE_MAPS if name in result.stored_maps}
    names = [name for name, values in maps.items() if np.nan_to_num(values[tuple(voxels.T)]).any()]
    if not names:
        raise InputError("No voxel was fitted: see the diagnostics.")
    return {"kind": "tiles", "layers": [_create_parameter_layer(result, name, voxels) for name in names]}


def _create_composite_layer(scene: Scene) -> Message:
    cam = scene.get_compartments()
    return create_colour_layer(
        "Composite", scene.get_roi().voxels, blend_colours(cam.fractions), cam.included
    )


def _create_parameter_layer(result: Result, name: str, voxels: np.ndarray) -> Message:
    image = result.stored_maps[name]
    title = format_map_title(name, Markup.escape(image.unit)).removeprefix("Goodness of fit, ")
    return create_map_layer(title, voxels, image.values[tuple(voxels.T)])


@register_panel("roi_name")
def render_compartment_curves(scene: Scene) -> Content:
    """Each corner's measured curve and its fit, scaled to a peak of one: plasma would flatten the rest."""
    cam, times_s, series = scene.get_compartments(), scene.get_result().times_s, []
    colours = compartment_colours(cam.compartments)
    for name, colour, measured, model in zip(cam.names, colours, cam.corner_curves, cam.basis):
        fit = model * (np.nansum(measured * model) / (model @ model) or 1)
        peak = np.abs(fit).max() or 1.0
        series.append(create_series(name, times_s, measured / peak, colour, "dots"))
        series.append(create_series(name, times_s, fit / peak, colour))
    return create_chart(series, "Scaled to its peak")


@register_panel("roi_name")
def render_compartment_table(scene: Scene) -> Content:
    cam = scene.get_compartments()
    table = tables.compartments(scene.get_result(), scene.roi_index or 0)
    notes = []
    if any(source in tables.KTRANS_SOURCE_LABELS for source in cam.ktrans_source):
        # That column is too wide for the card, so it goes below the table.
        notes = [(name, row[-1]) for name, row in zip(cam.names, table.rows) if row[-1]]
        table = replace(table, headers=table.headers[:-1], rows=[row[:-1] for row in table.rows])
    return parts.compartment_table(table, notes, cam, np.isfinite(cam.kep_interval).any())


@register_panel("roi_name", "voxel")
def render_voxel_title(scene: Scene) -> Content:
    if scene.result is None:
        return "Curve"
    cam, row, analysis = scene.compartments, scene.voxel_row, scene.analysis
    is_excluded = cam is not None and row is not None and not cam.included[row]
    is_outside = scene.voxel is not None and scene.roi is not None and row is None
    can_be_aif = scene.voxel and row is None and analysis and analysis.enhancement.enhancing[scene.voxel]
    return parts.voxel_title(scene.voxel, scene.roi, is_excluded, is_outside, can_be_aif)


def _get_measured_curve(scene: Scene) -> np.ndarray:
    """Return the selected voxel's concentration, or with none selected the ROI's mean."""
    scene.get_result()
    if scene.voxel is None:
        if scene.roi is None:
            raise InputError("Click a voxel to see its curve.")
        return scene.roi.mean_curve
    if scene.analysis:
        return scene.analysis.curves(np.array([scene.voxel]))[0]
    if scene.voxel_row is None or (curves := scene.get_roi().curves) is None:
        raise InputError("The saved result has no curve for this voxel. Reanalyse the scan to see it.")
    return curves[scene.voxel_row]


@register_panel("roi_name", "voxel")
def render_voxel_curve(scene: Scene) -> Content:
    """The measured curve, with its split into compartments where there is one."""
    curve, times_s = _get_measured_curve(scene), scene.get_result().times_s
    cam, row, series = scene.compartments, scene.voxel_row, []
    if cam and (scene.voxel is None or row is not None):
        if row is None:  # the mean of the voxels that CAM-CM used
            curve, fit, local = cam.mean_curve, cam.fitted_curve, np.nanmean(cam.local[cam.included], axis=0)
        else:
            fit, local = cam.local[row] @ cam.basis, cam.local[row]
        contributions = zip(cam.names, local[:, None] * cam.basis, compartment_colours(cam.compartments))
        series = [create_series(name, times_s, part, colour) for name, part, colour in contributions]
        series.append(create_series("Total", times_s, fit, INK))
    return create_chart([create_series("Measured", times_s, curve, INK, "dots"), *series])


@register_panel("roi_name", "voxel")
def render_model_fit(scene: Scene) -> Content:
    """The measured curve with the chosen voxel model's fit and its residuals."""
    curve, result = _get_measured_curve(scene), scene.get_result()
    fit = scene.get_roi().fitted_curve if scene.voxel is None else None
    if scene.voxel and scene.analysis and result.region[scene.voxel]:
        fit = scene.analysis.fit_curves(np.array([scene.voxel]))[0]
    if fit is None or not np.isfinite(fit).any():
        reason = "no fit here" if scene.analysis else "fits of single voxels are not saved"
        series = [create_series(f"Measured; {reason}", result.times_s, curve, INK, "dots")]
    else:
        model = CHOICE_LABELS.get(result.settings.model, result.settings.model)
        series = [
            create_series("Measured", result.times_s, curve, INK, "dots"),
            create_series(f"Fit: {model}", result.times_s, fit, BLUE),
            create_series("Residual", result.times_s, curve - fit, RED, "dots"),
        ]
    return create_chart(series, legend=True)


@register_panel("roi_name", "voxel")
def render_voxel_table(scene: Scene) -> Content:
    result = scene.get_result()
    if result.rois:
        scene.get_roi()
    table, flag_text = tables.voxels(result, scene.roi_index or 0), ""
    if scene.voxel:
        values = {symbol: result.stored_maps.get(name) for name, symbol in SYMBOLS.items()}
        cells = [image.values[scene.voxel] if (image := values[row[0]]) else None for row in table.rows]
        rows = [[*row[:3], tables.format_number(cell)] for row, cell in zip(table.rows, cells)]
        table = replace(table, headers=[*table.headers[:3], "Clicked voxel"], rows=rows)
        if flag := result.stored_maps.get("flag"):
            flag_text = flag.codes.get(flag.values[scene.voxel].item(), "outside the mapped region")
    return parts.voxel_table(table, flag_text)


@register_panel()
def render_roi_table(scene: Scene) -> Content:
    table = tables.tabulate_rois(scene.get_result())
    return Markup(table) if table.rows else parts.hint("Draw an ROI, or choose a mask.")


@register_panel()
def render_input_curve(scene: Scene) -> Content:
    result = scene.get_result()
    times_s, input_function = result.times_s, result.input_function
    fine_times_s = np.linspace(times_s[0], times_s[-1], 1000)
    continuous = input_function.continuous
    curve = (
        (fine_times_s, continuous.sample(fine_times_s)) if continuous else (times_s, input_function.plasma)
    )
    series = [
        create_series("In use", curve[0], curve[1], PURPLE),
        create_series("At the frames", times_s, input_function.plasma, PURPLE, "dots"),
    ]
    if abs(input_function.scale.factor - 1) > 0.005:
        series.append(create_series("Unscaled", curve[0], curve[1] / input_function.scale.factor, GREY))
    if "plasma" in result.truth:
        series.append(create_series("Truth", times_s, result.truth["plasma"], INK, "dashed"))
    return create_chart(series, "Plasma (mM)", legend=True)


@register_panel("voxel")
def render_blood_curve(scene: Scene) -> Content:
    """The selected voxel converted as a vessel would be, with blood's T1."""
    times_s = scene.get_result().times_s
    if scene.analysis is None:
        raise InputError("A saved result has no vessel curves.")
    if scene.voxel is None:
        raise InputError("Click a candidate or a vessel to see its curve.")
    curve = scene.analysis.blood_curves(np.array([scene.voxel]))[0]
    series = [create_series("Measured", times_s, curve, INK, style) for style in ("dots", "dashed")]
    return create_chart(series, "As blood (mM)")


@register_panel()
def render_calibration(scene: Scene) -> Content:
    result = scene.get_result()
    evidence = tables.tabulate_aif_evidence(result)
    return parts.calibration(describe_aif_source(result), result.input_function, evidence)


@register_panel()
def render_vessels(scene: Scene) -> Content:
    if not (candidates := scene.get_result().input_function.candidates):
        raise InputError("This input function has no vessel candidates. Click a vessel to see its curve.")
    return parts.vessels(candidates)


@register_panel()
def render_motion_summary(scene: Scene) -> Content:
    motion = scene.get_result().motion
    return parts.motion_summary(motion.summarize() if motion else None, scene.analysis is None)


def _render_motion_figure(scene: Scene, plot: Callable[..., Any]) -> Content:
    result = scene.get_result()
    if not (result.motion and result.motion.corrected):
        raise InputError("No motion was corrected.")
    return plot(result.motion, result.times_s).update_layout(margin={"l": 40, "r": 5, "t": 25, "b": 35})


@register_panel()
def render_displacement(scene: Scene) -> Content:
    return _render_motion_figure(scene, motion_figures.plot_displacement)


@register_panel()
def render_time_cuts(scene: Scene) -> Content:
    return _render_motion_figure(scene, motion_figures.plot_time_cuts)


@register_panel()
def render_acquisition(scene: Scene) -> Content:
    return Markup(tables.acquisition(scene.get_result()))


@register_panel()
def render_diagnostics(scene: Scene) -> Content:
    return parts.diagnostics(scene.result.diagnostics, scene.result.credit) if scene.result else ""


@register_panel("cohort")
def render_cohort_bar(scene: Scene) -> Content:
    cohort = scene.cohort
    return parts.cohort_bar(cohort) if cohort and cohort.open_study else ""


@register_panel("cohort")
def render_cohort(scene: Scene) -> Content:
    if scene.cohort is None:
        raise InputError("Choose the cohort.csv of a `dcelib cohort` run to step through its studies.")
    return parts.cohort_table(scene.cohort)
