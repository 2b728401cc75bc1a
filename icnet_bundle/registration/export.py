"""From a field on the working grid to the two mappings that users get."""

import numpy as np
import torch
from torch import Tensor

from ..geometry import Grid, Image, Mapping, resample, unfold
from ..geometry.grid import lattice, slabs
from ..geometry.inversion import solve
from ..geometry.sampling import Interpolator

NEAR_MM = 0.05


def field_on(field: Tensor, source: Grid, grid: Grid) -> Tensor:
    """A (3, X, Y, Z) field in voxels of `source` as one in voxels of `grid`, without folds there."""
    to_voxels = field.new_tensor((grid.to_voxel @ source.affine)[:3, :3])
    turned = (to_voxels @ field.flatten(1)).view(field.shape)
    return unfold(resample(Image(turned, source), grid, extend=True, average=True))


def inverse_mapping(field: Tensor, fixed: Grid, matrix: np.ndarray, moving: Grid) -> Mapping:
    """The inverse of `Mapping.from_field(field, fixed, matrix)`, exact at the voxels of the moving grid.

    It is solved on a coarse grid first, which is all that the smooth background needs.
    """
    interpolator, back = Interpolator(field), np.linalg.inv(matrix)
    near = NEAR_MM / float(np.linalg.norm((matrix @ fixed.affine)[:3, :3], axis=0).max())
    coarse = moving.with_spacing(2 * moving.spacing)
    offsets = field.new_zeros((3, *coarse.shape))
    _solve_offsets(interpolator, offsets, fixed.to_voxel @ back @ coarse.affine, 6 * near)
    offsets = resample(Image(offsets, coarse), moving, extend=True)
    _solve_offsets(interpolator, offsets, fixed.to_voxel @ back @ moving.affine, near)
    # The offsets are in fixed voxels, and come after the matrix.
    to_mm = field.new_tensor(fixed.affine[:3, :3])
    for rows in slabs(moving.shape, field.device):
        displacement = lattice((back - np.eye(4)) @ moving.affine, moving.shape, field.device, rows)
        displacement.view(3, -1).addmm_(to_mm, offsets[:, rows].flatten(1))
        offsets[:, rows] = displacement
    return Mapping(offsets, moving)


def _solve_offsets(field: Interpolator, offsets: Tensor, to_fixed: np.ndarray, near: float) -> None:
    """Improves, in place, each voxel's offset from its affine position in fixed voxels to its true one."""
    for rows in slabs(offsets.shape[1:], offsets.device, times=8):
        targets = lattice(to_fixed, offsets.shape[1:], offsets.device, rows)
        solved = solve(field, targets.flatten(1), (targets + offsets[:, rows]).flatten(1), near)
        torch.sub(solved.view(targets.shape), targets, out=offsets[:, rows])
