import pandas as pd
import plotly.io
import pytest

from dcelib import notebook
from dcelib.errors import InputError


def test_notebook_with_settings_accepts_every_setting(monkeypatch):
    monkeypatch.setattr(plotly.io.renderers, "default", plotly.io.renderers.default)
    cells = ["", "settings = None", "# Parameters\nmotion = 'rigid'"]
    namespace = {"In": cells, "settings": None, "motion": "rigid"}
    notebook.start(namespace)
    assert (namespace["motion"], namespace["aif_scale"]) == ("rigid", None)
    with pytest.raises(InputError, match="no parameter motion"):
        notebook.start({"In": ["", "seed = 0", cells[2]], "seed": 0})


def test_publish_replaces_its_own_table_and_keeps_an_edited_one(tmp_path):
    for value in (1, 2):
        notebook.publish(pd.DataFrame({"x": [value]}), tmp_path, "table")
    assert [path.name for path in tmp_path.glob("*.csv")] == ["table.csv"]
    (tmp_path / "table.csv").write_text("x,note\n2,checked\n")
    notebook.publish(pd.DataFrame({"x": [3]}), tmp_path, "table")
    assert (tmp_path / "table.csv").read_text().split() == ["x", "3"]
    assert "checked" in (tmp_path / "table.backup.csv").read_text()
