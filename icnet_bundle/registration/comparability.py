"""Where a difference between two scans of one person says that the brain has changed, and where it does not."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..geometry import Image, dilate, regrid
from ..preprocessing.scan import FAINTEST_TISSUE
from .midway import Midway
from .view import View

SAMPLE_MM, REACH_VOXELS = 1.5, 2
# Enhanced tissue is brighter, by this much, than anything near it in the other scan and than most of any brain.
ENHANCEMENT, USUAL_QUANTILE = 0.1, 0.9


def comparable(midway: Midway) -> Image:
    """From 0 to 1 in the midway space, for a harmonised pair as it lies.

    It is 0 around what a contrast agent has brightened in one scan. It also fades beyond a whole head's brain, since
    the outline that was drawn there is not the same at each visit.
    """
    grid = midway.grid(max(SAMPLE_MM, midway.finest_mm))
    half = midway.half_on(grid)
    view = View(midway, grid, half)
    images = view.images(half)
    tissue = images[images > FAINTEST_TISSUE].cpu().numpy()
    brightest = _brightest_nearby(images).clamp_(min=float(np.quantile(tissue, USUAL_QUANTILE)) if len(tissue) else 0)
    share = 1 - dilate((images - brightest.flip(0)).amax(0) > ENHANCEMENT, REACH_VOXELS).float()
    for scan, matrix, _ in midway.sides:
        if scan.examination and scan.brain and not scan.brain.stripped:
            share = share.minimum(regrid(scan.examination.brain, grid.moved(matrix)).sub_(0.3).mul_(5).clamp_(0, 1))
    return Image(share, grid)


def without_false_differences(images: Tensor, share: Tensor) -> Tensor:
    """Two images (2, X, Y, Z) that both show their mean where they cannot be compared, so that nothing pulls there."""
    return torch.lerp(images.mean(0), images, share)


def _brightest_nearby(images: Tensor) -> Tensor:
    for axis in (1, 2, 3):
        ends = [0, 0] * (3 - axis) + [REACH_VOXELS] * 2
        images = torch.stack(F.pad(images, ends).unfold(axis, 2 * REACH_VOXELS + 1, 1).unbind(-1)).amax(0)
    return images
