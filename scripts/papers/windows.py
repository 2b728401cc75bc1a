"""Every fusion of a network's windows from one pass, and a measure of the seams that each leaves."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from monai.inferers import SlidingWindowInferer
from torch import Tensor

from icnet_bundle.inferers.canvas import Canvas
from icnet_bundle.inferers.fusions import fusion_weights
from icnet_bundle.inferers.tiling import Axis, Tiling
from icnet_bundle.networks.two_way import TwoWayNetwork
from icnet_bundle.workflows.settings import bfloat16_is_faster

GAUSSIAN, WHOLE = "Gaussian", "whole volume"
RULES = {
    "average": ("average", "euclidean"),
    "inverse distance": ("inverse_distance", "euclidean"),
    "MIScnn": ("miscnn", "euclidean"),
    "patchify": ("patchify", "euclidean"),
    "EDW": ("edw", "euclidean"),
    "EDW Manhattan": ("edw", "manhattan"),
    "EDW Chebyshev": ("edw", "chebyshev"),
}
WINDOWS_A_CALL = 4


class CpuClock(Counter[str]):
    """CPU seconds by name."""

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        start = time.process_time()
        yield
        self[name] += time.process_time() - start  # type: ignore[assignment]


def fused_fields(network: TwoWayNetwork, images: Tensor, window: int, stride: int) -> dict[str, tuple[Tensor, float]]:
    """By fusion: the forward field (3, X, Y, Z) for `images` (2, X, Y, Z), and the CPU seconds it would take alone.

    MONAI's Gaussian inferer cuts the windows, and each prediction is also added to one canvas for each of `RULES`.
    Keeping the predictions instead would take 8 GB at the finest stride.
    """
    clock, shape = CpuClock(), images.shape[1:]
    tiling = Tiling(tuple(Axis.covering(size, window, stride) for size in shape))
    canvases = {}
    for name, rule in RULES.items():
        with clock(name):
            weights = fusion_weights(*rule, tiling, torch.float32, images.device)
            canvases[name] = Canvas(torch.zeros(1, 3, *shape), tiling, weights, torch.float32)

    def predict(patches: Tensor, boxes: list[list[slice]]) -> Tensor:
        with clock("network"):
            fields = _forward(network, patches)
        for field, box in zip(fields, boxes, strict=True):
            ranks = tuple(axis.starts.index(span.start) for axis, span in zip(tiling.axes, box[2:], strict=True))
            for name, canvas in canvases.items():
                with clock(name):
                    canvas.add(0, ranks, field)
        return fields

    inferer = SlidingWindowInferer([window] * 3, WINDOWS_A_CALL, 1 - stride / window, "gaussian", with_coord=True)
    with clock("pass"):
        gaussian = inferer(images[None], predict)
    fused = {name: (canvas.finish()[0], clock["network"] + clock[name]) for name, canvas in canvases.items()}
    fused[GAUSSIAN] = gaussian[0], clock["pass"] - sum(clock[name] for name in RULES)
    with clock(WHOLE):
        whole = _forward(network, images[None])[0]
    return fused | {WHOLE: (whole, clock[WHOLE])}


def _forward(network: TwoWayNetwork, pairs: Tensor) -> Tensor:
    with torch.autocast("cpu", enabled=bfloat16_is_faster("cpu")):
        return network.one_way(pairs.contiguous(memory_format=torch.channels_last_3d)).contiguous()


def seam_ratio(field: Tensor, brain: Tensor, stride: int) -> float:
    """How much the field's steps between neighbours stand out on the worst set of planes `stride` voxels apart.

    It is that set's mean step over the mean of all sets, so 1 means no grid. Every offset is tried, because the
    average breaks where a window ends, and EDW half-way between two centres.
    """
    steps, counts = torch.zeros(stride), torch.zeros(stride)
    for axis in range(3):
        inside = brain.movedim(axis, 0)[1:]
        lengths = field.movedim(axis + 1, 1).diff(dim=1).square().sum(0).sqrt()
        offsets = torch.arange(len(inside)) % stride
        steps.index_add_(0, offsets, (lengths * inside).sum((1, 2)))
        counts.index_add_(0, offsets, inside.sum((1, 2)).float())
    return float((steps / counts).max() / (steps / counts).mean())
