import numpy as np
import pytest

from benchmarks.voxel_accuracy import compute_coverage
from benchmarks.voxel_truth import TIMES_S, Scanner, plasma, simulate
from dcelib.voxels import MODELS, compute_enhancement_maps, fit_voxels, voxel_maps
from dcelib.voxels.uncertainty import compute_aicc

AIF = plasma(TIMES_S)
NOISE = 0.02 * np.random.default_rng(0).standard_normal((200, 80))


def get_most_common_label(image):
    return image.codes[np.bincount(image.values.astype(int)).argmax()]


@pytest.mark.parametrize("model", MODELS)
def test_intervals_cover_the_truth_where_unflagged(model):
    curves, truth = simulate(model, 3000, max_delay_s=5)
    curves[::2, 20:60:2] = np.nan
    maps = voxel_maps(curves, TIMES_S, AIF, model).maps
    assert np.mean(maps["flag"].values == 0) > 0.1
    for name in (*MODELS[model].parameters, "delay"):
        assert 0.90 < compute_coverage(maps, truth, name) < 0.98, name


@pytest.mark.parametrize("model", MODELS)
def test_aicc_picks_the_simulated_model(model):
    tissue = {"ktrans": 0.2, "ve": 0.2, "vp": 0.08 * (model != "tofts"), "fp": 0.5, "ps": 0.15}
    maps = voxel_maps(Scanner(TIMES_S).curve(model, **tissue) + NOISE, TIMES_S, AIF, "2cxm").maps
    assert get_most_common_label(maps["best_model"]) == MODELS[model].title


@pytest.mark.parametrize(
    ("tissue", "model", "reason"),
    [
        ({"ktrans": 0.2, "ve": 0.3, "vp": 0.05}, "extended_tofts", "good"),
        ({"ktrans": np.nan}, "extended_tofts", "no fit"),
        ({}, "extended_tofts", "no uptake"),
        ({"ktrans": 0.2, "ve": 0.3, "vp": 0.05, "delay_s": 34}, "extended_tofts", "a rate or the delay"),
        ({"vp": 0.05}, "patlak", "Ktrans is too small"),
        ({"ktrans": 0.02, "ve": 0.6, "vp": 0.05}, "extended_tofts", "ve and kep"),
        ({"ktrans": 0.1, "ve": 0.3, "vp": 0.01, "delay_s": 1}, "2cxm", ("Fp or PS", "a rate")),
        ({"ktrans": 1.0, "ve": 1.2, "vp": 0.1}, "extended_tofts", "the volumes fill"),
    ],
)
def test_flag_gives_the_reason(tissue, model, reason):
    curves = Scanner(TIMES_S).curve("extended_tofts", **tissue) + NOISE
    assert get_most_common_label(voxel_maps(curves, TIMES_S, AIF, model).maps["flag"]).startswith(reason)


def test_noise_has_no_washout_or_delay():
    maps = voxel_maps(NOISE, TIMES_S, AIF).maps
    assert get_most_common_label(maps["best_model"]) == "no uptake"
    assert np.isfinite(maps["ktrans"].values).all()
    assert np.isnan([maps[name].values for name in ("ve", "kep", "delay", "ve_se")]).mean() > 0.99


def test_model_free_maps_of_a_triangle_with_a_gap():
    times_s = np.arange(0, 200, 5.0)
    aif = np.interp(times_s, [15, 20, 25, 200], [0, 1, 10, 1])  # a tenth of its peak at 20 s
    curve = np.interp(times_s, [20, 100, 180], [0, 2, 0])
    curve[10] = np.nan
    maps = voxel_maps(curve, times_s, aif).maps
    found = [maps[name].values for name in ("auc", "iauc60", "time_to_peak")]
    assert found == pytest.approx([160 / 60, 45 / 60, 80])
    assert np.isnan(voxel_maps(curve[:14], times_s[:14], aif[:14]).maps["iauc60"].values)


def test_maps_agree_with_the_fit():
    curves = simulate("tofts", 12)[0].reshape(3, 4, 80)
    result, fit = (
        voxel_maps(curves, TIMES_S, AIF, "tofts", False),
        fit_voxels(curves, TIMES_S, AIF, "tofts", False),
    )
    assert not {"vp", "delay", "fp"} & result.maps.keys()
    np.testing.assert_array_equal(result.fit.ktrans, fit.ktrans)
    np.testing.assert_allclose(result.maps["ktrans"].values, fit.ktrans, rtol=1e-5)
    unexplained = np.mean((curves - fit.curves()) ** 2, axis=-1) / curves.var(axis=-1)
    np.testing.assert_allclose(result.maps["r_squared"].values, 1 - unexplained, atol=1e-4)


def test_best_model_agrees_with_separate_fits_of_each_model():
    curves = simulate("extended_tofts", 1000, noise=0.08, max_delay_s=5)[0]
    energy, counts = (curves**2).sum(axis=1), np.full(len(curves), 80)
    scores = [compute_aicc(energy, energy, counts, 0)]
    for name in ("patlak", "tofts", "extended_tofts"):
        residual = fit_voxels(curves, TIMES_S, AIF, name).residual
        scores.append(compute_aicc(residual, energy, counts, MODELS[name].unknown_count + 1))
    expected = np.argmin(scores, axis=0)
    assert np.bincount(expected)[1:].min() > 50
    assert np.mean(voxel_maps(curves, TIMES_S, AIF).maps["best_model"].values == expected) > 0.98


@pytest.mark.parametrize(
    ("tissue", "label"),
    [
        ({"ktrans": 0.2, "ve": 0.3}, "none"),
        ({"ktrans": 0.2, "ve": 0.3, "delay_s": 34}, "the delay is at a limit"),
        ({"ktrans": 0.03, "ve": 50}, "ve + vp is 1"),
    ],
)
def test_bound_map_names_the_active_bound(tissue, label):
    maps = voxel_maps(Scanner(TIMES_S).curve("extended_tofts", vp=0.05, **tissue) + NOISE, TIMES_S, AIF).maps
    assert get_most_common_label(maps["bound"]) == label
    assert np.max(maps["ve"].values.astype(float) + maps["vp"].values) <= 1


def test_enhancement_maps_use_the_frame_nearest_two_minutes_and_the_last():
    signal = np.array([[150, 300, 250, 200], [101, 102, 103, 104], [5, 5, 5, 5]], np.int16)
    maps = compute_enhancement_maps(signal, np.array([100.0, 100, 0]), np.array([50, 110, 300, 420]))
    np.testing.assert_allclose(maps["early_enhancement"].values, [200, 2, np.nan], rtol=1e-5)
    np.testing.assert_allclose(maps["late_enhancement"].values, [100, 4, np.nan], rtol=1e-5)
    np.testing.assert_allclose(maps["ser"].values, [2, np.nan, np.nan])
