"""Exports of a result: DICOM for a PACS, BIDS for a repository, figures for a paper, and voxel curves."""

from dcelib.writers.export import export_result

__all__ = ["export_result"]
