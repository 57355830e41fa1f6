"""The distribution of a map's values in a region."""

from typing import NotRequired, TypedDict

import numpy as np

__all__ = ["Distribution", "describe_distribution"]


class Distribution(TypedDict):
    median: float
    quartiles: list[float]
    mean: NotRequired[float]
    sd: NotRequired[float | None]
    median_within_bounds: NotRequired[float | None]  # without the voxels at a bound of the fit
    count: int
    unit: str


def describe_distribution(values: np.ndarray, unit: str) -> Distribution | None:
    """Return the statistics of the finite `values`, or None if there are none."""
    finite = values[np.isfinite(values)].astype(float)
    if not finite.size:
        return None
    lower, median, upper = np.percentile(finite, [25, 50, 75]).tolist()
    return {
        "median": median,
        "quartiles": [lower, upper],
        "mean": float(finite.mean()),
        "sd": float(finite.std(ddof=1)) if finite.size > 1 else None,
        "count": finite.size,
        "unit": unit,
    }
