"""The algebra of fields: (B, 3, X, Y, Z) displacements in voxels. All of it is differentiable."""

import torch
from torch import Tensor
from torch.nn import functional as F

from .sampling import warp
from .slabs import stencil


def compose(first: Tensor, second: Tensor) -> Tensor:
    """The field that moves a point by `first` and then by `second`."""
    return first + warp(second, first)


def integrate(velocity: Tensor, squarings: int = 6) -> Tensor:
    """exp(velocity), by scaling and squaring."""
    field = velocity * 0.5**squarings
    for _ in range(squarings):
        field = compose(field, field)
    return field


def resize_field(field: Tensor, shape: list[int]) -> Tensor:
    """The same movement over the same box, cut into `shape` voxels and measured in them."""
    ratio = [shape[axis] / field.shape[2 + axis] for axis in range(3)]
    scaled = field * torch.tensor(ratio, dtype=field.dtype, device=field.device).view(1, 3, 1, 1, 1)
    return F.interpolate(scaled, size=shape, mode="trilinear", align_corners=False)


def forward_slopes(field: Tensor) -> list[Tensor]:
    """Forward differences along each axis, all (B, 3, X - 1, Y - 1, Z - 1). Unlike central ones, they see a zigzag."""
    base = field[..., :-1, :-1, :-1]
    return [field[..., 1:, :-1, :-1] - base, field[..., :-1, 1:, :-1] - base, field[..., :-1, :-1, 1:] - base]


def doubled_slope(volume: Tensor, axis: int) -> Tensor:
    """Twice `central_slope`, which saves a pass over the volume."""
    size = volume.shape[axis]
    if size == 1:
        return torch.zeros_like(volume)
    slope = torch.empty_like(volume)
    inner, after = slope.narrow(axis, 1, size - 2), volume.narrow(axis, 2, size - 2)
    if volume.requires_grad:
        inner.copy_(after - volume.narrow(axis, 0, size - 2))
    else:
        torch.sub(after, volume.narrow(axis, 0, size - 2), out=inner)
    for end, start in ((0, 0), (size - 1, size - 2)):
        slope.narrow(axis, end, 1).copy_(2 * volume.narrow(axis, start, 2).diff(dim=axis))
    return slope


def central_slope(volume: Tensor, axis: int) -> Tensor:
    """Central differences along an axis, one-sided at its ends, and zero if it is one voxel long."""
    return doubled_slope(volume, axis).mul_(0.5)


def divergence(field: Tensor) -> Tensor:
    """Of one (3, X, Y, Z) field, by central differences."""
    return doubled_slope(field[0], 0).add_(doubled_slope(field[1], 1)).add_(doubled_slope(field[2], 2)).mul_(0.5)


def cross(a: list[Tensor], b: list[Tensor]) -> list[Tensor]:
    """The cross product of vectors given as lists of components, which is far faster than `torch.cross`."""
    return [(a[i] * b[j]).addcmul_(a[j], b[i], value=-1) for i, j in ((1, 2), (2, 0), (0, 1))]


def dot(a: list[Tensor], b: list[Tensor]) -> Tensor:
    """The dot product of vectors given as lists of components."""
    return (a[0] * b[0]).addcmul_(a[1], b[1]).addcmul_(a[2], b[2])


def jacobian_columns(slopes: list[Tensor]) -> list[list[Tensor]]:
    """The columns of I + du/dp, from a field's slopes along each axis, each (B, 3, ...)."""
    return [[slope[:, i] + 1 if i == axis else slope[:, i] for i in range(3)] for axis, slope in enumerate(slopes)]


def determinant(slopes: list[Tensor]) -> Tensor:
    """det(I + du/dp) as (B, 1, ...), from a field's slopes along each axis, each (B, 3, ...)."""
    x, y, z = jacobian_columns(slopes)
    return dot(x, cross(y, z))[:, None]


def jacobian_determinant(field: Tensor) -> Tensor:
    """The local change of volume, (B, 1, X, Y, Z), by central differences. At or below zero the field folds."""
    return determinant([central_slope(field, axis) for axis in (2, 3, 4)])


def determinant_in_slabs(displacement: Tensor, to_voxels: Tensor | None = None) -> Tensor:
    """`jacobian_determinant` of one large (3, X, Y, Z) field, or of one that a 3x3 matrix turns into voxels."""

    def of_slab(field: Tensor) -> Tensor:
        field = field if to_voxels is None else (to_voxels @ field.flatten(1)).view(field.shape)
        return jacobian_determinant(field[None])[0, 0]

    return stencil(of_slab, 1, displacement, out=torch.empty_like(displacement[0]))
