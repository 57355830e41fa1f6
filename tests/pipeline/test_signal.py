"""Motion correction in the pipeline: its settings, the companion images and the fitted numbers."""

from dataclasses import replace

import numpy as np
import pytest

from dcelib import Analysis, InputError, fit_voxels
from dcelib.comparison.scanner import score_ktrans
from dcelib.figures.motion import plot_displacement, plot_time_cuts
from dcelib.phantoms.scanner import simulate_scan

PROTOCOL = {"subject": 0, "frame_time": 6, "duration_s": 200, "arrival_s": 29, "vfa_flips": (2, 10, 20)}


@pytest.fixture(scope="module")
def still_study():
    return simulate_scan(0, **PROTOCOL)


@pytest.fixture(scope="module")
def displaced_study():
    return simulate_scan(1, offset_mm=(6, -3, 0), **PROTOCOL)


@pytest.fixture(scope="module")
def drift_analysis():
    return Analysis(series=simulate_scan(0, drift_mm=6, **PROTOCOL))


def score_voxels(analysis):
    study = analysis.study
    fit = fit_voxels(analysis.tumour_curves, analysis.times_s, study.truth["plasma"])
    return score_ktrans(fit.ktrans, study.truth["maps"]["ktrans"][study.tumour])["voxel_ktrans"]


def test_still_study_passes_through(still_study):
    analysis = Analysis(series=still_study)
    assert analysis.signal is still_study.signal
    assert analysis.aligned_t1.signal is still_study.vfa.signal
    assert analysis.motion.summarize()["max_displacement_mm"] < 0.6


def test_drift_is_corrected_by_default(drift_analysis, still_study):
    assert score_voxels(drift_analysis) < score_voxels(Analysis(series=still_study)) + 4
    assert drift_analysis.motion.summarize()["max_displacement_mm"] == pytest.approx(6, abs=0.5)
    uncorrected = drift_analysis.replace(motion="none")
    assert uncorrected.signal is uncorrected.study.signal
    assert uncorrected.motion.summarize()["max_displacement_mm"] is None
    assert score_voxels(uncorrected) > 15


def test_mask_drawn_on_last_frame_is_moved(drift_analysis):
    study = drift_analysis.study
    last_frame = len(study.times_s) - 1
    offset_mm = tuple(study.truth["displacement_mm"][0, 0, 0, :, last_frame])
    drawn = simulate_scan(0, offset_mm=offset_mm, **PROTOCOL).tumour
    analysis = Analysis(series=replace(study, tumour=drawn), mask_frame=last_frame)
    assert np.sum(analysis.tumour ^ study.tumour) < 0.5 * np.sum(drawn ^ study.tumour)
    with pytest.raises(InputError, match=f"mask_frame must be from 0 to {last_frame}"):
        _ = analysis.replace(mask_frame=last_frame + 1).tumour


def test_mask_file_limits_the_correction_of_a_large_scan(drift_analysis, monkeypatch):
    monkeypatch.setattr("dcelib.pipeline.signal.MIN_MASKED_VOXEL_COUNT", 0)
    masked = Analysis(series=drift_analysis.study, mask=drift_analysis.study.tumour)
    assert not np.allclose(masked.signal, drift_analysis.signal, atol=1, equal_nan=True)
    fitted, expected = (
        analysis.maps["ktrans"].values[masked.tumour] for analysis in (masked, drift_analysis)
    )
    assert np.nanmedian(np.abs(fitted / expected - 1)) < 0.005
    np.testing.assert_array_equal(masked.replace(save_corrected=True).signal, drift_analysis.signal)


def test_displaced_flip_angle_images_are_aligned(still_study, displaced_study):
    aligned = Analysis(series=replace(still_study, vfa=displaced_study.vfa)).aligned_t1
    before, after = (
        np.nanmean(np.abs(series.signal - still_study.vfa.signal))
        for series in (displaced_study.vfa, aligned)
    )
    assert after < 0.4 * before


def test_displaced_t1_map_is_aligned_and_smooth_b1_map_is_kept(still_study, displaced_study):
    b1 = np.broadcast_to(np.linspace(0.9, 1.1, still_study.shape[0])[:, None, None], still_study.shape)
    analysis = Analysis(series=still_study, t1=displaced_study.truth["t1_s"], b1=b1)
    before, after = (
        np.nanmean(np.abs(t1 - still_study.truth["t1_s"])) for t1 in (analysis.given_t1, analysis.aligned_t1)
    )
    assert after < 0.3 * before
    np.testing.assert_array_equal(analysis.aligned_b1, analysis.given_b1)


def test_figures_show_the_drift_and_its_removal(drift_analysis):
    motion, times_s = drift_analysis.motion, drift_analysis.times_s
    assert max(plot_displacement(motion, times_s).data[0].y) == pytest.approx(6, abs=0.5)
    cuts = [np.asarray(trace.z) for trace in plot_time_cuts(motion, times_s).data]
    # Clipped below the signal of tissue, a cut shows the body's outline and no enhancement.
    outlines = np.minimum(cuts, 200)
    before, after = np.nanmean(
        np.abs(outlines[..., -4:].mean(axis=2) - outlines[..., :4].mean(axis=2)), axis=1
    )
    assert after < 0.7 * before


@pytest.mark.usefixtures("real_data")
@pytest.mark.parametrize(("name", "max_ratio"), [("breast", 0.6), ("liver", 0.8)])
def test_real_scan_leaves_less_unexplained_variance(name, max_ratio):
    corrected = Analysis(series=f"demo:{name}")
    before, after = (
        1 - np.nanmedian(analysis.maps["r_squared"].values[analysis.tumour])
        for analysis in (corrected.replace(motion="none"), corrected)
    )
    assert after < max_ratio * before
