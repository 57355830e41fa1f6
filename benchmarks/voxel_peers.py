"""The same jobs in dcelib and in other packages, each with its own default bounds and starting values.

Each function takes (voxels, samples) and returns the one quantity that is scored, in dcelib's units.
"""

import os
from functools import partial

import dcmri
import numpy as np
import osipy.dce
import pbrain.models
from osipy.common.parameter_map import ParameterMap
from osipy.common.types import DCEAcquisitionParams
from osipy.dce.concentration import signal_to_concentration
from osipy.dce.t1_mapping.vfa import compute_t1_vfa
from QbiPy.dce_models import dce_aif, tissue_concentration, tofts_model
from sepal import aifs, dce_fit, pk_models, t1_fit

from benchmarks.voxel_truth import HAEMATOCRIT, TIMES_S, plasma
from dcelib import fit_voxels
from dcelib.relaxometry import concentration, spgr, vfa_t1

os.environ.update(OMP_NUM_THREADS="1", OSIPY_NUM_THREADS="1")

AIF, FLIPS = plasma(TIMES_S), np.array([2.0, 5, 10, 15, 20, 30])
TR_MS, FLIP, RELAXIVITY, BASELINE, M0 = 5.0, 25.0, 4.5, 8, 1e4


def signal(curves, t1_s=1.0):
    return M0 * spgr(1 / (1 / t1_s + RELAXIVITY * curves), FLIP, TR_MS)


def _osipy(curves, model="extended_tofts", name="Ktrans", delay=False):
    fit = osipy.dce.fit_model(model, curves[:, None, None], AIF, TIMES_S, fit_delay=delay)
    return fit.parameter_maps[name].values


def _sepal(curves, model=pk_models.ExtendedTofts, name="ps", delay=False):
    tissue = model(TIMES_S, aifs.PatientSpecific(TIMES_S, AIF), fixed_delay=None if delay else 0)
    return dce_fit.ConcToPKP(tissue).proc_image(curves, dir=None)[model.PARAMETER_NAMES.index(name)]


def _qbipy(curves):
    aif = dce_aif.Aif(dce_aif.AifType.ARRAY, times=TIMES_S / 60, base_aif=AIF)
    return [tofts_model.solve_LLS(curve, aif, 0.0)[0] for curve in curves]


def _pbrain(curves):
    inputs = pbrain.models.CurveInputs(curves.T.copy(), AIF, TIMES_S)
    return pbrain.models.REGISTRY["extended_tofts"].fit(inputs).maps["ktrans"] / 100


def _dcmri(curves, kinetics="HF", delay=False):
    """dcmri fits signals, in molar units and seconds, so it is given T1 and M0 as known."""
    sequence = {"TR": TR_MS / 1000, "FA": FLIP, "r1": 1000 * RELAXIVITY, "n0": BASELINE, "R10": 1.0, "S0": M0}
    blood = {"t": TIMES_S, "ca": AIF * (1 - HAEMATOCRIT) / 1000, "H": HAEMATOCRIT}
    found = []
    for curve in curves:
        tissue = dcmri.Tissue(kinetics=kinetics, Ta=2.5 * delay, **sequence, **blood)
        if delay:
            tissue.set_free(Ta=[0, 10])
        tissue.train(TIMES_S, signal(curve), init_s0=False)
        found.append(60 * (tissue.PS if kinetics == "HF" else tissue.Fb * (1 - HAEMATOCRIT)))
    return found


def _osipy_conversion(signals, t1_s):
    t1 = ParameterMap(name="T1", symbol="T1", units="ms", values=1000 * t1_s[:, None, None], affine=np.eye(4))
    scan = DCEAcquisitionParams(tr=TR_MS, flip_angles=[FLIP], baseline_frames=BASELINE, relaxivity=RELAXIVITY)
    return signal_to_concentration(signals[:, None, None], t1, scan)[..., -1]


TOFTS = {
    "dcelib": lambda curves: fit_voxels(curves, TIMES_S, AIF, delay=False).ktrans,
    "qbipy (linearised)": _qbipy,
    "p-brain": _pbrain,
    "osipy": _osipy,
    "sepal": _sepal,
    "dcmri": _dcmri,
}
DELAYED = {
    "dcelib": lambda curves: fit_voxels(curves, TIMES_S, AIF).ktrans,
    **{name: partial(TOFTS[name], delay=True) for name in ("osipy", "sepal", "dcmri")},
}
EXCHANGE = {
    "dcelib": lambda curves: fit_voxels(curves, TIMES_S, AIF, "2cxm", delay=False).fp,
    "osipy": lambda curves: _osipy(curves, "2cxm", "Fp") / 100,
    "sepal": lambda curves: _sepal(curves, pk_models.TCXM, "fp") / 100,
    "dcmri": partial(_dcmri, kinetics="2CX"),
}
T1 = {
    "dcelib": lambda signals: vfa_t1(signals, FLIPS, TR_MS).t1_s,
    "osipy": lambda signals: (
        compute_t1_vfa(
            signal=signals[:, None, None], flip_angles=FLIPS, tr=TR_MS, method="nonlinear"
        ).t1_map.values
        / 1000
    ),
    "sepal": lambda signals: t1_fit.VFANonLinear(FLIPS, TR_MS / 1000).proc_image(signals, dir=None)[1],
    "dcmri": lambda signals: 1 / dcmri.vfa_nonlinear(signals, FLIPS, TR_MS / 1000)[0],
}
CONVERSION = {
    "dcelib": lambda s, t1_s: concentration(s, s[:, :BASELINE].mean(axis=1), t1_s, FLIP, TR_MS, RELAXIVITY)[
        :, -1
    ],
    "qbipy": lambda s, t1_s: tissue_concentration.signal_to_concentration(
        s, 1000 * t1_s, None, FLIP, TR_MS, RELAXIVITY, BASELINE
    )[:, -1],
    "osipy": _osipy_conversion,
    "dcmri": lambda s, t1_s: dcmri.conc_ss(s, TR_MS / 1000, FLIP, t1_s, r1=RELAXIVITY, n0=BASELINE)[:, -1],
}
