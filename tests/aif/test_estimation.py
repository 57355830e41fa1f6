"""The input function of simulated scans, against their truth."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from dcelib import Analysis, aif
from dcelib.kinetics import convolve
from dcelib.phantoms.scan import RODENT, tumour_phantom
from dcelib.phantoms.scanner import SCENARIOS, simulate_scan
from dcelib.population import parker
from dcelib.relaxometry import spgr
from dcelib.study import Study


@cache
def analyse_scenario(name, seed=0, **switches):
    study = simulate_scan(seed, shape=(64, 56, 6), **SCENARIOS[name] | switches)
    return Analysis(series=study, motion="none")


def compute_ktrans_error(analysis):
    tumour = analysis.study.tumour
    expected = np.median(analysis.study.truth["maps"]["ktrans"][tumour])
    return np.nanmedian(analysis.maps["ktrans"].values[tumour]) / expected - 1


def get_codes(analysis):
    return [diagnostic.code for diagnostic in analysis.input_function.diagnostics]


def test_purity_ranges_from_a_flat_curve_to_an_impulse():
    curves = np.array([[2, 2, 2, 2], [0, 5, 0, 0], [3, 4, 0, np.nan]])
    np.testing.assert_allclose(aif.purity(curves), [0.5, 1, 5 / 7])


@pytest.mark.parametrize("dose_ratio", [0.7, 1.0, 1.4])
@pytest.mark.parametrize("vein_width", [0, 5])
def test_clean_artery_is_used_as_measured(dose_ratio, vein_width):
    analysis = analyse_scenario("clean", dose_ratio=dose_ratio, vein_width=vein_width)
    result = analysis.input_function
    assert (result.source, result.scale.factor, result.scale.method) == ("artery", 1, "measured")
    np.testing.assert_allclose(result.plasma, analysis.study.truth["plasma"], rtol=0.03, atol=0.03)
    assert result.diagnostics == ()


@pytest.mark.parametrize("name", ["inflow", "narrow_artery", "inflow_narrow_artery"])
def test_vein_calibrates_a_biased_artery(name):
    analysis = analyse_scenario(name)
    result = analysis.input_function
    assert analysis.study.truth["artery_fraction"][tuple(result.voxels.T)].min() > 0.2
    assert result.scale.factor > 1.5
    assert result.scale.evidence[0].name == "vein"
    assert abs(compute_ktrans_error(analysis)) < 0.05


def test_vein_reveals_slight_inflow():
    analysis = analyse_scenario("clean", inflow_pulses=45)
    assert 1.05 < analysis.input_function.scale.factor < 1.3
    assert abs(compute_ktrans_error(analysis)) < 0.04


def test_dose_calibrates_inflow_without_a_vein():
    analysis = analyse_scenario("clean", inflow_pulses=15, vein_width=0, bolus="parker")
    scale = analysis.input_function.scale
    assert scale.evidence[0].name == "dose"
    assert scale.relative_sd > 0.2
    assert abs(compute_ktrans_error(analysis)) < 0.12


def test_bias_shared_by_all_vessels_keeps_the_shape():
    study = analyse_scenario("clean", bolus="parker").study
    result = Analysis(series=study, motion="none", relaxivity=15).input_function
    assert result.scale.factor == pytest.approx(15 / 4.5, rel=0.12)
    assert result.plasma.max() == pytest.approx(study.truth["plasma"].max(), rel=0.2)


@pytest.mark.parametrize("seed", [0, 2, 4])
def test_vein_is_deconvolved_and_not_reported_as_an_artery(seed):
    analysis = analyse_scenario("vein_only", seed)
    result = analysis.input_function
    assert (result.source, get_codes(analysis)) == ("blind", ["aif_from_vein"])
    assert result.candidates[0].kind == "vein"
    assert analysis.study.truth["vein"][result.candidates[0].voxel]
    assert abs(compute_ktrans_error(analysis)) < 0.1


@pytest.mark.parametrize("has_roi", [True, False])
@pytest.mark.parametrize("seed", [0, 1])
def test_kidney_bowel_and_tumour_are_rejected(seed, has_roi):
    study = tumour_phantom(seed, subject=seed, shape=(72, 60, 4), artery=False)
    result = Analysis(series=study if has_roi else replace(study, tumour=None), motion="none").input_function
    assert result.source in ("blind", "population")
    assert {candidate.kind for candidate in result.candidates} == {"rejected"}


def test_blind_input_has_the_shape_of_the_true_one():
    analysis = analyse_scenario("no_vessel", 2)
    ratio = analysis.maps["kep"].values / analysis.study.truth["maps"]["kep"]
    assert analysis.input_function.source == "blind"
    assert np.nanmedian(ratio) == pytest.approx(1, abs=0.1)


def test_clipped_peak_is_restored():
    analysis = analyse_scenario("clipped")
    assert analysis.clipping_threshold < 4095
    assert analysis.input_function.plasma.max() == pytest.approx(
        analysis.study.truth["plasma"].max(), rel=0.06
    )


@pytest.mark.parametrize("name", ["frames_30s", "frames_30s_no_blur"])
def test_artery_is_chosen_in_slow_frames(name):
    analysis = analyse_scenario(name, 1)
    assert analysis.input_function.source == "artery"
    assert analysis.study.truth["artery"][tuple(analysis.input_function.voxels.T)].all()


def test_test_bolus_ends_the_baseline_and_stays_in_the_input():
    analysis = analyse_scenario("test_bolus")
    assert [diagnostic.code for diagnostic in analysis.enhancement.diagnostics] == ["test_bolus"]
    np.testing.assert_allclose(
        analysis.input_function.plasma, analysis.study.truth["plasma"], rtol=0.03, atol=0.03
    )


@pytest.mark.parametrize(
    "options", [RODENT | {"shape": (72, 60, 3)}, {"shape": (36, 30, 4), "snr": 60, "artery_radius": 0.5}]
)
def test_peak_is_recovered_in_a_rodent_and_in_an_artery_one_voxel_wide(options):
    study = tumour_phantom(**options)
    result = Analysis(series=study, motion="none").input_function
    assert result.source == "artery"
    assert result.plasma.max() == pytest.approx(study.truth["plasma"].max(), rel=0.15)


def test_missing_samples_do_not_change_the_input():
    clean = analyse_scenario("clean")
    signal = clean.study.signal.astype(np.float32)
    signal[:, :, 0, 5:] = signal[..., 40] = np.nan
    result = Analysis(series=replace(clean.study, signal=signal), motion="none").input_function
    np.testing.assert_allclose(result.plasma, clean.input_function.plasma, rtol=0.03, atol=0.03)


@pytest.mark.parametrize("has_first_pass", [True, False])
def test_noise_free_strip_is_found_and_weak_tissue_is_mapped(has_first_pass):
    times_s = np.arange(0.0, 400, 2)
    blood = parker(times_s, 60) if has_first_pass else (times_s > 60) * 0.6 * np.exp(-times_s / 900)
    mm, t1_s = np.zeros((30, 40, 1, len(times_s))), np.ones((30, 40, 1, 1))
    for index, ve in enumerate([0.01, 0.1, 0.5]):
        mm[10 * index : 10 * index + 10, 10:30] = 0.05 * convolve(blood / 0.55, times_s, 0.05 / ve)
    mm[:, 30:], t1_s[:, 30:] = blood, 1.44
    study = Study(5e4 * spgr(1 / (1 / t1_s + 4.5 * mm), 30, 5), np.eye(4), times_s)
    analysis = Analysis(
        series=study, tr_ms=5, flip=30, t1=1.0, blood_t1=1.44, haematocrit=0.45, motion="none"
    )
    assert analysis.input_function.source == "artery"
    np.testing.assert_allclose(analysis.input_function.plasma, blood / 0.55, rtol=0.005, atol=0.005)
    np.testing.assert_allclose(analysis.maps["ve"].values[:10, 10:30], 0.01, rtol=0.05)


@pytest.mark.parametrize(("name", "source"), [("liver", "artery"), ("breast", "population")])
def test_real_scans_give_plausible_volumes(real_data, name, source):
    analysis = Analysis(series=f"demo:{name}")
    voxels = analysis.input_function.voxels[:, :2]
    assert analysis.input_function.source == source
    assert ((voxels >= (47, 31)) & (voxels <= (54, 39))).all()  # the aorta
    assert 0.1 < np.nanmedian(analysis.maps["ve"].values) < 0.7


def test_heavily_corrected_artery_is_fitted_with_vein():
    analysis = analyse_scenario("inflow_narrow_artery", frame_time=8)
    assert analysis.input_function.source == "artery"
    assert "aif_fitted_with_vein" in get_codes(analysis)
    assert abs(compute_ktrans_error(analysis)) < 0.08


@pytest.mark.parametrize("temporal_blur", [0.0, 1.0])
@pytest.mark.parametrize("seed", [0, 1, 3])
def test_first_pass_keeps_its_area_at_8_s_frames(seed, temporal_blur):
    analysis = analyse_scenario("clean", seed, frame_time=8, temporal_blur=temporal_blur)
    truth = analysis.study.truth
    is_early = truth["fine_times_s"] < truth["arrival_s"] + 45
    area = analysis.input_function.continuous.sample(truth["fine_times_s"][is_early]).sum()
    assert area == pytest.approx(truth["fine_plasma"][is_early].sum(), rel=0.06)


def test_thin_artery_is_preferred_to_the_kidney_in_slow_frames():
    switches = {"frame_time": 20, "duration_s": 540, "flip": 15, "tr_ms": 3, "artery_width": 3}
    analysis = Analysis(series=simulate_scan(200, shape=(48, 40, 8), **switches), motion="none")
    assert analysis.study.truth["artery"][tuple(analysis.input_function.voxels.T)].all()


def test_vein_with_strong_inflow_is_not_reported_as_an_artery():
    analysis = analyse_scenario("vein_only", inflow_pulses=15, flip=10)
    assert analysis.input_function.source == "blind"
    assert analysis.input_function.candidates[0].kind == "vein"
