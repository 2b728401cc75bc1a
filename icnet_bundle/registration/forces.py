"""Which way each point of the midway space should pull its two ends apart, for the scans to look more alike."""

import torch
from torch import Tensor

from ..geometry import box_mean
from ..geometry.fields import central_slope, dot, doubled_slope
from .similarity import LocalCorrelation

# Below this variance a window holds only noise and the texture inside one tissue.
FLAT_VARIANCE = {"same contrast": 0.02, "other contrast": 0.002}
# How many voxels away the images still affect each force.
CORRELATION_REACH, DIFFERENCE_REACH = 4, 2


def correlation_force(images: Tensor, weight: Tensor, same_contrast: bool) -> Tensor:
    """The gradient (3, X, Y, Z) of the weighted local correlation of two images (2, X, Y, Z).

    Across contrasts its sign is free, and the windows are small enough to hold only two tissues.
    """
    floor = FLAT_VARIANCE["same contrast" if same_contrast else "other contrast"]
    correlation = LocalCorrelation(images, 2 if same_contrast else 1, floor)
    by_voxel = correlation.score_and_gradients(weight, signed=same_contrast)[1]
    by_axis = (central_slope(images, axis).mul_(by_voxel) for axis in (1, 2, 3))
    return torch.stack([on_moving.sub_(on_fixed) for on_fixed, on_moving in by_axis])


def difference_force(images: Tensor, weight: Tensor) -> Tensor:
    """The same for the squared difference of two harmonised images, which costs a third and fits edges better.

    Part of its local mean is left out, since that is more often a shade of the tissue than a misplaced edge.
    """
    difference, mean = images[0] - images[1], images[0].lerp(images[1], 0.5)
    difference.mul_(weight).sub_(box_mean(difference, 2), alpha=0.3).mul_(weight)
    slopes = [doubled_slope(mean, axis) for axis in range(3)]
    # Left as it is, the strong edge to the fluid would drown the faint one between grey and white matter.
    difference *= dot(slopes, slopes).add_(0.01).rsqrt_().sqrt_()
    force = images.new_empty((3, *mean.shape))
    for slope, component in zip(slopes, force, strict=True):
        torch.mul(slope, difference, out=component)
    return force
