"""A cohort's studies, to be stepped through by diagnostic code."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from dcelib.errors import InputError
from dcelib.tables import read_table


@dataclass(frozen=True)
class CohortStudy:
    subject: str
    visit: str
    directory: Path | None  # None for a failed study
    codes: tuple[str, ...]
    reason: str


@dataclass(frozen=True)
class Cohort:
    studies: tuple[CohortStudy, ...]
    code: str = ""  # the filter; blank for all studies
    open_directory: Path | None = None

    @classmethod
    def read_table(cls, path: Path) -> Self:
        table = read_table(path).fillna("")
        if not {"subject", "visit", "folder"} <= set(table):
            raise InputError(
                f"{path} is not the cohort.csv that `dcelib cohort` writes in its output directory."
            )
        studies = []
        for row in table.to_dict("records"):
            directory = path.parent / row["folder"] if row["folder"] else None
            codes = (*row.get("diagnostic_codes", "").split(), *([] if directory else ["failed"]))
            studies.append(CohortStudy(row["subject"], row["visit"], directory, codes, row.get("reason", "")))
        return cls(tuple(studies))

    @property
    def open_study(self) -> CohortStudy | None:
        return next((s for s in self.studies if s.directory and s.directory == self.open_directory), None)

    def count_codes(self) -> list[tuple[str, int]]:
        return Counter(code for study in self.studies for code in study.codes).most_common()

    def filter_studies(self) -> list[CohortStudy]:
        return [study for study in self.studies if not self.code or self.code in study.codes]

    def find_neighbour(self, step: int) -> Path:
        """Return the result directory `step` studies from the open one, among those that pass the filter."""
        directories = [study.directory for study in self.filter_studies() if study.directory]
        if not directories:
            raise InputError(f"No study with the diagnostic {self.code} has a result.")
        if self.open_directory not in directories:
            return directories[0 if step > 0 else -1]
        return directories[(directories.index(self.open_directory) + step) % len(directories)]
