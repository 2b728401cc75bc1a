"""One input, made ready for registration."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import permutations

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..errors import InputError
from ..geometry import Grid, Image, dilate, gaussian_blur, regrid
from ..geometry.filters import sharpen
from ..geometry.grid import bounding_box
from ..geometry.regridding import block_average, block_factors, regrid_smooth
from .brain import Brain, locate, size_as_brain
from .confidence import confidence_map, found_lesion, hidden_by_mask, lost_tissue
from .examination import Examination, examine
from .intensity import TISSUE_CEILING, thinned, tissue_level, zero_background

FAINTEST_TISSUE = 0.02
CORTEX_LEVEL, LEAST_EATEN_MM3 = 0.7, 100_000
LONGEST_SIDE_MM = 1000.0


@dataclass(frozen=True, eq=False)
class Scan:
    """An image, and the part of it that may drive a registration.

    Attributes:
        image: as it was read.
        tissue: the brain alone (everything, if no human one was found or sought), near 1 on a background of 0.
        frame: the matrix to the scan's world from an upright space. If a brain was sought, it is an adult's size there.
        brain, examination: what the locator saw, if it was asked, and the examiner, if that was a human brain.
        confidence: 0 where the scan says nothing about the brain, and 1 elsewhere. None if it all counts.
        lesion: 1 on what must keep its shape. None if nothing must.
        kept_share: the share of the brain that the user's mask and lesion leave.
    """

    image: Image
    tissue: Image
    frame: np.ndarray
    brain: Brain | None = None
    examination: Examination | None = None
    confidence: Image | None = None
    lesion: Image | None = None
    kept_share: float = 1.0
    notes: tuple[str, ...] = ()
    _averages: dict[bytes, Image] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def prepare(
        cls,
        image: Image,
        mask: Image | None = None,
        seek_brain: bool = True,
        finest_mm: float = 1.0,
        lesion: Image | None = None,
    ) -> "Scan":
        """`mask` is true on what may count, and `lesion` on what may not. Without a `lesion`, one is looked for.

        Voxels much finer than `finest_mm`, at an adult's size, are averaged.
        """
        if image.grid.extent.max() > LONGEST_SIDE_MM:
            sides = " x ".join(f"{side:.0f}" for side in image.grid.extent)
            raise InputError(f"{image.name}: spans {sides} mm, too large for a head; check its voxel size and units")
        clean = Image(zero_background(image.data), image.grid)
        brain = locate(clean) if seek_brain else None
        frame = _frame(clean, brain)
        size = float(np.linalg.norm(frame[:3, 0]))
        clean = block_average(clean, image.grid.with_spacing(finest_mm * size))
        seen = examine(clean, brain) if brain and brain.found else None
        whole = _stripped(clean, seen, brain.stripped) if brain and seen else clean
        grid, data, notes = whole.grid, whole.data, []
        hidden = held = regrid(lesion, grid) > 0.25 if lesion else found_lesion(seen, mask, grid) if seen else None
        if held is not None and not lesion:
            volume = int(held.sum()) * grid.voxel_volume / 1000
            notes.append(
                f"{image.name}: about {volume:.0f} ml look like a lesion, so they did not drive the result and kept "
                "their shape. Give a lesion file to mark it exactly, or an empty one if there is none"
            )
        present = int((data > 0).sum()) if mask or lesion else 0
        if mask:
            kept = regrid(mask, grid) > 0.5
            masked = hidden_by_mask(kept, grid, seen) if seen else ~kept
            data, hidden = data * kept, masked if hidden is None else masked | hidden
            held = hidden if seen else held
            if int((data > 0).sum()) == present:
                notes.append(f"{mask.name}: this mask hides nothing of the brain, so it has no effect")
        if lesion and held is not None and not (held & (whole.data > 0)).any():
            notes.append(f"{lesion.name}: marks nothing inside the brain, so the scan counts as having no lesion")
        data = data if hidden is None else data * ~hidden
        share = int((data > 0).sum()) / present if present else 1.0
        if share == 0 and (culprit := mask or lesion):
            raise InputError(f"{culprit.name}: leaves no tissue of {image.name} to register; is it inverted?")
        level = tissue_level(thinned(data))
        confidence = confidence_map(Image(whole.data / level, grid), size, hidden)
        # Left blank, the missing cortex would pass for the outline. A cut is left to the confidence map.
        if seen and (lost := lost_tissue(seen, grid)) is not None:
            lost *= (whole.data == 0) * (confidence.data[1:-1, 1:-1, 1:-1] if confidence else 1)
            if float(lost.sum(dtype=torch.float64)) * grid.voxel_volume > LEAST_EATEN_MM3 * size**3:
                data = data + lost * level * CORTEX_LEVEL
                notes.append(
                    f"{image.name}: the skull strip seems to have removed cortex, so the result is less sure there"
                )
        tissue = Image((data / level).clamp_(max=TISSUE_CEILING if seen else torch.inf), grid)
        keeps_shape = Image(held.float(), grid) if held is not None and held.any() else None
        return cls(image, tissue, frame, brain, seen, confidence, keeps_shape, share, tuple(notes))

    @property
    def has_brain(self) -> bool:
        return self.examination is not None

    @property
    def is_whole_brain(self) -> bool:
        """Whether the locator's pose can be trusted."""
        return self.brain is not None and self.brain.is_clear and self.confidence is None

    @cached_property
    def outline(self) -> np.ndarray:
        """Points (4, N) in RAS mm, with a row of ones, that fill the brain. If none was sought, the image's corners."""
        points = self.tissue.grid.corners.T
        if self.brain:
            grid = self.tissue.grid.with_spacing(self.tissue.grid.side_mm / 50)
            values = regrid(self.tissue, grid) + (regrid(self.lesion, grid) if self.lesion else 0)
            occupied = (values > FAINTEST_TISSUE).nonzero().cpu().numpy()
            points = grid.affine[:3, :3] @ occupied.T + grid.affine[:3, 3:] if len(occupied) else points
        return np.vstack([points, np.ones(points.shape[1])])

    @property
    def centre(self) -> np.ndarray:
        """Of the tissue, in RAS mm."""
        return self.outline[:3].mean(1)

    @cached_property
    def box(self) -> Grid:
        """The upright box around the tissue, in cubes as large as its voxels."""
        spacing = np.cbrt(self.tissue.grid.voxel_volume)
        axes = self.frame[:3, :3] / np.linalg.norm(self.frame[:3, 0])
        low, high = (bound(axes.T @ self.outline[:3], axis=1) for bound in (np.min, np.max))
        return Grid.around(axes @ (low + high) / 2, np.ceil((high - low) / spacing + 0.999), axes * spacing)

    def brain_mask(self, grid: Grid) -> Tensor:
        """The inside of the skull on a grid of the scan's world. Without a human brain, whatever has signal."""
        if self.examination is None:
            return regrid(self.tissue, grid) > FAINTEST_TISSUE
        return regrid_smooth(self.examination.intracranial, grid) > 0.5

    def values_on(self, grid: Grid) -> Tensor:
        """The tissue on another grid of the scan's world, (X, Y, Z)."""
        return regrid(self._averaged(grid), grid)

    def blurred(self, voxel_mm: float, other_voxel: np.ndarray | None = None, softness: float = 0) -> Image:
        """The tissue with a blank border, as blurred as voxels of this size need, and as another scan's voxels are.

        `other_voxel` has that scan's voxel edges as its columns, in this scan's world. `softness` is a further
        variance in squared voxels, which sharpens if it is negative and no blur is needed.
        """
        tissue = self._averaged(Grid((1, 1, 1), np.diag([0.6 * voxel_mm] * 3 + [1])))
        # A voxel's width blurs by a variance of a twelfth of its square, and interpolation by twice that.
        variances = (((voxel_mm / tissue.grid.spacing) ** 2 - 1) / 12).clip(0)
        if other_voxel is not None:
            variances = np.maximum(variances, (((tissue.grid.to_voxel[:3, :3] @ other_voxel) ** 2).sum(1) - 1) / 4)
        data, variances = tissue.data, variances + max(softness, 0)
        if variances.max() > 0.1:
            data = gaussian_blur(data, np.sqrt(variances))
        elif softness < 0:
            data = sharpen(data, -softness).mul_(data > 0).clamp_(min=0)
        return Image(F.pad(data, [1] * 6), tissue.grid.cropped([-1] * 3, [n + 1 for n in tissue.grid.shape]))

    def _averaged(self, grid: Grid) -> Image:
        if (key := block_factors(self.tissue.grid, grid).tobytes()) not in self._averages:
            self._averages[key] = block_average(self.tissue, grid)
        return self._averages[key]


def _frame(image: Image, brain: Brain | None) -> np.ndarray:
    """The head's own axes and size. For anything else, the voxel axes nearest to RAS, sized by the signal's volume."""
    if brain and brain.found:
        return Grid.around(np.linalg.inv(brain.to_standard)[:3, 3], (1, 1, 1), brain.axes * brain.size).affine
    own = image.grid.without_shear()
    directions = own.affine[:3, :3] / own.spacing
    order = max(permutations(range(3)), key=lambda order: np.abs(directions[:, order].diagonal()).sum())
    axes = directions[:, order] * np.where(directions[:, order].diagonal() < 0, -1, 1)
    return Grid.around(own.centre, (1, 1, 1), axes * (size_as_brain(image) if brain else 1)).affine


def _stripped(image: Image, seen: Examination, is_stripped: bool) -> Image:
    """The brain's box, evenly bright and blank around the brain. A scan that is already stripped keeps its outline."""
    view, near = seen.brain.grid, dilate(seen.intracranial.data > 0.5, 2)
    if not near.any():
        return image
    coarse = image.grid.with_spacing(view.spacing)
    box = bounding_box(regrid(Image(near, view), coarse) > 0)
    ends = coarse.cropped([side.start - 1 for side in box], [side.stop + 1 for side in box]).corners
    voxels = ends @ image.grid.to_voxel[:3, :3].T + image.grid.to_voxel[:3, 3]
    start, stop = np.floor(voxels.min(0)).astype(int).clip(0), np.minimum(np.ceil(voxels.max(0)) + 1, image.grid.shape)
    grid = image.grid.cropped(start, stop.astype(int))
    data = image.data[tuple(slice(low, low + size) for low, size in zip(start, grid.shape, strict=True))]
    # The fluid and the dura around a brain would be pulled onto the cortex of a tightly stripped one.
    outline = gaussian_blur(seen.brain.data, 0.6).minimum(seen.intracranial.data + 0.1)
    inside = regrid_smooth(Image(dilate(near, 1).float() if is_stripped else outline, view), grid)
    inside.sub_(0.15).mul_(5).clamp_(0, 1).mul_(data)
    return Image(inside.mul_(regrid_smooth(seen.gain, grid, extend=True)), grid)
