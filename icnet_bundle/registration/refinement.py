"""Descent on local correlation, at the images' own fine detail. It has no weights, and follows any network."""

import torch
from torch import Tensor

from ..geometry import box_mean, gaussian_blur
from ..geometry.fields import central_slope
from .pair import WorkingPair
from .similarity import LocalCorrelation

FIRST_STEP_VOXELS = 0.5
STEP_DECAY = 0.85
SMOOTHING_VOXELS = 0.7
LEAST_KNEE = 0.05
SAME_CONTRAST = 0.3


def refine(pair: WorkingPair, field: Tensor, steps: int) -> Tensor:
    """Improves a (3, X, Y, Z) field in voxels, in place. Nothing here prevents a fold."""
    if steps == 0:
        return field
    similarity = LocalCorrelation(pair.fixed)
    known = pair.known(field)
    trusted = None if known is None else (box_mean(1 - known, 3) < 1e-3).float()
    for step in range(steps):
        warped = pair.warped(field)
        if step == 0:
            similarity.signed = _has_same_contrast(pair.fixed, warped)
        force = similarity.force(warped)
        if trusted is not None:
            force *= trusted
        slopes = (central_slope(warped, axis).mul_(force) for axis in range(3))
        push = torch.cat([pair.at_active(gaussian_blur(slope, SMOOTHING_VOXELS)[None]) for slope in slopes])
        squared_length = push.square().sum(0)
        if step == 0:
            # Forces well above the usual all take a full step, while a faint one must not become one.
            knee = max(2.5 * float(squared_length.sqrt().mean(dtype=torch.float64)), LEAST_KNEE)
        push *= squared_length.add_(knee**2).rsqrt_().mul_(FIRST_STEP_VOXELS * STEP_DECAY**step)
        pair.compose(push, field)
    return field


def _has_same_contrast(fixed: Tensor, warped: Tensor) -> bool:
    """Judged inside the tissue, since its outline against the background correlates in any contrast."""
    fixed, warped = fixed[::2, ::2, ::2], warped[::2, ::2, ::2]
    inside = box_mean(((fixed > 0) & (warped > 0)).float(), 2) > 0.99
    return not inside.any() or float(LocalCorrelation(fixed, 1)(warped)[inside].mean()) > SAME_CONTRAST
