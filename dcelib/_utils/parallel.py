"""How the inner loops are compiled and spread over the cores."""

import os
import stat
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba

from dcelib import __version__

Progress = Callable[[int], object]

_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"contract", "arcp", "nsz"},  # NaN keeps its meaning
    "no_cfunc_wrapper": True,
    "_nrt": False,  # the kernels allocate nothing, so they need not count references to arrays
}

# For functions that only other compiled functions call.
helper: Any = numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)  # type: ignore[call-overload]


def kernel(function: Callable) -> Any:
    """Compile `function` on first use, and cache the machine code on disk.

    Numba caches beside the source or in the home directory. Where both are read-only, the cache goes to a
    private temporary directory.
    """
    with suppress(RuntimeError):  # Numba found no writable directory
        return numba.njit(cache=True, **_OPTIONS)(function)
    config: Any = numba.config
    previous_directory = config.CACHE_DIR
    try:
        config.CACHE_DIR = str(_create_private_cache_directory())
        return numba.njit(cache=True, **_OPTIONS)(function)
    except OSError, RuntimeError:
        return numba.njit(**_OPTIONS)(function)
    finally:
        config.CACHE_DIR = previous_directory


def _create_private_cache_directory() -> Path:
    """Return a directory that only this user can write: loading a cache executes the code in it."""
    user_id = os.geteuid() if hasattr(os, "geteuid") else 0  # on Windows the temporary directory is per user
    directory = Path(tempfile.gettempdir(), f"dcelib-cache-{user_id}")
    directory.mkdir(0o700, exist_ok=True)
    status, parent_mode = directory.lstat(), directory.parent.stat().st_mode
    is_private = stat.S_ISDIR(status.st_mode) and status.st_uid == user_id and not status.st_mode & 0o077
    is_replaceable = parent_mode & 0o022 and not parent_mode & stat.S_ISVTX
    if os.name == "posix" and (not is_private or is_replaceable):
        raise PermissionError(f"{directory} can be modified by other users.")
    return directory / __version__  # Numba does not notice a change to a helper in another file


def get_thread_count() -> int:
    """Return the number of cores, or the lower limit that NUMBA_NUM_THREADS or OMP_NUM_THREADS sets."""
    values = [os.environ.get(name, "") for name in ("NUMBA_NUM_THREADS", "OMP_NUM_THREADS")]
    limits = [int(text) for text in values if text.isdigit() and int(text)]
    return min([numba.config.NUMBA_DEFAULT_NUM_THREADS, *limits])  # type: ignore[attr-defined]


def run_in_chunks(
    function: Callable[[slice], None], item_count: int, chunk_size: int, progress: Progress | None = None
) -> None:
    """Call `function` in threads, on slices of `range(item_count)`, and `progress` with each length."""
    chunks = [slice(start, min(start + chunk_size, item_count)) for start in range(0, item_count, chunk_size)]
    thread_count = min(get_thread_count(), len(chunks))
    pool = ThreadPoolExecutor(max(thread_count, 1))
    try:
        for chunk, _ in zip(chunks, (pool.map if thread_count > 1 else map)(function, chunks)):
            if progress:
                progress(chunk.stop - chunk.start)
    finally:
        pool.shutdown(cancel_futures=True)
