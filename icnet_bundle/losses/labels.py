"""Disagreement between label maps, without one-hot volumes."""

import math

import torch
from torch import Tensor, nn

from ..geometry import sample, voxel_coordinates
from .base import as_field

VOXELS_PER_POINT = 3
NEGLIGIBLE_SIZE, SMALLEST_SIZE = 3, 60


class LabelLoss(nn.Module):
    """About 1 - Dice between the fixed labels and the warped moving ones: 0 if they agree and 1 if they never do.

    Each point compares the eight labels around it with the eight around its destination, by their linear weights.
    So the cost is the same for two labels as for a thousand.

    Args:
        sizes: the usual number of voxels of each label, indexed by label. Labels of size 0 are background. If
            absent, sizes are counted in each batch, ids may be any integers, and 0 is the background.
        power: a label's voxels weigh size^-power. At 1 all labels count alike, and at 0 all voxels do.
        points: the most random points to take in each pair. If None, every voxel's centre is taken.
    """

    weights: Tensor | None

    def __init__(self, sizes: Tensor | None = None, power: float = 0.8, points: int | None = None) -> None:
        super().__init__()
        self.power, self.points = power, points
        weights = None if sizes is None else self._weigh(sizes) * (sizes > NEGLIGIBLE_SIZE)
        self.register_buffer("weights", weights, persistent=False)

    def forward(
        self, field: Tensor, labels: Tensor, positions: Tensor | None = None, points: Tensor | None = None
    ) -> Tensor:
        """The mean over the batch.

        Args:
            field: the forward field, (B, 3, X, Y, Z), in voxels.
            labels: fixed, then moving, (B, 2, X, Y, Z).
            positions: (B, 2, 3, X, Y, Z), where each of the field's voxels lies in `labels`. With it, the labels
                stay on a grid of their own and lose nothing to resampling.
            points: (B, 3, N) voxel coordinates to use in place of the loss's own.
        """
        field, labels = as_field(field), labels.as_subclass(Tensor)
        if labels.shape[:2] != (len(field), 2) or (positions is None and labels.shape[2:] != field.shape[2:]):
            raise ValueError(f"labels must be (B, 2, X, Y, Z) on the field's grid, not {tuple(labels.shape)}")
        weights = self.weights
        if weights is None:
            ids, labels, counts = labels.unique(return_inverse=True, return_counts=True)
            weights = self._weigh(counts / (2 * len(field))) * (ids != 0)
        starts = self._points(field) if points is None else points
        ends = starts + sample(field, starts)
        if positions is not None:
            starts, ends = sample(positions[:, 0], starts), sample(positions[:, 1], ends)
        pairs = zip(labels, starts, ends, strict=True)
        return torch.stack([_disagreement(*pair, weights.to(field.dtype)) for pair in pairs]).mean()

    def _weigh(self, sizes: Tensor) -> Tensor:
        return sizes.float().clamp(min=SMALLEST_SIZE) ** -self.power

    def _points(self, field: Tensor) -> Tensor:
        if self.points is None:
            return voxel_coordinates(field).flatten(2).expand(len(field), -1, -1)
        count = min(self.points, math.ceil(math.prod(field.shape[2:]) / VOXELS_PER_POINT))
        shares = torch.rand(len(field), 3, count, dtype=field.dtype, device=field.device)
        return shares * field.new_tensor(field.shape[2:])[:, None] - 0.5


def _disagreement(labels: Tensor, starts: Tensor, ends: Tensor, weights: Tensor) -> Tensor:
    fixed, moving = _corner_labels(labels[0], starts), _corner_labels(labels[1], ends)
    matters = (weights[fixed] + weights[moving]).amax(0).nonzero()[:, 0]
    fixed, moving = fixed[:, matters], moving[:, matters]
    fixed_share, moving_share = _corner_shares(starts[:, matters]), _corner_shares(ends[:, matters])
    total = (weights[fixed] * fixed_share).sum() + (weights[moving] * moving_share).sum()
    agreeing = sum((moving == corner) * share for corner, share in zip(fixed, fixed_share, strict=True))
    overlap = (agreeing * weights[moving] * moving_share).sum()
    return (total - 2 * overlap) / total.clamp(min=1e-12)


def _corner_labels(labels: Tensor, voxels: Tensor) -> Tensor:
    """The labels (8, N) around points (3, N)."""
    low = voxels.detach().floor().long()
    x, y, z = (torch.stack([at, at + 1]).clamp(0, size - 1) for at, size in zip(low, labels.shape, strict=True))
    return labels[x[:, None, None], y[:, None], z].flatten(0, 2).long()


def _corner_shares(voxels: Tensor) -> Tensor:
    """The linear weights (8, N) of the voxels around points (3, N)."""
    x, y, z = (torch.stack([1 - past, past]) for past in voxels - voxels.detach().floor())
    return (x[:, None, None] * y[:, None] * z).flatten(0, 2)
