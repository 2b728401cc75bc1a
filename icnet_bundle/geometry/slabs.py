"""Working on a volume in slabs, whose temporaries stay in the CPU's cache."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

SLAB_VOXELS = 1 << 17
GPU_TIMES = 192  # A GPU wants few, large launches.


def slabs(shape: Sequence[int], device: torch.device, times: int = 1) -> Iterator[slice]:
    """Runs of rows of the first axis, all about as long. Work with few temporaries can take some `times` as many."""
    voxels = times * SLAB_VOXELS * (max(1, torch.get_num_threads() // 2) if device.type == "cpu" else GPU_TIMES)
    count = min(shape[0], math.ceil(math.prod(shape) / voxels))
    return (slice(shape[0] * number // count, shape[0] * (number + 1) // count) for number in range(count))


def stencil(function: Callable[..., Tensor], reach: int, *volumes: Tensor, out: Tensor) -> Tensor:
    """Fills `out` with `function(*volumes)`, where a voxel's value depends only on the voxels within `reach` of it.

    All are (..., X, Y, Z), and `out` is none of the volumes.
    """
    # The rows around a slab are computed for nothing, so a slab is thick beside them.
    rows_per_slab = max(6 * reach, next(slabs(out.shape[-3:], out.device, times=4)).stop)
    for first in range(0, out.shape[-3], rows_per_slab):
        start, stop = max(first - reach, 0), first + rows_per_slab
        values = function(*(volume[..., start : stop + reach, :, :] for volume in volumes))
        out[..., first:stop, :, :] = values[..., first - start : stop - start, :, :]
    return out
