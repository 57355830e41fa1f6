import numpy as np
import pytest

from dcelib.comparison.iqml import iqml
from dcelib.errors import InputError
from dcelib.kinetics import convolve
from dcelib.population import parker

TIMES = 6.0 * np.arange(40)
PLASMA = parker(TIMES)


def test_rates_and_input_shape_are_recovered_from_two_curves():
    curves = np.array([[0.3], [0.1]]) * convolve(PLASMA, TIMES, [1.5, 0.2], convolution="rectangle")
    fit = iqml(curves, TIMES, 0.2, [0.8, 0.5])
    scale = fit.plasma.sum() / PLASMA.sum()
    assert fit.kep == pytest.approx([1.5, 0.2], rel=1e-3)
    assert fit.ktrans * scale == pytest.approx([0.3, 0.1], rel=1e-3)
    assert fit.plasma / scale == pytest.approx(PLASMA, abs=1e-2)
    assert not fit.vp.any()


def test_noisy_curves_with_plasma_are_fitted_to_noise_level():
    rng = np.random.default_rng(0)
    ktrans, kep, vp = rng.uniform([0.1, 0.2, 0], [1, 3, 0.5], (30, 3)).T
    clean = ktrans[:, None] * convolve(PLASMA, TIMES, kep, convolution="rectangle") + np.outer(vp, PLASMA)
    fit = iqml(clean + rng.normal(0, 0.02, clean.shape), TIMES, 0.5, 1.0, 0.25)
    tissue = fit.ktrans[:, None] * convolve(fit.plasma, TIMES, fit.kep, convolution="rectangle")
    assert np.std(tissue + np.outer(fit.vp, fit.plasma) - clean) < 0.01
    assert np.median(fit.kep / kep) == pytest.approx(1, abs=0.05)


def test_uneven_times_raise_input_error():
    with pytest.raises(InputError, match="evenly spaced"):
        iqml(np.ones((2, 4)), np.array([0.0, 5, 10, 20]), 0.2, 1.0)
