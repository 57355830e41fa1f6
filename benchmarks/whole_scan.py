"""Time and memory of whole runs, each beside a reference that is measured in the same run.

python -m benchmarks.whole_scan [dicom] [command] [frames] [notebooks]

With DCELIB_RELEASED set to a checkout of 0.1, `command` also times that release. Bytecode is cached,
as it is in an installed package.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nibabel as nib
import numpy as np

from dcelib import bundled
from dcelib.phantoms.scan import tumour_phantom
from dcelib.phantoms.visits import write_scan
from tests.readers import dicom_writer

SEED = 2000
DCELIB = [sys.executable, "-P", "-c", "from dcelib.cli import main; main()"]
PROTOCOL = ["--frame-time=4", "--tr-ms=4", "--flip=25"]
READ_PIXELS = (
    "import sys, pathlib, pydicom;"
    "[pydicom.dcmread(path).pixel_array for path in pathlib.Path(sys.argv[1]).iterdir()]"
)
# A child inherits its parent's peak memory, so a small process starts it.
MEASURE = (
    "import sys, subprocess, resource; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
    "usage = resource.getrusage(resource.RUSAGE_CHILDREN);"
    "print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)"
)
# Ten times each notebook's default size. The others repeat independent simulations, or have no size.
LARGER_REPLICATES = {"01": 5000, "03": 2000, "12": 20_000, "13": 3000}


def measure(
    label: str, command: list, reference_s: float | None = None, repeat_count: int = 1, **options
) -> float:
    """Print a table row for the fastest of several runs of `command`, and return its wall seconds."""
    runs = []
    for _ in range(repeat_count):
        start = time.perf_counter()
        output = subprocess.check_output([sys.executable, "-c", MEASURE, *map(str, command)], **options)
        runs.append((time.perf_counter() - start, *map(float, output.split())))
    wall_s, cpu_s, peak_kb = min(runs)
    ratio = wall_s / (reference_s or wall_s)
    print(f"| {label} | {wall_s:.1f} | {ratio:.2f} | {cpu_s:.1f} | {peak_kb / 1e6:.2f} |", flush=True)
    return wall_s


def save_image(path: Path, values: np.ndarray, affine: np.ndarray) -> Path:
    nib.save(nib.Nifti1Image(values.astype(np.uint8) if values.dtype == bool else values, affine), path)
    return path


def benchmark_dicom(directory: Path) -> None:
    """2,560 files of a 384 x 308 x 64 x 40 scan, with a mask of 60,000 voxels."""
    study = tumour_phantom(
        SEED, shape=(192, 154, 16), frames=40, voxel_mm=(2, 2, 8), snr=1000, artery_radius=5
    )
    affine, rng = study.affine @ np.diag([0.5, 0.5, 0.25, 1]), np.random.default_rng(SEED)
    signal = np.empty((384, 308, 64, 40), np.uint16, "F")
    for frame in range(40):
        image = study.signal[..., frame].repeat(2, 0).repeat(2, 1).repeat(4, 2)
        signal[..., frame] = np.abs(image + 16 * rng.standard_normal(image.shape, np.float32))
    tags = {"RepetitionTime": 4, "FlipAngle": 25}
    dicom_writer.save_images(
        directory / "scan", dicom_writer.create_slices(signal, affine, study.times_s, **tags)
    )
    voxels = np.argwhere(study.tumour.repeat(2, 0).repeat(2, 1).repeat(4, 2))
    voxels = voxels[np.argsort(np.abs(voxels[:, 2] - 32), kind="stable")[:60_000]]
    labels = np.zeros(signal.shape[:3], np.uint8)
    labels[tuple(voxels.T)] = 1 + np.arange(len(voxels)) * 3 // len(voxels)

    read_s = measure(
        "pydicom reads 2,560 files", [sys.executable, "-c", READ_PIXELS, directory / "scan"], None, 2
    )
    for label, mask in {"one ROI": labels > 0, "three ROIs": labels}.items():
        options = [
            "--mask",
            save_image(directory / "mask.nii.gz", mask, affine),
            "--out",
            directory / "result",
        ]
        measure(
            f"`analyze`, {label}", [*DCELIB, "analyze", directory / "scan", *options, "--overwrite"], read_s
        )
    load = "import sys, dcelib; dcelib.load_result(sys.argv[1])"
    measure("`load_result`", [sys.executable, "-c", load, directory / "result"], read_s)
    for name in ("dicom", "bids", "figures", "curves"):
        command = [*DCELIB, "export", directory / "result", "--format", name, "--out", directory / name]
        measure(f"`export`, {name}", command, read_s)


def benchmark_command(directory: Path) -> None:
    """128 x 128 x 20 x 60, as NIfTI."""
    study = tumour_phantom(SEED, shape=(128, 128, 20), frames=60, voxel_mm=(2, 2, 4), artery_radius=4)
    series = save_image(directory / "scan.nii.gz", study.signal, study.affine)
    mask = save_image(directory / "mask.nii.gz", study.tumour, study.affine)
    command, reference_s = (
        [*DCELIB, "analyze", series, "--mask", mask, *PROTOCOL, "--overwrite", "--out"],
        None,
    )
    if released := os.environ.get("DCELIB_RELEASED"):
        environment = os.environ | {"PYTHONPATH": released}
        reference_s = measure("0.1 with its report", [*command, directory / "old"], None, 3, env=environment)
    wall_s = measure("`analyze` with its report", [*command, directory / "new"], reference_s, 3)
    measure("`analyze --no-report`", [*command, directory / "new", "--no-report"], reference_s or wall_s, 3)

    # A file in place of a directory stops even root from writing there.
    package = shutil.copytree(
        Path(bundled.__file__).parent,
        directory / "install/dcelib",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    shutil.copytree(bundled.NOTEBOOKS, directory / "install/notebooks")
    for path in [directory / "home", *(file.with_name("__pycache__") for file in package.rglob("*.py"))]:
        path.touch()
    paths = {"PYTHONPATH": package.parent, "TMPDIR": directory, "HOME": directory / "home"}
    environment = os.environ | {name: str(path) for name, path in paths.items()}
    environment.setdefault("PYTHONPYCACHEPREFIX", str(directory / "bytecode"))  # as an installer compiles it
    environment.pop("XDG_CACHE_HOME", None)
    label = "With its report, from a read-only install and home"
    measure(label, [*command, directory / "new"], reference_s or wall_s, 3, env=environment)


def benchmark_frames(directory: Path) -> None:
    """One 64 x 64 slice of 200 to 10,000 frames."""
    reference_s = None
    for frame_count in (200, 2000, 10_000):
        step_s = 500 / frame_count
        study = tumour_phantom(SEED, shape=(64, 64, 1), frames=frame_count, frame_time=step_s)
        series = save_image(directory / "scan.nii", study.signal, study.affine)
        mask = save_image(directory / "mask.nii", study.tumour, study.affine)
        options = [
            "--mask",
            mask,
            *PROTOCOL[1:],
            f"--frame-time={step_s}",
            "--out",
            directory / str(frame_count),
        ]
        wall_s = measure(
            f"{frame_count:,} frames", [*DCELIB, "analyze", series, *options, "--no-report"], reference_s
        )
        reference_s = reference_s or wall_s


def benchmark_notebooks(directory: Path) -> None:
    """Each notebook through papermill: with its defaults and, where it has a size, ten times larger."""
    large_scan = write_scan(
        tumour_phantom(SEED, shape=(144, 120, 20), voxel_mm=(1.75, 1.75, 2.4)), directory, "scan"
    )
    for path in sorted(bundled.NOTEBOOKS.glob("*.ipynb")):
        command = [sys.executable, "-m", "papermill", path, "executed.ipynb", "-k", "python3"]
        options = {"cwd": directory, "stderr": subprocess.DEVNULL}
        wall_s, number = measure(path.stem, command, **options), path.stem[:2]
        if number in LARGER_REPLICATES or number in ("04", "05"):
            parameters = large_scan if number in ("04", "05") else {"replicates": LARGER_REPLICATES[number]}
            flags = [item for name, value in parameters.items() for item in ("-p", name, value)]
            measure(f"{number}, ten times larger", [*command, *flags], wall_s, **options)


if __name__ == "__main__":
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    for name in sys.argv[1:] or ["dicom", "command", "frames", "notebooks"]:
        print("\n| Run | Seconds | × reference | CPU seconds | Peak GB |\n|---|---|---|---|---|")
        with tempfile.TemporaryDirectory() as temporary_directory:
            globals()[f"benchmark_{name}"](Path(temporary_directory))
