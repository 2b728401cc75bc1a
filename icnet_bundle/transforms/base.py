"""What every transform can do, and several in a row."""

from abc import ABC, abstractmethod
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from ..geometry import Grid, apply_matrix
from ..geometry.fields import determinant_in_slabs
from ..geometry.grid import lattice
from ..geometry.precision import full_precision
from ..geometry.slabs import slabs

CPU = torch.device("cpu")


class Transform(ABC):
    """Takes any point of one world to a point of another.

    Attributes:
        linear: the 4x4 matrix that it is on the whole, without its local deformation.
    """

    linear: np.ndarray

    @abstractmethod
    def __call__(self, points: Tensor) -> Tensor:
        """Where points (3, ...) go, in their own type and on their own device."""

    @abstractmethod
    def inverted(self) -> "Transform":
        """The transform that takes the points back."""

    def then(self, other: "Transform") -> "Chain":
        """The transform that moves a point by this one, and then by the other."""
        return Chain(self, other)

    @full_precision()
    def map_points(self, points: np.ndarray) -> np.ndarray:
        """Where points (N, 3) go."""
        return self(torch.tensor(np.asarray(points, np.float64).T)).T.numpy()

    def land(self, grid: Grid, rows: slice, matrix: np.ndarray, device: torch.device) -> Tensor:
        """Where some rows of a grid's voxels go, and then through a matrix: (3, rows, Y, Z) in float32."""
        return apply_matrix(matrix, self(lattice(grid.affine, grid.shape, device, rows)))

    @full_precision()
    def displacement_on(self, grid: Grid, device: torch.device = CPU) -> Tensor:
        """How far each voxel of a grid moves, (3, X, Y, Z) in RAS mm."""
        displacement = lattice(grid.affine, grid.shape, device).neg_()
        for rows in slabs(grid.shape, device, times=4):
            displacement[:, rows] += self.land(grid, rows, np.eye(4), device)
        return displacement

    @full_precision()
    def jacobian_determinant(self, grid: Grid) -> Tensor:
        """The volume after the transform over the volume before it, (X, Y, Z), by central differences on a grid."""
        displacement = self.displacement_on(grid)
        return determinant_in_slabs(displacement, displacement.new_tensor(grid.to_voxel[:3, :3]))


class Chain(Transform):
    """Transforms in the order that a point goes through them. An image travels the other way."""

    def __init__(self, first: Transform, *later: Transform) -> None:
        self.links: list[Transform] = []
        for link in (first, *later):
            self.links += link.links if isinstance(link, Chain) else [link]
        self.linear = reduce(np.matmul, [link.linear for link in reversed(self.links)])

    def __call__(self, points: Tensor) -> Tensor:
        return reduce(lambda moved, link: link(moved), self.links, points)

    def land(self, grid: Grid, rows: slice, matrix: np.ndarray, device: torch.device) -> Tensor:
        first, *later = self.links
        if not later:
            return first.land(grid, rows, matrix, device)
        return apply_matrix(matrix, Chain(*later)(first.land(grid, rows, np.eye(4), device)))

    def inverted(self) -> "Chain":
        return Chain(*(link.inverted() for link in reversed(self.links)))
