"""The accuracy of CAM-CM on phantoms with known answers, and its repeatability on real tumours.

    python benchmarks/cam_accuracy.py [--replicates 100] [TABLE ...]

An error is the relative RMSE of a setting's replicates, averaged over the settings.
"""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from tqdm import tqdm

from dcelib import InputError, cam_cm, datasets
from dcelib.phantoms.chen import SCENARIOS, chen_phantom
from dcelib.phantoms.mixtures import BOLUSES, add_outliers, mixture_phantom

Setting = Callable[[int], Any]  # makes a phantom from a seed
FIRST_SEED = 4000  # lower seeds were used in development
COLUMNS = (
    "Case",
    "kep fast",
    "kep slow",
    "Ktrans fast",
    "Ktrans slow",
    "maps",
    "kep covered",
    "Ktrans covered",
)
CHEN = [partial(chen_phantom, scenario, snr) for scenario, snr in product(SCENARIOS, (10, 15, 20))]
TISSUES: dict[int, list[Any]] = {
    2: [((0.2,), (0.6,)), ((0.05,), (0.15,))],
    3: [((0.3, 0.08), (1.5, 0.25)), ((0.1, 0.05), (0.9, 0.3))],
    4: [((0.5, 0.2, 0.05), (2.7, 0.9, 0.3)), ((0.3, 0.1, 0.04), (3.0, 0.7, 0.1))],
}


def print_heading(*columns: str) -> None:
    print(f"\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}")


def compute_true_scale(plasma: np.ndarray, estimate: np.ndarray) -> float:
    return plasma[-10:].mean() / estimate[-10:].mean()


def print_row(
    name: str, settings: Sequence[Setting], replicates: int, blind: bool, scaled: bool = False, **options: Any
) -> None:
    """Print the errors of the settings' phantoms, each of which has two tissues."""
    errors, maps, covered = [], [], []
    seeds = range(len(settings) * replicates)
    for seed in tqdm(seeds, desc=name, leave=False, disable=None):
        phantom = settings[seed // replicates](FIRST_SEED + seed)
        scale = partial(compute_true_scale, phantom.plasma) if scaled else None
        aif = None if blind else phantom.plasma
        cam = cam_cm(phantom.curves, phantom.times_s, aif, 3, plasma_scale=scale, **options)
        truth = np.append(phantom.kep, phantom.ktrans)
        low, high = np.vstack([cam.kep_interval, cam.ktrans_interval]).T
        errors.append(np.append(cam.kep, cam.ktrans) / truth - 1)
        covered.append(np.where(np.isnan(low), np.nan, (low <= truth) & (truth <= high)))
        residuals = (cam.local[: len(phantom.local)] - phantom.local) / np.append(phantom.ktrans, 1)
        maps.append(np.sqrt(np.mean(residuals**2, axis=0)))  # eq. 30
    rmse = np.sqrt(np.mean(np.reshape(errors, (len(settings), replicates, 4)) ** 2, axis=1)).mean(axis=0)
    figures = [*rmse, np.mean(maps), *np.reshape(covered, (-1, 2, 2)).mean(axis=(0, 2))]
    print(f"| {name} | {' | '.join(f'{x:.1%}' if np.isfinite(x) else '' for x in figures)} |", flush=True)


def contaminate_settings(settings: Sequence[Setting]) -> list[Setting]:
    def simulate(setting: Setting, seed: int) -> Any:
        phantom = setting(seed)
        return replace(phantom, curves=add_outliers(phantom.curves, seed=seed))

    return [partial(simulate, setting) for setting in settings]


def print_outliers(replicates: int) -> None:
    print_heading(*COLUMNS)
    run = partial(print_row, replicates=max(replicates // 5, 1), convolution="rectangle")
    run("Chen's phantoms with 2% outliers, AIF given", contaminate_settings(CHEN), blind=False)
    run("the same, blind", contaminate_settings(CHEN), blind=True)


def print_impure(replicates: int) -> None:
    print_heading(*COLUMNS)
    settings = [
        partial(mixture_phantom, ktrans=ktrans, kep=kep, dirichlet=fractions, pure=False, max_vp=0.1)
        for (ktrans, kep), fractions in product([*TISSUES[3], ((0.05, 0.03), (1.2, 0.1))], (None, 0.5, 1.0))
    ]
    print_row("No pure voxel, plasma at most 10%, AIF given", settings, max(replicates // 5, 1), False)
    print_row("the same, blind, plasma level given", settings, max(replicates // 5, 1), True, scaled=True)


def print_sampling(replicates: int) -> None:
    def simulate(bolus: str, frame_s: float, seed: int) -> Any:
        delay_s, phase = np.random.default_rng(seed).random(2) * [10, frame_s]
        noise: dict[str, Any] = {"correlation": 0.7 * (seed % 2), "max_vp": (0.1, 0.1, 1.0)[seed % 3]}
        return mixture_phantom(
            seed, bolus=bolus, frame_s=frame_s, arrival_s=30 + phase, delay_s=delay_s, **noise
        )

    print_heading(*COLUMNS)
    for frame_s in 3, 5, 8, 12, 16:
        settings = [partial(simulate, bolus, frame_s) for bolus in BOLUSES]
        print_row(f"Five boluses, {frame_s} s frames, AIF given", settings, max(replicates // 4, 1), False)


def print_count(replicates: int) -> None:
    print_heading("Automatic J right", "AIF given", "blind")
    for truth, tissues in TISSUES.items():
        is_correct = []
        for seed in tqdm(
            range(FIRST_SEED, FIRST_SEED + replicates), desc=f"J = {truth}", leave=False, disable=None
        ):
            pick: Any = np.random.default_rng(seed).choice
            phantom = mixture_phantom(
                seed,
                *tissues[seed % 2],
                dirichlet=pick([None, 0.5, 1.0]),
                max_vp=pick([0.1, 1.0]),
                bolus=pick(list(BOLUSES)),
                frame_s=pick([4, 6, 10]),
                correlation=pick([0, 0.5]),
            )
            found = [
                cam_cm(phantom.curves, phantom.times_s, aif).compartments for aif in (phantom.plasma, None)
            ]
            is_correct.append(np.equal(found, truth))
        print(f"| J = {truth} | {' | '.join(f'{x:.0%}' for x in np.mean(is_correct, axis=0))} |", flush=True)


def print_halves(replicates: int) -> None:
    print_heading("Random halves", "J", "kep, 1/min", "same J", "kep differs by: median", "at most")
    for name in "glioblastoma-1", "glioblastoma-2", "glioblastoma-3":
        study = datasets.load(name)
        curves = study.signal[study.tumour]
        whole, differences = cam_cm(curves, study.times_s, study.plasma), []
        splits = max(replicates // 10, 1)
        for seed in range(FIRST_SEED, FIRST_SEED + splits):
            shuffled = np.random.default_rng(seed).permutation(curves)
            one, other = (cam_cm(shuffled[half::2], study.times_s, study.plasma).kep for half in (0, 1))
            if len(one) == len(other):
                differences.append(np.max(2 * np.abs(one - other) / (one + other)))
        rates = ", ".join(f"{kep:.2g}" for kep in whole.kep)
        spread = f"{np.median(differences):.0%} | {np.max(differences):.0%}" if differences else " | "
        print(
            f"| {name} | {whole.compartments} | {rates} | {len(differences)} of {splits} | {spread} |",
            flush=True,
        )


if __name__ == "__main__":
    functions = print_outliers, print_impure, print_sampling, print_count, print_halves
    tables = {function.__name__.removeprefix("print_"): function for function in functions}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(tables)}; all by default")
    parser.add_argument("--replicates", type=int, default=100)
    arguments = parser.parse_args()
    if unknown := set(arguments.tables) - set(tables):
        parser.error(f"there is no table called {unknown.pop()}")
    try:
        for name in arguments.tables or tables:
            tables[name](arguments.replicates)
    except InputError as error:
        parser.exit(1, f"{error}\n")
