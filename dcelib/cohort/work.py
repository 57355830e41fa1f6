"""One study's job: whether it is needed, and what a worker does for it."""

import hashlib
import json
import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dcelib import __version__, folders, readers
from dcelib.cohort.failure import Failure, describe_failure
from dcelib.cohort.table import Row
from dcelib.errors import InputError

STAMP_NAME = ".inputs.json"  # marks a result as the cohort's, and holds the fingerprint of its inputs
# A worker's peak memory, with a margin; benchmarks/cohort.py measures both terms.
BASE_MEMORY_BYTES, BYTES_PER_SAMPLE = 500_000_000, 16
STORED_BYTES_PER_SAMPLE, COMPRESSION_RATIO = 2, 3  # assumed for formats whose header is not read here

type Outcome = dict[str, Any] | Failure  # a study's summary, or why it has none


@dataclass(frozen=True)
class Job:
    """A study to analyse into `directory`, with the estimated peak memory of doing so."""

    row: Row
    directory: Path
    version: str
    fingerprint: str
    memory_bytes: int


def create_job(row: Row, output_directory: Path) -> Job:
    """Fingerprint the inputs now, so that a file that changes during the run is analysed again next time."""
    if message := row.describe_missing_input():
        raise InputError(message)
    inputs = {name: readers.list_input_files(path) for name, path in row.settings.paths().items()}
    contents = [(list(map(str, files)), folders.compute_checksum(*files)) for files in inputs.values()]
    description = json.dumps([__version__, row.report, dict(row.settings), contents])
    return Job(
        row,
        output_directory / row.folder,
        __version__,
        hashlib.sha256(description.encode()).hexdigest(),
        BASE_MEMORY_BYTES + BYTES_PER_SAMPLE * sum(map(_estimate_sample_count, inputs.get("series", []))),
    )


def read_current_summary(job: Job) -> dict[str, Any] | None:
    """Return the summary of a complete result of the same inputs, settings and version, if there is one."""
    with suppress(OSError, ValueError, KeyError):
        manifest = folders.read_manifest(job.directory) or {}
        if (
            json.loads((job.directory / STAMP_NAME).read_bytes())["fingerprint"] == job.fingerprint
            and all((job.directory / name).stat().st_size for name in manifest)
            # The cohort's tables are built from the summary. The user may annotate any other file.
            and folders.compute_checksum(job.directory / "summary.json") == manifest["summary.json"]
        ):
            return json.loads((job.directory / "summary.json").read_bytes())
    return None


def check_replaceable(job: Job) -> None:
    """Raise `InputError` unless the job's directory is free, or holds an unedited result of the cohort."""
    if not _is_cohort_result(job) and (job.directory / "summary.json").exists():
        raise InputError(f"{job.directory} holds a result that the cohort did not write. Move or rename it.")
    folders.check_free(job.directory, _is_cohort_result(job), job.row.settings.paths().values())


def run_job(job: Job) -> Outcome:
    """Write the job's result directory atomically. It runs on a worker."""
    from threadpoolctl import threadpool_limits

    from dcelib.pipeline.analysis import Analysis
    from dcelib.pipeline.result_notebook import write_notebook

    if job.version != __version__:
        return Failure(
            f"The worker has dcelib {__version__}, not {job.version}. Install one version everywhere."
        )
    if not job.directory.parent.is_dir():
        return Failure(
            "The worker cannot see the output directory. Workers need shared storage at the same paths."
        )
    settings = job.row.settings
    try:
        # A worker can die after publishing its result and before reporting it.
        if summary := read_current_summary(job):
            return summary
        with (
            threadpool_limits(1),
            folders.create_directory_atomically(
                job.directory, _is_cohort_result(job), settings.paths().values()
            ) as staging_directory,
        ):
            Analysis(settings).write_outputs(staging_directory, job.row.report)
            write_notebook(staging_directory)
            (staging_directory / STAMP_NAME).write_text(json.dumps({"fingerprint": job.fingerprint}))
            return json.loads((staging_directory / "summary.json").read_bytes())
    except Exception as error:  # a defect that one scan triggers must not stop the others
        return describe_failure(error, settings, job.directory.parent)


def _is_cohort_result(job: Job) -> bool:
    return (job.directory / STAMP_NAME).exists()


def _estimate_sample_count(file: Path) -> int:
    name = file.name.lower()
    if name.endswith((".nii", ".nii.gz")):
        import nibabel as nib

        with suppress(Exception):  # the analysis reports an unreadable file
            return math.prod(nib.load(file).shape)  # type: ignore[attr-defined]
    ratio = COMPRESSION_RATIO if name.endswith((".gz", ".zip", ".nrrd", ".mha", ".zraw")) else 1
    return ratio * file.stat().st_size // STORED_BYTES_PER_SAMPLE
