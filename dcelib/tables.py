"""Tables as people and spreadsheets save them: CSV with any separator, and Excel."""

from __future__ import annotations

import csv
import datetime
import io
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dcelib._utils.files import read_small_file, translate_read_errors
from dcelib.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["is_table", "read_table", "write_table"]

EXCEL_SUFFIXES = (".xlsx", ".xlsm")
UNSUPPORTED_SUFFIXES = (".xls", ".ods")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".dat", *EXCEL_SUFFIXES, *UNSUPPORTED_SUFFIXES)
MAX_ROWS, MAX_COLUMNS = 200_000, 10_000
NUMBER = re.compile(r"[-+−]?[.,]?\d[\d.,:]*(e[-+]?\d+)?", re.IGNORECASE)
DATE_TIME = re.compile(r"(\d{4}-\d\d-\d\d[T ])?\d\d?:\d\d[\d:.,]*(Z|[-+][\d:]+| ?[AP]M)?", re.IGNORECASE)
# By decimal mark: a number that may have the other mark between its groups of digits.
NUMBER_FORMATS = {
    mark: re.compile(
        rf"[-+]?((\d+|[1-9]\d{{0,2}}([{other}]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d{{1,3}})?"
    )
    for mark, other in (".,", ",.")
}
COMMENT = re.compile(r"#(?!N/A$|[A-Z/0]+[!?]$)")  # but not a spreadsheet's error value
FORMULA = r"\s*[-=+@\t\r]"
MISSING_VALUE_TEXTS = {"", "na", "n/a", "nan", "#n/a", "null", "none", "-"}

type Rows = dict[int, list[str]]  # by line number


def is_table(path: str | Path) -> bool:
    """Return whether the name is that of a table, as opposed to an image.

    Examples
    --------
    >>> is_table("times.xlsx"), is_table("scan.nii")
    (True, False)
    """
    return Path(path).suffix.lower() in TABLE_SUFFIXES


def normalise(header: str) -> str:
    """Return `header` in lower case with underscores: "Plasma (µM)" becomes "plasma_um"."""
    return re.sub(r"[\W_]+", "_", unicodedata.normalize("NFKC", header).lower().replace("μ", "u")).strip("_")


def read_table(path: str | Path, header_pattern: str = "", *, exact_text: bool = True) -> pd.DataFrame:
    """Read a table as text.

    Parameters
    ----------
    path
        A CSV, text or .xlsx file.
    header_pattern
        A pattern for the start of one column's name, which tells the header from titles above it.
    exact_text
        Refuse a file whose letters depend on an unknown code page. Pass False if only numbers are used.

    Returns
    -------
    DataFrame
        Strings, "" where blank, with normalised headers and the file's line numbers as the index. A table
        that starts with numbers gets the headers column_1, column_2 and so on.

    Examples
    --------
    >>> _ = Path("table.csv").write_text("My trial\\n\\nSubject;Dose (mmol/kg)\\n007;0,1")
    >>> read_table("table.csv", "subject").to_dict("records")
    [{'subject': '007', 'dose_mmol_kg': '0,1'}]
    """
    import pandas as pd

    path = Path(path)
    if path.suffix.lower() in UNSUPPORTED_SUFFIXES:
        raise InputError(f"{path} is in a format that is not supported. Save it as .xlsx or CSV.")
    if path.suffix.lower() in EXCEL_SUFFIXES:
        rows, separator = _read_excel_rows(path, header_pattern), ""
    else:
        rows, separator = _split_text(path, _read_text(path, exact_text))
    if not rows:
        raise InputError(f"{path} is empty. Is it the right file?")
    if len(rows) > MAX_ROWS or max(map(len, rows.values())) > MAX_COLUMNS:
        raise InputError(f"{path} is beyond the limit of {MAX_ROWS:,} rows and {MAX_COLUMNS:,} columns.")
    start = _find_header_line(rows, header_pattern)
    header = [] if _is_numeric_row(rows[start]) else rows[start]
    body = {
        line: row
        for line, row in rows.items()
        if line >= start and row != header and not (COMMENT.match(row[0]) and not any(row[1:]))
    }
    for line, row in body.items():
        if header and len(row) > len(header):
            raise InputError(
                f"Line {line} of {path} has more cells than the header. Name each column, and put quotes "
                "around values that hold the separator."
            )
    width = max(map(len, [header, *body.values()]))
    names = [normalise(cell) for cell in header] + [""] * (width - len(header))
    table = pd.DataFrame(
        [row + [""] * (width - len(row)) for row in body.values()], list(body), names, object
    )
    table.columns = [name or f"column_{number}" for number, name in enumerate(names, 1)]
    table = table.loc[:, (table != "").any().to_numpy() | np.array(names, bool)]
    if table.columns.has_duplicates:
        raise InputError(
            f"{path} has two columns named {table.columns[table.columns.duplicated()][0]}. Keep one."
        )
    table.attrs["separator"] = separator
    return table


def _read_text(path: Path, exact_text: bool) -> str:
    from charset_normalizer import from_bytes

    content = read_small_file(path)
    matches = list(from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1))
    text = str(matches[0]) if matches else ""
    if "\0" in text or (not matches and b"\0" in content):
        raise InputError(f"{path} is not a table in a supported format. Save it as CSV or .xlsx.")
    # A file does not state its code page. Western and Central European ones agree on letters such as é
    # and ü, and other scripts appear as runs of accented letters.
    is_ambiguous = not matches or (
        exact_text
        and matches[0].encoding == "cp1252"
        and (text != content.decode("cp1250", "replace") or re.search(r"[À-ÿ]{3}", text))
    )
    if is_ambiguous:
        raise InputError(
            f"{path} is not in UTF-8, and its letters depend on an encoding that it does not state, such as "
            'cp1250, cp1251, cp1252 or GBK. Save it as "CSV UTF-8" or as .xlsx.'
        )
    return text


def _clean_rows(rows: Iterable[tuple[int, Iterable[str]]]) -> Rows:
    """Return the non-empty rows without padding, trailing blanks or the apostrophe that escapes a formula."""
    cleaned = {}
    for line, cells in rows:
        row = [
            re.sub(f"^'(?={FORMULA})", "", unicodedata.normalize("NFC", cell).replace("\xa0", " ").strip())
            for cell in cells
        ]
        while row and not row[-1]:
            row.pop()
        if row:
            cleaned[line] = row
    return cleaned


def _is_numeric_row(row: list[str]) -> bool:
    return all(NUMBER.fullmatch(cell) or DATE_TIME.fullmatch(cell) for cell in row if cell)


def _find_header_line(rows: Rows, header_pattern: str) -> int:
    def rank(line: int) -> tuple[bool, int, int]:
        has_match = bool(header_pattern) and any(
            re.match(header_pattern, normalise(cell)) for cell in rows[line]
        )
        return has_match, sum(map(bool, rows[line])), line if len(rows[line]) == 1 else -line

    top = list(rows)[:50]
    first_numeric = next((line for line in top if _is_numeric_row(rows[line])), top[-1] + 1)
    best = max([line for line in top if line < first_numeric] or top[:1], key=rank)
    is_title = first_numeric in rows and not rank(best)[0] and len(rows[best]) < len(rows[first_numeric])
    return first_numeric if is_title else best


def _split_text(path: Path, text: str) -> tuple[Rows, str]:
    """Return the rows of `text` and their separator."""

    def split(separator: str) -> list[tuple[int, list[str]]]:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
        with translate_read_errors(path, "a table"):
            return [(reader.line_num, row) for row in reader]

    def count_equal_rows(separator: str) -> int:
        return max(Counter(len(row) for _, row in split(separator) if len(row) > 1).values(), default=0)

    lines = _clean_rows((number, [line]) for number, line in enumerate(re.split(r"\r\n?|\n", text), 1))
    words = _clean_rows((number, line.lstrip("#").split()) for number, (line,) in lines.items())
    spaced_count = sum(
        len(row) > 1 and _is_numeric_row(row) and not row[0].endswith(",") for row in words.values()
    )
    if 2 * spaced_count >= len(words) and not re.search("[\t;|]", text):
        return words, " "
    separator = max("\t;|,", key=count_equal_rows)  # commas come last, because they also mark decimals
    rows = _clean_rows(split(separator))
    split_lines = [lines.get(line, [""])[0] for line, row in rows.items() if len(row) > 1]
    if split_lines and all(re.fullmatch(r"-?[\d:]+,\d+", line) for line in split_lines):
        return lines, " "
    return rows, separator


def _read_excel_rows(path: Path, header_pattern: str) -> Rows:
    """Return the first sheet that has `header_pattern`, or else the longest."""
    from openpyxl import load_workbook

    def format_cell(cell: Any) -> str:
        if isinstance(cell.value, int) and re.fullmatch("0+", cell.number_format):
            return str(cell.value).zfill(len(cell.number_format))
        if isinstance(cell.value, datetime.time) and re.fullmatch("hh?:mm", cell.number_format):
            return cell.value.strftime("%H:%M")  # as typed: Excel takes minutes and seconds for hours
        return "" if cell.value is None else str(cell.value)

    sheets = []
    content = io.BytesIO(read_small_file(path))
    with translate_read_errors(path, "an Excel workbook"), warnings.catch_warnings(action="ignore"):
        for sheet in load_workbook(content, read_only=True, data_only=True):
            sheet.reset_dimensions()  # some programs write a wrong size
            rows = _clean_rows(
                enumerate((map(format_cell, row) for row in islice(sheet.rows, MAX_ROWS + 1)), 1)
            )
            if rows and any(
                re.match(header_pattern, normalise(cell))
                for cell in rows[_find_header_line(rows, header_pattern)]
            ):
                return rows
            sheets.append(rows)
    return max(sheets, key=len, default={})


def _strip_number(cell: str) -> str:
    """Return `cell` without a percent sign, and without spaces or apostrophes between groups of digits."""
    return re.sub(r"(?<=\d)[\s'’](?=\d{3}(?!\d))|\s*%$", "", cell).replace("−", "-")


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number with either decimal mark."""
    return any(pattern.fullmatch(_strip_number(cell)) for pattern in NUMBER_FORMATS.values())


def _find_decimal_marks(cells: Iterable[str]) -> set[str]:
    """Return the marks that some cell can only be read with, as 0.5 can and 1.500 cannot."""
    readings = (
        [mark for mark, pattern in NUMBER_FORMATS.items() if pattern.fullmatch(cell)] for cell in cells
    )
    return {marks[0] for marks in readings if len(marks) == 1}


def _infer_decimal_mark(table: pd.DataFrame, cells: list[str]) -> str:
    """Return the decimal mark of a column whose own `cells` allow both, or "" if nothing decides it."""
    separator = table.attrs.get("separator", ",")
    ambiguous = [cell for cell in cells if re.fullmatch(r"[-+]?\d+[.,]\d{3}", cell)]
    if not ambiguous:
        return "."
    mark = ambiguous[0][-4]
    if mark == "." and separator in ("", ","):
        return mark
    integers = [abs(float(cell)) for cell in cells if re.fullmatch(r"[-+]?0*[1-9]\d*", cell)]
    marks = _find_decimal_marks(map(_strip_number, table.to_numpy().ravel()))
    # Quoted commas in a comma-separated file follow each column's own format.
    if len(marks) == 1 and not (integers and separator == ","):
        return marks.pop()
    # The two readings differ by a factor of 1000, so the column's integers tell which one fits.
    if integers and (mark == "," or separator == ";"):
        decimals = [abs(float(cell.replace(",", "."))) for cell in ambiguous]
        is_grouping = np.median(integers) > np.sqrt(1000) * np.median(decimals)
        return ".,".replace(mark, "") if is_grouping else mark
    return mark if mark == "." or separator in (";", " ") else ""


def parse_numbers(table: pd.DataFrame, column: str, path: str | Path, *, blanks: bool = False) -> np.ndarray:
    """Return a column of `read_table` as floats, whatever its decimal mark. With `blanks`, those are NaN.

    A percent sign is a unit, so "12%" is 12. `path` is for errors.
    """
    cells = [_strip_number(cell) for cell in table[column]]
    marks = sorted(_find_decimal_marks(cells), reverse=True) or [_infer_decimal_mark(table, cells)]
    values = []
    for line, cell, text in zip(table.index, cells, table[column]):
        if blanks and cell.lower() in MISSING_VALUE_TEXTS:
            values.append(np.nan)
            continue
        if marks == [""] and is_number(cell) and "," in cell:
            raise InputError(
                f"Line {line} of {path}: the comma in {column} {text!r} may mark decimals or thousands. "
                "Write numbers with a decimal point and without thousands separators."
            )
        # In a column that mixes both marks, each one is a decimal mark wherever it can be.
        candidates = [mark or "." for mark in marks]
        candidates.sort(key=lambda mark: mark not in cell)
        mark = next((mark for mark in candidates if NUMBER_FORMATS[mark].fullmatch(cell)), None)
        if mark is None:
            found = repr(text[:40]) if text else "blank"
            raise InputError(
                f"Line {line} of {path}: {column} is {found}, not a number. Correct or remove it."
            )
        values.append(float(cell.replace(".,".replace(mark, ""), "").replace(",", ".")))
    return np.array(values)


def write_table(
    table: pd.DataFrame | Mapping[str, Iterable[Any]],
    path: str | Path,
    delimiter: str = ",",
    missing: str = "",
) -> None:
    """Write a table in which no text can run as a spreadsheet formula.

    Parameters
    ----------
    table
        A DataFrame, whose index is omitted, or columns by name.
    path, delimiter, missing
        The file, its separator and the text for a missing value.

    Examples
    --------
    >>> write_table({"subject": ["=1+1"]}, "table.csv")
    >>> Path("table.csv").read_text().split()
    ['subject', "'=1+1"]
    """

    def format_cell(value: Any) -> str:
        if isinstance(value, str):
            return f"'{value}" if re.match(FORMULA, value) and not NUMBER.fullmatch(value) else value
        return missing if (text := str(value)) in ("None", "nan", "<NA>", "NaT") else text

    names, columns = zip(*table.items())
    with Path(path).open("w", encoding="utf-8", errors="replace", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(
            map(format_cell, row) for row in [names, *zip(*columns)]
        )
