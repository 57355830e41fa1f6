"""How well a voxel's curve determines its parameters."""

import numpy as np

from dcelib.voxels.models import Values
from dcelib.voxels.tables import Tables

NO_UPTAKE = 2
FLAGS = {
    0: "good",
    1: "no fit: too few valid samples",
    NO_UPTAKE: "no uptake beyond the noise, so ve, kep and the delay have no value",
    3: "a rate or the delay is at the limit of its range",
    4: "Ktrans is too small or too noisy to determine, and so are ve and kep",
    5: "Fp or PS is undetermined, as when frames are slow: only Ktrans is sure",
    6: "ve and kep are undetermined, as before washout begins",
    7: "the volumes fill the whole voxel: the input function may be too low",
    8: "good, with invalid samples left out",
}
DELAY_BOUND, RATE_BOUND, VOLUME_BOUND = 1, 2, 3
BOUNDS = {
    0: "none",
    DELAY_BOUND: "the delay is at a limit",
    RATE_BOUND: "a rate is at its upper limit",
    VOLUME_BOUND: "ve + vp is 1",
}
MAX_RELATIVE_ERROR = 0.25  # beyond it a parameter is undetermined, and its interval is asymmetric
UPTAKE_F_RATIO = 5.0  # pure noise passes in fewer than one voxel in a thousand
FULL_VOLUME = 0.98  # the polygon of the uptake model lies within 2% of vp = 1
# The index of each entry of J'J among the numbers that `refine_estimates` stores.
_ENTRIES = [[0], [1, 2], [3, 4, 9], [5, 6, 10, 11], [7, 8, 12, 13, 14]]
_STEP = 1e-7  # of the finite differences


def compute_aicc(
    residual: np.ndarray, energy: np.ndarray, counts: np.ndarray, unknown_count: int
) -> np.ndarray:
    """Return Akaike's criterion for small samples. The noise variance counts as one more unknown."""
    freedom = counts - (unknown_count + 2)
    resolved = np.maximum(residual, 1e-6 * energy)  # below this, float32 rounding would pick the model
    score = counts * (np.log(resolved / counts) + 2 * (unknown_count + 1) / freedom)
    return np.where((freedom > 0) & ~np.isnan(score), score, np.inf)


def compute_standard_errors(
    tables: Tables, estimates: np.ndarray, information: np.ndarray, variance: np.ndarray
) -> Values:
    """Propagate the covariance, variance (J'J)^-1, to the named parameters to first order.

    `estimates` is (5, voxels) and `information` (15, voxels). An estimate on a bound counts as free.
    """
    free = [0, *[1] * (len(tables.model.corners) > 2), *(2 + np.flatnonzero(tables.limits))]
    estimates = estimates.astype(float)
    values = tables.compute_parameters(estimates)
    # Cholesky's factor L of J'J, row by row, and beside it L^-1 times each parameter's gradient.
    factor: list[list[np.ndarray]] = []
    whitened: list[np.ndarray] = []
    for i in free:
        row: list[np.ndarray] = []
        for j, earlier in zip(free, factor):
            row.append((information[_ENTRIES[i][j]] - _sum_products(row, earlier)) / earlier[-1])
        diagonal = information[_ENTRIES[i][i]]
        row.append(np.sqrt(np.maximum(diagonal - _sum_products(row, row), 2e-7 * diagonal + 1e-30)))
        factor.append(row)
        perturbed = tables.compute_parameters([*estimates[:i], estimates[i] + _STEP, *estimates[i + 1 :]])
        changes = np.array([perturbed[name] - values[name] for name in values], np.float32)
        whitened.append((changes - _sum_products(row, whitened)) / row[-1])
    return dict(zip(values, np.sqrt(_sum_products(whitened, whitened)) * (np.sqrt(variance) / _STEP)))


def find_bounds(tables: Tables, estimates: np.ndarray, values: Values) -> np.ndarray:
    """Return the lowest code of `BOUNDS` that applies to each voxel."""
    limits = [limit or np.inf for limit in tables.limits]
    return _select_code(
        {
            DELAY_BOUND: (estimates[4] >= limits[2]) | ((estimates[4] <= 0) & (limits[2] < np.inf)),
            RATE_BOUND: (estimates[2] >= limits[0]) | (estimates[3] >= limits[1]),
            VOLUME_BOUND: values.get("ve", 0) + values["vp"] > FULL_VOLUME,
        }
    )


def compute_flags(
    tables: Tables,
    values: Values,
    errors: Values,
    bound: np.ndarray,
    residual: np.ndarray,
    energy: np.ndarray,
    counts: np.ndarray,
) -> np.ndarray:
    """Return the lowest code of `FLAGS` that applies to each voxel."""

    def is_undetermined(*names: str) -> np.ndarray:
        present = [name for name in names if name in tables.model.parameters]
        return ~np.all([errors[name] < MAX_RELATIVE_ERROR * values[name] for name in present], axis=0)

    f_ratio = (energy / residual - 1) * (counts / tables.unknown_count - 1)
    return _select_code(
        {
            1: np.isnan(residual),
            NO_UPTAKE: ~(f_ratio > UPTAKE_F_RATIO),
            3: (bound == DELAY_BOUND) | (bound == RATE_BOUND),
            4: is_undetermined("ktrans"),
            5: is_undetermined("fp", "ps"),
            6: is_undetermined("ve", "kep"),
            7: bound == VOLUME_BOUND,
            8: counts < tables.frame_count,
        }
    )


def _select_code(conditions: dict[int, np.ndarray]) -> np.ndarray:
    """Return the first key whose condition holds, or 0, as float32."""
    codes = np.zeros(np.shape(next(iter(conditions.values()))), np.uint8)
    for code, condition in conditions.items():
        codes += (condition & (codes == 0)) * np.uint8(code)  # no branch, unlike np.select
    return codes.astype(np.float32)


def _sum_products(left: list[np.ndarray], right: list[np.ndarray]) -> np.ndarray:
    return sum((a * b for a, b in zip(left, right)), np.zeros((), np.float32))
