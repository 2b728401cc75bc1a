"""Separable filters over the last three axes. Beyond its edges a volume counts as zero."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional as F


def separable_filter(volume: Tensor, x: Sequence[float], y: Sequence[float], z: Sequence[float]) -> Tensor:
    """Correlates (..., X, Y, Z) with an odd number of taps along each axis."""
    depth = volume.shape[-1]
    # With Z as the channels of a depthwise 2-D convolution, X and Y take one vectorised pass and no copy.
    planes = volume.reshape(-1, *volume.shape[-3:]).permute(0, 3, 1, 2)
    kernel = volume.new_tensor(np.outer(x, y)).expand(depth, 1, -1, -1)
    across = F.conv2d(planes, kernel, padding=(len(x) // 2, len(y) // 2), groups=depth)
    across, radius = across.permute(0, 2, 3, 1).reshape(volume.shape), len(z) // 2
    result = across * z[radius]
    for offset in range(1, min(radius, depth - 1) + 1):
        result[..., offset:].add_(across[..., :-offset], alpha=z[radius - offset])
        result[..., :-offset].add_(across[..., offset:], alpha=z[radius + offset])
    return result


def box_mean(volume: Tensor, radius: int) -> Tensor:
    """The mean over a cube of 2 * radius + 1 voxels."""
    return separable_filter(volume, *[[1 / (2 * radius + 1)] * (2 * radius + 1)] * 3)


def gaussian_blur(volume: Tensor, sigma: ArrayLike) -> Tensor:
    """A Gaussian of `sigma` voxels, or of one sigma for each axis, cut off at two sigma."""
    return separable_filter(volume, *map(_gaussian_taps, np.broadcast_to(sigma, 3).tolist()))


def sharpen(volume: Tensor, variance: float) -> Tensor:
    """Undoes a slight blur of this variance in squared voxels, such as the sixth that linear interpolation adds.

    A variance down to -0.5 blurs instead, and unlike `gaussian_blur` keeps the values at the edges.
    """
    padded = F.pad(volume.reshape(1, -1, *volume.shape[-3:]), [1] * 6, "replicate")
    taps = [-variance / 2, 1 + variance, -variance / 2]
    return separable_filter(padded, taps, taps, taps)[..., 1:-1, 1:-1, 1:-1].reshape(volume.shape)


def _gaussian_taps(sigma: float) -> list[float]:
    if sigma**2 <= 0.5:  # Sampled this narrowly, a Gaussian would fall short of its variance.
        return [sigma**2 / 2, 1 - sigma**2, sigma**2 / 2]
    radius = math.ceil(2 * sigma)
    taps = [math.exp(-((offset / sigma) ** 2) / 2) for offset in range(-radius, radius + 1)]
    return [tap / sum(taps) for tap in taps]


def dilate(mask: Tensor, radius: int) -> Tensor:
    """Grows a boolean mask by a cube of 2 * radius + 1 voxels."""
    for axis in (-3, -2, -1):
        size, grown = mask.shape[axis], mask.clone()
        for offset in range(1, min(radius, size - 1) + 1):
            grown.narrow(axis, offset, size - offset).bitwise_or_(mask.narrow(axis, 0, size - offset))
            grown.narrow(axis, 0, size - offset).bitwise_or_(mask.narrow(axis, offset, size - offset))
        mask = grown
    return mask
