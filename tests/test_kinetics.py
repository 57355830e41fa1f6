import numpy as np
import pytest
from scipy.integrate import quad
from scipy.linalg import toeplitz

from dcelib import InputError
from dcelib.kinetics import ContinuousInput, basis, convolve

TIMES = np.cumsum(np.random.default_rng(0).uniform(1, 9, 30)) - 1


def evaluate_cubic(t):
    minutes = (t - TIMES[0]) / 60
    return 3 * minutes - 2 * minutes**2 + 0.4 * minutes**3


@pytest.mark.parametrize("rate", [0, 1e-4, 0.4, 3, 500])
@pytest.mark.parametrize("delay_s", [0, 4.3])
def test_continuous_convolution_is_exact_for_a_cubic(rate, delay_s):
    expected = [
        quad(
            lambda u, end=end: evaluate_cubic(u) * np.exp(-rate * (end - u) / 60) / 60,
            TIMES[0],
            end,
            epsabs=1e-13,
        )[0]
        for end in np.maximum(TIMES - delay_s, TIMES[0])
    ]
    np.testing.assert_allclose(
        convolve(evaluate_cubic(TIMES), TIMES, rate, delay_s), expected, rtol=1e-6, atol=1e-10
    )


def test_rectangle_is_chens_toeplitz_matrix():
    times = np.arange(18) * 30.0
    matrix = np.tril(toeplitz(np.exp(-1.2 * times / 60))) * 0.5
    np.testing.assert_allclose(convolve(np.eye(18), times, 1.2, convolution="rectangle").T, matrix)


def test_basis_puts_the_delayed_plasma_last():
    curves = basis(evaluate_cubic(TIMES), TIMES, [2.0, 0.2], delay_s=3)
    assert curves.shape == (3, 30)
    np.testing.assert_allclose(curves[-1], evaluate_cubic(np.maximum(TIMES - 3, TIMES[0])), atol=1e-12)


def test_continuous_input_keeps_a_pulse_between_frames():
    grid_s = np.arange(0, 200, 0.25)
    pulse = ContinuousInput(grid_s, np.exp(-(((grid_s - 45) / 2) ** 2) / 2) / (2 * np.sqrt(2 * np.pi)) * 60)
    times_s, delays_s = np.arange(0, 200, 30.0), np.array([-4, 0, 3.3])
    elapsed_min = (times_s - 45 - delays_s[:, None]) / 60
    expected = np.exp(-0.6 * elapsed_min + (0.6 * 2 / 60) ** 2 / 2) * (elapsed_min > 0)
    np.testing.assert_allclose(convolve(pulse, times_s, 0.6, delays_s), expected, atol=1e-5)
    np.testing.assert_allclose(basis(pulse.scale(2).shift(3.3), times_s, 0.6)[0], 2 * expected[2], atol=2e-5)


@pytest.mark.parametrize("function", [convolve, basis])
def test_misspelt_convolution_raises_input_error(function):
    with pytest.raises(InputError, match="got 'rectangular'"):
        function(np.ones(30), TIMES, 1.0, convolution="rectangular")


@pytest.mark.parametrize(("times_s", "plasma"), [([0, 1], [0]), ([1, 0], [0, 1]), ([0, 1], [0, np.nan])])
def test_invalid_continuous_input_raises_input_error(times_s, plasma):
    with pytest.raises(InputError, match="times_s and plasma"):
        ContinuousInput(times_s, plasma)
