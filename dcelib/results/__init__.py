"""The result of an analysis: in memory, as a summary, and on disk."""

from dcelib.results.reading import load_result
from dcelib.results.result import Result, ResultSource, RoiResult
from dcelib.results.summary import Summary, voxel_summary
from dcelib.results.tables import compute_roi_table
from dcelib.results.writing import write_result

__all__ = [
    "Result",
    "ResultSource",
    "RoiResult",
    "Summary",
    "compute_roi_table",
    "load_result",
    "voxel_summary",
    "write_result",
]
