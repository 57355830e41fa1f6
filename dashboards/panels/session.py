"""Computes the result of the current version off the main thread, and drops superseded work."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from threading import RLock

import numpy as np

from dcelib import Analysis, load_result
from dcelib.errors import InputError
from dcelib.preprocessing import Enhancement
from dcelib.results import Result
from dcelib.roi.run_length import decode_outlines
from dcelib.study import Roi

from .history import Version
from .images import Images

STAGES = {
    "study": "Reading the scan",
    "given_rois": "Reading the ROIs",
    "signal": "Checking and correcting motion",
    "enhancement": "Finding what enhances",
    "rois": "Marking the ROIs",
    "input_function": "Finding the input function",
    "maps": "Fitting the voxel maps",
    "roi_compartments": "Finding the compartments",
    "result": "Collecting the result",
}


class Session:
    """Its attributes change only under `lock`, and `on_change` is then called with the lock held.

    `images`, `rois` and `enhancement` are published as soon as their stages end, so that the scan can be
    viewed and drawn on while it is analysed or lacks a value. `result` is that of an earlier version of the
    same scan while `is_computing`, and None after a `failure`.
    """

    def __init__(self, on_progress: Callable[[str, float], None], on_change: Callable[[], None]) -> None:
        self._on_progress, self._on_change = on_progress, on_change
        self.lock = RLock()
        self.worker = ThreadPoolExecutor(1)
        self.version: Version | None = None
        self.images: Images | None = None
        self.rois: tuple[Roi, ...] = ()
        self.enhancement: Enhancement | None = None
        self.analysis: Analysis | None = None  # of `result`; None for a saved result
        self.result: Result | None = None
        self.failure: Exception | None = None
        self.is_computing = False
        self._revision = 0
        self._last_attempt: Analysis | None = None
        self._last_success: Analysis | None = None

    def start_analysis(self, version: Version, reread_files: bool = False) -> None:
        """Supersede any running analysis with that of `version`."""
        with self.lock:
            previous, self.version = self.version, version
            if previous is None or previous.scan_key != version.scan_key:
                self.images = self.enhancement = self.analysis = self.result = None
                self.rois = ()
            elif (
                self.images
                and version.settings.outline
                and previous.settings.outline != version.settings.outline
            ):
                with suppress(InputError):  # the analysis reports it
                    self.rois = decode_outlines(version.settings.outline, self.images.geometry.shape)
            if reread_files:
                self._last_attempt = self._last_success = None
            self.is_computing, self.failure = True, None
            self._revision += 1
            self.worker.submit(self._compute_version, version, self._revision)

    def get_result(self) -> Result:
        if self.result is None:
            raise InputError("There is no result for these settings.")
        return self.result

    def _compute_version(self, version: Version, revision: int) -> None:
        try:
            if version.result_directory:
                self._load_saved_result(version, revision)
            else:
                self._run_stages(version, revision)
        except Exception as error:
            self._publish(revision, failure=error, result=None, analysis=None, is_computing=False)
        self._on_progress("", 0)

    def _run_stages(self, version: Version, revision: int) -> None:
        with self.lock:
            if revision != self._revision:
                return
            analysis = Analysis(version.settings)
            for earlier in filter(None, [self._last_success, self._last_attempt]):
                analysis.reuse_stages(earlier)
            self._last_attempt = analysis
        are_rois_final = self.result is not None and _has_same_rois(self.result, version)
        for index, (name, text) in enumerate(STAGES.items()):
            if revision != self._revision:
                return
            self._on_progress(text, index / len(STAGES))
            value, images = getattr(analysis, name), self.images
            if name == "study" and (images is None or images.original is not value.signal):
                self._publish(revision, images=Images(value.geometry, value.signal, value.signal))
            elif name == "signal" and images:
                if images.corrected is not value or images.times_s is not analysis.times_s:
                    self._publish(revision, images=replace(images, corrected=value, times_s=analysis.times_s))
            elif name == "rois" or (name == "given_rois" and not are_rois_final):
                self._publish(revision, rois=value)
            elif name == "enhancement":
                self._publish(revision, enhancement=value)
        self._publish(revision, result=value, analysis=analysis, _last_success=analysis, is_computing=False)

    def _load_saved_result(self, version: Version, revision: int) -> None:
        assert version.result_directory is not None
        self._on_progress("Reading the result", 0)
        result = load_result(version.result_directory)
        shape = result.geometry.shape
        volumes = [volume for volume in (result.underlay, result.enhanced_image) if volume is not None]
        series = np.stack(volumes or [np.zeros(shape, np.uint8)], axis=-1)
        rois = tuple(Roi(roi.label, roi.name, roi.to_mask(shape)) for roi in result.rois)
        images = Images(result.geometry, series, series)
        self._publish(revision, images=images, rois=rois, result=result, analysis=None, is_computing=False)

    def _publish(self, revision: int, **attributes: object) -> None:
        with self.lock:
            if revision == self._revision:
                vars(self).update(attributes)
                self._on_change()


def _has_same_rois(result: Result, version: Version) -> bool:
    """Whether the ROIs on screen, which may have been grown or moved, need not give way to those as read."""
    names = ("mask", "mask_label", "seed_voxel", "outline")
    return all(getattr(result.settings, name) == getattr(version.settings, name) for name in names)
