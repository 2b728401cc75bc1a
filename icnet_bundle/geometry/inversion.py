"""The exact inverse of a field."""

import torch
from torch import Tensor

from .fields import cross, dot, jacobian_columns
from .sampling import Interpolator, voxel_coordinates

MAX_STEPS = 30
LEAST_DETERMINANT = 0.05
LONGEST_STEP = 2.0


def solve(field: Interpolator, targets: Tensor, guess: Tensor, tolerance: float) -> Tensor:
    """The points p (3, N) with `p + field(p) = targets`, by Newton's method from `guess`. Everything is in voxels.

    Only points that still miss by more than `tolerance` are worked on. A step that makes a point worse is halved.
    """
    solution = guess.clone()
    active = torch.arange(guess.shape[1], device=guess.device)
    best, best_error, points = guess, torch.full_like(guess[0], torch.inf), guess
    for _ in range(MAX_STEPS):
        value, *slopes = field.with_slopes(points)
        miss = list(value.add_(points).sub_(targets))
        error = dot(miss, miss)
        better = error < best_error
        proposal = torch.where(better, points - _newton_step(slopes, miss), points.lerp(best, 0.5))
        best, best_error = torch.where(better, points, best), error.minimum(best_error)
        solution.scatter_(1, active.expand(3, -1), best)
        open_points = (best_error > tolerance**2).nonzero()[:, 0]
        if len(open_points) == 0:
            break
        active, best_error = active[open_points], best_error[open_points]
        best, points, targets = (rows.gather(1, open_points.expand(3, -1)) for rows in (best, proposal, targets))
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
