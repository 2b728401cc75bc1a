"""Moving a volume from one grid to another."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from .grid import Grid, Image, lattice
from .kernels import KernelInterpolator, vote
from .sampling import Interpolator, take_nearest, within
from .slabs import slabs

EXACT_READERS = {"nearest": take_nearest, "vote": vote}
MANY_CHANNELS = 8


def regrid(image: Image, grid: Grid, *, nearest: bool = False, extend: bool = False, average: bool = False) -> Tensor:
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
        return _regrid_by_axis(image.data, matrix, source_axes, grid.shape, extend)
    voxels_of = partial(lattice, matrix, grid.shape, image.data.device)
    return pull(image.data, grid.shape, voxels_of, "nearest" if nearest else "linear", None if extend else 0)


def pull(
    data: Tensor, shape: tuple[int, ...], voxels_of: Callable[[slice], Tensor], interpolation: str, fill: float | None
) -> Tensor:
    """Fills `shape` slab by slab, reading `data` at the voxel coordinates (3, ...) that `voxels_of(rows)` gives.

    Outside `data` it gives `fill`, or for None the edge values.
    """
    channels = data.reshape(-1, *data.shape[-3:])
    read: Callable[[Tensor], Tensor]
    if interpolation in EXACT_READERS:
        read = partial(EXACT_READERS[interpolation], channels.contiguous())
    elif interpolation == "linear" and len(channels) < MANY_CHANNELS:
        read = Interpolator(channels.float())
    else:
        read = KernelInterpolator(channels.float(), interpolation, fill if fill and math.isfinite(fill) else 0)
    dtype = data.dtype if interpolation in EXACT_READERS else torch.float32
    result = channels.new_empty((len(channels), *shape), dtype=dtype)
    for rows in slabs(shape, data.device):
        voxels = voxels_of(rows)
        values = read(voxels)
        if fill == 0:  # Much quicker than a mask.
            values.mul_(within(voxels, data.shape[-3:]).to(dtype))
        elif fill is not None:
            values.masked_fill_(within(voxels, data.shape[-3:]) == 0, fill)
        result[:, rows] = values
    return result.view(*data.shape[:-3], *shape)


def block_factors(fine: Grid, coarse: Grid) -> np.ndarray:
    """How many of one grid's voxels fit into one of the other's, along each of its axes."""
    reach = np.linalg.norm((fine.to_voxel @ coarse.affine)[:3, :3], axis=1)
    return np.minimum((reach + 0.3).astype(int).clip(1), fine.shape)


def block_average(image: Image, grid: Grid) -> Image:
    """The image with as many neighbouring voxels averaged as fit into one of `grid`'s."""
    factors = block_factors(image.grid, grid)
    data, affine = image.data.float(), image.grid.affine.copy()
    for axis, factor in enumerate(factors.tolist()):
        if factor > 1:
            blocks = data.unfold(axis - 3, factor, factor)
            data = sum(blocks.unbind(-1)[1:], blocks[..., 0]) / factor
    affine[:, 3] = affine @ [*(factors - 1) / 2, 1]
    affine[:3, :3] *= factors
    return Image(data, Grid(data.shape[-3:], affine), image.name)


def _regrid_by_axis(
    data: Tensor, matrix: np.ndarray, source_axes: np.ndarray, shape: tuple[int, ...], extend: bool
) -> Tensor:
    """Between grids with parallel axes, interpolation splits into three cheap 1-D passes."""
    channels = data.reshape(-1, *data.shape[-3:]).permute(0, *(1 + source_axes).tolist())
    x, y, z = (
        (matrix[source, axis] * np.arange(shape[axis]) + matrix[source, 3]).round(5)
        for axis, source in enumerate(source_axes)
    )
    result = channels.new_empty((len(channels), *shape), dtype=torch.float32)
    for rows in slabs(shape, data.device, times=8):
        needed = x[rows].clip(0, channels.shape[1] - 1)
        start, stop = int(needed.min()), int(np.ceil(needed.max())) + 1
        part = _interpolate_along(channels[:, start:stop].float(), 3, z, extend)
        part = _interpolate_along(part, 2, y, extend)
        result[:, rows] = _interpolate_along(part, 1, x[rows] - start, extend)
    return result.view(*data.shape[:-3], *shape)


def _interpolate_along(data: Tensor, dim: int, at: np.ndarray, extend: bool) -> Tensor:
    """(C, X, Y, Z) values at the positions `at` along one dimension."""
    size, wanted = data.shape[dim], [*data.shape[:dim], len(at), *data.shape[dim + 1 :]]
    inside = ((at >= -0.5) & (at < size - 0.5)) | extend
    low, share = np.divmod(at.clip(0, size - 1), 1)

    def along(values: np.ndarray, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.as_tensor(values, dtype=dtype, device=data.device).view(-1, *[1] * (3 - dim))

    def read(index: np.ndarray) -> Tensor:
        if dim == 3:  # Along the other axes, whole lines are copied.
            return data.gather(dim, along(index, torch.long).expand(wanted))
        return data.index_select(dim, along(index, torch.long).flatten())

    result = read(low).lerp_(read((low + 1).clip(max=size - 1)), along(share)) if share.any() else read(low)
    return result if inside.all() else result.mul_(along(inside))


def regrid_smooth(image: Image, grid: Grid, extend: bool = False) -> Tensor:
    """`regrid` onto a much finer grid, by way of a coarse one along its axes. Only that needs interpolation in 3-D."""
    step = grid.with_spacing(np.maximum(grid.spacing, 0.7 * image.grid.spacing.min()))
    return regrid(Image(regrid(image, step, extend=extend), step), grid, extend=True)
