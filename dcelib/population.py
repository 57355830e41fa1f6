"""Population input functions, as whole-blood mM. Divide by (1 - haematocrit) for plasma."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit, gammaln, xlogy

__all__ = ["CURVES", "STANDARD_DOSE", "georgiou", "mcgrath", "parker"]

STANDARD_DOSE = 0.1  # mmol/kg


def parker(times_s: ArrayLike, arrival_s: float = 0.0) -> np.ndarray:
    """Parker's (2006) curve at the standard dose. Its formula rises smoothly to 0.08 mM at `arrival_s`.

    Parameters
    ----------
    times_s : array
        Seconds, of any shape.
    arrival_s : float
        When the bolus arrives.

    Returns
    -------
    array shaped like `times_s`
        Whole-blood mM.

    Examples
    --------
    >>> parker([40, 300], arrival_s=30).round(2)
    array([6.04, 0.49])
    """
    minutes = (np.asarray(times_s, float) - arrival_s) / 60
    passes = sum(
        area / (width * np.sqrt(2 * np.pi)) * np.exp(-((minutes - centre) ** 2) / (2 * width**2))
        for area, centre, width in [(0.809, 0.17046, 0.0563), (0.330, 0.365, 0.132)]
    )
    return passes + 1.050 * np.exp(-0.1685 * minutes) * expit(38.078 * (minutes - 0.483))


def georgiou(times_s: ArrayLike, arrival_s: float = 0.0) -> np.ndarray:
    """Georgiou's (2019) curve at the standard dose: a gamma variate for each circuit, under three decays.

    The paper rounds its constants, which moves the first pass by 2%. The further digits here were
    recovered by fitting the curve in its supplement.

    Parameters
    ----------
    times_s : array
        Seconds, of any shape.
    arrival_s : float
        When the bolus arrives.

    Returns
    -------
    array shaped like `times_s`
        Whole-blood mM.

    Examples
    --------
    >>> georgiou([20, 300], arrival_s=30).round(1)
    array([0. , 0.7])
    """
    minutes = np.maximum(np.asarray(times_s, float) - arrival_s, 0) / 60
    shape, scale, circuit = 6.2670, 0.032079, 0.128556  # the last two in minutes
    density = np.zeros_like(minutes)
    for index in range(1 + int(minutes.max(initial=0) / circuit)):
        x, order = np.maximum(minutes - index * circuit, 0) / scale, (index + 1) * shape
        density += np.exp(xlogy(order - 1, x) - x - gammaln(order)) / scale
    decays = [(0.3743, 0.11269), (0.3312, 1.1745), (10.061, 16.020)]
    return density * sum(amount * np.exp(-rate * minutes) for amount, rate in decays)


def mcgrath(times_s: ArrayLike, arrival_s: float = 0.0) -> np.ndarray:
    """McGrath's (2009) preclinical curve, model B: a 7 s ramp, then two decays.

    Parameters
    ----------
    times_s : array
        Seconds, of any shape.
    arrival_s : float
        When the bolus arrives.

    Returns
    -------
    array shaped like `times_s`
        Whole-blood mM.

    Examples
    --------
    >>> mcgrath([30, 37], arrival_s=30).round(2)
    array([0.  , 5.21])
    """
    seconds = np.asarray(times_s, float) - arrival_s
    late = np.maximum(seconds - 7, 0)
    return np.clip(seconds / 7, 0, 1) * (3.4 * np.exp(-0.045 * late) + 1.81 * np.exp(-0.0015 * late))


CURVES = {"parker": parker, "georgiou": georgiou, "preclinical": mcgrath}  # as the setting `aif` names them
