"""The signal stage: the series and its companion images, all in one position of the patient."""

from dataclasses import replace
from functools import reduce

import numpy as np

from dcelib.errors import Diagnostic, InputError
from dcelib.motion import Motion, MotionCorrection, correct_motion
from dcelib.motion.alignment import align_images
from dcelib.pipeline.cache import record_diagnostics, stage
from dcelib.pipeline.loading import LoadingStages
from dcelib.study import FlipSeries, Roi

MIN_MASKED_VOXEL_COUNT = 1_000_000  # per frame; below it, estimating the motion takes most of the time


class SignalStages(LoadingStages):
    """Later stages read images only from here."""

    @property
    def signal(self) -> np.ndarray:
        """(x, y, z, frames) in the series' own unit, motion corrected; NaN where a sample is missing."""
        return self._motion_correction.signal

    @property
    def motion(self) -> Motion:
        """What motion was detected and corrected."""
        return self._motion_correction.motion

    @stage
    def aligned_rois(self) -> tuple[Roi, ...]:
        """`given_rois` in the position of `signal`."""
        return tuple(replace(roi, mask=self._align_mask(roi.mask)) for roi in self.given_rois)

    @stage
    def aligned_reference_mask(self) -> np.ndarray | None:
        """`given_reference_mask` in the position of `signal`."""
        return None if self.given_reference_mask is None else self._align_mask(self.given_reference_mask)

    @stage
    def aligned_t1(self) -> float | np.ndarray | FlipSeries | None:
        """`given_t1` in the position of `signal`."""
        t1 = self.given_t1
        if isinstance(t1, FlipSeries):
            return replace(t1, signal=self._align_images(t1.signal, "flip-angle images", is_map=False))
        if isinstance(t1, np.ndarray):
            rates = np.divide(1, t1, out=np.full(t1.shape, np.nan), where=t1 > 0)[..., None]
            aligned = self._align_images(rates, "T1 map", is_map=True)
            return t1 if aligned is rates else 1 / aligned[..., 0]
        return t1

    @stage
    def aligned_b1(self) -> np.ndarray | None:
        """`given_b1` in the position of `signal`. A map that shows no anatomy stays as it is."""
        b1 = self.given_b1
        return None if b1 is None else self._align_images(b1[..., None], "B1 map", is_map=True)[..., 0]

    @stage
    def _motion_correction(self) -> MotionCorrection:
        self.require_values()
        method = self.get_setting("motion")
        if method == "auto" and self.is_concentration:
            method = "none"  # its frames before contrast are blank, so they define no position
        signal, baseline_frames = self.study.signal, self.get_setting("baseline_frames")
        baseline_frames = baseline_frames and min(baseline_frames, signal.shape[3])
        correction = correct_motion(
            signal, self.study.voxel_mm, method, baseline_frames, self._get_motion_mask()
        )
        record_diagnostics(*correction.diagnostics)
        return correction

    def _get_motion_mask(self) -> np.ndarray | None:
        """The voxels of the mask files, if limiting the correction to them saves time.

        An ROI that is drawn or grown does not count: each edit would repeat the correction.
        """
        is_large = np.prod(self.study.shape) > MIN_MASKED_VOXEL_COUNT
        if not is_large or self.get_setting("mask") is None or self.get_setting("save_corrected"):
            return None
        masks = [self.given_reference_mask, *(roi.mask for roi in self.given_rois)]
        return reduce(np.logical_or, [mask for mask in masks if mask is not None])

    def _align_mask(self, mask: np.ndarray) -> np.ndarray:
        frame, frame_count = self.get_setting("mask_frame"), self.study.signal.shape[3]
        if frame is None:
            return mask
        if frame >= frame_count:
            raise InputError(f"mask_frame must be from 0 to {frame_count - 1}; got {frame}.", "mask_frame")
        return self._motion_correction.align_mask(mask, frame)

    def _align_images(self, images: np.ndarray, description: str, is_map: bool) -> np.ndarray:
        """`images` (x, y, z, n), acquired before the series, registered to its frames before contrast."""
        if not (count := self._motion_correction.baseline_count):
            return images
        reference = np.ma.masked_invalid(self.signal[..., :count]).mean(axis=3).astype(float).filled(np.nan)
        is_rigid = self.get_setting("motion") == "rigid"
        aligned, displacement_mm = align_images(images, reference, self.study.voxel_mm, is_rigid, is_map)
        if displacement_mm:
            message = f"Registration moved the {description} by {displacement_mm:.1f} mm to match the series."
            record_diagnostics(Diagnostic("images_aligned", message, ("motion",), "info"))
        return aligned
