"""The simulation study of Chen 2011 (section IV-B): every method on one phantom, and tables of many."""

from itertools import product

import numpy as np
import pandas as pd
from IPython.display import HTML
from pandas.io.formats.style import Styler

from dcelib import bundled
from dcelib.cam import cam_cm
from dcelib.cam.result import Compartments
from dcelib.comparison import chen
from dcelib.errors import InputError
from dcelib.phantoms.chen import METHODS, PARAMETERS, SCENARIOS, SETTING, ChenPhantom, chen_phantom

MAP_ERRORS = ["map_fast", "map_slow", "map_plasma"]
MAP_SETTING = (1, 15)  # where the paper compares maps (Fig. 4)


def jobs(scenarios: list[int], snrs_db: list[float], replicates: int, seed: int) -> list[tuple]:
    """The arguments of `replicate` for a whole study, each with a seed of its own."""
    if replicates < 2:
        raise InputError(f"A standard deviation needs at least 2 replicates (given {replicates}).")
    settings = [*product(np.ravel(scenarios).tolist(), np.ravel(snrs_db).tolist())] * replicates
    seeds = np.random.default_rng(seed).integers(2**31, size=len(settings))
    return [(*setting, int(job_seed)) for setting, job_seed in zip(settings, seeds)]


def unmix(phantom: ChenPhantom, method: str) -> Compartments:
    """One of the three CAM-CM entries of `METHODS`, told that J is 3 as in the paper."""
    plasma = phantom.plasma if method == "robust_with_input" else None
    algorithm = "paper" if method == "cam_cm" else "robust"
    return cam_cm(phantom.curves, phantom.times_s, plasma, 3, algorithm, "rectangle")  # type: ignore[arg-type]


def preferred(cam: Compartments) -> int:
    """The J with the least description length, whichever J was used."""
    return min(cam.mdl, key=cam.mdl.__getitem__)


def replicate(scenario: int, snr_db: float, seed: int) -> pd.DataFrame:
    """A row of estimates for each method on one phantom. IML-CM runs only at `MAP_SETTING`."""
    phantom = chen_phantom(scenario, snr_db, seed)
    start = chen.random_start(np.random.default_rng([seed, 1]))
    rows: dict[str, dict[str, float]] = {}

    def get_constants(fit: chen.Kinetics | Compartments) -> dict[str, float]:
        return dict(zip(PARAMETERS, [*fit.ktrans, *fit.kep]))

    def compute_map_errors(local: np.ndarray) -> dict[str, float]:
        return dict(zip(MAP_ERRORS, chen.map_rmse(local, phantom.local, phantom.ktrans)))

    for variant, maps, first in [
        ("", phantom.local, start),
        ("_from_truth", phantom.local, chen.Kinetics(phantom.ktrans, phantom.kep)),
        ("_by_volume", phantom.fractions, start),
    ]:
        regions = chen.region_curves(phantom.curves, maps)
        rows[f"classic_cm{variant}"] = get_constants(chen.classic_cm(regions, phantom.times_s, first))
        rows[f"iqml{variant}"] = get_constants(chen.region_iqml(regions, phantom.times_s, first))
    for method in ("cam_cm", "robust", "robust_with_input"):
        cam = unmix(phantom, method)
        lengths = {f"mdl_{count}": length for count, length in cam.mdl.items()}
        rows[method] = (
            get_constants(cam) | compute_map_errors(cam.local) | {"chosen": preferred(cam)} | lengths
        )
    if (scenario, snr_db) == MAP_SETTING:
        kep, local = chen.iml_cm(phantom.curves, phantom.times_s, start)
        rows["iml_cm"] = dict(zip(PARAMETERS[2:], kep)) | compute_map_errors(local)
    labels = {"scenario": scenario, "snr_db": snr_db, "seed": seed}
    return pd.DataFrame([labels | {"method": method} | row for method, row in rows.items()])


def random_half(
    curves: np.ndarray, times_s: np.ndarray, seed: int, aif: np.ndarray | None = None
) -> pd.DataFrame:
    """The two rates that each CAM-CM finds in a random half of the (voxels, frames) curves."""
    half = np.random.default_rng(seed).permutation(curves)[::2]
    rates = [cam_cm(half, times_s, aif, 3, method).kep for method in ("paper", "robust")]
    return pd.DataFrame(rates, pd.Index(["cam_cm", "robust"], name="method"), PARAMETERS[2:])


def published(name: str) -> pd.DataFrame:
    """The paper's values in `data/chen2011_<name>.csv`."""
    return pd.read_csv(bundled.DATA / f"chen2011_{name}.csv", comment="#")


def beside_paper(runs: pd.DataFrame, methods: list[str], table: str) -> pd.DataFrame:
    """Mean and SD of the `methods` for each setting and parameter, with those of the paper's `table`.

    `source` is "here" or "paper". Settings that were not run are left out.
    """
    keys = [*SETTING, "parameter"]
    complete = runs[runs.method.isin(methods)].dropna(subset=PARAMETERS)  # IML-CM has no Ktrans of its own
    values = complete.melt([*SETTING, "method"], PARAMETERS, "parameter")
    here = values.groupby([*keys, "method"]).value.agg(mean="mean", sd="std").reset_index()
    paper = published(table).merge(here[[*keys, "method"]], validate="one_to_one")
    both = pd.concat([paper.assign(source="paper"), here.assign(source="here")], ignore_index=True)
    truth = [np.ravel(SCENARIOS[s])[PARAMETERS.index(p)] for s, p in zip(both.scenario, both.parameter)]
    return both.assign(truth=truth)[[*keys, "truth", "method", "source", "mean", "sd"]]


def as_printed(table: pd.DataFrame, rows: list[str], folded: str = "") -> HTML:
    """A table of mean ± SD with a column for each method and source; a long one is `folded` under a label."""
    spread = table.sd.map("\u00a0±\u00a0{:.3f}".format, na_action="ignore").fillna("")
    cells = table.assign(text=table["mean"].map("{:.3f}".format) + spread)
    wide = cells.pivot(index=rows, columns=["method", "source"], values="text")
    order = [pair for pair in product(METHODS, ["paper", "here"]) if pair in wide]
    html = wide[order].rename(columns=METHODS).rename_axis(columns=[None, None]).to_html(na_rep="")
    return HTML(f"<details><summary>{folded}</summary>{html}</details>" if folded else html)


def as_percent(fractions: pd.DataFrame, caption: str) -> Styler:
    """A table of fractions for a notebook to show, with the methods' names spelt out."""
    named = fractions.rename(index=METHODS, columns=METHODS).style.format("{:,.1%}", na_rep="")
    return named.set_caption(caption).set_table_styles(
        [{"selector": "caption", "props": "font-weight: bold"}]
    )


def relative_rmse(table: pd.DataFrame) -> pd.DataFrame:
    """Bias and SD together as a fraction of the truth, averaged over the settings of `beside_paper`."""
    errors = table.assign(error=np.hypot(table["mean"] - table.truth, table.sd) / table.truth)
    return errors.pivot_table("error", ["method", "source"], "parameter")[PARAMETERS]


def median_error(runs: pd.DataFrame) -> pd.DataFrame:
    """Each method's median of |estimate / truth - 1|, which a few outliers cannot move."""
    truth = np.array([np.ravel(SCENARIOS[scenario]) for scenario in runs.scenario])
    return (runs[PARAMETERS] / truth - 1).abs().groupby(runs.method).median()


def bias_reductions(table: pd.DataFrame) -> pd.DataFrame:
    """1 - |bias| / |the peer's bias| for each setting of `beside_paper` (section IV-A)."""
    keys = [*SETTING, "parameter", "source"]
    biases = table.assign(bias=(table["mean"] - table.truth).abs())[[*keys, "method", "bias"]]
    is_peer = biases.method.isin(["classic_cm", "iqml"])
    pairs = biases[~is_peer].merge(biases[is_peer].set_axis([*keys, "peer", "peer_bias"], axis=1))
    return pairs.assign(reduction=1 - pairs.bias / pairs.peer_bias).drop(columns=["bias", "peer_bias"])


def map_comparison(runs: pd.DataFrame) -> pd.DataFrame:
    """Mean and SD of the map errors (eq. 30) and rates at `MAP_SETTING`, beside the paper's."""
    mapped = runs[(runs[SETTING] == MAP_SETTING).all(axis=1)].dropna(subset=MAP_ERRORS)
    values = mapped.melt("method", MAP_ERRORS + PARAMETERS[2:], "parameter")
    here = values.groupby(["method", "parameter"]).value.agg(mean="mean", sd="std").reset_index()
    return pd.concat(
        [published("maps").assign(source="paper"), here.assign(source="here")], ignore_index=True
    )
