"""Running a model's network on a pair."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..geometry import Grid, Image, compose, invert, resize_field, warp
from ..geometry.filters import sharpen
from ..geometry.precision import full_precision
from ..networks.pyramid import PyramidICNet
from ..preprocessing.intensity import normalise
from .midway import Midway
from .model import Model
from .view import View

Inferer = Callable[[Tensor, nn.Module], Any]
Fields = Callable[[], Tensor]
RIPPLE_VARIANCE = 0.45  # in squared voxels


class Predictor:
    """A model's network on a device, with the weights that it holds at each call.

    `inferer` is a MONAI inferer for volumes larger than its window. By default it is EDW with the model's window.
    """

    def __init__(self, model: Model, device: torch.device, inferer: Inferer | None = None) -> None:
        self.settings, self.inferer = model.settings, inferer
        self.model, self.device = model, device

    def __call__(self, midway: Midway, zoom: float = 1, mirrored: bool = False, coarse: bool = False) -> Midway:
        """Deforms a pair further, by the network's field between the scans as they lie. See `NetworkStage`."""
        network = self.model.ready_on(self.device)
        grid = midway.grid(self.settings.spacing / zoom, multiple=8 if self.settings.alignment == "brain" else 1)
        before = midway.half_on(grid)
        view = View(midway, grid, before, matched=False)
        images = view.images(before)
        if (confidences := view.confidences(before)) is not None:
            # What a scan doesn't know is copied from the other, so that nothing there asks to move.
            images = torch.where(confidences > 0.99, images, images.flip(0) * (confidences.flip(0) > 0.99))
        inputs = normalise(images, self.settings.normalisation)[None]
        half, predicted = self._pass(network, inputs, zoom, coarse)
        if mirrored:
            opinion = self._pass(network, inputs.flip(2), zoom, coarse)[0].flip(1)
            opinion[0].neg_()
            half = half.lerp(opinion, 0.5)
        if midway.half is not None:
            # Each side now reads the earlier field at its own end, which also shifts the midway point a little.
            half = _centred(*(compose(sign * half[None], sign * before[None]) for sign in (-1, 1)))[0]
        first = midway.predicted or partial(_on_grid, predicted, grid.moved(midway.to_fixed))
        return replace(midway.deformed(half, grid), predicted=first)

    def tiling(self) -> dict[str, Any]:
        """The settings in which a caller's inferer differs from the model's own."""
        if (inferer := self.inferer) is None:
            return {}
        own = {"inferer": "EDWInferer", "window": self.settings.window, "stride": self.settings.stride}
        given = {"inferer": type(inferer).__name__}
        given |= {
            key: np.asarray(getattr(inferer, name, None)).tolist()
            for key, name in (("window", "roi_size"), ("stride", "stride"))
        }
        return {key: value for key, value in given.items() if value != own[key]}

    def _pass(self, network: nn.Module, inputs: Tensor, zoom: float, coarse: bool) -> tuple[Tensor, Fields]:
        """`Midway.half` (3, X, Y, Z) in voxels, and what gives both of the network's fields if they are wanted."""
        size, tiler = list(inputs.shape[2:]), self._tiler(inputs, zoom)
        is_hooked = network._forward_hooks or network._forward_pre_hooks
        if (
            type(network) is PyramidICNet
            and self.settings.refine
            and not (tiler or is_hooked or any(n % 8 for n in size))
        ):
            half = resize_field(_centred(*network.halfway(inputs, skipped=int(coarse)).chunk(2)), size)[0]
            # The finest ripple is noise, which would only fold. The descent finds the detail again.
            return sharpen(half, -RIPPLE_VARIANCE), partial(network, inputs)
        fields = tiler(inputs, network) if tiler else network(inputs)
        return _half_of(fields[0].float()), partial(torch.as_tensor, fields)

    def _tiler(self, inputs: Tensor, zoom: float) -> Inferer | None:
        """None if one window holds the inputs. Any blending leaves that as it is, and MONAI is slow to import."""
        inferer: Any = self.inferer
        if inferer is not None and not hasattr(inferer, "roi_size"):
            return inferer
        size = np.array(inputs.shape[2:])
        window = np.asarray(self.settings.window if inferer is None else inferer.roi_size)
        # A zoomed-in window keeps its size in mm. MONAI would pad a volume up to a larger window.
        window = np.minimum(np.where(window > 0, np.ceil(window * max(zoom, 1)), size), size).astype(int)
        if (window == size).all():
            return None
        if inferer is None:
            from ..inferers import EDWInferer

            inferer = EDWInferer(self.settings.window, stride=self.settings.stride)
        inferer = copy.copy(inferer)
        inferer.roi_size, inferer.roi_weight_map = window.tolist(), None  # a cached map fits only the whole window
        return inferer


@full_precision()
def _on_grid(fields: Fields, grid: Grid) -> Image:
    return Image(fields()[0].float(), grid)


def _centred(to_fixed: Tensor, to_moving: Tensor) -> Tensor:
    """`Midway.half` from the fields (1, 3, X, Y, Z) that lead to each scan from nearly half-way."""
    return warp((to_moving - to_fixed) / 2, (to_fixed + to_moving) / -2)


def _half_of(fields: Tensor) -> Tensor:
    """`Midway.half`, (3, X, Y, Z), from a forward and a backward field (6, X, Y, Z). All are in voxels."""
    # The middle of each vector lies at some midway point p, and so its start at p - half(p).
    back, ahead = invert(fields.unflatten(0, (2, 3)) / 2, tolerance=0.1)
    # A network that was trained on its forward field alone gives a backward one that means nothing.
    agree = (back + ahead).square().mean() < back.square().mean() / 2
    return (ahead - back) / 2 if agree else -back
