"""A chain of registrations, and what can travel along it in memory."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..errors import InputError
from ..geometry import Grid, Image
from ..io import ImageSource, LinkSource, read_link
from ..io.batches import Manifest, is_batch
from ..io.bundle import published_grid
from ..io.images import open_volume
from ..io.links import side_of, split_options
from ..io.volume import MAX_VOXELS, Volume
from ..transforms import Link, Side, Transform, joined
from ..transforms.sides import likeness
from .meeting import check_links, check_side
from .volumes import Passage, check_undirected

LEAST_DETERMINANT = 1e-6


class Route:
    """One or more transforms, in the order that the data travels. Whatever takes it is resampled once.

    Args:
        transforms: each a result folder, a `Result`, another program's file, or a `Transform` from fixed points to
            moving ones. `read_link(one).inverted()` reverses a single one.
        inverse: go the whole way back, from the last fixed image to the first moving one.
        force: go on although the links seem not to meet, or an input seems to belong elsewhere.

    Attributes:
        reasons: why any of the registrations is suspect.
        notes: what was assumed about the links.
    """

    def __init__(
        self, transforms: LinkSource | Sequence[LinkSource], *, inverse: bool = False, force: bool = False
    ) -> None:
        links = [single_link(one) for one in as_list(transforms)]
        self.notes, self.force = [] if force else check_links(links), force
        self.links = [link.inverted() for link in reversed(links)] if inverse else links
        self.source, self.destination = self.links[0].source, self.links[-1].destination
        self.remedy = f"{'drop' if inverse else 'add'} --inverse to go the other way, or --force to go on"
        self.reasons = [
            f"{link.name}: the registration is suspect: {reason}"
            for link in links
            for reason in link.report.get("reasons", ())
        ]

    @cached_property
    def for_images(self) -> Transform:
        """From the destination's points to the source's, which pulls images across."""
        return joined(*(link.for_images() for link in reversed(self.links)))

    @cached_property
    def for_points(self) -> Transform:
        """From the source's points to the destination's."""
        return joined(*(link.for_points() for link in self.links))

    def image(
        self,
        source: ImageSource,
        *,
        reference: ImageSource | None = None,
        spacing: float | None = None,
        interpolation: str = "linear",
        fill: float | None = None,
        no_antialias: bool = False,
    ) -> Image:
        """An image as (X, Y, Z), or a series as (T, X, Y, Z), in float32. The options are those of `icnet apply`."""
        passage = self.passage(source, self.grid(reference, spacing))
        return _gathered(passage, passage.intensities(interpolation, fill, not no_antialias))

    def modulated(
        self,
        source: ImageSource,
        *,
        reference: ImageSource | None = None,
        spacing: float | None = None,
        nonlinear_only: bool = False,
    ) -> Image:
        """A tissue map whose sum, times a voxel's volume, stays what it was, as with `icnet apply --modulate`."""
        passage = self.passage(source, self.grid(reference, spacing))
        return _gathered(passage, passage.amounts(self.for_points, nonlinear_only))

    def labels(
        self,
        source: ImageSource,
        *,
        reference: ImageSource | None = None,
        spacing: float | None = None,
        interpolation: str = "nearest",
        fill: int = 0,
    ) -> Image:
        """A label map with its exact ids. Its `notes` name those that are lost."""
        passage = self.passage(source, self.grid(reference, spacing))
        return _gathered(passage, passage.labels(interpolation, fill))

    def points(self, positions: ArrayLike) -> np.ndarray:
        """Points (N, 3) in RAS mm, such as landmarks, a surface's vertices or a streamline."""
        return self.for_points.map_points(np.asarray(positions))

    def jacobian(
        self,
        *,
        reference: ImageSource | None = None,
        spacing: float | None = None,
        log: bool = False,
        nonlinear_only: bool = False,
    ) -> Image:
        """The source's volume over the destination's, on the destination's grid."""
        grid, notes = self.grid(reference, spacing), []
        determinant = self.for_images.jacobian_determinant(grid.transposed()).cpu()
        if nonlinear_only:
            determinant /= np.linalg.det(self.for_images.linear)
        if log:
            if folded := int((determinant <= 0).sum()):
                notes.append(f"{self.links[-1].name}: {folded} folded voxels are written as log({LEAST_DETERMINANT:g})")
            determinant.clamp_(min=LEAST_DETERMINANT).log_()
        return Image(determinant.transpose(0, 2), grid, "jacobian", tuple(notes))

    def grid(self, reference: ImageSource | None = None, spacing: float | None = None) -> Grid:
        """That of the outputs: the reference's or else the destination's, in voxels of `spacing` mm if given."""
        if reference is not None:
            side = side_of(reference)
            if not self.force:
                earlier = [link.source for link in self.links]
                check_side(side, self.destination, earlier, "--reference is where the data arrives; " + self.remedy)
            grid = side.grid.without_shear()
            if grid.space == "scanner" and self.destination:
                grid = replace(grid, space=self.destination.grid.space)
        elif self.destination is None:
            raise InputError(f"{self.links[-1].name}: does not say on which grid the data arrives; add --reference")
        else:
            grid = self.destination.grid.without_shear()
        if spacing is None:
            return grid
        if not (0 < spacing < grid.extent.min() and math.prod((grid.extent / spacing).tolist()) <= MAX_VOXELS):
            size = " x ".join(f"{side:.0f}" for side in grid.extent)
            raise InputError(
                f"a spacing of {spacing:g} mm does not suit a box of {size} mm, for which the limit is 1024^3 voxels; "
                "choose another --spacing"
            )
        return published_grid(grid, spacing) or grid.with_spacing(spacing)

    def admit(self, image: Side) -> tuple[np.ndarray, list[str]]:
        """Refuses what does not lie where the route starts. Gives the matrix that corrects its place, and notes."""
        matrix, notes = np.eye(4), []
        if self.source and (correction := self.source.correction(image)) is not None:
            matrix, image = correction, Side(image.grid.moved(correction), image.name)
            notes.append(
                f"{image.name}: was put where {self.source.name} lies, since one of them was placed by the qform and "
                "the other by the sform of the same header"
            )
        elif self.source and self.source.has_two_forms and not likeness(image, self.source).box:
            notes.append(f"{image.name}: is taken to lie where the sform of {self.source.name} says, not its qform")
        if not self.force:
            notes += check_side(image, self.source, [link.destination for link in self.links], self.remedy)
        return matrix, notes

    def open(self, source: ImageSource) -> Volume:
        """An image that may take this route, in its right place."""
        volume = open_volume(source)
        matrix, notes = self.admit(Side(volume.grid, volume.name, qform=volume.qform))
        check_undirected(source, volume, self.force)
        return replace(volume, affine=matrix @ volume.affine, notes=(*volume.notes, *notes))

    def passage(self, source: ImageSource, grid: Grid) -> Passage:
        return Passage(source, self.open(source), self.for_images, grid)


def as_list(transforms: LinkSource | Sequence[LinkSource]) -> list[LinkSource]:
    listed = list(transforms) if isinstance(transforms, Sequence) and not isinstance(transforms, str) else [transforms]
    if not listed:
        raise InputError("at least one transform is needed")
    return listed


def names_batch(source: LinkSource) -> bool:
    return isinstance(source, str | os.PathLike) and is_batch(split_options(source)[0])


def single_link(source: Any) -> Link:
    """`read_link`, with advice for a batch."""
    if names_batch(source):
        folder = split_options(source)[0]
        example = folder / next(iter(Manifest.read(folder).scans), "SCAN")
        raise InputError(f"{folder}: is a batch, but one scan's result is needed here, such as {example}")
    return read_link(source)


def _gathered(passage: Passage, blocks: Iterator[Tensor]) -> Image:
    data = torch.cat([block.transpose(1, 3) for block in blocks]).contiguous().squeeze(0)
    return Image(data, passage.grid, passage.volume.name, tuple(passage.notes))
