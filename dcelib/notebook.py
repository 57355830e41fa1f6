"""What every notebook needs: validated parameters, parallel replicates and saved tables."""

import ast
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import plotly.io

from dcelib import folders
from dcelib._utils.progress import show_progress
from dcelib._utils.startup import URL_GRAMMAR_MODULE, hide_module
from dcelib.errors import InputError
from dcelib.figures.style import CONFIG
from dcelib.settings import Settings
from dcelib.tables import write_table

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["publish", "run_all", "start"]


def start(namespace: dict[str, Any]) -> None:
    """Validate a notebook's parameters, and set up its figures.

    papermill only warns about an unknown parameter, and would run to the end with the default instead.

    Parameters
    ----------
    namespace : dict
        The notebook's ``globals()``, after its parameters cell. If that cell has `settings`, every field of
        `Settings` is a parameter too, and is None unless given.

    Examples
    --------
    >>> parameters = {"settings": None}
    >>> start(parameters)
    >>> parameters["mask"] is None
    True
    """
    setting_names = set(Settings.model_fields) if "settings" in namespace else set()
    cells = namespace.get("In", [])
    for index, cell in enumerate(cells):
        if index > 1 and cell.startswith("# Parameters\n"):
            known = _find_assigned_names(cells[index - 1]) | setting_names
            if unknown := _find_assigned_names(cell) - known:
                raise InputError(
                    f"This notebook has no parameter {', '.join(sorted(unknown))}. "
                    f"Its parameters are {', '.join(sorted(known))}."
                )
    for name in setting_names:
        namespace.setdefault(name, None)
    if "get_ipython" not in namespace:  # the renderers are slow to import, and need IPython
        return
    # The first is for JupyterLab; without the second, exported HTML has no figures.
    with hide_module(URL_GRAMMAR_MODULE):
        plotly.io.renderers.default = "plotly_mimetype+notebook"
    for renderer in ("plotly_mimetype", "notebook"):
        plotly.io.renderers[renderer].config = CONFIG


def run_all(function: Callable[..., Any], jobs: Iterable[Any], workers: int | None = None) -> list[Any]:
    """Call `function` for each job in parallel processes, with a progress bar.

    Parameters
    ----------
    function : callable
    jobs : iterable
        Each is one argument, or a tuple of arguments.
    workers : int, optional
        The number of processes; by default one for each core. It does not affect the results.

    Returns
    -------
    list
        The results, in the order of `jobs`.

    Examples
    --------
    >>> run_all(pow, [(2, 3), (3, 2)], workers=1)
    [8, 9]
    """
    import joblib

    delayed = joblib.delayed(_call_single_threaded)
    calls = [delayed(function, job if isinstance(job, tuple) else (job,)) for job in jobs]
    results = joblib.Parallel(workers or -1, return_as="generator")(calls)
    return list(show_progress(results, "Running", len(calls), "job"))


def publish(table: pd.DataFrame, out: str | Path, name: str) -> pd.DataFrame:
    """Write `table` to ``out/name.csv``, and return it for the cell to show.

    A file of that name is replaced only if `publish` wrote it and it is unchanged. Otherwise it is kept as
    ``name.backup.csv``.

    Parameters
    ----------
    table : pandas.DataFrame
        A named index is written too.
    out : path
        The output directory, which is created if needed.
    name : str

    Examples
    --------
    >>> import pandas as pd
    >>> table = publish(pd.DataFrame({"ktrans_per_min": [0.25]}), "results", "changes")
    """
    with folders.replace_files(Path(out), [f"{name}.csv"]) as (draft,):
        write_table(table.reset_index() if any(table.index.names) else table, draft)
    return table


def _call_single_threaded(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    from threadpoolctl import threadpool_limits

    # Sums split over threads round differently, and results must not depend on the number of workers.
    with threadpool_limits(1):
        return function(*arguments)


def _find_assigned_names(cell: str) -> set[str]:
    names = (node for node in ast.walk(ast.parse(cell)) if isinstance(node, ast.Name))
    return {node.id for node in names if isinstance(node.ctx, ast.Store)}
