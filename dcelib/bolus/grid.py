"""The time grid on which candidate inputs are piecewise linear, and operations on it."""

import numpy as np
from scipy.interpolate import make_interp_spline

MIXING_TIME_S = 60.0  # after arrival; the input is smooth from then on
GRID_STEP_S = 1.0
MAX_FITTED_FRAMES = 48


def average_window(
    grid_s: np.ndarray, curves: np.ndarray, duration_s: np.ndarray, centres_s: np.ndarray
) -> np.ndarray:
    """Average piecewise-linear `curves` (n, nodes) over `duration_s` (n,) around `centres_s` ([n,] times)."""
    steps_s = np.diff(grid_s)
    areas = np.cumulative_sum((curves[:, 1:] + curves[:, :-1]) * steps_s / 2, axis=1, include_initial=True)
    half_s = np.maximum(duration_s, 1e-2)[:, None] / 2
    edges_s = np.array([centres_s - half_s, centres_s + half_s])
    inside_s = edges_s.clip(grid_s[0], grid_s[-1])
    node = np.minimum(np.searchsorted(grid_s, inside_s, side="right") - 1, len(steps_s) - 1)
    row, elapsed_s = np.arange(len(curves))[:, None], inside_s - grid_s[node]
    slope = (curves[row, node + 1] - curves[row, node]) / steps_s[node]
    integrals = areas[row, node] + elapsed_s * (curves[row, node] + slope * elapsed_s / 2)
    integrals += np.maximum(edges_s - grid_s[-1], 0) * curves[:, -1:]
    return (integrals[1] - integrals[0]) / (2 * half_s)


def build_grid(arrival_s: float, margin_s: float, last_s: float) -> np.ndarray:
    """Return times that are uniform around the bolus, and then 7% further apart each, to beyond `last_s`."""
    uniform_s = arrival_s + np.arange(-margin_s - 10, margin_s + MIXING_TIME_S, GRID_STEP_S)
    count = 2 + int(15 * np.log1p(max(last_s + margin_s - uniform_s[-1], 0) / (15 * GRID_STEP_S)))
    return np.append(uniform_s, uniform_s[-1] + 15 * GRID_STEP_S * np.expm1(np.arange(1, count) / 15))


def build_interpolation(nodes: np.ndarray, query: np.ndarray) -> np.ndarray:
    """Return the (nodes, query) matrix of linear interpolation, constant beyond both ends."""
    return make_interp_spline(nodes, np.eye(len(nodes)), k=1)(query.clip(nodes[0], nodes[-1])).T


def warp_time(times_s: np.ndarray, arrival_s: float) -> np.ndarray:
    """Return a clock on which the input changes at a roughly constant rate."""
    return np.arcsinh((times_s - arrival_s) / 20)


def select_frames(times_s: np.ndarray, arrival_s: float) -> np.ndarray:
    """Return the indices of at most `MAX_FITTED_FRAMES` frames, densest around `arrival_s`."""
    if len(times_s) <= MAX_FITTED_FRAMES:
        return np.arange(len(times_s))
    warped = warp_time(times_s, arrival_s)
    return np.unique(np.searchsorted(warped, np.linspace(max(warped[0], -1), warped[-1], MAX_FITTED_FRAMES)))
