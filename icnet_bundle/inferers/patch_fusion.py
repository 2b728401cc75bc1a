"""The sliding-window loop that all fusions share."""

import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import torch
from monai.data import MetaTensor
from monai.inferers import SlidingWindowInferer
from monai.utils import (
    BlendMode,
    PytorchPadMode,
    ensure_tuple,
    ensure_tuple_rep,
    fall_back_tuple,
    look_up_option,
    optional_import,
)
from torch import Tensor
from torch.nn.functional import pad

from .canvas import Canvas
from .fusions import DISTANCES, FUSIONS, fusion_weights
from .tiling import Axis, Tiling, Window
from .weights import Weights

tqdm, _ = optional_import("tqdm", name="tqdm")

_DEFAULT_SIGMA_SCALE = 0.125


class _Step(NamedTuple):
    """One call of the network."""

    patches: list[tuple[int, Window]]  # batch item and window
    opens_buffer: tuple[int, Window, Window] | None  # batch item, first window and last window


class PatchFusionInferer(SlidingWindowInferer):
    """Sliding-window inference with a choice of rule for the voxels that windows share.

    Args:
        roi_size: the window, in voxels. A component that is not positive takes the image's size.
        stride: voxels from one window to the next, for all axes or for each. If given, it replaces `overlap`.
        fusion: "edw" (weights exp(-d), with d the distance to the window's centre in input voxels), "average",
            "inverse_distance" (1 / d), or the stitching rule of the "miscnn" or "patchify" library.
        distance: how d is measured: "euclidean", "manhattan" or "chebyshev".
        cache_roi_weight_map: keep the last call's weights, for a next image of the same size.
        options: the other arguments of `SlidingWindowInferer`. `fusion` replaces `mode` and `sigma_scale`.

    Raises:
        ValueError: for an unknown fusion or distance, or a stride, overlap or `sw_batch_size` out of range.
    """

    def __init__(
        self,
        roi_size: Sequence[int] | int,
        stride: Sequence[int] | int | None = None,
        fusion: str = "edw",
        distance: str = "euclidean",
        cache_roi_weight_map: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(roi_size, **options)
        if stride is not None and not all(
            isinstance(step, Integral) and int(step) > 0 for step in ensure_tuple(stride)
        ):
            raise ValueError(f"stride must be a positive whole number of voxels, got {stride}.")
        if not all(0 <= share < 1 for share in ensure_tuple(self.overlap)):
            raise ValueError(f"overlap must be >= 0 and < 1, got {self.overlap}.")
        if self.sw_batch_size < 1:
            raise ValueError(f"sw_batch_size must be at least 1, got {self.sw_batch_size}.")
        self.stride = stride
        self.fusion: str = look_up_option(fusion, FUSIONS)
        self.distance: str = look_up_option(distance, DISTANCES)
        self.cache_roi_weight_map = cache_roi_weight_map
        self._cached_weights: dict[tuple[Any, ...], Weights] = {}
        if self.mode != BlendMode.CONSTANT or set(ensure_tuple(self.sigma_scale)) != {_DEFAULT_SIGMA_SCALE}:
            message = f"{type(self).__name__} ignores mode and sigma_scale: its {fusion!r} weights replace them."
            warnings.warn(message, stacklevel=2)

    def __call__(
        self,
        inputs: Tensor,
        network: Callable[..., Tensor | Sequence[Tensor] | dict[Any, Tensor]],
        *args: Any,
        **kwargs: Any,
    ) -> Tensor | tuple[Tensor, ...] | dict[Any, Tensor]:
        """Run `network` on each window of `inputs`, (B, C, *spatial), and fuse its outputs.

        `args` and `kwargs` go to the network. As in the parent, the keywords `device`, `buffer_steps` and `buffer_dim`
        override the constructor's instead, and `condition`, shaped like `inputs`, is cut into the same windows.

        Returns:
            A tensor, tuple or dict like the network's. Each is (B, C', *spatial) at its own resolution, in the wider
            of the input's and the prediction's types, with the input's metadata.

        Raises:
            ValueError: if the shapes of the input, window, condition or outputs disagree, or the stride leaves gaps.
        """
        tiling = self._tiling(inputs.shape)
        condition = kwargs.get("condition")
        if condition is not None and condition.shape != inputs.shape:
            raise ValueError(f"`condition` must match shape of `inputs` ({inputs.shape}), but got {condition.shape}.")
        device = kwargs.pop("device", self.device)
        if device is None and self.cpu_thresh is not None and inputs.shape[2:].numel() > self.cpu_thresh:
            device = "cpu"
        device = inputs.device if device is None else torch.device(device)
        sw_device = inputs.device if self.sw_device is None else torch.device(self.sw_device)
        buffering = kwargs.pop("buffer_steps", self.buffer_steps), kwargs.pop("buffer_dim", self.buffer_dim)
        steps = list(self._steps(tiling, inputs.shape[0], *buffering))

        volume = self._padded(_plain(inputs), tiling)
        if condition is not None:
            condition = self._padded(condition, tiling)
        canvases: dict[Any, Canvas] = {}
        for step in tqdm(steps) if self.progress else steps:
            coords = [[slice(item, item + 1), slice(None), *tiling.box(window)] for item, window in step.patches]
            if condition is not None:
                kwargs["condition"] = _cut(condition, coords).to(sw_device)
            output = network(
                _cut(volume, coords).to(sw_device), *([coords] if self.with_coord else []), *args, **kwargs
            )
            is_dict = isinstance(output, Mapping)
            predictions = _predictions(output, len(coords), inputs.ndim)
            if not canvases:
                canvases = self._canvases(predictions, tiling, inputs, device)
            _paint(canvases, predictions, step, sw_device)
            del output, predictions  # Or they would live through the network's next call.

        fused = {key: _like_input(canvas, tiling, inputs) for key, canvas in canvases.items()}
        if is_dict:
            return fused
        return fused[0] if len(fused) == 1 else tuple(fused.values())

    def _tiling(self, input_shape: torch.Size) -> Tiling:
        """The windows on the input, once it is padded to hold one."""
        sizes = input_shape[2:]
        if not sizes or 0 in input_shape or (isinstance(self.roi_size, Sequence) and len(self.roi_size) != len(sizes)):
            raise ValueError(
                f"inputs must be a non-empty (batch, channel, *spatial) with the axes of roi_size {self.roi_size}, "
                f"got shape {tuple(input_shape)}."
            )
        widths = [int(width) for width in fall_back_tuple(self.roi_size, sizes)]
        if self.stride is None:
            overlaps = ensure_tuple_rep(self.overlap, len(sizes))
            strides = [max(1, int(width * (1 - share))) for width, share in zip(widths, overlaps, strict=True)]
        else:
            strides = [int(stride) for stride in ensure_tuple_rep(self.stride, len(sizes))]
        axes = zip(sizes, widths, strides, strict=True)
        return Tiling(tuple(Axis.covering(max(size, width), width, stride) for size, width, stride in axes))

    def _steps(self, tiling: Tiling, batch_size: int, buffer_steps: int | None, buffer_dim: int) -> Iterator[_Step]:
        """The parent's order and batches. A buffer holds `buffer_steps` layers of one batch item's windows."""
        buffered = buffer_steps is not None and buffer_steps > 0
        if buffer_steps is None or not buffered:
            groups = [list(itertools.product(range(batch_size), tiling))]
        elif -len(tiling.axes) <= buffer_dim < len(tiling.axes):
            windows = sorted(tiling, key=lambda window: window[buffer_dim])
            per_buffer = buffer_steps * len(tiling) // len(tiling.axes[buffer_dim].starts)
            groups = [
                [(item, window) for window in windows[first : first + per_buffer]]
                for item in range(batch_size)
                for first in range(0, len(windows), per_buffer)
            ]
        else:
            raise ValueError(f"buffer_dim must name one of {len(tiling.axes)} spatial axes, got {buffer_dim}.")
        for group in groups:
            for first in range(0, len(group), self.sw_batch_size):
                buffer = (*group[0], group[-1][1]) if buffered and first == 0 else None
                yield _Step(group[first : first + self.sw_batch_size], buffer)

    def _padded(self, image: Tensor, tiling: Tiling) -> Tensor:
        missing = [padded - size for padded, size in zip(tiling.shape, image.shape[2:], strict=True)]
        if not any(missing):
            return image
        margins = [margin for voxels in reversed(missing) for margin in (voxels // 2, voxels - voxels // 2)]
        return pad(image, margins, mode=look_up_option(self.padding_mode, PytorchPadMode), value=self.cval)

    def _canvases(
        self, predictions: dict[Any, Tensor], tiling: Tiling, inputs: Tensor, device: torch.device
    ) -> dict[Any, Canvas]:
        """An empty canvas for each output. Outputs of one resolution share their weights."""
        canvases = {}
        weights: dict[tuple[Any, ...], Weights] = {}
        for key, prediction in predictions.items():
            resized = tiling.resized(prediction.shape[2:])
            dtype = torch.promote_types(inputs.dtype, prediction.dtype)
            # Sums in half precision would lose all but three digits.
            sum_dtype = torch.promote_types(dtype, torch.float32)
            recipe = (self.fusion, self.distance, resized, sum_dtype, device)
            if recipe not in weights:
                weights[recipe] = self._cached_weights.get(recipe) or fusion_weights(*recipe)
            image = torch.zeros((inputs.shape[0], prediction.shape[1], *resized.shape), dtype=sum_dtype, device=device)
            canvases[key] = Canvas(image, resized, weights[recipe], dtype if dtype.is_floating_point else sum_dtype)
        if self.cache_roi_weight_map:
            self._cached_weights = weights
        return canvases


def _plain(tensor: Tensor) -> Tensor:
    return tensor.as_tensor() if isinstance(tensor, MetaTensor) else tensor


def _cut(image: Tensor, coords: list[list[slice]]) -> Tensor:
    patches = [image[tuple(box)] for box in coords]
    return patches[0] if len(patches) == 1 else torch.cat(patches)


def _predictions(output: Any, count: int, ndim: int) -> dict[Any, Tensor]:
    """The tensors in the network's `output` for `count` windows, by key or position."""
    if not isinstance(output, Mapping):
        output = dict(enumerate(output if isinstance(output, Sequence) else [output]))
    for key, prediction in output.items():
        if not isinstance(prediction, Tensor) or prediction.ndim != ndim or prediction.shape[0] != count:
            found = tuple(prediction.shape) if isinstance(prediction, Tensor) else type(prediction).__name__
            raise ValueError(f"network output {key!r} must be a tensor of {ndim} axes and batch {count}, got {found}.")
    return {key: _plain(prediction) for key, prediction in output.items()}


def _paint(canvases: dict[Any, Canvas], predictions: dict[Any, Tensor], step: _Step, sw_device: torch.device) -> None:
    if predictions.keys() != canvases.keys():
        raise ValueError(f"network outputs changed between windows, from {list(canvases)} to {list(predictions)}.")
    for key, canvas in canvases.items():
        if step.opens_buffer is not None:
            canvas.open_buffer(*step.opens_buffer, sw_device)
        for (item, window), prediction in zip(step.patches, predictions[key], strict=True):
            canvas.add(item, window, prediction)


def _like_input(canvas: Canvas, tiling: Tiling, inputs: Tensor) -> Tensor:
    """The fused image without the padding, with the input's metadata."""
    image = canvas.finish()
    for dim, (axis, width) in enumerate(zip(tiling.axes, canvas.tiling.window_shape, strict=True), 2):
        size = inputs.shape[dim]
        if size < axis.size:
            margin, zoom = (axis.size - size) // 2, width / axis.width
            start = min(round(margin * zoom), width - 1)
            image = image.narrow(dim, start, max(1, round((margin + size) * zoom) - start))
    return MetaTensor(image).copy_meta_from(inputs) if isinstance(inputs, MetaTensor) else image
