"""From the midway space to the two fields that users get."""

import numpy as np
import torch
from torch import Tensor

from ..geometry import Grid, Image, apply_matrix, regrid, unfold
from ..geometry.filters import sharpen
from ..geometry.grid import lattice
from ..geometry.inversion import solve
from ..geometry.sampling import Interpolator
from ..geometry.slabs import slabs
from ..transforms import DisplacementField
from .midway import Midway, scale_of

# In voxels: a point that misses by less takes one last step of Newton's method. The inverse must be the more exact.
NEAR_FORWARD, NEAR_INVERSE = 0.3, 0.06
COARSENING = 3
# Displacements are rounded to this share of a millimetre, or of a smaller voxel, which halves their files.
RESOLUTION = 1 / 128
BRINK_VOXELS = 1e-3


def forward_field(midway: Midway) -> tuple[DisplacementField, Tensor]:
    """The whole transform on the fixed grid, and the flat numbers of the voxels whose folds could not be removed."""
    grid, moving = midway.fixed.image.grid.without_shear(), midway.moving.image
    if (half := midway.half) is None:
        linear = DisplacementField.from_matrix(midway.matrix, grid, moving.data.device)
        return _off_the_brink(linear, moving), torch.zeros(0, dtype=torch.long, device=moving.data.device)
    to_midway = half.grid.to_voxel @ np.linalg.inv(midway.to_fixed)
    # A fixed point x lies at the midway point p with p - half(p) = x, and goes on by twice that offset.
    back = Interpolator(half.data * (-1 / float(half.grid.spacing[0])))
    offsets = _offsets(back, to_midway, grid, NEAR_FORWARD)
    forward = _in_mm(offsets, grid, midway.matrix, 2 * midway.to_moving @ half.grid.affine, moving.grid)
    # Unfolding comes after rounding, so that it judges the very values that are stored.
    field = forward.deformation()
    moved, folded = unfold(field)
    at = moved.new_tensor(np.array(np.unravel_index(moved.cpu().numpy(), grid.shape)))
    landed = apply_matrix(midway.matrix @ grid.affine, field[:, *at].double() + at)
    forward.displacement[:, *at] = (landed - apply_matrix(grid.affine, at.double())).float()
    return _off_the_brink(forward, moving), folded


def inverse_field(forward: DisplacementField, moving: Grid) -> DisplacementField:
    """The inverse of a field as it is stored, at the voxels of the moving grid."""
    field, back = Interpolator(forward.deformation()), np.linalg.inv(forward.linear)
    to_fixed = forward.grid.to_voxel @ back
    offsets = _offsets(field, to_fixed, moving, NEAR_INVERSE)
    return _in_mm(offsets, moving, back, forward.grid.affine, forward.grid)


def _in_mm(offsets: Tensor, grid: Grid, matrix: np.ndarray, to_mm: np.ndarray, target: Grid) -> DisplacementField:
    """The rounded field of a matrix followed by offsets, whose memory it takes. `to_mm` scales and turns those."""
    step = 2.0 ** round(np.log2(RESOLUTION * min(1, target.spacing.min(), scale_of(matrix) * grid.spacing.min())))
    turn = offsets.new_tensor(to_mm[:3, :3] / step)
    for rows in slabs(grid.shape, offsets.device):
        steps = lattice((matrix - np.eye(4)) @ grid.affine / step, grid.shape, offsets.device, rows)
        steps.view(3, -1).addmm_(turn, offsets[:, rows].flatten(1))
        torch.mul(steps.round_(), step, out=offsets[:, rows])
    return DisplacementField(offsets, grid, matrix)


def _offsets(field: Interpolator, to_field: np.ndarray, grid: Grid, near: float) -> Tensor:
    """Each voxel's offset (3, X, Y, Z) from where a matrix puts it to the point that the field takes there.

    It is solved on a coarser grid, and then only at the voxels where interpolating that would not be exact enough.
    """
    coarse = grid.with_spacing(np.maximum(grid.spacing, COARSENING * grid.spacing.min()))
    coarse = coarse.cropped([-1] * 3, [n + 1 for n in coarse.shape])
    targets = lattice(to_field @ coarse.affine, coarse.shape, field.values.device).flatten(1)
    known = solve(field, targets, targets, NEAR_FORWARD).sub_(targets).view(3, *coarse.shape)
    # Interpolating blurs by a variance of up to a quarter, so undoing that shows what it would miss.
    rough = sharpen(known, 1 / 4).sub_(known).abs_().amax(0) > 2 * RESOLUTION
    offsets, rough = regrid(Image(known, coarse), grid), regrid(Image(rough, coarse), grid) > 0
    for rows in slabs(grid.shape, offsets.device, times=8):
        at, own = rough[rows].flatten().nonzero().T.expand(3, -1), offsets[:, rows].flatten(1)
        targets = lattice(to_field @ grid.affine, grid.shape, offsets.device, rows).flatten(1).gather(1, at)
        own.scatter_(1, at, solve(field, targets, own.gather(1, at).add_(targets), near).sub_(targets))
    return offsets


def _off_the_brink(field: DisplacementField, moving: Image) -> DisplacementField:
    """Moves the points on the very edge of the moving image a thousandth of a voxel further to their own side.

    The image's values jump to zero there, so rounding alone could make another program's result differ from ours.
    """
    if not any(moving.data.select(axis, end).any() for axis in range(3) for end in (0, -1)):
        return field
    half = field.displacement.new_tensor(moving.grid.shape).view(3, 1) / 2
    for rows in slabs(field.grid.shape, half.device):
        voxels = field.land(field.grid, rows, moving.grid.to_voxel, half.device)
        beyond = voxels.flatten(1).add_(0.5 - half).abs_().sub_(half).amax(0)
        at = (beyond.abs_() < BRINK_VOXELS).view(voxels.shape[1:]).nonzero().T
        at[0] += rows.start
        world = apply_matrix(field.grid.affine, at.double())
        moved, linear = world + field.displacement[:, *at], apply_matrix(field.linear, world)
        # A linear result's side is that of its matrix, which has doubles.
        exact = apply_matrix(moving.grid.to_voxel, torch.where((moved - linear).abs() < 1e-4, linear, moved))
        inward = torch.where((exact >= -0.5) & (exact < 2 * half - 0.5), 1, -1) * (half - exact).sign()
        field.displacement[:, *at] += half.new_tensor(moving.grid.affine[:3, :3]) @ inward.float() * BRINK_VOXELS
    return field
