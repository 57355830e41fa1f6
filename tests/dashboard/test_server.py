import os
import socket
import time
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
from click.testing import CliRunner

from dcelib.cli import main
from dcelib.cli.server import WORKSPACE_RETENTION_S, remove_expired_workspaces

KERNEL_ID = "00000000-0000-0000-0000-000000000000"


def fetch_path(server_url, path):
    connection = HTTPConnection(urlsplit(server_url).netloc, timeout=120)
    connection.request("GET", path)
    with connection.getresponse() as response:
        return response.status, response.read()


def test_url_is_on_loopback_with_a_long_token(server_url):
    parts = urlsplit(server_url)
    assert parts.hostname == "127.0.0.1"
    assert len(parts.query.removeprefix("token=")) >= 32


@pytest.mark.parametrize(
    "path",
    [
        "/",
        "/?token=wrong",
        "/?token=",
        "/voila/files/web/main.js",
        "/voila/static/voila.js",
        "/voila/templates/lab/static/voila-style.js",
        "/voila/labextensions/anywidget/package.json",
        "/voila/api/themes/@jupyterlab/theme-light-extension/index.css",
        f"/api/kernels/{KERNEL_ID}",
        f"/api/kernels/{KERNEL_ID}/channels",
        f"/voila/query/{KERNEL_ID}",
    ],
)
def test_nothing_is_served_without_the_token(server_url, path):
    status, body = fetch_path(server_url, path)
    assert status == 403
    assert b"needs its token" in body


def test_token_gives_access_to_static_assets_but_no_files(server_url):
    query = "?" + urlsplit(server_url).query
    assert fetch_path(server_url, "/voila/static/voila.js" + query)[0] == 200
    for name in ["web/main.js", "dashboard.ipynb", "scan.nii.gz"]:
        assert fetch_path(server_url, f"/voila/files/{name}{query}")[0] == 403


def test_missing_directory_or_used_port_gives_one_message(tmp_path):
    result = CliRunner().invoke(main, ["dashboard", str(tmp_path / "absent")])
    assert result.exit_code == 1 and "is not a directory" in result.output
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = CliRunner().invoke(
            main, ["dashboard", str(tmp_path), "--port", str(listener.getsockname()[1])]
        )
    assert result.exit_code == 1 and "Choose another --host or --port" in result.output


def test_only_expired_workspaces_are_removed(tmp_path):
    for name, age_s in [("recent", WORKSPACE_RETENTION_S - 60), ("expired", WORKSPACE_RETENTION_S + 60)]:
        (tmp_path / name / "uploads").mkdir(parents=True)
        os.utime(tmp_path / name, (time.time() - age_s,) * 2)
    remove_expired_workspaces(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["recent"]
