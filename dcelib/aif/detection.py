"""The search for vessels by shape, timing and geometry. Lin's purity proposes the candidates."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
from scipy import ndimage

from dcelib._utils.curves import estimate_noise, find_arrival_time, has_slow_frames
from dcelib.aif.measurement import Vessel, dilate_voxels, measure_vessel
from dcelib.aif.result import Candidate
from dcelib.aif.scan import Scan
from dcelib.aif.tissue import estimate_delay, sample_tissue
from dcelib.bolus import find_pauses
from dcelib.kinetics import ContinuousInput
from dcelib.preprocessing.enhancement import Enhancement, find_highest_voxels

__all__ = ["Vessels", "find_vessels", "purity", "purity_map"]

SEED_COUNT = 14
MAX_REPORTED_COUNT = 10
MIN_VOXEL_COUNT, MIN_ORGAN_VOXEL_COUNT = 3, 20
MAX_REACH_VOXELS = 50
MAX_POOL_SAMPLES = 2_000_000  # voxels times frames
PASSAGE_S = 90.0  # after arrival; arteries and veins have peaked by then
MIN_VALID_FRACTION = 0.7  # of the samples of a voxel; motion carries others out of the slab
MIN_RELATIVE_AMPLITUDE = 0.45  # between the voxels of one vessel
SHAPE_TOLERANCE = 0.15  # the relative difference between curves of one vessel, beyond noise

MIN_PEAK_TO_TAIL, MAX_PEAK_TO_TAIL = 1.2, 30.0  # Parker's curve has 9; a spike leaves no tail
SPIKE_RATIO = 3.0  # over the adjacent frames; a first pass is wider, unless the frames are slow
MAX_NOISE_RATIO = 0.12  # over the height of the peak above the tail; motion and ghosts exceed it
MAX_THIN_NOISE = 0.15  # over the tail; a population curve is more accurate than this
MAX_FALL_S = 40.0  # from the peak halfway to the tail, in a vein; tumours take longer
MAX_ARTERIAL_FALL_S = 25.0
SHARP_FALL_S = 10.0
MAX_STEP_S = 2.5  # no tissue fills within this time
MIN_SLOW_PEAK_TO_TAIL = 2.5  # in slow frames, bowel and other thin tissue reach nearly this
UNMISTAKABLE_PEAK_TO_TAIL = 6.0  # tissue reaches this only if it hardly leaks
MAX_TISSUE_MM = 35.0  # blood mM per mmol/kg; tissue would need a Ktrans above 2/min
MAX_RADIUS_RATIO, MAX_RADIUS_VOXELS = 0.12, 3.7  # over the body's radius, of which the aorta has 0.09
MAX_CONTACT_FRACTION = 0.3  # an adjacent vein touches less of an artery than this
MIN_FULL_TAIL_RATIO = 0.45  # of the dose's prediction
MAX_ARTERIAL_LAG_S = 3.0  # behind the earliest artery; a capillary bed takes longer
MAX_TISSUE_LEAD_S = 2.0  # the error of a fitted delay
MIN_VENOUS_LAG_S, MIN_VENOUS_PEAK_TO_TAIL = 4.5, 1.8  # organs fill sooner, or have less of a first pass
MAX_VENOUS_LAG_S = 20.0
MAX_RIVAL_NOISE = 0.08  # over the tail
# Tails over the dose's prediction, and the ratio to a rival's purity that each must reach. The lower the
# tail, the more inflow may have flattened the curve.
PURITY_TOLERANCES = (0.3, 0.7), (0.5, 0.9)

_ARTEFACTS = _NO_WASHOUT, _IRREGULAR, _SPIKE = (
    "It does not wash out.",
    "Its curve is irregular, as from motion or ghosting.",
    "Its peak is a spike.",
)


@dataclass(frozen=True)
class Vessels:
    """The best artery and the best vein, if any, with every candidate's verdict."""

    artery: Vessel | None
    vein: Vessel | None
    candidates: tuple[Candidate, ...]
    tissue: np.ndarray  # (n, frames) mM: strongly enhancing voxels outside the vessels
    tissue_voxels: np.ndarray  # (n, 3)


def purity(curves: np.ndarray) -> np.ndarray:
    """Compute the 2-norm over the 1-norm of `curves` (..., frames) (Lin eq. 4), without NaN samples.

    Parameters
    ----------
    curves : (..., frames) array
        In any unit.

    Returns
    -------
    (...) array
        From 1 / sqrt(frames) for a constant curve to 1 for an impulse.

    Examples
    --------
    >>> purity(np.array([[2.0, 2, 2, 2], [0, 5, 0, 0]]))
    array([0.5, 1. ])
    """
    with np.errstate(invalid="ignore"):
        return np.sqrt(np.nansum(np.square(curves), axis=-1)) / np.nansum(np.abs(curves), axis=-1)


def purity_map(get_curves: Callable[[np.ndarray], np.ndarray], enhancement: Enhancement) -> np.ndarray:
    """Compute the (x, y, z) purity of the enhancing voxels, from `get_curves` of (n, 3) voxels.

    Parameters
    ----------
    get_curves : callable
        Returns (n, frames) mM, as `Analysis.blood_curves` does.
    enhancement : Enhancement

    Returns
    -------
    (x, y, z) float32 array
        NaN where a voxel does not enhance.
    """
    volume = np.full(enhancement.enhancing.shape, np.nan, np.float32)
    voxels = np.argwhere(enhancement.enhancing)
    for chunk in np.array_split(voxels, 1 + len(voxels) // 50_000):
        volume[tuple(chunk.T)] = purity(get_curves(chunk))
    return volume


def find_vessels(scan: Scan) -> Vessels:
    """Find the structures that contain blood, and tell arteries from veins by their arrival.

    Parameters
    ----------
    scan : Scan
        The series and its acquisition.

    Examples
    --------
    >>> from dcelib.preprocessing import compute_enhancement
    >>> times_s = np.arange(0.0, 240, 3)
    >>> series = np.zeros((12, 12, 3, len(times_s)))
    >>> series[4:8, 4:8] = dcelib.population.parker(times_s, arrival_s=30)
    >>> scan = Scan(series, times_s, compute_enhancement(series, times_s, True), haematocrit=0.42)
    >>> find_vessels(scan).candidates[0].kind
    'artery'
    """
    vessels = [measure_vessel(scan, voxels) for voxels in _propose_regions(scan)]
    candidates = _compare_purity(scan, vessels, [_assess_vessel(scan, vessel) for vessel in vessels])
    accepted = [index for index, candidate in enumerate(candidates) if candidate.kind != "rejected"]
    accepted.sort(key=lambda index: _get_quality(scan, vessels[index]), reverse=True)
    tissue, tissue_voxels = sample_tissue(
        scan, [dilate_voxels(scan, vessels[index].extent)[0] for index in accepted]
    )

    def classify_candidates(indices: list[int], kind: str, reason: str) -> None:
        for index in indices:
            candidates[index] = replace(candidates[index], kind=kind, reason=reason)

    # One or two voxels may be an artefact, so they count only if nothing larger is an artery.
    small = [index for index in accepted if len(vessels[index].extent) < MIN_VOXEL_COUNT]
    large = [index for index in accepted if index not in small]
    arteries: list[int] = []
    for group in (large, small):
        if arteries or not (indices := [index for index in group if candidates[index].kind == "artery"]):
            continue
        is_late = _find_late_vessels(scan, [vessels[index] for index in indices])
        classify_candidates(list(compress(indices, is_late)), "vein", "It fills after another vessel.")
        arteries = list(compress(indices, ~is_late))
        if _lags_tissue(scan, vessels[arteries[0]], tissue):
            classify_candidates(arteries, "vein", "It fills after the tissue.")
            arteries = []
    if arteries and arteries[0] in large and not has_slow_frames(scan.times_s):
        # A purer voxel that fills with that artery is no artefact.
        arrival_s = candidates[arteries[0]].arrival_s
        arteries += [
            index for index in small if abs(candidates[index].arrival_s - arrival_s) < MAX_ARTERIAL_LAG_S
        ]
        arteries.sort(key=accepted.index)
    classify_candidates(arteries[1:], "artery", "Another artery is wider or has a higher peak.")
    classify_candidates(
        [index for index in small if index not in arteries], "rejected", "It has too few voxels."
    )
    veins = [index for index in large if index not in arteries]
    order = dict.fromkeys([*arteries, *veins, *range(len(vessels))])
    return Vessels(
        vessels[arteries[0]] if arteries else None,
        vessels[veins[0]] if veins else None,
        tuple(candidates[index] for index in order)[:MAX_REPORTED_COUNT],
        tissue,
        tissue_voxels,
    )


def _propose_regions(scan: Scan) -> Iterator[np.ndarray]:
    """Yield (n, 3) connected voxels of one curve shape, around each purest voxel that washes out."""
    enhancement, times_s = scan.enhancement, scan.times_s
    pool_size = MAX_POOL_SAMPLES // len(times_s)
    pool = find_highest_voxels(enhancement.peak - enhancement.uptake, pool_size, enhancement.enhancing)
    rise = scan.get_rise(pool)
    is_usable = np.isfinite(rise).mean(axis=1) >= MIN_VALID_FRACTION
    pool, rise = pool[is_usable], scan.fill_gaps(rise[is_usable])
    if not len(pool):
        return
    start = int(np.searchsorted(times_s, enhancement.arrival_s))
    stop = max(start + 4, np.searchsorted(times_s, enhancement.arrival_s + PASSAGE_S))
    # Bins of 2 s or more reduce the noise and the cost of very fast frames.
    edges = np.unique((times_s[start:stop] - times_s[start]) // 2, return_index=True)[1]
    counts = np.diff(edges, append=len(times_s[start:stop]))
    passage = np.add.reduceat(rise[:, start:stop], edges, axis=1) / counts.astype(np.float32)
    noise = np.nan_to_num(estimate_noise(rise[:, start:][:, :200])) / np.sqrt(counts.mean())
    padded = np.pad(passage, ((0, 0), (1, 1)), mode="reflect")
    passage = np.minimum(passage, SPIKE_RATIO * np.maximum(padded[:, :-2], padded[:, 2:]).clip(0))
    washout = passage.max(axis=1) - rise[:, scan.tail_frames].mean(axis=1) - 3 * noise
    scores = washout * np.nan_to_num(purity(passage))
    initial_scores = scores.copy()
    energy = np.sum(passage**2, axis=1)
    baseline = enhancement.baseline_signal[tuple(pool.T)]
    is_clipped = rise[:, start:stop] >= scan.clipping_threshold - baseline[:, None]
    is_claimed = np.zeros(len(pool), bool)
    volume = np.zeros(enhancement.peak.shape, bool)

    # Slow frames can miss the first pass, and then rank an artery below many organs.
    for _ in range(SEED_COUNT * (2 if has_slow_frames(times_s) else 1)):
        seed = int(scores.argmax())
        if scores[seed] <= 0:
            return
        amplitude = passage @ passage[seed] / energy[seed]
        tolerance = SHAPE_TOLERANCE**2 * energy + 2 * len(edges) * (noise**2 + (amplitude * noise[seed]) ** 2)
        is_similar = energy - amplitude**2 * energy[seed] <= tolerance
        is_similar |= is_clipped[:, rise[seed, start:stop].argmax()]  # clipping changes the shape
        is_similar &= amplitude <= 1 / MIN_RELATIVE_AMPLITUDE
        is_similar[seed] = True
        region = _get_connected(pool, is_similar & (amplitude >= MIN_RELATIVE_AMPLITUDE), seed)
        if is_claimed[region].mean() < 0.5:
            yield pool[region]
            # Lowering the scores of this shape leaves room for other kinds of vessel.
            scores[is_similar] = np.minimum(scores, np.maximum(scores / 2, initial_scores / 4))[is_similar]
        volume[tuple(dilate_voxels(scan, pool[region])[0].T)] = True
        is_claimed = volume[tuple(pool.T)]
        scores[is_claimed] = 0


def _get_connected(voxels: np.ndarray, is_eligible: np.ndarray, seed: int) -> np.ndarray:
    """The indices of the eligible `voxels` that connect with `voxels[seed]`, and are near it."""
    indices = np.flatnonzero(is_eligible)
    indices = indices[(np.abs(voxels[indices] - voxels[seed]) <= MAX_REACH_VOXELS).all(axis=1)]
    positions = tuple((voxels[indices] - voxels[indices].min(axis=0)).T)
    volume = np.zeros(np.max(positions, axis=1) + 1, bool)
    volume[positions] = True
    labels = ndimage.label(volume, np.ones((3, 3, 3)))[0][positions]
    return indices[labels == labels[indices == seed]]


def _assess_vessel(scan: Scan, vessel: Vessel) -> Candidate:
    """Classify `vessel` by its own shape and geometry; "artery" still has to be confirmed by timing."""
    times_s, blood, enhancement = scan.times_s, vessel.concentration, scan.enhancement
    peak_frame, tail = int(blood.argmax()), max(float(blood[scan.tail_frames].mean()), 1e-9)
    peak, frame_s = float(blood[peak_frame]), float(np.diff(times_s)[max(peak_frame - 1, 0)])
    excess = np.minimum.accumulate(blood[peak_frame:]) - tail
    fall_s = np.interp(-excess[0] / 2, -excess, times_s[peak_frame:]) - times_s[peak_frame]
    gap_starts_s = times_s[:-1][find_pauses(times_s)] - times_s[peak_frame]
    if ((gap_starts_s >= 0) & (gap_starts_s < min(fall_s, MAX_ARTERIAL_FALL_S))).any():
        fall_s = min(fall_s, MAX_ARTERIAL_FALL_S)  # a pause hides the fall
    rise_s = find_arrival_time(blood, times_s, 0.9) - find_arrival_time(blood, times_s, 0.1)
    is_step = rise_s <= 1.2 * frame_s  # as in a model input without a first pass, or in slow frames
    late_frames = slice(-max(1, len(blood) // 4), None)
    washout = vessel.rise.max() - min(vessel.rise[scan.tail_frames].mean(), vessel.rise[late_frames].mean())
    centre = vessel.voxels[np.linalg.norm(vessel.voxels - vessel.voxels.mean(axis=0), axis=1).argmin()]
    body_radius = np.sqrt(enhancement.body_area(centre[enhancement.slice_axis]) / np.pi)
    max_radius = max(MAX_RADIUS_VOXELS, MAX_RADIUS_RATIO * body_radius)
    radius = _measure_radius(scan, centre, slice(peak_frame, peak_frame + 1), max_radius)

    objections = {
        _NO_WASHOUT: peak < MIN_PEAK_TO_TAIL * min(tail, blood[late_frames].mean())
        or times_s[peak_frame] > enhancement.arrival_s + max(PASSAGE_S, 2 * frame_s),
        _IRREGULAR: not estimate_noise(vessel.rise[enhancement.baseline.stop :]) <= MAX_NOISE_RATIO * washout,
        _SPIKE: peak > MAX_PEAK_TO_TAIL * tail
        or (
            len(vessel.extent) < 3
            and peak > SPIKE_RATIO * np.pad(blood, 1)[[peak_frame, peak_frame + 2]].max()
        ),
        "It is saturated or clipped in most frames.": not vessel.is_measurable(scan),
        "It washes out too slowly for blood.": fall_s > MAX_FALL_S and not is_step,
    }
    # Only blood reaches such a concentration. Any other curve needs the support of its surroundings.
    if not (fall_s <= SHARP_FALL_S and peak >= max(MAX_TISSUE_MM * scan.dose, 3 * tail)):
        has_blood_shape = fall_s <= SHARP_FALL_S and peak >= UNMISTAKABLE_PEAK_TO_TAIL * tail
        has_blood_shape |= is_step and frame_s <= MAX_STEP_S
        is_full = vessel.is_resolved and vessel.compute_tail_ratio(scan) > MIN_FULL_TAIL_RATIO
        is_embedded = vessel.contact_fraction > MAX_CONTACT_FRACTION
        if scan.roi_mask is None and not vessel.is_resolved:
            # A tumour's vascular spot is as narrow as a vessel in the first pass, but not in the tail.
            late_radius = _measure_radius(scan, centre, scan.tail_frames, max_radius)
            is_embedded |= late_radius > max(max_radius, 1.3 * radius)
        objections |= {
            "It lies within an ROI.": scan.roi_mask is not None
            and scan.roi_mask[tuple(vessel.voxels.T)].mean() > 0.5,
            "It is too wide for a vessel.": radius > max_radius
            and not (has_blood_shape or _is_strip(scan, vessel)),
            "It is not tubular.": not (has_blood_shape or _is_elongated(scan, vessel.extent)),
            "It is too thin and noisy to measure.": not vessel.is_resolved
            and vessel.estimate_relative_noise(scan) > MAX_THIN_NOISE,
            "It is part of a larger enhancing structure.": is_embedded
            and _compute_peak_to_tail(scan, vessel) < UNMISTAKABLE_PEAK_TO_TAIL,
            "The frames show no first pass, and it is not full of blood.": has_slow_frames(times_s)
            and peak < MIN_SLOW_PEAK_TO_TAIL * tail
            and not is_full,
        }
    if reason := next((reason for reason, applies in objections.items() if applies), None):
        kind = "rejected"
    elif fall_s > MAX_ARTERIAL_FALL_S and not is_step:
        kind, reason = "vein", "Its first pass is too dispersed for an artery."
    else:
        kind, reason = "artery", "It has the shape of blood, and fills first."
    arrival_s = vessel.find_arrival_time(times_s)
    return Candidate(kind, tuple(centre.tolist()), len(vessel.extent), arrival_s, peak / tail, radius, reason)


def _measure_radius(scan: Scan, centre: np.ndarray, frames: slice, max_radius: float) -> float:
    """The minor semi-axis in voxels of all that connects with `centre` in its slice and has half its rise."""
    axis = scan.enhancement.slice_axis
    reach = np.where(np.arange(3) == axis, 0, int(3 * max_radius))
    origin = np.maximum(centre - reach, 0)
    box, index = tuple(map(slice, origin, centre + reach + 1)), tuple(centre - origin)
    rise = np.nansum(scan.signal[(*box, frames)] - scan.enhancement.baseline_signal[box][..., None], axis=3)
    labels = ndimage.label(rise >= min(rise[index] / 2, rise[index]))[0]
    return float(_compute_semi_axes(np.delete(np.argwhere(labels == labels[index]), axis, 1), np.ones(2))[0])


def _is_elongated(scan: Scan, voxels: np.ndarray) -> bool:
    """Whether `voxels` (n, 3) cross most slices, or are twice as long as they are wide."""
    axis, semi_axes = scan.enhancement.slice_axis, _compute_semi_axes(voxels, np.array(scan.voxel_mm))
    slice_count = len(np.unique(voxels[:, axis]))
    is_long = slice_count >= 0.6 * scan.signal.shape[axis] or semi_axes[2] >= 2 * semi_axes[0]
    return bool(is_long and (slice_count >= 3 or len(voxels) >= 6))


def _is_strip(scan: Scan, vessel: Vessel) -> bool:
    """Whether `vessel` is uniform and crosses the image, as in a digital reference object."""
    lengths = np.delete(np.ptp(vessel.extent, axis=0) + 1, scan.enhancement.slice_axis)
    shape = np.delete(scan.signal.shape[:3], scan.enhancement.slice_axis)
    is_uniform = len(vessel.voxels) > 0.3 * len(vessel.extent)
    return bool(is_uniform and (lengths > 0.6 * shape).any() and lengths.max() >= 2 * lengths.min())


def _compute_semi_axes(voxels: np.ndarray, voxel_size: np.ndarray) -> np.ndarray:
    """An ellipse's semi-axis is twice its SD, to which each voxel adds that of a uniform distribution."""
    offsets = (voxels - voxels.mean(axis=0)) * voxel_size
    return 2 * np.sqrt(np.linalg.eigvalsh(offsets.T @ offsets / len(voxels) + np.diag(voxel_size**2) / 12))


def _compare_purity(scan: Scan, vessels: list[Vessel], candidates: list[Candidate]) -> list[Candidate]:
    """Demote the candidates that another structure exceeds in peak over tail.

    Leakage and dispersion only lower that ratio, so nothing exceeds an artery (Lin appendix A). What is
    exceeded is tissue, or a vein if it also fills later. Slow frames may miss the peak, and are exempt.
    """
    rivals = [
        candidate
        for vessel, candidate in zip(vessels, candidates)
        if vessel.estimate_relative_noise(scan) < MAX_RIVAL_NOISE
        and candidate.reason not in _ARTEFACTS
        and candidate.voxel_count
        >= (MIN_ORGAN_VOXEL_COUNT if candidate.kind == "rejected" else 2 * MIN_VOXEL_COUNT)
    ]
    results = []
    for vessel, candidate in zip(vessels, candidates):
        ratio = _compute_peak_to_tail(scan, vessel)
        tolerance = np.interp(vessel.compute_tail_ratio(scan), *PURITY_TOLERANCES)
        arrivals_s = [
            rival.arrival_s
            for rival in rivals
            if ratio < min(tolerance * rival.peak_to_tail, UNMISTAKABLE_PEAK_TO_TAIL)
            and rival.arrival_s < candidate.arrival_s + MAX_VENOUS_LAG_S
        ]
        if candidate.kind != "rejected" and arrivals_s and not has_slow_frames(scan.times_s):
            if candidate.arrival_s > min(arrivals_s) + MIN_VENOUS_LAG_S and ratio >= MIN_VENOUS_PEAK_TO_TAIL:
                candidate = replace(candidate, kind="vein", reason="It fills after a purer structure.")
            else:
                candidate = replace(
                    candidate, kind="rejected", reason="It is less pure than another structure."
                )
        results.append(candidate)
    return results


def _compute_peak_to_tail(scan: Scan, vessel: Vessel) -> float:
    """Inflow and partial volume lower this ratio, so it is taken with at least the dose's tail."""
    blood = vessel.rescale(scan, max(1.0, vessel.compute_tail_ratio(scan))).concentration
    return float(blood.max() / max(blood[scan.tail_frames].mean(), 1e-9))


def _get_quality(scan: Scan, vessel: Vessel) -> tuple[bool, int, float]:
    """Inflow and partial volume lower the first pass and its purity, and calibration cannot remove noise."""
    blood, noise = vessel.concentration, vessel.estimate_relative_noise(scan)
    tail = max(float(blood[scan.tail_frames].mean()), 1e-9)
    height = (blood.max() - tail) * min(blood.max() / tail, 2 * UNMISTAKABLE_PEAK_TO_TAIL) ** 2
    missing_count = int(vessel.is_missing[scan.enhancement.baseline.stop : scan.tail_frames.start].sum())
    return (
        vessel.is_resolved and len(vessel.voxels) > MIN_VOXEL_COUNT,
        -missing_count,
        height / (1 + noise / MAX_THIN_NOISE),
    )


def _find_late_vessels(scan: Scan, vessels: list[Vessel]) -> np.ndarray:
    """Which of `vessels` fill later than an artery could, given the earliest."""
    times_s = scan.times_s
    if not has_slow_frames(times_s):
        arrivals_s = np.array([vessel.find_arrival_time(times_s) for vessel in vessels])
        return arrivals_s > arrivals_s.min() + MAX_ARTERIAL_LAG_S
    # Slow frames can miss an artery's peak and sample a vein's. But the later vessel has more of its
    # area after the first frame with contrast, in seconds of its own tail.
    curves = np.array([vessel.concentration for vessel in vessels])
    curves /= curves[:, scan.tail_frames].mean(axis=1, keepdims=True)
    first = int((curves.max(axis=0) > 0.7).argmax())
    frames = slice(first + 1, max(first + 2, np.searchsorted(times_s, times_s[first] + 60)))
    lags_s = curves[:, frames] @ np.gradient(times_s)[frames] + 60 * (curves[:, first] < 0.5)
    # Tissue in the voxels of a thin vessel lowers its whole curve in this unit, so it must also lead.
    is_leading = curves[:, first] == curves[:, first].max()
    lags_s += 30 * ~(is_leading | [vessel.is_resolved for vessel in vessels])
    return lags_s > lags_s.min()


def _lags_tissue(scan: Scan, vessel: Vessel, tissue: np.ndarray) -> bool:
    """Whether `tissue` (n, frames) fills before `vessel` does, which marks a vein."""
    if len(tissue) < 10:
        return False
    blood, times_s = vessel.concentration, scan.times_s
    # Up to the peak of its input, tissue has reached a smaller fraction of its value than the input.
    peak, mean = int(blood.argmax()), scan.fill_gaps(tissue).mean(axis=0)
    if has_slow_frames(times_s):
        return bool(mean[peak - 1] / max(mean[peak], 1e-9) > blood[peak - 1] / blood[peak] + 0.15)
    if find_arrival_time(blood, times_s) <= find_arrival_time(mean[: peak + 1], times_s):
        return False
    # With a curve that is too low, the fits would stop at ve = 1 and give wrong delays.
    curve = ContinuousInput(times_s, blood / np.clip(vessel.compute_tail_ratio(scan), 1e-3, 1))
    return estimate_delay(curve.scale(1 / (1 - scan.haematocrit)), times_s, tissue) < -MAX_TISSUE_LEAD_S
