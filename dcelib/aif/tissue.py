"""What tissue curves (n, frames) in mM say about the input function that supplies them all."""

from collections.abc import Sequence

import numpy as np

from dcelib._utils.curves import estimate_noise, has_slow_frames
from dcelib.aif.scan import Scan
from dcelib.kinetics import ContinuousInput
from dcelib.preprocessing.enhancement import find_highest_voxels
from dcelib.voxels import fit_voxels

__all__ = [
    "compute_misfit",
    "denoise_input",
    "estimate_delay",
    "estimate_reference_factor",
    "estimate_tissue_volume",
    "sample_mask",
    "sample_tissue",
]

MAX_FRAME_COUNT = 200  # of a fit that only estimates a delay or compares inputs
MAX_VOXEL_COUNT = 2000  # from a mask
SAMPLE_SIZE = 600  # voxels from the whole scan
MIN_NOISE_RATIO = 0.04  # over the tail; less noise does not affect the fits
MISFIT_FREEDOM = 40  # the misfit of the tissue model is systematic, and counts as this many samples


def sample_mask(scan: Scan, mask: np.ndarray) -> np.ndarray:
    """Return the curves of evenly spaced voxels of `mask` that have mostly valid samples."""
    voxels = np.column_stack(np.unravel_index(np.flatnonzero(mask.ravel("F")), mask.shape, "F"))
    curves = scan.get_tissue_curves(voxels[:: len(voxels) // MAX_VOXEL_COUNT + 1])
    return curves[np.isfinite(curves).mean(axis=1) > 0.5]


def sample_tissue(scan: Scan, excluded: Sequence[np.ndarray] = ()) -> tuple[np.ndarray, np.ndarray]:
    """Return the curves and the (n, 3) indices of strongly enhancing voxels, without the `excluded` lists."""
    enhancement = scan.enhancement
    mask = enhancement.enhancing.copy(order="K")
    for voxels in excluded:
        mask[tuple(voxels.T)] = False
    count = int(np.clip(np.count_nonzero(mask) // 5, SAMPLE_SIZE, 100 * SAMPLE_SIZE))
    voxels = find_highest_voxels(enhancement.uptake, count, mask)
    if not len(voxels):
        return np.empty((0, len(scan.times_s)), np.float32), voxels
    uptake = enhancement.uptake[tuple(voxels.T)]
    voxels = voxels[uptake >= 0.4 * uptake[len(uptake) // 10]]
    voxels = voxels[:: len(voxels) // SAMPLE_SIZE + 1]
    curves = scan.get_tissue_curves(voxels)
    filled = scan.fill_gaps(curves)
    noise = estimate_noise(filled) / np.abs(filled).mean(axis=1).clip(1e-9)
    # Ghosts and moving edges are much noisier than the best quarter.
    is_usable = (noise <= max(2 * np.quantile(noise, 0.25), 0.15)) & (np.isfinite(curves).mean(axis=1) > 0.5)
    return curves[is_usable], voxels[is_usable]


def denoise_input(scan: Scan, blood: np.ndarray, tissue: np.ndarray) -> np.ndarray:
    """Shrink `blood` (frames,) towards the tissue's components (Lin eq. 2), and its tail towards a cubic.

    No more is removed than the curve's own noise explains (James-Stein), so a clean curve is unchanged.
    """

    def shrink_curve(curve: np.ndarray, components: np.ndarray) -> np.ndarray:
        noise = estimate_noise(curve[-len(scan.times_s[tail]) :])
        residual = curve - curve @ components.T @ components
        noise_energy = (len(curve) - len(components)) * noise**2
        change = residual * min(1, noise_energy / max(residual @ residual, 1e-30))
        return curve - np.clip(change, -2.5 * noise, 2.5 * noise)

    blood, tail = blood.copy(), slice(scan.tail_frames.start, None)
    noise = estimate_noise(blood[tail])
    if not noise > MIN_NOISE_RATIO * blood[tail].mean():
        return blood
    tissue = tissue[np.isfinite(tissue).all(axis=1)][: 300_000 // len(blood)]
    if min(tissue.shape) >= 20:
        _, singular_values, components = np.linalg.svd(tissue.astype(float), full_matrices=False)
        aspect = min(tissue.shape) / max(tissue.shape)  # the threshold approximates Gavish and Donoho's
        blood = shrink_curve(
            blood, components[singular_values > np.median(singular_values) * (1.15 + 1.45 * aspect)]
        )
    if len(blood[tail]) >= 20:
        log_times = np.log(scan.times_s[tail] - scan.enhancement.arrival_s)
        blood[tail] = shrink_curve(blood[tail], np.linalg.qr(np.vander(log_times - log_times.mean(), 4))[0].T)
    return blood


def estimate_delay(curve: ContinuousInput, times_s: np.ndarray, tissue: np.ndarray) -> float:
    """Estimate the median delay in seconds of `tissue` behind `curve`."""
    frames = _get_frames(times_s)
    return float(np.median(np.nan_to_num(fit_voxels(tissue[:, frames], times_s[frames], curve).delay_s)))


def compute_misfit(curve: ContinuousInput, times_s: np.ndarray, tissue: np.ndarray) -> float:
    """Compute minus twice the log likelihood of the extended Tofts model, up to a constant."""
    frames = _get_frames(times_s)
    residuals = fit_voxels(tissue[:, frames], times_s[frames], curve).residual
    return float(min(MISFIT_FREEDOM, len(times_s)) * np.nanmean(np.log(residuals + 1e-12)))


def estimate_reference_factor(scan: Scan, curve: ContinuousInput) -> float | None:
    """Estimate the factor of the plasma `curve` that gives the reference tissue its expected ve."""
    if scan.reference_mask is None or not len(curves := sample_mask(scan, scan.reference_mask)):
        return None
    mean = scan.fill_gaps(curves).mean(axis=0)
    # The input is doubled so that a curve which is too low does not reach the bound ve <= 1.
    fit = fit_voxels(mean[None], scan.times_s, curve.scale(2), delay=not has_slow_frames(scan.times_s))
    return float(2 * fit.ve[0] / scan.reference_ve) if fit.ve[0] > 0 else None


def estimate_tissue_volume(scan: Scan, curve: ContinuousInput) -> float | None:
    """Estimate a lower bound of the highest ve + vp in the ROIs: tissue's area over that of the plasma."""
    if scan.roi_mask is None or not len(curves := sample_mask(scan, scan.roi_mask)):
        return None
    grid_s = np.linspace(scan.times_s[0], scan.times_s[-1], 2000)
    area = np.quantile(np.trapezoid(scan.fill_gaps(curves), scan.times_s), 0.9)
    return float(area / np.trapezoid(curve.sample(grid_s), grid_s)) if area > 0 else None


def _get_frames(times_s: np.ndarray) -> slice:
    return slice(None, None, len(times_s) // MAX_FRAME_COUNT + 1)
