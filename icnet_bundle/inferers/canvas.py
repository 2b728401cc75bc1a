"""The weighted sum of one network output over the windows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .tiling import Tiling, Window
from .weights import Weights, rows_per_piece


class Canvas:
    """Adds weighted predictions into `image`, (B, C, *tiling.shape), directly or through a buffer on another device."""

    def __init__(self, image: Tensor, tiling: Tiling, weights: Weights, result_dtype: torch.dtype) -> None:
        self.tiling = tiling
        self._image = image
        self._result_dtype = result_dtype
        self._weights = weights
        self._buffer: Tensor | None = None
        self._buffered_item = 0
        self._buffered_box: tuple[slice, ...] = ()

    def open_buffer(self, item: int, first: Window, last: Window, device: torch.device) -> None:
        """Collect on `device` the windows that come next, which run from `first` to `last` in one batch item."""
        self._flush()
        corners = zip(self.tiling.box(first), self.tiling.box(last), strict=True)
        self._buffered_item = item
        self._buffered_box = tuple(slice(low.start, high.stop) for low, high in corners)
        self._buffer = torch.zeros_like(self._region(item, self._buffered_box), device=device)

    def add(self, item: int, window: Window, prediction: Tensor) -> None:
        """Add `prediction`, (C, *tiling.window_shape). It is only read, since it may be a view of the input."""
        expected = (self._image.shape[1], *self.tiling.window_shape)
        if prediction.shape != expected:
            raise ValueError(f"a network output changed between windows, from {expected} to {tuple(prediction.shape)}.")
        box = self.tiling.box(window)
        if self._buffer is None:
            target = self._region(item, box)
        else:
            pairs = zip(box, self._buffered_box, strict=True)
            target = self._buffer[:, *(slice(span.start - held.start, span.stop - held.start) for span, held in pairs)]
        prediction = prediction.to(target.device)

        # Each piece would cost a kernel launch on a GPU, and a copy of the whole gradient in the backward pass.
        if target.is_cpu and not (prediction.requires_grad or target.requires_grad):
            rows = rows_per_piece(self.tiling)
            targets, predictions = target.split(rows, 1), prediction.split(rows, 1)
        else:
            rows, targets, predictions = target.shape[1], (target,), (prediction,)
        for piece, values, weights in zip(targets, predictions, self._weights(window, rows), strict=True):
            piece.addcmul_(values, weights.to(piece.device))

    def finish(self) -> Tensor:
        self._flush()
        return self._image.to(self._result_dtype)

    def _flush(self) -> None:
        if self._buffer is not None:
            self._region(self._buffered_item, self._buffered_box).add_(self._buffer.to(self._image.device))
            self._buffer = None

    def _region(self, item: int, box: Sequence[slice]) -> Tensor:
        return self._image[item][(slice(None), *box)]
