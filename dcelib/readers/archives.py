"""Zip archives, extracted to a temporary directory within stated limits."""

import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dcelib._utils.files import MAX_FILE_COUNT, translate_read_errors
from dcelib._utils.progress import show_progress
from dcelib.errors import InputError

MAX_EXTRACTED_BYTES = 10 * 10**9  # the largest series that is read, at 2 bytes a sample
ENCRYPTED_FLAG = 0x1


@contextmanager
def extract_archive(path: Path) -> Iterator[Path]:
    """Yield a temporary directory with the content of `path`. Errors name the archive instead of it."""
    with tempfile.TemporaryDirectory(prefix="dcelib-") as name:
        with translate_read_errors(path, "a zip archive"), zipfile.ZipFile(path) as archive:
            entries = archive.infolist()
            # zipfile stops at the size that an entry declares, so the total is binding.
            size = sum(entry.file_size for entry in entries)
            if len(entries) > MAX_FILE_COUNT or size > MAX_EXTRACTED_BYTES:
                raise InputError(
                    f"{path} holds {len(entries):,} files of {size / 1e9:.3g} GB, beyond the limit of "
                    f"{MAX_FILE_COUNT:,} files and {MAX_EXTRACTED_BYTES / 1e9:g} GB. Archive only one scan."
                )
            if any(entry.flag_bits & ENCRYPTED_FLAG for entry in entries):
                raise InputError(f"{path} is encrypted. Extract it, and give the directory.")
            if size > shutil.disk_usage(name).free:
                raise InputError(
                    f"{path} needs {size / 1e9:.3g} GB of temporary space. Extract it, or set TMPDIR."
                )
            for entry in show_progress(entries, "Extracting", unit="file"):
                archive.extract(entry, name)  # drops ".." and absolute prefixes, and creates no link
        try:
            yield Path(name)
        except InputError as error:
            error.message = error.message.replace(name, str(path))
            error.args = (error.message, *error.settings)
            raise error from None
