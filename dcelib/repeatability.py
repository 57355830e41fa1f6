"""Test-retest statistics of one quantity, measured twice in each subject (Lin Table 1)."""

from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal, NamedTuple, get_args

import numpy as np
import scipy  # loads scipy.stats on first use, which a cohort never reaches
from numpy.typing import ArrayLike

from dcelib.errors import InputError

__all__ = ["Estimate", "HypothesisTest", "Repeatability", "Scale", "Threshold", "repeatability"]

MIN_PAIR_COUNT = 3
ALPHA = 0.05
TAILS = np.array([ALPHA / 2, 1 - ALPHA / 2])
Z = NormalDist().inv_cdf(TAILS[1])

Scale = Literal["auto", "original", "log", "kendall"]


class Estimate(NamedTuple):
    """A value with its 95% confidence interval."""

    value: float
    low: float
    high: float


class HypothesisTest(NamedTuple):
    """A test statistic and its p-value."""

    statistic: float
    p: float


@dataclass(frozen=True)
class Threshold:
    """A repeatability coefficient: a difference in the quantity's unit, or a ratio such as 1.2."""

    size: float
    is_ratio: bool = False

    def compute_band(self, baseline: float) -> tuple[float, float]:
        """Where 95% of repeat scans of an unchanged subject fall."""
        if self.is_ratio:
            return baseline / self.size, baseline * self.size
        return baseline - self.size, baseline + self.size

    def is_exceeded(self, baseline: float, value: float) -> bool:
        low, high = self.compute_band(baseline)
        return not low <= value <= high


@dataclass(frozen=True)
class Repeatability:
    """Differences are second minus first. With `log`, those marked * are ratios: 1.1 is 10% more."""

    first: np.ndarray  # (subjects,) the complete pairs, as given
    second: np.ndarray
    log: bool  # analysed as logarithms
    kendall: HypothesisTest  # |difference| against the pair's mean, always on the original scale
    shapiro: HypothesisTest  # normality of the differences
    wilcoxon: HypothesisTest  # a shift between the scans
    mean_difference: Estimate  # *
    lower_limit: Estimate  # * of agreement (Bland and Altman)
    upper_limit: Estimate  # *
    rms_difference: Estimate  # *
    within_sd: Estimate  # *
    coefficient: Estimate  # * 2.77 within-subject SDs
    within_cv: Estimate  # a fraction
    between_within_ratio: Estimate  # of the one-way ANOVA's mean squares
    scan_variance_ratio: Estimate  # the second scans' variance over the first's
    icc: Estimate  # ICC(1,1)

    @property
    def threshold(self) -> Threshold:
        return Threshold(self.coefficient.value, self.log)


def qualify_quantity(roi: str, quantity: str) -> str:
    """Return the name of one ROI's quantity, in tables and thresholds that cover several ROIs."""
    return f"{roi}: {quantity}"


def repeatability(first: ArrayLike, second: ArrayLike, scale: Scale = "auto") -> Repeatability:
    """Compute the test-retest statistics of one quantity.

    Parameters
    ----------
    first, second : array_like, (subjects,)
        The two scans' values. Pairs that hold a NaN are left out.
    scale : {"auto", "original", "log", "kendall"}
        "auto" takes logarithms where all values are positive. "kendall", Lin's rule, takes them only if
        Kendall's test also finds that the error grows with the value.

    Returns
    -------
    Repeatability
        Each statistic with its 95% interval, in the quantity's unit or as a ratio.

    Examples
    --------
    >>> result = repeatability([0.10, 0.21, 0.39], [0.11, 0.20, 0.41])
    >>> result.log, f"{result.within_cv.value:.1%}"
    (True, '4.8%')
    """
    pairs = _select_complete_pairs(first, second, scale)
    errors, levels = _round_for_ranking(abs(pairs[1] - pairs[0])), _round_for_ranking(pairs.mean(axis=0))
    kendall = HypothesisTest(*scipy.stats.kendalltau(errors, levels))
    error_grows = kendall.statistic > 0 and kendall.p < ALPHA
    log = bool(scale != "original" and pairs.min() > 0 and (scale != "kendall" or error_grows))
    values = np.log(pairs) if log else pairs
    n, differences, means = pairs.shape[1], values[1] - values[0], values.mean(axis=0)

    def pack_estimate(value: float, limits: np.ndarray) -> np.ndarray:
        return np.array([value, *np.sort(limits)])

    def to_scale(numbers: np.ndarray) -> Estimate:
        return Estimate(*(np.exp(numbers) if log else numbers))

    bias, difference_sd = differences.mean(), differences.std(ddof=1)
    error = difference_sd / np.sqrt(n)
    # A limit of agreement is a normal quantile, whose exact interval comes from the non-central t.
    half_width = pack_estimate(Z * difference_sd, error * scipy.stats.nct.ppf(TAILS, n - 1, Z * np.sqrt(n)))
    within = np.sqrt(np.mean(differences**2) / 2) * pack_estimate(
        1, np.sqrt(n / scipy.stats.chi2.ppf(TAILS, n))
    )
    ratio = 2 * means.var(ddof=1) / within[0] ** 2 * pack_estimate(1, 1 / scipy.stats.f.ppf(TAILS, n - 1, n))
    return Repeatability(
        first=pairs[0],
        second=pairs[1],
        log=log,
        kendall=kendall,
        shapiro=HypothesisTest(*scipy.stats.shapiro(differences / difference_sd))
        if difference_sd
        else HypothesisTest(np.nan, np.nan),
        wilcoxon=HypothesisTest(*scipy.stats.wilcoxon(_round_for_ranking(differences))),
        mean_difference=to_scale(pack_estimate(bias, bias + error * scipy.stats.t.ppf(TAILS, n - 1))),
        lower_limit=to_scale(pack_estimate(bias - half_width[0], bias - half_width[1:])),
        upper_limit=to_scale(bias + half_width),
        rms_difference=to_scale(np.sqrt(2) * within),
        within_sd=to_scale(within),
        coefficient=to_scale(Z * np.sqrt(2) * within),
        within_cv=Estimate(*np.sqrt(np.expm1(within**2))) if log else _compute_within_cv(within, means),
        between_within_ratio=Estimate(*ratio),
        scan_variance_ratio=_compute_variance_ratio(values),
        icc=Estimate(*((ratio - 1) / (ratio + 1))),
    )


def _select_complete_pairs(first: ArrayLike, second: ArrayLike, scale: str) -> np.ndarray:
    if scale not in get_args(Scale):
        raise InputError(f"scale must be auto, original, log or kendall; got {scale!r}.")
    if np.ndim(first) != 1 or np.shape(first) != np.shape(second):
        raise InputError("Each scan needs one value for each subject, in the same order.")
    pairs = np.array([first, second], float)
    pairs = pairs[:, np.isfinite(pairs).all(axis=0)]
    if pairs.shape[1] < MIN_PAIR_COUNT:
        raise InputError(f"{MIN_PAIR_COUNT} subjects need both scans, but only {pairs.shape[1]} have them.")
    if np.array_equal(*pairs):
        raise InputError("Every subject's two values are identical. Was the same scan given twice?")
    if scale == "log" and pairs.min() <= 0:
        raise InputError(f"The log scale needs positive values, but one is {pairs.min():g}. Use auto.")
    return pairs


def _round_for_ranking(values: np.ndarray) -> np.ndarray:
    """Without the rounding error that would break ties in a rank test: 0.3 - 0.2 is not 0.2 - 0.1."""
    return np.round(values / (abs(values).max() or 1), 10)


def _compute_within_cv(within: np.ndarray, means: np.ndarray) -> Estimate:
    """The within-subject SD over the grand mean. The two's uncertainties add in quadrature, as logarithms."""
    if means.min() < 0:  # a CV has no meaning for a signed quantity
        return Estimate(np.nan, np.nan, np.nan)
    of_mean = scipy.stats.t.ppf(TAILS[1], len(means) - 1) * scipy.stats.sem(means) / means.mean()
    spans = np.hypot(np.log(within / within[0]), of_mean) * [0, -1, 1]
    return Estimate(*(within[0] / means.mean() * np.exp(spans)))


def _compute_variance_ratio(values: np.ndarray) -> Estimate:
    """With Pitman's interval, since the F distribution would take the two scans as independent."""
    (first, covariance), (_, second) = np.cov(values)
    if not first * second:
        return Estimate(np.nan, np.nan, np.nan)
    dof = values.shape[1] - 2
    k = 1 + 2 * max(1 - covariance**2 / (first * second), 0) * scipy.stats.t.ppf(TAILS[1], dof) ** 2 / dof
    factor = k + np.sqrt(k**2 - 1)
    return Estimate(*(second / first * np.array([1, 1 / factor, factor])))
