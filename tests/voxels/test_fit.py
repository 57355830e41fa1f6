import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from benchmarks.voxel_truth import TIMES_S, Scanner, compute_excess_residuals, plasma, simulate
from dcelib import InputError, fit_voxels
from dcelib._utils import parallel
from dcelib.kinetics import ContinuousInput, basis
from dcelib.voxels import MODELS

AIF = plasma(TIMES_S)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    "times_s", [np.arange(0, 300, 1.5), np.r_[0:90:1.5, 90:400:12]], ids=["even", "uneven"]
)
def test_recovers_noise_free_parameters(model, times_s):
    curves, truth = simulate(model, 100, noise=0, max_delay_s=5, times_s=times_s)
    fit = fit_voxels(curves, times_s, plasma(times_s), model)
    for name in MODELS[model].parameters:
        assert np.percentile(np.abs(getattr(fit, name) / truth[name] - 1), 90) < 0.01, name
    assert np.abs(fit.delay_s - truth["delay_s"]).max() < 0.1


def test_delay_leaves_ktrans_unbiased():
    curves, truth = simulate("extended_tofts", 2000, max_delay_s=5)
    error = fit_voxels(curves, TIMES_S, AIF).ktrans / truth["ktrans"] - 1
    assert abs(np.median(error)) < 0.01
    assert np.median(np.abs(error)) < 0.025


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("delay", [False, True])
def test_residual_matches_multi_start_scipy(model, delay):
    curves, _ = simulate(model, 12, np.geomspace(0.01, 0.2, 12)[:, None], 5 * delay)
    curves[::3, 12:15] = np.nan
    fit = fit_voxels(curves, TIMES_S, AIF, model, delay)
    assert compute_excess_residuals(fit, curves, Scanner(TIMES_S, AIF), model, delay, starts=4).max() < 1e-3


def test_small_delayed_vp_is_not_fitted_as_zero():
    scanner, delays = Scanner(TIMES_S), np.linspace(0, 5, 40)
    curves = [scanner.curve("extended_tofts", ktrans=0.6, ve=0.5, vp=0.015, delay_s=d) for d in delays]
    assert fit_voxels(curves, TIMES_S, AIF).vp == pytest.approx(0.015, abs=0.003)


@pytest.mark.parametrize("delay", [False, True])
def test_rectangle_sum_recovers_data_simulated_that_way(delay):
    curve = [0.3, 0.05] @ basis(AIF, TIMES_S, 0.9, convolution="rectangle")
    fit = fit_voxels(curve, TIMES_S, AIF, delay=delay, convolution="rectangle")
    assert [fit.ktrans, fit.kep, fit.vp, fit.delay_s] == pytest.approx([0.3, 0.9, 0.05, 0], abs=1e-3)


@pytest.mark.parametrize("model", MODELS)
def test_fitted_curves_are_the_model_at_the_parameters(model):
    curves, _ = simulate(model, 6, max_delay_s=5)
    fit = fit_voxels(curves.reshape(2, 3, -1), TIMES_S, AIF, model)
    named = {name: float(getattr(fit, name)[1, 2]) for name in (*MODELS[model].parameters, "delay_s")}
    assert fit.curves((1, 2)) == pytest.approx(Scanner(TIMES_S, AIF).curve(model, **named), abs=1e-3)
    assert np.sum((fit.curves() - curves.reshape(2, 3, -1)) ** 2, -1) == pytest.approx(fit.residual, rel=5e-3)


def test_invalid_samples_are_left_out():
    curves, truth = simulate("extended_tofts", 40, noise=0, max_delay_s=5)
    curves[:, [0, 13, 40, 79]] = [np.nan, np.inf, -np.inf, np.nan]
    curves[0], curves[1, 5:] = np.nan, np.nan
    given_curves = curves.astype(np.float32)
    fit = fit_voxels(given_curves, TIMES_S, AIF)
    assert np.isnan([fit.ktrans[:2], fit.vp[:2], fit.delay_s[:2], fit.residual[:2]]).all()
    assert fit.ktrans[2:] == pytest.approx(truth["ktrans"][2:], rel=0.02)
    np.testing.assert_array_equal(given_curves, curves.astype(np.float32))
    masked = np.ma.array(np.nan_to_num(given_curves), mask=~np.isfinite(curves))
    np.testing.assert_array_equal(fit_voxels(masked, TIMES_S, AIF).ktrans, fit.ktrans)


@given(arrays(np.float32, (3, 80), elements=st.floats(width=32)), st.sampled_from(list(MODELS)))
def test_any_numbers_give_physical_values_or_nan(curves, model):
    fit = fit_voxels(curves, TIMES_S, AIF, model)
    volumes = np.nan_to_num([fit.ve, fit.vp])
    assert volumes.min() >= 0
    assert volumes.sum(axis=0).max() <= 1 + 1e-5
    assert not (fit.ktrans < 0).any()
    assert not np.isinf(fit.ktrans).any()


@pytest.mark.parametrize("shape", [(), (0,), (1,), (17,), (2, 3, 1)])
def test_results_take_the_shape_of_the_curves(shape):
    fit = fit_voxels(np.broadcast_to(0.1 * AIF, (*shape, 80)), TIMES_S, AIF, "patlak")
    assert {value.shape for value in (fit.ktrans, fit.ve, fit.vp, fit.kep, fit.delay_s)} == {shape}
    np.testing.assert_allclose(fit.vp, 0.1, rtol=1e-4)
    assert np.isnan(fit.ve).all()


def test_threads_and_chunks_change_nothing(monkeypatch):
    curves, _ = simulate("extended_tofts", 101, max_delay_s=5)
    monkeypatch.setattr(parallel, "get_thread_count", lambda: 3)
    finished_counts = []
    many = fit_voxels(np.tile(curves, (150, 1, 1)), TIMES_S, AIF, progress=finished_counts.append)
    assert (many.ktrans == fit_voxels(curves, TIMES_S, AIF).ktrans).all()
    assert len(finished_counts) > 1
    assert sum(finished_counts) == many.ktrans.size


def test_the_environment_limits_the_threads(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert parallel.get_thread_count() == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": "etofts"}, "one of patlak"),
        ({"convolution": "fft"}, "'continuous' or 'rectangle'"),
        ({"vp_penalty": -1}, "vp_penalty"),
        ({"vp_penalty": 1, "model": "tofts"}, "vp_penalty"),
        ({"delay": 3.5}, "True or False"),
        ({"curves": np.ones((80, 5))}, "last axis"),
        ({"curves": [[1, 2], [3]]}, "equal length"),
        ({"curves": np.ones(80, complex)}, "real numbers"),
        ({"aif": AIF[1:]}, "one value for each"),
        ({"aif": 0 * AIF}, "above 0"),
        ({"aif": np.r_[np.nan, AIF[1:]]}, "finite"),
        ({"times_s": TIMES_S[::-1]}, "increase"),
        ({"times_s": TIMES_S / 60}, "not minutes"),
        ({"times_s": TIMES_S * 1000}, "not milliseconds"),
        ({"curves": AIF[::20], "times_s": TIMES_S[::20], "aif": AIF[::20]}, "4 frames"),
    ],
)
def test_invalid_arguments_raise_input_error(change, message):
    with pytest.raises(InputError, match=message):
        fit_voxels(**{"curves": 0.1 * AIF, "times_s": TIMES_S, "aif": AIF} | change)


@pytest.mark.parametrize("frame_time_s", [18, 30, 60])
def test_continuous_input_recovers_parameters_at_slow_frames(frame_time_s):
    times_s, grid_s = np.arange(0, 600, frame_time_s), np.arange(0, 620, 0.5)
    curve = Scanner(times_s).curve("extended_tofts", ktrans=0.25, ve=0.4, vp=0.04)
    fit = fit_voxels(curve, times_s, ContinuousInput(grid_s, plasma(grid_s)), delay=False)
    assert [fit.ktrans, fit.ve, fit.vp] == pytest.approx([0.25, 0.4, 0.04], rel=0.01)


@pytest.mark.parametrize(("pause_start_s", "tolerance"), [(46, 0.2), (52, 0.1), (62, 0.05), (120, 0.02)])
def test_sampled_input_is_reconstructed_across_a_pause(pause_start_s, tolerance):
    """The first pass peaks at 43 s, so the earliest pause hides half of it."""
    times_s = np.r_[0:pause_start_s:2.0, pause_start_s + 90 : 400 : 2.0]
    aif = plasma(times_s) + np.random.default_rng(0).normal(0, 0.03, len(times_s))
    curve = Scanner(times_s).curve("extended_tofts", ktrans=0.25, ve=0.4, vp=0.04, delay_s=2)
    assert fit_voxels(curve, times_s, aif).ktrans == pytest.approx(0.25, rel=tolerance)


def test_long_series_is_fitted_in_bounded_memory():
    times_s = 0.1 * np.arange(3000)
    curves, truth = simulate("extended_tofts", 8, noise=0, max_delay_s=5, times_s=times_s)
    tracemalloc.start()
    fit = fit_voxels(curves, times_s, plasma(times_s))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert fit.ktrans == pytest.approx(truth["ktrans"], rel=0.005)
    assert peak_bytes < 150e6
