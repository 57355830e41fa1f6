"""The modules of the robust method, each against a simulated truth."""

import numpy as np
import pytest
from scipy.signal import lfilter

from dcelib.cam import facets, noise, selection, subspace, volumes
from dcelib.cam.input_model import InputModel, Sampling
from dcelib.cam.sample import VoxelSample
from dcelib.kinetics import ContinuousInput, basis
from dcelib.phantoms.mixtures import BOLUSES, mixture_phantom

PHANTOM = mixture_phantom(bolus="gamma", frame_s=3, max_vp=0.2, delay_s=4)
FRAME_COUNT = len(PHANTOM.times_s)
SAMPLING = Sampling(PHANTOM.times_s, "continuous", np.eye(FRAME_COUNT))
LEVEL = np.full(len(PHANTOM.curves), 0.02)
GRID_S = np.arange(0, 360, 0.5)
AIF = ContinuousInput(GRID_S, BOLUSES["gamma"](GRID_S - 30))
TRUE_BASIS = basis(AIF, PHANTOM.times_s, PHANTOM.kep, 4.0)


def create_sample(aif=AIF):
    white_noise = noise.Noise(0.0, SAMPLING.whitener, PHANTOM.curves, LEVEL)
    return VoxelSample(white_noise, SAMPLING, aif, 0.0, 11)


@pytest.mark.parametrize("correlation", [0, 0.6, 0.9])
def test_noise_model_recovers_correlation_levels_and_outliers(correlation):
    innovations = np.random.default_rng(0).standard_normal((2000, FRAME_COUNT + 50))
    errors = lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], innovations)[:, 50:]
    errors *= np.tile([0.01, 0.02], 1000)[:, None]
    errors[:6] *= 50
    fit = noise.fit_noise(PHANTOM.local @ TRUE_BASIS + errors, np.ones(FRAME_COUNT), offset=False)
    assert fit.correlation == pytest.approx(correlation, abs=0.03)
    assert len(fit.level) == 2000 - 6
    np.testing.assert_allclose(np.median(fit.level.reshape(-1, 2), axis=0), [0.01, 0.02], rtol=0.1)


def test_whitener_whitens_and_ignores_offset_and_masked_frames():
    frames = np.arange(8)
    covariance = 0.7 ** np.abs(frames[:, None] - frames) / np.sqrt(np.outer(frames + 1, frames + 1))
    whitener = noise.build_whitener((frames + 1) * (frames != 3), 0.7, offset=True)
    np.testing.assert_allclose(whitener.T @ covariance @ whitener, np.eye(6), atol=1e-12)
    np.testing.assert_allclose([whitener.sum(axis=0), whitener[3]], 0, atol=1e-12)


def test_spectrum_counts_independent_voxels():
    rng = np.random.default_rng(0)
    rows = np.repeat(rng.standard_normal((500, 60)), 4, axis=0)
    rows[:, 0] += rng.normal(0, 3, 2000)
    variances, ratio = noise.compute_spectrum(np.linalg.eigvalsh(rows.T @ rows / 2000)[::-1], 2000, False)
    assert variances[0] == pytest.approx(9, rel=0.1)
    assert ratio == pytest.approx(60 / 500, rel=0.3)


def test_input_model_matches_exact_basis_and_finite_differences():
    model = InputModel(AIF, np.full(FRAME_COUNT, 0.1), SAMPLING, is_blind=False)
    parameters = np.concatenate([np.log(PHANTOM.kep), [4.0], np.zeros(model.mode_count)])
    curves, derivatives = model.compute_basis(parameters, 2)
    np.testing.assert_allclose(curves, TRUE_BASIS, atol=0.01)
    step = np.random.default_rng(0).normal(0, 1e-6, len(parameters))
    change = model.compute_basis(parameters + step, 2)[0] - curves
    np.testing.assert_allclose(change, np.tensordot(step, derivatives, 1), atol=1e-9)


@pytest.mark.parametrize(("saturation", "shape_sd_range"), [(0, (0, 0.01)), (0.3, (0.02, 0.3))])
def test_subspace_fit_recovers_rates_delay_and_shape_error(saturation, shape_sd_range):
    sample = create_sample(ContinuousInput(GRID_S, AIF.plasma / (1 + saturation * AIF.plasma / 6)))
    space = subspace.fit_subspace(
        sample.signal[: sample.rank], sample.input_model, np.array([3.0, 0.05]), 0.0
    )
    log_sd = np.linalg.norm(space.rate_errors, axis=0)
    assert (np.abs(np.log(space.rates / PHANTOM.kep)) < 3 * log_sd).all()
    assert log_sd.max() < 0.02 + saturation
    assert space.delay_s == pytest.approx(4, abs=1)
    assert shape_sd_range[0] < space.shape_sd < shape_sd_range[1]


def test_facets_recover_rates_from_basis_of_other_rates():
    other_rates = np.array([0.9, 0.4])
    weights = volumes.Weights.fit(PHANTOM.curves, LEVEL, TRUE_BASIS)
    corners = facets.Cloud(weights, LEVEL, PHANTOM.kep, SAMPLING).compute_corners(other_rates)
    plasma = corners[-1] @ TRUE_BASIS
    other_basis = basis(plasma / plasma.max(), PHANTOM.times_s, other_rates)
    weights = volumes.Weights.fit(PHANTOM.curves, LEVEL, other_basis)
    cloud = facets.Cloud(weights, noise.compute_norms(PHANTOM.curves), other_rates, SAMPLING)
    found = facets.estimate_facets(cloud, other_basis)
    np.testing.assert_allclose([facet.rate for facet in found], PHANTOM.kep, rtol=0.05)


def test_plane_intercepts_are_unbiased_by_noise_without_pure_voxels():
    rng, intercepts = np.random.default_rng(0), np.array([0.3, 0.08, 1.0])
    noise_sd = 0.08 * intercepts
    values = rng.dirichlet([3, 3, 3], 5000) * intercepts + rng.normal(0, noise_sd, (5000, 3))
    weights = volumes.Weights(values, np.ones(5000), np.diag(noise_sd**2))
    pure = volumes.estimate_pure_weights(weights, volumes.fit_plane(weights), np.zeros((0, 3, 3)), False)
    np.testing.assert_allclose(pure.values, intercepts, rtol=0.05)
    assert pure.is_intercept.all()
    assert (pure.max_fraction < 0.85).all()


def test_selection_rejects_tissue_that_duplicates_another():
    sample = create_sample()
    model, lengths = selection.select_model(sample, None, {})
    assert min(lengths, key=lengths.get) == 3
    assert selection.has_distinct_tissues(sample, model)
    duplicated = selection.fit_rates(sample, np.array([1.5, 1.4, 0.25]), np.zeros(3))
    assert not selection.has_distinct_tissues(sample, duplicated)


def test_sample_summaries_span_true_basis():
    sample = create_sample()
    assert sample.rank == 3
    assert sample.initial_delay_s == pytest.approx(4, abs=1.5)
    for rows in sample.signal[:3], sample.centres:
        residuals = rows - rows @ np.linalg.pinv(TRUE_BASIS) @ TRUE_BASIS
        assert np.std(residuals) == pytest.approx(1, rel=0.25)


def test_facet_ignores_edge_of_most_vascular_voxels():
    rng = np.random.default_rng(0)
    fast = np.clip(rng.normal(0.6, 0.6, 1500), 0, 1)
    plasma = np.clip((0.02 + 0.03 * fast) * (1 + 1.2 * rng.standard_normal(1500)), 0, 0.2)
    local = np.column_stack([0.15 * fast * (1 - plasma), 0.08 * (1 - fast) * (1 - plasma), plasma])
    curves, level = local @ TRUE_BASIS + rng.normal(0, 0.005, (1500, FRAME_COUNT)), np.full(1500, 0.005)
    cloud = facets.Cloud(volumes.Weights.fit(curves, level, TRUE_BASIS), level, PHANTOM.kep, SAMPLING)
    found = facets.estimate_facets(cloud, TRUE_BASIS)
    assert facets.maximise_facet_likelihood(cloud, 2.3, 1).rate > 1.9
    assert found[0].rate == pytest.approx(1.5, rel=0.05)
