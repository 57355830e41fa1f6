"""A user's work: each version of the settings and drawing, and the visits to compare."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict

from dcelib.settings import Settings

MAX_UNDO_COUNT = 200


class Version(BaseModel):
    """Everything that determines the result on screen."""

    model_config = ConfigDict(frozen=True)

    settings: Settings
    initial_settings: Settings  # as opened; Reset returns to them
    result_directory: Path | None = None  # set for a saved result, which is not recomputed

    @classmethod
    def from_settings(cls, settings: Settings, result_directory: Path | None = None) -> Self:
        return cls(settings=settings, initial_settings=settings, result_directory=result_directory)

    @property
    def scan_key(self) -> tuple[object, ...]:
        """Equal for versions that show the same images."""
        return self.result_directory, self.settings.series, self.settings.series_number

    def reads_from(self, directory: Path) -> bool:
        """Whether any of its inputs lies under `directory`."""
        paths = [
            self.result_directory,
            *self.settings.paths().values(),
            *self.initial_settings.paths().values(),
        ]
        return any(path.is_relative_to(directory) for path in paths if path)


class History(BaseModel):
    """The undo stack, which is written to the user's workspace so that a reload restores it."""

    versions: list[Version]
    index: int = 0
    visits: list[Version] = []
    cohort_table: Path | None = None

    @property
    def current(self) -> Version:
        return self.versions[self.index]

    def push_version(self, version: Version) -> None:
        """Make `version` current, and discard the versions that were undone."""
        if version != self.current:
            self.versions = [*self.versions[: self.index + 1][-MAX_UNDO_COUNT:], version]
            self.index = len(self.versions) - 1

    def move_index(self, step: int) -> None:
        """Undo (-1) or redo (+1), where there is a version to go to."""
        self.index = min(max(self.index + step, 0), len(self.versions) - 1)
