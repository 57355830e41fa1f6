"""The input function of a scan: found and calibrated, measured in a mask, tabulated, or a population's."""

from dcelib.aif.detection import find_vessels, purity, purity_map
from dcelib.aif.estimation import estimate_input, get_population_input, get_tabulated_input, measure_input
from dcelib.aif.result import Candidate, Evidence, InputFunction, Scale
from dcelib.aif.scan import BloodSignal, Scan

__all__ = [
    "BloodSignal",
    "Candidate",
    "Evidence",
    "InputFunction",
    "Scale",
    "Scan",
    "estimate_input",
    "find_vessels",
    "get_population_input",
    "get_tabulated_input",
    "measure_input",
    "purity",
    "purity_map",
]
