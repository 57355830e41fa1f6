"""Everything that is mapped for a voxel: parameters, their errors, and flags."""

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from dcelib._utils.curves import find_arrival_time
from dcelib._utils.parallel import Progress, run_in_chunks
from dcelib.kinetics import ContinuousInput
from dcelib.voxels.fit import Batch, VoxelFit, build_fit, get_chunk_size, solve_batch, validate_arguments
from dcelib.voxels.models import MODELS, Values
from dcelib.voxels.tables import Tables, build_tables
from dcelib.voxels.uncertainty import (
    BOUNDS,
    FLAGS,
    NO_UPTAKE,
    compute_aicc,
    compute_flags,
    compute_standard_errors,
    find_bounds,
)

AUC_WINDOW_S = 60.0
# AICc prefers a nested model up to about 1.5 standard errors from it; the margin allows for non-linearity.
NESTED_MODEL_Z = 4.0
_PARAMETERS = {
    "ktrans": ("1/min", "Ktrans, the volume transfer constant"),
    "kep": ("1/min", "kep, the washout rate Ktrans / ve"),
    "ve": ("fraction", "ve, the extravascular extracellular volume"),
    "vp": ("fraction", "vp, the plasma volume"),
    "fp": ("1/min", "Fp, the plasma flow in mL per mL of tissue"),
    "ps": ("1/min", "PS, the permeability-surface area product"),
    "delay": ("s", "the arrival delay after the input function"),
}
_CANDIDATES = {0: "no uptake"} | {code: model.title for code, model in enumerate(MODELS.values(), 1)}
_OTHERS = {
    "auc": ("mM min", "Area under the measured curve over the whole scan.", {}),
    "iauc60": ("mM min", "Area under the measured curve in the 60 s after the input function arrives.", {}),
    "time_to_peak": ("s", "Time from the input function's arrival to the highest sample.", {}),
    "r_squared": ("", "The fraction of the curve's variance that the fit explains.", {}),
    "best_model": ("", "The model with the lowest AICc.", _CANDIDATES),
    "flag": ("", "Why a voxel has no value or a doubtful one; the lowest code that applies.", FLAGS),
    "bound": ("", "The bound of the model, if any, at which the fit has stopped.", BOUNDS),
}


@dataclass(frozen=True, eq=False)
class Map:
    """An image with its unit. `codes` gives the meaning of each value of a map that holds labels."""

    values: np.ndarray
    unit: str
    description: str
    codes: dict[int, str] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class VoxelMaps:
    """`maps` are by file name, and `NAME_se` is the standard error of `NAME`."""

    fit: VoxelFit
    maps: dict[str, Map]


def voxel_maps(
    curves: ArrayLike,
    times_s: ArrayLike,
    aif: ArrayLike | ContinuousInput,
    model: str = "extended_tofts",
    delay: bool = True,
    *,
    vp_penalty: float = 0.0,
    progress: Progress | None = None,
) -> VoxelMaps:
    """Run `fit_voxels`, and map standard errors, model-free measures, the best model and flags as float32.

    The parameters are those of `fit_voxels`. Patlak and both Tofts models always compete for the best
    model. The two-compartment models join them when `model` is one of those, since they need fast frames
    and cost several times as much.

    Examples
    --------
    >>> from dcelib import kinetics, population
    >>> times_s = np.arange(0, 300, 3.0)
    >>> aif = population.parker(times_s, arrival_s=20) / (1 - 0.42)
    >>> flag = voxel_maps([0.25, 0.05] @ kinetics.basis(aif, times_s, 0.5), times_s, aif).maps["flag"]
    >>> flag.codes[int(flag.values)]
    'good'
    """
    curves, sampling = validate_arguments(curves, times_s, aif, model, delay, "continuous", vp_penalty)
    rows, shape = curves.reshape(-1, curves.shape[-1]), curves.shape[:-1]
    candidates = {
        name: build_tables(name, sampling if name == model else replace(sampling, vp_penalty=0.0))
        for name, candidate in MODELS.items()
        if ("fp" in MODELS[model].parameters or "fp" not in candidate.parameters)
        and candidate.unknown_count + delay < rows.shape[1]
    }
    legends: dict[str, tuple[str, str, dict[int, str]]] = {}
    for name, (unit, meaning) in _PARAMETERS.items():
        if name in MODELS[model].parameters or (name == "delay" and delay):
            legends[name] = unit, f"From the {MODELS[model].title} model: {meaning}.", {}
            legends[f"{name}_se"] = unit, f"Standard error of {meaning}.", {}
    legends |= _OTHERS
    images = {name: np.empty(len(rows), np.float32) for name in legends}
    solutions = np.empty((len(rows), 6), np.float32)
    source = sampling.source
    elapsed_s = np.frombuffer(sampling.times_s) - find_arrival_time(source.plasma, source.times_s)

    @np.errstate(all="ignore")
    def map_chunk(chunk: slice) -> None:
        batch = Batch.from_curves(rows[chunk], sampling)
        solutions[chunk], values = _fit_models(batch, model, candidates)
        residual = solutions[chunk, 5]
        if vp_penalty:  # R² describes the data alone, and the solver's residual includes the prior
            misfit = rows[chunk] - candidates[model].compute_curves(solutions[chunk, :5])
            residual = np.where(np.isnan(residual), np.nan, np.sum(misfit**2, 1, where=np.isfinite(misfit)))
        values |= _measure_curves(batch, elapsed_s, residual)
        for name, image in images.items():
            image[chunk] = values[name.replace("delay", "delay_s")]

    run_in_chunks(map_chunk, len(rows), get_chunk_size(rows), progress)
    maps = {name: Map(images[name].reshape(shape), *legend) for name, legend in legends.items()}
    return VoxelMaps(build_fit(solutions, candidates[model], shape), maps)


def _fit_models(batch: Batch, model: str, candidates: dict[str, Tables]) -> tuple[np.ndarray, Values]:
    """Return the solutions of `model`, and its parameters, errors and flags with the best of `candidates`."""
    tables = candidates[model]
    solutions = solve_batch(batch, tables, information=True)
    columns = np.ascontiguousarray(solutions.T)
    estimates, residual = columns[:5], columns[5]
    values = tables.compute_parameters(estimates.copy())  # some values are rows of the estimates
    variance = residual / (batch.counts - tables.unknown_count)
    errors = compute_standard_errors(tables, estimates, columns[6:], variance)

    codes = {name: code for code, name in enumerate(MODELS, 1)}
    best, best_score = np.zeros_like(residual), compute_aicc(batch.energies, batch.energies, batch.counts, 0)
    for name in dict.fromkeys([model, *reversed(candidates)]):
        candidate = candidates[name]
        if name == model:
            misfit = residual
        elif model == "extended_tofts":
            # Both other models are this one with a parameter at zero, so they fit no better. Only voxels
            # where they may be chosen are refitted, starting from its solution.
            removed = "vp" if name == "tofts" else "kep"
            is_close = ~(values[removed] > NESTED_MODEL_Z * errors[removed])
            is_close &= (
                compute_aicc(residual, batch.energies, batch.counts, candidate.unknown_count) < best_score
            )
            misfit = np.where(is_close, residual, np.inf)
            voxels = np.flatnonzero(is_close & (values[removed] != 0))
            misfit[voxels] = solve_batch(batch.select(voxels), candidate, start=solutions[voxels, 2:5])[:, 5]
        else:
            misfit = solve_batch(batch, candidate)[:, 5]
        score = compute_aicc(misfit, batch.energies, batch.counts, candidate.unknown_count)
        best[score < best_score] = codes[name]
        best_score = np.minimum(score, best_score)

    bound = find_bounds(tables, estimates, values)
    flag = compute_flags(tables, values, errors, bound, residual, batch.energies, batch.counts)
    no_uptake, no_fit = np.flatnonzero(flag == NO_UPTAKE), np.flatnonzero(np.isnan(residual))
    for name in values.keys() & {"kep", "ve", "delay_s"}:
        values[name][no_uptake] = errors[name][no_uptake] = np.nan
    bound[no_uptake], bound[no_fit], best[no_fit] = 0, np.nan, np.nan
    values |= {f"{name}_se": error for name, error in errors.items()}
    return solutions[:, :6], values | {"best_model": best, "flag": flag, "bound": bound}


def _measure_curves(batch: Batch, elapsed_s: np.ndarray, residual: np.ndarray) -> Values:
    """Return the measures that need no model, and R²; `elapsed_s` counts from the input's arrival."""
    totals = np.einsum("vf->v", batch.filled if batch.valid is None else batch.filled * batch.valid)
    variation = batch.energies - totals**2 / batch.counts
    window_s = AUC_WINDOW_S if elapsed_s[-1] >= AUC_WINDOW_S else np.nan
    measures = {
        "auc": np.einsum("vf,f->v", batch.filled, _compute_area_weights(elapsed_s, *elapsed_s[[0, -1]])),
        "iauc60": np.einsum("vf,f->v", batch.filled, _compute_area_weights(elapsed_s, 0, window_s)),
        "time_to_peak": elapsed_s[batch.filled.argmax(axis=1)],
        "r_squared": np.where(variation > 0, np.maximum(1 - residual / variation, 0), 0),
    }
    return {name: np.where(np.isnan(residual), np.nan, measure) for name, measure in measures.items()}


def _compute_area_weights(times_s: np.ndarray, start_s: float, end_s: float) -> np.ndarray:
    """Return (frames,) weights in minutes for the trapezoidal integral from `start_s` to `end_s`."""
    edges_s = np.clip(times_s, start_s, end_s)
    lengths_s = np.diff(edges_s)
    fractions = (edges_s[:-1] + lengths_s / 2 - times_s[:-1]) / np.diff(times_s)
    weights_s = np.append(lengths_s * (1 - fractions), 0) + np.append(0, lengths_s * fractions)
    return (weights_s / 60).astype(np.float32)
