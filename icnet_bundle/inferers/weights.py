"""Three ways to get each window's share of a voxel. The shares of a voxel sum to one.

Normalising the weights, and not the weighted sum, keeps every product within the range of the predictions.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Protocol

import torch
from torch import Tensor

from .tiling import Axis, Tiling, Window

Distance = Callable[[Sequence[Tensor]], Tensor]
"""From non-negative offsets along each axis, (X,), (Y,), ..., to the distances on their grid, (X, Y, ...)."""


class Weights(Protocol):
    def __call__(self, window: Window, rows: slice) -> Tensor:
        """The window's shares on `rows` of its first axis: (rows, Y, ...)."""


def outer(operation: Callable[[Tensor, Tensor], Tensor], vectors: Sequence[Tensor]) -> Tensor:
    """Combine (X,), (Y,), ... into (X, Y, ...), with only the last operation at full size."""
    return reduce(lambda grid, vector: operation(vector.view(-1, *[1] * grid.ndim), grid), reversed(vectors))


def centre_offsets(axis: Axis) -> Tensor:
    """How far each voxel of a window is from its centre, in input voxels: (width,), float64."""
    return (torch.arange(axis.width, dtype=torch.float64, device="cpu") - (axis.width - 1) / 2).abs() * axis.spacing


def nearest_centre_offsets(axis: Axis) -> Tensor:
    """`centre_offsets` of whichever window is nearest, at each voxel of each window: (windows, width)."""
    offsets = centre_offsets(axis)
    nearest = offsets.new_full((axis.size,), torch.inf)
    for rank in range(len(axis.starts)):
        nearest[axis.span(rank)].clamp_(max=offsets)
    return torch.stack([nearest[axis.span(rank)] for rank in range(len(axis.starts))])


class SeparableWeights:
    """Weights that are a product over the axes. `profile` gives an axis's, unnormalised: (windows, width)."""

    def __init__(
        self, tiling: Tiling, profile: Callable[[Axis], Tensor], dtype: torch.dtype, device: torch.device
    ) -> None:
        self._shares = [self._normalised(axis, profile(axis)).to(dtype).to(device) for axis in tiling.axes]

    @staticmethod
    def _normalised(axis: Axis, weights: Tensor) -> Tensor:
        total = weights.new_zeros(axis.size)
        for rank, row in enumerate(weights):
            total[axis.span(rank)].add_(row)
        return torch.stack([row / total[axis.span(rank)] for rank, row in enumerate(weights)])

    def __call__(self, window: Window, rows: slice) -> Tensor:
        first, *others = (shares[rank] for shares, rank in zip(self._shares, window, strict=True))
        return outer(torch.mul, [first[rows], *others])


class KernelWeights:
    """One map for all windows: `falloff` of the distance to the centre, which must stay a normal number in `dtype`."""

    def __init__(
        self,
        tiling: Tiling,
        distance: Distance,
        falloff: Callable[[Tensor], Tensor],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        # Distances need float64, since exp turns their absolute error into a relative one. Symmetry pays for that.
        corner = [centre_offsets(axis)[: (axis.width + 1) // 2] for axis in tiling.axes]
        kernel = falloff(distance(corner)).to(dtype).to(device)
        for dim, axis in reversed(list(enumerate(tiling.axes))):
            kernel = torch.cat([kernel, kernel.narrow(dim, 0, axis.width // 2).flip(dim)], dim)

        # The windows form a product grid, so their sum can be built one axis at a time.
        total = kernel
        for dim, axis in reversed(list(enumerate(tiling.axes))):
            part, total = total, total.new_zeros((*total.shape[:dim], axis.size, *total.shape[dim + 1 :]))
            for start in axis.starts:
                total.narrow(dim, start, axis.width).add_(part)
        self._tiling, self._kernel, self._total = tiling, kernel, total

    def __call__(self, window: Window, rows: slice) -> Tensor:
        return self._kernel[rows] / self._total[self._tiling.box(window)][rows]


class NearestCentreWeights:
    """exp(-d) for windows of any size, as exp(dmin - d), with dmin the distance to the nearest centre.

    The nearest window weighs 1 at every voxel, so no sum underflows, but each window needs a map of its own.
    """

    def __init__(self, tiling: Tiling, distance: Distance, dtype: torch.dtype, device: torch.device) -> None:
        self._tiling, self._distance = tiling, distance
        self._to_centre = distance([centre_offsets(axis) for axis in tiling.axes])
        self._nearest = [nearest_centre_offsets(axis) for axis in tiling.axes]
        self._total = torch.zeros(tiling.shape, dtype=dtype, device=device)
        for window in tiling:
            self._total[tiling.box(window)].add_(self._unnormalised(window, slice(None)))

    def _unnormalised(self, window: Window, rows: slice) -> Tensor:
        first, *others = (offsets[rank] for offsets, rank in zip(self._nearest, window, strict=True))
        exponent = self._distance([first[rows], *others]) - self._to_centre[rows]
        return exponent.to(self._total.dtype).to(self._total.device).exp_()

    def __call__(self, window: Window, rows: slice) -> Tensor:
        return self._unnormalised(window, rows).div_(self._total[self._tiling.box(window)][rows])
