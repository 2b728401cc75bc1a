"""Reading both scans in the midway space, through any deformation."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ..geometry import Grid, Image, apply_matrix, dilate, regrid
from ..geometry.grid import lattice
from ..geometry.sampling import Interpolator
from ..geometry.slabs import slabs
from ..preprocessing.scan import FAINTEST_TISSUE
from .midway import Midway, scale_of

REACH_VOXELS = 3


class View:
    """Both scans on one grid of the midway space. `half` is always as `Midway.half_on` gives it.

    They are blurred as the grid needs and by a further `softness`, or for None not at all. If `matched`, the sharper
    one is also blurred like the other.
    """

    def __init__(
        self, midway: Midway, grid: Grid, half: Tensor, matched: bool = True, softness: float | None = 0
    ) -> None:
        self.midway, self.grid = midway, grid

        def blurred(side: int) -> Image:
            (scan, own, _), (other, matrix, _) = midway.sides[side], midway.sides[1 - side]
            other_voxel = (own @ np.linalg.inv(matrix) @ other.tissue.grid.affine)[:3, :3]
            voxel_mm = 0 if softness is None else grid.spacing[0] * scale_of(own)
            return scan.blurred(voxel_mm, other_voxel if matched else None, softness or 0)

        self.sources = [blurred(side) for side in (0, 1)]
        # Most of a brain's box is background, where nothing needs to be read.
        coarse = grid.with_spacing(REACH_VOXELS * grid.spacing)
        points = lattice(grid.to_voxel @ coarse.affine, coarse.shape, half.device).flatten(1)
        ends = _ends(points, regrid(Image(half, grid), coarse, extend=True).flatten(1))
        images = [*enumerate(self.sources), (0, midway.fixed.lesion), (1, midway.moving.lesion)]
        seen = torch.stack([self._reader(image, side)(ends[side]) for side, image in images if image])
        near = dilate(seen.amax(0).view(coarse.shape) > 0, 1)
        self.active = (regrid(Image(near, coarse), grid, extend=True) > 0.5).flatten().nonzero()[:, 0]
        self.points = self.at_active(lattice(np.eye(4), grid.shape, half.device))

    def images(self, half: Tensor) -> Tensor:
        """The fixed and the moving tissue, (2, X, Y, Z)."""
        return self.read(self.sources, half)

    def confidences(self, half: Tensor) -> Tensor | None:
        """How far each scan can be trusted, (2, X, Y, Z) from 0 to 1. None if both can be everywhere."""
        maps = [scan.confidence for scan, _, _ in self.midway.sides]
        return self.read(maps, half, elsewhere=1) if any(maps) else None

    def shared(self, images: Tensor, half: Tensor, faintest: float = FAINTEST_TISSUE) -> Tensor:
        """Where both scans have tissue that can be trusted, (X, Y, Z)."""
        confidences = self.confidences(half)
        return (images if confidences is None else images * (confidences > 0.99)).amin(0) > faintest

    def read(self, images: Sequence[Image | None], half: Tensor, elsewhere: float = 0) -> Tensor:
        """An image of the fixed world and one of the moving world, (2, X, Y, Z), in and near the tissue."""
        volumes = self.points.new_full((2, *self.grid.shape), elsewhere)
        readers = {side: self._reader(image, side) for side, image in enumerate(images) if image}
        for part in slabs(self.active.shape, half.device):
            at = self.active[part]
            ends = _ends(self.points[:, part], half.flatten(1).gather(1, at.expand(3, -1)))
            for side, reader in readers.items():
                volumes[side].view(-1).scatter_(0, at, reader(ends[side]))
        return volumes

    def at_active(self, volume: Tensor) -> Tensor:
        """(C, X, Y, Z) at the voxels in or near the tissue, as (C, N)."""
        return volume.flatten(1).gather(1, self.active.expand(len(volume), -1))

    def _reader(self, image: Image, side: int) -> Callable[[Tensor], Tensor]:
        """From points (3, N) in the grid's voxels to an image's values there."""
        to_voxel = image.grid.to_voxel @ self.midway.sides[side][1] @ self.grid.affine
        interpolator = Interpolator(image.data[None])
        return lambda points: interpolator(apply_matrix(to_voxel, points))[0]


def _ends(points: Tensor, moves: Tensor) -> tuple[Tensor, Tensor]:
    return points - moves, points + moves
