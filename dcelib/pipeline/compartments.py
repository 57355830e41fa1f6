"""The compartment stages: CAM-CM of each ROI."""

from dataclasses import replace
from typing import Any

import numpy as np

from dcelib.cam import Compartments, cam_cm
from dcelib.errors import Diagnostic, InputError
from dcelib.pipeline.cache import record_diagnostics, stage
from dcelib.pipeline.maps import MapStages

CAM_SETTINGS = ("method", "seed", "intensity_threshold", "variation_threshold", "dropped_frames", "clusters")
# The least relative SD of the input function's shape, from a clean artery to a population curve.
SHAPE_SD_RANGE = (0.03, 0.1)


class CompartmentStages(MapStages):
    """Unmixes the ROIs."""

    @stage
    def roi_compartments(self) -> tuple[Compartments | None, ...]:
        """CAM-CM of each ROI, or None where it was not run. Its rows follow `volume[roi.mask]`."""
        if self.get_setting("compartments") == "none":
            return (None,) * len(self.rois)
        return tuple(self._unmix_roi(index) for index in range(len(self.rois)))

    @property
    def compartments(self) -> Compartments | None:
        """CAM-CM of the first ROI, or None."""
        return self.roi_compartments[0] if self.rois else None

    @property
    def mean_curve(self) -> np.ndarray:
        """(frames,) mM: the mean of the voxels that CAM-CM used, without their invalid samples."""
        assert self.compartments is not None
        return self.compartments.mean_curve

    @stage
    def _cam_arguments(self) -> tuple[dict[str, Any], ...]:
        """For each ROI, the arguments of `cam_cm` but J. Their cache outlives a change of J."""
        input_function = self.input_function
        arguments = {name: self.get_setting(name) for name in CAM_SETTINGS}
        # Whatever makes a measured curve's height uncertain, such as inflow, also distorts its shape.
        is_inferred = input_function.source in ("blind", "population")
        shape_sd = np.clip(input_function.scale.relative_sd / 3, *SHAPE_SD_RANGE)
        arguments |= {
            "times_s": self.times_s,
            "aif": input_function.continuous or input_function.plasma,
            "scale_sd": float(np.hypot(input_function.scale.relative_sd, self.tissue_t1_sd)),
            "shape_sd": SHAPE_SD_RANGE[1] if is_inferred else float(shape_sd),
            "bounded": arguments["method"] == "robust",
        }
        if arguments["method"] == "paper" and input_function.source == "blind":
            # The paper takes the input from the ROI's own plasma corner; only its height is shared.
            tail = slice(len(self.times_s) // 2, None)
            height = input_function.plasma[tail].mean()
            arguments |= {"aif": None, "plasma_scale": lambda plasma: height / plasma[tail].mean()}
        voxels = [np.argwhere(roi.mask) if self.motion.corrected else None for roi in self.rois]
        return tuple(
            arguments | {"curves": curves, "resampled_voxels": indices, "cache": {}}
            for curves, indices in zip(self.roi_curves, voxels)
        )

    def _unmix_roi(self, index: int) -> Compartments | None:
        name, arguments = self.rois[index].name, self._cam_arguments[index]
        try:
            cam = cam_cm(compartments=self.get_setting("compartments"), **arguments)
        except InputError as error:
            message = f"{name} has no compartment analysis. {error.message}"
            record_diagnostics(Diagnostic("compartments_failed", message, error.settings, "error"))
            return None
        prefix = f"{name}: " if len(self.rois) > 1 else ""
        record_diagnostics(*(replace(item, message=prefix + item.message) for item in cam.diagnostics))
        return cam
