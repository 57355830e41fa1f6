import re

import nbformat
import numpy as np
import pytest

from dcelib import bundled
from dcelib.course import check_answer, remove_solutions

LESSONS = [
    path for path in sorted(bundled.NOTEBOOKS.glob("*.ipynb")) if "**Exercise" in path.read_text("utf-8")
]


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ([1.0, 2.01], "Correct."),
        (None, "Not attempted yet. Hint: a hint"),
        ([1.0, 2.1], "the error is 5.0%"),
        ([1.0], r"shape \(2,\), got \(1,\)"),
        ([1.0, np.nan], "NaN"),
        ("two", "got str"),
        ([[1], [1, 2]], "got list"),
    ],
)
def test_check_answer_reports_the_outcome(answer, message, capsys):
    check_answer(answer, [1, 2], "a hint")
    assert re.search(message, capsys.readouterr().out)


@pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)
def test_student_copy_has_every_exercise_and_no_answer(path):
    original = nbformat.read(path, 4)
    student_copy = remove_solutions(original)
    nbformat.validate(student_copy)
    before, after = ("\n".join(cell.source for cell in nb.cells) for nb in (original, student_copy))
    assert "BEGIN SOLUTION" in before and "<details>" in before
    assert "SOLUTION" not in after and "<details>" not in after
    assert after.count("**Exercise") == before.count("**Exercise")
    assert after.count("Write your code here") == before.count("check_answer(")
    for cell in student_copy.cells:
        if cell.cell_type == "code":
            compile(cell.source, path.name, "exec")


def test_index_links_to_every_notebook():
    index = (bundled.NOTEBOOKS / "00_index.ipynb").read_text("utf-8")
    expected = {path.name for path in bundled.NOTEBOOKS.glob("*.ipynb")} - {"00_index.ipynb"}
    assert set(re.findall(r"\((\w+\.ipynb)\)", index)) == expected
