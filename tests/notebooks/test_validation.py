import re
from pathlib import Path

import nbformat
import pandas as pd

import dcelib

ROOT = Path(__file__).parents[2]


def test_last_cell_replaces_the_marked_tables_and_nothing_else(tmp_path):
    original = (ROOT / "docs/validation.md").read_text("utf-8")
    emptied = re.sub(r"(?s)(<!-- begin \w+ -->\n).*?(<!-- end -->)", r"\1\2", original)
    page = tmp_path / "page.md"
    page.write_text(emptied, "utf-8")
    cells = nbformat.read(ROOT / "benchmarks/validation.ipynb", 4).cells
    names = set(re.findall(r"<!-- begin (\w+) -->", original)) - {"size"}
    assert names <= set(re.findall(r'publish_table\(\s*"(\w+)"', "".join(cell.source for cell in cells)))
    namespace = {"re": re, "Path": Path, "dcelib": dcelib}
    exec(cells[1].source, namespace)
    for value in ("old", "new"):
        namespace |= {"page": page, "tables": dict.fromkeys(names, pd.DataFrame({"error": [value]}))}
        exec(cells[-1].source, namespace)
    text = page.read_text("utf-8")
    assert text.count("| 0 | new |") == len(names)
    assert re.sub(r"(?s)(<!-- begin \w+ -->\n).*?(<!-- end -->)", r"\1\2", text) == emptied
