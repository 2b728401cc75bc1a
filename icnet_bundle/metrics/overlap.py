"""How well two label maps overlap, by counting."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

LARGEST_DIRECT_ID = 1 << 20


class Overlap(NamedTuple):
    """One label's scores. `ppv`, the positive predictive value, is NaN where the label was not predicted."""

    dice: float
    sensitivity: float
    ppv: float


def label_overlap(predicted: Tensor, truth: Tensor, ignore: Collection[int] = (0,)) -> dict[int, Overlap]:
    """The overlap of each label that `truth` holds, less those in `ignore`. Ids may be any integers."""
    if predicted.shape != truth.shape:
        raise ValueError(f"the label maps' shapes differ: {tuple(predicted.shape)} and {tuple(truth.shape)}")
    both = torch.stack([predicted.flatten().long(), truth.flatten().long()])
    if both.min() >= 0 and both.max() < LARGEST_DIRECT_ID:
        ids = torch.arange(int(both.max()) + 1, device=both.device)
    else:
        ids, both = both.unique(return_inverse=True)
    found, wanted, shared = (part.bincount(minlength=len(ids)) for part in (*both, both[1][both[0] == both[1]]))
    shared = shared.double()
    scores = torch.stack([2 * shared / (found + wanted), shared / wanted, shared / found], 1)
    rows = zip(ids[wanted > 0].tolist(), scores[wanted > 0].tolist(), strict=True)
    return {label: Overlap(*row) for label, row in rows if label not in ignore}
