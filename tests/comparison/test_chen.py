import numpy as np
import pytest

from dcelib.comparison import chen
from dcelib.kinetics import basis
from dcelib.phantoms.chen import chen_phantom

PHANTOM = chen_phantom(2, np.inf)
TRUTH = chen.Kinetics(PHANTOM.ktrans, PHANTOM.kep)
PURE = np.append(TRUTH.ktrans, 1)[:, None] * basis(
    PHANTOM.plasma, PHANTOM.times_s, TRUTH.kep, convolution="rectangle"
)
REGION_METHODS = [chen.classic_cm, chen.region_iqml]


def test_voxels_are_assigned_by_largest_map():
    maps = np.array([[0.9, 0.1], [0.6, 0.4], [0.2, 0.8]])
    assert chen.region_curves(np.array([[1.0, 2], [3, 4], [5, 6]]), maps).tolist() == [[2, 3], [5, 6]]


@pytest.mark.parametrize("method", REGION_METHODS)
@pytest.mark.parametrize("seed", range(3))
def test_pure_regions_recover_truth_from_random_start(method, seed):
    fit = method(PURE, PHANTOM.times_s, chen.random_start(np.random.default_rng(seed)))
    assert fit.ktrans == pytest.approx(TRUTH.ktrans, rel=1e-3)
    assert fit.kep == pytest.approx(TRUTH.kep, rel=1e-3)


@pytest.mark.parametrize("method", REGION_METHODS)
def test_mixed_regions_bias_noise_free_estimates(method):
    fit = method(chen.region_curves(PHANTOM.curves, PHANTOM.local), PHANTOM.times_s, TRUTH)
    assert (fit.ktrans > 1.5 * TRUTH.ktrans).all()


def test_iml_cm_simplex_contains_true_simplex():
    # A slower slow rate only widens the simplex, so without noise the likelihood bounds it from above.
    start = chen.Kinetics(TRUTH.ktrans, TRUTH.kep * [0.7, 1.5])
    (fast, slow), local = chen.iml_cm(PHANTOM.curves[::10], PHANTOM.times_s, start)
    assert fast == pytest.approx(1.2, rel=0.01)
    assert 0.04 < slow < 0.101
    assert chen.map_rmse(local, PHANTOM.local[::10], TRUTH.ktrans)[[0, 2]].max() < 0.05


def test_map_error_is_relative_to_the_compartment():
    errors = chen.map_rmse(np.add(PHANTOM.local, [0.01, -0.003, 0.3]), PHANTOM.local, TRUTH.ktrans)
    assert errors == pytest.approx([0.2, 0.1, 0.3])
