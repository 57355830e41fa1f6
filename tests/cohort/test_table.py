import re

import pytest
from openpyxl import Workbook

from dcelib.cohort import read_cohort, read_visits
from dcelib.errors import InputError


@pytest.fixture
def write_table(tmp_path):
    def write(text):
        (tmp_path / "studies.csv").write_text(text, "utf-8")
        return tmp_path / "studies.csv"

    return write


def test_cells_become_settings_and_paths_start_from_the_table(write_table, tmp_path):
    (tmp_path / "protocol.yaml").write_text("flip: 10\ndose: 0.2\n")
    first, second = read_cohort(
        write_table(
            "Subject;Visit;Series;TR (ms);Flip;Seed voxel;Settings;Note: arm\n"
            "007;01;scans\\a.nii;4,5;20;1,2,3;protocol.yaml;placebo\n"
            "NA;01;demo:phantom;NA;;;;\n"
        )
    )
    assert (first.subject, first.visit, first.notes) == ("007", "01", (("note_arm", "placebo"),))
    settings = first.settings
    assert (settings.tr_ms, settings.flip, settings.dose, settings.seed_voxel) == (4.5, 20, 0.2, (1, 2, 3))
    assert settings.series == str(tmp_path / "scans" / "a.nii")
    assert "a.nii" in first.describe_missing_input()
    assert (second.subject, second.settings.tr_ms, second.describe_missing_input()) == ("NA", None, "")


def test_excel_table_with_title_row(tmp_path):
    book = Workbook()
    for row in [["Trial 12"], ["subject", "visit", "series", "flip"], [7, 2, "a.nii", 12.5]]:
        book.active.append(row)
    book.active["A3"].number_format = "000"
    book.save(tmp_path / "studies.xlsx")
    (row,) = read_cohort(tmp_path / "studies.xlsx")
    assert (row.folder, row.settings.flip, row.line) == ("007_2", 12.5, 3)


def test_directory_names_are_plain_and_distinct_on_any_file_system(write_table):
    subjects = [
        "007",
        "7",
        "Zoë",
        "Zoe",
        "a/b",
        "a-b",
        "a b",
        "../up",
        "rat",
        "RAT",
        "患者",
        "病人",
        "CON",
        "x" * 300,
    ]
    lines = [f"{subject},1,a.nii" for subject in subjects] + ["p_q,r,a.nii", "p,q_r,a.nii"]
    names = [row.folder for row in read_cohort(write_table("\n".join(["subject,visit,series", *lines])))]
    assert len({name.lower() for name in names}) == len(lines)
    assert all(re.fullmatch(r"\w[\w-]{2,99}", name, re.ASCII) for name in names)
    assert names[:2] == ["007_1", "7_1"]


def test_every_bad_line_is_reported_at_once(write_table):
    text = "subject,visit,series,flip\na,1,a.nii,20\na,1,b.nii,20\n,2,c.nii,20\nb,1,,20\nc,1,d.nii,200\n"
    with pytest.raises(
        InputError, match=r"(?s)Line 3.*line 2.*Line 4.*subject.*Line 5.*series.*Line 6.*flip"
    ):
        read_cohort(write_table(text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("subject,series,flips\na,a.nii,20\n", "Did you mean flip"),
        ("name,series\na,a.nii\n", "needs the columns subject and series"),
        ("subject,visit,series\n", "no studies"),
    ],
)
def test_invalid_headers_are_refused(write_table, text, message):
    with pytest.raises(InputError, match=message):
        read_cohort(write_table(text))


def test_read_visits_selects_one_subject(write_table):
    path = write_table("subject,visit,series\n007,pre,a.nii\nb,pre,b.nii\n007,post,c.nii\n")
    assert list(read_visits(path, "007")) == list(read_visits(path, 7)) == ["pre", "post"]
    with pytest.raises(InputError, match="007, b"):
        read_visits(path)


@pytest.mark.parametrize(
    ("header", "cell", "name", "expected"),
    [
        ("Frame time (s)", "4.9", "frame_time", 4.9),
        ("Frame time [ms]", "4900", "frame_time", 4.9),
        ("Temporal resolution (min)", "0,25", "frame_time", 15),
        ("TR", "4", "tr_ms", 4),
        ("Repetition time (s)", "0.0045", "tr_ms", 4.5),
        ("VFA TR (s)", "0.005", "vfa_tr_ms", 5),
        ("Flip angle (°)", "20", "flip", 20),
        ("Flip angle in degrees", "20", "flip", 20),
        ("T1 (ms)", "1400", "t1", 1.4),
        ("Hematocrit (%)", "42", "haematocrit", 0.42),
        ("Hct", "42 %", "haematocrit", 0.42),
        ("Dose (mmol/kg)", "0,05", "dose", 0.05),
        ("Relaxivity (1/s/mM)", "3.4", "relaxivity", 3.4),
        ("Field strength (T)", "1.5", "field_strength", 1.5),
        ("frame_time", "4900 ms", "frame_time", 4.9),
        ("flip", "20°", "flip", 20),
        ("Mask label", "1,2", "mask_label", (1, 2)),
        ("Motion", "None", "motion", "none"),
        ("Compartments", "none", "compartments", "none"),
    ],
)
def test_headers_with_spaces_and_units(write_table, header, cell, name, expected):
    (row,) = read_cohort(write_table(f"Subject ID;Time point;Scan file;{header}\n007;pre;a.nii;{cell}\n"))
    assert (row.subject, row.visit, getattr(row.settings, name)) == ("007", "pre", expected)


@pytest.mark.parametrize(
    ("headers", "message"),
    [("Dose (mL),flip", "unknown column"), ("Patient ID,flip", "both give subject"), ("TR,TR (s)", "tr_ms")],
)
def test_ambiguous_headers_are_refused(write_table, headers, message):
    with pytest.raises(InputError, match=message):
        read_cohort(write_table(f"subject,series,{headers}\na,a.nii,1,2\n"))


def test_cells_override_row_settings_which_override_cohort_settings(write_table, tmp_path):
    (tmp_path / "cohort.yaml").write_text("flip: 10\ndose: 0.2\ntr_ms: 4\nmask_label: 2\n")
    (tmp_path / "row.yaml").write_text("flip: 15\ndose: 0.05\n")
    path = write_table("subject,series,mask,settings,flip\na,a.nii,one.nii; two.nii,row.yaml,20\n")
    (row,) = read_cohort(path, tmp_path / "cohort.yaml")
    assert (row.settings.flip, row.settings.dose, row.settings.tr_ms, row.settings.mask_label) == (
        20,
        0.05,
        4,
        2,
    )
    assert row.settings.mask == (str(tmp_path / "one.nii"), str(tmp_path / "two.nii"))


def test_row_of_units_under_the_header(write_table):
    (row,) = read_cohort(
        write_table("subject,series,TR,flip,frame time\n,,[s],°,(min)\na,a.nii,0.004,20,0.1\n")
    )
    assert (row.line, row.settings.tr_ms, row.settings.flip, row.settings.frame_time) == (3, 4, 20, 6)
