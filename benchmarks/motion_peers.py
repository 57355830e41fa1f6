"""Motion correction beside mdreg and SimpleITK, on one simulated scan in one run.

    uv run --with "mdreg[elastix]" --with scikit-learn --with SimpleITK \\
        python benchmarks/motion_peers.py [SCENARIO ...] [--seed N]

The error is that of the median tumour voxel's Ktrans, fitted with the true input function. mdreg converges
to the mean position of all frames, so its output is also scored after the one displacement field that its
own estimate gives back to the frames before contrast; the better score counts. It takes several minutes.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import mdreg
import numpy as np
import SimpleITK
from scipy.ndimage import map_coordinates

from dcelib import Analysis, correct_motion, fit_voxels
from dcelib.comparison.scanner import score_ktrans
from dcelib.phantoms.scanner import SCENARIOS, simulate_scan
from dcelib.study import Study

PROTOCOL = {"frame_time": 8, "duration_s": 280}
ELASTIX = {
    "package": "elastix",
    "parallel": False,
    "return_deformation": True,
    "WriteResultImage": "true",
    "Metric": "AdvancedMattesMutualInformation",
    "MaximumNumberOfIterations": "50",
    "FinalGridSpacingInPhysicalUnits": "100",
}
# The target, the registration's options and the iterations. `attachment` weighs optical flow's data term.
MDREG_SETTINGS: dict[str, tuple[str, dict[str, Any], int]] = {
    "2cm, flow 15": ("2cm", {"package": "skimage", "attachment": 15}, 3),
    "pca 2, flow 5": ("pca 2", {"package": "skimage", "attachment": 5}, 2),
    "pca 1, elastix": ("pca 1", ELASTIX, 1),
    "2cm, elastix": ("2cm", ELASTIX, 2),
}


def count_baseline_frames(study: Study) -> int:
    return int(np.sum(study.times_s < study.truth["arrival_s"]))


def resample_frames(signal: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """`offsets` is (x, y, z, frames, 3) in voxels."""
    grid = np.indices(signal.shape[:3])
    frames = [
        map_coordinates(frame, grid + np.moveaxis(offset, 3, 0), mode="nearest")
        for frame, offset in zip(np.moveaxis(signal.astype(float), 3, 0), np.moveaxis(offsets, 3, 0))
    ]
    return np.stack(frames, axis=3)


def run_dcelib(study: Study, method: str) -> Callable[[], list[np.ndarray]]:
    corrected = correct_motion(study.signal, study.voxel_mm, method).signal
    return lambda: [corrected]


def run_linear_pass(study: Study) -> Callable[[], list[np.ndarray]]:
    """A unit of time that needs no peer."""
    coordinates = np.indices(study.shape) + 0.25
    for frame in np.moveaxis(study.signal, 3, 0):
        map_coordinates(frame, coordinates, np.float32, order=1, mode="nearest")
    return lambda: [study.signal]


def run_mdreg(study: Study, name: str) -> Callable[[], list[np.ndarray]]:
    target, options, iteration_count = MDREG_SETTINGS[name]
    count = count_baseline_frames(study)
    models: dict[str, dict[str, Any]] = {
        "2cm": {
            "func": mdreg.fit_2cm_lin,
            "aif": study.truth["plasma"],
            "time": study.times_s,
            "baseline": count,
            "progress_bar": False,
        },
        **{f"pca {rank}": {"func": mdreg.fit_pca, "n_components": rank} for rank in (1, 2)},
    }
    is_elastix = options["package"] == "elastix"
    corrected, _, offsets, _, *deformation = mdreg.fit(
        study.signal.astype(np.float32),
        fit_image=models[target],
        fit_coreg=options | ({"spacing": study.voxel_mm.tolist()} if is_elastix else {}),
        maxit=iteration_count,
    )
    if is_elastix:  # mdreg 0.5.4 divides by the voxel sizes in reverse order
        offsets = deformation[0] * study.voxel_mm[::-1] / study.voxel_mm
    centred = offsets - offsets[:, :, :, :count].mean(axis=3, keepdims=True)
    return lambda: [corrected, resample_frames(study.signal, centred)]


def run_simpleitk(study: Study) -> Callable[[], list[np.ndarray]]:
    """Rigid registration of each frame to the mean of the baseline, by mutual information."""
    SimpleITK.ProcessObject.SetGlobalDefaultNumberOfThreads(1)

    def create_image(volume: np.ndarray) -> SimpleITK.Image:
        image = SimpleITK.GetImageFromArray(volume.T.astype(np.float32))
        image.SetSpacing(study.voxel_mm.tolist())
        return image

    fixed = create_image(study.signal[..., : count_baseline_frames(study)].mean(axis=3))
    transform = SimpleITK.Euler3DTransform((study.voxel_mm * study.shape / 2).tolist())
    frames = []
    for frame in np.moveaxis(study.signal, 3, 0):
        moving, method = create_image(frame), SimpleITK.ImageRegistrationMethod()
        method.SetMetricAsMattesMutualInformation(32)
        method.SetOptimizerAsRegularStepGradientDescent(1.0, 0.02, 100)
        method.SetOptimizerScalesFromPhysicalShift()
        method.SetInterpolator(SimpleITK.sitkLinear)
        method.SetInitialTransform(transform)  # updated in place: each frame starts from the one before
        method.Execute(fixed, moving)
        resampled = SimpleITK.Resample(moving, fixed, transform, SimpleITK.sitkBSpline, np.nan)
        frames.append(SimpleITK.GetArrayFromImage(resampled).T)
    return lambda: [np.stack(frames, axis=3)]


def score_signal(study: Study, signal: np.ndarray) -> float:
    analysis = Analysis(
        series=replace(study, signal=signal), motion="none", baseline_frames=count_baseline_frames(study)
    )
    fit = fit_voxels(analysis.tumour_curves, study.times_s, study.truth["plasma"])
    return score_ktrans(fit.ktrans, study.truth["maps"]["ktrans"][study.tumour])["voxel_ktrans"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("scenarios", nargs="*", default=["breathing", "drift"])
    parser.add_argument("--seed", type=int, default=4000)
    arguments = parser.parse_args()
    methods = {f"dcelib {method}": partial(run_dcelib, method=method) for method in ("auto", "rigid", "none")}
    methods["map_coordinates, linear"] = run_linear_pass
    methods["SimpleITK rigid"] = run_simpleitk
    for name in MDREG_SETTINGS:
        methods[f"mdreg {name}"] = partial(run_mdreg, name=name)
    for scenario in arguments.scenarios:
        study = simulate_scan(arguments.seed, **SCENARIOS[scenario] | PROTOCOL)
        run_dcelib(study, "auto")  # loads the compiled loops
        print(f"{scenario}, seed {arguments.seed}, {study.signal.shape}")
        still = simulate_scan(arguments.seed, **PROTOCOL)
        print(f"  {'the same scan, still':24} {score_signal(still, still.signal):5.1f}%")
        reference_s = None
        for name, run in methods.items():
            start_s = time.process_time()
            get_outputs = run(study)
            elapsed_s = time.process_time() - start_s
            reference_s = reference_s or elapsed_s
            error = min(score_signal(study, signal) for signal in get_outputs())
            print(
                f"  {name:24} {error:5.1f}%  {elapsed_s:6.2f} CPU s  {elapsed_s / reference_s:6.2f}x",
                flush=True,
            )


if __name__ == "__main__":
    main()
