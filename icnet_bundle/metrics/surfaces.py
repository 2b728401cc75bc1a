"""How far apart the surfaces of labels lie."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from ..geometry.grid import bounding_box


class SurfaceDistances(NamedTuple):
    """In mm: the average symmetric surface distance, the Hausdorff distance, and its 95th percentile.

    As in MONAI, `hd95` is the larger of the two directions' percentiles. All are NaN if either map lacks the label.
    """

    assd: float = math.nan
    hd: float = math.nan
    hd95: float = math.nan


def surface_distances(
    predicted: Tensor, truth: Tensor, spacing: ArrayLike, labels: Iterable[int]
) -> dict[int, SurfaceDistances]:
    """The distances of each of `labels`, between two (X, Y, Z) label maps whose voxels measure `spacing` mm."""
    return {label: _between(predicted == label, truth == label, np.asarray(spacing).tolist()) for label in labels}


def _between(first: Tensor, second: Tensor, spacing: list[float]) -> SurfaceDistances:
    from monai.metrics.utils import get_mask_edges, get_surface_distance

    if not (first.any() and second.any()):
        return SurfaceDistances()
    box = bounding_box(first | second)
    edges = [np.asarray(edge) for edge in get_mask_edges(first[box].cpu(), second[box].cpu(), crop=False)]
    ways = [np.asarray(get_surface_distance(a, b, spacing=spacing)) for a, b in (edges, edges[::-1])]
    both = np.concatenate(ways)
    return SurfaceDistances(float(both.mean()), float(both.max()), max(float(np.percentile(way, 95)) for way in ways))
