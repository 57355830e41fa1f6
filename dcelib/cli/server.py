"""Start Voila on the dashboard, so that only someone with the printed link gets anything from it."""

import asyncio
import html
import logging
import os
import re
import secrets
import shutil
import socket
import tempfile
import threading
import time
import webbrowser
from contextlib import suppress
from pathlib import Path
from typing import Any

import zmq
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_server.base.handlers import JupyterHandler
from tornado.httpserver import HTTPServer
from tornado.ioloop import IOLoop, PeriodicCallback
from tornado.netutil import bind_sockets
from tornado.web import Finish
from traitlets.config import Config
from voila.app import Voila

from dcelib import bundled
from dcelib.errors import InputError

__all__ = ["remove_expired_workspaces", "serve"]

DEFAULT_PORT = 8866
WORKSPACE_RETENTION_S = 3600  # after a visitor's kernel has stopped; until then a reload restores their work
CLEANUP_INTERVAL_MS = 60_000
MISSING_TOKEN_MESSAGE = (
    "This dashboard needs its token. Open the whole link that `dcelib dashboard` printed.\n"
)
HEADERS = {
    # The browser itself then refuses any request to another host.
    "Content-Security-Policy": "default-src 'self' 'unsafe-inline' 'unsafe-eval' blob: data:; "
    "frame-ancestors 'none'",
    "Referrer-Policy": "same-origin",
}
# Voila's template links to icons on a CDN, which the dashboard does not use.
_REMOTE_STYLESHEET = re.compile(r'<link rel="stylesheet" href="https://[^>]*>')


class _TokenMixin:
    """Mixed into every handler: Voila's own token leaves its static files and /voila/files/ open."""

    async def prepare(self: Any) -> None:
        await super().prepare()  # type: ignore[misc]
        if self.current_user is None:
            self.set_status(403)
            self.set_header("Content-Type", "text/plain")
            raise Finish(MISSING_TOKEN_MESSAGE)
        _ = self.xsrf_token  # sets the cookie without which a closing page cannot stop its kernel

    def write(self, chunk: Any) -> None:
        super().write(_REMOTE_STYLESHEET.sub("", chunk) if isinstance(chunk, str) else chunk)  # type: ignore[misc]


class _EnvironmentKernelSpecManager(KernelSpecManager):
    def _kernel_dirs_default(self) -> list[str]:
        return []  # so a user's "python3" kernel from another environment cannot be picked


class _Server(Voila):
    sockets: list[socket.socket]

    def init_handlers(self) -> list[Any]:
        guarded = []
        for pattern, handler, *options in super().init_handlers():
            # /voila/query/ would repeat a visitor's query, token included.
            if not re.search("login|logout|/voila/query/", pattern):
                extra = () if issubclass(handler, JupyterHandler) else (JupyterHandler,)
                guarded.append(
                    (pattern, type(handler.__name__, (_TokenMixin, *extra, handler), {}), *options)
                )
        return guarded

    def listen(self) -> None:
        HTTPServer(self.app).add_sockets(self.sockets)
        host = socket.gethostname() if self.ip in ("", "0.0.0.0", "::") else self.ip
        url = f"http://{f'[{host}]' if ':' in host else host}:{self.port}/?token={self.token}"
        print(f"The dashboard is at {url}\nPress Ctrl-C to stop it.", flush=True)
        if self.open_browser:
            # Through a private file, since other users can read a browser's command line.
            page = Path(self.connection_dir, "open.html")
            page.write_text(f'<meta http-equiv="refresh" content="0; url={html.escape(url)}">', "utf-8")
            threading.Thread(target=webbrowser.open, args=[page.as_uri()], daemon=True).start()
        self.ioloop = IOLoop.current()
        PeriodicCallback(lambda: remove_expired_workspaces(self.workspaces), CLEANUP_INTERVAL_MS).start()
        try:
            with suppress(KeyboardInterrupt):
                self.ioloop.start()
        finally:
            self.stop()

    def init_settings(self) -> dict[str, Any]:
        # Voila deletes `connection_dir` when it stops, so uploads go with it even if a kernel was killed.
        self.workspaces = Path(tempfile.mkdtemp(prefix=".dcelib-uploads-", dir=self.connection_dir))
        os.environ |= {"TMPDIR": self.connection_dir, "DCELIB_WORKSPACES": str(self.workspaces)}
        return super().init_settings()


def remove_expired_workspaces(root: Path) -> None:
    """Delete each visitor's directory under `root` that no kernel has touched for the retention time."""
    for directory in root.iterdir():
        if time.time() - directory.stat().st_mtime > WORKSPACE_RETENTION_S:
            shutil.rmtree(directory, ignore_errors=True)


def serve(directory: Path, host: str = "127.0.0.1", port: int | None = None, browser: bool = True) -> None:
    """Serve the dashboard until interrupted. Visitors can open what lies under `directory`."""
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory. Give the directory that holds the scans.")
    sockets = _bind_port(host, port)
    os.environ["DCELIB_FOLDER"] = str(directory.resolve())
    logging.getLogger("tornado.general").setLevel(logging.ERROR)
    asyncio.set_event_loop(asyncio.new_event_loop())
    options = {
        "VoilaConfiguration": {
            "file_denylist": [".*"],
            "show_tracebacks": True,
            "allow_template_override": "NO",
            "allow_theme_override": "NO",
            "extension_denylist": ["jupyterlab-plotly"],  # the dashboard brings its own plotly.js
            "kernel_spec_manager_class": _EnvironmentKernelSpecManager,
            "preheat_kernel": True,  # the next visitor's phantom is analysed before they come
        },
        "VoilaKernelManager": {"fill_delay": 4},  # after the present visitor's page has loaded
        # Or any user of this machine could listen to a kernel's output on loopback.
        "KernelManager": {"transport_encryption": "auto" if zmq.has("curve") else "disabled"},
        "MappingKernelManager": {"cull_idle_timeout": 900},  # only kernels whose page has gone
    }
    server = _Server(
        config=Config(options),
        config_file_paths=[],  # a stray voila.json must not loosen any of this
        notebook_path=str(bundled.DASHBOARDS / "dashboard.ipynb"),
        ip=host,
        port=sockets[0].getsockname()[1],
        token=secrets.token_hex(24),
        open_browser=browser,
        log_level=logging.ERROR,
        tornado_settings={
            "headers": HEADERS,
            "log_function": lambda _: None,  # URLs hold the token
            "allow_unauthenticated_access": True,  # _TokenMixin refuses, in place of a login page
        },
    )
    server.sockets = sockets
    server.initialize([])
    server.start()


def _bind_port(host: str, port: int | None) -> list[socket.socket]:
    if port is None:
        with suppress(OSError):
            return bind_sockets(DEFAULT_PORT, host)
    try:
        return bind_sockets(port or 0, host)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}, port {port or DEFAULT_PORT}: {error.strerror}. "
            "Choose another --host or --port."
        ) from None
