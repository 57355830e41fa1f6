"""Tissue curves with known parameters, and a slow multi-start SciPy fit to compare with.

The models are written out again here, on a fine time grid, so that they share no code with the fits.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.optimize import least_squares
from scipy.signal import lfilter

from dcelib._utils.curves import DELAY_RANGE_S
from dcelib.population import parker

HAEMATOCRIT, ARRIVAL_S, FINE_STEP_S = 0.42, 33.0, 0.1
TIMES_S = 3.3 * np.arange(80)


def plasma(times_s):
    return parker(times_s, ARRIVAL_S) / (1 - HAEMATOCRIT)


@dataclass(frozen=True)
class Scanner:
    """Samples tissue at `times_s`. The input is Parker's, or else the cubic spline through `aif`."""

    times_s: np.ndarray
    aif: np.ndarray | None = None

    @cached_property
    def fine(self):
        grid = np.arange(self.times_s[0], self.times_s[-1] + 11, FINE_STEP_S)
        if self.aif is None:
            return grid, plasma(grid)
        return grid, CubicSpline(self.times_s, self.aif)(np.minimum(grid, self.times_s[-1]))

    def convolve_input(self, rate):
        """The input convolved with exp(-rate t), exactly for straight lines between the fine samples."""
        step = FINE_STEP_S / 60
        x = max(rate * step, 1e-7)
        mean = -np.expm1(-x) / x
        return lfilter(
            [step * (1 - mean) / x, step * (mean - np.exp(-x)) / x], [1, -np.exp(-x)], self.fine[1]
        )

    def curve(self, model, ktrans=0.0, ve=1.0, vp=0.0, fp=0.0, ps=0.0, delay_s=0.0, **_):
        """Concentration in mM, by the formulae in Sourbron and Buckley (2013)."""
        grid, cp = self.fine
        if model == "2cum":
            extraction = ps / (fp + ps)
            tissue = fp * (
                (1 - extraction) * self.convolve_input((fp + ps) / vp) + extraction * self.convolve_input(0)
            )
        elif model == "2cxm":
            trace, determinant = (fp + ps) / vp + ps / ve, fp * ps / (vp * ve)
            gap = np.sqrt(trace**2 - 4 * determinant)
            fast, slow = (trace + gap) / 2, (trace - gap) / 2
            share = (fp / vp - slow) / gap
            tissue = fp * (share * self.convolve_input(fast) + (1 - share) * self.convolve_input(slow))
        else:
            tissue = vp * cp + ktrans * self.convolve_input(0 if model == "patlak" else ktrans / ve)
        return np.interp(self.times_s - delay_s, grid, tissue)


def simulate(model, count, noise=0.02, max_delay_s=0.0, times_s=TIMES_S, seed=0):
    """(count, frames) curves with Gaussian noise in mM, and the true parameters by name."""
    random = np.random.default_rng(seed)

    def draw_log_uniform(low, high):
        return np.exp(random.uniform(np.log(low), np.log(high), count))

    truth = {
        "ktrans": draw_log_uniform(0.02, 1) * (0.2 if model == "patlak" else 1),
        "ve": random.uniform(0.1, 0.6, count),
        "vp": random.uniform(0.005, 0.15, count) * (model != "tofts"),
        "delay_s": random.uniform(0, 1, count) * max_delay_s,
    }
    if model in ("2cum", "2cxm"):
        fp, ps = draw_log_uniform(0.1, 1.5), draw_log_uniform(0.01, 0.3)
        truth |= {"fp": fp, "ps": ps, "ktrans": fp * ps / (fp + ps), "vp": random.uniform(0.02, 0.15, count)}
    truth["kep"] = truth["ktrans"] / truth["ve"]
    scanner = Scanner(times_s)
    curves = np.array([scanner.curve(model, **dict(zip(truth, row))) for row in zip(*truth.values())])
    return curves + noise * random.standard_normal(curves.shape), truth


def compute_excess_residuals(fit, curves, scanner, model, delay, starts=6, seed=0):
    """How far each voxel's sum of squares lies above the best of several SciPy fits, as a share of that."""
    random = np.random.default_rng(seed)
    low, high, named = _get_search_bounds(model)
    low, high = np.array(low + [DELAY_RANGE_S[0]] * delay), np.array(high + [DELAY_RANGE_S[1]] * delay)
    excess = []
    for voxel, curve in enumerate(curves):
        valid = np.isfinite(curve)

        def compute_misfit(x, curve=curve, valid=valid):
            return (scanner.curve(model, **named(*x[: len(x) - delay]), delay_s=x[-1] * delay) - curve)[valid]

        guesses = low + (high - low) * random.uniform(0.05, 0.7, (starts, len(low)))
        best = 2 * min(least_squares(compute_misfit, x, bounds=(low, high), ftol=1e-6).cost for x in guesses)
        ours = {name: float(getattr(fit, name)[voxel]) for name in ("ktrans", "ve", "vp", "fp", "ps")}
        ours = {name: max(value, 1e-9) for name, value in ours.items()}
        fitted = scanner.curve(model, **ours, delay_s=float(np.nan_to_num(fit.delay_s[voxel])))
        excess.append(np.sum((fitted - curve)[valid] ** 2) / best - 1)
    return np.array(excess)


def _get_search_bounds(model):
    """Bounds that keep the volumes within the voxel, and what the unknowns mean. Rates are logarithms."""
    tiny, exp = 1e-6, np.exp
    rate, flow = np.log([1e-3, 20]), np.log([1e-3, 5])

    def tofts(k, ve, share=0.0):
        return {"ktrans": exp(k) * ve, "ve": ve, "vp": share * (1 - ve)}

    def exchange(fp, ps, vp, share=1.0):
        # Plasma turns over at up to 200/min, as in dcelib.
        vp = max(vp, (exp(fp) + exp(ps)) / 200)
        return {"fp": exp(fp), "ps": exp(ps), "vp": vp, "ve": max(share * (1 - vp), tiny)}

    return {
        "patlak": ([0, 0], [5, 1], lambda ktrans, vp: {"ktrans": ktrans, "vp": vp}),
        "tofts": ([rate[0], tiny], [rate[1], 1], tofts),
        "extended_tofts": ([rate[0], tiny, 0], [rate[1], 1, 1], tofts),
        "2cum": ([flow[0], flow[0], tiny], [flow[1], flow[1], 1], exchange),
        "2cxm": ([flow[0], flow[0], tiny, tiny], [flow[1], flow[1], 1, 1], exchange),
    }[model]
