"""The space half-way between two scans, in which every stage works so that neither scan is favoured."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor

from ..errors import InputError
from ..geometry import Grid, Image, regrid
from ..geometry.filters import sharpen
from ..geometry.grid import nearest_rotation
from ..preprocessing import Scan

MARGIN_MM = 3.0
LARGEST_GRID = 400**3


@dataclass(frozen=True, eq=False)
class Midway:
    """A pair of transforms, from the midway space to each scan's world. Every stage takes one and returns one.

    The point p lies at `to_fixed @ (p - half(p))` in the fixed scan, and at `to_moving @ (p + half(p))` in the moving
    one. For brains, the midway space is upright and of an adult's size, so that settings in mm suit any brain.

    Attributes:
        half: half of the deformation, (3, X, Y, Z) in mm on a grid along the space's axes. None for no deformation.
        decisions: what the stages so far have found or chosen, for later stages and for the report.
        predicted: gives both fields of one whole pass of the network, (6, X, Y, Z) in voxels of their grid.
        measured: keeps `agreement` for as long as the pair lies as it does.
    """

    fixed: Scan
    moving: Scan
    to_fixed: np.ndarray
    to_moving: np.ndarray
    half: Image | None = None
    decisions: dict[str, Any] = field(default_factory=dict)
    predicted: Callable[[], Image] | None = None
    measured: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def between(cls, fixed: Scan, moving: Scan, matrix: np.ndarray) -> "Midway":
        """Splits a matrix from fixed RAS to moving RAS: evenly, unless only one scan's own pose is certain."""
        rest = np.linalg.inv(moving.frame) @ matrix @ fixed.frame
        to_fixed = fixed.frame
        if moving.is_whole_brain and not fixed.is_whole_brain:
            to_fixed = to_fixed @ np.linalg.inv(rest)
        elif fixed.brain and moving.is_whole_brain == fixed.is_whole_brain and _turns_little(rest):
            to_fixed = to_fixed @ np.linalg.inv(square_root(rest))
        return cls(fixed, moving, to_fixed, matrix @ to_fixed)

    @property
    def matrix(self) -> np.ndarray:
        """The linear part, from fixed RAS to moving RAS."""
        return self.to_moving @ np.linalg.inv(self.to_fixed)

    @property
    def sides(self) -> list[tuple[Scan, np.ndarray, int]]:
        """The fixed and the moving scan, each with its matrix and the sign that `half` has for it."""
        return [(self.fixed, self.to_fixed, -1), (self.moving, self.to_moving, 1)]

    def decided(self, **decisions: Any) -> "Midway":
        decided = replace(self, decisions=self.decisions | decisions)
        decided.measured.update(self.measured)
        return decided

    @property
    def finest_mm(self) -> float:
        """The finest detail that both scans show along some axis."""
        return max(scan.tissue.grid.spacing.min() / scale_of(matrix) for scan, matrix, _ in self.sides)

    def side_mm(self, sides: Sequence[int] = (0, 1)) -> float:
        """The mean side of the cubes as large as the fixed (0) and the moving (1) tissue's boxes."""
        return float(np.mean([self.sides[side][0].box.side_mm / scale_of(self.sides[side][1]) for side in sides]))

    def grid(self, spacing: float, multiple: int = 1, sides: Sequence[int] = (0, 1)) -> Grid:
        """The box around both brains. Around anything else, it is the fixed image's box."""
        framed = [self.sides[side] for side in (sides if self.fixed.brain else [0])]
        points = np.hstack([np.linalg.inv(matrix)[:3] @ scan.outline for scan, matrix, _ in framed])
        low, high = points.min(1), points.max(1)
        shape = np.ceil(((high - low + 2 * MARGIN_MM * bool(self.fixed.brain)) / spacing + 1) / multiple - 1e-3)
        if shape.prod() * multiple**3 > LARGEST_GRID:
            raise InputError(
                f"{self.fixed.image.name}: is too large to register in voxels of {spacing:.2g} mm; crop it"
            )
        return Grid.around((low + high) / 2, shape * multiple, np.eye(3) * spacing)

    def box(self, voxels_across: int, sides: Sequence[int] = (0, 1)) -> Grid:
        """`grid`, with about so many voxels across the tissue. Scans that lie far apart get larger voxels."""
        apart = np.linalg.inv(self.to_fixed) @ [*self.fixed.centre, 1] - np.linalg.inv(self.to_moving) @ [
            *self.moving.centre,
            1,
        ]
        side_mm = max(self.side_mm(sides), float(np.linalg.norm(apart)) * (len(sides) > 1))
        return self.grid(max(side_mm / voxels_across, self.finest_mm), sides=sides)

    def half_on(self, grid: Grid) -> Tensor:
        """Half of the deformation on a grid along the space's axes, (3, X, Y, Z) in that grid's voxels."""
        if self.half is None:
            return self.fixed.tissue.data.new_zeros((3, *grid.shape))
        half = self.half
        if grid.spacing[0] < 1.2 * half.grid.spacing[0] and not grid.matches(half.grid):
            half = Image(sharpen(half.data, 0.25), half.grid)  # or each level would blur what the last one found
        return regrid(half, grid, extend=True, average=True).div_(float(grid.spacing[0]))

    def deformed(self, half: Tensor, grid: Grid) -> "Midway":
        """The pair with another deformation, given as `half_on` gives it."""
        return replace(self, half=Image(half * float(grid.spacing[0]), grid))


def square_root(matrix: np.ndarray) -> np.ndarray:
    """The matrix that does half of what this one does, by Denman and Beavers' iteration."""
    root, inverse_root = matrix, np.eye(len(matrix))
    for _ in range(12):
        root, inverse_root = (root + np.linalg.inv(inverse_root)) / 2, (inverse_root + np.linalg.inv(root)) / 2
    return root


def scale_of(matrix: np.ndarray) -> float:
    return float(np.cbrt(abs(np.linalg.det(matrix))))


def _turns_little(matrix: np.ndarray) -> bool:
    """Whether it neither mirrors nor turns by a right angle, so that its half is well defined."""
    return bool(np.trace(nearest_rotation(matrix[:3, :3])) > 1.01)
