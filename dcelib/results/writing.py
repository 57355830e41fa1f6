"""Writes a result's files. docs/outputs.md describes them."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from isal import igzip

from dcelib.results import tables
from dcelib.results.archive import write_archive
from dcelib.results.result import Result
from dcelib.study import Geometry
from dcelib.tables import write_table
from dcelib.voxels import Map

MAX_THREAD_COUNT = 4
ANATOMY_FILES = {"underlay": "anatomy/baseline.nii.gz", "enhanced_image": "anatomy/enhanced.nii.gz"}


def write_result(result: Result, output_directory: Path) -> None:
    """Fill the existing, empty `output_directory` with a result's files, apart from the report.

    Only `settings.yaml` holds input paths.

    Parameters
    ----------
    result : Result
    output_directory : Path
        Usually the staging directory of `folders.create_directory_atomically`.

    Examples
    --------
    >>> with dcelib.folders.create_directory_atomically(Path("numbers")) as staging_directory:
    ...     write_result(dcelib.Analysis(series="demo:phantom").result, staging_directory)
    """
    write_json(output_directory / "summary.json", result.summary())
    provenance = {
        "settings": result.settings.redact_paths().model_dump(mode="json"),
        "checksums": result.checksums,
        "library_versions": result.library_versions,
    }
    write_json(output_directory / "provenance.json", provenance)
    (output_directory / "settings.yaml").write_text(result.settings.to_yaml(), "utf-8")
    write_archive(result, output_directory)

    _write_curves(output_directory / "aif.csv", tables.build_aif_table(result))
    write_table(tables.build_roi_table(result), output_directory / "rois.csv")
    if result.rois:
        write_table(tables.build_roi_curve_table(result), output_directory / "roi_curves.csv")
    if result.compartments:
        _write_curves(output_directory / "curves.csv", tables.build_compartment_curve_table(result))

    def write_map(name: str) -> None:
        image = maps[name]
        write_nifti(output_directory / "maps" / f"{name}.nii.gz", image.values, result.geometry)
        write_json(output_directory / "maps" / f"{name}.json", build_sidecar(image))

    for name in ("maps", "anatomy"):
        (output_directory / name).mkdir()
    maps, anatomy = result.maps, {path: getattr(result, name) for name, path in ANATOMY_FILES.items()}
    if result.rois:
        masks = [roi.to_mask(result.geometry.shape).T for roi in result.rois]
        anatomy["anatomy/rois.nii.gz"] = np.array(masks, np.uint8).T
    # Compression is most of the work, and releases the GIL. Each thread holds one map at a time.
    with ThreadPoolExecutor(min(os.process_cpu_count() or 1, MAX_THREAD_COUNT)) as pool:
        written_maps = pool.map(write_map, maps)
        for path, values in anatomy.items():
            if values is not None:
                write_nifti(output_directory / path, values, result.geometry)
        list(written_maps)


def build_sidecar(image: Map) -> dict[str, Any]:
    """Return a map's JSON sidecar, with the keys of BIDS."""
    return {"Units": image.unit, "Description": image.description} | (
        {"Levels": image.codes} if image.codes else {}
    )


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=1, ensure_ascii=False) + "\n", "utf-8")


def write_nifti(path: Path, values: np.ndarray, geometry: Geometry, frame_time_s: float = 0) -> None:
    """Write a `.nii.gz`, which claims an orientation only if the scan had one."""
    image = nib.Nifti1Image(values, geometry.affine, dtype=values.dtype)
    image.header.set_xyzt_units("mm", "sec" if frame_time_s else None)
    image.header["pixdim"][4] = frame_time_s or 1
    if not geometry.oriented:
        image.set_sform(geometry.affine, "unknown")
    with path.open("wb") as file, igzip.IGzipFile("", "wb", 1, file, mtime=0) as stream:
        image.to_stream(stream)


def _write_curves(path: Path, table: tables.Columns) -> None:
    np.savetxt(path, np.column_stack([*table.values()]), "%.9g", ",", header=",".join(table), comments="")
