"""Finding the folds of a field, and removing them without touching anything else.

A voxel folds if any of its eight one-sided determinants, a step forward or back along each axis, is not positive.
These are the determinants of the interpolated field at the corners of its cells. Central differences miss a zigzag.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import product

import torch
from torch import Tensor

from .fields import cross, dot
from .slabs import slabs

ROUNDS_PER_WIDENING, MAX_ROUNDS = 12, 800


def tight_voxels(field: Tensor, least_determinant: float = 0.0) -> Tensor:
    """The flat numbers of the voxels of a (3, X, Y, Z) field in voxels with a determinant of at most this size."""
    found = [field.new_zeros(0, dtype=torch.long)]
    for rows in slabs(field.shape[1:], field.device):
        start = max(rows.start - 1, 0)
        part, own = field.detach()[:, start : rows.stop + 1], slice(rows.start - start, rows.stop - start)
        sides = [[side[:, own] for side in _one_sided(part, 0)], *(_one_sided(part[:, own], axis) for axis in (1, 2))]
        least = _least_determinant(sides).flatten()
        found.append((~(least > least_determinant)).nonzero()[:, 0] + rows.start * field[0, 0].numel())
    return torch.cat(found)


def _one_sided(field: Tensor, axis: int) -> list[Tensor]:
    """A column of the Jacobian (3, X, Y, Z), by a step back and by one ahead. At an edge, both are the one there is."""
    size, shape = field.shape[axis + 1], list(field.shape)
    shape[axis + 1] += 1
    steps = field.new_empty(shape) if size > 1 else field.new_zeros(shape)
    torch.diff(field, dim=axis + 1, out=steps.narrow(axis + 1, 1, size - 1))
    steps.select(axis + 1, 0).copy_(steps.select(axis + 1, 1))
    steps.select(axis + 1, size).copy_(steps.select(axis + 1, size - 1))
    steps[axis] += 1
    return [steps.narrow(axis + 1, start, size) for start in (0, 1)]


def _least_determinant(columns: Sequence[Sequence[Tensor]]) -> Tensor:
    """Over the eight ways to choose one of the two versions (3, ...) of each of the three columns."""
    normals = (cross(list(y), list(z)) for y, z in product(*columns[1:]))
    return reduce(torch.minimum, (dot(list(x), normal) for normal in normals for x in columns[0]))


def folds(field: Tensor) -> Tensor:
    """Where a (3, X, Y, Z) field in voxels folds, (X, Y, Z)."""
    folded = torch.zeros(field[0].numel(), dtype=torch.bool, device=field.device)
    return folded.index_fill_(0, tight_voxels(field.contiguous()), True).view(field.shape[1:])


def unfold(field: Tensor, least_determinant: float = 0.02) -> tuple[Tensor, Tensor]:
    """Smooths a (3, X, Y, Z) field in voxels, in place, around every voxel with a determinant below the least.

    The work is sparse: it visits only the neighbourhoods of tight voxels, and widens those that resist.

    Returns:
        The flat numbers of the voxels that it moved, and of those that still fold.
    """
    voxels, tight = _Voxels(field), tight_voxels(field, least_determinant)
    moved = torch.zeros_like(voxels.values[0], dtype=torch.bool)
    for done in range(MAX_ROUNDS):
        if len(tight) == 0:
            break
        patch = tight
        for _ in range(1 + done // ROUNDS_PER_WIDENING):
            patch = voxels.grown(patch)
        voxels.smooth(patch, share=min(0.3 + 0.05 * done, 0.85))
        moved[patch] = True
        changed = voxels.grown(patch)
        tight = changed[~(voxels.least_determinant(changed) > least_determinant)]
    return moved.nonzero()[:, 0], tight[~(voxels.least_determinant(tight) > 0)]


class _Voxels:
    """A field read and written at lists of flat voxel numbers."""

    def __init__(self, field: Tensor) -> None:
        self.values, self.shape = field.view(3, -1), field.shape[1:]
        self.strides = self.shape[1] * self.shape[2], self.shape[2], 1

    def at(self, voxels: Tensor) -> Tensor:
        return self.values.gather(1, voxels.expand(3, -1))

    def neighbours(self, voxels: Tensor) -> list[tuple[Tensor, Tensor]]:
        """The previous and next voxel along each axis; at an edge, the voxel itself."""
        pairs = []
        for size, stride in zip(self.shape, self.strides, strict=True):
            along = voxels // stride % size
            pairs.append((voxels - stride * (along > 0), voxels + stride * (along < size - 1)))
        return pairs

    def grown(self, voxels: Tensor) -> Tensor:
        return torch.cat([voxels, *(side for pair in self.neighbours(voxels) for side in pair)]).unique()

    def smooth(self, voxels: Tensor, share: float) -> None:
        """Moves voxels this share of the way to their neighbours' mean."""
        around = torch.stack([self.at(side) for pair in self.neighbours(voxels) for side in pair]).mean(0)
        self.values[:, voxels] = self.at(voxels).lerp_(around, share)

    def least_determinant(self, voxels: Tensor) -> Tensor:
        own, columns = self.at(voxels), []
        for axis, (before, after) in enumerate(self.neighbours(voxels)):
            back, ahead = own - self.at(before), self.at(after) - own
            sides = torch.stack([back.where(before != voxels, ahead), ahead.where(after != voxels, back)])
            sides[:, axis] += 1
            columns.append(list(sides))
        return _least_determinant(columns)
