"""What the losses share: checks on their arguments, and the reduction."""

import torch
from torch import Tensor, nn

from ..options import one_of


def precise(values: Tensor) -> Tensor:
    """A plain tensor of at least float32: half precision cannot hold a position to a fraction of a voxel."""
    return values.as_subclass(Tensor).to(torch.promote_types(values.dtype, torch.float32))


def as_field(field: Tensor) -> Tensor:
    if field.dim() != 5 or field.shape[1] != 3 or min(field.shape[2:]) < 2:
        raise ValueError(f"a field is (B, 3, X, Y, Z), at least 2 voxels along each axis, not {tuple(field.shape)}")
    return precise(field)


def alike(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    if first.shape != second.shape:
        raise ValueError(f"the shapes differ: {tuple(first.shape)} and {tuple(second.shape)}")
    return precise(first), precise(second)


class ReducedLoss(nn.Module):
    """A loss that takes the `mean` or the `sum` of its costs, over the whole batch."""

    def __init__(self, reduction: str = "mean") -> None:
        super().__init__()
        self.reduction = one_of("reduction", reduction, "mean", "sum")

    def reduce(self, *costs: Tensor) -> Tensor:
        total = torch.stack([cost.sum() for cost in costs]).sum()
        return total / sum(cost.numel() for cost in costs) if self.reduction == "mean" else total

    def reduce_within(self, cost: Tensor, mask: Tensor | None) -> Tensor:
        if mask is None:
            return self.reduce(cost)
        weights = precise(mask).expand_as(cost)
        total = (cost * weights).sum()
        return total / weights.sum().clamp(min=1e-6) if self.reduction == "mean" else total
