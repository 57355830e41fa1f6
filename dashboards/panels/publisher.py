"""Sends the page whatever differs from what it was last sent."""

from collections.abc import Callable

from .controls import format_values
from .drawing import encode_mask
from .history import History
from .images import Images
from .panel import get_inputs, render_panel
from .scene import Scene
from .session import Session
from .transport import Message


class Publisher:
    """One page's copy of the state. A page that connects gets a new publisher, and so is sent everything."""

    def __init__(self, send: Callable[[Message], None]) -> None:
        self.send = send
        self.grid_id = 0
        self.visible_panels: list[str] = []
        self.page_rois: list[Message] = []
        self._image_id = 0
        self._images: Images | None = None
        self._rois: object = None
        self._state: Message = {}
        self._panel_inputs: dict[str, list[object]] = {}

    def publish_images(self, session: Session) -> None:
        images, previous = session.images, self._images
        if images is not previous:
            self._images = images
            if not (images and previous and images.geometry.shape == previous.geometry.shape):
                self.grid_id, self.page_rois, self._rois = self.grid_id + 1, [], None
            if not (images and previous and images.corrected is previous.corrected):
                self._image_id += 1
            grid = images and images.describe_grid() | {"id": self.grid_id, "image_id": self._image_id}
            self.send({"type": "grid", "grid": grid})
        if images and session.rois is not self._rois:
            self._rois = session.rois
            rois = [
                {"name": r.name, "label": int(r.label), "runs": encode_mask(r.mask)} for r in session.rois
            ]
            if rois != self.page_rois:
                self.page_rois = rois
                self.send({"type": "rois", "rois": rois})

    def publish_panels(self, scene: Scene) -> None:
        # Hidden panels that are out of date are forgotten too, or they would keep an earlier scan in memory.
        current = {name: old for name, old in self._panel_inputs.items() if old == get_inputs(name, scene)}
        contents = {name: render_panel(name, scene) for name in self.visible_panels if name not in current}
        self._panel_inputs = current | {name: get_inputs(name, scene) for name in contents}
        if contents:
            self.send({"type": "panels", "contents": contents})

    def publish_state(self, session: Session, history: History) -> None:
        status = "computing" if session.is_computing else "failed" if session.failure else "ready"
        version = history.current
        if version.result_directory and session.result:  # the controls show the stored settings
            version = version.model_copy(update={"settings": session.result.settings})
        state = {
            "type": "state",
            "values": format_values(version),
            "can_undo": history.index > 0,
            "can_redo": history.index < len(history.versions) - 1,
            "is_saved": version.result_directory is not None,
            "status": status,
        }
        if state != self._state:
            self._state = state
            self.send(state)
