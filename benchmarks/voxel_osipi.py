"""Errors on OSIPI's reference vectors: python -m benchmarks.voxel_osipi FOLDER"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from dcelib import fit_voxels, population, relaxometry

# OSIPI's absolute and relative tolerances, with flow in 1/min.
TOLERANCES = {
    "ktrans": (0.005, 0.1),
    "ps": (0.005, 0.1),
    "ve": (0.05, 0),
    "vp": (0.025, 0),
    "fp": (0.05, 0.1),
    "delay_s": (1, 0),
    "r1": (0.05, 0.05),
    "concentration": (1e-5, 1e-5),
    "blood": (1e-4, 0.01),
    "delayed blood": (0.1, 0.1),
}


def _numbers(text):
    return np.array(text.split(), float)


def _kinetic(model, table):
    table = table.rename(
        columns={"Ktrans": "ktrans", "C": "C_t", "ca": "cp_aif", "arterial_delay": "delay_s"}
    )
    if model == "patlak":
        table = table.rename(columns={"ps": "ktrans"})
    if "fp" in table:
        table["fp"] /= 100
    delay = "delay_s" in table and bool(table["delay_s"].any())
    fits = [fit_voxels(*map(_numbers, (c.C_t, c.t, c.cp_aif)), model, delay) for c in table.itertuples()]
    names = [name for name in TOLERANCES if name in table and (delay or name != "delay_s")]
    return {name: ([getattr(fit, name) for fit in fits], table[name]) for name in names}


def _t1(table):
    def r1(tr_to_ms, b1):
        return [
            1 / relaxometry.vfa_t1(_numbers(c.s), _numbers(c.FA), _numbers(c.TR)[0] * tr_to_ms, scale).t1_s
            for c, scale in zip(table.itertuples(), np.broadcast_to(b1, len(table)))
        ]

    if "R1" in table:
        return {"r1": (r1(1000, 1), table["R1"])}
    references = 1000 / table[[" T1 nonlinear", " T1 nonlinear B1cor"]].to_numpy().T
    return {"r1": ([r1(1, 1), r1(1, table["B1"] / 100)], references)}


def _concentration(table):
    found = []
    for case in table.itertuples():
        signal = _numbers(case.s)
        baseline = signal[1 : case.numbaselinepts].mean()  # the reference leaves out the first frame
        found.append(
            relaxometry.concentration(signal, baseline, case.T1base, case.FA, 1000 * case.TR, case.r1)
        )
    return {"concentration": (np.concatenate(found), np.concatenate([_numbers(c) for c in table["conc"]]))}


def _blood(curve, seconds, name, table):
    arrival_s = table.get("delay", 0)
    return {name: (curve(seconds * table["time"] - arrival_s), table["Cb"])}


CHECKS = {
    "dce_DRO_data_extended_tofts": partial(_kinetic, "extended_tofts"),
    **{
        f"{model}_sd_{noise}_delay_{delay}": partial(_kinetic, model)
        for model, noise in [("patlak", 0.02), ("2cum", 0.0025), ("2cxm", 0.001)]
        for delay in (0, 5)
    },
    "t1_brain_data": _t1,
    "t1_prostate_data": _t1,
    "SI2Conc_data": _concentration,
    "ParkerAIF_ref": partial(_blood, population.parker, 60, "blood"),
    "ParkerAIF_ref_with_delay": partial(_blood, population.parker, 60, "delayed blood"),
    "GeorgiouAIF_ref": partial(_blood, population.georgiou, 60, "blood"),
    "preclinicalAIF_ref": partial(_blood, population.mcgrath, 1, "blood"),
    "preclinicalAIF_ref_delay": partial(_blood, population.mcgrath, 1, "blood"),
}


def errors(folder, name):
    """For each quantity in a file: the largest error, and the largest share of the tolerance used."""
    result = {}
    for quantity, pair in CHECKS[name](pd.read_csv(Path(folder) / f"{name}.csv")).items():
        found, reference = (np.asarray(values, float) for values in pair)
        absolute, relative = TOLERANCES[quantity]
        error = np.abs(found - reference)
        result[quantity] = error.max(), (error / (absolute + relative * np.abs(reference))).max()
    return result


if __name__ == "__main__":
    print("| File | Largest error | Share of tolerance |\n|---|---|---|")
    for name in CHECKS:
        found = errors(sys.argv[1], name)
        largest = ", ".join(f"{quantity} {error:.2g}" for quantity, (error, _) in found.items())
        print(f"| `{name}` | {largest} | {np.max([share for _, share in found.values()]):.0%} |")
