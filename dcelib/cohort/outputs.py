"""What a cohort writes beside its studies' directories: `cohort.csv`, `rois.csv` and the report."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from filelock import FileLock, Timeout

from dcelib import folders, longitudinal
from dcelib.cohort.failure import Failure
from dcelib.cohort.table import Row
from dcelib.cohort.work import Outcome
from dcelib.errors import Diagnostic, InputError
from dcelib.results.tables import ROI_COLUMNS, flatten_roi_summary
from dcelib.tables import write_table

MARKER_NAME, LOCK_NAME = ".dcelib-cohort", ".dcelib-cohort.lock"
OUTPUT_NAMES = "cohort.csv", "rois.csv", "report.html"
# An outlier is this many robust SDs from the cohort's median (Iglewicz and Hoaglin's modified z-score), and
# at least this many times above or below it.
OUTLIER_SDS, OUTLIER_RATIO, MIN_STUDIES_FOR_OUTLIERS = 3.5, 2.0, 5
SD_PER_MAD = 1.4826


@contextmanager
def lock_directory(directory: Path, table: Path) -> Iterator[None]:
    """Hold `directory` for one cohort run, unless another holds it or a user's file would be lost."""
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory} is a file. Choose another output directory.", "out")
    for path in (directory / name for name in OUTPUT_NAMES):
        if path.exists() and (path.samefile(table) or not (directory / MARKER_NAME).exists()):
            raise InputError(
                f"The cohort would overwrite {path}, which is not its own. Choose another output directory.",
                "out",
            )
    with ExitStack() as stack:
        with folders.explain_write_errors(directory):
            directory.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(FileLock(directory / LOCK_NAME, blocking=False))
            except Timeout:
                raise InputError(
                    f"Another cohort run is writing to {directory}. Wait for it to end, or choose another "
                    "output directory.",
                    "out",
                ) from None
            (directory / MARKER_NAME).touch()
        # Without a manifest, as after format 1, edits cannot be detected, and `write_cohort` keeps a backup.
        has_manifest = (directory / folders.FILE_MANIFEST_NAME).exists()
        if has_manifest and (names := folders.find_modified_files(directory, OUTPUT_NAMES)):
            raise InputError(
                f"The cohort would overwrite your changes to {', '.join(names)} in {directory}. Rename or "
                "move what you want to keep, and run the command again."
            )
        yield


def write_cohort(directory: Path, outcomes: Mapping[Row, Outcome]) -> pd.DataFrame:
    """Write the tables and the report, each atomically, and return the table of studies."""
    summaries = {row: outcome for row, outcome in outcomes.items() if not isinstance(outcome, Failure)}
    comparisons = compare_studies(summaries)
    diagnostics = {
        row: [*(Diagnostic(**entry) for entry in summary["diagnostics"]), *comparisons[row]]
        for row, summary in summaries.items()
    }
    records = [_build_record(row, outcome, diagnostics.get(row, [])) for row, outcome in outcomes.items()]
    studies = pd.DataFrame(records).astype(dict.fromkeys(["compartments", "voxels", "roi_count"], "Int64"))
    studies = studies[sorted(studies, key=lambda name: name in ("diagnostic_codes", "doubts"))]
    with folders.replace_files(directory, OUTPUT_NAMES) as (study_table, roi_table, report):
        write_table(studies, study_table)
        write_table(_build_roi_table(summaries), roi_table)
        report.write_bytes(_render_report(studies, records, summaries, diagnostics))
    return studies


def select_studies(studies: pd.DataFrame, *codes: str, exclude: bool = False) -> pd.DataFrame:
    """Filter a cohort's table by diagnostic code.

    Parameters
    ----------
    studies : pandas.DataFrame
        What `run` returns, or ``cohort.csv``.
    *codes : str
        A study matches if it has any of these.
    exclude : bool
        Return the studies that do not match.

    Examples
    --------
    >>> studies = pd.DataFrame({"subject": ["a", "b"], "diagnostic_codes": ["no_roi", ""]})
    >>> list(select_studies(studies, "no_roi", exclude=True)["subject"])
    ['b']
    """
    cells = studies["diagnostic_codes"].fillna("").astype(str)
    return studies.loc[np.array([set(codes).isdisjoint(cell.split()) == exclude for cell in cells], bool)]


def compare_studies(summaries: Mapping[Row, longitudinal.Summary]) -> dict[Row, list[Diagnostic]]:
    """Return the ways in which each study differs from the rest of the cohort."""
    diagnostics: dict[Row, list[Diagnostic]] = {row: [] for row in summaries}
    aspects = {row: longitudinal.describe_method(summary) for row, summary in summaries.items()}
    counts: dict[str, Counter] = defaultdict(Counter)
    for study_aspects in aspects.values():
        for name, value in study_aspects.items():
            counts[name][value] += 1
    for row, study_aspects in aspects.items():
        for name, value in study_aspects.items():
            commonest, count = counts[name].most_common(1)[0]
            if value != commonest:
                message = (
                    f"The {name} is unusual: {value} here, and {commonest} in {count} of {len(aspects)}. "
                    "Compare this study with the others with care, or set it alike for all."
                )
                diagnostics[row].append(Diagnostic("differs_from_cohort", message))
    medians = {
        row: median
        for row, summary in summaries.items()
        if (median := summary["voxels"]["maps"].get("ktrans", {}).get("median")) is not None
    }
    if len(medians) >= MIN_STUDIES_FOR_OUTLIERS:
        log_medians = np.log(np.maximum(list(medians.values()), 1e-6))
        offsets = log_medians - np.median(log_medians)
        limit = max(OUTLIER_SDS * SD_PER_MAD * np.median(abs(offsets)), np.log(OUTLIER_RATIO))
        for row, offset in zip(medians, offsets):
            if abs(offset) > limit:
                message = (
                    f"Its median Ktrans is {np.exp(offset):.3g} times the cohort's. Unless the tumour "
                    "explains that, check its input function, T1 and mask."
                )
                diagnostics[row].append(Diagnostic("ktrans_outlier", message, ("aif", "t1", "mask")))
    return diagnostics


def _build_record(row: Row, outcome: Outcome, diagnostics: list[Diagnostic]) -> dict[str, Any]:
    record: dict[str, Any] = {"subject": row.subject, "visit": row.visit, **dict(row.notes)}
    summary: dict[str, Any] = {} if isinstance(outcome, Failure) else outcome

    def get_entry(section: str, key: str) -> Any:
        return (summary.get(section) or {}).get(key)

    record |= {
        "status": "ok" if summary else "failed",
        "reason": outcome.reason if isinstance(outcome, Failure) else "",
        "folder": row.folder if summary else None,
        "aif_source": get_entry("aif", "source"),
        "motion": get_entry("motion", "method"),
        "max_displacement_mm": get_entry("motion", "max_displacement_mm"),
        "compartments": get_entry("compartments", "count"),
        "voxels": get_entry("voxels", "in_region"),
        "roi_count": len(summary["rois"]) if summary else None,
        "diagnostic_codes": " ".join(dict.fromkeys(diagnostic.code for diagnostic in diagnostics)),
        "doubts": " ".join(item.message for item in diagnostics if item.severity != "info"),
    }
    for entry in longitudinal.quantities(summary) if summary else []:
        record[entry["quantity"]] = entry["value"]
        if entry["part"] != longitudinal.MEDIAN and entry["parameter"] != "volume":
            record |= {f"{entry['quantity']}_{end}": entry[end] for end in ("low", "high")}
    return record


def _build_roi_table(summaries: Mapping[Row, longitudinal.Summary]) -> pd.DataFrame:
    records = [
        {"subject": row.subject, "visit": row.visit, **dict(row.notes), **flatten_roi_summary(roi)}
        for row, summary in summaries.items()
        for roi in summary["rois"]
    ]
    return pd.DataFrame(
        records, columns=None if records else ["subject", "visit", *ROI_COLUMNS], dtype=object
    )


def _render_report(
    studies: pd.DataFrame,
    records: list[dict[str, Any]],
    summaries: Mapping[Row, longitudinal.Summary],
    diagnostics: Mapping[Row, list[Diagnostic]],
) -> bytes:
    from dcelib.figures.agreement import plot_cohort
    from dcelib.report.page import render_page

    has_ktrans = any("ktrans" in summary["voxels"]["maps"] for summary in summaries.values())
    return render_page(
        "cohort.html",
        studies=records,
        figure=plot_cohort(studies[studies["status"] == "ok"]) if has_ktrans else None,
        pages={row.folder: "report.html" if row.report else "summary.json" for row in summaries},
        diagnostics={row.folder: items for row, items in diagnostics.items()},
        code_counts=Counter(code for record in records for code in record["diagnostic_codes"].split()),
        credits=sorted({summary["credit"] for summary in summaries.values()} - {"", None}),
    )
