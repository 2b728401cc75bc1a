"""Reading a volume between its voxels."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from .grid import Grid, apply_matrix
from .slabs import slabs


def voxel_coordinates(like: Tensor) -> Tensor:
    """Each voxel's own index, (1, 3, X, Y, Z), for a (B, C, X, Y, Z) tensor."""
    axes = [torch.arange(n, dtype=like.dtype, device=like.device) for n in like.shape[2:]]
    return torch.stack(torch.meshgrid(axes, indexing="ij"))[None]


def sample(volume: Tensor, voxels: Tensor, mode: str = "bilinear", padding: str = "border") -> Tensor:
    """A (B, C, X, Y, Z) volume at voxel coordinates (B, 3, ...), as (B, C, ...) in the coordinates' type.

    `mode` and `padding` are `grid_sample`'s. This is the only place with normalised coordinates.
    """
    size = torch.tensor(volume.shape[2:], dtype=voxels.dtype, device=voxels.device).flip(0)[:, None]
    normalised = voxels.flatten(2).flip(1).mul_(2 / size).add_(1 / size - 1)
    grid = normalised.transpose(1, 2)[:, None, None]
    values = F.grid_sample(volume.to(voxels.dtype), grid, mode, padding, align_corners=False)
    return values.view(list(volume.shape[:2]) + list(voxels.shape[2:]))


def warp(volume: Tensor, field: Tensor, mode: str = "bilinear", padding: str = "border") -> Tensor:
    """`volume(p + field(p))`, for a (B, C, X, Y, Z) volume and a (B, 3, X, Y, Z) field in voxels."""
    return sample(volume, field + voxel_coordinates(field), mode, padding)


class Interpolator:
    """Linear interpolation of one (C, X, Y, Z) volume at voxel coordinates (3, ...), continued flat past its edges.

    Unlike `sample`, it gives the interpolant's exact slopes, and its gathers use every CPU core on a single volume.
    It passes no gradients.
    """

    def __init__(self, volume: Tensor) -> None:
        self.shape = shape = volume.shape[1:]
        self.values = volume.detach().contiguous().flatten(1)
        self.last = torch.tensor([[n - 1.0] for n in shape], device=volume.device)
        self.last_cell = (self.last - 1).clamp_(min=0)
        self.strides = [stride * (n > 1) for stride, n in zip((shape[1] * shape[2], shape[2], 1), shape, strict=True)]

    def __call__(self, voxels: Tensor) -> Tensor:
        """The values, (C, ...)."""
        points = voxels.reshape(3, -1)
        values = self.values.new_empty((len(self.values), points.shape[1]))
        for part in slabs(points.shape[1:], points.device):
            values[:, part] = self._interpolate(points[:, part], with_slopes=False)[0]
        return values.view(len(values), *voxels.shape[1:])

    def or_zero(self, voxels: Tensor) -> Tensor:
        """The values, (C, ...), but zero outside the volume, as ITK resamples."""
        return self(voxels).mul_(within(voxels, self.shape))

    def with_slopes(self, voxels: Tensor) -> list[Tensor]:
        """At points (3, N): the values, and their derivatives along each axis in turn. Four (C, N) tensors."""
        return self._interpolate(voxels, with_slopes=True)

    def _interpolate(self, voxels: Tensor, with_slopes: bool) -> list[Tensor]:
        inside = voxels.clamp(min=0).clamp_max_(self.last)
        sloping = list(inside.clone().eq_(voxels)) if with_slopes else []
        cell = inside.clamp_max(self.last_cell).floor_()
        share = inside.sub_(cell).to(self.values.dtype)
        value, *slopes = self._blend(_Picker(cell, self.shape), list(share), with_slopes)
        return [value, *(slope.mul_(keep) for slope, keep in zip(slopes, sloping, strict=True))]

    def _blend(
        self, pick: "_Picker", share: list[Tensor], with_slopes: bool, axis: int = 0, offset: int = 0
    ) -> list[Tensor]:
        """Interpolates along `axis` and the later ones, in the cells that start `offset` past the picked voxels."""
        if axis == 3:
            return [pick(self.values[:, offset:])]
        low, high = (self._blend(pick, share, with_slopes, axis + 1, offset + step) for step in (0, self.strides[axis]))
        slope = [high[0] - low[0]] if with_slopes else []
        value, *later_slopes = (a.lerp_(b, share[axis]) for a, b in zip(low, high, strict=True))
        return [value, *slope, *later_slopes]


class _Picker:
    """Reads flat volumes (C, X * Y * Z) at whole voxels, which are given as floats (3, N)."""

    def __init__(self, voxels: Tensor, shape: Sequence[int]) -> None:
        x, y, z = voxels.int() if math.prod(shape) < 2**31 else voxels.long()
        numbers = z.add_(y, alpha=shape[2]).add_(x, alpha=shape[1] * shape[2])
        # `gather` shares rows among its threads, never the elements of one.
        self.count, rows = len(numbers), torch.get_num_threads()
        padded = F.pad(numbers, [0, -self.count % rows]) if self.count % rows else numbers
        self.rows = padded.long().view(1, rows, len(padded) // rows)

    def __call__(self, values: Tensor) -> Tensor:
        picked = values[:, None].expand(-1, self.rows.shape[1], -1).gather(2, self.rows.expand(len(values), -1, -1))
        return picked.flatten(1)[:, : self.count]


def take_nearest(volume: Tensor, voxels: Tensor) -> Tensor:
    """A (C, X, Y, Z) volume of any type at the voxels nearest to (3, ...). Halves round up, as in ITK."""
    shape = volume.shape[1:]
    nearest = [(along + 0.5).floor_().clamp_(0, n - 1) for along, n in zip(voxels.flatten(1), shape, strict=True)]
    return _Picker(torch.stack(nearest), shape)(volume.flatten(1)).unflatten(1, voxels.shape[1:])


def within(voxels: Tensor, shape: tuple[int, ...]) -> Tensor:
    """1 where voxel coordinates (3, ...) fall in some voxel of `shape`, else 0. The box is half open, as in ITK."""
    # Comparisons are vectorised only if their result has their operands' type.
    result, passed = torch.ones_like(voxels[0]), torch.empty_like(voxels[0])
    for along, n in zip(voxels, shape, strict=True):
        result.mul_(torch.ge(along, -0.5, out=passed)).mul_(torch.lt(along, n - 0.5, out=passed))
    return result


def count_outside(points: np.ndarray, grid: Grid) -> int:
    """How many of the points (N, 3), in RAS mm, fall in none of a grid's voxels."""
    return len(points) - int(within(apply_matrix(grid.to_voxel, torch.from_numpy(points.T)), grid.shape).sum())
