"""A dense transform between two worlds."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from .fields import determinant_in_slabs
from .grid import Grid, Image, apply_matrix, lattice
from .inversion import solve
from .precision import full_precision
from .resampling import pull
from .sampling import Interpolator


@dataclass(frozen=True, eq=False)
class Mapping:
    """Takes each point p of `grid` to `p + displacement(p)`. The displacement is (3, X, Y, Z) float32, in RAS mm.

    A registration's forward mapping lies on the fixed grid: it takes fixed points to moving ones, and so it pulls
    moving images onto the fixed grid.
    """

    displacement: Tensor
    grid: Grid

    @classmethod
    def from_matrix(cls, matrix: np.ndarray, grid: Grid, device: torch.device | str = "cpu") -> "Mapping":
        """The mapping of a world-to-world matrix."""
        return cls(lattice((matrix - np.eye(4)) @ grid.affine, grid.shape, torch.device(device)), grid)

    @classmethod
    @full_precision()
    def from_field(cls, field: Tensor, grid: Grid, matrix: np.ndarray) -> "Mapping":
        """A (3, X, Y, Z) field in voxels of `grid`, followed by a world-to-world matrix."""
        mapping = cls.from_matrix(matrix, grid, field.device)
        to_mm = field.new_tensor((matrix @ grid.affine)[:3, :3])
        mapping.displacement.view(3, -1).addmm_(to_mm, field.reshape(3, -1))
        return mapping

    def to(self, device: torch.device | str) -> "Mapping":
        return Mapping(self.displacement.to(device), self.grid)

    @full_precision()
    def pull(self, image: Image, *, nearest: bool = False) -> Image:
        """`image(p + displacement(p))` on this grid, and zero outside the image, as ITK resamples.

        `nearest` keeps the data type and exact values, as labels need. Otherwise linear, in float32.
        """
        voxels_of = partial(self.voxels_on, image.grid)
        values = pull(image.data.to(self.displacement.device), self.grid.shape, voxels_of, nearest)
        return Image(values, self.grid, image.name)

    def voxels_on(self, other: Grid, rows: slice) -> Tensor:
        """Where some rows of this grid's voxels land, (3, rows, Y, Z) in voxels of another grid."""
        voxels = lattice(other.to_voxel @ self.grid.affine, self.grid.shape, self.displacement.device, rows)
        voxels.view(3, -1).addmm_(voxels.new_tensor(other.to_voxel[:3, :3]), self.displacement[:, rows].flatten(1))
        return voxels

    def map_points(self, points: np.ndarray, beyond: np.ndarray | None = None) -> np.ndarray:
        """Where points (N, 3) in RAS mm go. Past the grid's edge the mapping continues like the matrix `beyond`."""
        world = torch.as_tensor(np.asarray(points, np.float64).T, device=self.displacement.device)
        voxels = apply_matrix(self.grid.to_voxel, world)
        mapped = world + Interpolator(self.displacement)(voxels)
        if beyond is not None:
            excess = voxels - voxels.clamp(min=0).minimum(voxels.new_tensor(self.grid.shape)[:, None] - 1)
            mapped += voxels.new_tensor(((beyond - np.eye(4)) @ self.grid.affine)[:3, :3]) @ excess
        return mapped.T.cpu().numpy()

    @full_precision()
    def unmap_points(self, points: np.ndarray, guess: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        """The points that `map_points` takes to `points`, from a `guess`. `matrix` is the mapping's linear part."""
        to_voxel, device = self.grid.to_voxel, self.displacement.device
        back = to_voxel @ np.linalg.inv(matrix)
        field = lattice(back @ self.grid.affine - np.eye(4), self.grid.shape, device)
        field.view(3, -1).addmm_(field.new_tensor(back[:3, :3]), self.displacement.flatten(1))
        targets, start = (
            apply_matrix(into, torch.as_tensor(world.T, device=device)).float()
            for into, world in ((back, points), (to_voxel, guess))
        )
        solved = solve(Interpolator(field), targets, start, near=1e-3)
        return apply_matrix(self.grid.affine, solved.double()).T.cpu().numpy()

    @full_precision()
    def jacobian_determinant(self) -> Tensor:
        """The volume after the mapping over the volume before it, (X, Y, Z), by central differences."""
        return determinant_in_slabs(self.displacement, self.displacement.new_tensor(self.grid.to_voxel[:3, :3]))
