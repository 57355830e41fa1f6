"""The one progress bar."""

import sys
import threading
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

LOG_INTERVAL_S = 30.0  # a log file or a notebook keeps every update


class _ProgressBar(tqdm):
    """A bar with its own lock: tqdm's default is a multiprocessing lock, which starts a tracker process."""


_ProgressBar.set_lock(threading.RLock())


def show_progress(
    iterable: Iterable[Any] | None, description: str, total: int | None = None, unit: str = "it"
) -> tqdm:
    """Return a bar on stderr that appears only if the work is long. Iterate over it, or call `update`."""
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    interval_s = 0.1 if is_terminal else LOG_INTERVAL_S
    return _ProgressBar(
        iterable,
        description,
        total,
        unit=unit,
        unit_scale=(total or 0) >= 10_000,
        delay=1 if is_terminal else LOG_INTERVAL_S / 6,
        mininterval=interval_s,
        maxinterval=max(interval_s, 10),
    )
