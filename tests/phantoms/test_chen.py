import numpy as np
import pytest

from dcelib.errors import InputError
from dcelib.phantoms.chen import chen_phantom


def test_layout_has_about_2000_voxels_and_45_percent_are_pure():
    phantom = chen_phantom()
    present = phantom.regions[phantom.mask].sum(axis=1)
    assert phantom.curves.shape == (pytest.approx(2000, abs=20), 18)
    assert np.mean(present == 1) == pytest.approx(0.45, abs=0.005)
    assert set(present) == {1, 2, 3}
    np.testing.assert_allclose(phantom.fractions.sum(axis=1), 1)
    only_slow = (phantom.regions == [False, True, False]).all(axis=-1)
    assert phantom.image(phantom.fractions)[only_slow, 1].mean() > 0.95


def test_curves_follow_the_toeplitz_matrix_of_eq_27():
    phantom = chen_phantom(4, np.inf)
    lag = 0.5 * np.subtract.outer(np.arange(18), np.arange(18))
    tissues = [np.tril(np.exp(-rate * lag)) * 0.5 @ phantom.plasma for rate in (1.5, 0.6)]
    np.testing.assert_allclose(phantom.curves, phantom.local @ [*tissues, phantom.plasma])


def test_noise_has_the_stated_power_and_correlation():
    clean = chen_phantom(2, np.inf, seed=3).curves
    noise = (chen_phantom(2, 10, seed=3).curves - clean) / clean.std(axis=1, keepdims=True)
    assert noise.var() == pytest.approx(0.1, rel=0.05)
    assert np.corrcoef(noise[:, 4], noise[:, 5])[0, 1] == pytest.approx(0.9, abs=0.02)


def test_unknown_scenario_raises_input_error():
    with pytest.raises(InputError, match="one of 1, 2, 3, 4"):
        chen_phantom(5)
