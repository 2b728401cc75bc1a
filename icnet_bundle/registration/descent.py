"""Descent on the images themselves, from coarse to fine. It has no weights, and so serves any brain."""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ..geometry import Grid, Image, box_mean, gaussian_blur, regrid
from ..geometry.fields import divergence, dot, doubled_slope
from ..geometry.slabs import slabs, stencil
from .checks import agreement
from .comparability import comparable, without_false_differences
from .forces import CORRELATION_REACH, DIFFERENCE_REACH, correlation_force, difference_force
from .harmonisation import as_seen_alike, harmonised
from .midway import Midway
from .stage import Job
from .view import View

# Between scans of one person, forces are pooled over this distance times the root of the unexplained variance.
POOLING_MM = 20.0
RELAXATION_REACH = 3


@dataclass(frozen=True)
class Level:
    """Descent on one grid. Lengths are in mm at an adult's size.

    Attributes:
        blur_mm: the Gaussian that spreads each voxel's force.
        step_mm: the most that each scan moves in the first step. The last step is `1 / slowing` as long.
        momentum: the share of each step that the next one repeats.
        knee: forces this many times the mean take most of a full step, and larger ones take no more.
        least_knee: the force below which the knee never falls, or what is left of a good match would be blown up.
        stiffness: how far the field is smoothed after each step at a smoothness of 1, in squared voxels.
        bulk: how far its change of volume is evened out then, in squared voxels times the spacing in mm.
        softness: the variance of an extra blur of the images, in their squared voxels. Below zero it sharpens.
        by_difference: in one contrast, follow the images' difference and not their local correlation.
    """

    spacing_mm: float
    steps: int
    blur_mm: float
    step_mm: float
    slowing: float = 2.0
    momentum: float = 0.6
    knee: float = 2.5
    least_knee: float = 0.015
    stiffness: float = 0.01
    softness: float = 0.0
    by_difference: bool = False
    bulk: float = 0.04


# From far away, only the strongest forces can be trusted, and only on a stiff field.
_robust = partial(Level, slowing=3, momentum=0.7, knee=10, stiffness=0.12, softness=0.25)
# One person's scans match nearly everywhere, so most of their force is noise.
_cautious = partial(Level, least_knee=0.08)


@dataclass(frozen=True)
class DescentStage:
    """Moves both scans towards each other, as far as `smoothness` lets it.

    Attributes:
        levels: the last levels between two people's brains. In one contrast, they see the scans harmonised.
        cold_start: the levels that take the place of a network. Brains that are not human get only these.
        one_person: the only levels between two scans of one person. They have no stiffness, which would shrink a true
            change. Instead, they spread each force further the noisier the match is.
    """

    levels: tuple[Level, ...] = (
        Level(2.5, 4, 5.5, 0.3, bulk=0.1),
        Level(1.15, 3, 0.8, 0.72, 3, momentum=0, knee=2, softness=-1 / 3, by_difference=True, bulk=0.1),
    )
    cold_start: tuple[Level, ...] = (
        _robust(5, 25, 12, 0.9),
        _robust(2.5, 20, 6, 0.5),
        _robust(1.6, 12, 3, 0.22, stiffness=0.03, softness=0),
    )
    one_person: tuple[Level, ...] = (
        _cautious(4, 14, 6, 0.3, 6),
        _cautious(2, 16, 3, 0.16, 10),
        _cautious(1.4, 6, 3, 0.05, 3),
    )

    def __call__(self, midway: Midway, job: Job) -> Midway:
        if job.transform != "deformable" or not job.predictor.settings.refine:
            return midway
        same_contrast = agreement(midway).same_contrast
        if midway.decisions.get("one_person"):
            return self._follow_the_evidence(midway, job.smoothness, same_contrast) if self.one_person else midway
        is_foreign = midway.half is None and not (midway.fixed.has_brain and midway.moving.has_brain)
        # The last level is the softest, and on voxels coarser than its own it would only fit their noise.
        start = (*self.cold_start[:-1], *(one for one in self.cold_start[-1:] if one.spacing_mm >= midway.finest_mm))
        work = midway
        for level in start * (midway.half is None):
            work = _descend(work, level, job.smoothness, same_contrast)
        if not is_foreign and self.levels:
            work = harmonised(work, one_person=False) if same_contrast else work
            for level in self.levels if same_contrast else map(_across_contrasts, self.levels):
                work = _descend(work, level, job.smoothness, same_contrast)
        return replace(midway, half=work.half).decided(same_contrast=same_contrast)

    def _follow_the_evidence(self, midway: Midway, smoothness: float, same_contrast: bool) -> Midway:
        levels = self.one_person
        if not same_contrast:  # Coarser windows would mix three tissues, and finer ones add only noise.
            levels = (min(levels, key=lambda level: abs(level.spacing_mm - 2)),)
        work = alike = as_seen_alike(midway)
        for number, level in enumerate(levels):
            if same_contrast and number in (0, len(levels) - 1):
                work = harmonised(replace(alike, half=work.half), one_person=True)
            pooling = max(level.blur_mm, POOLING_MM * math.sqrt(1 - agreement(work).similarity)) * math.sqrt(smoothness)
            share = comparable(work) if same_contrast else None
            work = _descend(work, replace(level, blur_mm=pooling), 0, same_contrast, share)
        return replace(midway, half=work.half).decided(same_contrast=same_contrast, pooled_over_mm=pooling)


def _across_contrasts(level: Level) -> Level:
    """There the forces are noisier, so they are pooled further and followed half as far."""
    return replace(
        level, spacing_mm=max(level.spacing_mm, 1.5), blur_mm=max(level.blur_mm, 2), step_mm=level.step_mm / 2
    )


def _descend(
    midway: Midway, level: Level, smoothness: float, same_contrast: bool, share: Image | None = None
) -> Midway:
    """`share` says, from 0 to 1, how far the scans' difference counts."""
    # A smoother field needs fewer voxels, and on those the same diffusion reaches further.
    coarsening = max(1, min(smoothness**0.35, midway.side_mm() / 8 / level.spacing_mm))
    grid = midway.grid(max(level.spacing_mm * coarsening, midway.finest_mm))
    spacing, half = float(grid.spacing[0]), midway.half_on(grid)
    view = View(midway, grid, half, softness=level.softness)
    velocity = torch.zeros_like(half if level.momentum else half[:0])
    weight = _weight(view, half, same_contrast)
    by_difference = level.by_difference and same_contrast
    force_of = difference_force if by_difference else partial(correlation_force, same_contrast=same_contrast)
    reach = DIFFERENCE_REACH if by_difference else CORRELATION_REACH
    bulk, shear = level.bulk * smoothness**1.5 / level.spacing_mm, level.stiffness * smoothness**1.5
    # A coarse voxel that is partly untrusted is spoilt altogether.
    counted = None if share is None else regrid(share, grid, average=True, extend=True).square_()
    for step in range(level.steps):
        images = view.images(half) if counted is None else without_false_differences(view.images(half), counted)
        force = stencil(force_of, reach, images, weight, out=torch.empty_like(half))
        force = force if counted is None else force.mul_(counted)
        force = _pooled(force, level.blur_mm * max(coarsening / spacing, 1 / level.spacing_mm))
        if step == 0:
            usual = list(view.at_active(force))
            mean = float(dot(usual, usual).sqrt_().mean(dtype=torch.float64).nan_to_num())
            knee = max(level.knee * mean, level.least_knee)
        length = level.step_mm / spacing / level.slowing ** (step / max(level.steps - 1, 1))
        for rows in slabs(grid.shape, half.device):
            _advance(half[:, rows], velocity[:, rows], force[:, rows], level.momentum, knee, length)
        if smoothness:
            half = stencil(partial(_relaxed, bulk=bulk, shear=shear), RELAXATION_REACH, half, out=force)
    return midway.deformed(half, grid)


def _advance(half: Tensor, velocity: Tensor, force: Tensor, momentum: float, knee: float, length: float) -> None:
    """Moves `half` along the force, in place, by nearly `length` voxels where that is well above the `knee`."""
    share = dot(list(force), list(force)).add_(knee**2).rsqrt_()
    if momentum:
        half += velocity.mul_(momentum).addcmul_(force, share, value=length)
    else:
        half.addcmul_(force, share, value=length)


def _weight(view: View, half: Tensor, same_contrast: bool) -> Tensor:
    """Where forces count: away from what is not trusted and, across contrasts, from the outline."""
    doubt = torch.zeros_like(half[0]) if (confidences := view.confidences(half)) is None else 1 - confidences.amin(0)
    weight = doubt.add_(1) if confidences is None else (box_mean(doubt, 3) < 1e-3).float()
    if not same_contrast:  # Fluid is the outline of one scan, and lies outside that of the other.
        weight *= box_mean(view.shared(view.images(half), half).float(), 1) > 0.9
    return weight


def _pooled(force: Tensor, sigma: float) -> Tensor:
    """A Gaussian blur of `sigma` voxels. A wide one is taken on a coarser grid."""
    if (factor := round(sigma / 1.4)) < 2:
        return stencil(partial(gaussian_blur, sigma=sigma), math.ceil(2 * sigma), force, out=torch.empty_like(force))
    grid = Grid(force.shape[1:], torch.eye(4).numpy())
    coarse = grid.with_spacing(factor)
    blurred = gaussian_blur(regrid(Image(force, grid), coarse, average=True), math.sqrt((sigma / factor) ** 2 - 0.25))
    pooled = regrid(Image(blurred, coarse), grid, extend=True)
    return box_mean(pooled, factor // 2) if factor > 2 else pooled  # or the Jacobian would show the coarse voxels


def _relaxed(half: Tensor, bulk: float, shear: float) -> Tensor:
    """After one step of an elastic body towards rest. `bulk` evens out its swelling, and `shear` all strain."""
    swelling = divergence(half)
    relaxed = torch.empty_like(half)
    for axis in range(3):
        torch.add(half[axis], doubled_slope(swelling, axis), alpha=min(bulk, 0.3) / 2, out=relaxed[axis])
    for axis in (1, 2, 3):
        strain = relaxed.diff(dim=axis)
        # The stiffness rises steeply with the strain, which keeps most folds from forming.
        squared = dot(list(strain), list(strain))
        stiffness = torch.addcmul(half.new_tensor(shear), squared, squared, value=1 / 6, out=squared).clamp_(max=0.3)
        relaxed.narrow(axis, 0, strain.shape[axis]).addcmul_(strain, stiffness)
        relaxed.narrow(axis, 1, strain.shape[axis]).addcmul_(strain, stiffness, value=-1)
    return relaxed
