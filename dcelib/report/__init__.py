"""The report of one result, to send to a colleague."""

from dcelib.report.document import render

__all__ = ["render"]
