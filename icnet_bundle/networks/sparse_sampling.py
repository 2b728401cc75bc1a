"""Linear interpolation as a sparse matrix, for a CPU.

There, `grid_sample` walks one channel at a time, and its gradient took a third of a step. Here all of a voxel's
channels are one row, which is four times as fast for features.
"""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..geometry import sample


def corners(voxels: Tensor, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The flat indices (N, 8) of the voxels around points (3, N), and how far (3, N) each point lies past the first.

    A point outside counts as the nearest one inside. Each side of `shape` must have at least two voxels.
    """
    inside = [along.clamp(0, size - 1) for along, size in zip(voxels, shape, strict=True)]
    x, y, z = (along.detach().int().clamp_(0, size - 2) for along, size in zip(inside, shape, strict=True))
    two = torch.arange(2, dtype=torch.int32, device=voxels.device)
    offsets = (two[:, None, None] * shape[1] + two[:, None]) * shape[2] + two
    first = z.add(y, alpha=shape[2]).add_(x, alpha=shape[1] * shape[2])
    return first[:, None] + offsets.flatten(), torch.stack([inside[0] - x, inside[1] - y, inside[2] - z])


def corner_shares(past: Tensor) -> Tensor:
    """The linear weights (8, N) of the `corners`."""
    x, y, z = (torch.stack([1 - along, along]) for along in past)
    return (x[:, None, None] * y[:, None] * z).flatten(0, 2)


class _Blend(torch.autograd.Function):
    """Each point's sum of eight `rows` (V, C), by the `indices` and `past` of `corners`."""

    @staticmethod
    def forward(context: Any, rows: Tensor, indices: Tensor, past: Tensor) -> Tensor:
        shares = corner_shares(past).to(rows.dtype).T.contiguous()
        context.save_for_backward(rows, indices, past, shares)
        return F.embedding_bag(indices, rows, mode="sum", per_sample_weights=shares)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor | None]:
        from scipy.sparse import csr_array  # torch's product with a transposed matrix is 15 times slower

        rows, indices, past, shares = context.saved_tensors
        gradient, shape = gradient.contiguous(), (len(indices), len(rows))
        parts = torch.arange(0, indices.numel() + 1, 8, dtype=torch.int32), indices.flatten(), shares.flatten()
        matrix = csr_array(tuple(part.numpy() for part in reversed(parts)), shape)
        of_rows = torch.from_numpy(matrix.T @ gradient.numpy())
        if not context.needs_input_grad[2]:
            return of_rows, None, None
        with warnings.catch_warnings(action="ignore"):  # that sparse tensors are in beta
            pattern = torch.sparse_csr_tensor(*parts, shape, check_invariants=False)
        cube = torch.sparse.sampled_addmm(pattern, gradient, rows.T, beta=0).values().view(-1, 8).T.contiguous()
        (x, y, z), cube = past, cube.view(2, 2, 2, -1)
        square, across = cube[0].lerp(cube[1], x), cube[1] - cube[0]
        lines = across[0].lerp(across[1], y), square[1] - square[0]
        along_z = (square[0, 1] - square[0, 0]).lerp(square[1, 1] - square[1, 0], y)
        return of_rows, None, torch.stack([*(line[0].lerp(line[1], z) for line in lines), along_z])


def sample_features(volume: Tensor, voxels: Tensor) -> Tensor:
    """What `geometry.sample` gives, but faster on a CPU. There, without gradients, it keeps the volume's type."""
    batch, channels, *shape = volume.shape
    if volume.device.type != "cpu" or min(shape) < 2:
        return sample(volume, voxels)
    indices, past = corners(voxels.transpose(0, 1).flatten(1), shape)
    indices.view(batch, -1).add_(torch.arange(batch, dtype=torch.int32)[:, None] * math.prod(shape))
    rows = volume.movedim(1, -1).reshape(-1, channels)
    values = _Blend.apply(rows.to(voxels.dtype) if volume.requires_grad else rows, indices, past)
    return values.view(batch, *voxels.shape[2:], channels).movedim(-1, 1)
