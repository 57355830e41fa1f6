import numpy as np
import pytest

from benchmarks.slow_frames import compute_errors
from benchmarks.voxel_truth import Scanner, plasma, simulate
from dcelib import fit_voxels
from dcelib.aif.reconstruction import fit_population_input
from dcelib.bolus import BloodSamples, align_input, derive_reference_input, fit_bolus, interpolate_input
from dcelib.kinetics import ContinuousInput, convolve
from dcelib.population import parker

GRID_S = np.arange(0, 400, 0.5)


@pytest.mark.parametrize(
    ("frame_time_s", "blurred", "population", "tolerance"),
    [
        (30, True, False, 0.12),
        (30, False, False, 0.2),  # instantaneous frames can miss the whole first pass
        (18, False, True, 0.05),
        (30, True, True, 0.08),
        (60, False, True, 0.2),
    ],
)
def test_ktrans_is_recovered_at_slow_frames(frame_time_s, population, tolerance, blurred):
    errors = [compute_errors(seed, frame_time_s, blurred, population)[1] for seed in range(3)]
    assert np.median(np.abs(errors)) < tolerance


@pytest.mark.parametrize(
    "times_s", [np.arange(0, 300, 4.0), np.arange(50, 300, 20.0)], ids=["fast", "no baseline"]
)
def test_samples_are_unchanged_where_no_bolus_is_fitted(times_s):
    result = interpolate_input(times_s, plasma(times_s))
    np.testing.assert_array_equal([result.times_s, result.plasma], [times_s, plasma(times_s)])
    assert not len(result.error_modes)


def test_reconstruction_passes_through_the_samples_and_its_errors_cover_the_area():
    times_s = np.arange(0, 400, 18.0)
    result = interpolate_input(times_s, plasma(times_s))
    np.testing.assert_allclose(result.sample(times_s), plasma(times_s), atol=1e-9)
    area, expected = (
        np.trapezoid(result.plasma, result.times_s),
        np.trapezoid(plasma(result.times_s), result.times_s),
    )
    area_sd = np.linalg.norm(np.trapezoid(result.error_modes, result.times_s))
    assert abs(area - expected) < 2 * area_sd < 0.2 * expected


def test_clipped_peak_is_restored_from_the_tissue():
    times_s = np.arange(0, 300, 3.0)
    tissue = simulate("extended_tofts", 100, times_s=times_s)[0]
    clipped = np.where(plasma(times_s) > 4, np.nan, plasma(times_s))
    result = interpolate_input(times_s, BloodSamples(clipped, lower_bound=4.0), tissue)
    assert result.sample(GRID_S[:140]).sum() == pytest.approx(plasma(GRID_S[:140]).sum(), rel=0.08)


def test_population_input_fits_arrival_and_injection_duration():
    times_s = np.arange(0, 300, 3.0)
    expected = parker(times_s[:, None] - np.linspace(70, 100, 121)).mean(axis=1)
    scanner = Scanner(times_s, expected)
    tissue = np.array(
        [scanner.curve("extended_tofts", ktrans=k, ve=0.3, vp=0.03) for k in np.linspace(0.1, 0.5, 20)]
    )
    actual = fit_population_input("parker", times_s, tissue).sample(times_s)
    assert np.abs(actual - expected).max() < 0.1 * expected.max()


@pytest.mark.parametrize(("muscle_ktrans", "tolerance"), [(0.03, 0.1), (0.06, 0.25)])
def test_reference_tissue_gives_the_input(muscle_ktrans, tolerance):
    """A continuum of tissues identifies the muscle's kep only weakly, so the faster muscle is harder."""
    times_s = np.arange(0, 400, 4.0)
    tissue, truth = simulate("extended_tofts", 200, times_s=times_s)
    muscle = Scanner(times_s).curve("extended_tofts", ktrans=muscle_ktrans, ve=0.1, vp=muscle_ktrans / 6)
    fit = fit_voxels(tissue, times_s, derive_reference_input(times_s, muscle, tissue, 0.1))
    assert np.median(fit.ktrans / truth["ktrans"]) == pytest.approx(1, abs=tolerance)


@pytest.mark.parametrize("tissue", [np.empty((0, 10)), np.full((5, 10), np.nan), np.zeros((1, 10))])
def test_unusable_tissue_leaves_the_prior(tissue):
    source = ContinuousInput(GRID_S, plasma(GRID_S))
    result = align_input(source, 30.0 * np.arange(10), tissue, delay_mean_s=5)
    np.testing.assert_allclose(result.sample(GRID_S[:400]), plasma(GRID_S[:400] - 5), atol=0.3)


@pytest.mark.parametrize("seed", range(12))
def test_any_sampling_gives_a_bounded_input(seed):
    rng = np.random.default_rng(seed)
    times_s = np.cumsum(rng.choice(rng.uniform([1, 5, 20], [5, 20, 200]), rng.integers(5, 70)))
    samples = parker(times_s / rng.uniform(0.5, 3), times_s[1]) + rng.normal(0, 0.03, len(times_s))
    result = interpolate_input(times_s, samples)
    curve = result.sample(np.arange(times_s[0], times_s[-1], 0.5))
    assert curve.min() > -0.3 * samples.max()
    assert curve.max() < 30 * samples.max()


def test_steep_onset_stays_non_negative_and_keeps_its_area():
    times_s = np.arange(0, 200, 5.0)
    samples = np.where(times_s < 40, 0, 1 + 9 * np.exp(-np.abs(times_s - 40) / 6))
    curve = interpolate_input(times_s, samples).sample(GRID_S[:200])
    spline = ContinuousInput(times_s, samples).sample(GRID_S[:200])
    assert spline.min() < -0.8
    assert curve.min() > -0.05
    assert curve.sum() == pytest.approx(spline.sum(), rel=0.005)


@pytest.mark.parametrize("extraction", [0.0, 0.25])
@pytest.mark.parametrize("arrival_s", [30, 33, 36])
def test_vein_that_lost_contrast_does_not_lower_a_clean_artery(arrival_s, extraction):
    times_s, fine = np.arange(0, 300, 8.0), parker(GRID_S, arrival_s)
    drained = fine + extraction * (0.5 * convolve(fine, GRID_S, 0.5) - fine)
    venous = np.interp(times_s - 7, GRID_S, 8 * convolve(drained, GRID_S, 8))
    result = interpolate_input(times_s, parker(times_s, arrival_s), vein=BloodSamples(venous))
    assert result.sample(GRID_S[:160]).sum() == pytest.approx(fine[:160].sum(), rel=0.05)


def test_vein_restores_the_area_of_a_distorted_artery():
    times_s, fine = np.arange(0, 300, 4.0), parker(GRID_S, 30)
    arterial = np.interp(times_s, GRID_S, fine)
    arterial *= np.maximum(arterial, 0.5) ** -0.2
    venous = np.interp(times_s - 7, GRID_S, 8 * convolve(fine, GRID_S, 8))
    result = fit_bolus(times_s, BloodSamples(arterial, distortion_sd=0.15), BloodSamples(venous))
    assert 8 * arterial[:20].sum() < 0.87 * fine[:160].sum()
    assert result.sample(GRID_S[:160]).sum() == pytest.approx(fine[:160].sum(), rel=0.04)
