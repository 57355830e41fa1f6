"""Chooses an export's writer, and gives it a directory."""

from importlib import import_module
from inspect import signature
from pathlib import Path
from typing import Any

from dcelib import folders
from dcelib._utils.validation import validate_choice
from dcelib.errors import InputError
from dcelib.results import ResultSource, load_result
from dcelib.settings import EXPORT_FORMATS


def export_result(
    result: ResultSource | str | Path,
    format: str,
    output_directory: str | Path,
    *,
    overwrite: bool = False,
    **options: Any,
) -> Path:
    """Export a result to a new directory, which appears atomically.

    Parameters
    ----------
    result
        A `Result`, an `Analysis` or a result directory. For "bids", also a cohort's directory.
    format
        "dicom", "bids", "figures" or "curves".
    output_directory
        It must be absent or empty, or with `overwrite` hold an unchanged earlier export.
    **options
        For "dicom": `source`, the scan's path where it has moved. For "bids": `subject` and `session`.
        For "figures": `maps` (names), `slices` (indices from 0) and `limits` ({name: (low, high)}).

    Examples
    --------
    >>> export_result(dcelib.Analysis(series="demo:phantom"), "figures", "paper", maps=["ktrans"]).name
    'paper'
    """
    validate_choice("format", format, EXPORT_FORMATS)
    writer = import_module(f"dcelib.writers.{format}")  # highdicom and matplotlib are slow to import
    if unknown := sorted(options.keys() - signature(writer.write_export).parameters.keys()):
        raise InputError(f"The {format} export has no option {', '.join(unknown)}.")
    inputs = [Path(result)] if isinstance(result, str | Path) else []
    with folders.create_directory_atomically(Path(output_directory), overwrite, inputs) as staging_directory:
        if not isinstance(result, str | Path):
            writer.write_export(result.result, staging_directory, **options)
        elif format == "bids" and (Path(result) / "cohort.csv").is_file():
            writer.write_cohort(Path(result), staging_directory)
        else:
            writer.write_export(load_result(result), staging_directory, **options)
    return Path(output_directory)
