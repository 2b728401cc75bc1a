"""The rules for fusing overlapping windows that the EDW paper compares, each as weights."""

import math
from bisect import bisect_right
from collections.abc import Callable

import torch
from torch import Tensor

from .tiling import Axis, Tiling
from .weights import (
    Distance,
    KernelWeights,
    NearestCentreWeights,
    SeparableWeights,
    Weights,
    centre_offsets,
    corner_offsets,
    nearest_centre_offsets,
    outer,
)

DISTANCES = ("euclidean", "manhattan", "chebyshev")
FUSIONS = ("edw", "average", "inverse_distance", "miscnn", "patchify")

_DISTANCES: dict[str, Distance] = {
    "euclidean": lambda offsets: outer(torch.add, [offset.square() for offset in offsets]).sqrt_(),
    "manhattan": lambda offsets: outer(torch.add, offsets),
    "chebyshev": lambda offsets: outer(torch.maximum, offsets),
}
# Stands in for a distance of zero, so that a window takes its own centre whole.
_SMALLEST_DISTANCE = 1e-20


def fusion_weights(fusion: str, distance: str, tiling: Tiling, dtype: torch.dtype, device: torch.device) -> Weights:
    """The weights of one of `FUSIONS`. Only "edw" and "inverse_distance" use `distance`, one of `DISTANCES`."""
    if len(tiling) == 1:  # Every rule gives a lone window the weight 1.
        return SeparableWeights(tiling, _uniform, dtype, device)
    if fusion == "edw":
        return _exponential_weights(distance, tiling, dtype, device)
    if fusion == "inverse_distance":
        distances = _DISTANCES[distance](corner_offsets(tiling))
        return KernelWeights(tiling, 1 / distances.clamp(_SMALLEST_DISTANCE), dtype, device)
    profiles: dict[str, Callable[[Axis], Tensor]] = {"average": _uniform, "miscnn": _halving, "patchify": _abutting}
    return SeparableWeights(tiling, profiles[fusion], dtype, device)


def _exponential_weights(distance: str, tiling: Tiling, dtype: torch.dtype, device: torch.device) -> Weights:
    """exp(-d), which underflows as it stands. Any factor that a voxel's windows share cancels, so scale by one."""
    if distance == "manhattan":  # The exponential of a sum is a product.
        return SeparableWeights(tiling, _exponential, dtype, device)
    measure, offsets, limits = _DISTANCES[distance], corner_offsets(tiling), torch.finfo(dtype)
    distances = measure(offsets)
    to_corner = distances.view(-1)[0].item()
    # exp(shift - d) puts the smallest weight as far below 1 as the largest possible sum is above it.
    shift = (to_corner - math.log(len(tiling))) / 2
    if shift - to_corner > math.log(limits.tiny):
        return KernelWeights(tiling, (shift - distances).exp_(), dtype, device)
    # Most of d is a multiple of the Manhattan distance, which separates. Only the rest needs a map.
    slope = measure([distances.new_ones(1)] * len(offsets)).item() / len(offsets)
    rest = distances - slope * outer(torch.add, offsets)
    if rest.max() < math.log(limits.eps / limits.tiny):  # so a product that underflows is below rounding
        return KernelWeights(tiling, rest.neg_().exp_(), dtype, device, lambda axis: _exponential(axis, slope))
    return NearestCentreWeights(tiling, measure, dtype, device)


def _exponential(axis: Axis, slope: float = 1.0) -> Tensor:
    return (slope * (nearest_centre_offsets(axis) - centre_offsets(axis))).exp()


def _uniform(axis: Axis) -> Tensor:
    return torch.ones(len(axis.starts), axis.width, dtype=torch.float64, device="cpu")


def _halving(axis: Axis) -> Tensor:
    """MIScnn's rule: where a window overlaps what is stitched so far, the two are averaged."""
    weights = _uniform(axis)
    for rank, start in enumerate(axis.starts[1:], 1):
        weights[rank, : axis.span(rank - 1).stop - start] /= 2
        for earlier in range(bisect_right(axis.starts, start - axis.width), rank):
            weights[earlier, start - axis.starts[earlier] :] /= 2
    return weights


def _abutting(axis: Axis) -> Tensor:
    """patchify's rule: paste a window, then the furthest one that leaves no gap, over it. The rest go unused."""
    weights = torch.zeros_like(_uniform(axis))
    rank = 0
    while rank < len(axis.starts) - 1:
        following = bisect_right(axis.starts, axis.span(rank).stop) - 1
        weights[rank, : axis.starts[following] - axis.starts[rank]] = 1
        rank = following
    weights[rank] = 1
    return weights
