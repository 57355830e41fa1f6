"""Registration of one visit to another."""

import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.transform import Rotation

from dcelib import InputError
from dcelib.motion import register_visits
from dcelib.phantoms.scanner import simulate_scan


@pytest.fixture(scope="module")
def visit():
    return simulate_scan(0, subject=0, frame_time=30)


@pytest.mark.parametrize("method", ["rigid", "deformable"])
def test_rotated_visit_on_another_grid_is_recovered(visit, method):
    # The second grid is finer and mirrored in x; the patient is turned by 10 degrees and shifted.
    affine = np.diag([-2.4, 2.4, 5, 1])
    affine[:3, 3] = 500
    shape = (90, 80, 10)
    matrix = Rotation.from_euler("z", 10, degrees=True).as_matrix() @ np.diag([-0.8, 0.8, 1])
    offset = (np.array(visit.shape) - 1) / 2 - matrix @ (np.array(shape) - 1) / 2 + [4, -3, 0]
    moving, mask = (
        ndimage.affine_transform(image.astype(float), matrix, offset, shape, order=1)
        for image in (visit.signal[..., 1], visit.tumour)
    )
    registration = register_visits(visit.signal[..., 0], visit.affine, moving, affine, method)
    recovered = registration.coordinates[:, visit.tumour].T @ matrix.T + offset
    assert np.abs(recovered - np.argwhere(visit.tumour)).max() < 0.3
    assert np.sum(registration.resample_mask(mask > 0.5) ^ visit.tumour) < 0.08 * visit.tumour.sum()


def test_shrunken_tumour_keeps_its_volume(visit):
    second = simulate_scan(1, subject=0, frame_time=30, tumour_scale=0.7, offset_mm=(12, -9, 3))
    registration = register_visits(visit.signal[..., 0], visit.affine, second.signal[..., 0], second.affine)
    carried = registration.resample_mask(second.tumour)
    assert carried.sum() == pytest.approx(second.tumour.sum(), rel=0.1)
    assert np.sum(carried & ~visit.tumour) < 0.02 * carried.sum()


def test_map_keeps_its_values_up_to_the_edge_of_its_roi(visit):
    second = simulate_scan(1, subject=0, frame_time=30, offset_mm=(4, -5, 0))
    registration = register_visits(visit.signal[..., 0], visit.affine, second.signal[..., 0], second.affine)
    carried = registration.resample_map(np.where(second.tumour, 0.25, np.nan))
    np.testing.assert_array_equal(np.isfinite(carried), registration.resample_mask(second.tumour))
    assert carried[np.isfinite(carried)] == pytest.approx(0.25)
    with pytest.raises(InputError, match="moving image's shape"):
        registration.resample_map(np.zeros((4, 4, 4)))


def test_invalid_visit_is_named(visit):
    image = visit.signal[..., 0]
    with pytest.raises(InputError, match=r"moving must be an \(x, y, z\) image"):
        register_visits(image, visit.affine, visit.signal, visit.affine)
    with pytest.raises(InputError, match="fixed_affine must be an invertible"):
        register_visits(image, np.zeros((4, 4)), image, visit.affine)
