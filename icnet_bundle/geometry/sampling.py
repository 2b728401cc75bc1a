"""Reading a volume between its voxels."""

import torch
from torch import Tensor
from torch.nn import functional as F

from .grid import slabs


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
        self.last = [n - 1 for n in shape]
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
        return self(voxels).mul_(is_inside(voxels, self.shape))

    def with_slopes(self, voxels: Tensor) -> list[Tensor]:
        """At points (3, N): the values, and their derivatives along each axis in turn. Four (C, N) tensors."""
        return self._interpolate(voxels, with_slopes=True)

    def _interpolate(self, voxels: Tensor, with_slopes: bool) -> list[Tensor]:
        inside = [along.clamp(0, last) for along, last in zip(voxels, self.last, strict=True)]
        within = [along == raw for along, raw in zip(inside, voxels, strict=True)] if with_slopes else []
        cell = [along.clamp(max=max(last - 1, 0)).floor_() for along, last in zip(inside, self.last, strict=True)]
        share = [along.sub_(low).to(self.values.dtype) for along, low in zip(inside, cell, strict=True)]
        # The row number is exact in float32; a whole voxel number would not be.
        row = cell[0].mul_(self.last[1] + 1).add_(cell[1]).long()
        first = cell[2].long().add_(row, alpha=self.last[2] + 1).expand(len(self.values), -1)
        value, *slopes = self._blend(first, share, with_slopes)
        return [value, *(slope.mul_(keep) for slope, keep in zip(slopes, within, strict=True))]

    def _blend(
        self, first: Tensor, share: list[Tensor], with_slopes: bool, axis: int = 0, offset: int = 0
    ) -> list[Tensor]:
        """Interpolates along `axis` and the later ones, in the cells whose first corners are `first + offset`."""
        if axis == 3:
            return [self.values[:, offset:].gather(1, first)]
        low, high = (
            self._blend(first, share, with_slopes, axis + 1, offset + step) for step in (0, self.strides[axis])
        )
        slope = [high[0] - low[0]] if with_slopes else []
        value, *later_slopes = (a.lerp_(b, share[axis]) for a, b in zip(low, high, strict=True))
        return [value, *slope, *later_slopes]


def take_nearest(volume: Tensor, voxels: Tensor) -> Tensor:
    """A (C, X, Y, Z) volume of any type at the voxels nearest to (3, ...). Halves round up, as in ITK."""
    x, y, z = (
        (along + 0.5).floor_().clamp_(0, n - 1).long() for along, n in zip(voxels, volume.shape[1:], strict=True)
    )
    return volume[:, x, y, z]


def is_inside(voxels: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Which voxel coordinates (3, ...) fall in some voxel of `shape`. The box is half open, as in ITK."""
    x, y, z = ((along >= -0.5) & (along < n - 0.5) for along, n in zip(voxels, shape, strict=True))
    return x & y & z
