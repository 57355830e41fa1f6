"""One subject over several visits: ROIs and compartments matched, and each quantity's change.

A summary is what `Result.summary()` returns and `summary.json` holds. Visits are in time order.
"""

from collections.abc import Mapping, Sequence
from itertools import combinations, pairwise
from typing import Any

import numpy as np
import pandas as pd

from dcelib.agents import ASSUMED_T1_SD, SCALED_PARAMETERS
from dcelib.errors import InputError
from dcelib.repeatability import Threshold, Z, qualify_quantity
from dcelib.tables import normalise

__all__ = ["cautions", "changes", "quantities", "remarks", "select_roi"]

type Summary = Mapping[str, Any]
MEDIAN = "Median"  # the `part` of a voxel map's median, as opposed to a compartment's name
MIN_KEP = 1e-3  # 1/min; a rate of zero has no logarithm
# Where the number of tissues changes, a rate that moves further than this may be that of two merged tissues.
MAX_MERGED_RATE_RATIO = 1.5
T1_CHANGE_SD = 0.07  # of the logarithm of a tumour's T1 at one visit; an allowance for therapy, not measured


def match_rois(summaries: Mapping[str, Summary]) -> dict[str, dict[str, int]]:
    """Map each ROI's name to its index at every visit that has it.

    ROIs are matched by name. A visit with as many ROIs as the first, and none of its names, is matched by
    order. Where no visit has several, a visit without any takes part with its mapped region.
    """
    names = _list_roi_names(summaries)
    reference = next(filter(None, names.values()), ["Tumour"])
    if max(map(len, names.values())) <= 1:
        return {reference[0]: dict.fromkeys(summaries, 0)}
    indices: dict[str, dict[str, int]] = {}
    for visit, own in names.items():
        by_order = len(own) == len(reference) and not set(own) & set(reference)
        for index, name in enumerate(reference if by_order else own):
            indices.setdefault(name, {})[visit] = index
    return indices


def select_roi(summaries: Mapping[str, Summary], roi: str | None = None) -> dict[str, Summary]:
    """Restrict summaries to one ROI.

    Parameters
    ----------
    summaries
        Each visit's summary by its label, in time order.
    roi
        The ROI's name; by default the first.

    Returns
    -------
    dict
        The visits that have that ROI, each as if it were its only one.

    Examples
    --------
    >>> summary = dcelib.Analysis(series="demo:phantom").summary()
    >>> list(select_roi({"Baseline": summary}, "Tumour"))
    ['Baseline']
    """
    indices = match_rois(summaries)
    if roi is not None and roi not in indices:
        raise InputError(f"roi must be one of {', '.join(indices)}; got {roi!r}.")
    selected: dict[str, Summary] = {}
    for visit, index in indices[roi or next(iter(indices))].items():
        entries = summaries[visit].get("rois", [])[index : index + 1]
        selected[visit] = {**summaries[visit], **(entries[0] if entries else {}), "rois": entries}
    return selected


def match_tissues(rates: Sequence[Sequence[float]]) -> list[tuple[int, ...]]:
    """For each visit's kep values, fastest first, return the track index of each tissue.

    The visit with most tissues defines the tracks. The others keep their order, and take the tracks nearest
    in log kep to the neighbouring visit. Ktrans is not used, since therapy can change it severalfold.
    """
    log_rates = [np.log(np.maximum(visit, MIN_KEP)) for visit in rates]
    reference = int(np.argmax([len(visit) for visit in log_rates]))
    tracks: list[tuple[int, ...]] = [()] * len(log_rates)
    for order in (range(reference, len(log_rates)), range(reference, -1, -1)):
        latest = log_rates[reference].copy()
        for visit in order:
            choices = list(combinations(range(len(latest)), len(log_rates[visit])))
            distances = [np.sum((latest[list(choice)] - log_rates[visit]) ** 2) for choice in choices]
            tracks[visit] = choices[np.argmin(distances)]
            latest[list(tracks[visit])] = log_rates[visit]
    return tracks


def name_tissues(summaries: Mapping[str, Summary]) -> dict[str, list[str]]:
    """Return each visit's tissues, fastest first, named by their track."""
    cams = [summary["compartments"] or {"kep_per_min": [], "names": []} for summary in summaries.values()]
    names = max((cam["names"] for cam in cams), key=len)
    tracks = match_tissues([cam["kep_per_min"] for cam in cams])
    return {visit: [names[track] for track in own] for visit, own in zip(summaries, tracks)}


def find_corresponding_tissues(first: Mapping[str, float], second: Mapping[str, float]) -> set[str]:
    """Return the names that denote one tissue in two scans, given kep by name.

    Each of the two must be the other's nearest in log kep. Where the scans differ in their number of tissues,
    the rates must also agree within `MAX_MERGED_RATE_RATIO`.

    Examples
    --------
    >>> find_corresponding_tissues({"Fast": 1.5, "Slow": 0.25}, {"Slow": 0.22})
    {'Slow'}
    """
    if not (first and second):
        return set()
    before, after = (np.log(np.maximum(list(rates.values()), MIN_KEP)) for rates in (first, second))
    distances = np.abs(before[:, None] - after)
    limit = np.inf if len(first) == len(second) else np.log(MAX_MERGED_RATE_RATIO)
    return {
        name
        for i, name in enumerate(first)
        for j, other in enumerate(second)
        if name == other and distances[i, j] <= min(distances[i].min(), distances[:, j].min(), limit)
    }


def quantities(summary: Summary, tissues: Sequence[str] | None = None) -> list[dict[str, Any]]:
    """List the numbers of the first ROI.

    Parameters
    ----------
    summary
        One visit's summary.
    tissues
        Names for the compartments, fastest first; by default their own.

    Returns
    -------
    list of dict
        ``quantity`` (the column's name in ``cohort.csv``), ``parameter``, ``part``, ``unit``, ``value``, and
        ``low`` and ``high`` of a 95% interval, which are NaN where there is none.

    Examples
    --------
    >>> summary = dcelib.Analysis(series="demo:phantom").summary()
    >>> quantities(summary)[0]["quantity"]
    'ktrans_fast_per_min'
    """
    rows = []

    def add_row(parameter: str, part: str, unit: str, value: float, interval: Any = (None, None)) -> None:
        suffix = unit.removesuffix("fraction").removeprefix("1").replace("/", " per ")
        numbers = dict(zip(("value", "low", "high"), np.array([value, *interval], float)))
        name = normalise(f"{parameter} {part} {suffix.lower()}")
        rows.append({"quantity": name, "parameter": parameter, "part": part, "unit": unit, **numbers})

    if cam := summary["compartments"]:
        for parameter in ("ktrans", "kep"):
            estimates = zip(
                tissues or cam["names"], cam[f"{parameter}_per_min"], cam[f"{parameter}_interval"]
            )
            for part, value, interval in estimates:
                add_row(parameter, part, "1/min", value, interval)
        fraction, voxel_count = cam["partial_volume_fraction"], cam["voxels_used"]
        # Wilson's interval, in closed form because scipy.stats is slow to import.
        centre = voxel_count * fraction + Z**2 / 2
        half_width = Z * np.sqrt(voxel_count * fraction * (1 - fraction) + Z**2 / 4)
        interval = np.array([centre - half_width, centre + half_width]) / (voxel_count + Z**2)
        add_row("partial_volume_fraction", "", "fraction", fraction, interval.clip(0, 1))
    for parameter, entry in summary["voxels"]["maps"].items():
        add_row(parameter, MEDIAN, entry["unit"], entry["median"])
    if rois := summary.get("rois"):
        add_row("volume", "", "mL", rois[0]["volume_ml"])
    return rows


def changes(
    summaries: Mapping[str, Summary], thresholds: Mapping[str, Threshold] | None = None
) -> pd.DataFrame:
    """Tabulate the `quantities` of every ROI at every visit, with their change from the ROI's first visit.

    Parameters
    ----------
    summaries
        Each visit's summary by its label, in time order.
    thresholds
        Repeatability coefficients by quantity. A key such as ``"liver: volume_ml"`` is for one ROI.

    Returns
    -------
    DataFrame
        ``roi``, ``visit`` and the fields of `quantities`, then:

        - ``comparable``: False where a compartment does not correspond to the first visit's
        - ``change`` (-0.3 is a fall of 30%), and its 95% interval ``change_low`` to ``change_high``
        - ``exceeds``: whether it is beyond the repeatability coefficient; None if there is none

    Examples
    --------
    >>> summary = dcelib.Analysis(series="demo:phantom").summary()
    >>> table = changes({"Baseline": summary, "Week 2": summary})
    >>> table.query("quantity == 'volume_ml'")["change"].tolist()
    [nan, 0.0]
    """
    if len(summaries) < 2:
        raise InputError(f"A comparison needs at least two visits; got {len(summaries)}.")
    table = pd.concat(
        [_compute_changes(select_roi(summaries, roi)).assign(roi=roi) for roi in match_rois(summaries)],
        ignore_index=True,
    )
    by_name = {normalise(name): threshold for name, threshold in (thresholds or {}).items()}
    limits = [
        by_name.get(normalise(qualify_quantity(row.roi, row.quantity)), by_name.get(row.quantity))
        for row in table.itertuples()
    ]
    if thresholds and not any(limits):
        raise InputError(
            f"The repeatability coefficients are for {', '.join(thresholds)}, which these visits do not "
            f"have. Use these names: {', '.join(table['quantity'].unique())}."
        )
    exceeds = [
        limit.is_exceeded(before, after) if limit and np.isfinite(before + after) else None
        for limit, before, after in zip(limits, table.pop("baseline"), table["value"])
    ]
    return table.assign(exceeds=pd.Series(exceeds, dtype=object))


def cautions(summaries: Mapping[str, Summary]) -> list[str]:
    """List the differences between the visits' analyses that could be mistaken for a change in the tumour.

    Parameters
    ----------
    summaries
        Each visit's summary by its label, in time order.

    Returns
    -------
    list of str
        One sentence for each.

    Examples
    --------
    >>> summary = dcelib.Analysis(series="demo:phantom").summary()
    >>> cautions({"Baseline": summary, "Week 2": summary})
    []
    """
    messages, indices, names = [], match_rois(summaries), _list_roi_names(summaries)
    for roi, by_visit in indices.items():
        selected, suffix = select_roi(summaries, roi), f" of {roi}" * (len(indices) > 1)
        described = {visit: describe_method(summary) for visit, summary in selected.items()}
        for aspect in dict.fromkeys(aspect for own in described.values() for aspect in own):
            values = {visit: own[aspect] for visit, own in described.items() if aspect in own}
            if len(set(values.values())) > 1:
                listed = "; ".join(f"{visit}: {value}" for visit, value in values.items())
                subject = aspect + suffix * (aspect == "number of compartments")
                messages.append(
                    f"The {subject} differs between visits ({listed}), so compare them with care."
                )
        for visit, comparable in _find_comparable_tissues(selected).items():
            if unmatched := [name for name in name_tissues(selected)[visit] if name not in comparable]:
                messages.append(
                    f"{visit}: the first visit{suffix} has no compartment that corresponds to "
                    f"{' or '.join(unmatched)}, so no change is given."
                )
        if missing := [visit for visit in summaries if visit not in by_visit]:
            messages.append(f"There is no ROI named {roi} at {', '.join(missing)}.")
        messages += [
            f"{visit}: {names[visit][index]} is taken to be {roi}, by its order."
            for visit, index in by_visit.items()
            if suffix and names[visit][index] != roi
        ]
    return list(dict.fromkeys(messages))


def remarks(summaries: Mapping[str, Summary]) -> list[str]:
    """List the `cautions`, then each visit's warnings, then the data's credit.

    Parameters
    ----------
    summaries
        Each visit's summary by its label, in time order.

    Returns
    -------
    list of str
        The lines to print beside a comparison.

    Examples
    --------
    >>> summary = dcelib.Analysis(series="demo:phantom").summary()
    >>> remarks({"Baseline": summary, "Week 2": summary})
    ['There are no warnings.']
    """
    warnings = [f"{visit}: {text}" for visit, summary in summaries.items() for text in summary["warnings"]]
    credits = dict.fromkeys(summary["credit"] for summary in summaries.values() if summary["credit"])
    return [*(cautions(summaries) + warnings or ["There are no warnings."]), *credits]


def describe_method(summary: Summary) -> dict[str, Any]:
    """Return the properties that should be equal in studies that are compared."""
    properties = {
        "source of the input function": summary["aif"]["source"],
        "voxel model": summary["voxels"]["model"],
        "region mapped": summary["voxels"]["region"],
    }
    if t1 := summary["acquisition"].get("t1"):
        properties["kind of T1"] = "a map" if isinstance(t1["value"], str) else "one value"
    if cam := summary["compartments"]:
        properties |= {"number of compartments": cam["count"], "CAM-CM method": cam["method"]}
    return properties


def get_shared_variance(parameter: str, *summaries: Summary) -> float:
    """Return the part of each visit's log variance that cancels in a ratio: that of a T1 assumed at all."""
    sources = (summary.get("acquisition", {}).get("t1", {}).get("source", "") for summary in summaries)
    is_shared = parameter in SCALED_PARAMETERS and all(source.startswith("assumed") for source in sources)
    return ASSUMED_T1_SD**2 - T1_CHANGE_SD**2 if is_shared else 0.0


def _list_roi_names(summaries: Mapping[str, Summary]) -> dict[str, list[str]]:
    return {visit: [roi["name"] for roi in summary.get("rois", [])] for visit, summary in summaries.items()}


def _find_comparable_tissues(summaries: Mapping[str, Summary]) -> dict[str, set[str]]:
    """For each visit with compartments, the tissues that correspond to the first visit's, step by step."""
    names = name_tissues(summaries)
    rates = {
        visit: dict(zip(names[visit], summary["compartments"]["kep_per_min"]))
        for visit, summary in summaries.items()
        if summary["compartments"]
    }
    first = next(iter(summaries))
    comparable: dict[str, set[str]] = {visit: set() for visit in rates}
    if first in rates:
        comparable[first] = set(names[first])
        for previous, visit in pairwise(rates):
            chained = comparable[previous] & find_corresponding_tissues(rates[previous], rates[visit])
            comparable[visit] = chained | find_corresponding_tissues(rates[first], rates[visit])
    return comparable


def _compute_changes(summaries: Mapping[str, Summary]) -> pd.DataFrame:
    """The rows of `changes` for one ROI, with the first visit's value as `baseline`."""
    names, tissues = name_tissues(summaries), _find_comparable_tissues(summaries)
    first = next(iter(summaries))
    rows = []
    for visit, summary in summaries.items():
        for row in quantities(summary, names[visit]):
            if row["parameter"] == "partial_volume_fraction":
                comparable = len(names[visit]) == len(names[first])
            else:
                comparable = row["part"] not in names[visit] or row["part"] in tissues[visit]
            rows.append({"roi": "", "visit": visit, **row, "comparable": comparable})
    table = pd.DataFrame(rows)
    columns = ["value", "low", "high"]
    baseline = table[table["visit"] == first].set_index("quantity")[columns].reindex(table["quantity"])
    baseline = baseline.reset_index(drop=True).where(table["comparable"] & (table["visit"] != first))
    # A delay's zero is arbitrary, so its ratio has no meaning.
    has_ratio = (baseline["value"] > 0) & (table["parameter"] != "delay")
    ratio = table["value"] / baseline["value"].where(has_ratio)
    # The two scans' log distances to their limits add in quadrature, less the error that they share.
    pairs = zip(table["parameter"], table["visit"])
    shared = np.array([get_shared_variance(name, summaries[first], summaries[v]) for name, v in pairs])
    with np.errstate(divide="ignore", invalid="ignore"):
        after, before = (
            np.log(part[["low", "high"]].div(part["value"], axis=0)) for part in (table, baseline)
        )
        after, before = ((part**2).sub(Z**2 * shared, axis=0).clip(lower=0) for part in (after, before))
        change_low = ratio * np.exp(-np.sqrt(after["low"] + before["high"])) - 1
        change_high = ratio * np.exp(np.sqrt(after["high"] + before["low"])) - 1
    return table.assign(
        change=ratio - 1, change_low=change_low, change_high=change_high, baseline=baseline["value"]
    )
