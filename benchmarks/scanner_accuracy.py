"""Errors of the default analysis on the simulated scanner.

    python benchmarks/scanner_accuracy.py clean inflow --seeds 3 --set motion=none

Errors are in percent: the tumour's median Ktrans / the median voxel's Ktrans / the worse compartment's kep.
Develop on seeds 0 to 99, and report on seeds from 1000.
"""

import argparse

import pandas as pd

from dcelib.comparison.scanner import TARGETS, score_scenarios, summarise_scores
from dcelib.phantoms.scanner import SCENARIOS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("scenarios", nargs="*", choices=list(SCENARIOS), help="default: all with a target")
    parser.add_argument("--seeds", type=int, default=3, help="number of seeds")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help="a setting")
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    settings = dict(pair.split("=", 1) for pair in arguments.set)
    rows = []
    for row in score_scenarios(arguments.scenarios or TARGETS, seeds, **settings):
        rows.append(row)
        print(
            "{scenario:<24} seed {seed:<5} {tumour_ktrans:+6.1f} / {voxel_ktrans:5.1f} / {kep:5.1f}  J={J}  "
            "covered: Ktrans {ktrans_covered:4.0%}, kep {kep_covered:4.0%}  aif={aif}".format(**row),
            flush=True,
        )
    print(f"\n{summarise_scores(pd.DataFrame(rows)).to_string()}")


if __name__ == "__main__":
    main()
