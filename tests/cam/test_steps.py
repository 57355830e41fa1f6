import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import nnls
from scipy.spatial.distance import pdist

from dcelib.cam import steps
from dcelib.phantoms.chen import chen_phantom
from dcelib.phantoms.mixtures import mixture_phantom


def test_filters_drop_noise_flat_and_invalid_curves_and_keep_pure_tissue():
    phantom = chen_phantom(2, 10)
    noise = np.random.default_rng(0).normal(0.002, 0.005, (50, 18))
    invalid = np.vstack([noise, 1 + noise, -phantom.curves[:5], np.zeros(18), np.full(18, np.nan)])
    passed = steps.filter_voxels(np.vstack([invalid, phantom.curves]))
    assert not passed[: len(invalid)].any()
    assert passed[len(invalid) :][phantom.fractions[:, :2].max(axis=1) > 0.9].mean() > 0.98


def test_baseline_frames_are_counted():
    curves = np.pad(chen_phantom().curves, ((0, 0), (4, 0)))
    curves += np.random.default_rng(0).normal(0, 0.05, curves.shape)
    assert steps.count_baseline_frames(curves, 30.0 * np.arange(22)) == 4


@given(st.integers(1, 6), st.integers(0, 1000))
def test_weights_match_scipy(count, seed):
    rng = np.random.default_rng(seed)
    basis, curves = rng.random((count, 12)), rng.normal(0.5, 1, (10, 12))
    expected = [nnls(basis.T, curve)[0] for curve in curves]
    np.testing.assert_allclose(steps.fit_nonnegative_weights(curves, basis), expected, atol=1e-6)


def test_weights_allow_singular_basis_and_propagate_nan():
    basis = np.array([[1.0, 2, 3, 4], [1, 2, 3, 4]])
    weights = steps.fit_nonnegative_weights(np.array([[2.0, 4, 6, 8], [1, np.nan, 0, 0]]), basis)
    assert weights[0].sum() == pytest.approx(2)
    assert np.isnan(weights[1]).all()


def test_imputation_restores_missing_peak():
    phantom = mixture_phantom(voxel_count=400)
    curves, peak = phantom.curves.copy(), phantom.plasma.argmax()
    curves[::3, peak] = curves[0, :40] = np.nan
    imputed = steps.impute_missing_samples(curves, phantom.times_s)
    assert np.isnan(imputed[0]).all()
    assert np.median(np.abs(imputed - phantom.curves)[3::3, peak]) < 0.03 * phantom.curves[:, peak].mean()
    np.testing.assert_array_equal(imputed[1::3], curves[1::3])


def test_bins_are_narrowest_at_bolus_and_skip_missing_samples():
    times_s = np.arange(0, 600, 0.1)
    starts = steps.select_bins(times_s, 50, 100)
    widths_s = np.diff(times_s[starts])
    assert len(starts) == 100
    assert widths_s[np.searchsorted(times_s[starts], 50)] < 1.2 < 20 < widths_s.max()
    means = steps.average_bins(np.array([1, np.nan, 3, np.nan]), np.array([0, 3]))
    np.testing.assert_array_equal(means, [2, np.nan])


@pytest.mark.parametrize(("count", "dims"), [(2, 2), (3, 2), (4, 3), (5, 3)])
def test_projection_preserves_mixtures_and_distances(count, dims):
    rng = np.random.default_rng(0)
    corners, fractions = steps.normalise(rng.random((count, 15))), rng.dirichlet(np.ones(count), 30)
    hull = steps.project(fractions @ corners, np.arange(30) - 1, corners, corners)
    assert hull.points.shape == (30, dims)
    assert np.isnan(hull.points[0]).all()
    np.testing.assert_allclose(hull.points[1:], fractions[1:] @ hull.corners, atol=1e-12)
    if count <= 4:
        np.testing.assert_allclose(pdist(hull.corners), pdist(corners))
