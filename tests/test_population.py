import numpy as np
import pytest

from dcelib.population import georgiou, mcgrath, parker


@pytest.mark.parametrize(
    ("curve", "peak_s", "peak_mm"), [(parker, 10.4, 6.07), (georgiou, 7.6, 8.65), (mcgrath, 7, 5.21)]
)
def test_the_peak_follows_the_arrival(curve, peak_s, peak_mm):
    times_s = np.arange(0, 600, 0.1)
    blood = curve(times_s, arrival_s=30)
    assert times_s[blood.argmax()] == pytest.approx(30 + peak_s, abs=0.2)
    assert blood.max() == pytest.approx(peak_mm, abs=0.01)
    assert blood[times_s < 15].max() < 1e-4
    assert np.all(np.diff(blood[times_s > 150]) < 0)
