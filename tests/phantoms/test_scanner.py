"""Each switch of the simulated scanner has its physical effect, and the truth describes the signal."""

from functools import cache

import numpy as np
import pytest
from scipy.ndimage import center_of_mass, map_coordinates

from dcelib import fit_voxels, relaxometry
from dcelib.phantoms.scanner import SCENARIOS, simulate_scan
from dcelib.population import parker


@cache
def simulate_noise_free(**switches):
    return simulate_scan(1, **{"snr": np.inf, "shape": (48, 40, 4), "duration_s": 200} | switches)


def convert_to_concentration(study, mask, t1_s=1.4, flip=25):
    signal = study.signal[mask].astype(float)
    return relaxometry.concentration(signal, signal[:, 0], t1_s, flip, 4, 4.5)


def get_arterial_plasma(study):
    return convert_to_concentration(study, study.truth["artery_fraction"] > 0.999, 1.66).mean(axis=0) / 0.58


def test_clean_signal_converts_to_the_true_curves():
    study = simulate_noise_free()
    np.testing.assert_allclose(
        convert_to_concentration(study, study.tumour), study.truth["concentration"], rtol=0.01, atol=0.002
    )
    np.testing.assert_allclose(get_arterial_plasma(study), study.truth["plasma"], rtol=0.01, atol=0.002)


def test_reference_maps_agree_with_the_library_fit():
    study = simulate_noise_free(frame_time=2)
    fit = fit_voxels(study.truth["concentration"], study.times_s, study.truth["plasma"], delay=True)
    pure = study.truth["local"][study.tumour][:, 0] == 0
    assert pure.sum() > 20
    np.testing.assert_allclose(fit.kep[pure], study.truth["kep"][1], rtol=0.02)
    np.testing.assert_allclose(fit.ktrans[pure], study.truth["maps"]["ktrans"][study.tumour][pure], rtol=0.02)


def test_true_maps_do_not_depend_on_the_frames():
    fast = simulate_noise_free(arrival_s=70, duration_s=244)
    slow = simulate_noise_free(arrival_s=70, duration_s=270, frame_time=30, temporal_blur=1)
    np.testing.assert_allclose(slow.truth["maps"]["ktrans"], fast.truth["maps"]["ktrans"], rtol=0.002)


def test_seed_selects_the_subject_and_a_switch_does_not():
    first, second = simulate_noise_free(), simulate_noise_free(subject=2)
    assert not np.array_equal(first.tumour, second.tumour)
    assert not np.allclose(first.truth["kep"], second.truth["kep"])
    np.testing.assert_array_equal(first.truth["plasma"], second.truth["plasma"])
    np.testing.assert_array_equal(
        first.signal[first.tumour], simulate_noise_free(pulsation=0.1).signal[first.tumour]
    )


def test_inflow_brightens_the_baseline_most_at_entry_and_lowers_the_curve():
    study = simulate_noise_free(inflow_pulses=30)
    lumen = study.truth["artery_fraction"] > 0.999
    baseline = [study.signal[:, :, z, 0][lumen[:, :, z]].mean() for z in range(4)]
    assert np.all(np.diff(baseline) > 0)
    assert baseline[0] > 1.3 * simulate_noise_free().signal[..., 0][lumen].mean()
    assert get_arterial_plasma(study).max() < 0.5 * study.truth["plasma"].max()


def test_narrow_artery_keeps_its_area_and_fills_no_voxel():
    fraction = simulate_noise_free(artery_width=1.4).truth["artery_fraction"]
    np.testing.assert_allclose(fraction.sum(axis=(0, 1)), np.pi * 0.7**2, rtol=0.05)
    assert fraction.max() < 0.6


def test_vein_peaks_later_and_lower_than_the_artery():
    study = simulate_noise_free()
    vein = convert_to_concentration(study, study.truth["vein_fraction"] > 0.999, 1.66).mean(axis=0) / 0.58
    assert vein.argmax() >= study.truth["plasma"].argmax() + 2
    assert vein.max() < 0.8 * study.truth["plasma"].max()
    assert vein[-1] == pytest.approx(study.truth["plasma"][-1], rel=0.08)


def test_clipping_affects_the_artery_and_not_the_tumour():
    study = simulate_noise_free(clipping=0.7)
    clipped = (study.signal == 4095).any(axis=-1)
    assert study.signal.max() == 4095
    assert clipped[study.truth["artery_fraction"] > 0.999].all()
    assert not clipped[study.tumour].any()


def test_true_b1_and_t1_recover_the_curves_and_nominal_values_do_not():
    study = simulate_noise_free(b1=0.8, b1_gradient=0.2, t1_ratio=1.2, coil=3, vfa_flips=(2, 10, 20))
    b1, expected = study.truth["b1"][study.tumour], study.truth["concentration"]
    t1_s = relaxometry.vfa_t1(study.vfa.signal[study.tumour], study.vfa.flips, 4, b1).t1_s
    np.testing.assert_allclose(t1_s, 1.68, rtol=0.02)
    corrected = convert_to_concentration(study, study.tumour, t1_s, 25 * b1)
    np.testing.assert_allclose(corrected, expected, rtol=0.03, atol=0.003)
    assert convert_to_concentration(study, study.tumour).sum() > 1.05 * expected.sum()


def test_temporal_blur_averages_each_frame():
    fine = simulate_noise_free(frame_time=1, arrival_s=70, duration_s=240).truth["concentration"].mean(axis=0)
    blurred = simulate_noise_free(frame_time=21, arrival_s=70, temporal_blur=1).truth["concentration"]
    expected = [fine[21 * frame - 10 : 21 * frame + 11].mean() for frame in range(1, 10)]
    np.testing.assert_allclose(blurred.mean(axis=0)[1:], expected, atol=0.002)


def test_pause_removes_frames_after_the_first_pass():
    study = simulate_noise_free(pause_s=90)
    gaps = np.diff(study.times_s)
    assert 90 <= gaps.max() <= 98
    assert gaps.argmax() > study.truth["plasma"].argmax()


def test_earlier_injection_adds_to_the_plasma_curve():
    study = simulate_noise_free(bolus="parker", arrival_s=30, test_bolus=0.5, test_bolus_lead_s=300)
    expected = (parker(study.times_s, 30) + 0.5 * parker(study.times_s, -270)) / 0.58
    np.testing.assert_allclose(study.truth["plasma"], expected, rtol=0.005)
    assert study.truth["concentration"][:, 0].min() > 0.02


@pytest.mark.parametrize("switches", [{"breathing_mm": 7}, {"drift_mm": 6, "rotation_deg": 2}])
def test_displacement_describes_the_motion(switches):
    protocol = {"frame_time": 8, "shape": (48, 40, 10)}
    still, moving = simulate_noise_free(**protocol), simulate_noise_free(**protocol, **switches)
    displacement = moving.truth["displacement_mm"]
    before_contrast = moving.times_s < moving.truth["arrival_s"]
    np.testing.assert_allclose(displacement[..., before_contrast].mean(axis=-1), 0, atol=1e-5)
    frame = np.linalg.norm(displacement[still.tumour], axis=1).mean(axis=0).argmax()
    source = np.argwhere(still.tumour) - displacement[still.tumour][..., frame] / [3, 3, 5]
    inside = (source[:, 2] > 2) & (source[:, 2] < 7)
    actual = moving.signal[still.tumour][inside, frame].astype(float)
    expected = map_coordinates(still.signal[..., frame].astype(float), source[inside].T)
    assert np.std(actual - expected) < 0.1 * np.std(actual - still.signal[still.tumour][inside, frame])


def test_offset_moves_the_subject():
    first, second = simulate_noise_free(), simulate_noise_free(offset_mm=(6, -4.5, 0))
    np.testing.assert_allclose(
        np.subtract(center_of_mass(second.tumour), center_of_mass(first.tumour)), [2, -1.5, 0], atol=0.15
    )


def test_only_the_listed_frames_are_corrupted():
    study = simulate_noise_free(corrupted_frames=2)
    changed = np.flatnonzero((study.signal != simulate_noise_free().signal).any(axis=(0, 1, 2)))
    assert len(changed) == 2
    np.testing.assert_array_equal(changed, study.truth["corrupted_frames"])


def test_noise_has_the_stated_snr():
    study = simulate_noise_free(snr=25)
    noise = study.signal[study.tumour].astype(float) - simulate_noise_free().signal[study.tumour]
    assert noise.std() == pytest.approx(400 / 25, rel=0.03)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_scenario_has_baseline_frames_and_a_tumour(scenario):
    study = simulate_scan(0, **SCENARIOS[scenario], shape=(24, 20, 2))
    assert (study.times_s < study.truth["arrival_s"]).sum() >= 3
    assert np.median(study.truth["maps"]["ktrans"][study.tumour]) > 0.03
