"""What tissue curves say about their input function."""

import numpy as np
from scipy.optimize import nnls

from dcelib._utils.curves import estimate_noise, interpolate_missing_samples
from dcelib.bolus.grid import build_interpolation, select_frames
from dcelib.bolus.posterior import apply_student_t
from dcelib.kinetics import convolve

RATES_PER_MIN = np.geomspace(0.04, 4.0, 16)  # adjacent rates interpolate those between them to 0.3%
TISSUE_TOLERANCE = 0.005  # misfit of a group's mean curve, relative to its peak
TISSUE_FREEDOM = 25  # a misfit beyond the tolerance is systematic, and counts as this many samples
GROUP_SPLITS = 3
MAX_TISSUE_CURVES = 4000
# vp over the late ratio of tissue to plasma concentration, which is about ve + vp.
PLASMA_FRACTION, PLASMA_FRACTION_SD = 0.1, 0.05
LOG_RATE_VARIANCE_SD = 2.0  # within a group; an even mixture of rates 17-fold apart has this variance
GROUP_DELAY_SD_S = 1.0  # between the groups, whose blood takes different paths
OUTLIER_SCORE = 3.0  # the prior on vp yields to a group this many SDs from it, such as a vessel


class TissueModel:
    """The misfit of tissue curves to candidate input functions on `grid_s`.

    The curves are averaged in a few groups. Each group is plasma plus a non-negative spectrum of
    compartments. Without samples in the first pass, its area trades against vp and against the width of
    that spectrum, so both have a prior. The scale of the input does not matter.
    """

    def __init__(
        self,
        times_s: np.ndarray,
        tissue: np.ndarray,
        grid_s: np.ndarray,
        arrival_s: float,
        log_rate_variance_sd: float = LOG_RATE_VARIANCE_SD,
    ) -> None:
        self.grid_s, self.log_rate_variance_sd = grid_s, log_rate_variance_sd
        frames = select_frames(times_s, arrival_s)
        times_s, identity = times_s[frames], np.eye(len(grid_s))
        means, errors = _average_groups(tissue[:: len(tissue) // MAX_TISSUE_CURVES + 1, frames], times_s)
        sd = np.hypot(errors, TISSUE_TOLERANCE * np.abs(means).max(axis=1, initial=0))
        priors = np.tile([0, 0, PLASMA_FRACTION / PLASMA_FRACTION_SD], (len(means), 1))
        self.targets = np.hstack([means / sd[:, None], priors])
        # (nodes, frames, rates + 1), as a matrix.
        sampling = build_interpolation(grid_s, times_s)
        uptake = [convolve(identity, grid_s, rate) @ sampling for rate in RATES_PER_MIN]
        self.operator = np.stack([*uptake, sampling], axis=-1).reshape(len(grid_s), -1)

    def compute_residuals(self, inputs: np.ndarray) -> np.ndarray:
        """Return residuals (n, any) in units of their SD, for `inputs` (n, nodes).

        Inputs after the first must be small perturbations of it. Their residuals are those of variable
        projection with the first one's active set (Kaufman 1975), which is what a Jacobian needs.
        """
        log_rates = np.log(RATES_PER_MIN)
        columns = np.array([inputs, np.gradient(inputs, self.grid_s, axis=1)]) @ self.operator
        bases, slopes = columns.reshape(2, len(inputs), -1, len(log_rates) + 1)
        residuals = np.empty((len(bases), *self.targets.shape))
        # Further rows hold the priors on the delay, the spectrum and vp; further columns delay and advance.
        designs = np.pad(bases, ((0, 0), (0, 3), (0, 2)))
        designs[:, -3, -2:] = 1
        for group, target in enumerate(self.targets):
            late_fractions = bases[:, -1] / target[-4]  # of the group's last sample, for unit amplitudes
            designs[:, -2] = 0
            designs[:, -1, -3] = late_fractions[:, -1] / PLASMA_FRACTION_SD
            amplitudes = nnls(designs[0, :, :-2], target, maxiter=1000)[0]
            fractions = amplitudes * late_fractions[0]
            spectrum, weights = fractions[:-1], np.ones(len(target))
            weights[-1] /= np.hypot(1, (fractions[-1] / PLASMA_FRACTION_SD - target[-1]) / OUTLIER_SCORE)
            deviations = log_rates - spectrum @ log_rates / (spectrum.sum() + 1e-30)
            designs[:, -2, :-3] = late_fractions[:, :-1] * deviations**2 / self.log_rate_variance_sd
            designs[:, :-3, -2:] = GROUP_DELAY_SD_S * (slopes @ amplitudes)[..., None] * [1, -1]
            design = weights[:, None] * designs[0]
            amplitudes = nnls(design, weights * target, maxiter=1000)[0]
            misfits = weights * (target - designs @ amplitudes)
            active = np.linalg.qr(design[:, amplitudes > 0])[0]
            residuals[:, group] = misfits - misfits @ active @ active.T
        return apply_student_t(residuals.reshape(len(bases), self.targets.size), TISSUE_FREEDOM)


def _average_groups(curves: np.ndarray, times_s: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Halve `curves` repeatedly by shape; return the means of the groups that enhance, and their errors."""
    curves = interpolate_missing_samples(curves[np.isfinite(curves).mean(axis=1) > 0.5], times_s).astype(
        float
    )
    if not len(curves):
        return curves, np.empty(0)
    peaks = np.abs(curves).max(axis=1)
    groups = [curves[peaks <= np.quantile(peaks, 0.98, method="higher")]]  # the signal conversion has spikes
    for _ in range(GROUP_SPLITS):
        groups = [half for group in groups for half in _split_by_shape(group)]
    means = np.array([group.mean(axis=0) for group in groups])
    errors = np.array([np.median(estimate_noise(g - g.mean(axis=0))) / np.sqrt(len(g)) for g in groups])
    enhancing = means[:, -1] > 3 * errors
    return means[enhancing], errors[enhancing]


def _split_by_shape(curves: np.ndarray) -> list[np.ndarray]:
    """Halve `curves` along the first principal component of their shapes, unless it is noise.

    Halves that are selected by their noise have means that no input explains.
    """
    norms = np.linalg.norm(curves, axis=1, keepdims=True)
    shapes = curves / np.maximum(norms, 0.25 * np.median(norms) + 1e-12)  # faint curves are mostly noise
    if len(curves) > 1:
        variances, components = np.linalg.eigh(np.cov(shapes.T))
        # The upper edge of the eigenvalues of noise (Marchenko and Pastur), with a margin for unequal noise.
        noise_variance = np.median(variances[-min(curves.shape) :])
        if variances[-1] > 2 * noise_variance * (1 + np.sqrt(curves.shape[1] / len(curves))) ** 2:
            return np.array_split(curves[np.argsort(shapes @ components[:, -1])], 2)
    return [curves]
