import hashlib
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pooch
import pytest

from dcelib import datasets
from dcelib.errors import InputError


@pytest.fixture
def served_file(tmp_path, monkeypatch):
    """A local server that stands in for a download host. Yields the file that it serves."""
    served = tmp_path / "served" / "scan.bin"
    served.parent.mkdir()
    served.write_bytes(b"voxels")
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=served.parent))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.delenv("DCELIB_DATA", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / "cache")
    monkeypatch.setattr(datasets, "DATASETS", {"toy": {"url": f"http://127.0.0.1:{server.server_port}/"}})
    monkeypatch.setattr(datasets, "CHECKSUMS", {"toy/scan.bin": hashlib.sha256(b"voxels").hexdigest()})
    yield served
    server.shutdown()
    server.server_close()


def test_file_is_downloaded_once_and_again_if_damaged(served_file):
    copy = datasets.fetch("toy/scan.bin")
    copy.write_bytes(b"vox")
    assert datasets.fetch("toy/scan.bin").read_bytes() == b"voxels"
    served_file.unlink()
    assert datasets.fetch("toy/scan.bin").read_bytes() == b"voxels"


def test_wrong_or_missing_download_is_refused(served_file, tmp_path):
    served_file.write_bytes(b"other")
    with pytest.raises(InputError, match="SHA-256"):
        datasets.fetch("toy")
    served_file.unlink()
    with pytest.raises(InputError, match="Could not download"):
        datasets.fetch("toy")
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


def test_given_data_directory_is_never_written(served_file, tmp_path, monkeypatch):
    monkeypatch.setenv("DCELIB_DATA", str(tmp_path / "mine"))
    with pytest.raises(InputError, match="missing or altered"):
        datasets.fetch("toy")
    assert not (tmp_path / "mine").exists()


@pytest.mark.parametrize(
    ("name", "shape", "step_s"),
    [("breast", (192, 192, 1, 25), 16.43), ("liver", (96, 64, 5, 75), 4.98)],
)
def test_public_scans_match_their_descriptions(real_data, name, shape, step_s):
    study = datasets.load(name)
    assert study.signal.shape == shape
    assert study.times_s[-1] / (shape[3] - 1) == pytest.approx(step_s, abs=0.02)
    assert "licence" in study.credit
