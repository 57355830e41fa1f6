"""The inputs of the panels: the result, and what the user has selected."""

from dataclasses import dataclass

import numpy as np

from dcelib import Analysis
from dcelib.cam.result import Compartments
from dcelib.errors import InputError
from dcelib.results import Result, RoiResult

from .cohort import Cohort


@dataclass(frozen=True)
class Visit:
    name: str
    result: Result | None = None  # None while it is being opened, and after a failure
    failure: str = ""


@dataclass(frozen=True)
class Scene:
    """A `get_` method raises the `InputError` that a panel shows in place of its content."""

    result: Result | None = None
    analysis: Analysis | None = None  # None for a saved result
    is_failed: bool = False
    name: str = ""  # of the scan or saved result
    roi_name: str = ""
    voxel: tuple[int, ...] | None = None
    overlay: str = "composite"
    visits: tuple[Visit, ...] = ()
    visit_roi_name: str = ""  # the ROI in the visits' figures
    cohort: Cohort | None = None

    def get_result(self) -> Result:
        if self.result is None:
            raise InputError("No result for these settings." if self.is_failed else "")
        return self.result

    @property
    def roi_index(self) -> int | None:
        """The selected ROI's; None where there is no ROI, or the selected one has no voxel yet."""
        names = [roi.name for roi in self.get_result().rois]
        if self.roi_name in names:
            return names.index(self.roi_name)
        return 0 if names and not self.roi_name else None

    @property
    def roi(self) -> RoiResult | None:
        return None if self.roi_index is None else self.get_result().rois[self.roi_index]

    @property
    def compartments(self) -> Compartments | None:
        return self.roi.compartments if self.result and self.roi else None

    def get_roi(self) -> RoiResult:
        if self.roi is None:
            raise InputError("This needs an ROI. Choose a mask, or draw one on the ROIs tab.")
        return self.roi

    def get_compartments(self) -> Compartments:
        if (cam := self.get_roi().compartments) is None:
            is_disabled = self.get_result().settings.compartments == "none"
            raise InputError("J is set to none." if is_disabled else "No compartments: see the diagnostics.")
        return cam

    @property
    def voxel_row(self) -> int | None:
        """The selected voxel's row in the ROI's arrays, if it lies in the ROI."""
        if self.voxel is None or self.roi is None:
            return None
        rows = np.flatnonzero((self.roi.voxels == self.voxel).all(axis=1))
        return int(rows[0]) if rows.size else None
