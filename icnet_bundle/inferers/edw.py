"""Exponential-distance weights as a drop-in for MONAI's sliding-window inferer."""

from collections.abc import Sequence

import torch
from monai.utils import BlendMode, PytorchPadMode

from .patch_fusion import PatchFusionInferer


class EDWInferer(PatchFusionInferer):
    """`SlidingWindowInferer` with the weights of Wu, Hu and Liu (Sensors 21:7112, 2021).

    At each voxel, window t weighs exp(-d_t) / sum of exp(-d) over the windows that cover it. Here d is the distance,
    in input voxels, to the window's centre, at (size - 1) / 2. A lone window's prediction is returned exactly.

    The arguments are those of `SlidingWindowInferer`, and two more. The weights replace `mode` and `sigma_scale`;
    setting either draws a warning.

    Args:
        stride: voxels from one window to the next, for all axes or for each. If given, it replaces `overlap`.
        distance: "euclidean", "manhattan" or "chebyshev".

    Raises:
        ValueError: for an unknown distance, or a stride, overlap or `sw_batch_size` out of range.
    """

    def __init__(
        self,
        roi_size: Sequence[int] | int,
        sw_batch_size: int = 1,
        overlap: Sequence[float] | float = 0.25,
        mode: BlendMode | str = BlendMode.CONSTANT,
        sigma_scale: Sequence[float] | float = 0.125,
        padding_mode: PytorchPadMode | str = PytorchPadMode.CONSTANT,
        cval: float = 0.0,
        sw_device: torch.device | str | None = None,
        device: torch.device | str | None = None,
        progress: bool = False,
        cache_roi_weight_map: bool = False,
        cpu_thresh: int | None = None,
        buffer_steps: int | None = None,
        buffer_dim: int = -1,
        with_coord: bool = False,
        stride: Sequence[int] | int | None = None,
        distance: str = "euclidean",
    ) -> None:
        super().__init__(
            roi_size,
            stride=stride,
            fusion="edw",
            distance=distance,
            sw_batch_size=sw_batch_size,
            overlap=overlap,
            mode=mode,
            sigma_scale=sigma_scale,
            padding_mode=padding_mode,
            cval=cval,
            sw_device=sw_device,
            device=device,
            progress=progress,
            cache_roi_weight_map=cache_roi_weight_map,
            cpu_thresh=cpu_thresh,
            buffer_steps=buffer_steps,
            buffer_dim=buffer_dim,
            with_coord=with_coord,
        )
