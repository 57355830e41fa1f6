"""The one analysis, mapped over a table of studies or a BIDS dataset."""

from dcelib.cohort.bids import find_bids_studies
from dcelib.cohort.outputs import select_studies
from dcelib.cohort.runner import run
from dcelib.cohort.table import Row, read_cohort, read_visits

__all__ = ["Row", "find_bids_studies", "read_cohort", "read_visits", "run", "select_studies"]
