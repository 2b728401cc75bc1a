"""One weighted sum of the losses."""

import torch
from torch import Tensor, nn

from ..geometry import warp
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
        self.both_ways = both_ways

    def forward(
        self, fields: Tensor, pair: Tensor, labels: Tensor | None = None, masks: Tensor | None = None
    ) -> Tensor:
        """The sum of `terms`."""
        return torch.stack(list(self.terms(fields, pair, labels, masks).values())).sum()

    def terms(
        self,
        fields: Tensor,
        pair: Tensor | None,
        labels: Tensor | None = None,
        masks: Tensor | None = None,
        positions: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """Each weighted term by name. Those whose input is None are left out.

        Args:
            fields: forward, then backward, (B, 6, X, Y, Z), in voxels.
            pair: the fixed, then the moving image, (B, 2, X, Y, Z). `labels` and `masks` are laid out alike.
            masks: where similarity counts.
            positions: see `LabelLoss`.
        """
        forward, backward = precise(fields).chunk(2, 1)
        terms = self._one_way(forward, pair, labels, masks, positions)
        if self.both_ways:
            swapped = (None if part is None else part.flip(1) for part in (pair, labels, masks, positions))
            terms = {name: terms[name] + value for name, value in self._one_way(backward, *swapped).items()}
        if self.weights["inverse"]:
            terms["inverse"] = self.inverse(forward, backward)
        return {name: self.weights[name] * value for name, value in terms.items()}

    def _one_way(
        self, field: Tensor, pair: Tensor | None, labels: Tensor | None, masks: Tensor | None, positions: Tensor | None
    ) -> dict[str, Tensor]:
        terms = {}
        if self.weights["similarity"] and pair is not None:
            fixed, moving = precise(pair).chunk(2, 1)
            within = () if masks is None else (masks[:, :1],)
            terms["similarity"] = self.similarity(warp(moving, field), fixed, *within)
        if self.weights["smoothness"]:
            terms["smoothness"] = self.smoothness(field)
        if self.weights["folding"]:
            terms["folding"] = self.folding(field)
        if self.weights["label"] and labels is not None:
            terms["label"] = self.label(field, labels, positions)
        return terms
