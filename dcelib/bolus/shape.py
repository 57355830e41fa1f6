"""A family of arterial curves: a first pass, its recirculation and a tail, with a population prior."""

import numpy as np
from scipy.special import ndtr

from dcelib.bolus.grid import MIXING_TIME_S

# Each row is the median, and the SD of the logarithm. The medians lie between Parker's curve and the area
# that a standard dose gives at a resting cardiac output.
BOLUS_PRIOR = np.array(
    [
        (4.5, 0.35),  # SD of the first pass, s
        (0.25, 0.4),  # its log-normal shape parameter
        (1.0, 0.5),  # height of the tail after MIXING_TIME_S
        (62.0, 0.3),  # area of the first pass over that height, s
        (0.2, 0.5),  # area of the recirculation over that of the first pass
        (14.0, 0.25),  # lag of the recirculation, s
        (0.4, 0.4),  # its further spread (SD), over that lag
        (0.5, 0.8),  # amplitude of the tail's fast exponential (1/min) over that of its slow one
        (0.14, 0.5),  # rate of the slow exponential, 1/min
    ]
)
AREA_INDEX = 3


def compute_bolus(elapsed_s: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Evaluate boluses (n, times) with `scores` (n, 9) for `BOLUS_PRIOR`, `elapsed_s` from the first pass.

    The hyperbolic sine gives the prior heavy tails, so that it admits slow injections and rodents.
    """
    deviations = np.sinh(scores)
    # A large area could hide in the saturation of one frame, and cardiac output has a lower limit.
    deviations[:, AREA_INDEX] = np.minimum(deviations, scores)[:, AREA_INDEX]
    parameters = BOLUS_PRIOR[:, 0] * np.exp(BOLUS_PRIOR[:, 1] * deviations)
    width_s, skew, height, area_s, recirculation, lag_s, spread, fast_amplitude, slow_rate = parameters.T[
        ..., None
    ]

    def compute_log_normal(elapsed_s: np.ndarray, width_s: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        relative = np.maximum(1 + skew * elapsed_s / width_s, 1e-9)
        quantile = np.log(relative) / skew
        return np.exp(-(quantile**2) / 2) / (np.sqrt(2 * np.pi) * width_s * relative), ndtr(quantile)

    def compute_tail(minutes: np.ndarray | float) -> np.ndarray:
        return np.exp(-slow_rate * minutes) + fast_amplitude * np.exp(-minutes)

    first_pass, arrived = compute_log_normal(elapsed_s, width_s)
    second_pass, mixed = compute_log_normal(elapsed_s - lag_s, np.hypot(width_s, lag_s * spread))
    tail = compute_tail(np.maximum(elapsed_s, 0) / 60) / compute_tail(MIXING_TIME_S / 60)
    return height * (area_s * first_pass + arrived * (area_s * recirculation * second_pass + mixed * tail))
