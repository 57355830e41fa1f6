"""Least-squares fits of one kinetic model to many voxels."""

from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from dcelib._utils.curves import interpolate_missing_samples
from dcelib._utils.parallel import Progress, run_in_chunks
from dcelib._utils.validation import validate_choice, validate_curves, validate_plasma, validate_times
from dcelib.bolus import PLASMA_FRACTION_SD, find_pauses, interpolate_input
from dcelib.errors import InputError
from dcelib.kinetics import ContinuousInput, Convolution, validate_convolution
from dcelib.voxels.models import MODELS
from dcelib.voxels.refine import refine_estimates
from dcelib.voxels.search import build_grid, project_curves
from dcelib.voxels.tables import Sampling, Tables, build_tables

PARAMETERS = ("ktrans", "kep", "ve", "vp", "fp", "ps", "delay_s")
TWIN_DELAY_S = 2.5  # see `refine_estimates`
CHUNK_SAMPLES = 500_000
MODEL_ERROR = 0.1  # of the last sample: what one compartment misses of a mixed voxel's early frames


@dataclass(frozen=True, eq=False)
class VoxelFit:
    """Each array is float32 and shaped like the curves without their last axis.

    `ktrans`, `kep`, `fp` and `ps` are in 1/min, `ve` and `vp` are fractions, and `residual` is the sum of
    squares in mM². NaN marks a parameter that the model lacks, or a voxel with too few valid samples.
    """

    ktrans: np.ndarray
    kep: np.ndarray
    ve: np.ndarray
    vp: np.ndarray
    fp: np.ndarray
    ps: np.ndarray
    delay_s: np.ndarray
    residual: np.ndarray
    _estimates: np.ndarray = field(repr=False)
    _tables: Tables = field(repr=False)

    def curves(self, index: object = ...) -> np.ndarray:
        """Return the fitted concentration in mM, (..., frames), of the voxels `ktrans[index]`."""
        return self._tables.compute_curves(self._estimates[index])  # type: ignore[call-overload]


def fit_voxels(
    curves: ArrayLike,
    times_s: ArrayLike,
    aif: ArrayLike | ContinuousInput,
    model: str = "extended_tofts",
    delay: bool = True,
    *,
    convolution: Convolution = "continuous",
    vp_penalty: float = 0.0,
    progress: Progress | None = None,
) -> VoxelFit:
    """Fit a kinetic model to each curve by bounded least squares.

    Parameters
    ----------
    curves : (..., frames) array
        Tissue concentration in mM. Masked and non-finite samples are left out.
    times_s : (frames,) array
    aif : (frames,) array or ContinuousInput
        Plasma concentration in mM. Samples are joined by a cubic spline, and reconstructed across a pause.
        Where frames are too slow for the first pass, give a `ContinuousInput`.
    model : {"extended_tofts", "tofts", "patlak", "2cum", "2cxm"}
        As in Sourbron and Buckley (2013).
    delay : bool
        Also fit each voxel's arrival delay.
    convolution : {"continuous", "rectangle"}
        See `kinetics.convolve`.
    vp_penalty : float
        The weight of a prior on vp in the extended Tofts model, from `estimate_vp_penalty`.
    progress : callable, optional
        Called with the number of voxels just finished, as `tqdm.update` expects.

    Examples
    --------
    >>> from dcelib import kinetics, population
    >>> times_s = np.arange(0, 300, 3.0)
    >>> aif = population.parker(times_s, arrival_s=20) / (1 - 0.42)
    >>> fit = fit_voxels([0.25, 0.05] @ kinetics.basis(aif, times_s, 0.5), times_s, aif)
    >>> print(f"{fit.ktrans:.3f} {fit.ve:.3f} {fit.vp:.3f}")
    0.250 0.500 0.050
    """
    curves, sampling = validate_arguments(curves, times_s, aif, model, delay, convolution, vp_penalty)
    rows, tables = curves.reshape(-1, curves.shape[-1]), build_tables(model, sampling)
    solutions = np.empty((len(rows), 6), np.float32)

    def fit_chunk(chunk: slice) -> None:
        solutions[chunk] = solve_batch(Batch.from_curves(rows[chunk], sampling), tables)

    run_in_chunks(fit_chunk, len(rows), get_chunk_size(rows), progress)
    return build_fit(solutions, tables, curves.shape[:-1])


def estimate_vp_penalty(curves: np.ndarray, times_s: np.ndarray, aif: np.ndarray | ContinuousInput) -> float:
    """Estimate the weight of the prior on vp for `curves` (voxels, frames): their noise over the prior's SD.

    Frames that miss the first pass hardly tell plasma from fast leakage, and the least-squares Ktrans of
    noisy or mixed voxels is then far too low. The prior yields wherever the frames do determine vp.

    Parameters
    ----------
    curves : (voxels, frames) array
        In mM.
    times_s : (frames,) array
    aif : (frames,) array or ContinuousInput

    Returns
    -------
    float
        The `vp_penalty` of `fit_voxels`.
    """
    curves = curves[:: len(curves) // 2000 + 1]
    residual = fit_voxels(curves, times_s, aif, delay=False).residual
    usable = np.isfinite(residual) & (curves[:, -1] > 0)
    if not usable.any():
        return 0.0
    noise_mm = np.sqrt(np.median(residual[usable]) / (len(times_s) - MODELS["extended_tofts"].unknown_count))
    return float(np.hypot(noise_mm / np.median(curves[usable, -1]), MODEL_ERROR) / PLASMA_FRACTION_SD)


def validate_arguments(
    curves: ArrayLike,
    times_s: ArrayLike,
    aif: ArrayLike | ContinuousInput,
    model: str,
    delay: bool,
    convolution: Convolution,
    vp_penalty: float,
) -> tuple[np.ndarray, Sampling]:
    """Return the curves as an array and what the tables depend on, or raise `InputError`."""
    validate_choice("model", model, MODELS)
    validate_convolution(convolution)
    if delay not in (True, False):
        raise InputError(f"delay must be True or False, to say whether to fit a delay; got {delay!r}.")
    if not 0 <= vp_penalty < np.inf or (vp_penalty and model != "extended_tofts"):
        raise InputError(
            f"vp_penalty must be 0, or positive with the extended Tofts model; got {vp_penalty}."
        )
    times_s = validate_times(times_s)
    curves = validate_curves(curves, times_s)
    if len(times_s) <= (unknown_count := MODELS[model].unknown_count + delay):
        raise InputError(
            f"{len(times_s)} frames cannot determine {unknown_count} unknowns. Give more frames, a simpler "
            "model, or delay=False."
        )
    if isinstance(aif, ContinuousInput):
        validate_plasma(np.maximum(aif.sample(times_s), 0), times_s)
    elif convolution == "continuous" and find_pauses(times_s).any():
        aif = _bridge_pauses(times_s.tobytes(), validate_plasma(aif, times_s).tobytes())
    else:
        aif = ContinuousInput(times_s, validate_plasma(aif, times_s))
    arrays = times_s.tobytes(), aif.times_s.tobytes(), aif.plasma.tobytes()
    return curves, Sampling(*arrays, bool(delay), convolution, float(vp_penalty))


@lru_cache(maxsize=2)
def _bridge_pauses(times_s: bytes, plasma: bytes) -> ContinuousInput:
    """The cache serves callers that fit one curve at a time."""
    return interpolate_input(np.frombuffer(times_s), np.frombuffer(plasma))


def get_chunk_size(rows: np.ndarray) -> int:
    return max(CHUNK_SAMPLES // max(rows.shape[1], 50), 64)


def build_fit(solutions: np.ndarray, tables: Tables, shape: tuple[int, ...]) -> VoxelFit:
    values = tables.compute_parameters(solutions[:, :5].T)
    absent = np.broadcast_to(np.float32(np.nan), shape)
    named = {name: values[name].reshape(shape) if name in values else absent for name in PARAMETERS}
    solutions = solutions.reshape(*shape, 6)
    return VoxelFit(**named, residual=solutions[..., 5], _estimates=solutions[..., :5], _tables=tables)


@dataclass(frozen=True, eq=False)
class Batch:
    """Curves in float32, as every model's fit needs them."""

    filled: np.ndarray  # (voxels, frames), with missing samples interpolated
    valid: np.ndarray | None  # (voxels, frames) bool, or None if all are
    counts: np.ndarray  # of the valid samples
    energies: np.ndarray  # their sums of squares

    @staticmethod
    @np.errstate(over="ignore", invalid="ignore")  # curves too large for float32 end as NaN
    def from_curves(curves: np.ndarray, sampling: Sampling) -> Batch:
        curves = np.require(curves, np.float32, ["C", "A", "W"])
        energies = np.einsum("vf,vf->v", curves, curves)
        if np.isfinite(energies).all():
            return Batch(curves, None, np.full(len(curves), curves.shape[1], np.float32), energies)
        filled, valid = (
            interpolate_missing_samples(curves, np.frombuffer(sampling.times_s)),
            np.isfinite(curves),
        )
        known = filled * valid
        counts = np.einsum("vf->v", valid, dtype=np.float32)
        return Batch(filled, valid, counts, np.einsum("vf,vf->v", known, known))

    def select(self, voxels: np.ndarray) -> Batch:
        valid = None if self.valid is None else self.valid[voxels]
        return Batch(self.filled[voxels], valid, self.counts[voxels], self.energies[voxels])


@np.errstate(over="ignore", invalid="ignore")
def solve_batch(
    batch: Batch, tables: Tables, information: bool = False, start: np.ndarray | None = None
) -> np.ndarray:
    """Return a row for each voxel: its estimate, its residual, and with `information` J'J.

    `start` (voxels, 3) gives positions to descend from, in place of the global search.
    """
    frame_count, complete = tables.frame_count, batch.counts == tables.frame_count
    if complete.all():
        return _solve_group(batch, tables, information, start, by_frame=False)
    solutions = np.full((len(complete), 21 if information else 6), np.nan, np.float32)
    incomplete = ~complete & (batch.counts > max(tables.unknown_count, frame_count // 4))
    for group, by_frame in (complete, False), (incomplete, True):
        if len(voxels := np.flatnonzero(group)):
            group_start = None if start is None else start[voxels]
            solutions[voxels] = _solve_group(batch.select(voxels), tables, information, group_start, by_frame)
    return solutions


def _solve_group(
    batch: Batch, tables: Tables, information: bool, start: np.ndarray | None, by_frame: bool
) -> np.ndarray:
    """Coordinates need every sample, so curves with gaps are searched filled, and refined `by_frame`."""
    voxel_count, frame_count = batch.filled.shape
    samples = project_curves(batch.filled, tables)
    if start is None:
        grid = build_grid(tables)
        positions, starts = grid.positions, grid.find_starts(samples)
    else:
        positions, starts = np.array(start, float, order="C"), np.zeros((1, 3, voxel_count), np.float32)
        starts[0, 0] = np.arange(voxel_count)
    pair, weights = tables.by_coordinate, np.ones((1, samples.shape[1]), np.float32)
    if by_frame:
        pair = tables.by_frame
        weights, samples = np.zeros((2, voxel_count, pair[0].shape[-1]), np.float32)
        weights[:, :frame_count], weights[:, frame_count] = batch.valid, 1
        np.multiply(batch.filled, weights[:, :frame_count], out=samples[:, :frame_count])
        starts[:, 2, :voxel_count] += batch.energies - np.einsum("vf,vf->v", batch.filled, batch.filled)

    twin_offset = TWIN_DELAY_S / tables.delay_step_s * ("vp" in tables.model.parameters and start is None)
    problem = (*pair, np.array(tables.model.corners), tables.limits, twin_offset)
    solutions = np.full((voxel_count, 21 if information else 6), np.nan, np.float32)
    scratch = np.empty(6 * samples.shape[1], np.float32)
    refine_estimates(samples, weights, batch.energies, problem, positions, starts, scratch, solutions)
    solutions[np.isinf(solutions[:, 5]), 5] = np.nan
    return solutions
