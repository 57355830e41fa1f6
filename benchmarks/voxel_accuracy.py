"""The accuracy tables of docs/voxel-maps.md: python -m benchmarks.voxel_accuracy [TABLE ...]"""

import sys

import numpy as np
from tqdm import tqdm

from benchmarks.voxel_truth import TIMES_S, Scanner, compute_excess_residuals, plasma, simulate
from dcelib.voxels import MODELS, fit_voxels, voxel_maps

UNEVEN_S = np.r_[0:90:2.0, 90:400:15.0]


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print("|---" * len(cells) + "|")


def compute_coverage(maps, truth, name):
    """The fraction of 95% intervals that hold the truth, among voxels whose flag accepts the parameter."""
    accepted = {"ktrans": (0, 5, 6, 8), "ve": (0, 8), "kep": (0, 8)}.get(name, (0, 6, 8))
    error = np.abs(maps[name].values - truth[name.replace("delay", "delay_s")])
    inside = (error < 1.96 * maps[f"{name}_se"].values)[np.isin(maps["flag"].values, accepted)]
    return inside.mean() if inside.size >= 100 else np.nan


def print_errors(count=5000):
    print_header("Case", "Ktrans bias", "Ktrans error", "ve error", "vp error", "Delay error")
    noisy = 0.1 * np.random.default_rng(1).standard_normal((50, len(TIMES_S)))
    cases = {
        "80 frames of 3.3 s": {},
        "The same without noise": {"noise": 0},
        "Noise 0.1 mM": {"noise": 0.1},
        "50 inputs with 0.1 mM of noise": {"aif_noise": noisy},
        "A tenth of the samples missing": {"missing": 0.1},
        "25 frames of 10 s": {"times_s": 10.0 * np.arange(25)},
        "600 frames of 0.5 s": {"times_s": 0.5 * np.arange(600)},
        "Frames of 2 s, then 15 s": {"times_s": UNEVEN_S},
        "Delay not fitted": {"delay": False},
    }
    for title, case in cases.items():
        times_s = case.get("times_s", TIMES_S)
        curves, truth = simulate("extended_tofts", count, case.get("noise", 0.02), 5, times_s)
        curves[np.random.default_rng(2).random(curves.shape) < case.get("missing", 0)] = np.nan
        inputs = plasma(times_s) + case.get("aif_noise", np.zeros((1, 1)))
        fits = [
            fit_voxels(part, times_s, aif, delay=case.get("delay", True))
            for part, aif in zip(np.array_split(curves, len(inputs)), inputs)
        ]
        deviations = {
            name: np.concatenate([getattr(fit, name) for fit in fits]) - truth[name] for name in truth
        }
        cells = [
            f"{np.median(np.abs(deviations[name] / truth[name])):.1%}" for name in ("ktrans", "ve", "vp")
        ]
        bias = np.median(deviations["ktrans"] / truth["ktrans"])
        print_row(title, f"{bias:+.1%}", *cells, f"{np.median(np.abs(deviations['delay_s'])):.2f} s")


def print_coverage(count=5000):
    names = ("ktrans", "kep", "ve", "vp", "fp", "ps", "delay")
    print_header("Model", "Noise, mM", "Flag 0", *names, "Chosen by AICc")
    for code, model in enumerate(MODELS, 1):
        for noise in (0.02, 0.1):
            curves, truth = simulate(model, count, noise, 5)
            maps = voxel_maps(curves, TIMES_S, plasma(TIMES_S), model).maps
            cells = [f"{compute_coverage(maps, truth, name):.1%}" if name in maps else "" for name in names]
            cells = [cell.replace("nan%", "too few") for cell in cells]
            good, chosen = np.mean(maps["flag"].values == 0), np.mean(maps["best_model"].values == code)
            print_row(model, noise, f"{good:.0%}", *cells, f"{chosen:.0%}")


def print_scipy_comparison(count=50):
    print_header("Model", "Voxels", "More than 0.1% above SciPy", "Worst excess")
    aif = plasma(TIMES_S)
    for model in MODELS:
        excess = []
        for delay in (False, True):
            noise = np.geomspace(0.01, 0.2, count)[:, None]
            curves, _ = simulate(model, count, noise, 5 * delay, seed=3 + delay)
            fit = fit_voxels(curves, TIMES_S, aif, model, delay)
            tracked_curves = tqdm(curves, model, leave=False, disable=None)
            excess.extend(compute_excess_residuals(fit, tracked_curves, Scanner(TIMES_S, aif), model, delay))
        print_row(model, len(excess), np.sum(np.array(excess) > 1e-3), f"{np.max(excess):.2%}")


if __name__ == "__main__":
    tables = {"errors": print_errors, "coverage": print_coverage, "scipy": print_scipy_comparison}
    for name in sys.argv[1:] or tables:
        tables[name]()
