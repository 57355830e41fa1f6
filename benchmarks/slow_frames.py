"""Ktrans at slow frames, with and without a reconstructed input: python -m benchmarks.slow_frames [SEEDS]"""

import sys

import numpy as np

from benchmarks.slow_frames_truth import PLASMA_FRACTION, simulate_tumour
from benchmarks.voxel_accuracy import print_header, print_row
from dcelib._utils.progress import show_progress
from dcelib.aif.reconstruction import fit_population_input
from dcelib.bolus import BloodSamples, align_input, interpolate_input
from dcelib.voxels import estimate_vp_penalty, fit_voxels

FIRST_SEED = 1000  # the priors were chosen on lower seeds


def compute_errors(seed, frame_time_s, blurred, population):
    """Return the relative error of the median Ktrans: from the artery's samples, and reconstructed."""
    times_s = np.arange(0, max(360, 7 * frame_time_s), frame_time_s, float)
    scan = simulate_tumour(seed, times_s, frame_time_s * blurred, population)
    if population:
        source = fit_population_input("parker", times_s, scan.tissue).scale(1 / PLASMA_FRACTION)
    else:
        artery = BloodSamples(scan.plasma, half_saturation_mm=scan.half_saturation_mm)
        source = interpolate_input(times_s, artery, scan.tissue)
        source = align_input(source, times_s, scan.tissue)
    vp_penalty = estimate_vp_penalty(scan.tissue, times_s, source)
    fits = [
        fit_voxels(scan.tissue, times_s, scan.plasma, delay=False),
        fit_voxels(scan.tissue, times_s, source, delay=False, vp_penalty=vp_penalty),
    ]
    return [np.median(fit.ktrans) / np.median(scan.ktrans) - 1 for fit in fits]


if __name__ == "__main__":
    seeds = FIRST_SEED + np.arange(int(sys.argv[1]) if sys.argv[1:] else 8)
    print_header("Input", "Frames, s", "Blur", "Samples: median, worst", "Reconstructed: median, worst")
    for population, frame_time_s in [(False, 30), (True, 18), (True, 30), (True, 60)]:
        for blurred in (False, True):
            runs = [
                compute_errors(seed, frame_time_s, blurred, population)
                for seed in show_progress(seeds, "Seeds")
            ]
            cells = [f"{np.median(errors):.0%}, {errors.max():.0%}" for errors in np.abs(runs).T]
            print_row(
                "Parker's" if population else "Measured", frame_time_s, "yes" if blurred else "no", *cells
            )
