"""One weighted sum of the losses."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..geometry import warp
from ..options import switch
from .base import precise
from .labels import LabelLoss
from .regularity import AntiFoldingLoss, InverseConsistencyLoss, SmoothnessLoss
from .similarity import SquaredDifferenceLoss


class RegistrationLoss(nn.Module):
    """A weighted sum of similarity, smoothness, inverse consistency, anti-folding and label terms.

    The defaults are the ICNet paper's. Call it as `loss(network(pair), pair)`, as MONAI's `SupervisedTrainer` does.
    A term of weight 0 is not computed. With `both_ways`, the backward field's terms are added to the forward's.
    """

    def __init__(
        self,
        similarity_weight: float = 1.0,
        smoothness_weight: float = 0.5,
        inverse_weight: float = 0.05,
        folding_weight: float = 1e5,
        label_weight: float = 0.0,
        similarity: nn.Module | None = None,
        smoothness: nn.Module | None = None,
        inverse: nn.Module | None = None,
        folding: nn.Module | None = None,
        label: nn.Module | None = None,
        both_ways: bool = True,
    ) -> None:
        super().__init__()
        self.weights = {
            "similarity": similarity_weight,
            "smoothness": smoothness_weight,
            "inverse": inverse_weight,
            "folding": folding_weight,
            "label": label_weight,
        }
        self.similarity = similarity or SquaredDifferenceLoss()
        self.smoothness = smoothness or SmoothnessLoss()
        self.inverse = inverse or InverseConsistencyLoss()
        self.folding = folding or AntiFoldingLoss()
        self.label = label or LabelLoss()
        self.both_ways = switch("both_ways", both_ways)

    def forward(
        self, fields: Tensor, pair: Tensor, labels: Tensor | None = None, masks: Tensor | None = None
    ) -> Tensor:
        """The sum of `terms`."""
        return torch.stack(list(self.terms(fields, pair, labels, masks).values())).sum()

    def terms(
        self, fields: Tensor, pair: Tensor | None, labels: Tensor | None = None, masks: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Each weighted term by name. Those whose input is None are left out.

        Args:
            fields: forward, then backward, (B, 6, X, Y, Z), in voxels.
            pair: the fixed, then the moving image, (B, 2, X, Y, Z). `labels` and `masks` are laid out alike.
            masks: where similarity counts.
        """
        terms: dict[str, Tensor] = {}
        if pair is not None:
            terms |= self._term("similarity", self._mismatch, fields, precise(pair), masks)
        terms |= self._term("smoothness", self.smoothness, fields) | self._term("folding", self.folding, fields)
        if self.weights["inverse"]:
            terms["inverse"] = self.weights["inverse"] * self.inverse(*fields.chunk(2, 1))
        return terms if labels is None else terms | self.label_term(fields, labels)

    def label_term(self, fields: Tensor, labels: Tensor, positions: Tensor | None = None) -> dict[str, Tensor]:
        """The label term alone. See `LabelLoss` for `positions`."""
        return self._term("label", self.label, fields, labels, positions)

    def _term(self, name: str, loss: Callable[..., Tensor], fields: Tensor, *sides: Tensor | None) -> dict[str, Tensor]:
        """A one-way loss, weighted. Each of `sides` holds the fixed and then the moving part along its second axis."""
        if not self.weights[name]:
            return {}
        forward, backward = precise(fields).chunk(2, 1)
        given = [side for side in sides if side is not None]
        value = loss(forward, *given)
        if self.both_ways:
            value = value + loss(backward, *(side.flip(1) for side in given))
        return {name: self.weights[name] * value}

    def _mismatch(self, field: Tensor, pair: Tensor, masks: Tensor | None = None) -> Tensor:
        within = () if masks is None else (masks[:, :1],)
        return self.similarity(warp(pair[:, 1:], field), pair[:, :1], *within)
