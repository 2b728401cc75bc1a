"""Bringing amounts through a transform, such as a tissue's share of each voxel, so that none is gained or lost."""

import math
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
import torch
from torch import Tensor

from ..geometry import Grid, Image, apply_matrix, dilate
from ..geometry.precision import full_precision
from ..geometry.sampling import take_nearest
from ..geometry.slabs import slabs
from .base import Transform


@full_precision()
def modulate(image: Image, transform: Transform, reference: Grid, inverse: Transform | None = None) -> Image:
    """`resample` times the Jacobian, corrected so that each voxel of the image hands over exactly its own amount.

    The plain product draws on some voxels more than once and on others too little, and the errors do not cancel.
    Here a voxel that is drawn on too much is shared out, and what is left of one is pushed to where it lands. The sum
    times the voxel's volume therefore stays, apart from what lands outside `reference`.

    Args:
        image: (..., X, Y, Z) on the CPU.
        transform: from the points of `reference` to the image's. `inverse` is the way back, if that is at hand.
    """
    source, inverse = image.grid, inverse or transform.inverted()
    amounts, volume_ratio = (
        image.data.float().reshape(-1, math.prod(source.shape)),
        source.voxel_volume / reference.voxel_volume,
    )
    # Boxes as wide as a whole number of the output's steps tile the image evenly. Other kernels leave a moire.
    widths = np.linalg.norm((source.to_voxel @ transform.linear @ reference.affine)[:3, :3], axis=1)
    widths *= np.round(1 / widths).clip(1)
    near = dilate((amounts != 0).any(0).view(1, *source.shape), math.ceil(widths.max() / 2))
    jacobian = transform.jacobian_determinant(reference).cpu().clamp_(min=0).flatten()

    parts, drawn = [], torch.zeros_like(amounts[0])
    for rows in slabs(reference.shape, amounts.device, times=3):
        voxels = transform.land(reference, rows, source.to_voxel, amounts.device).flatten(1)
        wanted = take_nearest(near, voxels)[0].nonzero()[:, 0]
        places, voxels = wanted + rows.start * math.prod(reference.shape[1:]), voxels[:, wanted]
        parts.append((places, voxels))
        size = jacobian[places] / volume_ratio
        for numbers, shares in _overlaps(voxels, widths, source.shape):
            drawn.scatter_add_(0, numbers, shares.mul_(size))

    result, shared = amounts.new_zeros((len(amounts), len(jacobian))), amounts / drawn.clamp(min=1)
    for places, voxels in parts:
        taps = _overlaps(voxels, widths, source.shape)
        result[:, places] = jacobian[places] * sum(shared.index_select(1, at).mul_(share) for at, share in taps)

    left = amounts * (1 - drawn).clamp_(min=0).mul_(volume_ratio)
    for places in (left != 0).any(0).nonzero()[:, 0].split(1 << 18):
        points = apply_matrix(source.affine, torch.stack(torch.unravel_index(places, source.shape)).float())
        voxels, rest = apply_matrix(reference.to_voxel, inverse(points)), left[:, places]
        for numbers, shares in _overlaps(voxels, np.ones(3), reference.shape):
            result.scatter_add_(1, numbers.expand(len(rest), -1), rest * shares)
    return Image(result.view(*image.data.shape[:-3], *reference.shape), reference, image.name)


def _overlaps(centres: Tensor, widths: np.ndarray, shape: Sequence[int]) -> Iterator[tuple[Tensor, Tensor]]:
    """For boxes around voxel coordinates (3, N): in turn, the flat number of a voxel and the box's share in it."""
    by_axis = []
    for axis, (centre, width) in enumerate(zip(centres, widths.tolist(), strict=True)):
        low = centre + (1 - width) / 2  # Here, voxel i reaches from i to i + 1.
        cells = low.floor() + torch.arange(math.ceil(width) + 1)[:, None]
        shares = ((low - cells + width).clamp_(0, 1) - (low - cells).clamp_(0, 1)) / width
        inside = cells.clamp(0, shape[axis] - 1)
        by_axis.append(list(zip(inside.long() * math.prod(shape[axis + 1 :]), shares * (inside == cells), strict=True)))
    for (x, x_share), (y, y_share) in product(*by_axis[:2]):
        line, line_share = x + y, x_share * y_share
        for z, z_share in by_axis[2]:
            yield line + z, line_share * z_share
