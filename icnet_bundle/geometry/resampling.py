"""Moving a volume from one grid to another."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from .grid import Grid, Image, lattice, slabs
from .sampling import Interpolator, is_inside, take_nearest


def resample(image: Image, grid: Grid, *, nearest: bool = False, extend: bool = False, average: bool = False) -> Tensor:
    """An image's values (..., X, Y, Z) on another grid in the same world.

    Args:
        nearest: take the nearest voxel and keep the data type, as labels need. Otherwise linear, in float32.
        extend: continue the edge values outside the image. Otherwise zero.
        average: first average blocks of voxels where `grid` is at least twice as coarse, against aliasing.
    """
    if average:
        image = block_average(image, grid)
    matrix = image.grid.to_voxel @ grid.affine
    source_axes = np.abs(matrix[:3, :3]).argmax(0)
    drift = (np.abs(matrix[:3, :3]).sum(0) - np.abs(matrix[:3, :3]).max(0)) @ grid.shape
    if not nearest and drift < 1e-3 and len(set(source_axes)) == 3:
        return _resample_by_axis(image.data, matrix, source_axes, grid.shape, extend)
    device = image.data.device
    return pull(image.data, grid.shape, lambda rows: lattice(matrix, grid.shape, device, rows), nearest, extend)


def pull(
    data: Tensor, shape: tuple[int, ...], voxels_of: Callable[[slice], Tensor], nearest: bool, extend: bool = False
) -> Tensor:
    """Fills `shape` slab by slab, reading `data` at the voxel coordinates (3, ...) that `voxels_of(rows)` gives."""
    channels = data.reshape(-1, *data.shape[-3:])
    read = (lambda voxels: take_nearest(channels, voxels)) if nearest else Interpolator(channels.float())
    result = channels.new_empty((len(channels), *shape), dtype=data.dtype if nearest else torch.float32)
    for rows in slabs(shape, data.device):
        voxels = voxels_of(rows)
        result[:, rows] = read(voxels) if extend else read(voxels).mul_(is_inside(voxels, data.shape[-3:]))
    return result.view(*data.shape[:-3], *shape)


def block_average(image: Image, grid: Grid) -> Image:
    """The image with as many neighbouring voxels averaged as fit into one of `grid`'s."""
    reach = np.linalg.norm((image.grid.to_voxel @ grid.affine)[:3, :3], axis=1)
    factors = np.minimum((reach + 0.3).astype(int).clip(1), image.grid.shape)
    data, affine = image.data.float(), image.grid.affine.copy()
    for axis, factor in enumerate(factors.tolist()):
        if factor > 1:
            blocks = data.unfold(axis - 3, factor, factor)
            data = sum(blocks.unbind(-1)[1:], blocks[..., 0]) / factor
    affine[:, 3] = affine @ [*(factors - 1) / 2, 1]
    affine[:3, :3] *= factors
    return Image(data, Grid(data.shape[-3:], affine), image.name)


def _resample_by_axis(
    data: Tensor, matrix: np.ndarray, source_axes: np.ndarray, shape: tuple[int, ...], extend: bool
) -> Tensor:
    """Between grids with parallel axes, interpolation splits into three cheap 1-D passes."""
    leading = data.dim() - 3
    data = data.float().permute(*range(leading), *(leading + source_axes).tolist())
    for axis in (2, 1, 0):
        dim, source = leading + axis, source_axes[axis]
        size = data.shape[dim]
        at = (matrix[source, axis] * np.arange(shape[axis]) + matrix[source, 3]).round(5)
        inside = ((at >= -0.5) & (at < size - 0.5)) | extend
        low, share = np.divmod(at.clip(0, size - 1), 1)

        def along(values: np.ndarray, axis: int = axis, device: torch.device = data.device) -> Tensor:
            return torch.as_tensor(values, device=device).view(-1, *[1] * (2 - axis))

        wanted = [*data.shape[:dim], shape[axis], *data.shape[dim + 1 :]]
        result = data.gather(dim, along(low.astype(np.int64)).expand(wanted))
        if share.any():
            above = data.gather(dim, along((low + 1).clip(max=size - 1).astype(np.int64)).expand(wanted))
            result.lerp_(above, along(share.astype(np.float32)))
        data = result if inside.all() else result.mul_(along(inside.astype(np.float32)))
    return data
