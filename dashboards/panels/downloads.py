"""The files that a user downloads. Only `settings.yaml` holds input paths, and no zip includes it."""

import io
import tempfile
import zipfile
from pathlib import Path

import numpy as np

from dcelib import report, results, writers
from dcelib.errors import InputError
from dcelib.results.writing import write_nifti
from dcelib.study import Geometry, Roi

from .library import SETTINGS_FILE, Library

DOWNLOADS = {
    "result.zip": "Maps, curves and tables; opens here without the scan",
    "report.html": "One page that opens offline",
    "rois.nii.gz": "The ROIs as a mask",
    SETTINGS_FILE: "Repeats this result, drawing included; names the input files",
    "dicom.zip": "DICOM Parametric Maps; they identify the patient, as the scan does",
    "bids.zip": "BIDS derivatives",
    "figures.zip": "Figures for publication",
}


def build_result_file(name: str, result: results.Result, library: Library) -> bytes:
    """Return the report, or as a zip the result directory or one of its exports."""
    if name == "report.html":
        return report.render(result).encode()
    with tempfile.TemporaryDirectory(dir=library.workspace.directory) as temporary_directory:
        directory = Path(temporary_directory, name.removesuffix(".zip"))
        if name == "result.zip":
            directory.mkdir()
            results.write_result(result, directory)
        else:
            if name == "dicom.zip":  # it reads the source's headers, whose path a saved result supplies
                library.validate_settings(result.settings)
            writers.export_result(result, directory.name, directory)
        stream = io.BytesIO()
        with zipfile.ZipFile(stream, "w") as archive:
            for file in sorted(directory.rglob("[!.]*")):
                if file.name != SETTINGS_FILE:
                    archive.write(file, file.relative_to(directory))
        return stream.getvalue()


def build_mask_file(rois: tuple[Roi, ...], geometry: Geometry, library: Library) -> bytes:
    """Return a label image as .nii.gz. ROIs that overlap or share a label get a volume each."""
    if not rois:
        raise InputError("There is no ROI to download. Draw one, or choose a mask.")
    label_type = np.min_scalar_type(max(roi.label for roi in rois)).type
    volumes = np.stack([roi.mask * label_type(roi.label) for roi in rois], axis=-1)
    has_unique_labels = len({roi.label for roi in rois}) == len(rois)
    is_disjoint = has_unique_labels and np.count_nonzero(volumes, axis=-1).max() == 1
    with tempfile.TemporaryDirectory(dir=library.workspace.directory) as temporary_directory:
        path = Path(temporary_directory, "rois.nii.gz")
        write_nifti(path, volumes.max(axis=-1) if is_disjoint else volumes, geometry)
        return path.read_bytes()
