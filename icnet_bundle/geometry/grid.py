"""Where voxels lie in the world."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

ITK_SHEAR_TOLERANCE = 1e-5


@dataclass(frozen=True, eq=False)
class Grid:
    """A box of voxels. `affine` (4x4) takes a voxel's index to its centre in RAS mm.

    `space` says whose RAS that is: a `scanner`'s, or `mni`, `talairach` or another `template`'s, as NIfTI's codes do.
    It only labels the files that are written on the grid, and passes to the grids that are derived from it.
    """

    shape: tuple[int, ...]
    affine: np.ndarray
    space: str = "scanner"

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(int(n) for n in self.shape))
        object.__setattr__(self, "affine", np.array(self.affine, np.float64))

    @classmethod
    def around(cls, centre: ArrayLike, shape: Sequence[int], axes: np.ndarray, space: str = "scanner") -> "Grid":
        """The grid centred on a world point, whose voxel edges are the columns of `axes` (3x3, mm)."""
        affine = np.eye(4)
        affine[:3, :3], affine[:3, 3] = axes, np.asarray(centre) - axes @ ((np.array(shape) - 1) / 2)
        return cls(tuple(shape), affine, space)

    @property
    def spacing(self) -> np.ndarray:
        """The voxel's three edge lengths in mm."""
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def voxel_volume(self) -> float:
        """In cubic mm."""
        return abs(float(np.linalg.det(self.affine[:3, :3])))

    @property
    def extent(self) -> np.ndarray:
        """The box's three side lengths in mm."""
        return self.spacing * self.shape

    @property
    def side_mm(self) -> float:
        """The side of a cube as large as the whole box."""
        return math.cbrt(math.prod(self.shape) * self.voxel_volume)

    @property
    def centre(self) -> np.ndarray:
        """In RAS mm."""
        return (self.affine @ [*(np.array(self.shape) - 1) / 2, 1])[:3]

    @property
    def corners(self) -> np.ndarray:
        """The centres of the eight corner voxels, (8, 3) in RAS mm."""
        return (np.array(list(itertools.product(*[(0, n - 1) for n in self.shape], [1]))) @ self.affine.T)[:, :3]

    @property
    def to_voxel(self) -> np.ndarray:
        """The matrix from RAS mm to voxel indices."""
        return np.linalg.inv(self.affine)

    def matches(self, other: "Grid", tolerance_mm: float = 0.01) -> bool:
        """Whether the same index means the same place on both grids."""
        return self.shape == other.shape and bool(np.abs(self.corners - other.corners).max() <= tolerance_mm)

    def has_voxels_of(self, other: "Grid") -> bool:
        """Whether both grids have the same voxels, in any axis order."""
        gaps = np.linalg.norm(self.corners[:, None] - other.corners, axis=-1).min(1)
        return sorted(self.shape) == sorted(other.shape) and bool(gaps.max() < 0.25 * self.spacing.min())

    def moved(self, matrix: np.ndarray) -> "Grid":
        """The same voxels, carried through a world-to-world matrix, and so out of their `space`."""
        return Grid(self.shape, matrix @ self.affine)

    def cropped(self, start: Sequence[int], stop: Sequence[int]) -> "Grid":
        """The voxels from `start` up to `stop`, which may reach past the edges."""
        affine = self.affine.copy()
        affine[:, 3] = self.affine @ [*start, 1]
        return Grid(tuple(np.subtract(stop, start)), affine, self.space)

    def transposed(self) -> "Grid":
        """The same voxels with the axes in reverse order: the grid of `values.T`."""
        return Grid(self.shape[::-1], self.affine[:, [2, 1, 0, 3]], self.space)

    def with_spacing(self, spacing: ArrayLike) -> "Grid":
        """The same box around the same centre, in voxels of another size (mm)."""
        ratio = np.asarray(spacing) / self.spacing
        shape = np.ceil(self.shape / ratio - 1e-3).clip(1).astype(int)
        return Grid.around(self.centre, shape.tolist(), self.affine[:3, :3] * ratio, self.space)

    def without_shear(self) -> "Grid":
        """The nearest grid with perpendicular axes, the only kind that ITK can represent."""
        directions = self.affine[:3, :3] / self.spacing
        if np.abs(directions.T @ directions - np.eye(3)).max() <= ITK_SHEAR_TOLERANCE:
            return self
        return Grid.around(self.centre, self.shape, nearest_rotation(directions) * self.spacing, self.space)


@dataclass(frozen=True, eq=False)
class Image:
    """Values (..., X, Y, Z) on a grid. `name` is how messages refer to the image; `notes` go into reports.

    `qform` is where a NIfTI file's other matrix would put the voxels, if that disagrees. ITK may go by that one.
    """

    data: Tensor
    grid: Grid
    name: str = "image"
    notes: tuple[str, ...] = ()
    qform: Grid | None = None


def nearest_rotation(linear: np.ndarray) -> np.ndarray:
    """The orthogonal factor of a 3x3 matrix. It keeps a reflection."""
    left, _, right = np.linalg.svd(linear)
    return left @ right


def apply_matrix(matrix: np.ndarray, points: Tensor) -> Tensor:
    """Points (3, ...) through a 4x4 matrix."""
    rows = torch.as_tensor(matrix[:3], dtype=points.dtype, device=points.device)
    return torch.addmm(rows[:, 3:], rows[:, :3], points.reshape(3, -1)).view(points.shape)


def lattice(matrix: np.ndarray, shape: Sequence[int], device: torch.device, rows: slice = slice(None)) -> Tensor:
    """Every index of `shape`, or of some `rows` of its first axis, through a matrix: (3, X, Y, Z), float32."""
    x, y, z = (torch.from_numpy(matrix[:3, axis, None] * np.arange(n)) for axis, n in enumerate(shape))
    along_x = (x + torch.from_numpy(matrix[:3, 3:]))[:, rows, None, None]
    across = y[:, None, :, None] + z[:, None, None, :]
    return along_x.float().to(device) + across.float().to(device)


def bounding_box(mask: Tensor, margin: int = 0) -> tuple[slice, ...]:
    """The slices around the true voxels of a non-empty (X, Y, Z) mask, widened by `margin` but kept inside."""
    mask = mask.view(torch.uint8)
    planes = mask.amax(0)
    hits = [line.nonzero() for line in (mask.flatten(1).amax(1), planes.amax(1), planes.amax(0))]
    return tuple(
        slice(max(0, int(hit[0]) - margin), min(n, int(hit[-1]) + 1 + margin))
        for hit, n in zip(hits, mask.shape, strict=True)
    )
