"""The course of an input function between samples that are too sparse for its first pass.

A first pass lasts about ten seconds, so slow frames miss part of its area, and a spline across a pause
oscillates. A parametric bolus with a population prior is fitted to the samples, and to tissue curves, which
integrate the input. Every parameter is a *score*, whose prior is the standard normal distribution.
"""

from dcelib.bolus.alignment import DELAY_MEAN_S, align_input
from dcelib.bolus.fitting import fit_bolus
from dcelib.bolus.interpolation import find_pauses, interpolate_input
from dcelib.bolus.reference import derive_reference_input
from dcelib.bolus.tissue import PLASMA_FRACTION, PLASMA_FRACTION_SD
from dcelib.bolus.vessel import BloodSamples

__all__ = [
    "DELAY_MEAN_S",
    "PLASMA_FRACTION",
    "PLASMA_FRACTION_SD",
    "BloodSamples",
    "align_input",
    "derive_reference_input",
    "find_pauses",
    "fit_bolus",
    "interpolate_input",
]
