"""Removal of the breathing signal that registration leaves.

Organs slide past each other, tissue from outside the slab arrives unsaturated, and interpolation blurs a
displaced frame. All of it is a function of the breathing position, which the registration has measured. Each
voxel's curve is regressed on the part of that position that no smooth curve shares, so kinetics stay intact.
"""

from itertools import product

import numpy as np
from numpy.polynomial.legendre import legvander

from dcelib._utils.curves import estimate_noise, interpolate_missing_samples
from dcelib.motion.estimation import MotionEstimate
from dcelib.motion.resampling import Box

MAX_COMPONENT_COUNT = 2
MIN_COMPONENT_AMPLITUDE = 0.5  # RMS over the body, as a fraction of the detection threshold
TREND_DEGREE = 3  # slower motion than this polynomial is drift
MIN_ROUGHNESS = 0.4  # a trace's frame-to-frame scatter over its SD; 1 for white noise, 0 for a step
FRAMES_PER_REGRESSOR = 8
FRAMES_PER_KINETIC_TERM, MAX_KINETIC_TERM_COUNT = 7, 16
MAX_ROUGHNESS_RATIO = 3.0  # of a frame's squared second differences to those of the median frame
FIRST_PASS_FRAME_COUNT = 3
GAP_ITERATIONS = 2
CHUNK_SAMPLES = 200_000


def remove_breathing_signal(frames: np.ndarray, estimate: MotionEstimate, box: Box) -> int:
    """Correct `frames` (frames, a, b, c) in place within `box`, and return the number of regressors.

    The frames before contrast stay as they are, since their mean defines the reference position. So do the
    first pass and ghosted frames, which are as rough as breathing.
    """
    traces, baseline = _extract_breathing_traces(estimate), slice(estimate.baseline_count)
    if not traces:
        return 0
    sample = estimate.aligned.reshape(len(frames), -1).astype(float)
    roughness = np.linalg.norm(np.diff(sample, 2, axis=0) ** 2, axis=1)
    used = np.flatnonzero(np.pad(roughness <= MAX_ROUGHNESS_RATIO * np.median(roughness), 1, "edge"))
    used = used[used >= estimate.baseline_count + FIRST_PASS_FRAME_COUNT]
    if len(used) < FRAMES_PER_REGRESSOR:
        return 0

    # Uptake scales the contrast that a displacement exposes.
    uptake = sample.mean(axis=1) - sample[baseline].mean()
    linear = [trace - trace[baseline].mean() for trace in traces]
    regressors = (np.stack([*linear, linear[0] ** 2], axis=1) * uptake[:, None])[used]
    # Kinetics are smooth in the logarithm of the time since the bolus.
    log_time = np.log(used - estimate.baseline_count + 1)
    kinetic_count = min(len(used) // FRAMES_PER_KINETIC_TERM + 1, MAX_KINETIC_TERM_COUNT)
    kinetics = legvander(np.interp(log_time, log_time[[0, -1]], [-1, 1]), kinetic_count - 1)
    design = np.hstack([kinetics, regressors[:, : len(used) // FRAMES_PER_REGRESSOR]])
    basis = np.linalg.qr(design)[0].astype(np.float32)

    region = frames[:, *box]
    slice_count, row_count = (
        max(1, CHUNK_SAMPLES * size // region[:, 0].size) for size in (1, region.shape[2])
    )
    for a, b in product(range(0, region.shape[1], slice_count), range(0, region.shape[2], row_count)):
        chunk = region[:, a : a + slice_count, b : b + row_count]
        curves = chunk[used]
        breathing = _fit_breathing(curves.reshape(len(used), -1), basis, kinetic_count)
        chunk[used] = curves - breathing.reshape(curves.shape)
    return basis.shape[1] - kinetic_count


def _fit_breathing(curves: np.ndarray, basis: np.ndarray, kinetic_count: int) -> np.ndarray:
    """The part of `curves` (frames, voxels) along the orthonormal `basis`, beyond its kinetic columns."""
    regressors, curves = basis[:, kinetic_count:], curves.copy()
    has_gaps = np.isnan(curves).any(axis=0)
    incomplete, fitted = curves[:, has_gaps], np.float32(0)
    for _ in range(GAP_ITERATIONS + 1 if incomplete.size else 0):
        filled = interpolate_missing_samples((incomplete - fitted).T, np.arange(len(curves)))
        curves[:, has_gaps] = completed = np.nan_to_num(filled).T + fitted
        fitted = regressors @ (regressors.T @ completed)
    coefficients = basis.T @ curves
    noise = np.sum((curves - basis @ coefficients) ** 2, axis=0) / (len(basis) - basis.shape[1])
    coefficients = coefficients[kinetic_count:]
    # James-Stein shrinkage, to zero where the regressors explain only noise.
    explained = np.sum(coefficients**2, axis=0) + 1e-30
    return regressors @ (coefficients * np.clip(1 - len(coefficients) * noise / explained, 0, 1))


def _extract_breathing_traces(estimate: MotionEstimate) -> list[np.ndarray]:
    """The time courses of fast motion, strongest first."""
    displacement = estimate.sample_displacement() / estimate.threshold_mm[:, None]
    point_count = displacement.shape[2]
    trend = np.vander(np.linspace(-1, 1, len(estimate.fields)), TREND_DEGREE + 1)
    fast = displacement.reshape(len(trend), -1)
    fast = fast - trend @ (np.linalg.pinv(trend) @ fast)
    variances, vectors = np.linalg.eigh(fast @ fast.T / (len(fast) * point_count))
    traces = []
    for variance, trace in list(zip(variances, vectors.T))[: -MAX_COMPONENT_COUNT - 1 : -1]:
        if variance > MIN_COMPONENT_AMPLITUDE**2 and estimate_noise(trace) > MIN_ROUGHNESS * trace.std():
            traces.append(trace)
    return traces
