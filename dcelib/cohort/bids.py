"""A BIDS dataset as a cohort table. BIDS has no suffix for DCE, so the names in common use are accepted."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from natsort import natsorted

from dcelib.errors import InputError

MASK_SUFFIXES = {"mask", "roi", "seg", "dseg"}
SERIES_SUFFIXES = {"dce", "t1w", "perf", "dynamic"}
# The setting that a mask supplies, by its label or desc entity.
MASK_ROLES = {
    "aif": re.compile(r"aif|vif|artery|aorta"),
    "reference_mask": re.compile(r"muscle|reference"),
    "mask": re.compile(r"tumou?r|lesion|gtv|roi|^l$"),
}
MIN_DYNAMIC_FRAMES = 3


@dataclass(frozen=True)
class _Image:
    path: Path
    entities: dict[str, str]
    suffix: str  # lower case


def find_bids_studies(root: str | Path) -> pd.DataFrame:
    """List the dynamic series of a BIDS dataset, each with its masks and its T1 and B1 data.

    Parameters
    ----------
    root : path
        The directory that holds the ``sub-*`` directories.

    Returns
    -------
    pandas.DataFrame
        A cohort table with one row a series, and paths relative to `root`.

    Examples
    --------
    >>> find_bids_studies("dataset").to_csv("dataset/studies.csv", index=False)  # doctest: +SKIP
    """
    root = Path(root)
    derivatives = [path for path in sorted(root.glob("derivatives/*/")) if not _is_dcelib_export(path)]
    records = []
    for subject in natsorted(root.glob("sub-*/")):
        for session in natsorted(subject.glob("ses-*/")) or [subject]:
            raw = list(_list_images(session))
            derived = [
                image for path in derivatives for image in _list_images(path / session.relative_to(root))
            ]
            series = [image for image in raw if _is_dynamic_series(image)]
            for image in series:
                # With several series in a session, the entities that differ tell their visits apart.
                parts = [session.name.removeprefix("ses-")] if session != subject else []
                parts += [
                    f"{key}-{value}"
                    for key, value in image.entities.items()
                    if any(other.entities.get(key) != value for other in series)
                ]
                inputs = {"series": [image]} | _find_inputs(image, derived) | _find_inputs(image, raw)
                cells = {
                    name: ";".join(item.path.relative_to(root).as_posix() for item in images)
                    for name, images in inputs.items()
                }
                if "t1" in cells:  # the two are alternatives
                    cells.pop("vfa", None)
                records.append({"subject": subject.name[4:], "visit": "_".join(parts) or "1", **cells})
    if not records:
        raise InputError(
            f"{root} is not a BIDS dataset with DCE series, such as sub-01/dce/sub-01_dce.nii.gz. "
            "Give a table of studies instead."
        )
    return pd.DataFrame(records).fillna("")


def _list_images(session: Path) -> Iterator[_Image]:
    for path in natsorted(session.glob("*/sub-*.nii*")):
        if path.name.endswith((".nii", ".nii.gz")):
            *pairs, suffix = path.name.partition(".")[0].split("_")
            entities = dict(pair.partition("-")[::2] for pair in pairs)
            if entities.get("part", "mag") == "mag":
                yield _Image(path, entities, suffix.lower())


def _is_dynamic_series(image: _Image) -> bool:
    if image.suffix == "dce":
        return True
    if image.suffix not in SERIES_SUFFIXES:
        return False
    import nibabel as nib

    try:
        shape = nib.load(image.path).shape  # type: ignore[attr-defined]
    except Exception:  # an unreadable series must fail as a study, not go unlisted
        return "dce" in f"{image.path.parent.name}/{image.path.name}".lower()
    return len(shape) > 3 and shape[3] >= MIN_DYNAMIC_FRAMES


def _find_inputs(series: _Image, images: list[_Image]) -> dict[str, list[_Image]]:
    """Group by setting the images that belong with `series`."""
    inputs: dict[str, list[_Image]] = {}
    for image in images:
        if image.entities.get("space", "").lower().startswith("mni"):
            continue
        if image.suffix in MASK_SUFFIXES:
            default = "" if image.suffix == "dseg" else "roi"  # an unlabelled dseg holds tissue classes
            label = image.entities.get("label", image.entities.get("desc", default)).lower()
            name = next((name for name, pattern in MASK_ROLES.items() if pattern.search(label)), None)
        else:
            name = {"t1map": "t1", "tb1map": "b1", "vfa": "vfa"}.get(image.suffix)
        if name:
            inputs.setdefault(name, []).append(image)
    for name, candidates in inputs.items():
        if name == "vfa":  # the reader finds the other angles from the first
            by_set = {str(image.entities | {"flip": ""}): image for image in reversed(candidates)}
            candidates = list(by_set.values())
        run = series.entities.get("run")
        same_run = [image for image in candidates if not run or image.entities.get("run", run) == run]
        # A mask belongs to its own run only, whereas one T1 or B1 acquisition serves every run.
        inputs[name] = same_run or ([] if name in MASK_ROLES else candidates)
        if name != "mask" and len(inputs[name]) > 1:
            raise InputError(
                f"{series.path.name} has several candidates for {name}: "
                f"{', '.join(image.path.name for image in inputs[name])}. Choose one in a table of studies."
            )
    return {name: candidates for name, candidates in inputs.items() if candidates}


def _is_dcelib_export(directory: Path) -> bool:
    with suppress(OSError, ValueError, LookupError, TypeError):
        description = json.loads((directory / "dataset_description.json").read_bytes())
        return description["GeneratedBy"][0]["Name"] == "dcelib"
    return False
