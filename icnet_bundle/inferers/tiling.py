"""Where the windows lie."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

Window = tuple[int, ...]
"""A window's rank along each spatial axis."""


@dataclass(frozen=True)
class Axis:
    """Windows of `width` voxels that cover one axis without a gap. `spacing` is a voxel's size in input voxels."""

    starts: tuple[int, ...]
    width: int
    spacing: float = 1.0

    @classmethod
    def covering(cls, size: int, width: int, stride: int) -> Axis:
        """Step by `stride` and end flush with the edge, as MONAI does. `size` is at least `width`."""
        if size > width and stride > width:
            raise ValueError(f"a stride of {stride} leaves gaps between windows of {width} voxels.")
        return cls((*range(0, size - width, stride), size - width), width)

    @property
    def size(self) -> int:
        return self.starts[-1] + self.width

    def span(self, rank: int) -> slice:
        return slice(self.starts[rank], self.starts[rank] + self.width)

    def resized(self, width: int) -> Axis:
        """The same windows on an output that has `width` voxels to a window."""
        starts = tuple(start * width // self.width for start in self.starts)
        return Axis(starts, width, self.spacing * self.width / width)


@dataclass(frozen=True)
class Tiling:
    """The product of each axis's windows."""

    axes: tuple[Axis, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def window_shape(self) -> tuple[int, ...]:
        return tuple(axis.width for axis in self.axes)

    def __len__(self) -> int:
        return math.prod(len(axis.starts) for axis in self.axes)

    def __iter__(self) -> Iterator[Window]:
        return itertools.product(*(range(len(axis.starts)) for axis in self.axes))

    def box(self, window: Window) -> tuple[slice, ...]:
        return tuple(axis.span(rank) for axis, rank in zip(self.axes, window, strict=True))

    def resized(self, window_shape: Sequence[int]) -> Tiling:
        return Tiling(tuple(axis.resized(width) for axis, width in zip(self.axes, window_shape, strict=True)))
