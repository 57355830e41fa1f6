"""Directory traversal, size-limited text input, and one message for each way that a read can fail."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from traceback import walk_tb

from dcelib.errors import InputError

MAX_TEXT_BYTES = 20_000_000
MAX_FILE_COUNT = 200_000
# Raised by dcelib's own code, these mean a bug. Raised inside a parser, they mean a malformed file.
_BUG_TYPES = (ArithmeticError, AssertionError, AttributeError, LookupError, NameError, TypeError)


class DamagedFileError(InputError):
    """A file that is malformed or truncated, as opposed to one in an unsupported format."""

    def __init__(self, path: Path | str, expected: str = "") -> None:
        cause = f"damaged, truncated or not {expected}" if expected else "damaged or truncated"
        super().__init__(f"{path} is {cause}. Copy or export it again.")

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return InputError, (self.message,)


@contextmanager
def translate_read_errors(path: Path | str, expected: str = "") -> Iterator[None]:
    """Turn a parser's failure into an `InputError`, without its text, which may quote a header.

    Enclose only the calls that parse `path`. `expected` names the format, as in "a NIfTI image".
    """
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError as error:
        raise InputError(f"{error.filename or path} does not exist. Check the path.") from None
    except ModuleNotFoundError as error:
        raise InputError(f"Reading {path} needs the package {error.name}. Install it.") from None
    except MemoryError:
        raise InputError(f"{path} does not fit in memory. Crop it, or use a larger machine.") from None
    except NotImplementedError:
        raise InputError(f"{path} uses an unsupported encoding. Export it without compression.") from None
    except Exception as error:
        # A negative offset from a malformed header gives EINVAL; a bad gzip stream has no errno.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
        *_, (frame, _) = walk_tb(error.__traceback__)
        if isinstance(error, _BUG_TYPES) and frame.f_globals.get("__name__", "").startswith("dcelib."):
            raise
        raise DamagedFileError(path, expected) from None


def walk_files(directory: Path, skip_markers: tuple[str, ...] = ()) -> list[Path]:
    """Return the visible files under `directory`, sorted, following each symbolic link once.

    A subdirectory that holds a file named in `skip_markers` is skipped, and so is a link to an ancestor.
    """
    root = directory.resolve()
    files: list[Path] = []
    visited = {root, *root.parents}
    pending = [directory]
    for parent in pending:
        try:
            with os.scandir(parent) as iterator:
                entries = sorted(iterator, key=lambda entry: entry.name)
        except OSError:
            continue
        if parent != directory and any(entry.name in skip_markers for entry in entries):
            continue
        for entry in entries:
            if entry.name.startswith("."):
                continue
            path = parent / entry.name
            kind = path if entry.is_symlink() else entry  # a DirEntry raises on a cycle of links
            if kind.is_file():
                files.append(path)
            elif kind.is_dir() and (target := path.resolve()) not in visited:
                visited.add(target)
                pending.append(path)
        if len(files) + len(pending) > MAX_FILE_COUNT:
            raise InputError(
                f"{directory} is beyond the limit of {MAX_FILE_COUNT:,} files. Give one scan's directory."
            )
    return sorted(files, key=str)


def read_small_file(path: Path) -> bytes:
    """Return the content of a table, sidecar or header of at most `MAX_TEXT_BYTES`."""
    with translate_read_errors(path):
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(
                f"{path} is beyond the limit of {MAX_TEXT_BYTES // 10**6} MB. Is it the right file?"
            )
        return path.read_bytes()
