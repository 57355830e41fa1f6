"""Opens a saved result. It reads the stored numbers, and needs no scan."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import nibabel as nib
import numpy as np
from isal import igzip
from isal.igzip_lib import IsalError
from pydantic import TypeAdapter

from dcelib.aif import InputFunction
from dcelib.cam.result import Compartments, Hull
from dcelib.errors import Diagnostic, InputError
from dcelib.results.archive import read_archive
from dcelib.results.result import LazyMaps, Result, RoiResult
from dcelib.results.summary import FORMAT, Summary
from dcelib.results.writing import ANATOMY_FILES
from dcelib.settings import PATH_SETTINGS, Settings
from dcelib.study import AcquisitionValue, Geometry
from dcelib.voxels import Map


def load_result(directory: str | Path) -> Result:
    """Open a result directory of this or any earlier release. Nothing is recomputed.

    Parameters
    ----------
    directory
        The `--out` of `dcelib analyze`, or a study's directory in a cohort. `settings.yaml` may be absent.

    Returns
    -------
    Result
        Its `summary()` is `summary.json` as stored.

    Examples
    --------
    >>> directory = dcelib.Analysis(series="demo:phantom").save("phantom-result", report=False)
    >>> dcelib.load_result(directory).maps["ktrans"].values.shape
    (72, 60, 8)
    """
    directory = Path(directory)
    if not (directory / "summary.json").is_file():
        raise InputError(f"{directory} is not a result: it has no summary.json. Give one study's directory.")
    with _translate_errors(directory):
        return _read_result(directory)


@contextmanager
def _translate_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError as error:
        raise InputError(f"The result is incomplete: {error.filename} is missing. Copy it again.") from None
    except (ValueError, EOFError, BadZipFile, igzip.BadGzipFile, IsalError) as error:  # type: ignore[misc]
        raise InputError(f"{directory} holds a damaged or edited file. Copy the result again.") from error


def _read_result(directory: Path) -> Result:
    summary: Summary = json.loads((directory / "summary.json").read_bytes())
    if isinstance(summary, dict) and summary.get("format", FORMAT) != FORMAT:
        raise InputError(
            f"{directory} has format {summary['format']}, not {FORMAT}. Upgrade dcelib to open it."
        )
    TypeAdapter(Summary).validate_python(summary)
    maps = _read_maps(directory / "maps")
    settings = Settings.load(path) if (path := directory / "settings.yaml").exists() else None
    if "rois" in summary:
        parts = read_archive(directory) | json.loads((directory / "provenance.json").read_bytes())
        # settings.yaml is edited for reruns, so it supplies only the paths.
        paths = {
            name: getattr(settings, name) for name in PATH_SETTINGS if settings and name in settings.paths()
        }
        parts["settings"] = Settings(**parts["settings"]).model_copy(update=paths)
        for name, file in ANATOMY_FILES.items():
            parts[name] = np.asarray(_decode_nifti((directory / file).read_bytes()).dataobj)
    else:
        parts = _read_release_0_1(directory, summary, maps)
        parts["settings"] = settings or Settings(model=summary["voxels"]["model"])
    return Result(
        version=summary["version"],
        times_s=np.array(summary["times_s"]),
        baseline_frames=tuple(summary["baseline_frames"]),
        acquisition={name: AcquisitionValue(**entry) for name, entry in summary["acquisition"].items()},
        stored_maps=maps,
        credit=summary["credit"],
        stored_summary=summary,
        **parts,
    )


def _read_maps(directory: Path) -> LazyMaps:
    """Read every map's bytes now, so that the result outlives its files, and decompress on first use."""
    builders = {}
    for path in sorted(path for path in directory.iterdir() if path.match("[!.]*.json")):
        sidecar = json.loads(path.read_bytes())
        if isinstance(sidecar, dict) and {"Units", "Description"} <= sidecar.keys():  # else the user's
            builders[path.stem] = partial(
                _decode_map, path.with_suffix(".nii.gz").read_bytes(), sidecar, directory
            )
    return LazyMaps(builders, is_cached=True)


def _decode_map(content: bytes, sidecar: dict[str, Any], directory: Path) -> Map:
    codes = {int(code): meaning for code, meaning in sidecar.get("Levels", {}).items()}
    with _translate_errors(directory):
        return Map(
            np.asarray(_decode_nifti(content).dataobj), sidecar["Units"], sidecar["Description"], codes
        )


def _decode_nifti(content: bytes) -> nib.Nifti1Image:
    return nib.Nifti1Image.from_stream(igzip.open(BytesIO(content)))


def _read_release_0_1(directory: Path, summary: Summary, maps: Mapping[str, Map]) -> dict[str, Any]:
    """Return the fields that later releases archive, from the files that dcelib 0.1 wrote."""
    image = _decode_nifti((directory / "maps" / "flag.nii.gz").read_bytes())
    plasma = np.loadtxt(directory / "aif.csv", delimiter=",", skiprows=1)[:, 1]
    aif_voxels = np.array(summary["aif"]["voxels"], int).reshape(-1, 3)
    rois = []
    if summary["compartments"]:
        voxels = np.argwhere(maps["tumour"].values)
        _, mean_curve, *filled = np.loadtxt(directory / "curves.csv", delimiter=",", skiprows=1).T
        rows = {name: maps[name].values[tuple(voxels.T)] for name in ("compartments", "fractions", "tumour")}
        cam = _build_compartments(summary, rows, mean_curve, np.array(filled), plasma)
        rois.append(RoiResult(1, "Tumour", voxels, mean_curve, compartments=cam))
    return {
        "geometry": Geometry(image.shape, image.affine, oriented=False),  # it claimed one for every scan
        "input_function": InputFunction(plasma, summary["aif"]["source"], aif_voxels),
        "rois": tuple(rois),
        "region": np.isfinite(maps["flag"].values),
        "diagnostics": tuple(Diagnostic("uncoded", message) for message in summary["warnings"]),
        "truth": {
            key.removesuffix("_per_min"): np.array(value) for key, value in summary.get("truth", {}).items()
        },
    }


def _build_compartments(
    summary: Summary,
    rows: dict[str, np.ndarray],
    mean_curve: np.ndarray,
    filled: np.ndarray,
    plasma: np.ndarray,
) -> Compartments:
    stored = summary["compartments"]
    assert stored is not None
    ktrans, included = np.array(stored["ktrans_per_min"]), rows["tumour"] == 1
    basis = filled / np.append(ktrans, 1)[:, None]
    no_points = np.empty((0, 2))
    return Compartments(
        ktrans=ktrans,
        kep=np.array(stored["kep_per_min"]),
        ktrans_interval=np.array(stored["ktrans_interval"], float),
        kep_interval=np.array(stored["kep_interval"], float),
        local=rows["compartments"],
        fractions=rows["fractions"],
        basis=basis,
        corner_curves=np.full_like(basis, np.nan),
        mean_curve=mean_curve,
        fitted_curve=np.nanmean(rows["compartments"][included], axis=0) @ basis,
        plasma=plasma,
        delay_s=stored["delay_s"],
        blind=summary["aif"]["source"] == "blind",
        included=included,
        dropped_frames=stored["dropped_frames"],
        partial_volume_fraction=stored["partial_volume_fraction"],
        mdl={int(count): length for count, length in stored["mdl"].items()},
        hull=Hull(np.full((len(included), 2), np.nan), np.full(len(included), -1), no_points, no_points),
    )
