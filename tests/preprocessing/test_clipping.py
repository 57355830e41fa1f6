import numpy as np
import pytest

from dcelib.preprocessing import find_signal_ceiling

SIGNAL = np.random.default_rng(0).normal(3000, 400, (20, 20, 2, 30))


@pytest.mark.parametrize("ceiling", [4095, 3777.5, np.inf])
def test_ceiling_is_found_only_where_samples_are_clipped(ceiling):
    assert find_signal_ceiling(np.minimum(SIGNAL, ceiling), noise=400) == ceiling


def test_identical_noise_free_voxels_are_not_clipped():
    assert find_signal_ceiling(np.tile([100.0, 4095, 900, 800], (10, 10, 1, 1)), noise=0) == np.inf
