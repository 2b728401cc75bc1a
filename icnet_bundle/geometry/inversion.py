"""The exact inverse of a field."""

import torch
from torch import Tensor

from .fields import cross, dot, jacobian_columns
from .sampling import Interpolator, voxel_coordinates
from .slabs import slabs

MAX_STEPS = 40
LEAST_DETERMINANT = 0.05
LONGEST_STEP = 1.5


def solve(field: Interpolator, targets: Tensor, guess: Tensor, near: float) -> Tensor:
    """The points p (3, N) with `p + field(p) = targets`, by Newton's method from `guess`. Everything is in voxels.

    A point that misses by less than `near` takes one last step, which as a rule leaves a small fraction of that.
    """
    solution = torch.empty_like(guess)
    active, points = torch.arange(guess.shape[1], device=guess.device), guess
    for count in range(MAX_STEPS):
        stepped, miss = torch.empty_like(points), torch.empty_like(points[0])
        for part in slabs(miss.shape, miss.device):
            value, *slopes = field.with_slopes(points[:, part])
            gap = value.add_(points[:, part]).sub_(targets[:, part])
            miss[part] = dot(list(gap), list(gap))
            # Newton's steps can cycle between cells. Plain damped steps in between break the cycle.
            step = gap.mul_(0.5) if count >= 4 and count % 3 else _newton_step(slopes, list(gap))
            torch.sub(points[:, part], step, out=stepped[:, part])
        solution.scatter_(1, active.expand(3, -1), stepped)
        far = (miss > near**2).nonzero()[:, 0]
        if len(far) == 0:
            break
        active = active[far]
        points, targets = (rows.gather(1, far.expand(3, -1)) for rows in (stepped, targets))
    return solution


def _newton_step(slopes: list[Tensor], miss: list[Tensor]) -> Tensor:
    """J^-1 miss, by Cramer's rule."""
    x, y, z = ([entry[0] for entry in column] for column in jacobian_columns([slope[None] for slope in slopes]))
    adjugate = cross(y, z), cross(z, x), cross(x, y)
    determinant = dot(x, adjugate[0]).clamp_(min=LEAST_DETERMINANT)
    return torch.stack([dot(row, miss) for row in adjugate]).div_(determinant).clamp_(-LONGEST_STEP, LONGEST_STEP)


def invert(field: Tensor, guess: Tensor | None = None, tolerance: float = 1e-3) -> Tensor:
    """The field v with `v(p) + field(p + v(p)) = 0`, to `tolerance`. All are (B, 3, X, Y, Z), in voxels."""
    targets = voxel_coordinates(field)[0].flatten(1)
    starts = (-field if guess is None else guess).detach().flatten(2) + targets
    solved = [solve(Interpolator(one), targets, start, tolerance) for one, start in zip(field, starts, strict=True)]
    return (torch.stack(solved) - targets).view(field.shape)
