"""The compartment curves as a fast, smooth function of the rates, the delay and the input's errors."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from numpy.polynomial import chebyshev
from scipy.interpolate import CubicSpline

from dcelib._utils.curves import DELAY_RANGE_S, find_arrival_time, has_slow_frames
from dcelib.cam.steps import BOLUS_SCALE_S, average_bins, select_bins
from dcelib.kinetics import ContinuousInput, Convolution, convolve

__all__ = ["LOG_RATE_STEP", "RATE_RANGE", "InputModel", "Sampling"]

RATE_RANGE = (0.005, 12.0)  # 1/min: from no visible washout to a transit time of 5 s
LOG_RATE_STEP = 1e-5  # of finite differences
TERM_COUNT = 24  # of the Chebyshev series in log rate that tabulates convolutions, to about 1e-5
MAX_NODE_COUNT = 200  # a finer input is averaged in bins
# Shape errors are a Gaussian process in log(1 + time since arrival / BOLUS_SCALE_S).
SHAPE_KNOT_SPACING, SHAPE_CORRELATION_LENGTH = 0.25, 0.7
# The errors of a spline between frames, and of its running integral over the frame interval, relative to the
# local fourth difference. They were chosen on simulated boluses, and apply above this fraction of the peak.
INTERPOLATION_SD, INTEGRAL_SD, MIN_ROUGHNESS = 0.02, 0.005, 0.05
# At a shape SD of about 0.2, these multiples of the symmetric and one-sided modes give a vein's dispersion.
SYMMETRIC_SCALE, ONE_SIDED_SCALE = 5, 8
WARP_COUNT = 6  # knots that span the first pass and the recirculation
TAIL_START_S = 60.0  # after arrival, when the bolus has mixed
PADDING_COUNT = 5  # constant nodes after the last, which keep a spline flat
DISPERSION_S = 4.0  # the SD of transit times between an artery and a tumour or a vein

_CENTRE, _HALF_WIDTH = np.log(RATE_RANGE).mean(), 0.501 * np.ptp(np.log(RATE_RANGE))


@dataclass(frozen=True)
class Sampling:
    """When the curves were measured, and how they are weighted."""

    times_s: np.ndarray
    convolution: Convolution
    whitener: np.ndarray  # (frames, dims)

    @cached_property
    def is_slow(self) -> bool:
        """Whether the first pass can fall between the frames."""
        return has_slow_frames(self.times_s)

    def compute_operators(self, rates: np.ndarray) -> np.ndarray:
        """Return (rates, frames, frames) matrices: `plasma @ operator` is the convolution at that rate."""
        series = _tabulate_operators(tuple(self.times_s), self.convolution)
        return (_evaluate_terms(rates) @ series).reshape(len(rates), len(self.times_s), -1)


class InputModel:
    """An input function plus a linear combination of error modes, whose coefficients are fitted.

    The parameters are the log rates, the delay in seconds, and then the coefficients: of the shape modes
    (unless `is_blind`), of `aif.error_modes`, of each frame with a non-zero `sample_sd`, and of the
    errors of aliasing.
    """

    def __init__(
        self, aif: ContinuousInput, sample_sd: np.ndarray, sampling: Sampling, is_blind: bool
    ) -> None:
        self.sampling = sampling
        self.noisy_frames = np.flatnonzero(sample_sd)
        self.sample_sd = sample_sd[self.noisy_frames, None]
        arrival_s = find_arrival_time(aif.plasma, aif.times_s)
        grid_s, sources = aif.times_s, np.vstack([aif.plasma, aif.error_modes])
        if sampling.convolution == "rectangle":
            grid_s, sources = sampling.times_s, aif.sample(sampling.times_s)[None]
        elif len(grid_s) > MAX_NODE_COUNT:
            starts = select_bins(grid_s, arrival_s, MAX_NODE_COUNT)
            grid_s, sources = average_bins(grid_s, starts), average_bins(sources, starts)
        shape_modes = sources[:0] if is_blind else _build_shape_modes(sources[0], grid_s, arrival_s)
        self.shape_mode_count = len(shape_modes)
        # The input stays constant after its last node, for a tumour that the bolus reaches first.
        extension_s = max(sampling.times_s[-1] - grid_s[-1], 0) - DELAY_RANGE_S[0]
        grid_s = np.append(grid_s, grid_s[-1] + extension_s * np.linspace(0, 1, PADDING_COUNT + 1)[1:])
        self.sources = np.pad(
            np.insert(sources, 1, shape_modes, axis=0), ((0, 0), (0, PADDING_COUNT)), mode="edge"
        )
        self.series = _tabulate(self.sources, grid_s, sampling.convolution)
        self.spline = CubicSpline(grid_s, np.eye(len(grid_s)))
        self.aliasing_modes = _build_aliasing_modes(aif.sample(sampling.times_s), sampling, not is_blind)
        self.mode_count = len(self.sources) - 1 + len(self.noisy_frames) + len(self.aliasing_modes)

    def compute_nominal_basis(self, rates: np.ndarray, delays_s: np.ndarray) -> np.ndarray:
        """Return the (delays, rates + 1, frames) basis of the input without errors."""
        tissues = _evaluate_terms(rates) @ self.series[:, : self.sources.shape[1]]
        curves = np.vstack([tissues, self.sources[0]])
        return CubicSpline(self.spline.x, curves.T)(self._shift_times(delays_s[:, None])).mT

    def compute_basis(self, parameters: np.ndarray, tissue_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the (J, frames) basis and its (parameters, J, frames) derivatives."""
        n, first_sample = tissue_count, tissue_count + len(self.sources)
        rates = np.exp(np.concatenate([parameters[:n], parameters[:n] + LOG_RATE_STEP]))
        # Rows: the tissues, the tissues at incremented rates, plasma.
        sources = np.vstack([_evaluate_terms(rates) @ self.series, self.sources.ravel()])
        sources = sources.reshape(-1, *self.sources.shape)
        at_nodes = np.append(1, parameters[n + 1 : first_sample]) @ sources
        times_s = self._shift_times(parameters[n])
        interpolation = self.spline(times_s).T
        curves, rows = at_nodes @ interpolation, [*range(n), -1]
        derivatives = np.zeros((len(parameters), n + 1, len(times_s)))
        derivatives[n] = -at_nodes[rows] @ self.spline(times_s, 1).T * (times_s > self.spline.x[0])
        derivatives[n + 1 : first_sample] = (sources[rows, 1:] @ interpolation).swapaxes(0, 1)
        last = first_sample + len(self.noisy_frames)
        derivatives[last:] = self.aliasing_modes[:, [0] * n + [1]]
        curves += np.tensordot(parameters[last:], self.aliasing_modes, 1)[[0] * 2 * n + [1]]
        if len(self.noisy_frames):
            operators = np.concatenate([self.sampling.compute_operators(rates), np.eye(len(times_s))[None]])
            effects = operators[:, self.noisy_frames] * self.sample_sd
            curves += parameters[first_sample:last] @ effects
            derivatives[first_sample:last] = effects[rows].swapaxes(0, 1)
        derivatives[range(n), range(n)] = (curves[n:-1] - curves[:n]) / LOG_RATE_STEP
        return curves[rows], derivatives

    def _shift_times(self, delay_s: np.ndarray) -> np.ndarray:
        return np.maximum(self.sampling.times_s - delay_s, self.spline.x[0])


def _build_aliasing_modes(samples: np.ndarray, sampling: Sampling, has_delay: bool) -> np.ndarray:
    """Return (modes, 2, frames) errors of a sharp bolus: of every tissue's curve, and of delayed plasma.

    They leave the area of the bolus unchanged. A looser prior would let that area imitate another rate.
    """
    roughness = np.convolve(np.pad(np.abs(np.diff(samples, 4)), 2), np.ones(3) / 3, "same")
    roughness *= sampling.convolution == "continuous" and not sampling.is_slow
    modes = np.diag(roughness)[roughness > MIN_ROUGHNESS * samples.max(), None]
    integral_modes = modes * [[INTEGRAL_SD], [0]] * np.gradient(sampling.times_s) / 60
    return np.vstack([integral_modes, modes * [[0], [INTERPOLATION_SD]]]) if has_delay else integral_modes


def _build_shape_modes(plasma: np.ndarray, times_s: np.ndarray, arrival_s: float) -> np.ndarray:
    """Return (modes, nodes) errors of the input's shape, at a relative SD of one.

    They are a smooth relative error, which inflow, partial volume and a population curve all cause and
    which doubles at the peak; dispersion, either symmetric or one-sided as in a vein; and local shifts in
    time during the first pass.
    """
    log_times = np.log1p(np.maximum(times_s - arrival_s, 0) / BOLUS_SCALE_S)
    knots = np.arange(0, log_times[-1] + 2 * SHAPE_KNOT_SPACING, SHAPE_KNOT_SPACING)
    distances = np.abs(knots[:, None] - knots) * np.sqrt(3) / SHAPE_CORRELATION_LENGTH
    factor = np.linalg.cholesky((1 + distances) * np.exp(-distances))  # Matern 3/2
    relative = CubicSpline(knots, factor)(log_times).T * (1 + np.abs(plasma) / plasma.max())
    # The height is not a shape error, and the tumour says nothing about it: keep the mean after a minute.
    is_tail = times_s >= min(arrival_s + TAIL_START_S, (arrival_s + times_s[-1]) / 2)
    relative -= np.average(relative, axis=1, weights=np.gradient(times_s) * is_tail)[:, None]
    kernel = np.exp(-0.5 * ((times_s[:, None] - times_s) / DISPERSION_S) ** 2) * np.gradient(times_s)
    dispersed = kernel @ plasma / kernel.sum(axis=1)
    slope = np.gradient(plasma, times_s)
    windows = np.exp(-0.5 * ((log_times - knots[:WARP_COUNT, None]) / SHAPE_KNOT_SPACING) ** 2)
    warps = windows * np.gradient(dispersed, times_s) * DISPERSION_S
    dispersions = SYMMETRIC_SCALE * (plasma - dispersed), ONE_SIDED_SCALE * DISPERSION_S * slope
    return np.vstack([relative * plasma, *dispersions, warps])


def _tabulate(curves: np.ndarray, times_s: np.ndarray, convolution: Convolution) -> np.ndarray:
    """Return the (terms, curves.size) coefficients of the curves' convolutions, times (1 + rate)."""
    nodes = chebyshev.chebpts1(TERM_COUNT)
    rates = np.exp(_CENTRE + _HALF_WIDTH * nodes)[:, None]
    exact = convolve(curves, times_s, rates, 0.0, convolution).reshape(TERM_COUNT, -1)
    return np.linalg.inv(chebyshev.chebvander(nodes, TERM_COUNT - 1)) @ (exact * (1 + rates))


@lru_cache(maxsize=2)
def _tabulate_operators(times_s: tuple[float, ...], convolution: Convolution) -> np.ndarray:
    return _tabulate(np.eye(len(times_s)), np.array(times_s), convolution)


def _evaluate_terms(rates: np.ndarray) -> np.ndarray:
    angles = np.arccos(np.clip((np.log(rates) - _CENTRE) / _HALF_WIDTH, -1, 1))
    return np.cos(np.outer(angles, np.arange(TERM_COUNT))) / (1 + rates[:, None])
