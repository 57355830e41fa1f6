import pytest

from dcelib.aif.calibration import Reading, estimate_scale


def create_readings(artery_ratio, vein_ratio=None):
    return Reading("artery", artery_ratio, 0.02, 0.95), vein_ratio and Reading("vein", vein_ratio, 0.02, 0.75)


@pytest.mark.parametrize(
    ("artery_ratio", "vein_ratio", "expected_factor"),
    [(0.7, 0.71, 1), (1.5, None, 1), (0.9, 0.4, 1), (0.4, 0.8, 2), (0.2, 0.3, 5), (0.01, None, 100)],
)
def test_most_probable_evidence_sets_the_factor(artery_ratio, vein_ratio, expected_factor):
    scale = estimate_scale(*create_readings(artery_ratio, vein_ratio))
    assert scale.factor == pytest.approx(expected_factor, rel=0.1)
    assert sum(evidence.weight for evidence in scale.evidence) == pytest.approx(1)


def test_agreeing_vein_narrows_the_uncertainty():
    alone, confirmed = (estimate_scale(*create_readings(0.8, ratio)) for ratio in (None, 0.8))
    assert confirmed.relative_sd < alone.relative_sd


def test_tissue_volume_above_one_raises_the_input():
    assert estimate_scale(*create_readings(0.6)).factor == 1
    assert estimate_scale(*create_readings(0.6), tissue_volume=1.7).factor > 1.6


@pytest.mark.parametrize(("method", "expected_factor"), [("measured", 1), ("dose", 5), ("reference", 3)])
def test_named_method_uses_its_evidence_alone(method, expected_factor):
    scale = estimate_scale(*create_readings(0.2, 0.9), method=method, reference_factor=3.0)
    assert (scale.method, scale.factor) == (method, pytest.approx(expected_factor))
