"""A cohort run: which studies are pending, and the bookkeeping around them."""

import sys
from pathlib import Path

import pandas as pd

from dcelib import folders
from dcelib._utils.progress import show_progress
from dcelib.cohort import outputs, work
from dcelib.cohort.failure import Failure, describe_failure
from dcelib.cohort.table import Row, read_cohort
from dcelib.errors import InputError

UNFINISHED = Failure("The run stopped before this study was done. Run the same command again.")


def run(
    table: str | Path,
    out: str | Path,
    scheduler: str | None = None,
    workers: int | None = None,
    *,
    settings: str | Path | None = None,
) -> pd.DataFrame:
    """Analyse each study that `out` has no current result for.

    Parameters
    ----------
    table : path
        A CSV or Excel table with one study a row, or the root directory of a BIDS dataset.
    out : path
        The cohort's output directory.
    scheduler : str, optional
        The address of a Dask scheduler whose workers see the same files.
    workers : int, optional
        Without a scheduler, the number of local processes; by default one for each core.
    settings : path, optional
        A ``settings.yaml`` with the defaults of every study.

    Returns
    -------
    pandas.DataFrame
        The content of ``cohort.csv``: one row a study.

    Examples
    --------
    >>> studies = run("studies.csv", "results")  # doctest: +SKIP
    >>> studies["status"].value_counts()  # doctest: +SKIP
    """
    if scheduler and workers:
        raise InputError("A scheduler has its own workers. Give only one of the two.", "scheduler", "workers")
    rows, output_directory = read_cohort(table, settings), Path(out).resolve()
    missing = [row.describe_missing_input() for row in rows]
    if all(missing):
        raise InputError(f"No study in {table} can be analysed. Line {rows[0].line}: {missing[0]}")
    outcomes: dict[Row, work.Outcome] = dict.fromkeys(rows, UNFINISHED)

    def record_outcome(row: Row, outcome: work.Outcome) -> None:
        outcomes[row] = outcome
        if isinstance(outcome, Failure):
            study = f"{row.subject}, visit {row.visit} (line {row.line})"
            _print_message(f"Failed: {study}. {outcome.details or outcome.reason}")

    with outputs.lock_directory(output_directory, Path(table)):
        folders.remove_stale_directories(output_directory)
        pending = []
        for row in show_progress(rows, "Checking inputs", unit="study"):
            try:
                job = work.create_job(row, output_directory)
                if summary := work.read_current_summary(job):
                    record_outcome(row, summary)
                else:
                    work.check_replaceable(job)
                    pending.append(job)
            except (InputError, OSError) as error:
                record_outcome(row, describe_failure(error, row.settings, output_directory))
        if skipped_count := sum(not isinstance(outcome, Failure) for outcome in outcomes.values()):
            _print_message(f"Skipped {skipped_count} of {len(rows)} studies, whose results are up to date.")

        # Written first too, so that a run that is killed leaves no stale "ok".
        studies = outputs.write_cohort(output_directory, outcomes)
        if pending:
            from dcelib.cohort import cluster  # Dask is slow to import

            try:
                cluster.run_jobs(pending, record_outcome, scheduler, workers)
            finally:
                folders.remove_stale_directories(output_directory)
                studies = outputs.write_cohort(output_directory, outcomes)
    return studies


def _print_message(message: str) -> None:
    """Print over a terminal's progress bar, which is redrawn at its next update."""
    print("\r\033[K" * sys.stderr.isatty() + message, file=sys.stderr)
