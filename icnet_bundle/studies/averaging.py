"""Averages of many brains, in memory that does not grow with their number."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch import distributed as dist

from ..errors import InputError
from ..geometry import Grid, gaussian_blur
from ..geometry.sampling import Interpolator
from ..geometry.slabs import slabs
from ..io.volume import MAX_VOXELS
from ..preprocessing import Scan
from ..preprocessing.scan import FAINTEST_TISSUE
from ..transforms import Transform, resample

STEPS_PER_UNIT = 1 << 14
# Of a template's mask. It lies far below any tissue.
LEAST_VALUE = 1e-3
UNSHARP_SIGMA, UNSHARP_WINDOW = 0.7, 7
INTERPOLATION_BLUR = 0.25  # in squared voxels


class ExactSum:
    """Of tensors of one shape. They are rounded to whole steps, so their order cannot change a bit of the sum."""

    def __init__(self, *shape: int) -> None:
        self._steps = torch.zeros(shape, dtype=torch.int64)

    def add(self, values: Tensor, weight: int = 1) -> None:
        for total, part in zip(self._steps, values, strict=True):
            total.add_(part.mul(STEPS_PER_UNIT).round_().long().cpu(), alpha=weight)

    def total(self) -> Tensor:
        """Over all processes, in float32. Each of them must call this, once."""
        return over_processes(self._steps).float().div_(STEPS_PER_UNIT)


def over_processes(values: Tensor) -> Tensor:
    """The sum of every process's tensor, in place."""
    if dist.is_initialized():
        dist.all_reduce(values)
    return values


def shown_by(scan: Scan, transform: Transform, grid: Grid) -> Tensor:
    """What a scan adds to a template, (3, X, Y, Z): its tissue, where it has any, and the weight that both carry."""
    tissue = resample(scan.tissue, transform, grid).data
    weight = torch.ones_like(tissue)
    if scan.confidence:  # Beyond a scan's box lies background, unless the scan is cut off on that side.
        voxels = scan.confidence.grid.to_voxel
        read = Interpolator(scan.confidence.data[None])
        for rows in slabs(grid.shape, tissue.device, times=3):
            weight[rows] = read(transform.land(grid, rows, voxels, tissue.device))[0]
        weight.mul_(2).sub_(1).clamp_(min=0)  # It must reach zero where the tissue ends, or a cut leaves a dark seam.
    return torch.stack([tissue * weight, (tissue > FAINTEST_TISSUE) * weight, weight])


def mean_shown(total: Tensor, count: int) -> Tensor:
    """From a sum of `shown_by` over `count` scans: their mean tissue, and the share of them that has any."""
    return total[:2] / total[2].clamp(min=float(total[2].max()) / count / 2)


def sharpened(mean: Tensor, variance: float) -> Tensor:
    """Less a blur of this variance in squared voxels. No voxel leaves its neighbours' range, so no edge rings."""
    from scipy import ndimage

    low, high = (
        torch.from_numpy(one(mean, UNSHARP_WINDOW)) for one in (ndimage.minimum_filter, ndimage.maximum_filter)
    )
    return (mean + (mean - gaussian_blur(mean, UNSHARP_SIGMA)) * float(variance) / UNSHARP_SIGMA**2).clamp_(low, high)


def stripped(tissue: Tensor, share: Tensor) -> Tensor:
    """A mean that is blank outside the outline which most of the scans share, and above zero inside it."""
    from scipy import ndimage

    return tissue.clamp(min=LEAST_VALUE) * torch.from_numpy(ndimage.binary_fill_holes(share.numpy() > 0.5))


def usual_spacing(voxel_volumes: Sequence[float]) -> float:
    """The side in mm of a cube as large as the scans' median voxel, to two digits."""
    return float(f"{math.cbrt(float(np.median(voxel_volumes))):.2g}")


def upright_grid(points: np.ndarray, spacing: float, margin: float = 0) -> Grid:
    """The RAS grid around points (N, 3), with a voxel at the origin. Lengths are in mm."""
    low, high = np.floor((points.min(0) - margin) / spacing), np.ceil((points.max(0) + margin) / spacing)
    if (high - low).min() < 8 or (high - low + 1).prod() > MAX_VOXELS / 8:
        size = " x ".join(f"{side:.0f}" for side in np.ptp(points, axis=0))
        raise InputError(f"a spacing of {spacing:g} mm does not suit a brain of {size} mm; give another --spacing")
    return Grid.around((low + high) / 2 * spacing, high - low + 1, np.eye(3) * spacing)
