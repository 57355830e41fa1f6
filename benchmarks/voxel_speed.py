"""Voxels per CPU second through the public functions, beside other packages in the same run.

    TQDM_DISABLE=1 python -m benchmarks.voxel_speed [peers] [sizes] [cold]

The peers are no dependency of dcelib. For `peers`, run this from the repository's root in a
virtual environment of their own:

    pip install numba threadpoolctl tqdm gitpython dcmri==0.6.20 osipy==0.1.4 sepal==1.3.2 p-brain==3.1.7
    pip install --no-deps qbipy==1.3.8
"""

import os
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.voxel_accuracy import print_header, print_row
from benchmarks.voxel_truth import TIMES_S, plasma, simulate
from dcelib.relaxometry import spgr
from dcelib.voxels import MODELS, fit_voxels, voxel_maps

SCORED_VOXEL_COUNT = 500  # every package fits at least these voxels, and is scored on them


def measure_time(call, budget_s=2.0):
    """The result, and the CPU and wall seconds of the fastest of up to 20 runs."""
    runs = []
    while len(runs) < 20 and sum(cpu for cpu, _ in runs) < budget_s:
        cpu, wall = time.process_time(), time.perf_counter()
        result = call()
        runs.append((time.process_time() - cpu, time.perf_counter() - wall))
    return result, *min(runs)


def print_peer_speeds(count=20_000):
    """One thread each. A peer gets as many of the voxels as it fits in a few seconds."""
    from benchmarks import voxel_peers as peers

    t1_s = np.random.default_rng(1).uniform(0.5, 2.5, count)
    flips = 1e4 * spgr(t1_s[:, None], peers.FLIPS, peers.TR_MS) + np.random.default_rng(2).normal(
        0, 8, (count, 6)
    )
    (plain, truth), (late, _), (exchange, flow) = (
        simulate(model, count, max_delay_s=delay_s)
        for model, delay_s in [("extended_tofts", 0), ("extended_tofts", 5), ("2cxm", 0)]
    )
    tissue = np.where(np.arange(80) < peers.BASELINE, 0, plain)
    comparisons = [
        ("Extended Tofts", "Ktrans", peers.TOFTS, [plain], truth["ktrans"]),
        ("The same with delay", "Ktrans", peers.DELAYED, [late], truth["ktrans"]),
        ("Two-compartment exchange", "Fp", peers.EXCHANGE, [exchange], flow["fp"]),
        ("Non-linear VFA T1", "T1", peers.T1, [flips], t1_s),
        (
            "Signal to concentration",
            "C",
            peers.CONVERSION,
            [peers.signal(tissue, t1_s[:, None]), t1_s],
            tissue[:, -1],
        ),
    ]
    print_header("Work", "Package", "Voxels per CPU s", "Speed ratio", "Median error", "Bias")
    for title, quantity, packages, inputs, expected in comparisons:
        speeds = []
        for name, function in packages.items():

            def fit_first_voxels(size, function=function, inputs=inputs):
                return function(*(values[:size] for values in inputs))

            with threadpool_limits(1):
                fit_first_voxels(8)  # imports and compiles
                size = int(
                    np.clip(
                        5 * 50 / measure_time(partial(fit_first_voxels, 50), 0.1)[1],
                        SCORED_VOXEL_COUNT,
                        count,
                    )
                )
                found, cpu, _ = measure_time(partial(fit_first_voxels, size))
            speeds.append(size / cpu)
            error = np.nan_to_num(
                np.ravel(found)[:SCORED_VOXEL_COUNT] / expected[:SCORED_VOXEL_COUNT] - 1, nan=np.inf
            )
            scores = f"{quantity} {np.median(np.abs(error)):.1%}", f"{np.median(error):+.1%}"
            print_row(title, name, f"{speeds[-1]:,.0f}", f"{speeds[0] / speeds[-1]:,.1f}x", *scores)


def print_speeds_by_size():
    """On every core, with the tables already built."""
    print_header("Call", "Model", "Delay", "Voxels", "Frames", "Wall ms", "CPU ms", "Voxels per CPU s")
    cases = [(fit_voxels, model, delay, 20_000, TIMES_S) for model in MODELS for delay in (False, True)]
    cases += [(fit_voxels, "extended_tofts", True, count, TIMES_S) for count in (1, 1_000_000)]
    cases += [
        (fit_voxels, "extended_tofts", True, 20_000, np.linspace(0, 260, frames)) for frames in (25, 600)
    ]
    cases += [(voxel_maps, "extended_tofts", True, 1_000_000, TIMES_S)]
    for function, model, delay, count, times_s in cases:
        distinct = simulate(model, min(count, 2000), max_delay_s=5 * delay, times_s=times_s)[0]
        curves = np.tile(distinct.astype(np.float32), (count // len(distinct), 1))
        function(curves[0], times_s, plasma(times_s), model, delay)
        _, cpu, wall = measure_time(partial(function, curves, times_s, plasma(times_s), model, delay), 1)
        costs = f"{1000 * wall:,.1f}", f"{1000 * cpu:,.1f}", f"{count / cpu:,.0f}"
        print_row(function.__name__, model, delay, f"{count:,}", len(times_s), *costs)


def print_first_call_time():
    """One voxel in a new process: imports, tables and, the first time, Numba's compilation."""
    script = (
        "import time, dcelib; from benchmarks.voxel_truth import TIMES_S as t, plasma;"
        "dcelib.fit_voxels(plasma(t) / 9, t, plasma(t)); print(round(time.process_time(), 1))"
    )
    print_header("First call", "CPU s")
    with tempfile.TemporaryDirectory() as cache:
        for title in ("After installing", "In any later process"):
            environment = os.environ | {"NUMBA_CACHE_DIR": cache}
            print_row(
                title,
                subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).strip(),
            )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    tables = {"peers": print_peer_speeds, "sizes": print_speeds_by_size, "cold": print_first_call_time}
    for name in sys.argv[1:] or ["sizes", "cold"]:
        tables[name]()
