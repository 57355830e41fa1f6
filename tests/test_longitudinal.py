import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from dcelib import Analysis, cohort, longitudinal
from dcelib.errors import InputError
from dcelib.figures import visits as figures
from dcelib.phantoms.visits import responding_tumour, simulate_visit
from dcelib.repeatability import Threshold
from dcelib.roi.run_length import encode_outlines
from dcelib.study import Roi


@pytest.mark.parametrize(
    ("rates", "tracks"),
    [
        ([[2.0, 0.7], [0.6, 0.1]], [(0, 1), (0, 1)]),
        ([[1.5, 0.25], [0.3]], [(0, 1), (1,)]),
        ([[1.2], [1.5, 0.25]], [(0,), (0, 1)]),
        ([[2.0, 0.2], [2.1, 0.7, 0.15], [0.8, 0.0]], [(0, 2), (0, 1, 2), (1, 2)]),
        ([[4.0, 0.5], [1.0, 0.2], [0.8]], [(0, 1), (0, 1), (0,)]),  # judged by its neighbour, not the first
        ([[], [1.0]], [(), (0,)]),
        ([[], []], [(), ()]),
    ],
)
def test_match_tissues(rates, tracks):
    assert longitudinal.match_tissues(rates) == tracks


@given(st.lists(st.lists(st.floats(0, 20), max_size=5), min_size=1, max_size=5))
def test_matching_keeps_every_tissue_and_the_kep_order(rates):
    rates = [sorted(visit, reverse=True) for visit in rates]
    for visit, tracks in zip(rates, longitudinal.match_tissues(rates)):
        assert len(tracks) == len(visit)
        assert list(tracks) == sorted(set(tracks))


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    table, truth = responding_tumour(tmp_path_factory.mktemp("visits"), seed=1)
    visits = {visit: Analysis(settings) for visit, settings in cohort.read_visits(table).items()}
    return visits, {visit: analysis.summary() for visit, analysis in visits.items()}, truth


def test_response_is_recovered_and_marked(simulated):
    _, summaries, truth = simulated
    thresholds = dict.fromkeys(["ktrans_fast_per_min", "kep_slow_per_min"], Threshold(1.3, is_ratio=True))
    changes = longitudinal.changes(summaries, thresholds)
    known = truth.merge(changes, how="left")
    np.testing.assert_allclose(known["value"], known["truth"], rtol=0.05)
    assert known["truth"].between(known["low"], known["high"]).mean() > 0.9
    rim = changes[changes["quantity"] == "ktrans_fast_per_min"]
    np.testing.assert_allclose(rim["change"], [np.nan, -0.4, -0.68], atol=0.03)
    assert list(rim["exceeds"]) == [None, True, True]
    assert list(changes[changes["quantity"] == "kep_slow_per_min"]["exceeds"]) == [None, False, False, False]
    assert list(changes.query("quantity == 'partial_volume_fraction'")["comparable"]) == [True] * 3 + [False]
    assert "Week 12: 2" in " ".join(longitudinal.cautions(summaries))
    assert figures.table(changes).__html__().count("*") == 2


def test_comparisons_that_cannot_be_made_are_refused(simulated):
    _, summaries, _ = simulated
    with pytest.raises(InputError, match="two visits"):
        longitudinal.changes({"Baseline": summaries["Baseline"]})
    with pytest.raises(InputError, match="ktrans_median_per_min"):
        longitudinal.changes(summaries, {"ktrans": Threshold(0.1)})


def test_figures_share_their_scales(simulated):
    visits, _, _ = simulated
    hulls = figures.hulls(visits)
    assert len({axis.range for axis in hulls.select_xaxes()}) == 1
    plasma = [(trace.x[-1], trace.y[-1]) for trace in hulls.select_traces({"mode": "markers+text"})]
    assert len(plasma) == 4 and len(set(plasma)) == 1
    coloured = [trace for trace in figures.maps(visits).data if trace.hoverinfo != "none"]
    assert len({(trace.zmin, trace.zmax) for trace in coloured}) == len({t.colorscale for t in coloured}) == 4


def test_visit_without_a_tumour_is_still_compared(simulated):
    first = simulated[0]["Baseline"]
    visits = {"<b>1</b>": first.replace(mask=None), "2": first}
    summaries = {visit: analysis.summary() for visit, analysis in visits.items()}
    changes = longitudinal.changes(summaries)
    assert set(changes.dropna(subset="change")["part"]) == {longitudinal.MEDIAN}
    assert "region mapped" in " ".join(longitudinal.cautions(summaries))
    for figure in (
        figures.hulls(visits),
        figures.curves(visits),
        figures.maps(visits),
        figures.trends(changes),
    ):
        assert figure.data and "<b>1" not in str(figure.to_dict())
    assert "&lt;b&gt;1" in figures.table(changes).__html__()


def create_summary(**rois):
    """A summary whose ROIs are given as name=(volume_ml, kep values)."""
    entries = []
    for name, (volume_ml, rates) in rois.items():
        ends = [[0.9 * rate, rate / 0.9] for rate in rates]
        cam = {
            "count": len(rates) + 1,
            "method": "robust",
            "partial_volume_fraction": 0.5,
            "voxels_used": 100,
        }
        cam["names"] = [*{1: ["Tissue"], 2: ["Fast", "Slow"]}[len(rates)], "Plasma"]
        cam |= {"ktrans_per_min": rates, "kep_per_min": rates, "ktrans_interval": ends, "kep_interval": ends}
        voxels = {
            "model": "tofts",
            "region": "tumour",
            "maps": {"ktrans": {"median": rates[0], "unit": "1/min"}},
        }
        entries.append({"name": name, "volume_ml": volume_ml, "compartments": cam, "voxels": voxels})
    return {**entries[0], "rois": entries, "aif": {"source": "artery"}, "acquisition": {}}


def test_rois_are_matched_by_name_and_include_volume():
    summaries = {
        "1": create_summary(left=(10, [1.0]), right=(4, [2.0])),
        "2": create_summary(right=(5, [1.0]), new=(1, [1.0]), left=(5, [1.1])),
    }
    thresholds = {"volume_ml": Threshold(1.2, True), "left: volume_ml": Threshold(3, True)}
    changes = longitudinal.changes(summaries, thresholds)
    second = changes[changes["visit"] == "2"].set_index(["quantity", "roi"])
    assert second["change"]["volume_ml"].dropna().to_dict() == {"left": -0.5, "right": 0.25}
    assert second["exceeds"]["volume_ml"].to_dict() == {"left": False, "right": True, "new": None}
    assert second["change"]["ktrans_median_per_min", "right"] == -0.5
    assert longitudinal.cautions(summaries) == ["There is no ROI named new at 1."]
    assert len({trace.yaxis for trace in figures.trends(changes).data}) == 3 * 4
    assert "ROI" in figures.table(changes).headers


def test_rois_without_a_common_name_are_matched_by_order_with_a_caution():
    summaries = {"1": create_summary(a1=(1, [1]), b1=(2, [1])), "2": create_summary(a2=(1, [1]), b2=(2, [1]))}
    assert longitudinal.match_rois(summaries) == {"a1": {"1": 0, "2": 0}, "b1": {"1": 1, "2": 1}}
    assert "b2 is taken to be b1" in " ".join(longitudinal.cautions(summaries))


@pytest.mark.parametrize(
    ("later_rates", "expected"),
    [
        ([[1.0, 0.3]], ["Fast", "Slow"]),
        ([[0.27]], ["Slow"]),
        ([[0.55]], []),  # between the two, as their mixture would be
        ([[0.3, 0.05]], []),  # the fast tissue has the slow one's rate
        ([[0.8, 0.15], [0.45, 0.1]], ["Fast", "Slow"]),  # followed through the visit between
    ],
)
def test_change_is_given_only_for_corresponding_compartments(later_rates, expected):
    summaries = {
        str(n): create_summary(tumour=(1, rates)) for n, rates in enumerate([[1.5, 0.25], *later_rates])
    }
    changes = longitudinal.changes(summaries)
    last = changes[(changes["visit"] == str(len(later_rates))) & (changes["parameter"] == "kep")]
    assert list(last.dropna(subset="change")["part"]) == list(last[last["comparable"]]["part"]) == expected
    assert ("no change is given" in " ".join(longitudinal.cautions(summaries))) == (not expected)


def test_change_interval_combines_both_scans_on_the_log_scale():
    changes = longitudinal.changes({"1": create_summary(a=(1, [1.0])), "2": create_summary(a=(1, [0.8]))})
    row = changes.set_index(["visit", "quantity"]).loc["2", "kep_tissue_per_min"]
    factor = 0.9 ** np.sqrt(2)
    assert [row["change_low"], row["change_high"]] == pytest.approx([0.8 * factor - 1, 0.8 / factor - 1])


def test_each_roi_is_followed_in_tables_and_figures():
    visits = {}
    for visit, rim_ktrans in enumerate([0.5, 0.25]):
        study = simulate_visit(3, visit, ktrans=(rim_ktrans, 0.08), kep=(1.5, 0.25), duration_s=200)
        rois = [Roi(1, "tumour", study.tumour), Roi(2, "muscle", study.truth["muscle"])][:: 1 - 2 * visit]
        visits[str(visit)] = Analysis(series=study, outline=encode_outlines(rois), motion="none").result
    changes = longitudinal.changes({visit: result.summary() for visit, result in visits.items()})
    medians = changes.query("visit == '1' and quantity == 'ktrans_median_per_min'").set_index("roi")["change"]
    assert medians["muscle"] == pytest.approx(0, abs=0.06)
    assert medians["tumour"] < -0.3
    for roi, (low, high) in {"tumour": (0.3, 0.7), "muscle": (0.01, 0.1)}.items():
        assert low < figures.maps(visits, roi).data[-1].zmax < high
    assert len(list(figures.hulls(visits, "tumour").select_traces({"mode": "markers+text"}))) == 2


def test_notebooks_pass_a_coefficient_from_repeatability_to_longitudinal(run_notebook, tmp_path):
    run_notebook("11_repeatability", rats=3, workers=1, out="rats")
    overview = pd.read_csv(tmp_path / "rats/overview.csv", index_col=0)
    assert all("simulated" in column for column in overview)
    automatic, partial = (
        pd.read_csv(tmp_path / f"rats/simulated_{name}.csv")["ktrans_median_per_min"]
        for name in ("automatic", "partial_volume")
    )
    assert 1 < (partial / automatic).median() < 1.2  # calibration removes most of the dilution

    run_notebook("10_longitudinal", repeatability="rats/repeatability.csv", out="visits")
    changes = pd.read_csv(tmp_path / "visits/changes.csv", index_col=["visit", "quantity"])
    voxels = pd.read_csv(tmp_path / "visits/voxel_changes.csv")
    assert voxels["median_ratio"].is_monotonic_decreasing
    assert voxels["decreased_fraction"].min() > 0.2 > 0.01 > voxels["increased_fraction"].max()
    assert changes.loc[("Week 12", "ktrans_median_per_min"), "exceeds"] is True


@pytest.mark.parametrize("mixed_count", [0, 13, 50])
def test_partial_volume_interval_is_wilsons(mixed_count):
    keys = ("names", "ktrans_per_min", "ktrans_interval", "kep_per_min", "kep_interval")
    cam = dict.fromkeys(keys, ()) | {"partial_volume_fraction": mixed_count / 50, "voxels_used": 50}
    (row,) = longitudinal.quantities({"compartments": cam, "voxels": {"maps": {}}})
    expected = binomtest(mixed_count, 50).proportion_ci(method="wilson")
    assert (row["low"], row["high"]) == pytest.approx(expected, abs=1e-6)


def test_t1_assumed_at_both_visits_mostly_cancels_in_a_change():
    def compute_upper_limit(*t1_values):
        summaries = {
            str(visit): Analysis(series="demo:phantom", t1=t1).summary() for visit, t1 in enumerate(t1_values)
        }
        changes = longitudinal.changes(summaries).query("quantity == 'ktrans_fast_per_min'")
        return np.log1p(changes["change_high"].iloc[1]) / 1.96

    known_variance = compute_upper_limit(1.4, 1.4) ** 2
    assert compute_upper_limit(None, None) ** 2 - known_variance == pytest.approx(2 * 0.07**2, rel=0.01)
    assert compute_upper_limit(None, 1.4) ** 2 - known_variance == pytest.approx(0.2**2, rel=0.01)
