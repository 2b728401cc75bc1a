"""How unlike two images are. Both are (B, C, X, Y, Z); a `mask` (B, 1, X, Y, Z) weights the voxels."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ..geometry import box_mean
from ..options import switch
from .base import ReducedLoss, alike


class SquaredDifferenceLoss(ReducedLoss):
    """The ICNet paper's similarity, for images whose intensities have been matched."""

    def forward(self, warped: Tensor, fixed: Tensor, mask: Tensor | None = None) -> Tensor:
        warped, fixed = alike(warped, fixed)
        return self.reduce_within((warped - fixed).square(), mask)


class LocalCorrelationLoss(ReducedLoss):
    """1 - r |r|, with r the correlation in a cube of 2 * radius + 1 voxels around each voxel. It lies in [0, 2].

    Args:
        floor: added to each variance, so that flat regions score r = 0. The default suits tissue near 1.
        signed: if false, 1 - r^2, which accepts inverted contrast too.
    """

    def __init__(self, radius: int = 2, floor: float = 3e-4, signed: bool = True, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self.radius, self.floor, self.signed = radius, floor, switch("signed", signed)

    def forward(self, warped: Tensor, fixed: Tensor, mask: Tensor | None = None) -> Tensor:
        warped, fixed = alike(warped, fixed)
        with torch.autocast(warped.device.type, enabled=False):
            mean_f, square_f = self._local_means(fixed, fixed * fixed)
            mean_w, square_w, product = self._local_means(warped, warped * warped, warped * fixed)
        variance_f = (square_f - mean_f.square()).clamp(min=0) + self.floor
        variance_w = (square_w - mean_w.square()).clamp(min=0) + self.floor
        # Rounding in a bright, flat window can push the ratio far past 1.
        r = ((product - mean_f * mean_w) * (variance_f * variance_w).rsqrt()).clamp(-1, 1)
        return self.reduce_within(1 - r * (r.abs() if self.signed else r), mask)

    def _local_means(self, *volumes: Tensor) -> tuple[Tensor, ...]:
        padded = F.pad(torch.cat(volumes, 1), [self.radius] * 6, mode="replicate")
        return F.pad(box_mean(padded, self.radius), [-self.radius] * 6).chunk(len(volumes), 1)
