"""Train the example config's small segmenter on patches, and score it under constant, Gaussian and EDW blending.

OMP_NUM_THREADS=1 python scripts/edw_segmenter.py HIPPOCAMPUS_DIR [--steps N] [--checkpoint segmenter.pt]
"""

import argparse
import time
from pathlib import Path

import torch
from monai.bundle import ConfigParser
from monai.inferers import Inferer, SlidingWindowInferer
from monai.losses import DiceCELoss
from monai.metrics import DiceHelper
from monai.transforms import LoadImage
from torch import Tensor, nn

from icnet_bundle.inferers import EDWInferer

EXAMPLE = Path(__file__).parents[1] / "docs" / "examples" / "edw_segmentation.json"
HELD_OUT = 30
PATCHES_PER_STEP = 8
OVERLAPS = (0.25, 0.5)

Case = tuple[Tensor, Tensor]  # image and labels, each (1, X, Y, Z)


def read_cases(folder: Path, config: ConfigParser) -> list[Case]:
    preprocess, load = config.get_parsed_content("preprocessing"), LoadImage(ensure_channel_first=True)
    return [
        (preprocess({"image": path})["image"].as_tensor(), torch.Tensor(load(folder / "labels" / path.name)))
        for path in sorted((folder / "images").glob("*.nii*"))
    ]


def random_patch(cases: list[Case], window: list[int]) -> Case:
    image, labels = cases[int(torch.randint(len(cases), ()))]
    starts = [int(torch.randint(size - width + 1, ())) for size, width in zip(image.shape[1:], window, strict=True)]
    box = (slice(None), *(slice(start, start + width) for start, width in zip(starts, window, strict=True)))
    return image[box], labels[box]


def train(network: nn.Module, cases: list[Case], window: list[int], steps: int) -> None:
    loss = DiceCELoss(to_onehot_y=True, softmax=True, batch=True)
    optimizer = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=1e-2, total_steps=steps)
    for _ in range(steps):
        images, labels = zip(*(random_patch(cases, window) for _ in range(PATCHES_PER_STEP)), strict=True)
        optimizer.zero_grad()
        loss(network(torch.stack(images)), torch.stack(labels)).backward()
        optimizer.step()
        schedule.step()


@torch.no_grad()
def score(network: nn.Module, inferer: Inferer, case: Case) -> tuple[float, float]:
    """The mean Dice of the foreground labels, and the CPU milliseconds of inference."""
    image, labels = case
    start = time.process_time()
    logits = inferer(image[None], network)
    milliseconds = 1000 * (time.process_time() - start)
    dice = DiceHelper(include_background=False, num_classes=logits.shape[1], get_not_nans=False, reduction="mean")
    return float(torch.as_tensor(dice(logits.argmax(1, keepdim=True), labels[None]))), milliseconds


def print_comparison(network: nn.Module, cases: list[Case], window: list[int], sw_batch_size: int) -> None:
    print("| Overlap | Blending | Dice | Less EDW's (standard error) | ms an image |\n|---|---|---|---|---|")
    for overlap in OVERLAPS:
        inferers = {
            "Constant": SlidingWindowInferer(window, sw_batch_size, overlap),
            "Gaussian": SlidingWindowInferer(window, sw_batch_size, overlap, mode="gaussian"),
            "EDW": EDWInferer(window, sw_batch_size, overlap),
        }
        # The inferers take turns on each case, so that a busy machine slows all alike.
        scores = torch.tensor([[score(network, inferer, case) for inferer in inferers.values()] for case in cases])
        dices, milliseconds = scores.permute(2, 1, 0)
        for name, dice, times in zip(inferers, dices, milliseconds, strict=True):
            gaps = dice - dices[-1]
            gap = "" if name == "EDW" else f"{gaps.mean():+.4f} ({gaps.std() / len(gaps) ** 0.5:.4f})"
            print(f"| {overlap} | {name} | {dice.mean():.4f} | {gap} | {times.mean():.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset_dir", type=Path, help=f"holds images/ and labels/; the last {HELD_OUT} are held out")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--checkpoint", type=Path, help="where to save the weights, for the example config")
    options = parser.parse_args()

    torch.manual_seed(0)
    config = ConfigParser(ConfigParser.load_config_file(EXAMPLE))
    network, window = config.get_parsed_content("network_def"), config["inferer#roi_size"]
    cases = read_cases(options.dataset_dir, config)
    if len(cases) <= HELD_OUT:
        parser.error(f"{options.dataset_dir / 'images'} holds {len(cases)} images; more than {HELD_OUT} are needed.")

    start = time.process_time()
    train(network, cases[:-HELD_OUT], window, options.steps)
    print(
        f"Trained for {options.steps} steps on {len(cases) - HELD_OUT} cases: {time.process_time() - start:.0f} CPU s"
    )
    if options.checkpoint:
        torch.save(network.state_dict(), options.checkpoint)
    print_comparison(network.eval(), cases[-HELD_OUT:], window, config["inferer#sw_batch_size"])


if __name__ == "__main__":
    main()
