"""Errors of an analysis on the simulated scanner, and the limits that each scenario has to meet."""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from dcelib import Analysis, InputError
from dcelib.phantoms.scanner import SCENARIOS, simulate_scan

__all__ = [
    "ERROR_COLUMNS",
    "TARGETS",
    "create_analysis",
    "score_analysis",
    "score_ktrans",
    "score_scenarios",
    "summarise_scores",
]

ERROR_COLUMNS = ("tumour_ktrans", "voxel_ktrans", "kep")
# Limits in percent for ERROR_COLUMNS. J must be correct wherever kep has a limit.
TARGETS: dict[str, tuple[float, ...]] = {
    "clean": (3, 4, 3),
    "inflow": (8, 10, 10),
    "narrow_artery": (8, 10, 10),
    "inflow_narrow_artery": (8, 10, 10),
    "vein_only": (10, 12, 15),
    "frames_30s": (12, 15, 20),
    "population_18s": (5,),
    "population_30s": (8,),
    "population_60s": (20,),
    "pause": (10,),
    "clipped": (5,),
    "breathing": (4, 11, 10),
    "drift": (4, 7, 10),
    "combined": (12, 20, 20),
}


def score_analysis(analysis: Analysis) -> dict[str, Any]:
    """Compare an analysis of `simulate_scan` with its truth.

    Returns
    -------
    dict
        Errors in percent: ``tumour_ktrans`` (of the tumour's median, signed), ``voxel_ktrans`` (median
        absolute error; a voxel with no fit counts as infinite) and ``kep`` (the worse compartment; infinite
        where J is not 3). Also ``J``, ``aif`` (its source), and ``ktrans_covered`` and ``kep_covered``: the
        fraction of the two compartments' 95% intervals that contain the truth, 0 where J is not 3.
        A refused scan has infinite errors.
    """
    truth, tumour = analysis.study.truth, analysis.study.tumour
    scores: dict[str, Any] = dict.fromkeys(ERROR_COLUMNS, np.inf)
    scores |= {"J": 0, "ktrans_covered": 0.0, "kep_covered": 0.0}
    try:
        compartments, ktrans = analysis.compartments, analysis.maps["ktrans"].values
    except InputError as error:
        return scores | {"aif": f"refused: {error}"}
    scores |= score_ktrans(ktrans[tumour], truth["maps"]["ktrans"][tumour])
    if compartments is not None:
        scores["J"] = compartments.compartments
        if len(compartments.kep) == len(truth["kep"]):
            scores["kep"] = 100 * np.abs(compartments.kep / truth["kep"] - 1).max()
            for name in ("ktrans", "kep"):
                low, high = getattr(compartments, f"{name}_interval").T
                scores[f"{name}_covered"] = np.mean((low <= truth[name]) & (truth[name] <= high))
    return scores | {"aif": analysis.input_function.source}


def score_ktrans(fitted: np.ndarray, expected: np.ndarray) -> dict[str, float]:
    """``tumour_ktrans`` and ``voxel_ktrans`` in percent, from Ktrans of the tumour's voxels."""
    if np.isnan(fitted).all():
        return {"tumour_ktrans": np.inf, "voxel_ktrans": np.inf}
    errors = np.where(np.isnan(fitted), np.inf, np.abs(fitted / expected - 1))
    return {
        "tumour_ktrans": float(100 * (np.nanmedian(fitted) / np.median(expected) - 1)),
        "voxel_ktrans": float(100 * np.median(errors)),
    }


def create_analysis(scenario: str, seed: int, **settings: Any) -> Analysis:
    """Simulate one of `SCENARIOS`, to be analysed with `settings` and otherwise defaults.

    A scenario whose bolus is Parker's is given that curve as its input function.
    """
    switches = SCENARIOS[scenario]
    defaults = {"aif": "parker"} if switches.get("bolus") == "parker" else {}
    return Analysis(series=simulate_scan(seed, **switches), **defaults | settings)


def score_scenarios(
    scenarios: Iterable[str], seeds: Iterable[int], **settings: Any
) -> Iterator[dict[str, Any]]:
    """Yield `score_analysis` of `create_analysis` for each scenario and seed."""
    for scenario, seed in product(scenarios, seeds):
        yield {
            "scenario": scenario,
            "seed": seed,
            **score_analysis(create_analysis(scenario, seed, **settings)),
        }


def summarise_scores(scores: pd.DataFrame) -> pd.DataFrame:
    """One row for each scenario: median and worst absolute errors over the seeds, and the seeds on target."""
    rows = {}
    for scenario, runs in scores.groupby("scenario", sort=False):
        errors, target = runs[list(ERROR_COLUMNS)].abs().to_numpy(), TARGETS.get(str(scenario), ())
        passed_count = (errors[:, : len(target)] <= target).all(axis=1).sum()
        rows[scenario] = {
            "median error, %": _format_errors(np.median(errors, axis=0)),
            "worst error, %": _format_errors(errors.max(axis=0)),
            "target, %": " / ".join(f"{limit:g}" for limit in target),
            "on target": f"{passed_count} of {len(runs)}" if target else "",
            "J = 3": f"{(runs['J'] == 3).sum()} of {len(runs)}",
            "Ktrans covered": f"{runs['ktrans_covered'].mean():.0%}",
            "kep covered": f"{runs['kep_covered'].mean():.0%}",
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("scenario")


def _format_errors(errors: np.ndarray) -> str:
    return " / ".join(f"{error:.1f}" if np.isfinite(error) else "lost" for error in errors)
