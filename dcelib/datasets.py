"""The demo data sets: a built-in phantom, and public scans that are fetched on first use."""

import os
import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pooch
from scipy.io import loadmat

from dcelib import bundled, readers
from dcelib._utils.progress import show_progress
from dcelib.errors import InputError
from dcelib.phantoms.scan import tumour_phantom
from dcelib.study import FlipSeries, Study

__all__ = ["NAMES", "load"]

NAMES = ("phantom", "breast", "liver", "glioblastoma-1", "glioblastoma-2", "glioblastoma-3")
DATASETS = tomllib.loads((bundled.DATA / "datasets.toml").read_text("utf-8"))
CHECKSUMS = dict(line.split() for line in (bundled.DATA / "registry.txt").read_text("utf-8").splitlines())


def load(name: str) -> Study:
    """Load a demo data set. A public scan is downloaded on first use.

    Parameters
    ----------
    name
        One of `NAMES`.

    Returns
    -------
    Study
        With its acquisition values, and a tumour mask or seed voxel.

    Examples
    --------
    >>> load("phantom").signal.shape
    (72, 60, 8, 75)
    """
    if name not in NAMES:
        raise InputError(f"There is no demo called {name!r}. The demos are {', '.join(NAMES)}.")
    if name == "phantom":
        return tumour_phantom()
    family, _, visit = name.partition("-")
    study = _load_glioblastoma(visit) if visit else _load_breast() if family == "breast" else _load_liver()
    sources = dict.fromkeys(["times_s", *study.stated], "the data set") | study.sources
    return replace(study, sources=sources, credit=DATASETS[family]["credit"])


def fetch(prefix: str) -> Path:
    """Return the local path of a registered file or directory, after checking each file's SHA-256.

    With DCELIB_DATA set, files are read from there and nothing is downloaded or written.
    """
    local = os.environ.get("DCELIB_DATA")
    root = Path(local or pooch.os_cache("dcelib"))
    names = [name for name in CHECKSUMS if name.startswith(prefix)]
    missing = [n for n in names if not (root / n).is_file() or pooch.file_hash(root / n) != CHECKSUMS[n]]
    if missing and local:
        raise InputError(f"{root / missing[0]} is missing or altered. Unset DCELIB_DATA to download it.")
    pooch.get_logger().setLevel("WARNING")
    for name in show_progress(missing, "Downloading", unit="file"):
        family, _, path = name.partition("/")
        url, target = DATASETS[family]["url"] + path, root / name
        try:
            pooch.retrieve(url, CHECKSUMS[name], target.name, target.parent)
        except ValueError:
            raise InputError(f"The download of {url} does not have the expected SHA-256.") from None
        except OSError as error:
            raise InputError(
                f"Could not download {url} ({type(error).__name__}). "
                "Check the network, or set DCELIB_DATA to a directory that holds a copy."
            ) from None
    return root / prefix


def _load_breast() -> Study:
    data = loadmat(fetch("breast/invivo.mat"), squeeze_me=True)
    dynamic, flips = (np.moveaxis(data[key], 0, -1)[:, :, None] for key in ("DCEdata", "T1data"))
    stated = {"tr_ms": 1000 * data["TR"], "flip": float(data["DCEflip"]), "relaxivity": data["relaxivity"]}
    return Study(
        dynamic,
        np.eye(4),
        data["t"] - data["t"][0],
        stated={**stated, "seed_voxel": (108, 99, 0)},
        oriented=False,
        vfa=FlipSeries(flips, data["T1flip"].astype(float)),
    )


def _load_liver() -> Study:
    directory = fetch("liver")
    study = readers.read_study(directory / "dynamic")
    return replace(
        study,
        stated={**study.stated, "relaxivity": 3.4, "haematocrit": 0.42},
        tumour=readers.read_mask(directory / "roi" / "tumour.hdr", study),
        vfa=readers.read_vfa(directory / "vfa", study),
    )


def _load_glioblastoma(visit: str) -> Study:
    data = loadmat(fetch(f"glioblastoma/c01_preprocessed/TCGA-06-0185-{visit}.mat"), squeeze_me=True)
    tumour = data["maskCt"].astype(bool)
    concentration = np.zeros((*tumour.shape, len(data["t"])), np.float32, order="F")
    concentration.T[:, tumour.T] = data["Ct"]  # its columns follow the mask in Fortran order
    return Study(
        concentration,
        np.eye(4),
        60 * (data["t"] - data["t"][0]),
        stated={"concentration": True},
        oriented=False,
        tumour=tumour,
        plasma=data["Cp"].astype(float),
    )
