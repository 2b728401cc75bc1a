"""Compare the time and memory of EDW with MONAI's Gaussian blending, around an identity network, on the CPU.

OMP_NUM_THREADS=1 python scripts/edw_cost.py [--cases SIZE,WINDOW,OVERLAP ...] [--distance D] [--channels C] [--cache]
"""

import argparse
import itertools
import statistics
import time

import torch
from monai.inferers import Inferer, SlidingWindowInferer
from torch.profiler import ProfilerActivity, profile

from icnet_bundle.inferers import DISTANCES, EDWInferer

CASES = ["128,32,0.25", "128,64,0.25", "128,64,0.5", "128,96,0.25", "384,64,0.5", "384,96,0.25", "384,128,0.25"]


def cpu_seconds(inferer: Inferer, image: torch.Tensor) -> float:
    image = image.clone()  # MONAI's loop writes into what an identity network returns.
    start = time.process_time()
    inferer(image, torch.nn.Identity())
    return time.process_time() - start


def peak_megabytes(inferer: Inferer, image: torch.Tensor) -> float:
    """The most tensor memory held at once during the call: the result included, the input not."""
    image = image.clone()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        inferer(image, torch.nn.Identity())
    assert trace.profiler is not None
    changes = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in changes)) / 1e6


def compare(case: str, distance: str, channels: int, cache: bool, repeats: int) -> str:
    """One row of the table. The two inferers take turns, so that a busy machine slows both alike."""
    size, window, overlap = case.split(",")
    image = torch.rand(1, channels, *[int(size)] * 3)
    inferers = (
        SlidingWindowInferer([int(window)] * 3, overlap=float(overlap), cache_roi_weight_map=cache, mode="gaussian"),
        EDWInferer([int(window)] * 3, overlap=float(overlap), cache_roi_weight_map=cache, distance=distance),
    )
    gaussian_mb, edw_mb = (peak_megabytes(inferer, image) for inferer in inferers)  # also warms both up
    turns = [[cpu_seconds(inferer, image) for inferer in inferers] for _ in range(repeats)]
    gaussian_ms, edw_ms = (1000 * statistics.median(seconds) for seconds in zip(*turns, strict=True))
    return (
        f"| {size} | {window} | {overlap} | {gaussian_ms:.1f} | {edw_ms:.1f} | {edw_ms / gaussian_ms:.2f} "
        f"| {gaussian_mb:.0f} | {edw_mb:.0f} | {edw_mb / gaussian_mb:.2f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", default=CASES, metavar="SIZE,WINDOW,OVERLAP", help="cubes, in voxels")
    parser.add_argument("--distance", choices=DISTANCES, default="euclidean")
    parser.add_argument("--channels", type=int, default=1)
    parser.add_argument("--cache", action="store_true", help="set cache_roi_weight_map on both")
    parser.add_argument("--repeats", type=int, default=21)
    options = parser.parse_args()
    print("| Image | Window | Overlap | Gaussian, ms | EDW, ms | Ratio | Gaussian, MB | EDW, MB | Ratio |")
    print("|---" * 9 + "|")
    for case in options.cases:
        print(compare(case, options.distance, options.channels, options.cache, options.repeats), flush=True)


if __name__ == "__main__":
    main()
