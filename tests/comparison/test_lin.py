import numpy as np
import pandas as pd
import pytest

from dcelib.comparison import lin
from dcelib.phantoms.lin import PLASMA, simulation_b, tissue_curves


def test_curves_follow_equation_1():
    step, lags = 3.3 / 60, np.arange(21)[::-1]
    expected = 0.4 * step * PLASMA[:21] @ np.exp(-0.4 / 0.25 * step * lags) + 0.1 * PLASMA[20]
    assert tissue_curves(0.4, 0.25, 0.1)[20] == pytest.approx(expected)


def test_noise_follows_equation_6():
    clean, noisy = simulation_b(seed=3).curves, simulation_b(15, 3).curves
    assert 10 * np.log10(np.mean(clean**2) / np.var(noisy - clean)) == pytest.approx(15, abs=0.2)
    assert (lin.rmse(clean) == 0).sum() == 1


def test_halved_input_doubles_every_parameter():
    fits = lin.fits_with(PLASMA / 2)
    np.testing.assert_allclose(fits.estimate, 2 * fits.truth, rtol=1e-3)
    np.testing.assert_allclose(fits.difference, 100, rtol=1e-2)


def test_trends_of_parameters_that_follow_purity():
    purity = np.array([0.3, 0.29, 0.25, 0.22, 0.15])
    trends = lin.trends(
        pd.DataFrame({"purity": purity, "ktrans": purity, "ve": purity**2, "vp": 0.9 - purity})
    )
    np.testing.assert_allclose(trends.spearman, [1, 1, -1])
    np.testing.assert_allclose(trends.loc["ktrans", ["largest_difference", "slope", "pearson"]], [50, 1, 1])
