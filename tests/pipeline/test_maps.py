from dataclasses import replace

import numpy as np
import pytest

from dcelib import Analysis, InputError, load_result
from dcelib.phantoms.scan import tumour_phantom
from dcelib.phantoms.scanner import simulate_scan

OPTIONS = {"motion": "none", "compartments": "none"}


def build_phantom(**options):
    return tumour_phantom(**{"shape": (36, 30, 4), "frames": 50, "snr": 60} | options)


def get_codes(analysis):
    return {item.code for item in analysis.result.diagnostics}


@pytest.fixture(scope="module")
def slow_analysis():
    study = build_phantom(frames=7, frame_time=60.0, arrival_s=20, flip=10.0)
    return Analysis(series=study, aif="parker", **OPTIONS)


def test_population_input_gives_ktrans_at_60_s_frames(slow_analysis):
    study = slow_analysis.study
    expected = np.median(study.truth["local"][study.tumour][:, :2].sum(axis=1))
    assert np.median(slow_analysis.maps["ktrans"].values[study.tumour]) == pytest.approx(expected, rel=0.2)
    assert "ser" in slow_analysis.maps


def test_fit_curves_equals_the_fit_of_the_maps(slow_analysis):
    voxels = np.argwhere(slow_analysis.tumour)[::20]
    curves = slow_analysis.curves(voxels)
    unexplained = np.mean((curves - slow_analysis.fit_curves(voxels)) ** 2, axis=1) / curves.var(axis=1)
    r_squared = slow_analysis.maps["r_squared"].values[tuple(voxels.T)]
    assert 1 - unexplained == pytest.approx(r_squared, abs=1e-4)
    assert np.median(1 - unexplained - r_squared) < 0.01


def test_standard_errors_include_the_input_scale(slow_analysis):
    maps, tumour = slow_analysis.maps, slow_analysis.tumour
    scale_sd = slow_analysis.input_function.scale.relative_sd
    assert scale_sd > 0.05
    assert np.all(maps["ktrans_se"].values[tumour] >= scale_sd * maps["ktrans"].values[tumour])


def test_three_time_points_give_enhancement_maps(tmp_path):
    study = build_phantom(frames=3, frame_time=150.0, arrival_s=40, flip=10.0)
    analysis = Analysis(series=study)
    result = load_result(analysis.save(tmp_path / "result"))
    assert set(result.maps) == {"early_enhancement", "late_enhancement", "ser"}
    assert "too_few_frames_for_kinetics" in get_codes(analysis)
    before, early, late = study.signal[study.tumour].T.astype(float)
    np.testing.assert_allclose(
        result.maps["ser"].values[study.tumour], (early - before) / (late - before), 1e-4
    )


def test_five_frames_with_a_mask_give_kinetic_maps():
    study = build_phantom(frames=5, frame_time=90.0, arrival_s=40, flip=10.0)
    assert np.isfinite(Analysis(series=study).result.maps["ktrans"].values[study.tumour]).all()


def test_mean_curve_and_its_fit_average_the_same_samples():
    study = build_phantom()
    complete = Analysis(series=study, **OPTIONS)
    signal = study.signal.astype(np.float32)
    signal[study.tumour & (study.truth["local"][..., 0] > 0.25), 12:18] = np.nan
    analysis = Analysis(series=replace(study, signal=signal), **OPTIONS)
    (mean_curve, fitted_curve, parameters), (complete_curve, _, expected) = (
        *analysis.roi_fits,
        *complete.roi_fits,
    )
    np.testing.assert_allclose(mean_curve, np.nanmean(analysis.tumour_curves, axis=0), atol=1e-5)
    assert mean_curve[14] < 0.7 * complete_curve[14]
    np.testing.assert_allclose(fitted_curve[12:18], mean_curve[12:18], atol=0.08 * complete_curve.max())
    assert parameters["ktrans"] == pytest.approx(expected["ktrans"], rel=0.05)


def test_low_input_reports_voxels_at_the_volume_bound():
    study = build_phantom()
    analysis = Analysis(series=replace(study, plasma=study.truth["plasma"] / 5), **OPTIONS)
    assert "voxels_at_bound" in get_codes(analysis)
    assert np.nanmax(analysis.maps["ve"].values.astype(float) + analysis.maps["vp"].values) <= 1


def test_reference_region_model_recovers_kep():
    study = simulate_scan(0, shape=(64, 56, 4))
    analysis = Analysis(series=study, model="reference_region", **OPTIONS)
    with pytest.raises(InputError, match="reference_mask"):
        _ = analysis.maps
    maps = analysis.replace(reference_mask=study.truth["muscle"]).result.maps
    assert np.nanmedian(maps["kep"].values / study.truth["maps"]["kep"]) == pytest.approx(1, abs=0.12)


def test_intervals_cover_ktrans_where_an_assumed_t1_is_wrong():
    study = simulate_scan(0, shape=(48, 40, 6), t1_ratio=1.3)
    stated = {name: value for name, value in study.stated.items() if name != "t1"}
    analysis = Analysis(series=replace(study, stated=stated), motion="none")
    low, high = analysis.compartments.ktrans_interval.T
    assert (analysis.compartments.ktrans > 1.2 * study.truth["ktrans"]).all()
    assert ((low < study.truth["ktrans"]) & (study.truth["ktrans"] < high)).all()
    errors = analysis.maps["ktrans"].values - study.truth["maps"]["ktrans"]
    assert np.mean((np.abs(errors) < 2 * analysis.maps["ktrans_se"].values)[study.tumour]) > 0.9
