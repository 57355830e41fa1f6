"""Motion correction of the public scans, its time and memory on a large one, and its treatment of ghosts.

    python benchmarks/motion_scans.py [--large | --ghosts]

Smoothing also raises R², so a smoothed series is scored too, and so is the agreement between halves of the
tumour. One ROI and one input function, those of the default analysis, serve all rows of a scan.
"""

import argparse
import time
import tracemalloc
from dataclasses import replace

import numpy as np
from scipy import ndimage

from dcelib import Analysis, correct_motion
from dcelib.comparison.scanner import score_ktrans
from dcelib.phantoms.scanner import simulate_scan
from dcelib.study import Study
from dcelib.voxels import fit_voxels, voxel_maps

LARGE_ZOOM = (6, 7, 8)  # from 64 x 44 x 8 to 384 x 308 x 64


def score_series(analysis: Analysis, default: Analysis) -> str:
    voxels = np.argwhere(default.tumour)
    curves, times_s = analysis.curves(voxels), default.times_s

    def fit_map(samples: np.ndarray, name: str) -> np.ndarray:
        plasma = default.input_function.continuous
        return voxel_maps(samples, times_s, plasma, "extended_tofts", default.fits_delay).maps[name].values

    def compare_halves(axis: int) -> tuple[float, float]:
        """The RMS difference of the halves' mean curves, and the part of it that kinetics cannot explain."""
        is_lower = voxels[:, axis] <= np.median(voxels[:, axis])
        halves = np.stack([np.nanmean(curves[half], axis=0) for half in (is_lower, ~is_lower)])
        fit = fit_voxels(halves, times_s, default.input_function.continuous, delay=default.fits_delay)
        first, second = (
            np.diff(part / halves.mean(axis=1, keepdims=True), axis=0)
            for part in (halves, halves - fit.curves())
        )
        return np.nanstd(first), np.nanstd(second)

    frames = np.arange(len(times_s))
    is_late = frames > default.enhancement.baseline.stop + 2  # both halves need the first pass
    odd, even = (
        fit_map(np.where(is_late & (frames % 2 == parity), np.nan, curves), "ktrans") for parity in (0, 1)
    )
    with np.errstate(invalid="ignore"):
        disagreement = np.nanmedian(2 * np.abs(odd - even) / (odd + even))
    halves = ", ".join(
        "{:.1%} ({:.1%} unexplained) in {}".format(*compare_halves(axis), "xy"[axis]) for axis in (0, 1)
    )
    return (
        f"R² {np.nanmedian(fit_map(curves, 'r_squared')):.3f}; halves differ by {halves}; "
        f"odd and even frames by {disagreement:.1%}"
    )


def report_public_scan(name: str) -> None:
    default = Analysis(series=f"demo:{name}")
    study, options = default.study, {"motion": "none", "baseline_frames": default.enhancement.baseline.stop}
    smoothed = replace(study, signal=ndimage.gaussian_filter(study.signal.astype(np.float32), (1, 1, 0, 0)))
    for analysis in (default.replace(motion="none"), default):
        r_squared = np.nanmedian(analysis.maps["r_squared"].values[analysis.tumour])
        print(f"{name}, whole pipeline with motion={analysis.settings.motion}: R² {r_squared:.3f}")
    print(name, default.input_function.source, default.motion.summarize())
    for label, analysis in [
        ("as acquired", Analysis(series=study, **options)),
        ("corrected", default),
        ("smoothed", Analysis(series=smoothed, **options)),
    ]:
        print(f"  {label:12} {score_series(analysis, default)}", flush=True)


def create_large_scan(**switches: float) -> Study:
    small = simulate_scan(
        4000,
        shape=(64, 44, 8),
        voxel_mm=(6, 7, 8),
        frame_time=6,
        duration_s=240,
        artery_width=3,
        vein_width=3,
        **switches,
    )
    correct_motion(small.signal, small.voxel_mm, "deformable")  # loads the compiled loops
    signal, tumour = small.signal.T, small.tumour.T
    for axis, factor in enumerate(LARGE_ZOOM[::-1]):
        signal, tumour = signal.repeat(factor, axis + 1), tumour.repeat(factor, axis)
    return replace(small, signal=signal.T, tumour=tumour.T, affine=np.eye(4), truth={})


def report_large_scan() -> None:
    study = create_large_scan()
    _ = Analysis(series=simulate_scan(0)).result  # loads the compiled loops
    start_s = time.process_time()
    motion = correct_motion(study.signal, study.voxel_mm).motion
    detected_s = time.process_time()
    _ = Analysis(series=study, motion="none").result
    print(
        f"Still, {motion.method=}: detection {detected_s - start_s:.2f} CPU s, "
        f"the rest of the analysis {time.process_time() - detected_s:.2f}"
    )

    study = create_large_scan(drift_mm=6, breathing_mm=7)
    for mask in (None, study.tumour):
        tracemalloc.start()
        start_s = time.process_time()
        motion = correct_motion(study.signal, study.voxel_mm, mask=mask).motion
        duration_s, peak_bytes = time.process_time() - start_s, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(
            f"Moving, {'no' if mask is None else 'a'} mask, {motion.method=}: {duration_s:.1f} CPU s, "
            f"{peak_bytes / (4 * study.signal.size):.2f} times the float32 size beside the input"
        )


def report_ghosts(amplitude: float) -> None:
    """The median voxel's Ktrans error with ghosts in 4 of 35 frames, as the mean of 8 scans."""
    rows = []
    for seed in range(4000, 4008):
        study, rng = simulate_scan(seed, frame_time=8, duration_s=280), np.random.default_rng(seed)
        frames = rng.choice(np.arange(1, len(study.times_s)), 4, replace=False)
        lines = np.fft.fft(study.signal[..., frames], axis=1)
        phase = rng.normal(0, amplitude, (study.shape[1], 1, len(frames)))
        ghosted, dropped = (study.signal.astype(np.float32) for _ in range(2))
        ghosted[..., frames], dropped[..., frames] = (
            np.abs(np.fft.ifft(lines * np.exp(1j * phase), axis=1)),
            np.nan,
        )
        series = study.signal, ghosted, dropped, correct_motion(ghosted, study.voxel_mm).signal
        analyses = (Analysis(series=replace(study, signal=signal), motion="none") for signal in series)
        maps = (analysis.maps["ktrans"].values[study.tumour] for analysis in analyses)
        rows.append(
            [
                score_ktrans(values, study.truth["maps"]["ktrans"][study.tumour])["voxel_ktrans"]
                for values in maps
            ]
        )
    print(
        f"SD {amplitude} rad: no ghosts, kept, dropped, down-weighted:", np.mean(rows, axis=0).round(1), "%"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--large", action="store_true")
    parser.add_argument("--ghosts", action="store_true")
    arguments = parser.parse_args()
    if arguments.large:
        report_large_scan()
    elif arguments.ghosts:
        report_ghosts(0.1)
        report_ghosts(0.5)
    else:
        report_public_scan("breast")
        report_public_scan("liver")
