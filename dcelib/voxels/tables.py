"""A model's basis curves for one input function, tabulated over rate and delay.

A *position* is (first rate, second rate, delay) in fractional table indices, and an *estimate* is two
amplitudes followed by a position. The curves span far fewer dimensions than there are frames, so
voxels are fitted by their *coordinates* in that span. After the frames, each curve has one more sample,
whose measured value is zero: the penalty on vp.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import product

import numpy as np
from scipy.interpolate import CubicSpline

from dcelib._utils.curves import DELAY_RANGE_S
from dcelib.bolus import PLASMA_FRACTION
from dcelib.kinetics import ContinuousInput, Convolution, convolve, delayed
from dcelib.voxels.models import MIN_RATE, MODELS, Curve, Model
from dcelib.voxels.simd import LANES

LOG_RATE_STEP = 0.16  # cubic interpolation is then accurate to about 1e-5
RATE_STRIDE = 3  # table entries from one node of the search grid to the next
SPAN_TOLERANCE = 5e-5  # the fraction of a typical curve's norm that may lie outside the span
MAX_SPAN_CURVES = 500  # of each kind, from which the span is computed
UPTAKE_STEP_S = 0.5  # convolutions are smooth, so they are delayed by a cubic spline at this step
BLOCK_SAMPLES = 1_000_000  # tabulated at a time, which bounds the memory for long series


@dataclass(frozen=True, eq=False)
class Tables:
    """Each pair holds the model's two curves as (delays, rates, samples); an unused axis has length 1."""

    model: Model
    frame_count: int
    log_rates: np.ndarray
    delays_s: np.ndarray
    span: np.ndarray  # (frames + 1, coordinates), orthonormal
    by_coordinate: tuple[np.ndarray, ...]

    @cached_property
    def by_frame(self) -> tuple[np.ndarray, ...]:
        """The tables in the time domain, which only curves with missing samples need."""
        frames = pad_to_lanes(self.span.T)
        return tuple(table @ frames for table in self.by_coordinate)

    @cached_property
    def limits(self) -> tuple[float, float, float]:
        """The highest position; the lowest is zero."""
        first, second = (table.shape[1] - 1.0 for table in self.by_coordinate)
        return first, second * (self.model.curves[1] == "compartment"), len(self.delays_s) - 1.0

    @cached_property
    def delay_step_s(self) -> float:
        return float(np.diff(self.delays_s).min(initial=np.inf))

    @property
    def unknown_count(self) -> int:
        return self.model.unknown_count + (len(self.delays_s) > 1)

    def compute_curves(self, estimates: np.ndarray) -> np.ndarray:
        """Return the model's concentration (..., frames) for `estimates` (..., 5)."""
        a, b, rate, other_rate, delay = estimates.reshape(-1, 5).T
        coordinates = np.zeros((len(a), self.span.shape[1]))
        rates = rate, other_rate if self.limits[1] else rate
        for table, amplitude, index in zip(self.by_coordinate, (a, b), rates):
            delay_taps, rate_taps = _get_taps(delay, table.shape[0]), _get_taps(index, table.shape[1])
            for (i, u), (j, v) in product(delay_taps, rate_taps):
                coordinates += (amplitude * u * v)[:, None] * table[i, j]
        return (coordinates @ self.span[:-1].T).reshape(*estimates.shape[:-1], self.frame_count)

    def compute_parameters(self, estimates: np.ndarray | list[np.ndarray]) -> dict[str, np.ndarray]:
        """Return the model's parameters and `delay_s`, for `estimates` (5, voxels)."""
        rate = np.exp(_interpolate_axis(self.log_rates, estimates[2]))
        other_rate = np.exp(_interpolate_axis(self.log_rates, estimates[3])) if self.limits[1] else rate
        with np.errstate(all="ignore"):
            values = self.model.compute_parameters(estimates[0], estimates[1], rate, other_rate)
        return {**values, "delay_s": _interpolate_axis(self.delays_s, estimates[4])}


@dataclass(frozen=True)
class Sampling:
    """All that the tables depend on besides the model. Arrays are bytes, so that it is a cache key."""

    times_s: bytes
    node_times_s: bytes
    node_plasma: bytes
    delay: bool
    convolution: Convolution
    vp_penalty: float

    @property
    def source(self) -> ContinuousInput:
        return ContinuousInput(np.frombuffer(self.node_times_s), np.frombuffer(self.node_plasma))


def pad_to_lanes(values: np.ndarray) -> np.ndarray:
    """Copy `values` as C-ordered float32, with zeros that fill the last axis to whole lanes."""
    result = np.zeros((*values.shape[:-1], values.shape[-1] + -values.shape[-1] % LANES), np.float32)
    result[..., : values.shape[-1]] = values
    result[np.abs(result) < 1e-15] = 0  # the products of such values are subnormal, and very slow
    return result


@lru_cache(maxsize=8)
def build_tables(name: str, sampling: Sampling) -> Tables:
    """Tabulate the model `name`. The cache serves a scan that is fitted in chunks."""
    model = MODELS[name]
    return Tables(model, *_tabulate_curves(model.curves, model.max_rate, sampling))


@lru_cache(maxsize=8)
def _tabulate_curves(kinds: tuple[Curve, Curve], max_rate: float, sampling: Sampling) -> tuple:
    """Return the fields of `Tables`, which the two Tofts models share."""
    times_s = np.frombuffer(sampling.times_s)
    low, high = np.log([MIN_RATE, max_rate])
    log_rates = np.linspace(low, high, 1 + RATE_STRIDE * round((high - low) / LOG_RATE_STEP / RATE_STRIDE))
    # About five delays to a frame; in long series, the tables' size limits that.
    per_second = int(np.clip(np.ceil(5 / np.diff(times_s).min()), 1, 4 if len(times_s) <= 1000 else 2))
    earliest_s, latest_s = DELAY_RANGE_S if sampling.delay else (0, 0)
    delays_s = np.linspace(earliest_s, latest_s, 1 + round((latest_s - earliest_s) * per_second))
    curve_count = len(delays_s) * len(log_rates)
    blocks = np.array_split(delays_s, min(len(delays_s), 1 + curve_count * len(times_s) // BLOCK_SAMPLES))

    evaluators = {kind: _build_evaluator(kind, np.exp(log_rates), sampling) for kind in dict.fromkeys(kinds)}

    @lru_cache(maxsize=2)  # a single block is evaluated once for both passes
    def evaluate_block(kind: Curve, index: int) -> np.ndarray:
        return evaluators[kind](blocks[index])

    samples = []
    for kind in evaluators:
        # A lattice over delay and rate: neighbouring curves are close to linearly dependent.
        stride = 1 if kind in ("plasma", "integral") else 1 + curve_count // MAX_SPAN_CURVES
        pages = (page for block in range(len(blocks)) for page in evaluate_block(kind, block))
        samples.append(np.vstack([page[index % stride :: stride].copy() for index, page in enumerate(pages)]))
    span = _compute_span(samples)
    tables = {
        kind: pad_to_lanes(
            np.concatenate([evaluate_block(kind, block) @ span for block in range(len(blocks))])
        )
        for kind in evaluators
    }
    return len(times_s), log_rates, delays_s, pad_to_lanes(span), tuple(tables[kind] for kind in kinds)


def _build_evaluator(
    kind: Curve, rates: np.ndarray, sampling: Sampling
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from delays in seconds to the (delays, rates, frames + 1) curves of `kind`."""
    times_s, source = np.frombuffer(sampling.times_s), sampling.source
    decays = rates if kind == "compartment" else np.zeros(1)
    scale = 1.0 if kind in ("plasma", "integral") else rates[:, None]
    is_direct = kind == "plasma" or sampling.convolution == "rectangle" or not sampling.delay
    if not is_direct:
        start_s = min(source.times_s[0], times_s[-1])
        grid_s = np.arange(start_s, times_s[-1] - DELAY_RANGE_S[0] + UPTAKE_STEP_S, UPTAKE_STEP_S)
        groups = np.array_split(decays, min(len(decays), 1 + 10 * decays.size * grid_s.size // BLOCK_SAMPLES))
        uptake = CubicSpline(grid_s, np.vstack([convolve(source, grid_s, group) for group in groups]).T)

    def evaluate(delays_s: np.ndarray) -> np.ndarray:
        if not is_direct:
            curves = uptake(np.maximum(times_s - delays_s[:, None], start_s)).mT
        elif kind == "plasma":
            curves = delayed(source, times_s, delays_s[:, None])
        elif sampling.convolution == "rectangle":
            curves = convolve(delayed(source, times_s, delays_s[:, None]), times_s, decays, 0, "rectangle")
        else:
            curves = convolve(source, times_s, decays)[None]
        # The penalty is zero where plasma makes up PLASMA_FRACTION of the last frame's concentration.
        penalty = sampling.vp_penalty * ((kind == "plasma") - PLASMA_FRACTION) * curves[..., -1:]
        return scale * np.concatenate([curves, penalty], axis=-1)

    return evaluate


def _compute_span(samples: list[np.ndarray]) -> np.ndarray:
    """Return the leading singular vectors of the curves: as many as are needed, then up to whole lanes."""
    rows = np.vstack(
        [
            curves / np.maximum(np.linalg.norm(curves, axis=1, keepdims=True), 1e-30) / np.sqrt(len(curves))
            for curves in samples
        ]
    )
    is_wide = rows.shape[1] > len(rows)
    energies, vectors = np.linalg.eigh(rows @ rows.T if is_wide else rows.T @ rows)
    count = int(np.sum(np.cumsum(energies) > SPAN_TOLERANCE**2))
    leading = vectors[:, ::-1][:, : count + -count % LANES]
    return np.linalg.qr(rows.T @ leading)[0] if is_wide else leading


def _interpolate_axis(axis: np.ndarray, index: np.ndarray) -> np.ndarray:
    return float(axis[0]) + index * float((axis[-1] - axis[0]) / max(len(axis) - 1, 1))


def _get_taps(index: np.ndarray, size: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the entries of a table's axis around each fractional `index`, with their Lagrange weights."""
    taps = range(min(size, 4))
    start = np.clip(np.nan_to_num(index).astype(int) - 1, 0, size - len(taps))
    return [
        (start + i, np.prod([(index - start - j) / (i - j) for j in taps if j != i], axis=0)) for i in taps
    ]
