"""Gives each uploaded file its role (scan, mask, times and so on), from its content before its name."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import pydicom

from dcelib import readers
from dcelib.errors import InputError
from dcelib.readers import bruker
from dcelib.readers.registry import SEGMENTATION_MODALITIES
from dcelib.settings import PATH_SETTINGS, Settings
from dcelib.tables import read_table

from .library import COHORT_FILE, SUMMARY_FILE, Library
from .workspace import GROUP_PREFIX

MAX_FLIP_COUNT = 10  # more volumes than this are a dynamic series
MAX_LABEL_COUNT = 64
MAX_SAMPLE_COUNT = 1_000_000
# Words in a file name that decide between roles which the content cannot.
LABEL_IMAGE_WORDS = {"aif": "aif|arter|aorta", "reference_mask": "muscle|reference"}
MAP_WORDS = {"b1": "b1", "t1": "t1", "mask": "mask|roi|seg|label"}


@dataclass
class Upload:
    """What the files of one upload are."""

    paths: dict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))  # by setting
    source: Path | None = None  # a saved result or a cohort's table
    settings_file: Path | None = None
    problems: list[str] = field(default_factory=list)

    @property
    def changes(self) -> dict[str, Any]:
        """The settings that the files supply. Only the mask takes several."""
        changes = {name: list(map(str, paths)) for name, paths in self.paths.items() if name in PATH_SETTINGS}
        return {name: paths if name == "mask" else paths[0] for name, paths in changes.items()}

    def describe_roles(self, library: Library) -> str:
        """Return what each file was taken for."""
        sentences = []
        for name, paths in self.paths.items():
            labels = [library.get_label(path).removesuffix(" (uploaded)") for path in paths]
            used_count = len(labels) if name == "mask" else int(name in PATH_SETTINGS)
            if used_count:
                sentences.append(f"{Settings.get_label(name)}: {', '.join(labels[:used_count])}.")
            sentences += [
                f"{label} is not in use; choose it under Acquisition." for label in labels[used_count:]
            ]
        if self.settings_file and not self.problems:
            sentences.append(f"Settings: {self.settings_file.name}.")
        return " ".join(sentences)


def classify_upload(directory: Path, library: Library, has_scan: bool) -> Upload:
    """Classify the files under `directory`. With `has_scan`, a few volumes are flip angles, not a scan."""
    upload = Upload()
    files = sorted(path for path in directory.rglob("[!.]*") if path.is_file())
    for file in sorted(files, key=lambda path: (len(path.parts), path.name)):
        if file.name == COHORT_FILE and any(file.parent.glob(f"*/{SUMMARY_FILE}")):
            return Upload(source=file)
        if file.name == SUMMARY_FILE and (file.parent / "maps").is_dir():
            return Upload(source=file.parent)

    if any(file.name == bruker.IMAGE_NAME for file in files):  # only the whole study directory is readable
        return Upload({"series": [directory]})

    image_groups: dict[tuple[Path, str], list[Path]] = defaultdict(list)
    dicom_files: dict[Path, Any] = {}
    for file in files:
        if file.suffix.lower() in (".yaml", ".yml"):
            upload.settings_file = file
        elif readers.is_image(file):  # names that differ only in their numbers are one series
            library.validate_path(file)
            image_groups[file.parent, re.sub(r"\d+", "", file.name)].append(file)
        elif readers.is_dicom(file):
            header = pydicom.dcmread(file, force=True, specific_tags=["Modality", "FlipAngle"])
            if header.get("Modality") in SEGMENTATION_MODALITIES:
                upload.paths["mask"].append(file)
            else:
                dicom_files[file] = header.get("FlipAngle")
        elif readers.is_table(file):
            try:
                upload.paths[_classify_table(file)].append(file)
            except InputError as error:
                upload.problems.append(error.message)

    volume_counts: dict[Path, float] = {}
    if dicom_files:  # the images of a flip-angle set are shared equally between the angles
        is_flip_set = 2 * max(Counter(dicom_files.values()).values()) <= len(dicom_files)
        volume_counts[_link_files(directory, list(dicom_files))] = 2 if is_flip_set else np.inf
    for group in image_groups.values():
        try:
            data = readers.read_array(group[0])
            if len(group) > 1 and data.shape[3] == 1 and not _classify_volume(group[0], data):
                volume_counts[_link_files(directory, group)] = len(group)
                continue
            for file in group:
                data = data if file == group[0] else readers.read_array(file)
                if role := _classify_volume(file, data):
                    upload.paths[role].append(file)
                else:
                    volume_counts[file] = data.shape[3]
        except InputError as error:
            upload.problems.append(error.message)

    single_volumes = [path for path, count in volume_counts.items() if count == 1]
    if len(single_volumes) > 1:
        volume_counts = {path: count for path, count in volume_counts.items() if count > 1}
        volume_counts[_link_files(directory, single_volumes)] = len(single_volumes)
    for path, count in sorted(volume_counts.items(), key=lambda item: -item[1]):
        is_scan = count > MAX_FLIP_COUNT or not (has_scan or "series" in upload.paths)
        upload.paths["unknown" if count == 1 else "series" if is_scan else "vfa"].append(path)
    if not (upload.paths or upload.settings_file or upload.problems):
        upload.problems.append("The upload holds no image, table or settings file.")
    return upload


def load_uploaded_settings(file: Path, library: Library, uploaded: dict[str, Any]) -> Settings:
    """Read a settings file from another machine, with each of its paths replaced by an uploaded file.

    A path is matched by its file name, else by its role in `uploaded`, else kept if the library has it.
    """
    settings = Settings.load(file)
    by_name = {path.name: path for batch in library.workspace.list_batches() for path in batch.rglob("*")}
    changes, missing = {}, []
    for name in (name for name in PATH_SETTINGS if name in settings.paths()):
        value = getattr(settings, name)
        paths = [Path(item) for item in (value if isinstance(value, tuple) else [value])]
        matches = [by_name.get(PureWindowsPath(path).name) for path in paths]
        if all(matches):
            changes[name] = tuple(map(str, matches)) if len(matches) > 1 else str(matches[0])
        elif name in uploaded:
            changes[name] = uploaded[name]
        elif file.parent in paths or not all(library.is_allowed(path) and path.exists() for path in paths):
            missing.append(name)
    if missing:
        raise InputError(f"{file.name} names files that are not here. Upload them to apply it.", *missing)
    return Settings(**dict(settings) | changes)


def _classify_table(file: Path) -> str:
    names = " ".join(map(str, read_table(file).columns)).lower()
    return "aif" if re.search(r"plasma|blood|aif|conc|\bc_?[pb]\b|mm\b", names) else "times"


def _classify_volume(file: Path, data: np.ndarray) -> str | None:
    """Return the role of a label image or a map; None for signal."""
    sample = data.ravel("K")[:: data.size // MAX_SAMPLE_COUNT + 1]
    levels = np.unique(sample[np.isfinite(sample)])
    if len(levels) <= MAX_LABEL_COUNT and 0 in levels and (levels % 1 == 0).all():
        return _match_name(file, LABEL_IMAGE_WORDS) or "mask"
    if data.shape[3] > 1 or not (sample > 0).any():
        return None
    low, median, high = np.percentile(sample[sample > 0], [10, 50, 90])
    if high - low < 0.5 * median and (0.7 < median < 1.3 or 70 < median < 130):
        return _match_name(file, MAP_WORDS) or "b1"  # near 1 or 100% everywhere
    if 0.2 < median < 5:
        return _match_name(file, MAP_WORDS) or "t1"  # in seconds
    # Flip-angle images are often named after T1 too, but with their angle.
    return (
        _match_name(file, MAP_WORDS) if not re.search(r"(fa|flip)\D?\d|\d\D?deg", file.name, re.I) else None
    )


def _match_name(file: Path, patterns: dict[str, str]) -> str | None:
    return next((role for role, pattern in patterns.items() if re.search(pattern, file.name, re.I)), None)


def _link_files(directory: Path, files: list[Path]) -> Path:
    """Return a new directory that holds only `files`, with their sidecars."""
    group = directory / f"{GROUP_PREFIX}{len(list(directory.glob(f'{GROUP_PREFIX}*')))}"
    is_flat = len({file.parent for file in files}) == 1
    for file in files:
        for source in readers.list_input_files(file) if readers.is_image(file) else [file]:
            link = group / (source.name if is_flat else source.relative_to(directory))
            if source.is_relative_to(directory) and ".." not in source.parts and not link.exists():
                link.parent.mkdir(parents=True, exist_ok=True)
                link.hardlink_to(source)
    return group
