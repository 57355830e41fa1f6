import numpy as np
import pytest

from dcelib import Analysis
from dcelib.phantoms.scanner import SCENARIOS, simulate_scan


@pytest.mark.parametrize(
    ("scenario", "tolerance"), [("clean", 0.03), ("vein_only", 0.15), ("frames_30s", 0.2)]
)
def test_scanner_compartments_are_recovered(scenario, tolerance):
    study = simulate_scan(30, **SCENARIOS[scenario])
    analysis = Analysis(series=study, motion="none")
    cam = analysis.compartments
    np.testing.assert_allclose(cam.kep, study.truth["kep"], rtol=tolerance)
    low, high = cam.ktrans_interval.T
    assert ((low < study.truth["ktrans"]) & (study.truth["ktrans"] < high)).all()
    assert (np.log(high / cam.ktrans) >= 1.96 * analysis.input_function.scale.relative_sd).all()


@pytest.mark.parametrize("name", ["liver", "breast"])
def test_volumes_of_real_tumour_do_not_exceed_one(real_data, name):
    cam = Analysis(series=f"demo:{name}").compartments
    assert ((cam.kep > 0.05) & (cam.kep < 5)).all()
    assert ((cam.ktrans > 0.02) & (cam.ktrans <= cam.kep)).all()
    assert np.nanmax(cam.local @ (1 / np.append(cam.kep, 1))) <= 1


@pytest.mark.parametrize("seed", [12, 111])
def test_blur_that_follows_a_drift_does_not_bias_the_rates(seed):
    study = simulate_scan(seed, **SCENARIOS["drift"])
    np.testing.assert_allclose(Analysis(series=study).compartments.kep, study.truth["kep"], rtol=0.05)
