"""Penalties on fields (B, 3, X, Y, Z), in voxels. Derivatives are forward differences, which see a zigzag."""

from torch import Tensor

from ..geometry import compose, determinant, forward_slopes, warp
from ..options import one_of
from .base import ReducedLoss, alike, as_field


class SmoothnessLoss(ReducedLoss):
    """The square of each of the field's nine derivatives, at every voxel that has a next one along all three axes."""

    def forward(self, field: Tensor) -> Tensor:
        return self.reduce(*(slope.square() for slope in forward_slopes(as_field(field))))


class AntiFoldingLoss(ReducedLoss):
    """A penalty on folds.

    Args:
        form: `paper` costs |g + 1| g^2 where g + 1 <= 0, with g the derivative of component i along axis i.
            It misses folds made by shear. `determinant` costs max(0, margin - det J)^power and sees them all;
            with the defaults that is the EDW paper's 0.5 (|det J| - det J).
    """

    def __init__(self, reduction: str = "mean", form: str = "paper", margin: float = 0.0, power: float = 1.0) -> None:
        super().__init__(reduction)
        self.form, self.margin, self.power = one_of("form", form, "paper", "determinant"), margin, power

    def forward(self, field: Tensor) -> Tensor:
        field = as_field(field)
        if self.form == "determinant":
            return self.reduce((self.margin - determinant(forward_slopes(field))).relu() ** self.power)
        slopes = (field[:, axis].diff(dim=axis + 1) for axis in range(3))
        return self.reduce(*((-1 - slope).relu() * slope.square() for slope in slopes))


class InverseConsistencyLoss(ReducedLoss):
    """How far two fields are from undoing each other: a squared residual, reduced in each direction and then added.

    Args:
        form: `residual` is forward(p) + backward(p + forward(p)), which is zero for a true inverse. `paper` is the
            paper's formula read literally, forward(p) + backward(p + backward(p)), which is not.
    """

    def __init__(self, reduction: str = "mean", form: str = "residual") -> None:
        super().__init__(reduction)
        self.form = one_of("form", form, "residual", "paper")

    def forward(self, forward: Tensor, backward: Tensor) -> Tensor:
        forward, backward = alike(as_field(forward), as_field(backward))
        return self._one_way(forward, backward) + self._one_way(backward, forward)

    def _one_way(self, there: Tensor, back: Tensor) -> Tensor:
        residual = compose(there, back) if self.form == "residual" else there + warp(back, back)
        return self.reduce(residual.square())
