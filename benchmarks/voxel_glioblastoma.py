"""Ktrans beside the glioblastoma authors' maps: python -m benchmarks.voxel_glioblastoma FOLDER"""

import sys
from pathlib import Path

import numpy as np
from scipy.integrate import cumulative_trapezoid
from scipy.io import loadmat
from scipy.stats import spearmanr

from dcelib.voxels import fit_voxels, voxel_maps

ENHANCING_MM = 0.05  # the mean of the last 20 frames


def compare(folder, visit):
    """Measures of agreement in the enhancing voxels of one visit, with the delay off."""
    scan, published = (
        loadmat(Path(folder) / step / f"TCGA-06-0185-{visit}.mat", squeeze_me=True)
        for step in ("c01_preprocessed", "c02_postprocessed")
    )
    level = scan["Ct"][-20:].mean(axis=0)
    enhancing = level > ENHANCING_MM
    curves, times_s, aif = scan["Ct"].T[enhancing], 60 * scan["t"], scan["Cp"]
    ktrans, kep, vp = (
        published[f"map{name}"].T[scan["maskCt"].T > 0][enhancing] for name in ("Kt", "Kep", "Vp")
    )
    result = voxel_maps(curves, times_s, aif, delay=False)
    ours = result.fit.ktrans
    physical = (ktrans > 0) & (kep > 0) & (vp >= 0)
    determined = np.isin(result.maps["flag"].values, (0, 6, 7))
    apart = (ours > 2 * ktrans) | (ktrans > 2 * ours)
    with np.errstate(all="ignore"):
        return {
            "Voxels": len(ours),
            "Median late concentration, mM": np.median(level[enhancing]),
            "Median ratio": np.nanmedian(ours / ktrans),
            "Rank correlation": spearmanr(ours, ktrans)[0],
            "Share of the authors' fits with a negative parameter": 1 - physical.mean(),
            "Rank correlation without those": spearmanr(ours[physical], ktrans[physical])[0],
            "Rank correlation where our flag accepts Ktrans": spearmanr(ours[determined], ktrans[determined])[
                0
            ],
            "Share more than twofold apart": apart.mean(),
            "Median delay of those, when fitted, s": np.median(
                fit_voxels(curves[apart], times_s, aif).delay_s
            ),
            "Median gap from the authors to a linearised fit": np.nanmedian(
                np.abs(_linearised_ktrans(curves, scan["t"], aif) / ktrans - 1)
            ),
        }


def _linearised_ktrans(curves, minutes, aif):
    """Unbounded linear least squares on the integrated extended Tofts equation."""
    areas = (cumulative_trapezoid(values, minutes, initial=0) for values in (aif, -curves))
    design = np.stack(np.broadcast_arrays(*areas, aif), axis=-1)
    inflow, kep, vp = (np.linalg.pinv(design) @ curves[..., None])[..., 0].T
    return inflow - kep * vp


if __name__ == "__main__":
    visits = [compare(sys.argv[1], visit) for visit in (1, 2, 3)]
    print("| | Visit 1 | Visit 2 | Visit 3 |\n|---|---|---|---|")
    for name in visits[0]:
        print(f"| {name} |", " | ".join(f"{round(float(visit[name]), 3):g}" for visit in visits), "|")
