"""The CPU time of CAM-CM with J chosen automatically: the default against the published method.

python benchmarks/cam_speed.py [--max-voxels 1000000]
"""

import argparse
import time
import tracemalloc
from typing import Any

import numpy as np

from dcelib import cam_cm
from dcelib.phantoms.chen import chen_phantom
from dcelib.phantoms.mixtures import mixture_phantom


def measure_seconds(repeats: int, *arguments: Any, **options: Any) -> float:
    """The least of several runs, so that imports and one-off tables are left out."""
    times = []
    for _ in range(repeats):
        start = time.process_time()
        cam_cm(*arguments, **options)
        times.append(time.process_time() - start)
    return min(times)


def measure_memory(curves: np.ndarray, *arguments: Any) -> float:
    """The peak memory that one run allocates, over the size of `curves`."""
    tracemalloc.start()
    cam_cm(curves, *arguments)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak_bytes / curves.nbytes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-voxels", type=int, default=1_000_000)
    max_voxel_count = parser.parse_args().max_voxels

    print("| 2,000 voxels | Input function | default, s | paper, s | ratio |\n|---|---|---|---|---|")
    mixture = mixture_phantom(max_vp=0.1)
    for phantom, convolution in (chen_phantom(2, 15), "rectangle"), (mixture, "continuous"):
        for name, aif in ("given", phantom.plasma), ("blind", None):
            data = phantom.curves, phantom.times_s, aif
            default = measure_seconds(7, *data, convolution=convolution)
            published = measure_seconds(3, *data, convolution=convolution, method="paper")
            ratio = published / default
            print(f"| {len(data[1])} frames | {name} | {default:.3f} | {published:.2f} | {ratio:.0f} |")

    print("\n| 2,000 voxels x frames | time / that of 150 | peak memory / input |\n|---|---|---|")
    reference_s = 0.0
    for frame_count in 150, 1500, 10_000:
        phantom = mixture_phantom(max_vp=0.1, frame_s=360 / frame_count)
        data = phantom.curves, phantom.times_s, phantom.plasma
        elapsed = measure_seconds(2, *data)
        reference_s = reference_s or elapsed
        print(f"| {frame_count:,} | {elapsed / reference_s:.1f} | {measure_memory(*data):.1f} |")

    print("\n| Voxels x 72 frames | default, s | peak memory / input |\n|---|---|---|")
    clean = mixture_phantom(voxel_count=10_000, max_vp=0.1, noise_mm=0)
    for voxels in (count for count in (10_000, 100_000, 1_000_000) if count <= max_voxel_count):
        curves = np.random.default_rng(0).normal(0, 0.02, (voxels // 10_000, *clean.curves.shape))
        curves += clean.curves
        data = curves.reshape(voxels, -1), clean.times_s, clean.plasma
        elapsed = measure_seconds(2, *data)
        print(f"| {voxels:,} | {elapsed:.2f} | {measure_memory(*data):.1f} |")
