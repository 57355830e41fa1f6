"""Output directories that appear atomically, and never replace a file that dcelib did not write.

Each holds a manifest with the checksum of every file written, which identifies what the user has since
added or edited.
"""

import errno
import hashlib
import json
import logging
import os
import platform
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from dcelib.errors import InputError

__all__ = ["check_free", "compute_checksum", "create_directory_atomically"]

MANIFEST_NAME = ".dcelib-manifest.json"
FILE_MANIFEST_NAME = ".dcelib-files.json"  # for single files in a directory that is the user's
MANIFEST_FORMAT = 1
MAX_LISTED_FILES = 5
# Created by file managers, Jupyter and office programs on opening a result. They move to its replacement.
IGNORED_PATH = re.compile(
    r"(.*/)?(\.DS_Store|\._.*|(eh)?thumbs\.db|desktop\.ini|\.directory|\.ipynb_checkpoints/.*|~\$.*|\.~lock\..*)",
    re.IGNORECASE,
)
# Every file that a format 1 result, which has no manifest, can hold.
FORMAT_1_PATH = re.compile(
    r"report\.html|analysis\.ipynb|settings\.yaml|summary\.json|aif\.csv|curves\.csv|\.inputs\.json"
    r"|maps/((ktrans|kep|ve|vp|fp|ps|delay)(_se)?|auc|iauc60|time_to_peak|r_squared|best_model|flag"
    r"|compartments|fractions|tumour)\.(nii\.gz|json)"
)
_SCRATCH_NAME = re.compile(r"\.(?P<target>.+)\.partial-((?P<host>[0-9a-f]{8})-)?\w+")
_HOST_ID = hashlib.sha256(platform.node().encode(errors="replace")).hexdigest()[:8]

logger = logging.getLogger(__name__)


def compute_checksum(*files: Path) -> str:
    """Compute the SHA-256 checksum of the content of `files`.

    Parameters
    ----------
    *files : Path
        Their order matters; their names and modification times do not.

    Returns
    -------
    str
        Hexadecimal. For one file it equals the output of ``sha256sum``; for several it is the checksum of
        their checksums.

    Examples
    --------
    >>> Path("empty").touch()
    >>> compute_checksum(Path("empty"))[:8]
    'e3b0c442'
    """
    if len(files) == 1:
        with Path(files[0]).open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        return hashlib.sha256("".join(pool.map(compute_checksum, files)).encode()).hexdigest()


def read_manifest(directory: Path, name: str = MANIFEST_NAME) -> dict[str, str] | None:
    """Return the recorded checksums by relative path, or None if `directory` has no valid manifest."""
    with suppress(FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return dict(json.loads((directory / name).read_bytes())["sha256"])
    return None


def check_free(out: Path, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    """Check that writing the directory `out` would lose nothing.

    Parameters
    ----------
    out : Path
        The output directory. It may be absent or empty.
    overwrite : bool
        Whether it may hold earlier output, none of whose files has been edited or added by the user.
    inputs : iterable of Path
        The run's input files and directories, which must lie outside `out`.

    Raises
    ------
    InputError
        Naming the files that would be lost.

    Examples
    --------
    >>> check_free(Path("results/new"), overwrite=False)
    """
    if out.resolve() == Path.cwd() or os.path.ismount(out):  # neither can be renamed
        raise InputError(f"The output needs a directory of its own, such as {out / 'result'}.", "out")
    if not out.exists():
        return
    if not out.is_dir():
        raise InputError(f"{out} is a file. Choose another output directory.", "out")
    if not os.access(out, os.W_OK):
        raise InputError(f"{out} is read-only. Choose another output directory.", "out")
    names = (name for name in _iterate_files(out) if not IGNORED_PATH.fullmatch(name))
    manifest = read_manifest(out)
    if manifest is None and not (out / "summary.json").is_file():
        if name := next(names, None):
            raise InputError(
                f"{out} holds {name} and is not a dcelib result. Choose another output directory.", "out"
            )
        return
    if not overwrite:
        raise InputError(
            f"{out} already holds a result. Choose another output directory, or overwrite it.",
            "out",
            "overwrite",
        )
    for path in inputs:
        if any(form.is_relative_to(out.resolve()) for form in (path.resolve(), path.parent.resolve())):
            raise InputError(
                f"Replacing {out} would delete the input {path.name}. Choose another output directory.", "out"
            )
    if conflicts := sorted(name for name in names if not _is_replaceable(out, name, manifest)):
        listed = ", ".join(conflicts[:MAX_LISTED_FILES])
        if len(conflicts) > MAX_LISTED_FILES:
            listed += f" and {len(conflicts) - MAX_LISTED_FILES} more"
        raise InputError(
            f"Replacing {out} would delete files that were added or edited after it was written: {listed}. "
            "Move them out of it, or choose another output directory.",
            "out",
        )


@contextmanager
def create_directory_atomically(
    output_directory: Path, overwrite: bool = False, inputs: Iterable[Path] = ()
) -> Iterator[Path]:
    """Yield a staging directory that becomes `output_directory`, with a manifest, if the block succeeds.

    A replaced directory passes on its permissions. One without a manifest is renamed to ``NAME.backup``
    instead of deleted, since edits to it cannot be detected.

    Parameters
    ----------
    output_directory, overwrite, inputs
        As for `check_free`.

    Examples
    --------
    >>> with create_directory_atomically(Path("export")) as staging_directory:
    ...     _ = (staging_directory / "table.csv").write_text("label,volume_ml")
    """
    inputs, target = list(inputs), output_directory.resolve()
    remove_stale_directories(target.parent, target.name)
    check_free(output_directory, overwrite, inputs)
    with explain_write_errors(output_directory), _create_scratch_directory(target) as scratch:
        staging = scratch / "result"
        staging.mkdir()
        if target.exists():
            _copy_permissions(target, staging)  # before writing, so that files inherit its group and ACL
        yield staging
        names = sorted(name for name in _iterate_files(staging) if not IGNORED_PATH.fullmatch(name))
        _write_manifest(staging, {name: compute_checksum(staging / name) for name in names})
        check_free(output_directory, overwrite, inputs)  # the user or another run may have written meanwhile
        _publish_directory(staging, target)


@contextmanager
def replace_files(directory: Path, names: Sequence[str]) -> Iterator[list[Path]]:
    """Yield a draft path for each name. If the block succeeds, the drafts become those files of `directory`.

    An existing file is kept as ``NAME.backup.SUFFIX``, unless this function wrote it and it is unchanged.
    """
    drafts = [directory / f".{name}.draft" for name in names]
    try:
        with explain_write_errors(directory):
            directory.mkdir(parents=True, exist_ok=True)
            yield drafts
            checksums = {name: compute_checksum(draft) for name, draft in zip(names, drafts)}
            modified_names = find_modified_files(directory, names)
            for name, draft in zip(names, drafts):
                if (path := directory / name).exists():
                    _copy_permissions(path, draft)
                if name in modified_names and compute_checksum(path) != checksums[name]:
                    backup = path.rename(_find_backup_path(path))
                    logger.warning("The earlier %s may hold edits, so it is kept as %s.", name, backup.name)
                draft.replace(path)
            recorded = read_manifest(directory, FILE_MANIFEST_NAME) or {}
            _write_manifest(directory, recorded | checksums, FILE_MANIFEST_NAME)
    finally:
        for draft in drafts:
            with suppress(OSError):
                draft.unlink()


def find_modified_files(directory: Path, names: Iterable[str]) -> list[str]:
    """Return the `names` that exist in `directory` and differ from what `replace_files` wrote."""
    manifest = read_manifest(directory, FILE_MANIFEST_NAME) or {}
    return [
        name
        for name in names
        if (directory / name).exists() and not _is_replaceable(directory, name, manifest)
    ]


@contextmanager
def explain_write_errors(output_directory: Path) -> Iterator[None]:
    """Convert a full or read-only disk under `output_directory` into an `InputError` with a remedy."""
    try:
        yield
    except OSError as error:
        failed_path = str(error.filename)
        is_scratch = re.search(r"\.partial-|\.draft$|\.dcelib-", failed_path)
        is_output = is_scratch or output_directory.resolve().is_relative_to(failed_path)
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            remedy = "The disk or quota is full: free some space, or choose"
        elif is_output and error.errno in (errno.EROFS, errno.EACCES, errno.ENOTDIR, errno.EEXIST):
            remedy = "Choose"
        else:
            raise
        raise InputError(
            f"Cannot write {output_directory} ({error.strerror}). {remedy} another output directory.", "out"
        ) from None


def remove_stale_directories(parent: Path, target_name: str | None = None) -> None:
    """Remove the scratch directories that killed runs left in `parent`; a live run holds a lock on its own.

    Locks may not be visible between hosts, so another host's directory is removed only if it was made for
    `target_name`, or if that is None.
    """
    from filelock import FileLock

    for scratch in list(parent.glob(".*.partial-*")):
        match = _SCRATCH_NAME.fullmatch(scratch.name)
        if not match or (target_name not in (None, match["target"]) and match["host"] != _HOST_ID):
            continue
        # These subdirectories are created only once the lock is held.
        if scratch.is_symlink() or not any((scratch / name).is_dir() for name in ("result", "replaced")):
            continue
        with suppress(OSError):  # including filelock.Timeout
            with FileLock(scratch / "lock", blocking=False):
                _restore_replaced_directory(scratch, parent / match["target"])
            # Renamed first, so that a writer whose lock is not visible fails instead of publishing a part.
            shutil.rmtree(scratch.rename(parent / f".{match['target']}.partial-{uuid.uuid4().hex}"))


@contextmanager
def _create_scratch_directory(target: Path) -> Iterator[Path]:
    from filelock import FileLock

    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f".{target.name}.partial-{_HOST_ID}-", dir=target.parent))
    try:
        with FileLock(scratch / "lock"):
            yield scratch
    finally:
        _restore_replaced_directory(scratch, target)
        shutil.rmtree(scratch, ignore_errors=True)


def _publish_directory(staging: Path, target: Path) -> None:
    if target.exists():
        names = list(_iterate_files(target))
        for name in filter(IGNORED_PATH.fullmatch, names):
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(target / name, staging / name, follow_symlinks=False)
        for path in [staging, *staging.rglob("*")]:
            if (previous := target / path.relative_to(staging)).exists() and not path.is_symlink():
                _copy_permissions(previous, path)
        if read_manifest(target) is None and "summary.json" in names:
            backup = target.rename(_find_backup_path(target))
            logger.warning(
                "The earlier result has no checksums to detect edits, so it is kept as %s.", backup.name
            )
        else:
            target.rename(staging.with_name("replaced"))
    staging.rename(target)


def _find_backup_path(path: Path) -> Path:
    """Return an unused path beside `path`: ``result.backup``, ``cohort.backup-2.csv`` and so on."""
    stem, suffix = (path.name, "") if path.is_dir() else (path.stem, path.suffix)
    paths = (path.with_name(f"{stem}.backup{f'-{number}' * (number > 1)}{suffix}") for number in count(1))
    return next(backup for backup in paths if not backup.exists(follow_symlinks=False))


def _write_manifest(directory: Path, checksums: dict[str, str], name: str = MANIFEST_NAME) -> None:
    draft = directory / f"{name}.{uuid.uuid4().hex}.draft"
    draft.write_text(json.dumps({"format": MANIFEST_FORMAT, "sha256": checksums}, indent=1) + "\n", "utf-8")
    draft.replace(directory / name)


def _restore_replaced_directory(scratch: Path, target: Path) -> None:
    """Undo a replacement that was interrupted between its two renames."""
    if (scratch / "replaced").exists() and (scratch / "result").exists() and not target.exists():
        (scratch / "replaced").rename(target)


def _copy_permissions(source: Path, destination: Path) -> None:
    """Copy the group, ACLs and mode, as far as the platform and the user's rights allow."""
    with suppress(OSError, AttributeError):
        os.chown(destination, -1, source.stat().st_gid)
    for name in ("system.posix_acl_access", "system.posix_acl_default"):
        with suppress(OSError, AttributeError):
            os.setxattr(destination, name, os.getxattr(source, name))
    with suppress(OSError):  # FAT and some network file systems have no modes
        shutil.copymode(source, destination)


def _iterate_files(directory: Path) -> Iterator[str]:
    """Yield the relative POSIX path of each file and symbolic link, except the manifest."""

    def raise_error(error: OSError) -> None:
        raise error

    for parent, _, names in directory.walk(on_error=raise_error):
        paths = ((parent / name).relative_to(directory).as_posix() for name in names)
        yield from (path for path in paths if path != MANIFEST_NAME)


def _is_replaceable(directory: Path, name: str, manifest: dict[str, str] | None) -> bool:
    if manifest is None:
        return bool(FORMAT_1_PATH.fullmatch(name))
    path = directory / name
    return name in manifest and not path.is_symlink() and compute_checksum(path) == manifest[name]
