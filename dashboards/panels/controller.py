"""Answers the page. The request NAME of messages.d.ts calls `Controller.on_NAME` with the session's lock."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dcelib import Analysis, load_result
from dcelib.errors import InputError
from dcelib.roi.growing import grow_lesion
from dcelib.roi.run_length import encode_outlines
from dcelib.settings import DEMO_PREFIX, Settings
from dcelib.study import Roi

from . import controls, downloads, drawing, views, visits  # noqa: F401 (views registers its panels)
from .cohort import Cohort
from .history import History, Version
from .images import Images
from .library import COHORT_FILE, SETTINGS_FILE, Library
from .panel import TEMPLATES
from .publisher import Publisher
from .scene import Scene, Visit
from .session import Session
from .transport import Message
from .uploads import classify_upload, load_uploaded_settings
from .workspace import UPLOAD_LIMIT_MB, Workspace

logger = logging.getLogger(__name__)

FIRST_VERSION = Version.from_settings(Settings(series=f"{DEMO_PREFIX}phantom"))


class Controller:
    """One user's dashboard. A handler that returns a `Future` replies when that is done."""

    library: Library  # set by `on_connect`, which is the page's first request

    def __init__(self, directory: str | Path, send: Callable[[Message], None]) -> None:
        self._directory, self._send = directory, send
        self.workspace: Workspace | None = None
        self.history = History(versions=[FIRST_VERSION])
        self.publisher = Publisher(send)
        self.scene = Scene()
        self.session = Session(self._send_progress, self._publish_changes)
        self._tool_worker = ThreadPoolExecutor(1)  # drawing tools do not queue behind an analysis
        self._visits: dict[Version, Visit] = {}
        self._cohort: Cohort | None = None
        self._reported_failure: Exception | None = None
        self._pending_settings_file: Path | None = None  # uploaded before the files that it names
        self.session.start_analysis(FIRST_VERSION)

    def handle_request(self, request: Message) -> None:
        request_id, handler = request.pop("id"), f"on_{request.pop('type')}"
        outcome: Future[Any] = Future()
        with self.session.lock:
            try:
                value = getattr(self, handler)(**request)
                outcome = value if isinstance(value, Future) else outcome
                if outcome is not value:
                    outcome.set_result(value)
            except Exception as error:
                outcome.set_exception(error)
            self._publish_changes()
        outcome.add_done_callback(partial(self._send_reply, request_id))

    # Connecting

    def on_connect(self, client_key: str) -> None:
        if self.workspace is None:  # in JupyterLab the kernel outlasts the page, and keeps its workspace
            self.workspace = Workspace(client_key)
            self.library = Library(self._directory, self.workspace)
            self.history = self.workspace.read_history() or self.history
            self._apply_history()
        self.publisher, self._reported_failure = Publisher(self._send), None
        context = {"controls": controls, "downloads": downloads.DOWNLOADS, "upload_limit_mb": UPLOAD_LIMIT_MB}
        self._send({"type": "page", "html": TEMPLATES.get_template("page.html").render(context)})
        self.on_list_files()

    def on_list_files(self) -> None:
        self._send({"type": "files", "entries": list(map(asdict, self.library.list_entries()))})

    def on_get_plotly(self) -> bytes:
        from plotly.offline import get_plotlyjs

        return get_plotlyjs().encode()

    # Editing

    def on_open_source(self, source: str) -> None:
        path = self.library.directory / source
        if path.name == COHORT_FILE:
            self.library.validate_path(path)
            self._cohort = Cohort.read_table(path)
            self.history.cohort_table = path
            self._apply_history()
        else:
            self._push_version(self._load_version(source), reread_files=True)

    def on_set_setting(self, name: str, value: str | bool) -> None:
        self._push_settings(controls.apply_input(self.history.current.settings, name, value))

    def on_set_rois(self, grid_id: int, rois: list[Message]) -> None:
        if grid_id != self.publisher.grid_id:
            raise InputError("That stroke was drawn on the previous scan, so it was not applied.")
        rois, shape = [roi for roi in rois if roi["runs"]], self._get_images().geometry.shape
        if rois != self.publisher.page_rois:
            self.publisher.page_rois = rois
            drawn = [Roi(roi["label"], roi["name"], drawing.decode_mask(roi["runs"], shape)) for roi in rois]
            outline = encode_outlines(drawn)
            # The page shows the corrected series, so a drawing needs no `mask_frame`.
            self._push_settings(self.history.current.settings.replace(outline=outline, mask_frame=None))

    def on_reset_settings(self) -> None:
        self._push_settings(controls.reset_settings(self.history.current))

    def on_reanalyse_result(self) -> None:
        directory = self.history.current.result_directory
        if directory is None or not (directory / SETTINGS_FILE).exists():
            raise InputError(f"This result has no {SETTINGS_FILE}, so its scan is unknown. Open the scan.")
        self.on_open_source(str(directory / SETTINGS_FILE))

    def on_undo_edit(self) -> None:
        self.history.move_index(-1)
        self._apply_history()

    def on_redo_edit(self) -> None:
        self.history.move_index(1)
        self._apply_history()

    # Viewing

    def on_show_panels(self, names: list[str]) -> None:
        self.publisher.visible_panels = names

    def on_select_voxel(self, voxel: list[int] | None) -> None:
        self.scene = replace(self.scene, voxel=tuple(voxel) if voxel else None)

    def on_select_roi(self, name: str) -> None:
        self.scene = replace(self.scene, roi_name=name)

    def on_select_overlay(self, name: str) -> None:
        self.scene = replace(self.scene, overlay=name)

    def on_get_block(self, variant: str, axis: int, index: int) -> np.ndarray | None:
        try:
            return self._get_images().get_block(variant, axis, index)
        except InputError, IndexError:  # the request crossed a change of scan
            return None

    def on_grow_region(self, voxel: tuple[int, int, int]) -> Future[list[int]]:
        if (enhancement := self.session.enhancement) is None:
            raise InputError("Grow needs the scan's enhancement. Give any missing value, or wait for it.")
        voxel_mm, max_volume_ml = (
            self._get_images().geometry.voxel_mm,
            self.history.current.settings.seed_volume_ml,
        )

        def grow_runs() -> list[int]:
            lesion = grow_lesion(enhancement, voxel, voxel_mm, max_volume_ml)
            if lesion.diagnostics:
                self._send_alert(" ".join(map(controls.format_finding, lesion.diagnostics)), "info")
            return drawing.encode_mask(lesion.mask)

        return self._tool_worker.submit(grow_runs)

    def on_interpolate_slices(self, runs: list[int], axis: int) -> Future[list[int]]:
        mask = drawing.decode_mask(runs, self._get_images().geometry.shape)
        return self._tool_worker.submit(lambda: drawing.encode_mask(drawing.interpolate_slices(mask, axis)))

    # Files

    def on_begin_upload(self, byte_count: int) -> int:
        return self.library.workspace.create_batch(byte_count)

    def on_upload_chunk(self, batch: int, name: str, data: bytes | memoryview = b"") -> None:
        self.library.workspace.append_chunk(batch, name, data)

    def on_finish_upload(self, batch: int) -> None:
        workspace, settings = self.library.workspace, self.history.current.settings
        has_scan = "series" in settings.paths() and self.history.current.result_directory is None
        workspace.extract_archives(batch)
        upload = classify_upload(workspace.get_batch_directory(batch), self.library, has_scan)
        self.on_list_files()
        self._pending_settings_file = upload.settings_file or self._pending_settings_file
        if upload.source:
            return self.on_open_source(str(upload.source))
        # Files uploaded while no scan of the user's was open are waiting for one.
        earlier = {name: getattr(settings, name) for name in controls.FILE_KINDS if name in settings.paths()}
        changes = (
            earlier | upload.changes if not has_scan or "series" not in upload.changes else upload.changes
        )
        try:
            if file := self._pending_settings_file:
                self._push_version(Version.from_settings(load_uploaded_settings(file, self.library, changes)))
                self._pending_settings_file = None
        except InputError as error:
            upload.problems.append(controls.format_finding(error))
            self._pending_settings_file = file if error.settings else None
            file = None
        if not file and "series" in upload.changes:
            self._push_version(Version.from_settings(Settings(**changes)))
        elif not file and upload.changes:
            self._push_settings(settings.replace(**upload.changes))
        if upload.problems:
            self._send_alert(" ".join(upload.problems), "error")
        if description := upload.describe_roles(self.library):
            self._send_alert(description, "info")

    def on_delete_uploads(self) -> None:
        uploads = self.library.workspace.uploads
        self.library.workspace.delete_uploads()
        self._pending_settings_file = None
        history = self.history
        kept = [version for version in history.versions if not version.reads_from(uploads)]
        current = FIRST_VERSION if history.current.reads_from(uploads) else history.current
        visits = [version for version in history.visits if not version.reads_from(uploads)]
        self.history = History(versions=kept or [current], index=max(len(kept) - 1, 0), visits=visits)
        self.history.push_version(current)
        self._cohort = None
        self._apply_history()
        self.on_list_files()

    def on_download_file(self, name: str) -> bytes | Future[bytes]:
        if name not in downloads.DOWNLOADS:
            raise InputError(f"name must be one of {', '.join(downloads.DOWNLOADS)}; got {name!r}.")
        version = self.history.current
        if name == SETTINGS_FILE:
            settings = self.session.get_result().settings if version.result_directory else version.settings
            return self.library.workspace.make_portable(settings).to_yaml().encode()
        if name == "rois.nii.gz":
            return downloads.build_mask_file(self.session.rois, self._get_images().geometry, self.library)

        def build_file() -> bytes:
            with self.session.lock:
                if self.session.is_computing:
                    raise InputError(f"The settings changed before {name} was ready. Download it again.")
                result = self.session.get_result()
            return downloads.build_result_file(name, result, self.library)

        return self._queue_job(f"Preparing {name}", build_file)

    # Visits and cohorts

    def on_add_visit(self, source: str) -> None:
        """Add a demo or saved result, or with a blank `source` the result on screen."""
        if len(self.history.visits) == visits.MAX_VISIT_COUNT:
            raise InputError(f"At most {visits.MAX_VISIT_COUNT} visits can be compared. Remove one.")
        version = self._load_version(source) if source else self.history.current
        if version == self.history.current and not self.session.is_computing:
            self._visits[version] = Visit(self._get_name(version), self.session.get_result())
        self.history.visits.append(version)
        self._apply_history()

    def on_remove_visit(self, index: int) -> None:
        del self.history.visits[index : index + 1]
        self._apply_history()

    def on_select_visit_roi(self, name: str) -> None:
        self.scene = replace(self.scene, visit_roi_name=name)

    def on_filter_cohort(self, code: str) -> None:
        self._cohort = self._cohort and replace(self._cohort, code=code)

    def on_step_cohort(self, step: int) -> None:
        if self.scene.cohort:
            self.on_open_source(str(self.scene.cohort.find_neighbour(step)))

    # Internals

    def _load_version(self, source: str) -> Version:
        """Return the version for a demo, a scan, a saved result or a settings file."""
        path = self.library.directory / source
        if source.startswith(DEMO_PREFIX):
            return Version.from_settings(Settings(series=source))
        self.library.validate_path(path)
        if (path / "summary.json").exists():
            return Version.from_settings(Settings(), path)
        settings = Settings.load(path) if path.name == SETTINGS_FILE else Settings(series=str(path))
        self.library.validate_settings(settings)
        return Version.from_settings(settings)

    def _push_settings(self, settings: Settings) -> None:
        if self.history.current.result_directory:
            raise InputError("A saved result is read-only. Press Reanalyse to change it.")
        settings = settings.resolve_paths(self.library.directory)
        self._push_version(self.history.current.model_copy(update={"settings": settings}))

    def _push_version(self, version: Version, reread_files: bool = False) -> None:
        self.library.validate_settings(version.settings, self.history.current.settings)
        self.history.push_version(version)
        self._apply_history(reread_files)

    def _apply_history(self, reread_files: bool = False) -> None:
        """Store the history, and start whatever it now needs."""
        history = self.history
        self.library.workspace.write_history(history)
        if reread_files or history.current != self.session.version:
            if self.session.version and history.current.scan_key != self.session.version.scan_key:
                self.scene = replace(self.scene, voxel=None, roi_name="")
            self.session.start_analysis(history.current, reread_files)
        self._visits = {
            version: self._visits.get(version) or self._start_visit(version) for version in history.visits
        }
        if history.cohort_table and not self._cohort:
            with suppress(InputError):  # deleted or edited since it was opened
                self._cohort = Cohort.read_table(history.cohort_table)

    def _start_visit(self, version: Version) -> Visit:
        visit = Visit(self._get_name(version))

        def load_visit() -> None:
            try:
                directory = version.result_directory
                loaded = replace(
                    visit, result=load_result(directory) if directory else Analysis(version.settings).result
                )
            except Exception as error:
                loaded = replace(visit, failure=self._describe_error(error))
            with self.session.lock:
                self._visits[version] = loaded
                self._publish_changes()

        self._queue_job(f"Opening {visit.name}", load_visit)
        return visit

    def _queue_job[Value](self, text: str, job: Callable[[], Value]) -> Future[Value]:
        """Run `job` after the analyses that were already requested."""

        def run_job() -> Value:
            self._send_progress(text, None)
            try:
                return job()
            finally:
                self._send_progress("", None)

        self._send_progress(text, None)
        return self.session.worker.submit(run_job)

    def _get_images(self) -> Images:
        if self.session.images is None:
            raise InputError("No scan is on screen yet.")
        return self.session.images

    def _get_name(self, version: Version) -> str:
        source = str(version.result_directory or version.settings.series)
        is_demo = source.startswith(DEMO_PREFIX)
        return source.removeprefix(DEMO_PREFIX) if is_demo else self.library.get_label(Path(source))

    def _publish_changes(self) -> None:
        if self.workspace is None:
            return
        session, version = self.session, self.history.current
        self.scene = replace(
            self.scene,
            result=session.result,
            analysis=session.analysis,
            is_failed=session.failure is not None,
            name=self._get_name(version),
            visits=tuple(self._visits[version] for version in self.history.visits),
            cohort=self._cohort and replace(self._cohort, open_directory=version.result_directory),
        )
        self.publisher.publish_images(session)
        self.publisher.publish_panels(self.scene)
        if session.failure and session.failure is not self._reported_failure:
            self._reported_failure = session.failure
            self._send_error(session.failure)
        self.publisher.publish_state(session, self.history)

    def _send_reply(self, request_id: int, outcome: Future[Any]) -> None:
        if error := outcome.exception():
            self._send_error(error)
        self._send(
            {"type": "reply", "id": request_id, "ok": not error, "value": None if error else outcome.result()}
        )

    def _send_progress(self, text: str, fraction: float | None) -> None:
        self._send({"type": "progress", "text": text, "fraction": fraction})

    def _send_error(self, error: BaseException) -> None:
        self._send_alert(self._describe_error(error), "error", getattr(error, "settings", ()))

    def _send_alert(self, text: str, severity: str, settings: tuple[str, ...] = ()) -> None:
        text = self.library.shorten_paths(text)
        self._send({"type": "alert", "text": text, "severity": severity, "settings": settings})

    def _describe_error(self, error: BaseException) -> str:
        if isinstance(error, InputError | OSError):
            text = controls.format_finding(error) if isinstance(error, InputError) else str(error)
            return self.library.shorten_paths(text)
        logger.error("Unexpected error in the dashboard", exc_info=error)
        return f"That failed unexpectedly ({type(error).__name__}: {error}). Undo, or try other settings."
