"""Separable filters over the last three axes. Beyond its edges a volume counts as zero."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F


def separable_filter(volume: Tensor, taps: Sequence[float]) -> Tensor:
    """Correlates (..., X, Y, Z) with the same odd number of `taps` along each axis."""
    radius, depth = len(taps) // 2, volume.shape[-1]
    line = volume.new_tensor(taps)
    # With Z as the channels of a depthwise 2-D convolution, X and Y take one vectorised pass and no copy.
    planes = volume.reshape(-1, *volume.shape[-3:]).permute(0, 3, 1, 2)
    kernel = torch.outer(line, line).expand(depth, 1, -1, -1)
    across = F.conv2d(planes, kernel, padding=radius, groups=depth).permute(0, 2, 3, 1).reshape(volume.shape)
    padded = F.pad(across, (radius, radius))
    result = padded[..., :depth] * taps[0]
    for offset in range(1, len(taps)):
        result.add_(padded[..., offset : offset + depth], alpha=taps[offset])
    return result


def box_mean(volume: Tensor, radius: int) -> Tensor:
    """The mean over a cube of 2 * radius + 1 voxels."""
    return separable_filter(volume, [1 / (2 * radius + 1)] * (2 * radius + 1))


def gaussian_blur(volume: Tensor, sigma: float) -> Tensor:
    """A Gaussian of `sigma` voxels, cut off at two sigma."""
    radius = math.ceil(2 * sigma)
    taps = [math.exp(-((offset / sigma) ** 2) / 2) for offset in range(-radius, radius + 1)]
    return separable_filter(volume, [tap / sum(taps) for tap in taps])


def dilate(mask: Tensor, radius: int) -> Tensor:
    """Grows a boolean mask by a cube of 2 * radius + 1 voxels."""
    for axis in (-3, -2, -1):
        size, grown = mask.shape[axis], mask.clone()
        for offset in range(1, min(radius, size - 1) + 1):
            grown.narrow(axis, offset, size - offset).bitwise_or_(mask.narrow(axis, 0, size - offset))
            grown.narrow(axis, 0, size - offset).bitwise_or_(mask.narrow(axis, offset, size - offset))
        mask = grown
    return mask
