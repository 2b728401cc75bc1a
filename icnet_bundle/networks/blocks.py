"""Convolutional parts that `PyramidICNet` and `BrainLocator` share."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def conv(inputs: int, outputs: int, size: int = 3, bias: bool = True) -> nn.Conv3d:
    """A convolution that keeps the size."""
    layer = nn.Conv3d(inputs, outputs, size, padding=size // 2, bias=bias)
    nn.init.kaiming_normal_(layer.weight, a=1 if size == 1 else 0.5)
    return layer


def conv_block(*widths: int) -> nn.Sequential:
    """Activated convolutions from each width to the next."""
    layers = [(conv(inputs, outputs), nn.LeakyReLU(0.1, inplace=True)) for inputs, outputs in pairwise(widths)]
    return nn.Sequential(*[layer for pair in layers for layer in pair])


def _halved(volume: Tensor) -> Tensor:
    """Means of 2x2x2 blocks. `avg_pool3d` is slower, and lacks bfloat16 on the CPU."""
    # With the channels last and no slices, the gradient comes back in the layout that the convolutions use.
    volume = volume.movedim(1, -1)
    for axis in (1, 2, 3):
        even, odd = volume.unflatten(axis, [-1, 2]).unbind(axis + 1)
        volume = even + odd
    return (volume / 8).movedim(-1, 1)


class _Up(nn.Module):
    def __init__(self, inputs: int, width: int, depth: int) -> None:
        super().__init__()
        self.narrow = conv(inputs, width, 1)
        self.body = conv_block(*[width] * (depth + 1))

    def forward(self, coarse: Tensor, skip: Tensor) -> Tensor:
        joined = skip + F.interpolate(self.narrow(coarse), scale_factor=2.0, mode="trilinear")
        return joined + self.body(joined)


class UNet(nn.Module):
    """Maps (B, 1, X, Y, Z) to the features of each decoder stage, coarsest first, in the weights' type.

    `widths` run from fine to coarse, halving the size each time. The decoder has one stage for each of
    `decoder_depths`, its number of convolutions.
    """

    def __init__(self, widths: list[int], decoder_depths: list[int]) -> None:
        super().__init__()
        self.down = nn.ModuleList([conv_block(inputs, width, width) for inputs, width in pairwise([1, *widths])])
        stages = zip(pairwise(widths[::-1]), decoder_depths, strict=False)
        self.up = nn.ModuleList([_Up(inputs, width, depth) for (inputs, width), depth in stages])

    def forward(self, images: Tensor, skipped: int = 0) -> list[Tensor]:
        """Leaves out the `skipped` finest stages."""
        skips: list[Tensor] = []
        weights_type: torch.dtype = self.up[0].narrow.weight.dtype  # type: ignore
        features = images.to(weights_type).contiguous(memory_format=torch.channels_last_3d)
        for block in self.down:
            features = block(_halved(features) if skips else features)
            skips.append(features)
        decoded = [skips.pop()]
        for index, stage in enumerate(self.up):
            if index + skipped < len(self.up):
                decoded.append(stage(decoded[-1], skips.pop()))
        return decoded[1:]
