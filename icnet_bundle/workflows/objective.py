"""A network with everything that training minimises for it."""

import torch
from monai.inferers import Inferer
from torch import Tensor, nn
from torch.nn import functional as F

from ..errors import InputError
from ..geometry import resize_field, sample
from ..losses import RegistrationLoss
from ..losses.labels import NEGLIGIBLE_SIZE
from ..networks import PyramidICNet
from ..networks.blocks import conv
from ..options import switch
from .batches import Batch
from .pairs import BOX_MULTIPLE, TrainingPairs
from .scans import FIRST_LABEL, OUTSIDE, UNLABELLED

SEGMENTED_POINTS, VOXELS_PER_POINT = 40_000, 11


class SegmentationHeads(nn.Module):
    """Names the structure at some voxels from `PyramidICNet`'s features, which teaches its encoder anatomy.

    `sizes` and `mirror` are a `TrainingPairs`'s. Left and right share a class. The heads are not kept after training.
    """

    classes: Tensor
    weights: Tensor

    def __init__(self, sizes: Tensor, mirror: Tensor) -> None:
        super().__init__()
        numbers = torch.arange(len(sizes))
        merged = numbers.minimum(mirror) * ((sizes > NEGLIGIBLE_SIZE) | (numbers < FIRST_LABEL))
        classes = merged.unique(return_inverse=True)[1]
        class_sizes = torch.zeros(int(classes.max()) + 1).index_add_(0, classes, sizes)
        class_sizes[OUTSIDE], class_sizes[UNLABELLED] = 2e6, 4e4
        self.register_buffer("classes", classes, persistent=False)
        self.register_buffer("weights", class_sizes.clamp(min=100) ** -0.4, persistent=False)
        self.middle = conv(48, len(class_sizes), 1)
        self.fine = nn.Sequential(conv(16, 64, 1), nn.LeakyReLU(0.1), conv(64, len(class_sizes), 1))

    def forward(self, features: list[Tensor], labels: Tensor, voxels: Tensor) -> Tensor:
        """Cross entropy at integer `voxels` (3, N) of `labels` (B, X, Y, Z), from features at half and full size."""
        points = voxels[None, ..., None, None].expand(len(labels), -1, -1, -1, -1).float()
        logits = self.middle(sample(features[0], (points - 0.5) / 2)) + self.fine(sample(features[1], points))
        return F.cross_entropy(logits.flatten(2).float(), self.classes[labels[:, *voxels]], self.weights)


class Objective(nn.Module):
    """Maps a `Batch` to the named terms whose sum is minimised. It holds every weight that is trained.

    Args:
        masked: count similarity only inside the fixed scan's brain or field of view.
        coarse_weight: of the label and regularity terms once more, on `PyramidICNet`'s field at half the size.
        segmentation_weight: of `SegmentationHeads`. Like `coarse_weight`, it does not apply to other networks.
        bfloat16: run the convolutions in bfloat16. Coordinates, warps and losses stay in float32.
    """

    def __init__(
        self,
        network: nn.Module,
        loss: RegistrationLoss,
        inferer: Inferer,
        dataset: TrainingPairs,
        masked: bool = True,
        coarse_weight: float = 0.0,
        segmentation_weight: float = 0.0,
        bfloat16: bool = False,
    ) -> None:
        super().__init__()
        if not loss.weights["similarity"] and not (loss.weights["label"] and dataset.has_labelled_pairs):
            raise InputError("this loss has no similarity term, so it needs labels on both scans of a pair")
        self.network, self.loss, self.inferer = network, loss, inferer
        self.masked, self.reduced = switch("objective#masked", masked), switch("bfloat16", bfloat16)
        self.coarse_weight, self.segmentation_weight = coarse_weight, segmentation_weight
        segmenting = segmentation_weight and isinstance(network, PyramidICNet) and dataset.sizes.any()
        self.heads = SegmentationHeads(dataset.sizes, dataset.mirror) if segmenting else None
        self.to(next(network.parameters()).device)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        staged = isinstance(self.network, PyramidICNet)
        # In bfloat16, oneDNN (torch 2.13) gives random weight gradients for a convolution over two slices.
        thick = min(batch.pair.shape[2:]) > 2 * getattr(self.network, "coarsest", BOX_MULTIPLE)
        with self.reduced_precision(batch.pair.device, thick):
            if isinstance(self.network, PyramidICNet):
                fields, features = self.network.stages(batch.pair)
            else:
                fields = [self.inferer(batch.pair, self.network)]
        terms = self.loss.terms(fields[-1], batch.clean, masks=batch.seen > OUTSIDE if self.masked else None)
        terms |= self._label_term(fields[-1], batch)
        if staged and self.coarse_weight:
            shape = list(batch.pair.shape[2:])
            enlarged = torch.cat([resize_field(field, shape) for field in fields[-2].chunk(2, 1)], 1)
            coarse = self.loss.terms(fields[-2], None) | self._label_term(enlarged, batch)
            terms["coarse"] = self.coarse_weight * torch.stack(list(coarse.values())).sum()
        if self.heads is not None and (labelled := batch.labelled.T.flatten()).any():
            seen = batch.seen.transpose(0, 1).flatten(0, 1)
            count = min(SEGMENTED_POINTS, seen[0].numel() // VOXELS_PER_POINT)
            voxels = torch.stack([torch.randint(n, (count,), device=seen.device) for n in seen.shape[1:]])
            with self.reduced_precision(seen.device):
                entropy = self.heads([level[labelled] for level in features[1:]], seen[labelled], voxels)
            terms["segmentation"] = self.segmentation_weight * entropy
        return terms

    def reduced_precision(self, device: torch.device, safe: bool = True) -> torch.autocast:
        return torch.autocast(device.type, torch.bfloat16, enabled=self.reduced and safe)

    def _label_term(self, fields: Tensor, batch: Batch) -> dict[str, Tensor]:
        both = batch.labelled.all(1)
        return self.loss.label_term(fields[both], batch.labels[both], batch.positions[both]) if both.any() else {}
