from dataclasses import replace

import numpy as np
import pytest

from dcelib import Analysis, InputError, change_maps, load_result
from dcelib.figures import visits as figures
from dcelib.phantoms.visits import simulate_visit


def analyse_visit(visit, subject=2, rim_ktrans=0.5, **changes):
    study = simulate_visit(subject, visit, ktrans=(rim_ktrans, 0.08), kep=(1.5, 0.25), duration_s=200)
    return Analysis(series=replace(study, **changes), compartments="none", motion="none")


@pytest.fixture(scope="module")
def visits():
    return {"first": analyse_visit(0), "unchanged": analyse_visit(1), "<b>": analyse_visit(2, rim_ktrans=0.2)}


@pytest.fixture(scope="module")
def changes(visits):
    return change_maps.compute_change_maps(visits)


def test_repositioning_alone_changes_few_voxels(visits, changes):
    row = change_maps.summarise_change_maps(changes).loc["unchanged"]
    assert row["voxel_count"] > 0.9 * visits["first"].tumour.sum()
    assert row["median_ratio"] == pytest.approx(1, abs=0.06)
    assert row["decreased_fraction"] + row["increased_fraction"] < 0.07


def test_response_is_mapped_in_the_rim_and_not_the_core(visits, changes):
    local, change = visits["first"].study.truth["local"], changes["<b>"]
    rim, core = local[..., 0] > 0.45, (local[..., 0] == 0) & visits["first"].tumour
    assert np.nanmedian(change.ratio[rim]) == pytest.approx(0.4, rel=0.12)
    assert np.nanmedian(change.ratio[core]) == pytest.approx(1, abs=0.08)
    assert np.nanmean(change.direction[rim]) < -0.8
    assert np.nanmean(np.abs(change.direction[core])) < 0.07
    assert "<b>" not in str(figures.plot_change_maps(visits["first"], changes).to_dict())


def test_assumed_t1_does_not_hide_a_response(visits):
    stated = {name: value for name, value in visits["first"].study.stated.items() if name != "t1"}
    pair = {
        "first": analyse_visit(0, stated=stated),
        "later": analyse_visit(2, rim_ktrans=0.3, stated=stated),
    }
    direction = change_maps.compute_change_maps(pair)["later"].direction
    assert np.nanmean(direction[pair["first"].study.truth["local"][..., 0] > 0.45]) < -0.6


def test_saved_results_give_the_same_maps(visits, changes, tmp_path):
    saved = {name: load_result(visits[name].save(tmp_path / name, report=False)) for name in list(visits)[:2]}
    ratio = change_maps.compute_change_maps(saved)["unchanged"].ratio
    assert np.nanmedian(np.abs(ratio - changes["unchanged"].ratio)) < 1e-3


def test_roi_is_carried_to_a_visit_without_a_mask(visits):
    expected = visits["unchanged"].tumour
    carried = change_maps.carry_rois({"1": visits["first"], "2": analyse_visit(1, tumour=None)})["2"].tumour
    assert 2 * (carried & expected).sum() / (carried.sum() + expected.sum()) > 0.92


def test_unrelated_images_are_not_compared(visits):
    flipped = visits["unchanged"].study.signal[:, ::-1]
    other = {"1": visits["first"], "2": analyse_visit(1, signal=flipped, tumour=None)}
    with pytest.raises(InputError, match="could not be carried"):
        change_maps.carry_rois(other)
    change = change_maps.compute_change_maps(other)["2"]
    assert not change.is_registered
    assert np.isnan(change.ratio).all()


@pytest.mark.parametrize("options", [{"parameter": "fp"}, {"roi": "liver"}])
def test_unknown_parameter_or_roi_is_refused(visits, options):
    with pytest.raises(InputError, match=next(iter(options.values()))):
        change_maps.compute_change_maps(visits, **options)
