import numpy as np
import pandas as pd
import pytest

from dcelib.comparison import chen_study as study
from dcelib.errors import InputError
from dcelib.phantoms.chen import SCENARIOS


@pytest.fixture(scope="module")
def runs():
    """Two made-up replicates of every setting: 10% and 30% too high, and twice that for the peers."""
    rows = [
        [scenario, snr, method, *np.ravel(SCENARIOS[scenario]) * (1 + size * error)]
        for scenario in SCENARIOS
        for snr in (20, 15, 10)
        for method, size in [("cam_cm", 1), ("classic_cm", 2), ("iqml", 2)]
        for error in (0.1, 0.3)
    ]
    return pd.DataFrame(rows, columns=[*study.SETTING, "method", *study.PARAMETERS])


@pytest.fixture(scope="module")
def table(runs):
    return study.beside_paper(runs, list(study.METHODS), "table1")


def test_summaries_match_expected_values(runs, table):
    np.testing.assert_allclose(study.relative_rmse(table).loc["cam_cm", "here"], np.sqrt(0.2**2 + 0.02))
    np.testing.assert_allclose(study.median_error(runs).loc["iqml"], 0.4)
    np.testing.assert_allclose(study.bias_reductions(table).query("source == 'here'").reduction, 0.5)


def test_published_table_matches_quoted_reductions(table):
    reductions = study.bias_reductions(table).query("source == 'paper'")
    ranges = reductions.groupby(["peer", "parameter"]).reduction.agg(least="min", most="max")
    quoted = study.published("reductions").set_index(["peer", "parameter"])
    # The one exception is the paper's: for this entry its text repeats the range of the slow Ktrans.
    assert (ranges - quoted).drop(("iqml", "kep_slow")).abs().max(axis=None) < 0.02
    assert len(reductions) == 12 * 4 * 2


def test_only_settings_that_were_run_are_compared(runs):
    table = study.beside_paper(runs.query("scenario == 2 and snr_db == 10"), ["classic_cm"], "table2")
    paper = table.query("source == 'paper'").set_index("parameter")
    assert paper["mean"].to_dict() == dict(zip(study.PARAMETERS, [0.134, 0.049, 1.708, 0.253]))
    assert paper.truth.to_dict() == dict(zip(study.PARAMETERS, [0.05, 0.03, 1.2, 0.1]))


def test_job_seeds_are_unique():
    jobs = study.jobs([1, 2, 3, 4], [20, 15, 10], 50, seed=0)
    assert len({seed for *_, seed in jobs}) == 600
    assert sum(job[:2] == (3, 15) for job in jobs) == 50
    with pytest.raises(InputError, match="at least 2 replicates"):
        study.jobs([1], [20], 1, seed=0)
