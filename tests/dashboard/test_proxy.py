"""The nginx configuration of docs/dashboard.md, on loopback with a self-signed certificate."""

import re
import shutil
import socket
import ssl
import subprocess
import time
from http.client import HTTPSConnection
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.conftest import skip_or_fail
from tests.dashboard.page import DashboardPage

START_TIMEOUT_S = 60


def wait_for_port(port):
    deadline = time.monotonic() + START_TIMEOUT_S
    while True:
        with socket.socket() as client:
            if client.connect_ex(("127.0.0.1", port)) == 0:
                return
        assert time.monotonic() < deadline, f"nginx did not listen on port {port}"
        time.sleep(0.1)


@pytest.fixture
def proxy_port(server_url, tmp_path):
    if not (nginx := shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")):
        skip_or_fail("nginx is not on PATH")
    request = "req -x509 -newkey rsa:2048 -nodes -keyout dce.key -out dce.crt -subj /CN=127.0.0.1"
    extension = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(["openssl", *request.split(), *extension], cwd=tmp_path, check=True, capture_output=True)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    manual = (Path(__file__).parents[2] / "docs/dashboard.md").read_text("utf-8")
    server = re.search(r"```nginx\n(.*?)```", manual, re.S)[1]
    local = {
        "443": f"127.0.0.1:{port}",
        "127.0.0.1:8866": urlsplit(server_url).netloc,
        "/etc/ssl": str(tmp_path),
    }
    server = re.sub("|".join(map(re.escape, local)), lambda match: local[match[0]], server)
    paths = "".join(
        f"{name}_temp_path {name};" for name in ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
    )
    main = "daemon off; master_process off; pid nginx.pid; events {}"
    configuration = f"{main} http {{ access_log off; {paths} {server} }}"
    (tmp_path / "nginx.conf").write_text(configuration)
    with subprocess.Popen([nginx, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            wait_for_port(port)
            yield port
        finally:
            process.terminate()


def test_documented_proxy_serves_the_dashboard_only_with_the_token(
    proxy_port, browser, server_url, data_directory, tmp_path
):
    context = ssl.create_default_context(cafile=tmp_path / "dce.crt")
    for path in ["/", "/voila/static/voila.js"]:
        connection = HTTPSConnection("127.0.0.1", proxy_port, context=context)
        connection.request("GET", path)
        assert connection.getresponse().status == 403
        connection.close()

    url = f"https://127.0.0.1:{proxy_port}/?{urlsplit(server_url).query}"
    dashboard = DashboardPage(browser, url, ignore_https_errors=True)
    dashboard.upload_files(data_directory / "labels.nii.gz")
    assert dashboard.get_control("roi").locator("option").count() == 2
    assert "mask: labels.nii.gz" in dashboard.download_file("settings.yaml", tmp_path).read_text()
    cookies = dashboard.page.context.cookies()
    assert cookies and all(cookie["secure"] for cookie in cookies)
    dashboard.page.close()
