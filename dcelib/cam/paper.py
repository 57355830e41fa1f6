"""CAM-CM as published: Chen 2011, section III.

Where the paper is silent: affinity propagation sees a seeded sample, with the median similarity as its
preference; a given input function takes the place of the plasma corner; rates are sought within `KEP_RANGE`.
"""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations
from math import comb

import numpy as np
from scipy.optimize import minimize_scalar, nnls
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans, affinity_propagation
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture

from dcelib.cam import steps
from dcelib.cam.result import Compartments
from dcelib.errors import Diagnostic, InputError
from dcelib.kinetics import Convolution, basis, convolve

__all__ = ["KEP_RANGE", "find_corners", "unmix"]

KEP_RANGE = (1e-3, 60.0)  # 1/min; eq. 28 asks only for positive rates
EXEMPLAR_SAMPLE_SIZE = 600  # affinity propagation is quadratic in voxels
MIXTURE_SAMPLE_SIZE = 20_000
MAX_SUBSET_COUNT = 20_000  # exhaustive for every J at the paper's 12 to 18 clusters
MIN_VARIANCE = 1e-6  # of the total variance per frame: curves that sum to one have a singular covariance
MIN_CORNER_VOXEL_COUNT = 5


@dataclass(frozen=True)
class _Model:
    """The compartments found for one J, tissues fastest first."""

    corners: np.ndarray  # (J,) clusters, plasma last
    ktrans: np.ndarray
    kep: np.ndarray
    basis: np.ndarray
    description_length: float


def unmix(
    curves: np.ndarray,
    times_s: np.ndarray,
    aif: np.ndarray | None,
    compartments: int | None,
    convolution: Convolution,
    seed: int,
    included: np.ndarray,
    clusters: int | None,
    dropped_frames: int,
) -> Compartments:
    """Unmix (voxels, frames) curves in mM, using the `included` voxels and the frames after those dropped.

    With `aif=None` the plasma corner is the input function, with `compartments=None` MDL chooses J, and with
    `clusters=None` affinity propagation chooses their number. The paper gives no intervals, so they are NaN.
    """
    kept = slice(dropped_frames, None)
    included = included & (curves[:, kept].sum(axis=1) > 0)
    shapes = steps.normalise(curves[included][:, kept])
    memberships = fit_clusters(shapes, clusters, seed)
    sizes = memberships.sum(axis=0)
    centres = memberships.T @ shapes / sizes[:, None]  # eq. 16
    measured = memberships.T @ curves[included] / sizes[:, None]  # eq. 25
    candidates = centres if aif is None else np.vstack([centres, steps.normalise(aif[kept])])
    candidate_curves = measured if aif is None else np.vstack([measured, aif])
    if len(candidates) < (compartments or 2):
        raise InputError(
            f"The curves form {len(centres)} cluster(s), too few for {compartments or 2} compartments. "
            "Set more clusters or fewer compartments, or outline a larger tumour.",
            "clusters",
            "compartments",
        )

    def fit_model(count: int) -> _Model:
        corners = find_corners(candidates, count, keep_last=aif is not None)
        if aif is None:  # plasma is the corner that peaks first; of two that tie, the sharper
            corners = corners[np.lexsort((centres[corners].max(axis=1), -centres[corners].argmax(axis=1)))]
        *tissues, plasma = candidate_curves[corners]
        ktrans, kep = np.transpose([fit_tissue(c, plasma, times_s, convolution, kept) for c in tissues])
        order = np.argsort(-kep)
        fitted = basis(plasma, times_s, kep[order], convolution=convolution)
        length = compute_description_length(centres, fitted[:, kept])
        return _Model(np.append(corners[order], corners[-1]), ktrans[order], kep[order], fitted, length)

    models = {count: fit_model(count) for count in steps.COMPARTMENT_COUNTS if count <= len(candidates)}
    mdl = {count: found.description_length for count, found in models.items()}
    best = models[compartments or min(mdl, key=mdl.__getitem__)]

    local = steps.fit_nonnegative_weights(curves[:, kept], best.basis[:, kept])
    labels = np.full(len(curves), -1)
    labels[included] = memberships.argmax(axis=1)
    all_shapes = np.zeros((len(curves), shapes.shape[1]))
    all_shapes[included] = shapes
    return Compartments(
        ktrans=best.ktrans,
        kep=best.kep,
        ktrans_interval=np.full((len(best.kep), 2), np.nan),
        kep_interval=np.full((len(best.kep), 2), np.nan),
        local=local,
        basis=best.basis,
        corner_curves=candidate_curves[best.corners],
        plasma=best.basis[-1],
        delay_s=0.0,
        blind=aif is None,
        included=included,
        dropped_frames=dropped_frames,
        mdl=mdl,
        hull=steps.project(all_shapes, labels, centres, candidates[best.corners]),
        ktrans_source=("cluster",) * len(best.kep),
        diagnostics=tuple(_diagnose_model(best, sizes, np.diff(times_s).min() / 60)),
    )


def fit_clusters(shapes: np.ndarray, clusters: int | None, seed: int) -> np.ndarray:
    """Each normalised curve's membership of each cluster, (voxels, clusters) (section III-B).

    Affinity propagation (eq. 18-21) starts a mixture of normals that EM refines (eq. 14-17). It cannot be
    told a number of clusters, so k-means makes the start where one is given.
    """
    points = (shapes - shapes.mean(axis=0)) / (np.sqrt(shapes.var(axis=0).mean()) or 1.0)
    sample = points[np.random.default_rng(seed).permutation(len(points))[:MIXTURE_SAMPLE_SIZE]]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # an unconverged start is adequate
        if clusters:
            starts = KMeans(min(clusters, len(sample)), random_state=seed).fit(sample).cluster_centers_
        else:
            starts = _select_exemplars(sample[:EXEMPLAR_SAMPLE_SIZE], seed)
        nearest = cdist(sample, starts).argmin(axis=1)
        groups = [sample[nearest == label] for label in np.unique(nearest)]
        if len(groups) == 1:
            return np.ones((len(points), 1))
        floor = MIN_VARIANCE * np.eye(points.shape[1])
        mixture = GaussianMixture(
            len(groups),
            reg_covar=MIN_VARIANCE,
            init_params="random_from_data",  # the cheapest; all that it sets is given below
            weights_init=[len(group) / len(sample) for group in groups],
            means_init=[group.mean(axis=0) for group in groups],
            precisions_init=[np.linalg.pinv(np.cov(g.T, ddof=0) + floor, hermitian=True) for g in groups],
            random_state=seed,
        )
        memberships = mixture.fit(sample).predict_proba(points)
    return memberships[:, memberships.sum(axis=0) > 0.5]


def _select_exemplars(points: np.ndarray, seed: int) -> np.ndarray:
    # At this damping the paper's 10 steady iterations can end the run before its clusters have emerged.
    similarity = -cdist(points, points, "sqeuclidean")
    chosen, _ = affinity_propagation(similarity, damping=0.9, convergence_iter=40, random_state=seed)
    return points[chosen if len(chosen) else [0]]


def find_corners(centres: np.ndarray, count: int, keep_last: bool = False) -> np.ndarray:
    """The `count` of the (clusters, frames) centres whose hull leaves the least margin to the rest (eq. 23).

    Indices ascend. `keep_last` makes the last centre a corner. Where there are too many subsets to try,
    the centres nearest to being mixtures of the others are ruled out first.
    """
    pool = list(range(len(centres)))
    while comb(len(pool), min(count, len(pool) // 2)) > MAX_SUBSET_COUNT:
        outside = [nnls(centres[[m for m in pool if m != n]].T, centres[n])[1] for n in pool]
        del pool[np.argmin(outside[:-1] if keep_last else outside)]

    # The nearest point of a hull is the foot on its plane if that lies inside, and otherwise on one of its
    # faces. So the margins (eq. 22) of each size of subset follow from those of the size before.
    offsets = centres - centres[:, None]
    grams = offsets @ offsets.transpose(0, 2, 1)  # [o, m, n] is (m - o) . (n - o)
    squares = np.einsum("omm->om", grams)
    rows: dict[tuple[int, ...], int] = {(m,): m for m in pool}
    margins = squares
    for size in range(2, count + 1):
        listed = list(combinations(pool, size))
        subsets = np.array(listed)
        origin, others = subsets[:, :1], subsets[:, 1:]
        edges = grams[origin[..., None], others[:, :, None], others[:, None]]
        projections = grams[origin, others]
        ridge = np.eye(size - 1) * 1e-12 * squares.max()  # for centres that are exact mixtures of others
        coefficients = np.linalg.inv(edges + ridge) @ projections
        inside = (coefficients >= 0).all(axis=1) & (coefficients.sum(axis=1) <= 1)
        faces = [[rows[face] for face in combinations(subset, size - 1)] for subset in listed]
        to_plane = squares[origin[:, 0]] - (coefficients * projections).sum(axis=1)
        margins = np.where(inside, to_plane, margins[faces].min(axis=1))
        rows = {subset: row for row, subset in enumerate(listed)}
    totals = np.sqrt(np.maximum(margins, 0)).sum(axis=1)
    if keep_last:
        totals[subsets[:, -1] != pool[-1]] = np.inf
    return subsets[totals.argmin()]


def fit_tissue(
    curve: np.ndarray,
    plasma: np.ndarray,
    times_s: np.ndarray,
    convolution: Convolution,
    kept: slice = slice(None),
) -> tuple[float, float]:
    """Ktrans and kep in 1/min of one tissue's (frames,) curve, by least squares on `kept` (eq. 26-28)."""

    def solve(log_rates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        responses = convolve(plasma, times_s, np.exp(log_rates), convolution=convolution)[..., kept]
        ktrans = np.maximum(responses @ curve[kept], 0) / (responses**2).sum(axis=-1)
        return ktrans, ((curve[kept] - ktrans[..., None] * responses) ** 2).sum(axis=-1)

    grid = np.linspace(np.log(KEP_RANGE[0]), np.log(KEP_RANGE[1]), 60)
    nearest = solve(grid)[1].argmin()
    bracket = grid[np.clip([nearest - 1, nearest + 1], 0, len(grid) - 1)]
    log_rate = minimize_scalar(lambda x: solve(x)[1], bounds=bracket).x
    return float(solve(log_rate)[0]), float(np.exp(log_rate))


def compute_description_length(centres: np.ndarray, compartment_curves: np.ndarray) -> float:
    """MDL (eq. 24, appendix B) of normalised (clusters, frames) centres as sums of (J, frames) curves."""
    fitted = steps.fit_nonnegative_weights(centres, compartment_curves) @ compartment_curves
    variance = max(np.mean((centres - fitted) ** 2), np.finfo(float).tiny)
    parameters = 5 + len(compartment_curves) * (len(centres) + 1)
    return float(fitted.size * (np.log(2 * np.pi * variance) + 1) + parameters * np.log(fitted.size)) / 2


def _diagnose_model(model: _Model, sizes: np.ndarray, frame_min: float) -> Iterator[Diagnostic]:
    for number, kep in enumerate(model.kep, 1):
        if steps.is_at_limit(kep, KEP_RANGE):
            message = (
                f"Compartment {number}'s kep ended at the limit of the search ({kep:.2g}/min), "
                "so neither it nor its Ktrans is a measurement."
            )
            yield Diagnostic("cam_rate_at_limit", message, ("method",))
        elif kep * frame_min > 2:  # under a seventh of the tracer is left one frame later
            message = (
                f"Compartment {number} washes out within a frame (kep {kep:.2g}/min), "
                "so it may be plasma counted twice."
            )
            yield Diagnostic("cam_rate_unresolved", message, ("method",))
    for number, corner in enumerate(model.corners, 1):
        if corner < len(sizes) and sizes[corner] < MIN_CORNER_VOXEL_COUNT:
            name = "plasma corner" if number == len(model.corners) else f"corner of compartment {number}"
            message = (
                f"The {name} rests on {sizes[corner]:.0f} voxel(s) and may be noise. "
                "The robust method does not depend on single clusters."
            )
            yield Diagnostic("cam_small_corner", message, ("method",))
