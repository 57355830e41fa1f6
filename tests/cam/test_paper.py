from itertools import combinations

import numpy as np
import pytest
from scipy.optimize import nnls

from dcelib import cam_cm
from dcelib.cam import paper
from dcelib.phantoms.chen import chen_phantom


def test_paper_method_recovers_clean_phantom_less_accurately_than_default():
    phantom = chen_phantom(2, 20)
    published, robust = (
        cam_cm(phantom.curves, phantom.times_s, method=method, convolution="rectangle")
        for method in ("paper", "robust")
    )
    assert published.compartments == 3
    np.testing.assert_allclose(published.kep, phantom.kep, rtol=0.2)
    np.testing.assert_allclose(published.ktrans, phantom.ktrans, rtol=0.4)
    assert np.abs(robust.ktrans - phantom.ktrans).sum() < np.abs(published.ktrans - phantom.ktrans).sum() / 2
    assert (
        np.std(robust.local - phantom.local, axis=0) < np.std(published.local - phantom.local, axis=0)
    ).all()


@pytest.mark.parametrize("count", [2, 3, 4])
def test_corner_search_matches_brute_force(count):
    centres = np.random.default_rng(count).dirichlet(np.ones(6), 9)

    def compute_margin(subset):
        augmented = np.column_stack([centres, np.full(9, 1e4)])  # holds the weights' sum at one
        return sum(nnls(augmented[list(subset)].T, centre)[1] for centre in augmented)

    assert tuple(paper.find_corners(centres, count)) == min(combinations(range(9), count), key=compute_margin)
