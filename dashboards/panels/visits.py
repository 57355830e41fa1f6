"""The panels that set any number of visits side by side: those added, then the result on screen."""

from string import ascii_uppercase

from dcelib import longitudinal
from dcelib.errors import InputError
from dcelib.figures import visits as figures
from dcelib.report.tables import Table
from dcelib.results import Result
from dcelib.settings import PATH_SETTINGS, Settings

from .controls import format_finding
from .panel import Content, parts, register_panel
from .scene import Scene, Visit

MAX_VISIT_COUNT = len(ascii_uppercase) - 1  # each has a letter, as does the result on screen


def _label_visits(scene: Scene) -> dict[str, Visit]:
    visits = list(scene.visits)
    if scene.result and all(visit.result is not scene.result for visit in visits):
        visits.append(Visit(scene.name, scene.result))
    return dict(zip(ascii_uppercase, visits))


def _get_results(scene: Scene) -> dict[str, Result]:
    results = {label: visit.result for label, visit in _label_visits(scene).items() if visit.result}
    if len(results) < 2:
        raise InputError("")
    return results


def _list_roi_names(scene: Scene) -> list[str]:
    summaries = {label: result.summary() for label, result in _get_results(scene).items()}
    return list(longitudinal.match_rois(summaries))


def _get_roi_name(scene: Scene) -> str | None:
    return scene.visit_roi_name if scene.visit_roi_name in _list_roi_names(scene) else None


def tabulate_differences(results: dict[str, Result]) -> Table:
    """Tabulate every setting and acquisition value that differs between `results`."""
    rows = []
    for name in Settings.model_fields:
        values = [_get_value(result, name) for result in results.values()]
        if name != "series" and len(set(values)) > 1:
            rows.append([Settings.get_label(name), *(_format_value(name, value, values) for value in values)])
    return Table(["Setting that differs", *results], rows)


def _get_value(result: Result, name: str) -> object:
    value = getattr(result.settings, name)
    return result.acquisition[name].value if value is None and name in result.acquisition else value


def _format_value(name: str, value: object, values: list[object]) -> str:
    if value is None:
        return "not set"
    is_path = name in PATH_SETTINGS and name in Settings.model_construct(**{name: value}).paths()  # type: ignore[arg-type]
    if name == "outline" or is_path:
        return (
            f"{'file' if is_path else 'drawing'} {list(dict.fromkeys(filter(None, values))).index(value) + 1}"
        )
    return f"{value:.6g}" if isinstance(value, float) else str(value)


@register_panel("visits", "name")
def render_visit_list(scene: Scene) -> Content:
    return parts.visit_list(_label_visits(scene), scene.result, len(scene.visits))


@register_panel("visits")
def render_visit_cautions(scene: Scene) -> Content:
    try:
        results = _get_results(scene)
    except InputError:
        raise InputError("Add visits, or keep this result and then change a setting or the scan.") from None
    cautions = longitudinal.cautions({label: result.summary() for label, result in results.items()})
    warnings = [
        f"{label}: {format_finding(diagnostic)}"
        for label, result in results.items()
        for diagnostic in result.diagnostics
        if diagnostic.severity != "info"
    ]
    return parts.visit_cautions(tabulate_differences(results), [*cautions, *warnings])


@register_panel("visits", "visit_roi_name")
def render_visit_table(scene: Scene) -> Content:
    summaries = {label: result.summary() for label, result in _get_results(scene).items()}
    table = figures.table(longitudinal.changes(summaries))
    return parts.visit_table(table, _list_roi_names(scene), scene.visit_roi_name)


@register_panel("visits", "visit_roi_name")
def render_visit_hulls(scene: Scene) -> Content:
    return figures.hulls(_get_results(scene), _get_roi_name(scene))


@register_panel("visits", "visit_roi_name")
def render_visit_curves(scene: Scene) -> Content:
    return figures.curves(_get_results(scene), _get_roi_name(scene))


@register_panel("visits", "visit_roi_name")
def render_visit_maps(scene: Scene) -> Content:
    return figures.maps(_get_results(scene), _get_roi_name(scene))
