"""The widget, which carries messages between the page and the controller."""

from pathlib import Path
from typing import Any

import anywidget
import traitlets

from .controller import Controller
from .panel import WEB_DIRECTORY
from .transport import Message, extract_buffers


class Dashboard(anywidget.AnyWidget):
    """The whole dashboard. It opens on the phantom, and can open what lies under `directory`."""

    _esm = (WEB_DIRECTORY / "loader.js").read_text("utf-8")
    _css = (WEB_DIRECTORY / "style.css").read_text("utf-8")
    modules = traitlets.Dict().tag(sync=True)  # the sources that loader.js links

    def __init__(self, directory: str | Path = ".") -> None:
        super().__init__(modules={path.name: path.read_text("utf-8") for path in WEB_DIRECTORY.glob("*.js")})
        self.controller = Controller(directory, self._send_message)
        self.on_msg(self._receive_request)

    def _send_message(self, message: Message) -> None:
        buffers: list[memoryview] = []
        self.send(extract_buffers(message, buffers), buffers)

    def _receive_request(self, _: Any, request: Message, buffers: list[memoryview]) -> None:
        self.controller.handle_request(request | dict(zip(["data"], buffers)))
