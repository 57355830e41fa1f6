from itertools import combinations, product

import numpy as np
import pytest
from scipy import stats

from dcelib.errors import InputError
from dcelib.figures.agreement import bland_altman
from dcelib.repeatability import Threshold, repeatability

# Peak expiratory flow (l/min) from Bland and Altman, Lancet 1:307 (1986).
MINI = [512, 430, 520, 428, 500, 600, 364, 380, 658, 445, 432, 626, 260, 477, 259, 350, 451]
MINI_AGAIN = [525, 415, 508, 444, 500, 625, 460, 390, 642, 432, 420, 605, 227, 467, 268, 370, 443]
WRIGHT = [494, 395, 516, 434, 476, 557, 413, 442, 650, 433, 417, 656, 267, 478, 178, 423, 427]


def test_bland_and_altmans_example():
    between_meters = repeatability(MINI, WRIGHT, "original")
    assert between_meters.mean_difference.value == pytest.approx(-2.1, abs=0.05)
    assert between_meters.lower_limit.value == pytest.approx(-2.1 - 1.96 * 38.8, abs=0.1)
    assert between_meters.upper_limit.value == pytest.approx(-2.1 + 1.96 * 38.8, abs=0.1)


def test_agrees_with_pingouin():
    """The values are those of pingouin 0.7.0's intraclass_corr and paired ttest."""
    result = repeatability(MINI, MINI_AGAIN, "original")
    assert result.icc == pytest.approx((0.96849628, 0.91725341, 0.98837767))
    assert result.between_within_ratio.value == pytest.approx(62.48455931)
    assert result.mean_difference[1:] == pytest.approx((-11.96241915, 17.72712503))


def test_statistics_match_a_worked_example():
    # Differences 2, -1, 3, -4: their squares sum to 30. The means are 11, 19.5, 31.5 and 38.
    result = repeatability([10, 20, 30, 40], [12, 19, 33, 36], "original")
    assert result.rms_difference.value == pytest.approx(7.5**0.5)
    assert result.within_sd.value == pytest.approx(3.75**0.5)
    assert result.coefficient.value == pytest.approx(2.77 * 3.75**0.5, rel=1e-3)
    assert result.within_cv.value == pytest.approx(3.75**0.5 / 25)
    assert result.between_within_ratio.value == pytest.approx(2 * 437.5 / 3 / 3.75)
    assert result.scan_variance_ratio.value == pytest.approx(390 / 500)


def test_rank_tests_agree_with_counting():
    first, second = np.random.default_rng(0).normal(10, 1, (2, 8))
    result, difference = repeatability(first, second, "original"), second - first
    ranks = abs(difference).argsort().argsort() + 1
    smaller = min(ranks[difference > 0].sum(), ranks[difference < 0].sum())
    share = np.mean([ranks @ signs <= smaller for signs in product([0, 1], repeat=8)])
    assert result.wilcoxon == pytest.approx((smaller, 2 * share))
    points = np.column_stack([abs(difference), first + second])
    assert result.kendall.statistic == pytest.approx(
        np.mean([np.sign(a - b).prod() for a, b in combinations(points, 2)])
    )


def test_results_do_not_depend_on_the_unit():
    first, second = np.array([[1, 2, 3, 4, 5, 6, 7], [2, 3, 2, 6, 4, 9, 8]])
    unscaled, small = repeatability(first, second), repeatability(first / 1e4, second / 1e4)
    for name in ("wilcoxon", "kendall", "shapiro", "icc", "within_cv"):
        assert getattr(small, name) == pytest.approx(getattr(unscaled, name))


def test_variance_ratios_interval_ends_where_pitmans_test_rejects():
    first, second = np.array([MINI, MINI_AGAIN])
    for end in repeatability(first, second, "original").scan_variance_ratio[1:]:
        scaled = second / np.sqrt(end)
        assert stats.pearsonr(scaled + first, scaled - first).pvalue == pytest.approx(0.05)


def test_intervals_cover_the_truth_with_eight_subjects():
    rng, half_width = np.random.default_rng(1), 1.96 * np.sqrt(2)
    truth = {
        "mean_difference": 0,
        "lower_limit": -half_width,
        "upper_limit": half_width,
        "coefficient": half_width,
        "within_cv": 1 / 20,
        "between_within_ratio": 19,
        "scan_variance_ratio": 1,
        "icc": 0.9,
    }
    results = [repeatability(*rng.normal(rng.normal(20, 3, 8), 1, (2, 8)), "original") for _ in range(300)]
    for name, value in truth.items():
        covered = np.mean([getattr(r, name).low <= value <= getattr(r, name).high for r in results])
        assert 0.91 < covered < 0.99, name


def test_proportional_error_is_analysed_as_ratios():
    rng = np.random.default_rng(2)
    sizes = rng.lognormal(0, 1, 2000)
    first, second, third = sizes * rng.lognormal(0, 0.1, (3, 2000))
    result = repeatability(first, second)
    assert result.log
    assert result.within_cv.value == pytest.approx(0.1, rel=0.05)
    assert np.mean(list(map(result.threshold.is_exceeded, first, third))) == pytest.approx(0.05, abs=0.015)
    assert repeatability(first, second, "kendall").log
    additive = 10 + sizes + rng.normal(0, 0.1, (2, 2000))
    assert repeatability(*additive).log
    assert not repeatability(*additive, "kendall").log
    assert not repeatability(first - 1, second - 1).log


def test_ratio_threshold_is_symmetric_in_logarithms():
    threshold = Threshold(1.25, is_ratio=True)
    assert [threshold.is_exceeded(1, value) for value in (0.79, 0.81, 1.24, 1.26)] == [
        True,
        False,
        False,
        True,
    ]


def test_incomplete_pairs_are_left_out():
    assert repeatability([*MINI, 5], [*MINI_AGAIN, np.nan]).icc == repeatability(MINI, MINI_AGAIN).icc


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2, 3], [1, 2]), "one value for each"),
        (([1, 2, 3], [2, 3, np.nan]), "only 2"),
        (([1, 2, 3], [1, 2, 3]), "identical"),
        (([0, 2, 3], [1, 2, 4], "log"), "positive"),
        (([1, 2, 3], [1, 2, 4], "linear"), "auto, original, log or kendall"),
    ],
)
def test_unusable_input_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        repeatability(*arguments)


def test_bland_altman_panels_of_ratios_share_their_range():
    first = np.array([1.0, 2, 3, 4])
    results = {
        str(error): repeatability(first, first * (1 + error * np.r_[1, -1, 1, -1])) for error in (0.01, 0.3)
    }
    layout = bland_altman(results).layout
    assert layout.yaxis.range == layout.yaxis2.range and layout.yaxis.range[1] > np.log10(1.3)
