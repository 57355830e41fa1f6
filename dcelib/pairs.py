"""Tables of paired scans in, and tables of their repeatability out."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dcelib.errors import InputError
from dcelib.longitudinal import find_corresponding_tissues
from dcelib.repeatability import (
    MIN_PAIR_COUNT,
    Estimate,
    HypothesisTest,
    Repeatability,
    Scale,
    Threshold,
    qualify_quantity,
    repeatability,
)
from dcelib.tables import MISSING_VALUE_TEXTS, is_number, normalise, parse_numbers, read_table

__all__ = ["assess", "overview", "read_pairs", "statistics", "thresholds"]

type Pairs = dict[str, np.ndarray]  # by quantity: (2, subjects), NaN where a scan has no value

SCANS = {"1": 0, "2": 1, "first": 0, "second": 1, "test": 0, "retest": 1}
SCAN_IN_HEADER = re.compile(
    rf"(?:^|_|(?<=[a-z])(?=\d))(?:(?:scan|visit)_?)?({'|'.join(SCANS)})(?:_scan)?(?=_|$)"
)
NON_QUANTITY_COLUMN = re.compile(
    r"subject|visit|folder|compartments|roi|roi_count|name|label|max_displacement_mm"
    r"|note.*|date.*|.*_(low|high)"
)
TISSUE = r"fast|medium|slow|tissue(?:_\d)?"
TISSUE_COLUMN = re.compile(rf"(?:ktrans|kep|fraction)_({TISSUE})(?:_per_min)?")
# A cohort's rois.csv has dozens of numeric columns; these are assessed unless others are named.
DEFAULT_ROI_COLUMN = re.compile(rf"volume_ml|(?:ktrans|kep|ve|vp|fp|ps)_(?:median|{TISSUE})(?:_per_min)?")
STATISTICS = {
    "shapiro": "Shapiro-Wilk W of the differences",
    "kendall": "Kendall's tau, error against mean",
    "wilcoxon": "Wilcoxon signed-rank T",
    "mean_difference": "Mean difference",
    "lower_limit": "Lower limit of agreement",
    "upper_limit": "Upper limit of agreement",
    "rms_difference": "Root mean squared difference",
    "within_sd": "Within-subject SD",
    "coefficient": "Repeatability coefficient",
    "within_cv": "Within-subject CV",
    "between_within_ratio": "Variance ratio, between / within subjects",
    "scan_variance_ratio": "Variance ratio, second / first scan",
    "icc": "ICC(1,1)",
}


def read_pairs(
    path: str | Path,
    quantities: Sequence[str] | None = None,
    visits: Sequence[Any] | None = None,
    note: Callable[[str], None] = print,
) -> Pairs:
    """Read a table with a row for each scan (subject, visit, numbers) or subject (ktrans_1, ktrans_2).

    Where a scan has several rows, the column `roi` or `name` tells their ROIs apart, and each quantity is
    named as in "liver: volume_ml". A compartment is paired only where it corresponds between the two scans.

    Parameters
    ----------
    path
        A CSV or Excel table.
    quantities
        The columns to read; by default all that hold enough pairs.
    visits
        The labels of the two scans, where a subject has more.
    note
        Called with a message for data that are left out.

    Returns
    -------
    dict of ndarray
        By quantity: (2, subjects), NaN where a scan has no value.

    Examples
    --------
    >>> _ = Path("retest.csv").write_text("ktrans_1,ktrans_2\\n0.10,0.11\\n0.21,0.20\\n0.39,0.41")
    >>> read_pairs("retest.csv")["ktrans"].shape
    (2, 3)
    """
    table = read_table(path, header_pattern="subject")
    columns = [
        name for name in table if not NON_QUANTITY_COLUMN.fullmatch(name) and _is_numeric_column(table[name])
    ]
    values = pd.DataFrame(
        {name: parse_numbers(table, name, path, blanks=True) for name in columns}, table.index
    )
    # Numbers with a unit in each cell would otherwise pass for text in silence.
    excluded = [name for name in table if name not in columns and not NON_QUANTITY_COLUMN.fullmatch(name)]
    if with_units := [name for name in excluded if table[name].str.match(r"[-+<>]?\d*[.,]\d").any()]:
        note(f"These columns hold text beside their numbers, and are left out: {', '.join(with_units)}.")
    if {"subject", "visit"} <= set(table):
        by_roi = {
            roi: _pair_rows(rows, values, _find_paired_lines(rows, visits, path), roi, note)
            for roi, rows in _split_rois(table).items()
        }
    else:
        by_roi = {"": _pair_columns(values)}
    usable = {
        (roi, name): pair
        for roi, pairs in by_roi.items()
        for name, pair in pairs.items()
        if np.isfinite(pair).all(axis=0).sum() >= MIN_PAIR_COUNT
    }
    if not usable or "series" in table:
        raise InputError(
            f"{path} does not hold two scans' results for at least {MIN_PAIR_COUNT} subjects. It needs the "
            "columns subject, visit and a number, as in the cohort.csv that `dcelib cohort` writes, or "
            "pairs such as ktrans_1 and ktrans_2."
        )
    names = list(dict.fromkeys(name for _, name in usable))
    defaults = list(filter(DEFAULT_ROI_COLUMN.fullmatch, names)) if "good_fit_fraction" in table else names
    selected = [normalise(name) for name in _parse_list(quantities or defaults or names)]
    if unknown := [name for name in selected if name not in names]:
        raise InputError(f"{path} has too few pairs of {unknown[0]}. Choose from {', '.join(names)}.")
    return {
        qualify_quantity(roi, name) if roi else name: usable[roi, name]
        for roi in by_roi
        for name in selected
        if (roi, name) in usable
    }


def assess(pairs: Pairs, scale: Scale = "auto") -> dict[str, Repeatability]:
    """Compute each quantity's statistics, omitting those that never differ between scans, such as age.

    Parameters
    ----------
    pairs
        What `read_pairs` returns.
    scale
        As for `dcelib.repeatability.repeatability`.

    Returns
    -------
    dict of Repeatability
        By quantity.

    Examples
    --------
    >>> pairs = {"ktrans": np.array([[0.10, 0.21, 0.39], [0.11, 0.20, 0.41]])}
    >>> f"{assess(pairs)['ktrans'].within_cv.value:.1%}"
    '4.8%'
    """
    varying = {name: pair for name, pair in pairs.items() if np.nanmax(abs(pair[1] - pair[0]))}
    results = {}
    for name, (first, second) in (varying or pairs).items():
        try:
            # A delay's zero is arbitrary, so its ratio has no meaning.
            is_delay = name.rpartition(": ")[2].startswith("delay")
            results[name] = repeatability(first, second, "original" if is_delay else scale)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
    return results


def statistics(results: Mapping[str, Repeatability]) -> pd.DataFrame:
    """Tabulate the statistics as numbers.

    Parameters
    ----------
    results
        What `assess` returns.

    Returns
    -------
    DataFrame
        One row for each quantity and statistic: ``value`` with ``low`` and ``high`` (95%), or a test's ``p``.

    Examples
    --------
    >>> pairs = {"ktrans": np.array([[0.10, 0.21, 0.39], [0.11, 0.20, 0.41]])}
    >>> statistics(assess(pairs)).shape
    (13, 8)
    """
    rows = []
    for quantity, result in results.items():
        scale = "log" if result.log else "original"
        shared = {"quantity": quantity, "subjects": len(result.first), "scale": scale}
        for name in STATISTICS:
            entry = getattr(result, name)
            limits = {"low": entry.low, "high": entry.high} if isinstance(entry, Estimate) else {"p": entry.p}
            rows.append({**shared, "statistic": name, "value": entry[0], **limits})
    return pd.DataFrame(
        rows, columns=["quantity", "subjects", "scale", "statistic", "value", "low", "high", "p"]
    )


def overview(results: Mapping[str, Repeatability]) -> pd.DataFrame:
    """Tabulate the statistics as text, laid out like Lin Table 1.

    Parameters
    ----------
    results
        What `assess` returns.

    Returns
    -------
    DataFrame
        One column for each quantity.

    Examples
    --------
    >>> pairs = {"ktrans": np.array([[0.10, 0.21, 0.39], [0.11, 0.20, 0.41]])}
    >>> overview(assess(pairs)).loc["Subjects", "ktrans"]
    3
    """

    def format_entry(entry: Estimate | HypothesisTest) -> str:
        template = "{:.3g} ({:.3g} to {:.3g})" if isinstance(entry, Estimate) else "{:.3g} (P = {:.2g})"
        return template.format(*entry)

    def format_column(result: Repeatability) -> dict[str, Any]:
        return {
            "Subjects": len(result.first),
            "First scan, mean ± SD": f"{result.first.mean():.3g} ± {result.first.std(ddof=1):.2g}",
            "Second scan, mean ± SD": f"{result.second.mean():.3g} ± {result.second.std(ddof=1):.2g}",
            "Scale": "log: differences are ratios" if result.log else "original",
            **{label: format_entry(getattr(result, name)) for name, label in STATISTICS.items()},
        }

    return pd.DataFrame({quantity: format_column(result) for quantity, result in results.items()})


def thresholds(given: str | Path | Mapping[str, Any] | None) -> dict[str, Threshold]:
    """Read repeatability coefficients for `dcelib.longitudinal.changes`.

    Parameters
    ----------
    given
        A saved `statistics` table, or by quantity a difference in its unit (0.02) or a percentage ("15%").

    Returns
    -------
    dict of Threshold
        By quantity; empty for None.

    Examples
    --------
    >>> thresholds({"volume_ml": "15%"})
    {'volume_ml': Threshold(size=1.15, is_ratio=True)}
    """
    if isinstance(given, str | Path):
        table = read_table(given, header_pattern="quantity")
        if not {"quantity", "scale", "statistic", "value"} <= set(table):
            raise InputError(f"{given} is not a repeatability.csv from the repeatability notebook.")
        table = table[table["statistic"] == "coefficient"]
        sizes = parse_numbers(table, "value", given)
        return {
            row.quantity: Threshold(size, row.scale == "log") for row, size in zip(table.itertuples(), sizes)
        }
    if not isinstance(given, Mapping | None):
        raise InputError(
            f"Say which quantity the coefficient is for, as in {{'ktrans_median_per_min': {given}}}."
        )
    parsed = {}
    for name, value in (given or {}).items():
        if not (match := re.fullmatch(r"(\d*\.?\d+(?:e-\d+)?) *(%?)", str(value).strip())):
            raise InputError(f"The coefficient of {name} must be like 0.02 or '15%'; got {value!r}.")
        parsed[normalise(name)] = (
            Threshold(1 + float(match[1]) / 100, True) if match[2] else Threshold(float(match[1]))
        )
    return parsed


def _parse_list(names: Any) -> list[str]:
    """A list as it is, or as one text with commas, which is all that `papermill -p` can pass."""
    items = names if isinstance(names, list | tuple) else str(names).split(",")
    return [str(item).strip() for item in items]


def _is_numeric_column(cells: pd.Series) -> bool:
    """So that a mistyped cell is reported, and does not make its column pass for text."""
    filled = [cell for cell in cells if cell.lower() not in MISSING_VALUE_TEXTS]
    return 2 * sum(is_number(cell) for cell in filled) > len(filled)


def _split_rois(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Each ROI's rows by its name; the name is empty where each scan has one row."""
    column = next((name for name in ("roi", "name", "label") if name in table), None)
    if column is None or not table.duplicated(["subject", "visit"]).any():
        return {"": table}
    return {rows[column].iloc[0]: rows for _, rows in table.groupby(table[column].str.casefold(), sort=False)}


def _pair_rows(
    rows: pd.DataFrame, values: pd.DataFrame, lines: np.ndarray, roi: str, note: Callable[[str], None]
) -> Pairs:
    """The `values` at `lines` (2, subjects), which are among one ROI's `rows`."""
    subjects, suffix = list(rows["subject"].loc[lines[0]]), f" of {roi}" * bool(roi)
    if unpaired := sorted(set(rows["subject"]) - set(subjects)):
        note(f"These subjects lack one of the two scans{suffix}, and are left out: {', '.join(unpaired)}.")
    pairs = {name: np.array(values[name].loc[lines.ravel()], float).reshape(2, -1) for name in values}
    has_unmatched = [_exclude_unmatched_tissues(pairs, index) for index in range(len(subjects))]
    if listed := ", ".join(compress(subjects, has_unmatched)):
        note(f"Compartments{suffix} that do not correspond between the scans are left out for: {listed}.")
    return pairs


def _exclude_unmatched_tissues(pairs: Pairs, subject: int) -> bool:
    """Set a subject's compartments that do not correspond to NaN, and return whether there were any."""
    tissues = {name: match[1] for name in pairs if (match := TISSUE_COLUMN.fullmatch(name))}
    rates = {tissue: pairs[name][:, subject] for name, tissue in tissues.items() if name.startswith("kep")}
    first, second = ({name: kep[n] for name, kep in rates.items() if np.isfinite(kep[n])} for n in (0, 1))
    unmatched = {*first, *second} - find_corresponding_tissues(first, second)
    for name, pair in pairs.items():
        if tissues.get(name) in unmatched or (name == "partial_volume_fraction" and unmatched):
            pair[:, subject] = np.nan
    return bool(unmatched)


def _find_paired_lines(table: pd.DataFrame, visits: Sequence[Any] | None, path: str | Path) -> np.ndarray:
    """(2, subjects): the lines of each subject's first and second scan."""
    labels = list(table["visit"].unique())
    chosen = labels if visits is None else _parse_list(visits)
    if visits is not None and (len(set(chosen)) != 2 or not set(chosen) <= set(labels)):
        raise InputError(f"visits must be two of {', '.join(labels)}; got {visits!r}.")
    lines = []
    for subject, scans in table[table["visit"].isin(chosen)].groupby("subject", sort=False)["visit"]:
        if not subject:
            raise InputError(f"Line {scans.index[0]} of {path} has no subject. Fill it in on every line.")
        if len(scans) > 2 or not scans.is_unique:
            raise InputError(
                f"Subject {subject} in {path} has the visits {', '.join(scans)}. Keep one line for each "
                "visit, and name the two to compare in `visits`."
            )
        if len(scans) == 2:  # where visits are dates, only the order of the lines tells which came first
            is_reversed = len(chosen) == 2 and scans.iloc[0] != chosen[0]
            lines.append(scans.index[::-1] if is_reversed else scans.index)
    return np.array(lines, int).reshape(-1, 2).T


def _pair_columns(values: pd.DataFrame) -> Pairs:
    parsed: dict[str, dict[int, pd.Series]] = defaultdict(dict)
    for name in values:
        if matches := list(SCAN_IN_HEADER.finditer(name)):
            match = matches[-1]
            quantity = (name[: match.start()] + name[match.end() :]).strip("_") or "value"
            parsed[quantity][SCANS[match[1]]] = values[name]
    return {name: np.array([scans[0], scans[1]]) for name, scans in parsed.items() if len(scans) == 2}
