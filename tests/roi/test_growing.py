import numpy as np
import pytest
from scipy import ndimage

from dcelib import Analysis
from dcelib.errors import InputError
from dcelib.phantoms.scan import tumour_phantom
from dcelib.preprocessing import compute_enhancement
from dcelib.roi.growing import grow_lesion

TIMES_S = 5.0 * np.arange(20)


def simulate_enhancement(uptake, time_constant_s=1.0, voxel_mm=(1, 1, 1)):
    rise = -np.expm1(-np.maximum(TIMES_S - 20, 0) / np.asarray(time_constant_s)[..., None])
    noise = np.random.default_rng(0).normal(0, 10, (*uptake.shape, len(TIMES_S)))
    return compute_enhancement(300 + uptake[..., None] * rise + noise, TIMES_S, voxel_mm=voxel_mm)


def compute_dice(mask, expected):
    return 2 * (mask & expected).sum() / (mask.sum() + expected.sum())


def get_codes(lesion):
    return [item.code for item in lesion.diagnostics]


@pytest.mark.parametrize("options", [{}, {"ktrans": (0.3, 0.0)}, {"snr": 8}], ids=["plain", "rim", "noisy"])
def test_any_seed_gives_whole_tumour_without_adjacent_vein(options):
    study = tumour_phantom(8, subject=8, frames=40, **options)
    enhancement, voxels = compute_enhancement(study.signal, study.times_s), np.argwhere(study.tumour)
    for seed in [voxels.mean(axis=0).round(), *np.random.default_rng(0).choice(voxels, 2)]:
        mask = grow_lesion(enhancement, seed, study.voxel_mm).mask
        assert compute_dice(mask, study.tumour) > 0.97
        assert (mask & study.truth["vein"]).sum() < 0.05 * study.truth["vein"].sum()


def test_lesion_excludes_vessel_and_organ():
    x, y, z = np.indices((80, 80, 15))
    tumour = np.hypot(np.hypot(x - 30, y - 30), 3 * (z - 7)) < 10
    uptake = np.where(np.hypot(x - 35, y - 35) < 28, 100.0, 0)
    uptake[tumour] = uptake[29:32, 30:75, 7] = uptake[30:32, 30:32] = 400
    lesion = grow_lesion(simulate_enhancement(uptake), (30, 30, 7))
    assert compute_dice(lesion.mask, tumour) > 0.95
    assert not lesion.mask[:, 45:].any()
    assert not lesion.mask[..., [0, -1]].any()
    assert not lesion.diagnostics


def test_lesion_that_differs_only_in_first_pass_excludes_its_gland():
    x, y, z = np.indices((90, 90, 12))
    gland = np.hypot(np.hypot(x - 45, y - 45), 3 * (z - 6)) < 24
    tumour = np.hypot(np.hypot(x - 52, y - 40), 3 * (z - 6)) < 7
    uptake = ndimage.gaussian_filter(np.select([tumour, gland], [340.0, 400.0], 60), (0.7, 0.7, 0))
    enhancement = simulate_enhancement(uptake, np.where(tumour, 5.0, 25.0), (1, 1, 3))
    assert compute_dice(grow_lesion(enhancement, (52, 40, 6), (1, 1, 3)).mask, tumour) > 0.85


@pytest.mark.parametrize("seed", [(24, 30, 3), (38, 30, 3)], ids=["bright", "dim"])
def test_isolated_tumour_is_taken_whole_unless_volume_is_limited(seed):
    x, y, z = np.indices((80, 80, 7))
    tumour = np.hypot(np.hypot(x - 30, y - 30), 5 * (z - 3)) < 14
    hot_spot = tumour & (np.hypot(x - 24, y - 30) < 6)
    enhancement = simulate_enhancement(np.select([hot_spot, tumour], [400.0, 120.0]))
    assert compute_dice(grow_lesion(enhancement, seed).mask, tumour) > 0.95
    limited = grow_lesion(enhancement, seed, max_volume_ml=0.6)
    assert limited.mask.sum() <= 600
    if hot_spot[seed]:
        assert compute_dice(limited.mask, hot_spot) > 0.9
    else:
        assert get_codes(limited) == ["seed_volume_limited"]
        assert limited.mask[seed]


def test_leak_into_other_slices_has_diagnostic():
    x, y, z = np.indices((80, 80, 9))
    cone = np.hypot(x - 40, y - 40) < 5 + 2 * (z - 2)
    assert get_codes(grow_lesion(simulate_enhancement(300.0 * cone), (40, 40, 2))) == ["seed_leaked"]


def test_slices_may_lie_along_any_axis():
    study = tumour_phantom(frames=30)
    enhancement = compute_enhancement(study.signal, study.times_s, voxel_mm=(3, 3, 6))
    transposed = compute_enhancement(np.moveaxis(study.signal, 2, 0), study.times_s, voxel_mm=(6, 3, 3))
    expected = np.moveaxis(grow_lesion(enhancement, (48, 36, 4)).mask, 2, 0)
    np.testing.assert_array_equal(grow_lesion(transposed, (4, 48, 36)).mask, expected)


@pytest.mark.parametrize(("seed", "message"), [((1, 1, 0), "No enhancing lesion"), ((-1, 9, 0), "outside")])
def test_invalid_seed_raises_input_error(seed, message):
    study = tumour_phantom(shape=(48, 40, 2), frames=30)
    with pytest.raises(InputError, match=message):
        grow_lesion(compute_enhancement(study.signal, study.times_s), seed)


def test_breast_tumour_has_known_extent(real_data):
    # The reference extent is that of the scan as acquired, in which the tumour moves by 5 voxels.
    mask = grow_lesion(Analysis(series="demo:breast", motion="none").enhancement, (108, 99, 0)).mask
    np.testing.assert_allclose(np.ptp(np.argwhere(mask), axis=0) + 1, (25, 30, 1), atol=4)


@pytest.mark.parametrize(
    ("name", "min_dice"), [("liver", 0.35), ("glioblastoma-2", 0.85), ("glioblastoma-3", 0.9)]
)
def test_lesion_of_real_scan_lies_in_its_mask(real_data, name, min_dice):
    analysis = Analysis(series=f"demo:{name}")
    seed = np.argwhere(analysis.tumour).mean(axis=0).round()
    mask = grow_lesion(analysis.enhancement, seed, analysis.study.voxel_mm).mask
    assert compute_dice(mask, analysis.tumour) > min_dice
    assert analysis.tumour[mask].mean() > 0.85
