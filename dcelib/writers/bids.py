"""A BIDS derivatives dataset. BIDS has no suffixes for DCE maps, so they carry OSIPI's notation."""

import csv
import re
import unicodedata
from pathlib import Path

import numpy as np

from dcelib import __version__
from dcelib._utils.progress import show_progress
from dcelib.errors import InputError
from dcelib.report.methods import write_methods
from dcelib.results import Result, load_result
from dcelib.results.tables import build_aif_table, build_roi_table
from dcelib.results.writing import build_sidecar, write_json, write_nifti
from dcelib.tables import write_table

BIDS_VERSION = "1.10.0"
# By map: its suffix, and its name and code in OSIPI's CAPLEX lexicon. Values keep dcelib's units.
OSIPI_QUANTITIES = {
    "ktrans": ("Ktrans", "Volume transfer constant", "Q.PH1.008"),
    "kep": ("kep", "Indicator exchange rate", "Q.PH1.009.[e->p]"),
    "ve": ("ve", "Relative volume fraction", "Q.PH1.001.[e]"),
    "vp": ("vp", "Relative volume fraction", "Q.PH1.001.[p]"),
    "fp": ("Fp", "Blood plasma flow", "Q.PH1.002"),
    "ps": ("PS", "Permeability surface area product", "Q.PH1.004"),
    "delay": ("Ta", "Arterial delay time", "Q.PH1.007"),
    "auc": ("AUC", "Area under curve", "Q.CD1.013"),
    "iauc60": ("AUC60", "Area under curve", "Q.CD1.013"),
    "time_to_peak": ("TTP", "Time to peak", "Q.CD1.010"),
}


def write_export(
    result: Result, output_directory: Path, subject: str = "01", session: str | None = None
) -> None:
    """Write a dataset of one study."""
    _write_description(output_directory)
    _write_study(result, output_directory, subject, session)


def write_cohort(cohort_directory: Path, output_directory: Path) -> None:
    """Write a dataset of a cohort's successful studies, with its visits as sessions."""
    with (cohort_directory / "cohort.csv").open(encoding="utf-8-sig", newline="") as file:
        studies = [row for row in csv.DictReader(file) if row["status"] == "ok"]
    _write_description(output_directory)
    for row in show_progress(studies, "Exporting", len(studies), "study"):
        _write_study(
            load_result(cohort_directory / row["folder"]), output_directory, row["subject"], row["visit"]
        )


def _write_description(output_directory: Path) -> None:
    description = {
        "Name": "DCE-MRI kinetic maps",
        "BIDSVersion": BIDS_VERSION,
        "DatasetType": "derivative",
        "GeneratedBy": [{"Name": "dcelib", "Version": __version__}],
    }
    write_json(output_directory / "dataset_description.json", description)
    (output_directory / ".bidsignore").write_text("perf\n", "utf-8")
    (output_directory / "README").write_text(
        "Kinetic maps of dynamic contrast-enhanced MRI, for research use only.\n"
        "anat/ holds the anatomy and the ROIs.\n"
        "perf/ holds the maps, named as in OSIPI's CAPLEX lexicon, and each study's tables and methods.\n",
        "utf-8",
    )


def _write_study(result: Result, root: Path, subject: str, session: str | None) -> None:
    entities = [f"sub-{_to_label(subject.removeprefix('sub-'), 'subject')}"]
    entities += [f"ses-{_to_label(session.removeprefix('ses-'), 'session')}"] if session else []
    directory, prefix = root.joinpath(*entities), "_".join(entities)
    if directory.exists():
        raise InputError(f"Two studies share the BIDS label {prefix}, which keeps only letters and digits.")
    for datatype in ("anat", "perf"):
        (directory / datatype).mkdir(parents=True)

    def write_image(datatype: str, name: str, values: np.ndarray, sidecar: dict) -> None:
        write_nifti(directory / datatype / f"{prefix}_{name}.nii.gz", values, result.geometry)
        write_json(directory / datatype / f"{prefix}_{name}.json", sidecar | {"SkullStripped": False})

    for name, image in result.maps.items():
        quantity, sidecar = name.removesuffix("_se"), build_sidecar(image)
        suffix = quantity.replace("_", "")
        if quantity in OSIPI_QUANTITIES:
            suffix, sidecar["OSIPIName"], sidecar["OSIPICode"] = OSIPI_QUANTITIES[quantity]
        if name == "t1":
            write_image("anat", "T1map", image.values, sidecar)
        else:
            write_image("perf", suffix if name == quantity else f"desc-se_{suffix}", image.values, sidecar)
    if result.underlay is not None:
        write_image(
            "anat", "desc-baseline_T1w", result.underlay, {"Description": "Mean of the baseline frames."}
        )
    for number, roi in enumerate(result.rois, 1):
        mask = roi.to_mask(result.geometry.shape).astype(np.uint8)
        sidecar = {"Type": "ROI", "Description": f"{roi.name} (label {roi.label})"}
        write_image("anat", f"desc-roi{number}_mask", mask, sidecar)

    for name, table in {"aif": build_aif_table(result), "rois": build_roi_table(result)}.items():
        write_table(table, directory / "perf" / f"{prefix}_{name}.tsv", "\t", "n/a")
    write_json(
        directory / "perf" / f"{prefix}_summary.json", {"Methods": write_methods(result), **result.summary()}
    )


def _to_label(text: str, name: str) -> str:
    label = re.sub("[^A-Za-z0-9]", "", unicodedata.normalize("NFKD", text))
    if not label:
        raise InputError(f"A BIDS {name} label needs a Latin letter or a digit; got {text!r}.", name)
    return label
