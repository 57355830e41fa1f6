"""One user's private directory on the server: their uploads and their history."""

import hashlib
import os
import shutil
import tempfile
import threading
import time
import zipfile
from contextlib import suppress
from pathlib import Path

from dcelib.errors import InputError
from dcelib.settings import Settings

from .history import History

UPLOAD_LIMIT_MB = 1000  # for each user, in all, with archives unpacked
MAX_ARCHIVE_FILE_COUNT = 100_000
HEARTBEAT_INTERVAL_S = 60
ROOT_PREFIX = ".dcelib-uploads-"
GROUP_PREFIX = "dcelib-group-"  # a directory of links to the uploaded files that form one series


class Workspace:
    """The directory of the user whose browser tab holds `client_key`.

    `dcelib dashboard` names the parent directory in DCELIB_WORKSPACES, so that it outlasts a kernel.
    Elsewhere the workspace lasts as long as the kernel.
    """

    def __init__(self, client_key: str) -> None:
        if root := os.environ.get("DCELIB_WORKSPACES"):
            self.root = Path(root).resolve()
        else:
            self._temporary_directory = tempfile.TemporaryDirectory(prefix=ROOT_PREFIX)
            self.root = Path(self._temporary_directory.name).resolve()
        # Hashed, since paths appear on the page and the key gives access to the workspace.
        self.directory = self.root / hashlib.sha256(client_key.encode()).hexdigest()[:32]
        self.uploads = self.directory / "uploads"
        self.uploads.mkdir(parents=True, exist_ok=True)
        self._byte_count = sum({(s := path.stat()).st_ino: s.st_size for path in self.list_files()}.values())
        if root:
            threading.Thread(target=self._run_heartbeat, daemon=True).start()

    def _run_heartbeat(self) -> None:
        """Touch the directory while this kernel lives, so that the server does not delete it."""
        while True:
            with suppress(OSError):
                os.utime(self.directory)
            time.sleep(HEARTBEAT_INTERVAL_S)

    def read_history(self) -> History | None:
        path = self.directory / "history.json"
        return History.model_validate_json(path.read_bytes()) if path.exists() else None

    def write_history(self, history: History) -> None:
        draft = self.directory / "history.draft"
        draft.write_text(history.model_dump_json(exclude_defaults=True), "utf-8")
        draft.replace(self.directory / "history.json")

    def list_files(self) -> list[Path]:
        return [path for path in self.uploads.rglob("*") if path.is_file()]

    def list_batches(self) -> list[Path]:
        """Return each upload's directory, oldest first."""
        return sorted(self.uploads.iterdir(), key=lambda path: int(path.name))

    def create_batch(self, byte_count: int) -> int:
        """Return the number of a new upload, or refuse one of `byte_count` bytes."""
        self._check_limit(byte_count)
        batch = time.time_ns() // 1000  # never reused, so no cached stage refers to a deleted upload
        self.get_batch_directory(batch).mkdir()
        return batch

    def get_batch_directory(self, batch: int) -> Path:
        return self.uploads / f"{batch:d}"

    def append_chunk(self, batch: int, name: str, chunk: bytes | memoryview) -> None:
        if name in ("", ".", "..") or name != Path(name).name:
            raise InputError(f"{name!r} is not a valid file name. Rename the file.")
        self._check_limit(len(chunk))
        self._byte_count += len(chunk)
        with (self.get_batch_directory(batch) / name).open("ab") as stream:
            stream.write(chunk)

    def extract_archives(self, batch: int) -> None:
        """Replace each zip of an upload with a directory of its contents."""
        for path in list(self.get_batch_directory(batch).glob("*.zip", case_sensitive=False)):
            try:
                with zipfile.ZipFile(path) as archive:
                    members = [item for item in archive.infolist() if "__MACOSX" not in item.filename]
                    if len(members) > MAX_ARCHIVE_FILE_COUNT:
                        raise InputError(
                            f"{path.name} holds over {MAX_ARCHIVE_FILE_COUNT:,} files. Split it."
                        )
                    growth = sum(item.file_size for item in members) - path.stat().st_size
                    self._check_limit(growth)
                    self._byte_count += growth
                    archive.extractall(path.with_suffix(""), members)
            except (zipfile.BadZipFile, RuntimeError) as error:
                raise InputError(f"{path.name} is damaged or encrypted. Upload its files.") from error
            finally:
                path.unlink()

    def delete_uploads(self) -> None:
        for directory in self.list_batches():
            shutil.rmtree(directory)
        self._byte_count = 0

    def get_upload_name(self, path: Path) -> str:
        """Return an upload's path as it is beside the user's own copy of the files."""
        if path.name.startswith(GROUP_PREFIX):
            return "."
        return Path(*path.relative_to(self.uploads).parts[1:]).as_posix()

    def make_portable(self, settings: Settings) -> Settings:
        """Return `settings` with relative paths in place of the server's paths to uploads."""

        def convert(value: object) -> object:
            if isinstance(value, tuple):
                return tuple(map(convert, value))
            is_upload = isinstance(value, str) and value.startswith(str(self.uploads))
            return self.get_upload_name(Path(str(value))) if is_upload else value

        return settings.model_copy(update={name: convert(value) for name, value in settings})

    def _check_limit(self, byte_count: int) -> None:
        if self._byte_count + byte_count > UPLOAD_LIMIT_MB * 10**6:
            raise InputError(
                f"With {byte_count / 1e6:,.0f} MB more, uploads would pass the limit of "
                f"{UPLOAD_LIMIT_MB:,} MB. Delete your uploads, or copy the scan into the data directory."
            )
