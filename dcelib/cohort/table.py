"""The cohort table: one study a row, all validated before any work starts."""

import hashlib
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd
from pydantic import TypeAdapter, ValidationError

from dcelib.cohort.bids import find_bids_studies
from dcelib.errors import InputError
from dcelib.settings import PATH_SETTINGS, Settings
from dcelib.tables import MISSING_VALUE_TEXTS, normalise, read_table

COHORT_COLUMNS = ("subject", "visit", "settings", "no_report")
# Columns that are only copied to the results. Any other is refused, since it may be a misspelt setting.
NOTE_COLUMN = re.compile(r"(note|comment|remark).*|(group|arm|treatment|site|date|age|sex|weight)(_.*)?")
_IDENTIFIER, _PATH = "(_?(id|no|nr|number|code|label))?", "(_(path|file|filename|folder|directory|dir))?"
# Other headers for a column, as `normalise` spells them. A setting's label in the dashboard is one too.
HEADER_PATTERNS = {
    "subject": f"(subject|patient|participant|case|animal){_IDENTIFIER}|id",
    "visit": f"(visit|session|time_?point){_IDENTIFIER}",
    "series": f"(series|scan|image|dce|dicom){_PATH}|path",
    "mask": f"(tumou?r_)?(mask|roi|segmentation){_PATH}",
    "frame_time": "frame_interval|temporal_resolution",
    "tr_ms": "tr",
    "flip": "fa",
    "haematocrit": "hematocrit|hct",
    "t1": "t10",
}
# For each unit of a setting, the units that may end a header, with their size in it.
_SECONDS = {"s": 1, "sec": 1, "seconds": 1, "ms": 0.001, "msec": 0.001, "min": 60}
UNIT_FACTORS: dict[str, dict[str, float]] = {
    "s": _SECONDS,
    "ms": {unit: 1000 * size for unit, size in _SECONDS.items()},
    "degrees": {"deg": 1, "degree": 1},
    "T": {"tesla": 1},
    "1/s/mM": {"s_mm": 1, "mm_s": 1, "l_mmol_s": 1, "s_1_mm_1": 1, "mm_1_s_1": 1},
    "fraction": {"percent": 0.01},
}
LIST_SETTINGS = ("seed_voxel", "artery_voxel", "vfa_flips", "mask_label")
MAX_LISTED_PROBLEMS = 10

type Columns = dict[str, tuple[str, float]]  # by name: the header, and the factor that converts its unit


@dataclass(frozen=True)
class Row:
    """One study of a cohort.

    Attributes
    ----------
    line : int
        Its line in the table.
    subject, visit : str
    settings : Settings
        With absolute paths.
    report : bool
        Whether the study gets a report of its own.
    notes : tuple of (column, text)
    folder : str
        The name of its result directory, valid and distinct on every file system.
    """

    line: int
    subject: str
    visit: str
    settings: Settings
    report: bool
    notes: tuple[tuple[str, str], ...]
    folder: str

    def describe_missing_input(self) -> str:
        """Return a message about the first input that does not exist, or ""."""
        for name, path in self.settings.paths().items():
            if not path.exists():
                return f"The {name} input {path} was not found. Paths start from the table's directory."
        return ""


def read_cohort(path: str | Path, settings: str | Path | None = None) -> list[Row]:
    """Read and validate the studies of a cohort.

    Parameters
    ----------
    path : path
        A CSV or Excel table, or the root directory of a BIDS dataset.
    settings : path, optional
        A ``settings.yaml`` with the defaults of every study.

    Raises
    ------
    InputError
        Listing the lines to correct.

    Examples
    --------
    >>> _ = Path("studies.csv").write_text("subject,visit,series\\n007,baseline,demo:phantom")
    >>> [(row.subject, row.folder) for row in read_cohort("studies.csv")]
    [('007', '007_baseline')]
    """
    path = Path(path)
    if path.is_dir():
        table, directory = _read_bids_table(path), path
    else:
        heading = f"subject|series|({HEADER_PATTERNS['subject']}|{HEADER_PATTERNS['series']})$"
        table, directory = read_table(path, header_pattern=heading), path.parent
    columns = _resolve_headers(list(table.columns), path)
    if not table.empty and (with_units := _read_unit_row(dict(table.iloc[0]), columns)):
        table, columns = table.iloc[1:], with_units
    if table.empty:
        raise InputError(f"{path} has a header but no studies.")
    defaults = Settings.load(settings) if settings else Settings()
    rows: dict[tuple[str, str], Row] = {}
    problems = []
    for line, cells in table.to_dict("index").items():
        try:
            values = {
                name: _parse_cell(name, cells[header], factor) for name, (header, factor) in columns.items()
            }
            row = _parse_row(line, values, defaults, directory)
            if (duplicate := rows.setdefault((row.subject, row.visit), row)) is not row:
                raise InputError(
                    f"It has the same subject and visit as line {duplicate.line}. Give each its own visit."
                )
        except InputError as error:
            problems.append(f"Line {line}: {error.message}")
    if problems:
        if len(problems) > MAX_LISTED_PROBLEMS:
            problems[MAX_LISTED_PROBLEMS:] = [f"And {len(problems) - MAX_LISTED_PROBLEMS} more."]
        raise InputError("\n".join([f"{path} needs correcting, so nothing was analysed.", *problems]))
    name_counts = Counter(row.folder.lower() for row in rows.values())
    return [
        replace(row, folder=_append_digest(row.folder, row.subject, row.visit))
        if name_counts[row.folder.lower()] > 1
        else row
        for row in rows.values()
    ]


def read_visits(path: str | Path, subject: str | int | None = None) -> dict[str, Settings]:
    """Read one subject's studies, by visit and in the table's order.

    Parameters
    ----------
    path : path
        As for `read_cohort`.
    subject : str or int, optional
        Not needed for a table of one subject.

    Examples
    --------
    >>> _ = Path("studies.csv").write_text("subject,visit,series\\n007,baseline,demo:phantom")
    >>> list(read_visits("studies.csv", "007"))
    ['baseline']
    """
    rows = read_cohort(path)
    subjects = list(dict.fromkeys(row.subject for row in rows))
    matches = subjects if subject is None else [name for name in subjects if name == str(subject)]
    if not matches and isinstance(subject, int):  # papermill turns 007 into 7
        matches = [name for name in subjects if name.lstrip("0") == str(subject)]
    if len(matches) != 1:
        raise InputError(f"Set subject to one of those in {path}: {', '.join(subjects)}.")
    return {row.visit: row.settings for row in rows if row.subject == matches[0]}


def _read_bids_table(root: Path) -> pd.DataFrame:
    table = find_bids_studies(root)
    if (path := root / "participants.tsv").is_file():
        participants = read_table(path, header_pattern="participant_id")
        if "participant_id" in participants:
            participants.index = participants["participant_id"].str.removeprefix("sub-")
            for name in filter(NOTE_COLUMN.fullmatch, participants.columns):
                table[name] = table["subject"].map(dict(participants[name].items())).fillna("")
    return table.set_axis(range(2, len(table) + 2))  # the lines that it would have as a file


def _resolve_headers(headers: list[str], path: Path) -> Columns:
    columns: Columns = {}
    for header in headers:
        name, factor = _identify_column(header)
        if name in columns:
            raise InputError(
                f"The columns {columns[name][0]} and {header} of {path} both give {name}. Keep one."
            )
        columns[name] = header, factor
    if "subject" not in columns or not {"series", "settings"} & columns.keys():
        raise InputError(f"{path} needs the columns subject and series, but has {', '.join(headers)}.")
    try:
        Settings.validate_names(
            name for name in columns if name not in COHORT_COLUMNS and not NOTE_COLUMN.fullmatch(name)
        )
    except InputError as error:
        raise InputError(
            f"{path} has an unknown column. {error} To keep a column of your own, call it note_NAME."
        ) from None
    return columns


def _identify_column(header: str) -> tuple[str, float]:
    if header in Settings.model_fields:
        return header, 1
    for name in ("subject", "visit", *Settings.model_fields):
        spellings, factors = [name, HEADER_PATTERNS.get(name, name)], _get_unit_factors(name)
        if name in Settings.model_fields:
            spellings += [normalise(Settings.get_label(name)), name.removesuffix("_ms").removesuffix("_ml")]
        pattern = f"(?:{'|'.join(spellings)})(?:_(?:in_)?(?P<unit>{'|'.join(factors)}))?"
        if match := re.fullmatch(pattern, header):
            return name, factors.get(match["unit"], 1)
    return header, 1


def _get_unit_factors(name: str) -> dict[str, float]:
    unit = Settings.get_unit(name) if name in Settings.model_fields else ""
    return {normalise(unit): 1.0} | UNIT_FACTORS.get(unit, {}) if unit else {}


def _normalise_unit(text: str) -> str:
    return normalise(text.replace("°", "deg").replace("%", "percent"))


def _read_unit_row(cells: dict[str, str], columns: Columns) -> Columns | None:
    """Return `columns` with the factors of the units in `cells`, or None if that row holds anything else."""
    converted = {}
    for name, (header, factor) in columns.items():
        unit, factors = _normalise_unit(cells[header]), _get_unit_factors(name)
        if unit and unit not in factors:
            return None
        converted[name] = header, factors.get(unit, factor)
    return converted


def _parse_cell(name: str, cell: str, factor: float) -> str:
    """Undo what depends on the table's author: the unit, a decimal comma, or Windows' path separator."""
    if name in Settings.model_fields and name not in LIST_SETTINGS:
        match = re.fullmatch(r"(\d*[.,]?\d+(?:e[-+]?\d+)?) ?(.*)", unicodedata.normalize("NFKC", cell), re.I)
        factors = _get_unit_factors(name)
        if match and (not match[2] or _normalise_unit(match[2]) in factors):
            number, factor = match[1].replace(",", "."), factors.get(_normalise_unit(match[2]), factor)
            if name == "haematocrit" and float(number) > 1:
                factor = 0.01  # a header's "(%)" does not survive `normalise`
            return number if factor == 1 else f"{float(number) * factor:.12g}"
        if factor != 1 and cell.lower() not in MISSING_VALUE_TEXTS:
            raise InputError(f"{name} must be a number, since its header has a unit; got {cell!r}.")
    return cell.replace("\\", "/") if name in (*PATH_SETTINGS, "settings") else cell


def _parse_row(line: int, cells: dict[str, str], defaults: Settings, directory: Path) -> Row:
    subject, visit = cells.pop("subject"), cells.pop("visit", "1")
    if not subject or not visit:
        raise InputError(f"The {'visit' if subject else 'subject'} is blank. Fill it in on every line.")
    notes = tuple((name, cells.pop(name)) for name in list(cells) if NOTE_COLUMN.fullmatch(name))
    values = {
        name: cell
        for name, cell in cells.items()
        if cell.lower() not in MISSING_VALUE_TEXTS
        or (cell.lower() == "none" and name in ("motion", "compartments"))
    }
    try:
        no_report = TypeAdapter(bool).validate_python(values.pop("no_report", False))
    except ValidationError:
        raise InputError(f"no_report must be yes or no; got {cells['no_report']!r}.") from None
    if "settings" in values:
        protocol = Settings.load(directory / values.pop("settings"))
        defaults = defaults.replace(**protocol.model_dump(exclude_defaults=True))
    changes: dict[str, str | list[str]] = dict(values)
    if ";" in values.get("mask", "") and not (directory / values["mask"]).exists():
        changes["mask"] = [item.strip() for item in values["mask"].split(";") if item.strip()]
    settings = defaults.replace(**changes).resolve_paths(directory)
    if settings.series is None:
        raise InputError("The series is blank. Name the scan's file or directory.")
    return Row(line, subject, visit, settings, not no_report, notes, _build_directory_name(subject, visit))


def _build_directory_name(subject: str, visit: str) -> str:
    def convert_to_ascii(text: str) -> str:
        letters = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
        return re.sub(r"\W+", "-", letters).strip("-")[:40]

    name = f"{convert_to_ascii(subject)}_{convert_to_ascii(visit)}"
    return name if name == f"{subject}_{visit}".replace(" ", "-") else _append_digest(name, subject, visit)


def _append_digest(name: str, subject: str, visit: str) -> str:
    return f"{name}-{hashlib.sha256(repr((subject, visit)).encode()).hexdigest()[:8]}"
