import importlib
import os
import sys
import tempfile

import numba
import pytest
from numba.core import caching

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses POSIX owners and modes")


@pytest.fixture
def import_kernel(tmp_path, monkeypatch):
    """Import a compiled function afresh, with neither its own directory nor the home directory writable."""
    (tmp_path / "temporary").mkdir(0o700)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setattr(caching.CacheImpl, "_locator_classes", [caching.UserProvidedCacheLocator])
    source = tmp_path / "example.py"
    source.write_text(
        "from dcelib._utils.parallel import kernel\n@kernel\ndef double(x):\n    return 2 * x\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda: importlib.reload(importlib.import_module("example")).double
    del sys.modules["example"]


def test_read_only_install_reuses_private_cache(import_kernel, tmp_path):
    assert import_kernel()(2) == 4
    function = import_kernel()
    assert function(3) == 6 and function.stats.cache_hits.total() == 1
    (directory,) = (tmp_path / "temporary").iterdir()
    assert directory.stat().st_mode & 0o777 == 0o700 and not numba.config.CACHE_DIR


@pytest.mark.parametrize("kind", ["shared", "link", "shared_parent"])
def test_cache_that_others_can_modify_is_not_used(import_kernel, tmp_path, kind):
    directory = tmp_path / "temporary" / f"dcelib-cache-{os.geteuid()}"
    if kind == "link":
        directory.symlink_to(tmp_path)
    else:
        directory.mkdir(0o700)
        (directory if kind == "shared" else directory.parent).chmod(0o777)
    assert import_kernel()(2) == 4
    assert not list(tmp_path.rglob("*.nbi"))
