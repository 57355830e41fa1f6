import numpy as np
import pytest

from dcelib._utils.curves import (
    estimate_noise,
    find_arrival_time,
    has_first_pass,
    has_slow_frames,
    interpolate_missing_samples,
)
from dcelib.population import parker


def test_missing_samples_are_linear_in_time_and_constant_at_the_ends():
    curves = np.array([[np.nan, 1, np.inf, 5, np.nan], [np.nan] * 5])
    filled = interpolate_missing_samples(curves, np.array([0, 1, 2, 5, 6]))
    np.testing.assert_array_equal(filled, [[1, 1, 2, 5, 5], [np.nan] * 5])
    assert np.isnan(curves[0, 0])


def test_noise_estimate_ignores_the_bolus_and_missing_samples():
    rng = np.random.default_rng(0)
    curves = rng.normal(parker(np.arange(0, 600, 2.0), 30), 0.05, (200, 300))
    curves[rng.random(curves.shape) < 0.1] = np.nan
    assert estimate_noise(curves).mean() == pytest.approx(0.05, rel=0.1)


def test_arrival_ignores_an_earlier_spike():
    assert find_arrival_time(np.array([0, 3, 0, 0, 5, 10, 2]), 4.0 * np.arange(7)) == pytest.approx(12.8)


def test_blood_has_a_first_pass_and_a_plateau_has_none():
    times_s = np.arange(0, 300, 3.0)
    assert has_first_pass(np.array([parker(times_s, 20), np.tanh(times_s / 30)])).tolist() == [True, False]


def test_variable_frame_rate_is_not_slow():
    assert not has_slow_frames(np.r_[0:60:3, 60:900:30])
    assert has_slow_frames(np.arange(0, 400, 16))
