"""Scans, masks, maps and curves from files as scanners and people save them.

Bad input raises `InputError`. A function with a `note` parameter calls it with each `Diagnostic`.
"""

from dcelib.readers.curves import read_aif, read_aif_samples, read_times
from dcelib.readers.description import describe
from dcelib.readers.maps import convert_t1_to_seconds, read_b1_map, read_t1_map, read_vfa
from dcelib.readers.registry import is_dicom, is_image, list_input_files, read_array
from dcelib.readers.rois import read_mask, read_rois
from dcelib.readers.series import check_concentration, read_source_datasets, read_study
from dcelib.tables import is_table

__all__ = [
    "check_concentration",
    "convert_t1_to_seconds",
    "describe",
    "is_dicom",
    "is_image",
    "is_table",
    "list_input_files",
    "read_aif",
    "read_aif_samples",
    "read_array",
    "read_b1_map",
    "read_mask",
    "read_rois",
    "read_source_datasets",
    "read_study",
    "read_t1_map",
    "read_times",
    "read_vfa",
]
