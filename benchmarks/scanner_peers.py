"""Other packages on the simulated scanner, from signal to Ktrans.

The peers are no dependency of dcelib. Install them into a directory of their own, and add it to PYTHONPATH:

    uv pip install --target .peers --no-deps osipy==0.1.4 dcmri==0.6.20

Each function takes a study and (n, 3) tumour voxels, and returns their Ktrans in 1/min. Each is given the
true baseline frames, T1, relaxivity and haematocrit. Neither package corrects motion or calibrates an artery.
"""

from types import SimpleNamespace
from unittest.mock import patch

import dcmri
import numpy as np
import osipy.dce
from osipy.common.aif import detection
from osipy.common.exceptions import AIFError
from osipy.common.types import DCEAcquisitionParams

from dcelib._utils.curves import has_slow_frames

VESSEL_VOXEL_COUNT = 10


def count_baseline_frames(study):
    blur_s = study.truth["switches"].temporal_blur * study.truth["switches"].frame_time
    return int((study.times_s + blur_s / 2 < study.truth["arrival_s"]).sum())


def get_vessel_signal(study):
    """(frames,): the mean of the voxels that hold most artery, else most vein; None without either."""
    for fraction in (study.truth["artery_fraction"], study.truth["vein_fraction"]):
        if fraction.any():
            return study.signal[fraction >= np.sort(fraction, axis=None)[-VESSEL_VOXEL_COUNT]].mean(axis=0)
    return None


def convert_with_osipy(study, signal, t1_s):
    stated = study.stated
    protocol = DCEAcquisitionParams(
        tr=stated["tr_ms"],
        flip_angles=[stated["flip"]],
        baseline_frames=count_baseline_frames(study),
        relaxivity=stated["relaxivity"],
        t1_assumed=1000 * t1_s,
    )
    return osipy.dce.signal_to_concentration(signal.astype(float), None, protocol)


def fit_with_osipy(study, voxels, blood):
    curves = convert_with_osipy(study, study.signal[tuple(voxels.T)][:, None, None], study.stated["t1"])
    plasma, delay = blood / (1 - study.stated["haematocrit"]), not has_slow_frames(study.times_s)
    fit = osipy.dce.fit_model("extended_tofts", curves, plasma, study.times_s, fit_delay=delay)
    return np.ravel(fit.parameter_maps["Ktrans"].values)


def run_osipy_automatic(study, voxels):
    """With the voxels that its own search finds within the body.

    In 0.1.4 that search raises on two of its own classes' signatures, so both are replaced by namespaces.
    """
    baseline = study.signal[..., : count_baseline_frames(study)].mean(axis=-1)
    body = baseline > 0.5 * np.median(baseline[study.tumour])
    dataset = SimpleNamespace(data=study.signal.astype(float), time=study.times_s)
    try:
        with patch.object(detection, "ArterialInputFunction", SimpleNamespace):
            artery = detection.detect_aif(dataset, roi_mask=body).voxel_mask
    except AIFError:
        return np.full(len(voxels), np.nan)
    signal = study.signal[artery].mean(axis=0)[None, None, None]
    return fit_with_osipy(study, voxels, convert_with_osipy(study, signal, study.stated["blood_t1"]).ravel())


def get_blood_curve(study):
    """Blood mM in the true vessel; without one, the true curve at the frames, as a population curve gives."""
    signal = get_vessel_signal(study)
    if signal is None:
        return study.truth["plasma"] * (1 - study.stated["haematocrit"])
    return convert_with_osipy(study, signal[None, None, None], study.stated["blood_t1"]).ravel()


def run_osipy_given_vessel(study, voxels):
    return fit_with_osipy(study, voxels, get_blood_curve(study))


def run_dcmri_given_vessel(study, voxels):
    """dcmri has no search for an artery. It fits signals, in molar units and seconds."""
    stated, delay = study.stated, not has_slow_frames(study.times_s)
    sequence = {"TR": stated["tr_ms"] / 1000, "FA": stated["flip"], "r1": 1000 * stated["relaxivity"]}
    sequence |= {"n0": count_baseline_frames(study), "R10": 1 / stated["t1"]}
    blood = {"t": study.times_s, "ca": get_blood_curve(study) / 1000, "H": stated["haematocrit"]}
    ktrans = []
    for signal in study.signal[tuple(voxels.T)].astype(float):
        tissue = dcmri.Tissue(kinetics="HF", Ta=2.5 * delay, **sequence, **blood)
        if delay:
            tissue.set_free(Ta=[0, 10])
        try:
            tissue.train(study.times_s, signal)
        except RuntimeError, ValueError:  # no convergence
            tissue.PS = np.nan
        ktrans.append(60 * tissue.PS)
    return np.array(ktrans)


PEERS = {
    "osipy, automatic": run_osipy_automatic,
    "osipy, vessel given": run_osipy_given_vessel,
    "dcmri, vessel given": run_dcmri_given_vessel,
}
