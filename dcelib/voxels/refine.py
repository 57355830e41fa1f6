"""The local half of a fit: variable projection (Golub and Pereyra 1973) from the grid's peaks.

At any position the best amplitudes follow exactly, so damped Gauss-Newton steps move only the position.
Here each lane is a sample of one voxel's curve. A symmetric matrix is the tuple of its lower triangle.
The helpers share the kernel's file because Numba's cache would not notice changes to them elsewhere.
"""

# Numba joins tuples with + alone.
# ruff: noqa: RUF005

from typing import Any

import numpy as np

from dcelib._utils.parallel import helper, kernel
from dcelib.voxels.simd import LANES, fill, load, store, total

TOLERANCE = 1e-4  # stop when a step predicts less than this fraction of the residual
PRECISION = 1e-12  # of a sum of squares, as a fraction of the curve's, with float32 samples
LAST_STEP = 3e-3  # a short step that predicts less than this share needs no checking
MAX_STEPS = 60
MAX_STEP = 6.0  # table indices
START_MARGIN = 0.06  # a lower peak is tried if its residual is within this fraction of the highest peak's


@kernel
def refine_estimates(
    samples: np.ndarray,
    weights: np.ndarray,
    energies: np.ndarray,
    problem: tuple,
    positions: np.ndarray,
    starts: np.ndarray,
    work: np.ndarray,
    out: np.ndarray,
) -> None:
    """Fill each voxel's row of `out` with its estimate, its residual and, if there is room, J'J.

    `weights` are 0 or 1, in one row for all voxels or a row each. `energies` are the curves' sums of
    squares, of which `samples` may hold only a part. `problem` is the two tables, the polygon's corners,
    the position's limits, and how much later (in table indices) a twin minimum may lie.
    """
    limits, twin_offset = problem[3:]
    width = samples.shape[1]
    for voxel in range(len(samples)):
        inside = fill(0)
        for at in range(0, width, LANES):
            y = load(samples, voxel * width + at)
            inside += y * y
        energy = energies[voxel]
        data = samples, weights, voxel, energy, max(energy - total(inside), 0.0)
        out[voxel, 5], highest = np.inf, starts[0, 2, voxel]
        for rank in range(len(starts) + 1):
            if rank < len(starts):
                # What refining gained on the highest peak shows how far the grid can understate another.
                margin = START_MARGIN * (energy - highest) + 2 * (energy - highest - out[voxel, 5])
                if rank and not highest - starts[rank, 2, voxel] < margin:
                    continue
                node = int(starts[rank, 0, voxel])
                start = positions[node, 0] + starts[rank, 1, voxel], positions[node, 1], positions[node, 2]
            # A little plasma that arrives later looks like none that arrives sooner: too close for the grid.
            elif limits[1] and out[voxel, 0] + out[voxel, 1] > 0:
                dominant = out[voxel, 2] if out[voxel, 0] > out[voxel, 1] else out[voxel, 3]
                start = limits[0], np.float64(dominant), out[voxel, 4] + twin_offset
            elif twin_offset and out[voxel, 0] > 0 and out[voxel, 1] == 0:
                start = np.float64(out[voxel, 2]), 0.0, out[voxel, 4] + twin_offset
            else:
                continue
            _minimise_residual(data, problem, _clip_position(start, limits), work, out)


@helper
def _minimise_residual(data: tuple, problem: tuple, trial: tuple, work: np.ndarray, out: np.ndarray) -> None:
    """Descend from `trial`, and write to the voxel's row of `out` whatever improves on it."""
    (samples, weights, voxel, energy, outside), (first, second, corners, limits, _) = data, problem
    current, residual, predicted_gain, damping, length, is_converged = trial, np.inf, 0.0, 0.0, 0.0, False
    slope, curvature = (0.0, 0.0, 0.0), (0.0, 0.0, 0.0, 0.0, 0.0, 0.0)
    information = slope + curvature + curvature  # 15 zeros
    last_face = 0
    for _ in range(MAX_STEPS):
        gram, products = _evaluate_curves(samples, weights, voxel, first, second, limits, trial, work)
        a, b, inverse, face = _solve_amplitudes(gram, products, corners)
        if is_converged and face == last_face:
            _store_if_better(out, voxel, (a, b) + trial + (residual - predicted_gain,) + information)
            return
        misfit, gradients, cross, own = _linearise_fit(samples, voxel, a, b, limits, work)
        misfit, information = misfit + outside, gram + cross + own
        _store_if_better(out, voxel, (a, b) + trial + (misfit,) + information)
        if (
            residual - misfit < 0.3 * predicted_gain
        ):  # add the curvature that the last step showed to be missing
            damping = 2 * damping + min(predicted_gain - residual + misfit, 3 * predicted_gain) / length
        else:
            damping *= 0.3
        if misfit < residual:
            current, residual, last_face = trial, misfit, face
            slope, curvature = _eliminate_amplitudes(inverse, gradients, cross, own)
        (x, y, z), predicted_gain = _compute_step(current, limits, slope, curvature, damping)
        if not predicted_gain > TOLERANCE * residual + PRECISION * energy:
            return
        trial, length = (
            _clip_position((current[0] + x, current[1] + y, current[2] + z), limits),
            x * x + y * y + z * z,
        )
        is_converged = predicted_gain < LAST_STEP * residual and length < 0.1 and not damping


@helper
def _store_if_better(out: np.ndarray, voxel: int, solution: tuple) -> None:
    if solution[5] < out[voxel, 5]:
        for i in range(min(len(solution), out.shape[1])):
            out[voxel, i] = solution[i]


@helper
def _clip_position(position: tuple, limits: tuple) -> tuple:
    """The nearest position in the tables. NaN becomes zero, since an index must always be valid."""
    x, y, z = position
    x, y, z = x if x > 0 else 0.0, y if y > 0 else 0.0, z if z > 0 else 0.0
    return min(x, limits[0]), min(y, limits[1]), min(z, limits[2])


@helper
def _compute_stencil(index: float, size: int) -> tuple:
    """The first of four table entries around `index`, and their weights for the cubic and its slope."""
    start = max(min(int(index) - 1, size - 4), 0)
    p = index - start
    q, r, s = p - 1, p - 2, p - 3
    pq, rs = p * q, r * s
    value = q * rs * (-1 / 6), p * rs * 0.5, pq * s * -0.5, pq * r * (1 / 6)
    slope = (
        (rs + q * (r + s)) * (-1 / 6),
        (rs + p * (r + s)) * 0.5,
        (pq + s * (p + q)) * -0.5,
        (pq + r * (p + q)) * (1 / 6),
    )
    return start, value, slope


@helper
def _sum_weighted(w: tuple, a: Any, b: Any, c: Any, d: Any) -> Any:
    return (w[0] * a + w[1] * b) + (w[2] * c + w[3] * d)


@helper
def _interpolate_rate(table: np.ndarray, at: int, rate: tuple) -> tuple:
    if table.shape[1] == 1:
        return load(table, at), fill(0)
    row = table.shape[2]
    a, b, c, d = load(table, at), load(table, at + row), load(table, at + 2 * row), load(table, at + 3 * row)
    return _sum_weighted(rate[1], a, b, c, d), _sum_weighted(rate[2], a, b, c, d)


@helper
def _interpolate_curve(table: np.ndarray, at: int, rate: tuple, delay: tuple) -> tuple:
    """Samples of a curve, and their derivatives by rate and by delay."""
    page = table.shape[1] * table.shape[2]
    at += delay[0] * page + rate[0] * table.shape[2]
    a, da = _interpolate_rate(table, at, rate)
    if len(table) == 1:
        return a, da, fill(0)
    b, db = _interpolate_rate(table, at + page, rate)
    c, dc = _interpolate_rate(table, at + 2 * page, rate)
    d, dd = _interpolate_rate(table, at + 3 * page, rate)
    return (
        _sum_weighted(delay[1], a, b, c, d),
        _sum_weighted(delay[1], da, db, dc, dd),
        _sum_weighted(delay[2], a, b, c, d),
    )


@helper
def _evaluate_curves(
    samples: np.ndarray,
    weights: np.ndarray,
    voxel: int,
    first: np.ndarray,
    second: np.ndarray,
    limits: tuple,
    position: tuple,
    work: np.ndarray,
) -> tuple:
    """Put both curves and their derivatives in `work`; return the amplitudes' normal equations."""
    width = samples.shape[1]
    rate, delay = _compute_stencil(position[0], first.shape[1]), _compute_stencil(position[2], len(first))
    other_rate = _compute_stencil(position[1] if limits[1] else position[0], second.shape[1])
    uu = uv = vv = uy = vy = fill(0)
    for at in range(0, width, LANES):
        y, weight = (
            load(samples, voxel * width + at),
            load(weights, min(voxel, len(weights) - 1) * width + at),
        )
        both = _interpolate_curve(first, at, rate, delay) + _interpolate_curve(second, at, other_rate, delay)
        for i in range(6):
            store(work, 6 * at + i * LANES, both[i] * weight)
        u, v = both[0] * weight, both[3] * weight
        uu, uv, vv, uy, vy = uu + u * u, uv + u * v, vv + v * v, uy + u * y, vy + v * y
    return (total(uu), total(uv), total(vv)), (total(uy), total(vy))


@helper
def _solve_amplitudes(gram: tuple, products: tuple, corners: np.ndarray) -> tuple:
    """Least squares within the polygon: the amplitudes, the inverse of `gram` in the directions left free,
    and a number that tells the interior, edges and corners apart."""
    (uu, uv, vv), (uy, vy) = gram, products
    determinant = uu * vv - uv * uv
    inverse = vv / determinant, -uv / determinant, uu / determinant
    a, b = inverse[0] * uy + inverse[1] * vy, inverse[1] * uy + inverse[2] * vy
    solvable = determinant > 1e-6 * uu * vv and len(corners) > 2
    best, result = -np.inf, (a, b, inverse, -1)
    for corner in range(len(corners)):
        p, q = corners[corner - 1, 0], corners[corner - 1, 1]
        dp, dq = corners[corner, 0] - p, corners[corner, 1] - q
        if solvable and dp * (b - q) > dq * (a - p):
            continue  # the optimum lies only on an edge that the free solution has crossed
        ru, rv = uy - uu * p - uv * q, vy - uv * p - vv * q
        gradient, curvature = dp * ru + dq * rv, dp * dp * uu + 2 * dp * dq * uv + dq * dq * vv + 1e-30
        t = min(max(gradient / curvature, 0.0), 1.0)
        gain = p * (uy + ru) + q * (vy + rv) + t * (2 * gradient - t * curvature)
        if gain > best:
            free = 1 / curvature if 0 < t < 1 else 0.0
            along, face = (free * dp * dp, free * dp * dq, free * dq * dq), 3 * corner + (t > 0) + (t == 1)
            best, result = gain, (p + t * dp, q + t * dq, along, face)
    return result


@helper
def _linearise_fit(
    samples: np.ndarray, voxel: int, a: float, b: float, limits: tuple, work: np.ndarray
) -> tuple:
    """Products among the residual r, the curves u and v, and the fit's derivatives f, g, h by position."""
    width = samples.shape[1]
    own, shared = (b, 0.0) if limits[1] else (0.0, b)
    rr = ru = rv = rf = rg = rh = uf = ug = uh = vf = vg = vh = ff = fg = gg = fh = gh = hh = fill(0)
    for at in range(0, width, LANES):
        u, v, dv = load(work, 6 * at), load(work, 6 * at + 3 * LANES), load(work, 6 * at + 4 * LANES)
        r = load(samples, voxel * width + at) - a * u - b * v
        f, g = a * load(work, 6 * at + LANES) + shared * dv, own * dv
        h = a * load(work, 6 * at + 2 * LANES) + b * load(work, 6 * at + 5 * LANES)
        rr, ru, rv, rf, rg, rh = rr + r * r, ru + r * u, rv + r * v, rf + r * f, rg + r * g, rh + r * h
        uf, ug, uh, vf, vg, vh = uf + u * f, ug + u * g, uh + u * h, vf + v * f, vg + v * g, vh + v * h
        ff, fg, gg, fh, gh, hh = ff + f * f, fg + f * g, gg + g * g, fh + f * h, gh + g * h, hh + h * h
    by_g = (
        (total(rg), total(ug), total(vg), total(fg), total(gg), total(gh))
        if limits[1]
        else (0.0, 0.0, 0.0, 0.0, 0.0, 0.0)
    )
    by_h = (total(rh), total(uh), total(vh), total(fh), total(hh)) if limits[2] else (0.0, 0.0, 0.0, 0.0, 0.0)
    return (
        total(rr),
        (total(ru), total(rv), total(rf), by_g[0], by_h[0]),
        (total(uf), total(vf), by_g[1], by_g[2], by_h[1], by_h[2]),
        (total(ff), by_g[3], by_g[4], by_h[3], by_g[5], by_h[4]),
    )


@helper
def _eliminate_amplitudes(inverse: tuple, gradients: tuple, cross: tuple, own: tuple) -> tuple:
    """The normal equations for the position alone, as the amplitudes follow it (a Schur complement)."""
    (i, j, k), (ru, rv, rf, rg, rh), (uf, vf, ug, vg, uh, vh), (ff, fg, gg, fh, gh, hh) = (
        inverse,
        gradients,
        cross,
        own,
    )
    af, bf, ag, bg, ah, bh = (
        i * uf + j * vf,
        j * uf + k * vf,
        i * ug + j * vg,
        j * ug + k * vg,
        i * uh + j * vh,
        j * uh + k * vh,
    )
    slope = rf - af * ru - bf * rv, rg - ag * ru - bg * rv, rh - ah * ru - bh * rv
    # The floors keep rounding from making a flat direction look like a descent.
    return slope, (
        max(ff - af * uf - bf * vf, 0.0) + 2e-7 * ff + 1e-30,
        fg - af * ug - bf * vg,
        max(gg - ag * ug - bg * vg, 0.0) + 2e-7 * gg + 1e-30,
        fh - af * uh - bf * vh,
        gh - ag * uh - bg * vh,
        max(hh - ah * uh - bh * vh, 0.0) + 2e-7 * hh + 1e-30,
    )


@helper
def _compute_step(current: tuple, limits: tuple, slope: tuple, curvature: tuple, damping: float) -> tuple:
    """The change of position, and the fall in the residual that it predicts."""
    (p, q, r), (ff, fg, gg, fh, gh, hh) = slope, curvature
    # A pivot's reciprocal of zero holds that coordinate, as is right when it is pushed against its limit.
    i = _is_free(current[0], limits[0], p) / (ff + damping + abs(p) / MAX_STEP)
    if not (limits[1] or limits[2]):
        return (p * i, 0.0, 0.0), p * p * i
    fg_i, fh_i = fg * i, fh * i
    j = _is_free(current[1], limits[1], q) / (max(gg + damping - fg * fg_i, 1e-7 * gg) + abs(q) / MAX_STEP)
    gh_j = (gh - fg * fh_i) * j
    k = _is_free(current[2], limits[2], r) / (
        max(hh + damping - fh * fh_i - (gh - fg * fh_i) * gh_j, 1e-7 * hh) + abs(r) / MAX_STEP
    )
    z = (r - fh_i * p - gh_j * (q - fg_i * p)) * k
    y = (q - fg_i * p) * j - gh_j * z
    x = p * i - fg_i * y - fh_i * z
    return (x, y, z), p * x + q * y + r * z


@helper
def _is_free(index: float, limit: float, slope: float) -> float:
    return 1.0 if (index < limit if slope > 0 else index > 0) else 0.0
