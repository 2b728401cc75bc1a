"""Removing folds from a field, and touching nothing else."""

import torch
from torch import Tensor

from .fields import determinant, determinant_in_slabs

ROUNDS_PER_WIDENING = 12
MAX_ROUNDS = 600


def unfold(field: Tensor, least_determinant: float = 0.05) -> Tensor:
    """Smooths a (3, X, Y, Z) field in voxels, in place, around every voxel whose determinant is below the least.

    The work is sparse: it visits only the neighbourhoods of tight voxels, and widens those that resist.
    """
    voxels = _Voxels(field)
    tight = (determinant_in_slabs(field) < least_determinant).flatten().nonzero()[:, 0]
    for done in range(MAX_ROUNDS):
        if len(tight) == 0:
            break
        patch = tight
        for _ in range(1 + done // ROUNDS_PER_WIDENING):
            patch = voxels.grown(patch)
        voxels.smooth(patch)
        changed = voxels.grown(patch)
        tight = changed[voxels.determinant(changed) < least_determinant]
    return field


class _Voxels:
    """A field read and written at lists of flat voxel numbers."""

    def __init__(self, field: Tensor) -> None:
        self.values, self.shape = field.view(3, -1), field.shape[1:]
        self.strides = self.shape[1] * self.shape[2], self.shape[2], 1

    def neighbours(self, voxels: Tensor) -> list[tuple[Tensor, Tensor]]:
        """The previous and next voxel along each axis; at an edge, the voxel itself."""
        pairs = []
        for size, stride in zip(self.shape, self.strides, strict=True):
            along = voxels // stride % size
            pairs.append((voxels - stride * (along > 0), voxels + stride * (along < size - 1)))
        return pairs

    def grown(self, voxels: Tensor) -> Tensor:
        return torch.cat([voxels, *(side for pair in self.neighbours(voxels) for side in pair)]).unique()

    def smooth(self, voxels: Tensor) -> None:
        around = [self.values[:, side] for pair in self.neighbours(voxels) for side in pair]
        self.values[:, voxels] = sum(around, self.values[:, voxels]) / 7

    def determinant(self, voxels: Tensor) -> Tensor:
        slopes = [
            (self.values[:, after] - self.values[:, before]) / ((after - before) // stride).clamp(min=1)
            for (before, after), stride in zip(self.neighbours(voxels), self.strides, strict=True)
        ]
        return determinant([slope[None] for slope in slopes])[0, 0]
