"""The files that one user may open: those under the data directory, and their own uploads."""

import os
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from natsort import natsorted

from dcelib import datasets, readers
from dcelib.errors import InputError
from dcelib.settings import DEMO_PREFIX, Settings

from .workspace import GROUP_PREFIX, ROOT_PREFIX, Workspace

MAX_ENTRY_COUNT = 2000
MAX_LISTED_DICOM_COUNT = 10  # a SEG or RTSTRUCT is offered singly; the slices of a series are not
SETTINGS_FILE, SUMMARY_FILE, COHORT_FILE = "settings.yaml", "summary.json", "cohort.csv"


@dataclass(frozen=True)
class Entry:
    """One choice of a file picker."""

    value: str  # a setting's value
    label: str
    kind: str  # demo, result, cohort, image (a file or a directory of them) or table


class Library:
    def __init__(self, directory: str | Path, workspace: Workspace) -> None:
        self.directory = Path(directory).resolve()
        self.workspace = workspace

    def list_entries(self) -> list[Entry]:
        """Return the demos, the uploads, and the entries nearest to the top of the data directory."""
        entries = [Entry(DEMO_PREFIX + name, name, "demo") for name in datasets.NAMES]
        for root in [*self.workspace.list_batches(), self.directory]:
            paths = set(islice(self._walk_directory(root), MAX_ENTRY_COUNT))
            found = (Entry(str(path), self.get_label(path), kind) for path, kind in paths)
            entries += natsorted(found, key=lambda entry: (entry.label, entry.value))
        return entries

    def get_label(self, path: Path) -> str:
        """Return how the page names `path`."""
        suffix = "/" if path.is_dir() and not (path / SUMMARY_FILE).exists() else ""
        if path.is_relative_to(self.workspace.uploads):
            name = self.workspace.get_upload_name(path)
            if name == "." and path.is_dir():
                files = natsorted(file.name for file in path.iterdir() if file.is_file())
                return f"{len(files)} files, from {files[0] if files else 'none'} (uploaded)"
            return f"{name}{suffix} (uploaded)"
        is_inside = path != self.directory and path.is_relative_to(self.directory)
        return (path.relative_to(self.directory).as_posix() if is_inside else path.name) + suffix

    def validate_path(self, path: Path) -> None:
        """Refuse `path` if reading it would open a file outside the data directory and the uploads."""
        self._confine_path(path)
        is_result = (path / SUMMARY_FILE).exists()
        for file in path.rglob("*") if is_result else readers.list_input_files(path):
            self._confine_path(file)

    def validate_settings(self, settings: Settings, previous: Settings | None = None) -> None:
        """Apply `validate_path` to each path of `settings` that `previous` does not have."""
        for path in set(settings.paths().values()).difference(previous.paths().values() if previous else ()):
            self.validate_path(path)

    def shorten_paths(self, text: str) -> str:
        """Return a message whose paths start from the data directory or from their upload."""
        for batch in self.workspace.list_batches():
            for group in batch.glob(f"{GROUP_PREFIX}*"):
                text = text.replace(str(group), str(batch))
            text = text.replace(f"{batch}{os.sep}", "").replace(str(batch), "the upload")
        return text.replace(f"{self.directory}{os.sep}", "")

    def is_allowed(self, path: Path) -> bool:
        real_path = Path(os.path.realpath(path))
        return real_path.is_relative_to(self.workspace.uploads) or (
            real_path.is_relative_to(self.directory) and ROOT_PREFIX not in str(real_path)
        )

    def _confine_path(self, path: Path) -> None:
        if not self.is_allowed(path):
            raise InputError(
                f"{path.name} lies outside the dashboard's directory, so it is not opened. Upload it, or "
                "start the dashboard on a directory that holds it."
            )

    def _walk_directory(self, root: Path) -> Iterator[tuple[Path, str]]:
        """Yield paths with their `Entry.kind`, breadth first."""
        queue = deque([root])
        for _ in range(MAX_ENTRY_COUNT):
            if not queue:
                return
            directory = queue.popleft()
            try:
                children = [p for p in directory.iterdir() if _is_listed(p.name) and self.is_allowed(p)]
                files = [path for path in children if path.is_file()]
                subdirectories = [path for path in children if path.is_dir() and not path.is_symlink()]
            except OSError:
                continue
            if directory / SUMMARY_FILE in files:
                yield directory, "result"
                continue
            if directory.name.startswith(GROUP_PREFIX):
                yield directory, "image"
                continue
            queue += subdirectories
            dicom_count = sum(map(_may_be_dicom, files))
            is_grouped = any(path.name.startswith(GROUP_PREFIX) for path in subdirectories)
            if dicom_count + sum(map(readers.is_image, files)) > 1 and not is_grouped:
                yield directory, "image"
            if dicom_count > 1 and directory != root:  # frames or flip angles may have a directory each
                yield directory.parent, "image"
            for file in files:
                is_single_dicom = file.suffix.lower() == ".dcm" and len(files) < MAX_LISTED_DICOM_COUNT
                if file.name == SETTINGS_FILE:
                    yield file, "settings"
                elif file.name == COHORT_FILE:
                    yield file, "cohort"
                elif readers.is_image(file) or is_single_dicom:
                    yield file, "image"
                elif readers.is_table(file):
                    yield file, "table"


def _is_listed(name: str) -> bool:
    """Hidden names are not, nor those that are invalid UTF-8, which no message can carry."""
    return not name.startswith(".") and name == name.encode(errors="replace").decode()


def _may_be_dicom(file: Path) -> bool:
    """DICOM files often have no suffix, or one made of digits."""
    return file.suffix.lower().strip(".0123456789") in ("", "dcm", "ima")
