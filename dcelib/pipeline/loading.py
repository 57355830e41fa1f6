"""The stages that read the inputs: the series, its frame times, the given ROIs and the T1 and B1 data."""

from dataclasses import replace
from typing import Any

import numpy as np

from dcelib import readers
from dcelib.errors import InputError, MissingValueError
from dcelib.pipeline.cache import StageCache, record_diagnostics, record_value, stage
from dcelib.roi.run_length import decode_outlines
from dcelib.settings import ASSUMED, DEMO_PREFIX, Settings
from dcelib.study import FlipSeries, Roi, Study

# Diagnostics that these settings resolve are recorded by the stages that read the settings, so that
# changing one does not read the scan again.
OVERRIDES = {"frame_time", "times", "t1", "vfa"}


class LoadingStages(StageCache):
    """The inputs as read, on the series' grid."""

    @stage
    def study(self) -> Study:
        """The scan as read."""
        series = self.get_setting("series")
        if series is None:
            raise MissingValueError("No scan was given: name its file or directory as the series.", "series")
        if isinstance(series, Study):
            study = series
        elif isinstance(series, str) and series.startswith(DEMO_PREFIX):
            from dcelib import datasets  # its downloader and phantom would slow every other run

            study = datasets.load(series.removeprefix(DEMO_PREFIX))
        else:
            study = readers.read_study(series, self.get_setting("series_number"))
        record_diagnostics(*(each for each in study.diagnostics if not OVERRIDES & {*each.settings}))
        return study

    @stage
    def times_s(self) -> np.ndarray:
        """(frames,) seconds from the first frame."""
        study, frame_count = self.study, self.study.signal.shape[3]
        if (table := self.get_setting("times")) is not None:
            times, source = readers.read_times(table, frame_count, note=record_diagnostics), "given"
        elif step := self.get_setting("frame_time"):
            times, source = step * np.arange(frame_count), "given"
        elif study.times_s is not None:
            times, source = study.times_s, study.sources.get("times_s", "the files")
        else:
            cause = study.sources.get("times_s", "the files do not state them").rstrip(".")
            raise MissingValueError(
                f"The frame times are unknown ({cause}). Give the time between frames in seconds, or a "
                "table of times.",
                "frame_time",
            )
        self._record_unless_overridden("frame_time", "times")
        record_value("frame_time", float(np.median(np.diff(times))), source)
        return times

    def _record_unless_overridden(self, *names: str) -> None:
        """Record the study's diagnostics that any of the settings `names` resolves, unless one is set."""
        for diagnostic in self.study.diagnostics:
            resolving = [name for name in names if name in diagnostic.settings]
            if resolving and all(self.get_setting(name) is None for name in resolving):
                record_diagnostics(diagnostic)

    def value(self, name: str) -> Any:
        """Return an acquisition value: as given, else as the files state it, else assumed."""
        for value, source in [
            (self.get_setting(name), "given"),
            (self.study.stated.get(name), self.study.sources.get(name, "the files")),
            self.get_default(name),
        ]:
            if value is not None:
                return record_value(name, value, source)
        raise _create_missing_value_error([name])

    def get_default(self, name: str) -> tuple[Any, str]:
        """Return the value and source of an acquisition value that neither settings nor files supply."""
        return ASSUMED.get(name), "assumed"

    @stage
    def is_concentration(self) -> bool:
        """Whether the series is already in mM."""
        if self.get_setting("concentration"):
            readers.check_concentration(self.study.signal)
        return bool(self.get_setting("concentration") or self.study.stated.get("concentration"))

    def require_values(self) -> None:
        """Ask for all the unknown values in one message, before any long work."""
        required = [] if self.is_concentration else ["tr_ms", "flip"]
        unknown = [
            name for name in required if name not in self.study.stated and self.get_setting(name) is None
        ]
        try:
            _ = self.times_s
        except MissingValueError as error:
            if unknown:
                message = f"{error.message} {_create_missing_value_error(unknown).message}"
                raise MissingValueError(message, *error.settings, *unknown) from None
            raise
        if unknown:
            raise _create_missing_value_error(unknown)

    @property
    def reader_options(self) -> dict[str, Any]:
        """The keyword arguments for reading any mask or map."""
        return {"note": record_diagnostics, "alignment": self.get_setting("alignment")}

    @stage
    def given_rois(self) -> tuple[Roi, ...]:
        """The ROIs of the mask files, the drawing or the data set; empty if one is to be grown."""
        study = self.study
        if (paths := self.get_setting("mask")) is not None:
            return readers.read_rois(paths, study, self.get_setting("mask_label"), **self.reader_options)
        if text := self.get_setting("outline"):
            return decode_outlines(text, study.shape)
        if study.tumour is None or self.get_setting("seed_voxel"):
            return ()
        return (Roi(1, "Tumour", study.tumour),)

    @stage
    def given_reference_mask(self) -> np.ndarray | None:
        """(x, y, z) bool: the reference tissue, if one is given."""
        path = self.get_setting("reference_mask")
        return None if path is None else readers.read_mask(path, self.study, **self.reader_options)

    @stage
    def given_b1(self) -> np.ndarray | None:
        """(x, y, z) actual over nominal flip angle, if a map is given."""
        path = self.get_setting("b1")
        return None if path is None else readers.read_b1_map(path, self.study, **self.reader_options)

    @stage
    def given_t1(self) -> float | np.ndarray | FlipSeries | None:
        """Tissue T1 in seconds, as a number or a map, or the flip series to fit it from; None if unknown."""
        t1, path, flips = map(self.get_setting, ("t1", "vfa", "vfa_flips"))
        if isinstance(t1, float):
            return record_value("t1", readers.convert_t1_to_seconds(t1, note=record_diagnostics), "given")
        if t1 is not None:
            record_value("t1", "a map", "given")
            return readers.read_t1_map(t1, self.study, **self.reader_options)
        if path is not None:
            return readers.read_vfa(path, self.study, flips, **self.reader_options)
        self._record_unless_overridden("t1", "vfa")
        found = self.study.vfa
        if flips and (found is None or len(flips) != len(found.flips)):
            raise InputError("vfa_flips needs vfa, with an image for each angle.", "vfa", "vfa_flips")
        return replace(found, flips=np.array(flips)) if flips and found else found


def _create_missing_value_error(names: list[str]) -> MissingValueError:
    required = " and ".join(f"{name} ({Settings.get_unit(name)})" for name in names)
    return MissingValueError(
        f"Converting signal to concentration needs {required}, which the files do not state. "
        "If the series is already in mM, set concentration.",
        *names,
    )
