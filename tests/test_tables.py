import csv

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl import Workbook

from dcelib.errors import InputError
from dcelib.tables import parse_numbers, read_table, write_table

COHORT = "subject,visit,series\n007,1,a b.nii\nZoë,2,b.nii\nNA,01,c.nii\n"
ROWS = [line.split(",") for line in COHORT.splitlines()]


@pytest.mark.parametrize(
    "content",
    [
        COHORT.encode(),
        COHORT.encode("utf-8-sig"),
        COHORT.replace(",", ";").replace("\n", "\r\n").encode("cp1252"),
        COHORT.replace(",", "\t").encode("utf-16"),
        COHORT.replace("subject,visit", " Subject , VISIT").encode(),
        ("My trial, arm B\n\n" + COHORT.replace("\n", "\n,,\n")).encode(),
        COHORT.replace("ë", "e\u0308").replace(" ", "\xa0").encode(),
    ],
    ids=["plain", "BOM", "Windows", "Unicode text", "headers", "title and blanks", "pasted"],
)
def test_text_cells_are_preserved(tmp_path, content):
    (tmp_path / "t.csv").write_bytes(content)
    table = read_table(tmp_path / "t.csv", "subject")
    assert [list(table.columns), *table.to_numpy().tolist()] == ROWS


def test_excel_on_a_later_sheet_with_a_padded_number(tmp_path):
    book = Workbook()
    book.active.append(["Notes", "on", "the", "trial"])
    sheet = book.create_sheet()
    for row in ROWS:
        sheet.append(row)
    sheet["A2"], sheet["B2"] = 7, 1
    sheet["A2"].number_format = "000"
    book.save(tmp_path / "t.xlsx")
    assert read_table(tmp_path / "t.xlsx", "subject").to_numpy().tolist() == ROWS[1:]


@pytest.mark.parametrize("cells", [["0,5", "1.200,25"], ["0.5", "1,200.25"], ["5e-1", "1 200.25"]])
def test_numbers_in_either_convention(cells):
    assert parse_numbers(pd.DataFrame({"a": cells}), "a", "t.csv").tolist() == [0.5, 1200.25]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"a,A\n1,2\n", "two columns named a"),
        (b"a,b\nx,2\nx,1,5\n", "Line 3"),
        (bytes(range(256)), "not a table"),
    ],
)
def test_invalid_table_names_cause(tmp_path, content, cause):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_table(tmp_path / "t.csv", "a")


def test_written_text_cannot_run_as_a_formula_and_reads_back(tmp_path):
    names = ["=1+1", "@SUM(A1)", "-2+3", "+A1", "007", 'Zoë, "Z"']
    write_table(pd.DataFrame({"subject": names, "change": [-1.5, np.nan, 0, 0, 0, 0]}), tmp_path / "t.csv")
    _, *rows = csv.reader((tmp_path / "t.csv").read_text("utf-8").splitlines())
    assert [row[0] for row in rows] == [f"'{name}" for name in names[:4]] + names[4:]
    assert [row[1] for row in rows[:2]] == ["-1.5", ""]
    assert read_table(tmp_path / "t.csv", "subject")["subject"].tolist() == names


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('a,b\n"1,010",x\n990,y\n', [1010, 990]),
        ('a,b\n"1,010","0,5"\n990,y\n', [1010, 990]),
        ("a;b\n1.010;x\n990;y\n", [1010, 990]),
        ("a,b\n1.010,x\n990,y\n", [1.01, 990]),
        ("a;b\n1,010;x\n2;y\n", [1.01, 2]),
        ("a;b\n1,010;x\n1,250;y\n", [1.01, 1.25]),
        ('a,b\n"1,010",0.5\n"1,250",1\n', [1010, 1250]),
        ("a;b\n2 016,1;x\n1\u202f000;y\n", [2016.1, 1000]),
        ("a,b\n12%,x\n7.5 %,y\n", [12, 7.5]),
    ],
)
def test_thousands_separators_and_percent(tmp_path, text, expected):
    (tmp_path / "t.csv").write_text(text, "utf-8")
    assert parse_numbers(read_table(tmp_path / "t.csv", "a"), "a", "t.csv").tolist() == expected


def test_undecidable_comma_is_refused():
    with pytest.raises(InputError, match="decimals or thousands"):
        parse_numbers(pd.DataFrame({"a": ["1,010", "1,250"]}), "a", "t.csv")


@given(
    st.lists(st.integers(-(10**9), 10**9), min_size=1, max_size=8), st.sampled_from([",.", ".,", " ,", "'."])
)
def test_formatted_numbers_round_trip(hundredths, marks):
    cells = [f"{value / 100:,.2f}".translate(str.maketrans(",.", marks)) for value in hundredths]
    np.testing.assert_allclose(100 * parse_numbers(pd.DataFrame({"a": cells}), "a", "t.csv"), hundredths)


@pytest.mark.parametrize(
    ("name", "encoding"), [("Dvořák", "cp1250"), ("Иванов", "cp1251"), ("王小明", "gbk")]
)
def test_unknown_code_page_is_named_and_not_garbled(tmp_path, name, encoding):
    (tmp_path / "t.csv").write_text(COHORT.replace("Zoë", name), encoding)
    with pytest.raises(InputError, match="not in UTF-8"):
        read_table(tmp_path / "t.csv", "subject")
