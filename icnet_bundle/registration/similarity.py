"""Local correlation between (X, Y, Z) volumes whose tissue is near 1."""

import torch
from torch import Tensor

from ..geometry import box_mean

VARIANCE_FLOOR = 4e-3


class LocalCorrelation:
    """Compares one fixed volume with changing warped ones, in cubes of 2 * radius + 1 voxels.

    `signed` takes a negative correlation for a mismatch. Otherwise it is a match in another contrast.
    """

    def __init__(self, fixed: Tensor, radius: int = 2, signed: bool = True, floor: float = VARIANCE_FLOOR) -> None:
        self.fixed, self.radius, self.signed, self.floor = fixed, radius, signed, floor
        self.mean = box_mean(fixed, radius)
        self.variance = self._moment(fixed, fixed, self.mean, self.mean).add_(floor)

    def __call__(self, warped: Tensor) -> Tensor:
        """Each window's correlation, which fades to 0 where either volume is flat."""
        _, variance, covariance = self._statistics(warped)
        return covariance.mul_(variance.mul_(self.variance).rsqrt_())

    def force(self, warped: Tensor) -> Tensor:
        """How each warped voxel should change to raise the squared correlation of the window around it."""
        _, on_fixed, on_warped, offset = self._coefficients(warped, with_score=False)
        return offset.addcmul_(on_fixed, self.fixed).addcmul_(on_warped, warped, value=-1)

    def score_and_gradient(self, warped: Tensor, weight: Tensor) -> tuple[float, Tensor]:
        """The weighted sum of squared correlations, and its exact derivative by each warped voxel."""
        score, *coefficients = self._coefficients(warped, with_score=True)
        on_fixed, on_warped, offset = box_mean(torch.stack(coefficients) * weight, self.radius)
        gradient = offset.addcmul_(on_fixed, self.fixed).addcmul_(on_warped, warped, value=-1)
        return float((score * weight).sum(dtype=torch.float64)), 2 * gradient

    def _coefficients(self, warped: Tensor, with_score: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        mean, variance, covariance = self._statistics(warped)
        # With the same floor as the variances, equal volumes score exactly 1 and feel no force.
        covariance += self.floor if self.signed else torch.where(covariance < 0, -self.floor, self.floor)
        gain = torch.div(covariance, variance, out=variance)
        on_fixed = (gain.abs() if self.signed else gain.clone()).div_(self.variance)
        on_warped = gain.mul_(on_fixed)
        offset = mean.mul_(on_warped).addcmul_(on_fixed, self.mean, value=-1)
        return covariance.mul_(on_fixed) if with_score else covariance, on_fixed, on_warped, offset

    def _statistics(self, warped: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        mean = box_mean(warped, self.radius)
        variance = self._moment(warped, warped, mean, mean).add_(self.floor)
        return mean, variance, self._moment(self.fixed, warped, self.mean, mean)

    def _moment(self, a: Tensor, b: Tensor, mean_a: Tensor, mean_b: Tensor) -> Tensor:
        return box_mean(a * b, self.radius).addcmul_(mean_a, mean_b, value=-1)


def local_correlation(a: Tensor, b: Tensor, radius: int = 2, floor: float = VARIANCE_FLOOR) -> Tensor:
    """The signed correlation of two (X, Y, Z) volumes around each voxel. Tissue should be near 1 in both."""
    return LocalCorrelation(a, radius, floor=floor)(b)
