from types import SimpleNamespace

import numpy as np
import pytest

from dcelib.figures import images, teaching
from dcelib.figures.curves import lines


@pytest.fixture
def displayed(monkeypatch):
    """The widgets that `live` displays in an interactive session."""
    widgets = []
    session = SimpleNamespace(get_parent=lambda: {"content": {"allow_stdin": True}})
    monkeypatch.setattr(teaching, "get_ipython", lambda: session)
    monkeypatch.setattr(teaching, "display", lambda *arguments: widgets.extend(arguments))
    return widgets


def test_slider_updates_an_image_with_missing_values(displayed):
    control = teaching.slider("Value", 0, 5, 1, 1)
    teaching.live(lambda value: images.maps({"Map": np.array([[value, np.nan]])}), value=control)
    control.value = 4
    assert list(map(list, displayed[-1].data[0].z)) == [[4, None]]  # NaN is not JSON


def test_slider_updates_the_figure_in_place(displayed):
    def draw(slope):
        x = np.arange(3.0)
        return teaching.side_by_side(lines(x, {"a": slope * x}), lines(x * slope, {"b": x}), f"{slope}")

    control = teaching.slider("Slope", 0, 5, 1, 1)
    teaching.live(draw, slope=control)
    control.value = 4
    figure = displayed[-1]
    assert list(figure.data[0].y) == list(figure.data[1].x) == [0, 4, 8]
    assert figure.data[1].xaxis == "x2"
    assert figure.layout.title.text == "4.0"


def test_mixture_is_drawn_at_its_weights_between_the_corners():
    pure = np.random.default_rng(0).dirichlet(np.ones(20), 3)
    weights = np.array([[0.2, 0.3, 0.5]])
    _, _, corners, marked = teaching.triangle(pure, pure, weights @ pure, "Voxel").data
    assert [*marked.x, *marked.y] == pytest.approx([*weights @ corners.x, *weights @ corners.y])
