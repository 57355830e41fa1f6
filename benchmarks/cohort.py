"""What `dcelib cohort` costs: CPU time for each small study, and a worker's memory beside its estimate.

    python benchmarks/cohort.py [--studies 30] [--baseline CHECKOUT]

Each study is a phantom with its own seed, read from NIfTI and written with its report. CPU time covers
every process of the command. With --baseline, another checkout of dcelib runs the same table. Needs POSIX.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

from dcelib.cohort import read_cohort, work
from dcelib.phantoms.scan import tumour_phantom
from dcelib.phantoms.visits import write_scan
from dcelib.study import Study
from dcelib.tables import write_table

CHECKOUT = Path(__file__).parents[1]


def run_cohort(rows: list[dict], directory: Path, output_name: str, checkout: Path) -> tuple[float, int]:
    """Return the command's CPU seconds, and the peak bytes of its worker."""
    write_table(pd.DataFrame(rows), directory / "table.csv")
    command = [sys.executable, "-c", "from dcelib.cli import main; main()", "cohort", "table.csv"]
    process = psutil.Popen(
        [*command, "--out", output_name, "--workers", "1"],
        cwd=directory,
        env=os.environ | {"PYTHONPATH": str(checkout.resolve())},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    start_s, peak_bytes = sum(os.times()[2:4]), 0
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak_bytes = max([peak_bytes, *(child.memory_info().rss for child in process.children(True))])
        time.sleep(0.05)
    if process.returncode:
        raise SystemExit(f"The cohort {output_name} failed with status {process.returncode}.")
    return sum(os.times()[2:4]) - start_s, peak_bytes


def report_cpu_time(directory: Path, study_count: int, checkouts: dict[str, Path]) -> None:
    rows = [
        {"subject": seed, **write_scan(tumour_phantom(seed, subject=seed), directory, f"scan{seed}")}
        for seed in range(study_count)
    ]
    print("| Checkout | CPU s a study, start-up included | CPU s a further study | CPU s of a rerun |")
    print("|---|---|---|---|")
    for name, checkout in checkouts.items():
        run_cohort(rows[:1], directory, f"{name}-warm-up", checkout)  # fills Numba's cache
        single_s, _ = run_cohort(rows[:1], directory, f"{name}-single", checkout)
        total_s, _ = run_cohort(rows, directory, name, checkout)
        rerun_s, _ = run_cohort(rows, directory, name, checkout)
        further_s = (total_s - single_s) / (study_count - 1)
        print(f"| {name} | {total_s / study_count:.2f} | {further_s:.2f} | {rerun_s:.1f} |", flush=True)


def create_moving_scan() -> Study:
    """Return a large phantom whose frames shift by up to four voxels."""
    study = tumour_phantom(shape=(192, 192, 20), voxel_mm=(1.5, 1.5, 3), artery_radius=5)
    for frame in range(8, study.signal.shape[3]):
        study.signal[..., frame] = np.roll(study.signal[..., frame], round(4 * np.sin(1.3 * frame)), axis=1)
    return study


def report_memory(directory: Path) -> None:
    print("\n| Scan | Million samples | Peak MB | Estimated MB |\n|---|---|---|---|")
    scans = {
        "small": lambda: tumour_phantom(),
        "large": lambda: tumour_phantom(shape=(192, 192, 20)),
        "large_without_mask": lambda: tumour_phantom(shape=(192, 192, 20)),
        "large_moving": create_moving_scan,
    }
    for name, create_study in scans.items():
        study = create_study()
        row = {"subject": name, **write_scan(study, directory, name)}
        if name.endswith("without_mask"):
            del row["mask"]
        _, peak_bytes = run_cohort([row], directory, name, CHECKOUT)
        job = work.create_job(read_cohort(directory / "table.csv")[0], directory)
        millions = (f"{count / 1e6:.1f}" for count in (study.signal.size, peak_bytes, job.memory_bytes))
        print(f"| {name} | {' | '.join(millions)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--studies", type=int, default=30)
    parser.add_argument("--baseline", type=Path)
    arguments = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has bytecode
    with tempfile.TemporaryDirectory() as scratch:
        baseline = {"baseline": arguments.baseline} if arguments.baseline else {}
        report_cpu_time(Path(scratch), arguments.studies, {"this": CHECKOUT} | baseline)
        report_memory(Path(scratch))
