"""Shortens start-up and exit. The global settings are only for processes that dcelib itself starts."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

GC_THRESHOLD = 100_000  # allocations between collections; at the default they take a tenth of a run
URL_GRAMMAR_MODULE = "rfc3987_syntax"  # optional and unused; it adds a second to importing nbformat


def configure_process() -> None:
    """Collect garbage less often, and not at exit."""
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(gc.freeze)
    sys.modules.setdefault(URL_GRAMMAR_MODULE, None)  # type: ignore[arg-type]


def import_libraries(*module_names: str) -> None:
    """Import modules, and exclude their objects, which never become garbage, from collection."""
    if "nibabel" in sys.modules:  # called from another program, whose objects must stay collectable
        return
    gc.disable()
    try:
        # nibabel would import pydicom, GDCM and requests, for a NIfTI extension that dcelib does not read.
        with hide_module("pydicom"):
            import_module("nibabel")
        for name in module_names:
            import_module(name)
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def hide_module(name: str) -> Iterator[None]:
    """Make `import name` raise `ImportError` within the block, unless it is imported already."""
    sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if sys.modules[name] is None:
            del sys.modules[name]
