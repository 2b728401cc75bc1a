"""One paper's tables and figures, on the CPU.

    python scripts/papers icnet DATA
    python scripts/papers edw DATA

DATA holds the scans that docs/papers.md describes. Every step is kept under --work, so a second run resumes.
After a change to the code, the data or the shipped weights, use a new folder.
"""

import argparse
import sys
from pathlib import Path

from icnet_bundle.startup import load_libraries

load_libraries()
sys.path.append(str(Path(__file__).resolve().parents[1] / "benchmark"))

import edw_paper  # noqa: E402
import icnet_paper  # noqa: E402
import torch  # noqa: E402
from cases import Pairs  # noqa: E402
from methods import METHODS  # noqa: E402
from tools import Bench  # noqa: E402
from training import Training  # noqa: E402


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("paper", choices=["icnet", "edw"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, default=Path("results/papers"), help="for models, steps and tables")
    parser.add_argument("--spacing", type=int, choices=[1, 2], default=2, help="mm; the papers use 1")
    parser.add_argument("--steps", type=positive, default=500, help="of training, for each network")
    parser.add_argument("--published_rate", action="store_true", help="train at the configs' own rate, unclipped")
    icnet, edw = parser.add_argument_group("icnet"), parser.add_argument_group("edw")
    icnet.add_argument("--targets", type=positive, default=3, help="people to segment, of at most 10")
    icnet.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    icnet.add_argument("--peers", type=Path, default=Path(".peers"), help="ANTs' environment, made if missing")
    edw.add_argument("--pairs", type=positive, default=4, help="for the fusions by network, of at most 14")
    edw.add_argument("--stride_pairs", type=positive, default=1, help="for the strides")
    edw.add_argument("--strides", nargs="+", type=int, choices=edw_paper.STRIDES_MM, default=edw_paper.STRIDES_MM)
    options = parser.parse_args()
    for folder in ("ixi", "manual", *(["landmarks"] if options.paper == "icnet" else [])):
        if not (options.data / folder / "images").is_dir():
            parser.error(f"{options.data}: has no {folder}/images")
    return options


@torch.no_grad()
def main() -> None:
    options = parse()
    data, work, spacing = options.data.absolute(), options.work.absolute(), options.spacing
    budget = work / f"{spacing}mm_{options.steps}steps{'_published_rate' * options.published_rate}"
    training = Training(data / "ixi", budget / "models", work / "cache", spacing, options.steps, options.published_rate)
    bench, pairs = Bench(data, budget, options.peers.absolute()), Pairs(work / f"pairs_{spacing}mm", spacing)
    if options.paper == "icnet":
        icnet_paper.run(training, bench, pairs, options.methods, options.targets)
    else:
        edw_paper.run(training, bench, pairs, options.pairs, options.stride_pairs, options.strides)


main()
