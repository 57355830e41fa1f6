import numpy as np

from dcelib.figures.view import View


def test_fullest_slice_breaks_ties_at_the_middle():
    view, mask = View((1, 0, 2), (), 1.0, ()), np.zeros((4, 4, 6), bool)
    mask[:2, :2, :5] = True
    assert view.fullest_slice(mask) == 2
    mask[3, 3, 4] = True
    assert view.fullest_slice(mask) == 4
