"""A result's `analysis.ipynb`: the analysis notebook, set to show that result. It holds no input path."""

import json
from contextlib import chdir, redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any

from dcelib import bundled

PLOTLY_MIME_TYPE = "application/vnd.plotly.v1+json"


def write_notebook(output_directory: Path, execute: bool = False) -> None:
    """Write `analysis.ipynb` into a result directory, with its outputs if `execute`.

    The cells run in this process, whose libraries are loaded already: a kernel would double a small scan's
    time. That changes the working directory meanwhile, so only the command executes it.
    """
    notebook = json.loads(bundled.ANALYSIS_NOTEBOOK.read_bytes())
    cells = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
    cells[0]["source"] = "".join(cells[0]["source"]).replace("saved_result = None", 'saved_result = "."')
    if execute:
        with chdir(output_directory):
            _execute_cells(cells)
    (output_directory / "analysis.ipynb").write_text(json.dumps(notebook, indent=1), "utf-8")


def _execute_cells(cells: list[dict[str, Any]]) -> None:
    """Fill in the outputs of plain Python cells that only `print`, and `display` figures and tables."""
    from dcelib.figures.formatting import Table
    from dcelib.figures.style import CONFIG
    from dcelib.report.page import render_figure

    displayed: list[Any] = []
    namespace = {"display": lambda *items: displayed.extend(items)}
    is_first_figure = True
    for count, cell in enumerate(cells, 1):
        with redirect_stdout(StringIO()) as stdout:
            exec("".join(cell["source"]), namespace)
        outputs = []
        for item in displayed:
            if isinstance(item, Table):
                data = {"text/html": item.__html__()}
            else:  # JupyterLab shows the JSON, and an export to HTML needs the page and one copy of plotly.js
                content = json.loads(item.to_json()) | {"config": CONFIG}
                data = {PLOTLY_MIME_TYPE: content, "text/html": render_figure(content, is_first_figure)}
                is_first_figure = False
            outputs.append({"output_type": "display_data", "data": data, "metadata": {}})
        if text := stdout.getvalue():
            outputs.append({"output_type": "stream", "name": "stdout", "text": text})
        cell |= {"execution_count": count, "outputs": outputs}
        displayed.clear()
