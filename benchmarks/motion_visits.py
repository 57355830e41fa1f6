"""Registration between visits beside SimpleITK, on a simulated scan and on one with ten times the voxels.

    uv run --with SimpleITK python benchmarks/motion_visits.py

The second visit is rotated by 5 degrees, shifted by 11 mm and bent by up to 4 mm, and has its own noise.
The error is the RMS distance from the true position, in the tumour.
"""

import time

import numpy as np
import SimpleITK
from scipy import ndimage
from scipy.spatial.transform import Rotation

from dcelib.motion import register_visits
from dcelib.phantoms.scanner import simulate_scan

GRIDS = {(64, 56, 10): (3.0, 3.0, 5.0), (144, 126, 20): (4 / 3, 4 / 3, 2.5)}
SHIFT_MM, BENDING_MM, ROTATION_DEG = (9, -6, 2), 4, 5


def get_source_mm(points_mm: np.ndarray, extent_mm: np.ndarray) -> np.ndarray:
    """Where the first visit has the tissue that the second has at `points_mm` (..., 3)."""
    rotation = Rotation.from_euler("z", ROTATION_DEG, degrees=True).as_matrix()
    source_mm = (points_mm - extent_mm / 2) @ rotation + extent_mm / 2 + SHIFT_MM
    source_mm[..., 1] += BENDING_MM * np.sin(2 * np.pi * points_mm[..., 0] / extent_mm[0])
    return source_mm


def run_dcelib(fixed: np.ndarray, moving: np.ndarray, voxel_mm: np.ndarray, method: str) -> np.ndarray:
    affine = np.diag([*voxel_mm, 1])
    return np.moveaxis(register_visits(fixed, affine, moving, affine, method).coordinates, 0, -1) * voxel_mm


def run_simpleitk(fixed: np.ndarray, moving: np.ndarray, voxel_mm: np.ndarray, method: str) -> np.ndarray:
    """A rigid fit on three levels and then a B-spline, by correlation on 10,000 samples."""
    SimpleITK.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    images = [SimpleITK.GetImageFromArray(image.T.astype(np.float32)) for image in (fixed, moving)]
    for image in images:
        image.SetSpacing(voxel_mm.tolist())

    def create_method(shrink_factors: list[int]) -> SimpleITK.ImageRegistrationMethod:
        registration = SimpleITK.ImageRegistrationMethod()
        registration.SetMetricAsCorrelation()
        registration.SetMetricSamplingStrategy(registration.RANDOM)
        registration.SetMetricSamplingPercentagePerLevel(
            [min(1e4 * n**3 / fixed.size, 1) for n in shrink_factors], 1
        )
        registration.SetInterpolator(SimpleITK.sitkLinear)
        registration.SetShrinkFactorsPerLevel(shrink_factors)
        registration.SetSmoothingSigmasPerLevel([1.5 * (factor - 1) for factor in shrink_factors])
        return registration

    registration = create_method([4, 2, 1])
    registration.SetOptimizerAsRegularStepGradientDescent(2.0, 0.01, 100)
    registration.SetOptimizerScalesFromPhysicalShift()
    registration.SetInitialTransform(SimpleITK.Euler3DTransform((voxel_mm * fixed.shape / 2).tolist()))
    transform = registration.Execute(*images)
    if method == "deformable":
        registration = create_method([1])
        registration.SetOptimizerAsLBFGSB(1e-7, 30)
        registration.SetMovingInitialTransform(transform)
        registration.SetInitialTransform(SimpleITK.BSplineTransformInitializer(images[0], [3, 3, 1]))
        transform = SimpleITK.CompositeTransform([transform, registration.Execute(*images)])
    field = SimpleITK.TransformToDisplacementField(
        transform, SimpleITK.sitkVectorFloat64, fixed.shape, (0, 0, 0), voxel_mm.tolist()
    )
    return np.moveaxis(np.indices(fixed.shape), 0, -1) * voxel_mm + SimpleITK.GetArrayFromImage(
        field
    ).swapaxes(0, 2)


def report_grid(shape: tuple[int, ...], voxel_mm: np.ndarray) -> None:
    study = simulate_scan(4000, shape=shape, voxel_mm=tuple(voxel_mm), frame_time=30, duration_s=150)
    points_mm, extent_mm = np.moveaxis(np.indices(shape), 0, -1) * voxel_mm, voxel_mm * shape
    fixed, unmoved = (study.signal[..., frame].astype(float) for frame in (0, 1))
    coordinates = np.moveaxis(get_source_mm(points_mm, extent_mm) / voxel_mm, -1, 0)
    moving = ndimage.map_coordinates(unmoved, coordinates, mode="nearest")
    run_dcelib(fixed, moving, voxel_mm, "rigid")  # loads the compiled loops
    for method in ("rigid", "deformable"):
        for name, run in {"dcelib": run_dcelib, "SimpleITK": run_simpleitk}.items():
            start_s = time.process_time()
            found_mm = run(fixed, moving, voxel_mm, method)
            elapsed_s = time.process_time() - start_s
            errors = np.linalg.norm(get_source_mm(found_mm, extent_mm) - points_mm, axis=-1)[study.tumour]
            print(
                f"{shape} {name:9} {method:10} {np.sqrt(np.mean(errors**2)):5.2f} mm {elapsed_s:6.2f} CPU s"
            )


if __name__ == "__main__":
    for grid_shape, grid_voxel_mm in GRIDS.items():
        report_grid(grid_shape, np.array(grid_voxel_mm))
