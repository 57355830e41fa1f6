"""Simulated subjects who are scanned more than once, written out as the files and table of a cohort."""

from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import pandas as pd

from dcelib.phantoms.scan import RODENT, tumour_phantom
from dcelib.phantoms.scanner import simulate_scan
from dcelib.settings import ASSUMED
from dcelib.study import Study
from dcelib.tables import write_table

__all__ = ["responding_tumour", "scanned_twice", "simulate_visit"]

# Ktrans and kep (1/min) of the rim and the core. Therapy closes the rim's leaky vessels and hardly touches
# the core, until at the last visit the two are one tissue.
RESPONSE = {
    "Baseline": ((0.50, 0.08), (1.5, 0.25)),
    "Week 2": ((0.30, 0.08), (1.2, 0.25)),
    "Week 6": ((0.16, 0.07), (0.9, 0.24)),
    "Week 12": ((0.06, 0.06), (0.22, 0.22)),
}
# Lin's animal protocol. The paper gives no matrix, so the grid only approaches its 49 x 34 mm field of view.
LIN_PROTOCOL: dict[str, Any] = RODENT | {
    "tr_ms": 2.31,
    "flip": 25.0,
    "frame_time": 1.9,
    "frames": 120,
    "shape": (64, 44, 4),
    "voxel_mm": (0.77, 0.77, 0.8),
}
# SDs of the logarithm: of Ktrans and kep between rats and between one rat's scans, and of the injected dose.
BETWEEN_SUBJECT_SDS, BETWEEN_SCAN_SD, DOSE_SD = np.array([0.5, 0.25]), 0.04, 0.05
EDGE_FRACTIONS = (0.5, 0.9)  # the arterial fraction of a partial-volume voxel
REPOSITIONING_MM = np.array([6.0, 6.0, 3.0])  # the largest offset between visits, along each axis


def simulate_visit(subject: int, visit: int, **switches: Any) -> Study:
    """Simulate one subject, with a position, a bolus and noise that are new at each visit.

    Parameters
    ----------
    subject, visit
        Seeds. Visit 0 has no offset.
    **switches
        As for `simulate_scan`, which describes the result.

    Examples
    --------
    >>> simulate_visit(0, 1, shape=(32, 28, 4)).signal.shape
    (32, 28, 4, 75)
    """
    rng = np.random.default_rng([subject, visit])
    offset_mm = tuple(rng.uniform(-1, 1, 3) * REPOSITIONING_MM * bool(visit))
    return simulate_scan(int(rng.integers(2**31)), subject=subject, offset_mm=offset_mm, **switches)


def responding_tumour(output_directory: Path, seed: int = 0) -> tuple[Path, pd.DataFrame]:
    """Simulate one tumour at the visits of `RESPONSE`.

    Parameters
    ----------
    output_directory
        Receives the scans, the masks and the cohort table.
    seed
        Selects anatomy and noise.

    Returns
    -------
    table : Path
        The cohort table.
    truth : DataFrame
        Each visit's true Ktrans and kep, in 1/min.

    Examples
    --------
    >>> responding_tumour(Path("simulated"))[0].name
    'visits.csv'
    """
    rows, truth = [], []
    for number, (visit, (ktrans, kep)) in enumerate(RESPONSE.items()):
        study = simulate_visit(seed, number, ktrans=ktrans, kep=kep)
        rows.append(
            {"subject": "simulated", "visit": visit, **write_scan(study, output_directory, f"visit{number}")}
        )
        for part, transfer, rate in list(zip(["fast", "slow"], ktrans, kep))[kep[0] == kep[1] :]:
            truth += [(visit, f"ktrans_{part}_per_min", transfer), (visit, f"kep_{part}_per_min", rate)]
    write_table(pd.DataFrame(rows), output_directory / "visits.csv")
    return output_directory / "visits.csv", pd.DataFrame(truth, columns=["visit", "quantity", "truth"])


def scanned_twice(output_directory: Path, seed: int = 0, count: int = 8) -> dict[str, Path]:
    """Simulate rats that are scanned twice with Lin's protocol.

    Parameters
    ----------
    output_directory
        Receives the scans, the masks and the cohort tables.
    seed
        Selects anatomy and noise.
    count
        The number of rats.

    Returns
    -------
    dict of Path
        Two cohort tables of the same scans. "automatic" has default settings; "partial volume" takes each
        input function from a random voxel at the artery's edge.

    Examples
    --------
    >>> list(scanned_twice(Path("simulated"), count=1))
    ['automatic', 'partial volume']
    """
    rng = np.random.default_rng(seed)
    rows = []
    for rat in range(1, count + 1):
        log_mean, anatomy = rng.normal(0, BETWEEN_SUBJECT_SDS), int(rng.integers(2**31))
        for scan in (1, 2):
            transfer, rate = np.exp(log_mean + rng.normal(0, BETWEEN_SCAN_SD, 2))
            study = tumour_phantom(
                int(rng.integers(2**31)),
                ktrans=(0.12 * transfer, 0.03 * transfer),
                kep=(1.5 * rate, 0.5 * rate),
                dose=ASSUMED["dose"] * np.exp(rng.normal(0, DOSE_SD)),
                subject=anatomy,
                **LIN_PROTOCOL,
            )
            fraction = study.truth["artery_fraction"]
            edge: Any = rng.choice(
                np.argwhere((fraction > EDGE_FRACTIONS[0]) & (fraction < EDGE_FRACTIONS[1]))
            )
            cells = write_scan(study, output_directory, f"rat{rat}_scan{scan}")
            rows.append(
                {"subject": f"rat{rat}", "visit": scan, **cells, "artery_voxel": " ".join(map(str, edge))}
            )
    tables = {
        "automatic": output_directory / "automatic.csv",
        "partial volume": output_directory / "partial_volume.csv",
    }
    write_table(pd.DataFrame(rows).drop(columns="artery_voxel"), tables["automatic"])
    write_table(pd.DataFrame(rows), tables["partial volume"])
    return tables


def write_scan(study: Study, directory: Path, name: str) -> dict[str, Any]:
    """Save a phantom and its mask in `directory`, and return the cells of its row in a table there."""
    assert study.tumour is not None and study.times_s is not None
    directory.mkdir(parents=True, exist_ok=True)
    files = {"series": f"{name}.nii", "mask": f"{name}_tumour.nii"}
    for file, image in zip(files.values(), [study.signal, study.tumour.astype(np.uint8)]):
        nib.save(nib.Nifti1Image(image, study.affine), directory / file)
    return {**files, "frame_time": study.times_s[1], **study.stated}
