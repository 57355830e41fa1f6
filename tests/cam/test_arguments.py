import subprocess
import sys

import numpy as np
import pytest

from dcelib import InputError, cam_cm
from dcelib.phantoms.mixtures import mixture_phantom

PHANTOM = mixture_phantom(voxel_count=100)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"curves": PHANTOM.curves[0]}, "voxels, frames"),
        ({"curves": PHANTOM.curves.T}, "last axis"),
        ({"curves": "tumour.nii"}, "array of real numbers"),
        ({"curves": 0 * PHANTOM.curves}, "0 of 100 voxels enhance"),
        ({"curves": np.nan * PHANTOM.curves}, "0 of 100 voxels enhance"),
        ({"curves": PHANTOM.curves[:, :5], "times_s": PHANTOM.times_s[:5]}, "at least 6 frames"),
        ({"times_s": PHANTOM.times_s / 60}, "seconds, not minutes"),
        ({"times_s": PHANTOM.times_s * 1000}, "seconds, not milliseconds"),
        ({"times_s": PHANTOM.times_s[::-1]}, "increase"),
        ({"aif": PHANTOM.plasma[1:]}, "each of the 72 frames"),
        ({"aif": 0 * PHANTOM.plasma}, "rising above 0"),
        ({"compartments": 7}, "from 2 to 6"),
        ({"method": "best"}, "robust, paper"),
        ({"convolution": "rectangular"}, "continuous, rectangle"),
        ({"intensity_threshold": 5}, "below 1"),
        ({"dropped_frames": 70}, "from 0 to 66"),
        ({"scale_sd": -1}, "at least 0"),
        ({"plasma_scale": lambda plasma: np.nan}, "cannot be scaled"),
    ],
)
def test_invalid_argument_raises_input_error(arguments, message):
    with pytest.raises(InputError, match=message):
        cam_cm(**{"curves": PHANTOM.curves, "times_s": PHANTOM.times_s, **arguments})


def test_masked_samples_are_missing():
    mask = np.random.default_rng(0).random(PHANTOM.curves.shape) < 0.05
    masked = np.ma.array(np.where(mask, 99, PHANTOM.curves), mask=mask)
    expected = cam_cm(np.where(mask, np.nan, PHANTOM.curves), PHANTOM.times_s, PHANTOM.plasma)
    np.testing.assert_array_equal(cam_cm(masked, PHANTOM.times_s, PHANTOM.plasma).local, expected.local)


def test_default_method_does_not_import_scikit_learn():
    script = (
        "import sys, dcelib; from dcelib.phantoms.mixtures import mixture_phantom; "
        "p = mixture_phantom(voxel_count=100); dcelib.cam_cm(p.curves, p.times_s); "
        "assert 'sklearn' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
