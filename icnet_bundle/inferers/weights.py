"""Three ways to get each window's share of a voxel. The shares of a voxel sum to one.

Normalising the weights, and not the weighted sum, keeps every product within the range of the predictions.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Protocol

import torch
from torch import Tensor

from .tiling import Axis, Tiling, Window

Distance = Callable[[Sequence[Tensor]], Tensor]
"""From non-negative offsets along each axis, (X,), (Y,), ..., to the distances on their grid, (X, Y, ...)."""

# Weights made in pieces of this many voxels stay in the CPU's cache, and add little to peak memory.
_PIECE_VOXELS = 2**17


class Weights(Protocol):
    def __call__(self, window: Window, rows: int) -> Iterator[Tensor]:
        """The window's shares, in pieces of (rows, Y, ...) along its first axis."""


def rows_per_piece(tiling: Tiling) -> int:
    return max(1, _PIECE_VOXELS // math.prod(tiling.window_shape[1:]))


def outer(operation: Callable[[Tensor, Tensor], Tensor], vectors: Sequence[Tensor]) -> Tensor:
    """Combine (X,), (Y,), ... into (X, Y, ...), with only the last operation at full size."""
    return reduce(lambda grid, vector: operation(vector.view(-1, *[1] * grid.ndim), grid), reversed(vectors))


def centre_offsets(axis: Axis) -> Tensor:
    """How far each voxel of a window is from its centre, in input voxels: (width,), float64."""
    return (torch.arange(axis.width, dtype=torch.float64, device="cpu") - (axis.width - 1) / 2).abs() * axis.spacing


def corner_offsets(tiling: Tiling) -> list[Tensor]:
    """`centre_offsets` up to the centre, along each axis.

    Distances need float64, since exp turns their absolute error into a relative one. Symmetry pays for that.
    """
    return [centre_offsets(axis)[: (axis.width + 1) // 2] for axis in tiling.axes]


def nearest_centre_offsets(axis: Axis) -> Tensor:
    """`centre_offsets` of whichever window is nearest, at each voxel of each window: (windows, width)."""
    offsets = centre_offsets(axis)
    nearest = offsets.new_full((axis.size,), torch.inf)
    for rank in range(len(axis.starts)):
        nearest[axis.span(rank)].clamp_(max=offsets)
    return torch.stack([nearest[axis.span(rank)] for rank in range(len(axis.starts))])


def _reflection(half: Tensor, dim: int, axis: Axis) -> Tensor:
    """The rest of a symmetric window along `dim`, from its first half. An odd window's centre is in the first."""
    return half.narrow(dim, 0, axis.width // 2).flip(dim)


def _summed_along(half: Tensor, dim: int, axis: Axis, factors: Tensor | None) -> Tensor:
    """The sum over an axis's windows of a symmetric map, from its first half along `dim`.

    `factors`, (windows, width), multiply each window's copy along that axis.
    """
    total = half.new_zeros((*half.shape[:dim], axis.size, *half.shape[dim + 1 :]))
    for offset, part in ((0, half), (half.shape[dim], _reflection(half, dim, axis))):
        for rank, start in enumerate(axis.starts):
            target = total.narrow(dim, start + offset, part.shape[dim])
            if factors is None:
                target.add_(part)
            else:
                row = factors[rank, offset : offset + part.shape[dim]]
                target.addcmul_(part, row.view(-1, *[1] * (half.ndim - 1 - dim)))
    return total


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

    def __call__(self, window: Window, rows: int) -> Iterator[Tensor]:
        first, *others = (shares[rank] for shares, rank in zip(self._shares, window, strict=True))
        return (outer(torch.mul, [piece, *others]) for piece in first.split(rows))


class KernelWeights:
    """One symmetric map for all windows, which must hold only normal numbers in `dtype`.

    Args:
        corner: the map at `corner_offsets`.
        profile: a further factor along each axis, as for `SeparableWeights`.
    """

    def __init__(
        self,
        tiling: Tiling,
        corner: Tensor,
        dtype: torch.dtype,
        device: torch.device,
        profile: Callable[[Axis], Tensor] | None = None,
    ) -> None:
        self._factors = [profile(axis).to(dtype).to(device) for axis in tiling.axes] if profile else []
        kernel = total = corner.to(dtype).to(device)
        # The windows form a product grid, so their sum grows from the corner one axis at a time, as the map does.
        for dim, axis in reversed(list(enumerate(tiling.axes))):
            kernel = torch.cat([kernel, _reflection(kernel, dim, axis)], dim)
            total = _summed_along(total, dim, axis, self._factors[dim] if profile else None)
        self._tiling, self._kernel, self._total = tiling, kernel, total

    def __call__(self, window: Window, rows: int) -> Iterator[Tensor]:
        shares = map(torch.div, self._kernel.split(rows), self._total[self._tiling.box(window)].split(rows))
        if not self._factors:
            return shares
        first, *others = (factors[rank] for factors, rank in zip(self._factors, window, strict=True))
        across = outer(torch.mul, [first.new_ones(1), *others])
        along = first.view(-1, *[1] * len(others)).split(rows)
        return (piece.mul_(across).mul_(factors) for piece, factors in zip(shares, along, strict=True))


class NearestCentreWeights:
    """exp(-d) for windows of any size, as exp(dmin - d), with dmin the distance to the nearest centre.

    The nearest window weighs 1 at every voxel, so no sum underflows, but each window needs a map of its own.
    """

    def __init__(self, tiling: Tiling, distance: Distance, dtype: torch.dtype, device: torch.device) -> None:
        self._tiling, self._distance = tiling, distance
        self._to_centre = distance([centre_offsets(axis) for axis in tiling.axes])
        self._nearest = [nearest_centre_offsets(axis) for axis in tiling.axes]
        self._total = torch.zeros(tiling.shape, dtype=dtype, device=device)
        rows = rows_per_piece(tiling)
        for window in tiling:
            totals = self._total[tiling.box(window)].split(rows)
            for total, weights in zip(totals, self._unnormalised(window, rows), strict=True):
                total.add_(weights)

    def _unnormalised(self, window: Window, rows: int) -> Iterator[Tensor]:
        first, *others = (offsets[rank] for offsets, rank in zip(self._nearest, window, strict=True))
        for piece, to_centre in zip(first.split(rows), self._to_centre.split(rows), strict=True):
            exponent = self._distance([piece, *others]) - to_centre
            yield exponent.to(self._total.dtype).to(self._total.device).exp_()

    def __call__(self, window: Window, rows: int) -> Iterator[Tensor]:
        return map(torch.div, self._unnormalised(window, rows), self._total[self._tiling.box(window)].split(rows))
