"""Motion correction of a dynamic series."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from dcelib._utils.parallel import run_in_chunks
from dcelib._utils.progress import show_progress
from dcelib._utils.validation import validate_array, validate_choice, validate_integer
from dcelib.errors import Diagnostic, InputError
from dcelib.motion.estimation import MotionEstimate, estimate_motion
from dcelib.motion.field import get_voxel_centres
from dcelib.motion.ghosting import downweight_frames, find_ghosts
from dcelib.motion.nuisance import remove_breathing_signal
from dcelib.motion.pyramid import MIN_IMAGE_WIDTH, find_body
from dcelib.motion.record import Motion
from dcelib.motion.resampling import Box, resample_frame, resample_mask

__all__ = ["MotionCorrection", "correct_motion"]

METHODS = ("auto", "none", "rigid", "deformable")
MAX_MISSING_FRACTION = 0.1  # beyond it, the loss is a warning
FRAMES_PER_THREAD = 20  # a thread's buffers are the size of seven frames
VESSEL_FRACTION = 0.01  # of the image; the search for an artery reads fewer voxels of a large scan
JACOBIAN_LIMITS = (0.5, 2.0)  # tissue hardly changes volume, but it does pass through a single slice


@dataclass(frozen=True, eq=False)
class MotionCorrection:
    """The result of `correct_motion`.

    Attributes
    ----------
    signal
        (x, y, z, frames) in the mean position of the frames before contrast: float32, with NaN for samples
        from outside the slab. If nothing was corrected, the input itself.
    motion
        Displacement against time, and what was done.
    diagnostics
        What a report should say about it.
    baseline_count
        The number of frames whose mean position is the reference; 0 if motion was not estimated.
    """

    signal: np.ndarray
    motion: Motion
    diagnostics: tuple[Diagnostic, ...] = ()
    baseline_count: int = 0
    _estimate: MotionEstimate | None = None  # None unless the frames were resampled

    def compute_displacement(self, frame: int) -> np.ndarray:
        """Return (x, y, z, 3) mm along the array's axes: from each voxel to its tissue in `frame`."""
        validate_integer("frame", frame, 0, self.signal.shape[3] - 1)
        if self._estimate is None:
            return np.zeros((*self.signal.shape[:3], 3), np.float32)
        basis = self._estimate.basis
        return basis.evaluate_field(self._estimate.fields[frame, ::-1], get_voxel_centres(basis.shape)).T

    def align_mask(self, mask: np.ndarray, frame: int) -> np.ndarray:
        """Return `mask` (x, y, z), drawn on `frame` of the input, in the position of `signal`."""
        validate_integer("frame", frame, 0, self.signal.shape[3] - 1)
        if self._estimate is None:
            return mask
        basis = self._estimate.basis
        return resample_mask(mask.T, basis.compute_offsets(self._estimate.fields[frame], basis.shape)).T


def correct_motion(
    signal: ArrayLike,
    voxel_size_mm: ArrayLike,
    method: str = "auto",
    baseline_frames: int | None = None,
    mask: ArrayLike | None = None,
) -> MotionCorrection:
    """Move every frame of a dynamic series to the mean position of the frames before contrast.

    Parameters
    ----------
    signal
        (x, y, z, frames) magnitude images; a single slice has an axis of size 1. NaN is a missing sample.
    voxel_size_mm
        The voxel's size along x, y and z.
    method
        "auto" is "deformable" if the body moves by more than a fifth of a voxel, and otherwise leaves the
        series as it is. "rigid" and "deformable" always resample, and "none" never does.
    baseline_frames
        The number of frames before contrast; detected if None.
    mask
        (x, y, z): the voxels that will be analysed. Full correction is then limited to a box around them and
        the strongest enhancement, which includes the vessels. Other voxels move by whole voxels.

    Returns
    -------
    MotionCorrection
        Its `signal` is the corrected series.

    Examples
    --------
    >>> from dcelib.phantoms.scanner import simulate_scan
    >>> study = simulate_scan(0, drift_mm=6, frame_time=10)
    >>> correction = correct_motion(study.signal, study.voxel_mm)
    >>> round(correction.motion.summarize()["max_displacement_mm"])
    6
    """
    series = validate_array("signal", signal)
    if series.ndim != 4 or not series.size:
        raise InputError(
            f"signal must have shape (x, y, z, frames), with z = 1 for one slice; got {series.shape}."
        )
    voxel_size = _validate_voxel_size(voxel_size_mm)
    validate_choice("method", method, METHODS)
    if baseline_frames is not None:
        validate_integer("baseline_frames", baseline_frames, 1, series.shape[3])
    if mask is not None and np.shape(mask) != series.shape[:3]:
        raise InputError(f"mask must have the shape of one frame, {series.shape[:3]}; got {np.shape(mask)}.")
    if method == "none" or series.shape[3] == 1:
        return MotionCorrection(series, Motion())

    # Files store x fastest, so with the axes reversed each frame is C-contiguous.
    estimate = estimate_motion(series.T, voxel_size[::-1], method, baseline_frames)
    if estimate is None:
        message = (
            f"Motion was not estimated: that needs images at least {MIN_IMAGE_WIDTH} voxels wide, with "
            "anatomy that is visible before contrast."
        )
        diagnostic = Diagnostic(
            "motion_not_estimated", message, ("motion",), "info" if method == "auto" else "warning"
        )
        return MotionCorrection(series, Motion(), (diagnostic,))
    is_displaced = (estimate.compute_detection_ratios() > 1) | (method != "auto")
    frames, nuisance_count = series.T, 0
    if is_displaced.any():
        box = _find_box(estimate, mask)
        frames = _resample_frames(frames, estimate, box)
        nuisance_count = remove_breathing_signal(frames, estimate, box)
    ghosts = find_ghosts(frames)
    motion = Motion(
        displacement_mm=estimate.sample_displacement().mean(axis=2)[:, ::-1],
        magnitude_mm=estimate.compute_magnitude(),
        corrupted_frames=tuple(ghost.frame for ghost in ghosts),
        corrupted_weights=tuple(ghost.weight for ghost in ghosts),
    )
    if not np.delete(is_displaced, motion.corrupted_frames).any():  # a ghost can pass for motion
        del frames
        if ghosts:
            series = series.astype(np.float32)
            downweight_frames(series.T, ghosts, estimate.baseline_count)
        return MotionCorrection(series, motion, _describe_motion(motion), estimate.baseline_count)

    downweight_frames(frames, ghosts, estimate.baseline_count)
    body = find_body(series.T[0])
    jacobian = np.delete(estimate.compute_jacobian(), motion.corrupted_frames, axis=0)
    motion = replace(
        motion,
        method="rigid" if method == "rigid" else "deformable",
        missing_fraction=float(
            np.mean([np.count_nonzero(np.isnan(frame) & body) for frame in frames]) / body.sum()
        ),
        nuisance_count=nuisance_count,
        jacobian_range=(float(jacobian.min()), float(jacobian.max())),
    )
    motion = _add_time_cuts(motion, series, frames.T)
    return MotionCorrection(frames.T, motion, _describe_motion(motion), estimate.baseline_count, estimate)


def _validate_voxel_size(voxel_size_mm: ArrayLike) -> np.ndarray:
    sizes = validate_array("voxel_size_mm", voxel_size_mm).astype(float)
    if sizes.shape != (3,) or not (np.isfinite(sizes) & (sizes > 0)).all():
        raise InputError(f"voxel_size_mm must be three positive sizes, for x, y and z; got {sizes.tolist()}.")
    return sizes


def _find_box(estimate: MotionEstimate, mask: ArrayLike | None) -> Box:
    """The voxels that need full correction. The margin allows for a `mask` drawn on a displaced frame."""
    shape = np.array(estimate.basis.shape)
    if mask is None:
        return tuple(slice(0, size) for size in shape)
    rise = estimate.aligned.max(axis=0) - estimate.aligned[0]
    scale = shape / rise.shape
    vessels = (np.argwhere(rise >= np.quantile(rise, 1 - VESSEL_FRACTION)) + 0.5) * scale
    voxels = np.vstack([np.argwhere(np.transpose(mask)), vessels])
    margin = scale + np.abs(estimate.sample_displacement()).max(axis=(0, 2)) / estimate.basis.voxel_size_mm
    starts, stops = (
        np.clip(end, 0, shape).astype(int) for end in (voxels.min(0) - margin, voxels.max(0) + margin + 1)
    )
    return tuple(map(slice, starts, stops))


def _resample_frames(frames: np.ndarray, estimate: MotionEstimate, box: Box) -> np.ndarray:
    corrected = np.empty(frames.shape, np.float32)

    def resample_chunk(chunk: slice) -> None:
        for frame in range(len(frames))[chunk]:
            resample_frame(frames[frame], estimate.basis, estimate.fields[frame], box, corrected[frame])
            progress.update()

    with show_progress(None, "Correcting motion", len(frames), "frame") as progress:
        run_in_chunks(resample_chunk, len(frames), FRAMES_PER_THREAD)
    return corrected


def _add_time_cuts(motion: Motion, before: np.ndarray, after: np.ndarray) -> Motion:
    """Add the line of voxels, along the main direction of motion, that the correction changed most."""
    axis = int(
        np.argmax(np.ptp(motion.displacement_mm, axis=0) * (np.array(before.shape[:3]) >= MIN_IMAGE_WIDTH))
    )
    frame = int(
        np.argmax(np.where(np.isin(range(before.shape[3]), motion.corrupted_frames), -1, motion.magnitude_mm))
    )
    change = np.nansum(np.abs(after[..., frame] - before[..., frame]), axis=axis, keepdims=True)
    for lines in (change.swapaxes(0, other) for other in range(3) if change.shape[other] > 2):
        lines[[0, -1]] = 0  # samples at the faces are extrapolated
    voxel = tuple(int(index) for index in np.unravel_index(np.argmax(change), change.shape))
    line: tuple[int | slice, ...] = (*voxel[:axis], slice(None), *voxel[axis + 1 :])
    cut_before, cut_after = before[line].astype(np.float32), after[line].copy()
    return replace(motion, cut_before=cut_before, cut_after=cut_after, cut_axis=axis, cut_voxel=voxel)


def _describe_motion(motion: Motion) -> tuple[Diagnostic, ...]:
    diagnostics = []
    if motion.corrected:
        largest_mm = motion.summarize()["max_displacement_mm"]
        message = f"Motion of up to {largest_mm:.1f} mm was corrected by {motion.method} registration."
        diagnostics.append(Diagnostic("motion_corrected", message, ("motion", "mask_frame"), "info"))
    if motion.corrupted_frames:
        message = (
            f"Frames {', '.join(map(str, motion.corrupted_frames))} (from 0) differ from their neighbours "
            "throughout the image, as with ghosting, and were down-weighted."
        )
        diagnostics.append(Diagnostic("corrupted_frames", message, ("motion",)))
    if motion.missing_fraction > MAX_MISSING_FRACTION:
        message = (
            f"Motion carried tissue out of the slab: {motion.missing_fraction:.0%} of the body's samples are "
            "missing. Results in the outer slices rest on fewer frames."
        )
        diagnostics.append(Diagnostic("motion_outside_slab", message, ("motion",)))
    if motion.jacobian_range[0] < JACOBIAN_LIMITS[0] or motion.jacobian_range[1] > JACOBIAN_LIMITS[1]:
        low, high = motion.jacobian_range
        message = (
            f"The motion correction scales local volume by {low:.2f} to {high:.2f}, which is implausible. "
            "Check the time cuts, or use rigid correction."
        )
        diagnostics.append(Diagnostic("implausible_deformation", message, ("motion",)))
    return tuple(diagnostics)
