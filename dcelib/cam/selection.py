"""The best model for each number of compartments J, and the choice among them."""

from dataclasses import dataclass, replace

import numpy as np

from dcelib.cam import facets, steps, subspace
from dcelib.cam.input_model import RATE_RANGE
from dcelib.cam.noise import compute_norms, compute_spectrum
from dcelib.cam.sample import VoxelSample

__all__ = ["Model", "fit_rates", "select_model"]

EVALUATED_VOXEL_COUNT = 5000  # voxels that evaluate a fit or a facet
INITIAL_RATE_RANGE = (3.0, 0.1)  # 1/min: the usual rates of tumours
MIN_VOXELS_PER_COMPARTMENT = 5
# The constants below were chosen on simulated tumours and scans.
REQUIRED_GAIN = 2.5  # another compartment must reduce the unexplained variance by this factor
# Closer rates are one tissue and its derivative. Resampling after motion splits a tissue in two this way,
# so a third tissue must be further from the others.
MIN_RATE_RATIO, MIN_THIRD_RATE_RATIO = 1.5, 2.2
MIN_TISSUE_FRACTION, TISSUE_QUANTILE = 0.35, 0.98  # of the tissue signal, in a real tissue's richest voxels
CHANCE_PATTERN, CHANCE_TOLERANCE = 1.2, 0.3  # in units of the least detectable variance
MIN_TOLERANCE = 0.02  # in noise variances; the AR(1) model is not exact
MODEL_VARIANCE = 1e-6  # of the signal's: errors of the basis, which show only in very clean data
MIN_WEIGHT_ERROR, WEIGHT_QUANTILE = 0.01, 0.95  # of a compartment's high weights: the effect of those errors
# Negative weights in SDs: their mean square by chance (0.5 if every voxel lies on a facet), and their limit.
CHANCE_NEGATIVITY, MAX_DEFICIT = 0.75, 8
PATTERN_NEGATIVITY = 0.1  # the negativity that a residual pattern causes, over its variance
NEGLIGIBLE_SHAPE_SD, UNRELIABLE_SHAPE_SD = 0.003, 0.05  # of the input function, relative
MAX_USUAL_VP, VP_QUANTILE = 0.1, 0.9  # few tumours exceed it at this quantile of their voxels
FACET_SD = 0.03  # the error of a well-supported facet's log rate on a whole simulated scan
# A facet on a sharp edge has this fraction of the voxels, at most this SD of its log rate, and lies within
# this many SDs of the input function's rate.
MIN_FACET_SUPPORT, MAX_FACET_ERROR, MAX_FACET_Z = 0.08, 0.07, 4
REFIT_RATE_SD = 0.5  # of a log rate; it holds a tissue that local means hardly show


@dataclass(frozen=True)
class Model:
    """A fit and what it leaves unexplained, in noise variances."""

    space: subspace.Subspace
    patterns: np.ndarray  # the variance of each direction that the voxels' residuals share
    negativity: float  # how far the voxels lie outside the simplex
    tolerance: float  # what either can reach by chance
    excess_plasma: float  # the log of the highest plasma volumes over MAX_USUAL_VP, or zero
    facets: tuple[facets.Facet, ...] = ()

    @property
    def input_misfit(self) -> float:
        """How far plasma may imitate a tissue: by a change of the input's shape, or by an unusual volume."""
        return float(np.log1p(self.space.shape_sd / NEGLIGIBLE_SHAPE_SD) + 2 * self.excess_plasma)

    def compute_misfit(self, tolerance: float) -> float:
        """Return the log determinant of the residuals' shared covariance, relative to `tolerance`."""
        return float(np.log1p(self.patterns / tolerance).sum())


def select_model(
    sample: VoxelSample, count: int | None, models: dict[int, Model]
) -> tuple[Model, dict[int, float]]:
    """Return the model with `count` compartments, or else the best, and each J's description length.

    What a model leaves unexplained on a real tumour does not average out over voxels. So the length is that
    of the shared patterns in the residuals, and does not grow with the number of voxels. `models` caches
    the fit of each J.
    """

    def fit_model(order: int) -> Model:
        if order not in models:
            models[order] = fit_rates(sample, np.geomspace(*INITIAL_RATE_RANGE, 2 * order - 1)[1::2])
        return models[order]

    voxel_count, dims = sample.scaled.shape
    # Blind, a compartment shows only as a direction. An input function can reveal one more in the mean.
    max_count = sample.rank + (sample.aif is not None)
    max_order = max(min(dims // 2, voxel_count // MIN_VOXELS_PER_COMPARTMENT), 2)
    orders = [order for order in steps.COMPARTMENT_COUNTS if order == count or order <= max_order]
    previous, penalty = fit_model(2), np.log(REQUIRED_GAIN)
    lengths = {2: previous.compute_misfit(previous.tolerance) + 2 * penalty}
    for order, lower in zip(orders[1:], orders):
        gain = 0.0
        # A J that cannot win, or that follows one which did not, is not fitted.
        max_gain = previous.compute_misfit(previous.tolerance) + previous.input_misfit
        can_win = max_gain > penalty and order <= max_count and lengths[lower] == min(lengths.values())
        if can_win and has_distinct_tissues(sample, model := fit_model(order)):
            gain, previous = _compute_gain(previous, model), model
        lengths[order] = lengths[lower] + penalty * (order - lower) - gain
    lengths = {order: float(dims / 2 * length) for order, length in lengths.items()}
    return _apply_facets(sample, fit_model(count or min(lengths, key=lengths.__getitem__))), lengths


def fit_rates(sample: VoxelSample, rates: np.ndarray, rate_sd: np.ndarray | None = None) -> Model:
    """Fit a subspace from `rates`, whose logs have the prior SD `rate_sd`. Blind, they stay as they are."""
    if sample.aif is None:
        arguments = sample.signal, sample.rank, sample.sampling, rates, sample.baseline_count
        return evaluate_fit(sample, subspace.fit_blind_subspace(*arguments))

    def fit(rows: np.ndarray, shape_sd: float, delay_s: float | None, nonnegative: bool) -> Model:
        arguments = rows, sample.input_model, rates, delay_s, rate_sd, shape_sd
        return evaluate_fit(sample, subspace.fit_subspace(*arguments, sample.min_shape_sd, nonnegative))

    signal, delay_s = sample.signal[: sample.rank], sample.initial_delay_s
    shape_sd = sample.min_shape_sd * (sample.min_shape_sd > UNRELIABLE_SHAPE_SD)
    free = fit(signal, shape_sd, delay_s, nonnegative=False)
    if sample.sampling.is_slow and delay_s is not None:
        # An error of the input between frames can pass for a delay, so the usual delay is tried too.
        other = fit(signal, shape_sd, subspace.DELAY_PRIOR_S[0], nonnegative=False)
        if other.space.cost < free.space.cost:
            free, delay_s = other, subspace.DELAY_PRIOR_S[0]
    # A negative amount of tissue stands in for something else.
    if free.negativity > free.tolerance + PATTERN_NEGATIVITY * free.patterns[0]:
        model = fit(sample.centres, free.space.shape_sd, delay_s, nonnegative=True)
        if model.negativity + model.patterns[0] < free.negativity + free.patterns[0]:
            # The constraints are one-sided, so they do not narrow the errors as equalities would.
            space = replace(free.space, rates=model.space.rates, basis=model.space.basis)
            space = replace(space, delay_s=model.space.delay_s, shape_sd=model.space.shape_sd)
            return replace(model, space=space)
    return free


def refit_rates(local_means: VoxelSample, model: Model) -> Model:
    """Return `model` with the rates of `local_means`, unless those leave the input's shape in doubt too.

    The means share their noise, so the errors remain those of the voxels' own fit.
    """
    rates = model.space.rates
    if len(rates) < 2:
        return model
    space = fit_rates(local_means, rates, np.full(len(rates), REFIT_RATE_SD)).space
    if model.facets and space.shape_sd > subspace.USUAL_SHAPE_SD:
        return model
    space = replace(space, rate_errors=model.space.rate_errors, basis_errors=model.space.basis_errors)
    return replace(model, space=space, facets=())


def evaluate_fit(sample: VoxelSample, space: subspace.Subspace) -> Model:
    """Measure what `space` leaves unexplained."""
    rows = space.basis @ sample.sampling.whitener
    complement = np.linalg.qr(rows.T, "complete")[0][:, min(len(rows), rows.shape[1] - 1) :]
    values = np.linalg.eigvalsh(complement.T @ sample.gram @ complement)[::-1]
    patterns, ratio = compute_spectrum(values, min(len(sample.scaled), EVALUATED_VOXEL_COUNT), True)
    detectable = np.sqrt(ratio)  # the least variance that separates from the noise's eigenvalues
    patterns = np.maximum(patterns - CHANCE_PATTERN * detectable, 0)
    tolerance = MIN_TOLERANCE + CHANCE_TOLERANCE * detectable + min(MODEL_VARIANCE * sample.spectrum[0][0], 1)
    if sample.aif is None:
        # A free plasma curve absorbs part of any pattern, so only the strongest counts. The rates are
        # not yet known, and so neither is the simplex.
        return Model(space, patterns[:1], 0.0, tolerance, 0.0)
    weights = sample.fit_weights(space, EVALUATED_VOXEL_COUNT)
    min_errors = MIN_WEIGHT_ERROR * np.abs(np.quantile(weights.values, WEIGHT_QUANTILE, axis=0))
    deficits = np.clip(weights.values / np.maximum(weights.errors, min_errors), -MAX_DEFICIT, 0)
    negativity = np.maximum((deficits**2).mean(axis=0) - CHANCE_NEGATIVITY, 0).sum()
    excess_plasma = 0.0
    # Where the first pass falls between the frames, plasma resembles fast tissue.
    if sample.sampling.is_slow and sample.sampling.convolution == "continuous":
        excess_plasma = np.log(max(np.quantile(weights.values[:, -1], VP_QUANTILE) / MAX_USUAL_VP, 1))
    return Model(space, patterns, negativity, tolerance, excess_plasma)


def has_distinct_tissues(sample: VoxelSample, model: Model) -> bool:
    """Test whether the tissues differ from each other and from plasma, and each is large in some voxels."""
    if sample.aif is None:  # the rates are not yet known
        return True
    rates, rows = model.space.rates, model.space.basis @ sample.sampling.whitener
    weights = steps.fit_nonnegative_weights(sample.scaled[: steps.SUBSAMPLE_SIZE], rows)
    parts = weights[:, :-1] * compute_norms(rows[:-1])
    fractions = parts / (parts.sum(axis=1, keepdims=True) + 1e-12)
    is_large = np.quantile(fractions, TISSUE_QUANTILE, axis=0) > MIN_TISSUE_FRACTION
    min_ratio = MIN_RATE_RATIO if len(rates) < 3 else MIN_THIRD_RATE_RATIO
    is_plasma = rates[0] > 1 and steps.is_at_limit(rates[0], RATE_RANGE)
    return bool(is_large.all() and (rates[:-1] > min_ratio * rates[1:]).all() and not is_plasma)


def _compute_gain(smaller: Model, larger: Model) -> float:
    """Return the log of the factor by which `larger` leaves less unexplained."""
    # A pattern that neither model explains, such as motion, makes lesser gains meaningless.
    tolerance = larger.tolerance + min(larger.patterns[0], smaller.patterns[0])
    gain = smaller.compute_misfit(tolerance) - larger.compute_misfit(tolerance)
    # A tissue that plasma had to imitate is real too.
    return gain + max(smaller.input_misfit - larger.input_misfit, 0)


def _apply_facets(sample: VoxelSample, model: Model) -> Model:
    """Take the rates from the facets if blind, and partly from them if the input's shape is unreliable."""
    space = model.space
    is_unreliable = space.shape_sd > subspace.USUAL_SHAPE_SD or sample.min_shape_sd > UNRELIABLE_SHAPE_SD
    if sample.aif is not None and (len(space.rates) < 2 or not is_unreliable or sample.sampling.is_slow):
        return model
    weights = sample.fit_weights(space, EVALUATED_VOXEL_COUNT)
    # Part of a shared misfit scatters the voxels across the facets, as noise does.
    weights = replace(weights, level=weights.level * (1 + model.patterns[0]) ** 0.25)
    size = compute_norms(sample.noise.white[:EVALUATED_VOXEL_COUNT])
    cloud = facets.Cloud(weights, size, space.rates, sample.sampling)
    found = facets.estimate_facets(cloud, space.basis)
    if sample.aif is not None:
        found = tuple(map(_average_rates, found, space.rates, np.linalg.norm(space.rate_errors, axis=0)))
        if not any(facet.response.any() for facet in found):
            return model
        # The averaged rates bring their own errors, so the basis keeps only those at fixed rates.
        axes = np.linalg.qr(space.rate_errors)[0]
        errors = space.basis_errors - np.tensordot(axes @ axes.T, space.basis_errors, 1)
        space = replace(space, basis_errors=errors)
    return replace(
        model, space=facets.move_subspace(cloud, space, found, sample.sampling.whitener), facets=found
    )


def _average_rates(facet: facets.Facet, rate: float, rate_sd: float) -> facets.Facet:
    """Average a facet's rate with the input function's, by their precisions. A weak facet has no weight."""
    difference, facet_sd = np.log(facet.rate / rate), np.hypot(facet.error, FACET_SD)
    is_sharp = facet.support > MIN_FACET_SUPPORT and facet.error < MAX_FACET_ERROR
    is_usable = is_sharp and abs(difference) < MAX_FACET_Z * np.hypot(facet_sd, rate_sd)
    # A difference beyond the rate's SD shows that this SD was too small.
    variance = max(rate_sd**2, difference**2 * is_usable)
    weight = is_usable * variance / (variance + facet_sd**2)
    error = np.hypot(np.sqrt((1 - weight) * variance), weight * difference / MAX_FACET_Z)
    return facets.Facet(rate * np.exp(weight * difference), error, weight * facet.response, facet.support)
