from itertools import product

import numpy as np
import pandas as pd
import pytest

from dcelib import pairs
from dcelib.errors import InputError
from dcelib.repeatability import Threshold
from dcelib.tables import write_table

EXPECTED = [[0.1, 0.2, 0.3], [0.12, 0.19, 0.35]]
LONG = (
    "subject,visit,ktrans\na,test,0.1\na,retest,0.12\nb,retest,0.19\nb,test,0.2\nc,test,0.3\nc,retest,0.35\n"
)


@pytest.fixture
def read_text_pairs(tmp_path):
    def read_text_pairs(text, **options):
        (tmp_path / "pairs.csv").write_text(text, "utf-8")
        return pairs.read_pairs(tmp_path / "pairs.csv", **options)

    return read_text_pairs


@pytest.mark.parametrize(
    "text",
    [
        LONG,
        LONG.replace(",", ";").replace(".", ","),
        "Subject,Visit,Ktrans\n007,3 May,0.1\n007,4 May,0.12\n7,2 May,0.2\n7,3 May,0.19\n8,a,0.3\n8,b,0.35\n",
        *(
            f"rat,{header}\n1,0.12,0.1\n2,0.19,0.2\n3,0.35,0.3\n"
            for header in (
                "ktrans_2,ktrans_1",
                "Ktrans2,Ktrans1",
                "Retest Ktrans,Test Ktrans",
                "Ktrans (scan 2),Ktrans (scan 1)",
            )
        ),
    ],
)
def test_table_layouts_give_equal_pairs(read_text_pairs, text):
    ((name, values),) = read_text_pairs(text).items()
    assert (name, values.tolist()) == ("ktrans", EXPECTED)


def test_subject_with_one_scan_is_named_and_left_out(read_text_pairs):
    notes = []
    assert read_text_pairs(LONG + "Zoë,test,0.5\n", note=notes.append)["ktrans"].tolist() == EXPECTED
    assert "Zoë" in notes[0]


def test_third_visit_requires_visits_parameter(read_text_pairs):
    text = LONG + "a,treated,0.01\n"
    with pytest.raises(InputError, match="test, retest, treated"):
        read_text_pairs(text)
    assert (
        read_text_pairs(text, visits="retest, test", quantities="Ktrans")["ktrans"].tolist() == EXPECTED[::-1]
    )


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (LONG.replace("0.19", "0.l9"), {}, "Line 4.*not a number"),
        (LONG.replace("b,retest", "b,test"), {}, "Subject b"),
        (LONG.replace("b,test", ",test"), {}, "Line 5.*no subject"),
        (LONG.replace("0.35", "NA"), {}, "at least 3"),
        (LONG, {"quantities": ["ve"]}, "Choose from ktrans"),
        (LONG, {"visits": ["test", "later"]}, "two of test, retest"),
        ("subject,visit,series\na,1,a.nii\n", {}, "dcelib cohort"),
    ],
)
def test_invalid_table_raises_with_cause(read_text_pairs, text, options, message):
    with pytest.raises(InputError, match=message):
        read_text_pairs(text, **options)


def test_covariate_is_not_assessed():
    assert list(pairs.assess({"age": np.array([[50, 60, 70]] * 2), "ktrans": np.array(EXPECTED)})) == [
        "ktrans"
    ]


@pytest.mark.parametrize("scale", ["original", "log"])
def test_coefficients_round_trip(tmp_path, scale):
    results = pairs.assess({"ktrans": np.array(EXPECTED)}, scale)
    write_table(pairs.statistics(results), tmp_path / "repeatability.csv")
    assert pairs.thresholds(tmp_path / "repeatability.csv") == {"ktrans": results["ktrans"].threshold}


def test_typed_coefficients():
    assert pairs.thresholds({"a": 0.02, "b": "25 %"}) == {"a": Threshold(0.02), "b": Threshold(1.25, True)}
    for wrong in ({"a": -1}, {"a": "large"}, 0.02):
        with pytest.raises(InputError):
            pairs.thresholds(wrong)


def write_roi_table(path):
    rng, rows = np.random.default_rng(0), []
    for subject, visit, (name, error) in product("abcde", "12", [("gland", 0.01), ("lesion", 0.3)]):
        noise = rng.lognormal(0, error)
        values = {"volume_ml": 5 * noise, "ktrans_median_per_min": 0.2 * noise, "ktrans_sd_per_min": noise}
        values |= {"delay_median_s": 2 * noise, "good_fit_fraction": 1}
        rates = {"fast": 1.5, "slow": 0.25}
        if (subject, visit, name) == ("a", "2", "lesion"):
            rates = {"fast": 6, "medium": 1.5, "slow": 0.25}
        values |= {f"kep_{tissue}_per_min": rate * rng.lognormal(0, 0.02) for tissue, rate in rates.items()}
        rows.append({"subject": subject, "visit": visit, "label": len(name), "name": name, **values})
    pd.DataFrame(rows).to_csv(path, index=False)
    return path


def test_each_roi_is_assessed_separately(tmp_path):
    notes = []
    results = pairs.assess(pairs.read_pairs(write_roi_table(tmp_path / "rois.csv"), note=notes.append))
    names = ["volume_ml", "ktrans_median_per_min", "kep_fast_per_min", "kep_slow_per_min"]
    assert list(results) == [f"{roi}: {name}" for roi in ("gland", "lesion") for name in names]
    assert results["gland: volume_ml"].within_cv.value < 0.02
    assert results["lesion: volume_ml"].within_cv.value > 0.1
    assert all(result.log for result in results.values())
    assert [len(results[f"lesion: kep_{tissue}_per_min"].first) for tissue in ("fast", "slow")] == [4, 5]
    assert notes == ["Compartments of lesion that do not correspond between the scans are left out for: a."]
    pairs.statistics(results).to_csv(tmp_path / "repeatability.csv")
    assert pairs.thresholds(tmp_path / "repeatability.csv")["gland: volume_ml"].is_ratio


def test_delay_stays_on_the_original_scale(tmp_path):
    path = write_roi_table(tmp_path / "rois.csv")
    results = pairs.assess(pairs.read_pairs(path, "delay_median_s,ktrans_sd_per_min"))
    assert [result.log for result in results.values()] == [False, True] * 2
