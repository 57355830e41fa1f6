"""The experiments of Lin 2012: its simulations, and its comparison of arterial voxels on a real scan."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import ndimage, stats
from scipy.optimize import least_squares

from dcelib import aif, bundled, preprocessing
from dcelib.comparison.iqml import iqml
from dcelib.errors import InputError
from dcelib.kinetics import convolve
from dcelib.phantoms.lin import CURVES, PLASMA, TIMES_S, SimulationB, simulation_b, tissue_curves

PARAMETERS = ["ktrans", "ve", "vp"]
METHODS = ["purest voxel", "dcelib", "IQML from the means", "IQML from random values", "IQML from the truth"]
# Fig. 1: each parameter is varied with the others held at these values.
HELD_A: dict[str, Any] = {"ktrans": 0.1, "ve": 0.3, "vp": 0.3}
# Assessment 3: the values that each parameter takes in turn, and where it is held otherwise.
VARIED_B = {"ktrans": [0.05, 0.1, 0.25, 0.5], "ve": [0.05, 0.1, 0.3, 0.5], "vp": [0.005, 0.05, 0.25, 0.5]}
HELD_B = {"ktrans": 0.15, "ve": 0.2, "vp": 0.005}
MIN_EARLY_FRACTION = 0.6  # of the chosen voxels' early rise; it excludes the vessel's wall


def beside_paper(figure: int, here: Mapping[str, float]) -> pd.DataFrame:
    """Our values next to those that the paper gives for a figure, by quantity."""
    table = pd.read_csv(bundled.DATA / "lin2012_results.csv", comment="#", index_col="quantity")
    paper = table.value[table.figure == figure]
    return pd.DataFrame({"paper": paper, "here": [here[quantity] for quantity in paper.index]})


def simulation_a(varied: str, values: np.ndarray) -> np.ndarray:
    """(values, frames): the curves of Fig. 1 as one parameter varies."""
    return tissue_curves(**{**HELD_A, varied: values})


def rmse(curves: np.ndarray) -> np.ndarray:
    """The error of `curves` (..., frames) as estimates of the true input function, in mM."""
    return np.sqrt(np.mean((curves - PLASMA) ** 2, axis=-1))


def thirty_inputs(seed: int) -> np.ndarray:
    """(30, frames): the true input function, then 29 noise-free curves of simulation B drawn at random."""
    simulation = simulation_b(seed=seed)
    return np.vstack([PLASMA, simulation.curves[simulation.ktrans > 0][:29]])


def input_errors(
    snr_db: float, seed: int, run: int, with_iqml: bool, with_search: bool = True
) -> dict[str, float]:
    """One run of assessment 2: each method's RMSE. That of dcelib is NaN if it finds no artery."""
    simulation = simulation_b(snr_db, (seed, run))
    estimates = {"purest voxel": simulation.curves[aif.purity(simulation.curves).argmax()]}
    if with_search:
        estimates["dcelib"] = _search_artery(simulation.curves)
    if with_iqml:
        starts = _create_starts(simulation, np.random.default_rng((seed, run, 1)))
        for name, (ktrans, ve, vp) in starts.items():
            estimates[f"IQML from {name}"] = iqml(simulation.curves, TIMES_S, ktrans, ktrans / ve, vp).plasma
    return {"snr_db": snr_db, "run": run} | {name: float(rmse(curve)) for name, curve in estimates.items()}


def _search_artery(curves: np.ndarray) -> np.ndarray:
    """The default artery search, given the curves as a 10 x 10 image."""
    image = curves.reshape(10, 10, 1, -1)
    scan = aif.Scan(image, TIMES_S, preprocessing.compute_enhancement(image, TIMES_S, True), haematocrit=0)
    result = aif.estimate_input(scan, "measured")
    return result.plasma if result.source == "artery" else np.full_like(PLASMA, np.nan)


def _create_starts(simulation: SimulationB, rng: np.random.Generator) -> dict[str, np.ndarray]:
    return {
        "the means": np.array([1.1, 0.5, 0.5]),
        "random values": rng.uniform(0, [[3], [1], [1]], (3, CURVES)),
        "the truth": np.array([simulation.ktrans, simulation.ve, simulation.vp]),
    }


def fit_kety(curve: np.ndarray, plasma: np.ndarray) -> dict[str, float]:
    """Ktrans (1/min), ve and vp of a simulated curve by non-negative least squares (Lin eq. 3)."""

    def residual(values: np.ndarray) -> np.ndarray:
        ktrans, kep, vp = values
        return ktrans * convolve(plasma, TIMES_S, kep, convolution="rectangle") + vp * plasma - curve

    ktrans, kep, vp = least_squares(residual, [0.1, 0.5, 0.05], bounds=(0, np.inf), x_scale="jac").x
    return {"ktrans": ktrans, "ve": ktrans / kep, "vp": vp}


def fits_with(plasma: np.ndarray) -> pd.DataFrame:
    """Assessment 3 for one input function: the estimate of each varied parameter, beside its truth."""
    rows = [
        (name, truth, fit_kety(tissue_curves(**{**HELD_B, name: truth}), plasma)[name])
        for name, values in VARIED_B.items()
        for truth in values
    ]
    table = pd.DataFrame(rows, columns=["parameter", "truth", "estimate"])
    return table.assign(purity=aif.purity(plasma), difference=difference(table.estimate, table.truth))


def difference(values: Any, reference: Any) -> Any:
    """Lin eq. 7, in percent."""
    return 100 * abs(values - reference) / reference


def other_arterial_voxels(
    chosen: np.ndarray, enhancement: preprocessing.Enhancement, purity: np.ndarray, count: int = 8
) -> np.ndarray:
    """(count, 3): stand-ins for the paper's manual choices, evenly spaced in rank from most to least pure.

    They come from the vessel that holds the `chosen` voxels (n, 3): all that connects with those and has at
    least `MIN_EARLY_FRACTION` of their early rise.
    """
    indices = tuple(chosen.T)
    is_early = enhancement.early >= MIN_EARLY_FRACTION * enhancement.early[indices].mean()
    labels = ndimage.label(enhancement.enhancing & is_early)[0]
    vessel = np.isin(labels, labels[indices]) & (labels > 0)
    vessel[indices] = False
    if vessel.shape[enhancement.slice_axis] > 2:  # motion leaves the outer slices with missing samples
        np.moveaxis(vessel, enhancement.slice_axis, 0)[[0, -1]] = False
    if vessel.sum() < count:
        raise InputError(f"The artery has {vessel.sum()} other voxels; voxel_count must not exceed that.")
    ranked = np.argwhere(vessel)[np.argsort(-purity[vessel])]
    return ranked[np.linspace(0, len(ranked) - 1, count).round().astype(int)]


def agreement(automatic: np.ndarray, other: np.ndarray) -> tuple[float, float]:
    """The slope and Pearson's r of one map on another, over the voxels that both have (Fig. 5c)."""
    both = np.isfinite(automatic + other)
    line = stats.linregress(other[both], automatic[both])
    return line.slope, line.rvalue


def trends(means: pd.DataFrame) -> pd.DataFrame:
    """Fig. 6's statistics, from a row of purity and parameters per input function, the automatic one first.

    Spearman's correlation is of each parameter with purity; Pearson's and the slope are of their eq. 7
    differences.
    """
    differences = difference(means.iloc[1:], means.iloc[0])
    rows = {}
    for name in PARAMETERS:
        rank = stats.spearmanr(means.purity, means[name])
        line = stats.linregress(differences.purity, differences[name])
        rows[name] = [differences[name].max(), *rank, line.slope, line.rvalue, line.pvalue]
    columns = ["largest_difference", "spearman", "spearman_p", "slope", "pearson", "pearson_p"]
    return pd.DataFrame.from_dict(rows, "index", columns=columns).rename_axis("parameter")
