import tracemalloc
from functools import cache

import numpy as np
import pytest

from dcelib import datasets
from dcelib.errors import InputError
from dcelib.phantoms.scan import tumour_phantom
from dcelib.preprocessing import compute_enhancement


@cache
def build_phantom(**options):
    return tumour_phantom(shape=(48, 40, 3), frames=50, **options)


def compute_at_4_s(signal, **options):
    return compute_enhancement(signal, 4.0 * np.arange(signal.shape[3]), **options)


@pytest.mark.parametrize("arrival_s", [9, 30, 43, 110])
@pytest.mark.parametrize("snr", [8, 40])
def test_baseline_holds_no_contrast_and_wastes_little(arrival_s, snr):
    study = build_phantom(arrival_s=arrival_s, snr=snr)
    enhancement = compute_at_4_s(study.signal)
    assert study.truth["plasma"][enhancement.baseline].max() < 0.06
    assert arrival_s - 12 < study.times_s[enhancement.baseline.stop] <= arrival_s + 4
    assert abs(enhancement.arrival_s - arrival_s) <= 4
    assert enhancement.noise == pytest.approx(400 / snr, rel=0.15)


def test_tumour_enhances_and_air_does_not():
    study = build_phantom()
    enhancement = compute_at_4_s(study.signal)
    assert enhancement.enhancing[study.tumour].all()
    assert not enhancement.enhancing[:3, :3].any()
    assert enhancement.diagnostics == ()


def test_one_frame_before_contrast_is_used_with_a_warning():
    enhancement = compute_at_4_s(build_phantom().signal[..., 7:])
    assert enhancement.baseline == slice(0, 1)
    assert enhancement.diagnostics[0].code == "single_baseline_frame"


@pytest.mark.parametrize("first", [9, 10, 11, 13])
def test_no_frame_before_contrast_is_refused(first):
    with pytest.raises(InputError, match=r"no image before contrast|Nothing in this series"):
        compute_at_4_s(build_phantom().signal[..., first:])


def test_given_baseline_overrides_detection():
    enhancement = compute_at_4_s(build_phantom().signal[..., 10:], baseline_frames=1)
    assert (enhancement.baseline, enhancement.diagnostics) == (slice(0, 1), ())
    assert compute_at_4_s(build_phantom().signal, baseline_frames=3).arrival_s == pytest.approx(30, abs=4)
    with pytest.raises(InputError, match="baseline_frames"):
        compute_at_4_s(build_phantom().signal, baseline_frames=50)


@pytest.mark.parametrize("gains", [[1.3], [1.6, 1.1], [0.7], [0.0]])
def test_frames_before_the_steady_state_are_left_out(gains):
    signal = build_phantom().signal.copy()
    signal[..., : len(gains)] = signal[..., : len(gains)] * gains
    enhancement, clean = compute_at_4_s(signal), compute_at_4_s(build_phantom().signal)
    assert enhancement.baseline == slice(len(gains), clean.baseline.stop)
    assert enhancement.diagnostics[0].code == "transient_frames"


@pytest.mark.parametrize(
    "make", [lambda: build_phantom(dose=0).signal, lambda: np.zeros((8, 8, 2, 20), np.int16)]
)
def test_no_enhancement_is_refused(make):
    with pytest.raises(InputError, match="Nothing in this series enhances"):
        compute_at_4_s(make())


def test_frames_in_reverse_are_refused():
    with pytest.raises(InputError, match="frames in order"):
        compute_at_4_s(build_phantom().signal[..., ::-1])


@pytest.mark.parametrize("blank", [0, np.nan])
def test_blank_background_and_a_missing_sample_change_nothing(blank):
    study = build_phantom()
    clean, signal = compute_at_4_s(study.signal), study.signal.astype(np.float32)
    signal[clean.baseline_signal < 60] = blank
    signal[study.tumour, 30] = np.nan
    enhancement = compute_at_4_s(signal)
    assert enhancement.baseline == clean.baseline
    assert enhancement.enhancing[study.tumour].all()
    assert not enhancement.enhancing[clean.baseline_signal < 60].any()


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint16])
def test_integers_do_not_overflow(dtype):
    signal = (build_phantom().signal * (np.iinfo(dtype).max / build_phantom().signal.max())).astype(dtype)
    enhancement, exact = compute_at_4_s(signal), compute_at_4_s(signal.astype(float))
    assert enhancement.uptake.min() < 0
    for name in ("baseline_signal", "peak", "early", "uptake"):
        np.testing.assert_allclose(getattr(enhancement, name), getattr(exact, name), atol=0.1)


def test_series_is_not_copied():
    signal = np.asfortranarray(np.tile(build_phantom().signal, (4, 4, 8, 1)))
    tracemalloc.start()
    compute_at_4_s(signal)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < signal.nbytes


def test_concentration_needs_no_baseline():
    times = 30.0 * np.arange(18)
    curves = np.linspace(0.5, 1, 36).reshape(6, 6, 1, 1) * np.exp(-times / 200)
    assert compute_enhancement(curves, times, is_concentration=True).enhancing.all()


@pytest.mark.parametrize(("name", "stops"), [("breast", (3, 4)), ("liver", (6, 7))])
def test_real_baselines(real_data, name, stops):
    study = datasets.load(name)
    enhancement = compute_enhancement(study.signal, study.times_s)
    assert enhancement.baseline.start == 0
    assert enhancement.baseline.stop in stops


@pytest.mark.parametrize("level", np.linspace(0.1, 0.9, 9))
def test_an_image_of_identical_voxels_enhances(level):
    curve = level * np.clip(np.arange(40) - 5, 0, 4) / 4
    signal = np.tile(curve.astype(np.float32), (12, 12, 1, 1))
    assert compute_enhancement(signal, 3.0 * np.arange(40), is_concentration=True).enhancing.all()


def test_drift_before_the_bolus_stays_in_the_baseline():
    curve = 100.0 + np.array([0, 4, 8, 10, *np.linspace(100, 80, 16)])
    signal = np.tile(curve, (6, 6, 1, 1))
    assert compute_enhancement(signal, 16.0 * np.arange(20)).baseline == slice(0, 4)
