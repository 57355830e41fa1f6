"""Settings that select the input function and the constants of the conversion."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.ndimage import binary_dilation

from dcelib import Analysis, InputError
from dcelib.phantoms.scan import tumour_phantom
from dcelib.phantoms.scanner import simulate_scan


@pytest.fixture(scope="module")
def analysis():
    return Analysis(series=simulate_scan(0, shape=(64, 56, 4)), motion="none")


def analyse_with_headers(stated, **settings):
    study = tumour_phantom(shape=(36, 30, 2), frames=20)
    return Analysis(series=replace(study, stated=study.stated | stated), **settings)


def test_loose_mask_is_not_diluted(analysis):
    truth = analysis.study.truth
    result = analysis.replace(aif=binary_dilation(truth["artery"], iterations=2)).input_function
    assert (result.source, result.diagnostics) == ("mask", ())
    np.testing.assert_allclose(result.plasma, truth["plasma"], rtol=0.04, atol=0.03)


def test_mask_honours_mask_label_and_aif_voxels(analysis):
    truth = analysis.study.truth
    labels = 1 * truth["vein"] + 2 * truth["artery"]
    voxels = analysis.replace(aif=labels, mask_label=2, aif_voxels=4).input_function.voxels
    assert truth["artery"][tuple(voxels.T)].tolist() == [True] * 4
    with pytest.raises(InputError, match="2 labels"):
        _ = analysis.replace(aif=labels).input_function


def test_search_honours_aif_voxels(analysis):
    voxels = analysis.replace(aif_voxels=4).input_function.voxels
    assert len(voxels) == 4
    assert analysis.study.truth["artery_fraction"][tuple(voxels.T)].min() > 0.95


def test_candidate_voxel_reproduces_the_artery(analysis):
    result = analysis.replace(artery_voxel=analysis.input_function.candidates[0].voxel).input_function
    np.testing.assert_allclose(result.plasma, analysis.study.truth["plasma"], rtol=0.08, atol=0.05)


def test_voxel_in_air_is_refused(analysis):
    with pytest.raises(InputError, match="enhances"):
        _ = analysis.replace(artery_voxel=(0, 0, 0)).input_function


def test_table_is_rescaled_only_on_request(analysis):
    plasma = 0.3 * analysis.study.truth["plasma"]
    given = analysis.replace(aif=plasma)
    np.testing.assert_allclose(given.input_function.plasma, plasma, atol=1e-6)
    assert [item.code for item in given.input_function.diagnostics] == ["aif_dose_mismatch"]
    assert given.replace(aif_scale="dose").input_function.scale.factor == pytest.approx(1 / 0.3, rel=0.2)


def test_reference_tissue_sets_the_height(analysis):
    truth = analysis.study.truth
    settings = {"aif_scale": "reference", "reference_mask": truth["muscle"], "reference_ve": 0.1}
    full, low = (analysis.replace(aif=f * truth["plasma"], **settings).input_function for f in (1, 0.3))
    np.testing.assert_allclose(low.plasma, full.plasma, rtol=0.01, atol=1e-3)
    assert full.scale.factor == pytest.approx(1, abs=0.35)  # the simulated muscle's ve varies about 0.1
    with pytest.raises(InputError, match="reference_mask"):
        _ = analysis.replace(aif_scale="reference").input_function


@pytest.mark.parametrize("rule", ["blind", "parker"])
def test_inferred_input_scales_with_the_dose(analysis, rule):
    standard, double = (analysis.replace(aif=rule, dose=dose).input_function for dose in (0.1, 0.2))
    assert standard.source == {"blind": "blind", "parker": "population"}[rule]
    np.testing.assert_allclose(double.plasma, 2 * standard.plasma, rtol=0.01, atol=1e-3)


@pytest.mark.parametrize(
    ("stated", "settings", "expected"),
    [
        ({}, {}, {"relaxivity": 4.5, "blood_t1": 1.6, "dose": 0.1}),
        ({"field_strength": 1.5}, {"agent": "Dotarem"}, {"relaxivity": 3.6, "blood_t1": 1.44, "t1": 1.01}),
        ({"agent": "gadoxetate"}, {"field_strength": 3}, {"relaxivity": 6.2, "dose": 0.025}),
        ({"contrast_ml_per_kg": 0.15}, {"agent": "gadobutrol"}, {"dose": 0.15}),
        (
            {"contrast_ml_per_kg": 20},
            {"agent": "gadobutrol", "relaxivity": 4},
            {"dose": 0.1, "relaxivity": 4},
        ),
    ],
)
def test_constants_follow_the_agent_and_the_field_strength(stated, settings, expected):
    analysis = analyse_with_headers(stated, **settings)
    assert {name: analysis.value(name) for name in expected} == expected


def test_unknown_agent_and_other_sequences_are_refused_by_name():
    with pytest.raises(InputError, match="'iohexol'"):
        _ = analyse_with_headers({}, agent="iohexol").enhancement
    with pytest.raises(InputError, match="spin echo"):
        _ = analyse_with_headers({"sequence": "spin_echo"}).enhancement


@pytest.mark.parametrize("frame_count", [3, 5])
def test_few_slow_frames_use_the_population_curve(frame_count):
    study = tumour_phantom(shape=(36, 30, 2), frames=frame_count, frame_time=90.0, arrival_s=40)
    analysis = Analysis(series=study)
    assert analysis.enhancement.baseline == slice(0, 1)
    assert analysis.enhancement.enhancing[study.tumour].mean() > 0.95
    assert analysis.input_function.source == "population"
