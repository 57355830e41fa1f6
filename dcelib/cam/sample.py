"""The voxels that are fitted, and the summaries of them that the fits of every J share."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dcelib._utils.curves import estimate_noise
from dcelib.bolus import interpolate_input
from dcelib.cam import steps, subspace
from dcelib.cam.input_model import InputModel, Sampling
from dcelib.cam.noise import Noise, compute_norms, compute_spectrum
from dcelib.cam.volumes import Weights
from dcelib.kinetics import ContinuousInput

__all__ = ["VoxelSample"]

CENTRE_COUNT = 16  # clusters whose means must have non-negative weights; the paper finds 12 to 18
DIRECTION_SD = 1e-3  # relative: the basis is no more accurate, so precise data must not bend the input
MIN_INPUT_NOISE = 1e-4  # of the input function's peak; less is the curvature of a noise-free curve
MAX_BASELINE_FRACTION = 0.2  # of that peak; an input function that starts higher has no baseline


@dataclass(frozen=True)
class VoxelSample:
    """The voxels that are fitted, whitened and in random order, with their input function."""

    noise: Noise
    sampling: Sampling
    aif: np.ndarray | ContinuousInput | None
    min_shape_sd: float
    baseline_count: int  # frames before the tissue enhances

    @cached_property
    def scaled(self) -> np.ndarray:
        """The curves in units of their noise."""
        return self.noise.white / self.noise.level[:, None]

    @cached_property
    def gram(self) -> np.ndarray:
        """Their (dims, dims) second moments."""
        return self.scaled.T @ self.scaled / len(self.scaled)

    @cached_property
    def spectrum(self) -> tuple[np.ndarray, np.ndarray, float]:
        """The leading variances, their (count, dims) directions, and dimensions per independent voxel."""
        values, vectors = np.linalg.eigh(self.gram)
        variances, ratio = compute_spectrum(values[::-1], len(self.scaled), is_residual=False)
        return variances, vectors.T[::-1][: len(variances)], ratio

    @cached_property
    def signal(self) -> np.ndarray:
        """The principal directions, each scaled so that its error is one in every dimension."""
        variances, directions, ratio = self.spectrum
        voxel_count = directions.shape[1] / ratio
        precisions = voxel_count * np.maximum(variances**2 - ratio, 1e-6) / (1 + variances)
        return directions / np.sqrt(1 / precisions + DIRECTION_SD**2 / directions.shape[1])[:, None]

    @property
    def rank(self) -> int:
        """The number of principal directions that rise above the noise, or one."""
        return max(int(np.count_nonzero(self.spectrum[0])), 1)

    @cached_property
    def input_model(self) -> InputModel:
        """The given input function with its errors."""
        aif, times_s = self.aif, self.sampling.times_s
        assert aif is not None
        if not isinstance(aif, ContinuousInput):
            is_continuous = self.sampling.convolution == "continuous"
            aif = (interpolate_input if is_continuous else ContinuousInput)(times_s, aif)
        # Fourth differences of the tail ignore its curvature, and have 70 times the noise's variance.
        sample_sd = np.nan_to_num(estimate_noise(np.diff(aif.sample(times_s)[len(times_s) // 3 :], 2)))
        sample_sd *= np.sqrt(6 / 70)
        is_noisy = sample_sd > MIN_INPUT_NOISE * aif.plasma.max()
        return InputModel(aif, np.full(len(times_s), sample_sd * is_noisy), self.sampling, is_blind=False)

    @cached_property
    def initial_delay_s(self) -> float | None:
        """None where no delay is fitted: that needs a baseline, and time between the frames."""
        plasma = self.input_model.sources[0]
        if self.sampling.convolution == "rectangle" or plasma[0] > MAX_BASELINE_FRACTION * plasma.max():
            return None
        return subspace.search_delay(self.signal, self.input_model)

    @cached_property
    def centres(self) -> np.ndarray:
        """Cluster means in units of their own noise. Unlike principal directions, they are curves."""
        shapes = self.scaled @ self.spectrum[1][:3].T / compute_norms(self.scaled)[:, None]
        labels = steps.assign_clusters(shapes, CENTRE_COUNT)
        members = labels == np.unique(labels)[:, None]
        return members @ self.scaled / np.sqrt(members.sum(axis=1, keepdims=True))

    def fit_weights(self, space: subspace.Subspace, voxel_count: int | None = None) -> Weights:
        """Return the least-squares weights of the first `voxel_count` voxels."""
        rows = space.basis @ self.sampling.whitener
        return Weights.fit(self.noise.white[:voxel_count], self.noise.level[:voxel_count], rows)
