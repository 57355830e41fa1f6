import tracemalloc
from itertools import product

import numpy as np
import pytest

from dcelib import Analysis, cam_cm, datasets
from dcelib.kinetics import ContinuousInput, basis, convolve
from dcelib.phantoms.chen import chen_phantom
from dcelib.phantoms.mixtures import BOLUSES, add_outliers, mixture_phantom
from dcelib.phantoms.scan import tumour_phantom
from dcelib.phantoms.scanner import simulate_scan


def unmix(phantom, blind=False, compartments=3, curves=None, **options):
    curves = phantom.curves if curves is None else curves
    return cam_cm(curves, phantom.times_s, None if blind else phantom.plasma, compartments, **options)


def compute_rms(errors):
    return np.sqrt(np.mean(np.square(errors), axis=0))


def get_codes(cam):
    return {item.code for item in cam.diagnostics}


@pytest.mark.parametrize(("blind", "kep_error"), [(True, 0.045), (False, 0.03)])
def test_chen_phantoms_are_recovered_and_intervals_cover(blind, kep_error):
    errors, covered = [], []
    for seed, (scenario, snr) in enumerate(2 * list(product((1, 2, 3, 4), (10, 15, 20)))):
        phantom = chen_phantom(scenario, snr, seed)
        cam = unmix(phantom, blind, None, convolution="rectangle")
        truth = np.append(phantom.kep, phantom.ktrans)
        low, high = np.vstack([cam.kep_interval, cam.ktrans_interval]).T
        errors.append(np.append(cam.kep, cam.ktrans) / truth - 1)
        covered.append((low <= truth) & (truth <= high))
        assert (high < 1.4 * low).all()
    assert (compute_rms(errors) < [kep_error, kep_error, 0.05, 0.05]).all()
    assert np.mean(covered) > 0.87


@pytest.mark.parametrize(("blind", "tolerance"), [(True, 0.15), (False, 0.05)])
def test_rates_are_recovered_without_pure_voxels(blind, tolerance):
    errors = []
    for seed, fractions in enumerate([None, 0.5, 1.0] * 2):
        phantom = mixture_phantom(seed, dirichlet=fractions, pure=False, max_vp=0.1)
        cam = unmix(phantom, blind)
        errors.append(cam.kep / phantom.kep - 1)
        assert "cam_ktrans_extrapolated" in get_codes(cam)
    assert compute_rms(errors).max() < tolerance


def test_rates_are_recovered_with_slow_frames_delay_and_correlated_noise():
    errors = []
    for seed, (bolus, frame_s) in enumerate(product(BOLUSES, (4, 9, 14))):
        options = {"delay_s": 0.7 * seed, "correlation": 0.7 * (seed % 2), "max_vp": 0.1}
        phantom = mixture_phantom(seed, bolus=bolus, frame_s=frame_s, **options)
        cam = unmix(phantom)
        errors.append(cam.kep / phantom.kep - 1)
        assert cam.delay_s == pytest.approx(0.7 * seed, abs=0.6 * frame_s)
    assert np.abs(errors).mean() < 0.04


@pytest.mark.parametrize("blind", [True, False])
def test_outliers_are_excluded(blind):
    phantom = mixture_phantom()
    clean, contaminated = unmix(phantom, blind), unmix(phantom, blind, None, add_outliers(phantom.curves))
    np.testing.assert_allclose(contaminated.kep, clean.kep, rtol=0.01)
    np.testing.assert_allclose(contaminated.ktrans, clean.ktrans, rtol=0.02)
    assert contaminated.included[:2000].mean() > 0.99
    assert contaminated.included[2000:].mean() < 0.15


@pytest.mark.parametrize("noise_mm", [0, 0.02])
@pytest.mark.parametrize("blind", [True, False])
@pytest.mark.parametrize("kep", [(0.6,), (1.5, 0.25), (2.7, 0.9, 0.3)])
def test_compartment_count_is_recovered(kep, blind, noise_mm):
    cam = unmix(mixture_phantom(0, np.multiply(kep, 0.2), kep, noise_mm=noise_mm), blind, None)
    assert cam.compartments == len(kep) + 1 == min(cam.mdl, key=cam.mdl.get)
    assert list(cam.mdl) == [2, 3, 4, 5, 6]


def test_clean_data_are_fitted_without_diagnostics():
    phantom = mixture_phantom(max_vp=0.1)
    cam = unmix(phantom)
    assert cam.warnings == ()
    assert np.std(phantom.curves - cam.local @ cam.basis) == pytest.approx(0.02, rel=0.05)
    assert (compute_rms(cam.local - phantom.local) < 0.06 * np.array([0.3, 0.08, 0.1])).all()
    np.testing.assert_allclose(cam.corner_curves, np.append(cam.ktrans, 1)[:, None] * cam.basis, atol=0.1)
    distances = np.linalg.norm(cam.hull.points[:, None] - cam.hull.corners, axis=-1)
    assert (distances[phantom.local[:, 0] > 0.29].argmin(axis=1) == 0).all()


@pytest.mark.parametrize("noise_mm", [0, 0.003, 0.02])
@pytest.mark.parametrize(
    ("ktrans", "kep", "fractions"),
    [
        ([0.25], [0.7], np.ones((400, 1))),
        ([0.4, 0.1], [1.3, 0.3], np.repeat(np.eye(2), 200, axis=0)),
        ([0.4, 0.1], [1.3, 0.3], np.linspace([0, 1], [1, 0], 400)),
    ],
)
def test_ktrans_is_recovered_with_constant_plasma_volume(ktrans, kep, fractions, noise_mm):
    times = np.arange(0, 360, 4.0)
    plasma = BOLUSES["gamma"](times - 30)
    curves = np.column_stack([0.98 * fractions * ktrans, np.full(400, 0.02)]) @ basis(plasma, times, kep)
    cam = cam_cm(curves + np.random.default_rng(0).normal(0, noise_mm, curves.shape), times, plasma)
    np.testing.assert_allclose(cam.kep, kep, rtol=0.05)
    np.testing.assert_allclose(cam.ktrans, ktrans, rtol=0.05)


def test_rates_are_recovered_with_missing_samples_and_noisy_input():
    phantom, rng = mixture_phantom(max_vp=0.1), np.random.default_rng(0)
    curves = np.where(rng.random(phantom.curves.shape) < 0.03, np.nan, phantom.curves)
    curves[:, 20] = curves[0] = np.nan
    cam = cam_cm(curves, phantom.times_s, phantom.plasma + rng.normal(0, 0.05, 72))
    np.testing.assert_allclose(cam.kep, phantom.kep, rtol=0.08)
    assert np.isnan(cam.local[0]).all()
    assert np.isfinite(cam.local[1:]).all()


def test_blind_result_sets_and_reports_scale():
    phantom = mixture_phantom(max_vp=0.1)
    assert any("taken as pure plasma" in sentence for sentence in unmix(phantom, True).warnings)
    cam = unmix(phantom, True, plasma_scale=lambda plasma: phantom.plasma[-9:].sum() / plasma[-9:].sum())
    np.testing.assert_allclose(cam.ktrans, phantom.ktrans, rtol=0.15)
    assert np.std(phantom.curves - cam.local @ cam.basis) < 0.022
    assert "cam_plasma_scaled" in get_codes(cam)
    assert cam.identifiable


def test_one_blind_tissue_is_not_identifiable():
    cam = unmix(mixture_phantom(0, (0.4,), (0.6,), pure=False, max_vp=0.1, bolus="gamma"), True, 2)
    assert cam.kep[0] == pytest.approx(0.6, rel=0.5)
    assert cam.kep_interval[0, 0] < 0.6 < cam.kep_interval[0, 1]
    assert not cam.identifiable


@pytest.mark.parametrize(
    ("options", "compartments", "code"),
    [
        ({"voxel_count": 40}, 3, "cam_few_voxels"),
        ({"frame_s": 40}, 3, "cam_few_frames"),
        ({"kep": (0.6, 0.5)}, 3, "cam_rates_coincide"),
        ({"kep": (1.5, 1e-4)}, 3, "cam_rate_at_limit"),
        ({"kep": (0.2, 0.05)}, 2, "cam_count_unsupported"),
        ({}, 4, "cam_count_unsupported"),
        ({"noise_mm": 5.0, "max_vp": 0.1}, 2, "cam_low_signal"),
        ({"max_vp": 4.0}, 3, "cam_plasma_above_one"),
        ({"ktrans": (0.3, 0.6)}, 3, "cam_volume_above_one"),
    ],
)
def test_unsupported_result_has_diagnostic(options, compartments, code):
    assert code in get_codes(unmix(mixture_phantom(**options), compartments=compartments))


@pytest.mark.parametrize("blind", [True, False])
def test_rate_continuum_has_diagnostic(blind):
    rng, times_s = np.random.default_rng(0), np.arange(0, 360, 3.0)
    plasma, kep = BOLUSES["parker"](times_s - 30), 0.1 * 30 ** rng.random(1000)
    ve, vp = rng.uniform([0.2, 0], [0.4, 0.08], (1000, 2)).T[..., None]
    curves = ve * kep[:, None] * convolve(plasma, times_s, kep) + vp * plasma
    cam = cam_cm(curves + rng.normal(0, 0.02, curves.shape), times_s, None if blind else plasma)
    assert "cam_rate_continuum" in get_codes(cam)


def test_result_is_deterministic():
    phantom = mixture_phantom(voxel_count=500)
    np.testing.assert_array_equal(unmix(phantom, True).local, unmix(phantom, True).local)


@pytest.mark.parametrize("visit", [1, 2, 3])
def test_halves_of_glioblastoma_agree(real_data, visit):
    study = datasets.load(f"glioblastoma-{visit}")
    curves = np.random.default_rng(0).permutation(study.signal[study.tumour])
    one, other = (cam_cm(curves[half::2], study.times_s, study.plasma) for half in (0, 1))
    assert one.compartments == other.compartments
    np.testing.assert_allclose(one.kep, other.kep, rtol=0.15)


def test_continuous_input_resolves_30_s_frames():
    phantom, grid_s = mixture_phantom(frame_s=30, duration_s=540, max_vp=0.1), np.arange(0, 540, 0.25)
    cam = cam_cm(phantom.curves, phantom.times_s, ContinuousInput(grid_s, BOLUSES["parker"](grid_s - 30)))
    np.testing.assert_allclose(cam.kep, phantom.kep, rtol=0.05)
    np.testing.assert_allclose(cam.plasma, phantom.plasma, atol=1e-6)


@pytest.mark.parametrize("artefact", ["saturated input", "dispersed input", "breathing", "resampled noise"])
def test_artefact_does_not_change_compartment_count(artefact):
    phantom = mixture_phantom(max_vp=0.1, bolus="gamma", frame_s=3, noise_mm=0)
    curves, plasma, rng = phantom.curves, phantom.plasma, np.random.default_rng(0)
    noise = rng.normal(0, 0.01, curves.shape)
    if artefact == "saturated input":
        plasma = plasma / (1 + 0.25 * plasma / plasma.max())
    elif artefact == "dispersed input":
        plasma = 20 * convolve(plasma, phantom.times_s, 20.0)
    elif artefact == "breathing":
        curves = curves + 0.03 * (np.roll(curves, 1, axis=0) - curves) * rng.normal(size=len(plasma))
    else:  # five neighbours share each sample, and its variance differs between frames
        noise = np.repeat(noise[::5], 5, axis=0) * rng.uniform(0.6, 1, len(plasma))
    cam = cam_cm(curves + noise, phantom.times_s, plasma, shape_sd=0.03)
    np.testing.assert_allclose(cam.kep, phantom.kep, rtol=0.1)


def test_scale_sd_widens_only_ktrans_interval():
    phantom = mixture_phantom(voxel_count=500)
    exact, uncertain = unmix(phantom), unmix(phantom, scale_sd=0.2)
    np.testing.assert_array_equal(uncertain.kep_interval, exact.kep_interval)
    np.testing.assert_allclose(uncertain.ktrans_interval[:, 1] / exact.ktrans, np.exp(1.96 * 0.2), rtol=0.01)


@pytest.mark.parametrize("kep", [(1.5, 0.25), (1.5, 1e-4)], ids=["low input", "no washout"])
def test_bounded_volumes_do_not_exceed_one(kep):
    phantom = mixture_phantom(ktrans=(0.3, 0.3), kep=kep, max_vp=0.1, voxel_count=500)
    cam = unmix(phantom, bounded=True)
    assert (cam.ktrans <= cam.kep).all()
    assert cam.ktrans_source == ("plane", "bound")
    assert "cam_volume_bound" in get_codes(cam)
    assert 0.999 < (cam.local @ (1 / np.append(cam.kep, 1))).max() <= 1
    assert ((cam.ktrans_interval[:, 0] <= cam.ktrans) & (cam.ktrans <= cam.ktrans_interval[:, 1])).all()


def test_ktrans_source_is_percentile_where_uptake_varies():
    phantom = mixture_phantom(max_vp=0.1)
    uptake = np.random.default_rng(0).lognormal(0, 0.7, (len(phantom.curves), 1))
    assert unmix(phantom, curves=phantom.curves * uptake).ktrans_source == ("percentile", "percentile")


def test_fitted_curve_averages_valid_samples_only():
    phantom = mixture_phantom(max_vp=0.3)
    cam = unmix(phantom, curves=np.where(phantom.curves > 1.5, np.nan, phantom.curves))
    np.testing.assert_allclose(cam.fitted_curve, cam.mean_curve, atol=0.03)
    assert (cam.local[cam.included].mean(axis=0) @ cam.basis - cam.mean_curve).max() > 0.2


def test_cache_does_not_change_result():
    phantom, cache = mixture_phantom(voxel_count=500), {}
    unmix(phantom, compartments=2, cache=cache)
    np.testing.assert_array_equal(unmix(phantom, cache=cache).local, unmix(phantom).local)


@pytest.mark.parametrize(
    ("blind", "convolution"), [(False, "continuous"), (True, "continuous"), (False, "rectangle")]
)
def test_10000_frames_are_fitted_in_linear_memory(blind, convolution):
    times_s, local = np.arange(10_000) * 0.05, mixture_phantom(voxel_count=400, max_vp=0.1).local
    plasma = BOLUSES["gamma"](times_s - 30)
    clean = local @ basis(plasma, times_s, [1.5, 0.25], convolution=convolution)
    curves = clean + np.random.default_rng(0).normal(0, 0.1, clean.shape)
    tracemalloc.start()
    cam = cam_cm(curves, times_s, None if blind else plasma, convolution=convolution)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(cam.kep, [1.5, 0.25], rtol=0.1 if blind else 0.02)
    assert np.std(cam.local @ cam.basis - clean) < 0.004
    assert peak_bytes < 4 * curves.nbytes


@pytest.mark.parametrize(("seed", "frame_count", "snr"), [(3, 40, 60), (5, 75, 200), (6, 50, 2000)])
def test_precise_data_do_not_bend_input(seed, frame_count, snr):
    study = tumour_phantom(seed, shape=(96, 80, 12), frames=frame_count, snr=snr)
    cam = Analysis(series=study, motion="none").compartments
    assert cam.kep == pytest.approx(study.truth["kep"], rel=0.02)
    assert cam.ktrans == pytest.approx(study.truth["ktrans"], rel=0.03)


def test_blind_fast_rate_is_not_biased_by_aliased_bolus():
    errors = [
        unmix(mixture_phantom(seed, dirichlet=0.5, pure=False, max_vp=0.1), True).kep[0] / 1.5 - 1
        for seed in range(200, 206)
    ]
    assert compute_rms(errors) < 0.08


def test_compartment_count_is_recovered_with_aliased_bolus():
    tissues = (0.5, 0.2, 0.05), (2.7, 0.9, 0.3)
    phantom = mixture_phantom(334, *tissues, dirichlet=0.5, max_vp=0.1, frame_s=6, correlation=0.5)
    assert [unmix(phantom, blind, None).compartments for blind in (True, False)] == [4, 4]


@pytest.mark.parametrize("seed", [100, 102])
def test_blind_rates_are_recovered_from_scan_with_rim_and_core(seed):
    study = simulate_scan(seed, artery_width=0, vein_width=0)
    cam = cam_cm(Analysis(series=study, motion="none").roi_curves[0], study.times_s)
    np.testing.assert_allclose(cam.kep, study.truth["kep"], rtol=0.1)


@pytest.mark.parametrize("blind", [True, False])
@pytest.mark.parametrize(("voxel_count", "compartments"), [(10, 6), (30, 2), (300, 3)])
def test_degenerate_data_give_finite_result(voxel_count, compartments, blind):
    phantom = mixture_phantom(107, voxel_count=voxel_count, frame_s=20, noise_mm=0)
    cam = unmix(phantom, blind, compartments, add_outliers(phantom.curves, 0.2), dropped_frames=12)
    assert np.isfinite([cam.kep_interval, cam.ktrans_interval]).all()


def test_delay_between_frames_leaves_no_pattern():
    cam = Analysis(series=tumour_phantom(1, subject=1), motion="none").compartments
    assert cam.compartments == 3
    assert "cam_unexplained_pattern" not in get_codes(cam)


def test_input_error_between_slow_frames_is_not_taken_for_delay():
    delay_s, phase_s = np.random.default_rng(4002).random(2) * [10, 16]
    cam = unmix(mixture_phantom(4002, frame_s=16, arrival_s=30 + phase_s, delay_s=delay_s, max_vp=0.1))
    assert cam.delay_s == pytest.approx(delay_s, abs=8)
    assert cam.kep[0] == pytest.approx(1.5, rel=0.35)
