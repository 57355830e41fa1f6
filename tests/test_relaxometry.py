import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import curve_fit

from dcelib import InputError
from dcelib.relaxometry import concentration, spgr, vfa_t1

FLIPS = np.array([2.0, 5, 10, 15, 20, 30])


def simulate_signal(mm, t1_s=1.4, flip=20, tr_ms=4):
    return 1e4 * spgr(1 / (1 / t1_s + 4.5 * np.asarray(mm)), flip, tr_ms)


def test_the_signal_peaks_at_the_ernst_angle():
    flips = np.arange(1, 30, 0.01)
    ernst = np.rad2deg(np.arccos(np.exp(-0.005 / 1.2)))
    assert flips[spgr(1.2, flips, 5).argmax()] == pytest.approx(ernst, abs=0.01)


@given(st.floats(0.1, 5), st.floats(2, 20), st.floats(0.6, 1.4))
def test_t1_is_recovered_with_b1(t1_s, tr_ms, b1):
    fit = vfa_t1(700 * spgr(t1_s, b1 * FLIPS, tr_ms), FLIPS, tr_ms, b1)
    assert (fit.t1_s, fit.m0) == pytest.approx((t1_s, 700), rel=1e-5)


def test_t1_is_the_least_squares_optimum_across_blocks():
    random = np.random.default_rng(0)
    t1_s, b1 = random.uniform(0.5, 2.5, (2, 6000)), random.uniform(0.8, 1.2, (2, 6000))
    signal = random.normal(1e4 * spgr(t1_s[..., None], b1[..., None] * FLIPS, 5), 20)
    fit = vfa_t1(signal, FLIPS, 5, b1)
    for voxel in zip(random.integers(2, size=30), random.integers(6000, size=30)):
        best, _ = curve_fit(lambda a, t1, m0: m0 * spgr(t1, a, 5), b1[voxel] * FLIPS, signal[voxel], (1, 1e4))
        assert (fit.t1_s[voxel], fit.m0[voxel]) == pytest.approx(best, rel=1e-3)


def test_signals_that_fit_no_t1_give_nan():
    signal = [0 * FLIPS, np.nan * FLIPS, FLIPS**2, -spgr(1, FLIPS, 5)]
    assert np.isnan(vfa_t1(signal, FLIPS, 5).t1_s).all()


@pytest.mark.parametrize(("dtype", "error"), [(np.float64, 1e-10), (np.float32, 1e-4), (np.int16, 0.02)])
def test_concentration_inverts_the_signal_across_blocks(dtype, error):
    random = np.random.default_rng(0)
    truth = random.uniform(-0.05, 3, (3, 2000, 50))
    t1_s, flip = random.uniform(0.5, 2.5, (3, 2000)), random.uniform(20, 30, (3, 2000))
    signal = simulate_signal(truth, t1_s[..., None], flip[..., None]).astype(dtype)
    assert (
        np.abs(concentration(signal, simulate_signal(0, t1_s, flip), t1_s, flip, 4, 4.5) - truth).max()
        < error
    )


def test_invalid_samples_become_nan_and_never_spikes():
    ceiling = 1e4 * np.sin(np.deg2rad(20))
    signal = [
        simulate_signal(1),
        0,
        -5,
        np.nan,
        np.inf,
        0.97 * ceiling,
        ceiling,
        2 * ceiling,
        simulate_signal(40),
    ]
    found = concentration(signal, simulate_signal(0), 1.4, 20, 4, 4.5)
    assert found[0] == pytest.approx(1)
    assert np.isnan(found[1:]).all()


def test_a_voxel_without_baseline_or_t1_has_no_concentration():
    found = concentration(np.full((4, 3), 100), [0, 90, 90, 90], [1, np.nan, 0, -1], 20, 4, 4.5)
    assert np.isnan(found).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: vfa_t1(np.ones(3), [2, 10], 5), "3 images but 2"),
        (lambda: vfa_t1(np.ones(2), [10, 10], 5), "different flip angles"),
        (lambda: vfa_t1(np.ones(2), [2, 10], 0), "tr_ms must be positive"),
        (lambda: concentration(np.ones((4, 9)), np.ones(3), 1, 20, 4, 4.5), "baseline_signal must be"),
        (lambda: concentration(np.ones(9), 1, 1, 20, 4, -4.5), "relaxivity must be positive"),
        (lambda: concentration(np.ones(9), 1, 1400, 20, 4, 4.5), "t1_s must be in seconds"),
        (lambda: concentration(np.ones((3, 9)), 1, [0, np.nan, 900], 20, 4, 4.5), "t1_s must be in seconds"),
        (lambda: concentration(np.ones(9), 1, 1.4, 20, 0.004, 4.5), "tr_ms must be in milliseconds"),
        (lambda: concentration(np.ones(9), 1, 1.4, 0.35, 4, 4.5), "flip must be in degrees"),
        (lambda: concentration(np.ones(9), 1, 1.4, 20, 4, 4500), "relaxivity must be in 1/s/mM"),
        (lambda: vfa_t1(np.ones(2), np.deg2rad([2, 20]), 5), "flips must be in degrees"),
        (lambda: vfa_t1(np.ones(2), [2, 20], 5, b1=95), "not a percentage"),
    ],
)
def test_invalid_arguments_raise_input_error(call, message):
    with pytest.raises(InputError, match=message):
        call()
