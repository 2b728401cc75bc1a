"""Our presets beside greedy and ANTs SyN.

    python scripts/benchmark DATA [SUITE ...] [--tools TOOL ...]

DATA holds the scans that docs/benchmarks.md describes. Each suite prints its means and saves every case as CSV.
The measurements of the other commands are scripts of their own in this folder.
"""

import argparse
import re
from itertools import islice
from pathlib import Path

from icnet_bundle.startup import load_libraries

load_libraries()

import accuracy  # noqa: E402
import any_brain  # noqa: E402
import numpy as np  # noqa: E402
import plausibility  # noqa: E402
import robustness  # noqa: E402
import speed  # noqa: E402
from tools import PEERS, PRESETS, Bench  # noqa: E402

from icnet_bundle.io import write_table  # noqa: E402

SUITES = {
    suite.__name__: (suite, tools)
    for suite, tools in (
        (accuracy.pairs, (*PRESETS, "default@0.5", "default@2", "default@4", "greedy", "greedy-tuned", "ants")),
        (speed.speed, (*PRESETS, "greedy", "ants")),
        (speed.batch, ("default", "greedy")),
        (speed.crowd, ("default",)),
        (accuracy.heads, ("default", "greedy")),
        (accuracy.stripping, ("default",)),
        (accuracy.template, ("default", "greedy")),
        (accuracy.landmarks, ("default", "greedy")),
        (accuracy.dkt, ("default", "greedy")),
        (plausibility.symmetry, ("default",)),
        (plausibility.sulci, ("default",)),
        (plausibility.modulation, ("default",)),
        (plausibility.one_person, ("default",)),
        (plausibility.contrast_agent, ("default",)),
        (plausibility.rescan, ("default",)),
        (any_brain.newborns, ("default", "greedy", "ants")),
        (any_brain.newborns_t1, ("default", "greedy", "greedy-nmi", "ants")),
        (any_brain.mice, ("default", "greedy", "ants")),
        (any_brain.macaques, ("default", "greedy", "ants")),
        (any_brain.clinical, ("default",)),
        (any_brain.hardships, ("default",)),
        (any_brain.ct, ("affine",)),
        (any_brain.brain_mask, ("affine",)),
        (accuracy.contrast, ("fast", "default")),
        (robustness.affine, ("affine",)),
        (robustness.rigid, ("affine",)),
        (robustness.slabs, ("affine",)),
        (robustness.masks, ("default",)),
        (robustness.lesion, ("default",)),
        (robustness.suspects, ("default",)),
        (robustness.misaligned, ("affine",)),
        (robustness.repeat, ("default",)),
        (speed.large, ("default",)),
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("suites", nargs="*", default=["pairs", "speed"], help=", ".join(SUITES))
    parser.add_argument(
        "--tools", nargs="+", help=", ".join([*PRESETS, *PEERS, "affine", "paper", "PRESET[@SMOOTHNESS][:RUN_DIR]"])
    )
    parser.add_argument("--cases", type=int, help="stop after this many cases")
    parser.add_argument("--work", type=Path, default=Path("results/benchmark"), help="for fields and figures")
    parser.add_argument("--peers", type=Path, default=Path(".peers"), help="the peers' environment, made if missing")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"unknown suite {', '.join(unknown)}")
    bench = Bench(options.data.absolute(), options.work.absolute(), options.peers.absolute())
    for name in options.suites:
        suite, usual_tools = SUITES[name]
        for tool in options.tools or usual_tools:
            rows = list(islice(suite(bench, tool), options.cases))
            table = bench.work / f"{name}_{re.sub('[:/]', '_', tool)}.csv"
            write_table(table, list(rows[0]), [list(row.values()) for row in rows])
            means = (f"{key} {np.mean([row[key] for row in rows]):.4f}" for key in rows[0] if key != "case")
            print(f"{name:10} {tool:13} {len(rows):3} cases:", ", ".join(means), flush=True)


main()
