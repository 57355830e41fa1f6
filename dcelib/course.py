"""Checks for the course's exercises, and the student copy of a notebook."""

import re
from copy import deepcopy
from typing import Any

import numpy as np
from nbformat import NotebookNode
from numpy.typing import ArrayLike

__all__ = ["check_answer", "remove_solutions"]

# nbgrader's delimiters, so that it can also process these notebooks.
_SOLUTION = re.compile(r"^( *)### BEGIN SOLUTION\n.*?### END SOLUTION$", re.S | re.M)
_WRITTEN_ANSWER = re.compile(r"\n*<details><summary>Answer</summary>.*?</details>", re.S)


def check_answer(answer: Any, expected: ArrayLike, hint: str, tolerance: float = 0.01) -> None:
    """Print whether `answer` equals `expected`. It does not raise, so that the later cells still run.

    Parameters
    ----------
    answer : array_like or None
        The learner's result. None, which an empty function returns, is not yet attempted.
    expected : array_like
        The correct values.
    hint : str
        Printed unless the answer is correct.
    tolerance : float
        The largest error allowed, as a fraction of the largest expected magnitude.

    Examples
    --------
    >>> check_answer(1.401, 1.4, "T1 is in seconds.")
    Correct.
    """
    if answer is None or answer is ...:
        print(f"Not attempted yet. Hint: {hint}")
        return
    expected = np.asarray(expected, float)
    try:
        actual = np.asarray(answer, float)
    except TypeError, ValueError:
        print(f"Incorrect: expected numbers, got {type(answer).__name__}. Hint: {hint}")
        return
    if actual.shape != expected.shape:
        print(f"Incorrect: expected shape {expected.shape}, got {actual.shape}. Hint: {hint}")
    elif not np.isfinite(actual).all():
        print(f"Incorrect: the answer contains NaN or infinity. Hint: {hint}")
    elif (error := np.abs(actual - expected).max() / (np.abs(expected).max() or 1)) > tolerance:
        print(f"Incorrect: the error is {error:.1%}, and {tolerance:.1%} is allowed. Hint: {hint}")
    else:
        print("Correct.")


def remove_solutions(notebook: NotebookNode) -> NotebookNode:
    """Return a copy of `notebook` without its written answers, solution code and outputs.

    Examples
    --------
    >>> from nbformat.v4 import new_code_cell, new_notebook
    >>> cell = new_code_cell("### BEGIN SOLUTION\\nkep = 0.5\\n### END SOLUTION")
    >>> remove_solutions(new_notebook(cells=[cell])).cells[0].source
    '...  # Write your code here.'
    """
    student_copy = deepcopy(notebook)
    for cell in student_copy.cells:
        if cell.cell_type == "code":
            cell.source = _SOLUTION.sub(r"\1...  # Write your code here.", cell.source)
            cell.outputs, cell.execution_count = [], None
        else:
            cell.source = _WRITTEN_ANSWER.sub("", cell.source)
    return student_copy
