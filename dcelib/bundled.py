"""Where the notebooks, the dashboard and the data tables are, in a wheel or a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).parent
_ROOT = _PACKAGE / "_bundled" if (_PACKAGE / "_bundled").is_dir() else _PACKAGE.parent

NOTEBOOKS = _ROOT / "notebooks"
ANALYSIS_NOTEBOOK = NOTEBOOKS / "05_analysis.ipynb"
DASHBOARDS = _ROOT / "dashboards"
DATA = _ROOT / "data"
