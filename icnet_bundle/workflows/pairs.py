"""The training set: random pairs of scans, and what is known of their labels."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from .scans import FIRST_LABEL, ScanCache, TrainingScan

BOX_MULTIPLE = 8
# Two labels whose volumes differ e-fold are as unlikely a mirror pair as two that lie this far apart.
MM_PER_LOG_VOLUME = 10.0
# A label beside the midline lies near its own mirror image too, so a partner is preferred by this much.
MIDLINE_DOUBT_MM = 5.0


class TrainingPairs(Dataset):
    """Item i is a fixed and a moving scan, drawn from `seed` and i alone, so a resumed run sees the same ones.

    All scans' labels share one numbering: `FIRST_LABEL` + i stands for `ids[i]`.

    Args:
        same_scan: the share of pairs that show one scan twice, as a rescan would.
    """

    def __init__(self, cache: ScanCache, seed: int = 0, same_scan: float = 0.0) -> None:
        self.settings, self.seed, self.same_scan = cache.settings, seed, same_scan
        self.scans = cache.load(cache.cohort.training())
        self.template = cache.cohort.template and cache.load([cache.cohort.template])[0]
        self.labelled = [scan for scan in [*self.scans, self.template] if scan and len(scan.ids)]
        self.ids = torch.cat([scan.ids for scan in [*self.scans, self.template] if scan]).unique()

    def __len__(self) -> int:
        return len(self.scans) * (1 if self.template else len(self.scans) - 1)

    def __getitem__(self, index: int) -> tuple[TrainingScan, TrainingScan]:
        random = np.random.default_rng([self.seed, index])
        if self.template:
            return self.template, self.scans[random.integers(len(self.scans))]
        fixed, moving = random.choice(len(self.scans), 2, replace=False)
        return self.scans[fixed], self.scans[fixed if random.random() < self.same_scan else moving]

    @property
    def has_labelled_pairs(self) -> bool:
        return len(self.labelled) > 1 and (not self.template or self.template in self.labelled)

    def numbering(self, scan: TrainingScan) -> Tensor:
        """The shared number for each of a scan's own."""
        return torch.cat([torch.arange(FIRST_LABEL), torch.searchsorted(self.ids, scan.ids) + FIRST_LABEL])

    @cached_property
    def box(self) -> tuple[Tensor, list[int]]:
        """The centre (mm, in the common space) and shape (voxels) of the box that holds a typical scan."""
        scans = [self.template] if self.template else self.scans
        low, high = torch.stack([scan.extent for scan in scans]).quantile(0.5, dim=0)
        voxels = (high - low) / self.settings.spacing + (4 if self.settings.alignment == "brain" else 2)
        shape = (voxels / BOX_MULTIPLE).round().clamp(min=2) * BOX_MULTIPLE
        return (low + high) / 2, shape.int().tolist()

    @cached_property
    def sizes(self) -> Tensor:
        """The mean size of each shared number's label, in the model's voxels. It is 0 below `FIRST_LABEL`."""
        total = self._sum([scan.volumes[:, None] for scan in self.labelled])[:, 0]
        return total / max(len(self.labelled), 1) / self.settings.spacing**3

    @cached_property
    def mirror(self) -> Tensor:
        """Each shared number's partner on the other side, or itself. It is found by position, so any scheme works."""
        partners = torch.arange(len(self.sizes))
        if not self.labelled:
            return partners
        moments = self._sum([scan.centroids * scan.volumes[:, None] for scan in self.labelled])
        volumes = (self.sizes * len(self.labelled) * self.settings.spacing**3).clamp(min=1e-6)[:, None]
        places = torch.cat([moments / volumes - self.box[0], MM_PER_LOG_VOLUME * volumes.log()], 1)[FIRST_LABEL:]
        distances = torch.cdist(places * torch.tensor([-1, 1, 1, 1]), places)
        nearest = (distances + MIDLINE_DOUBT_MM * torch.eye(len(places))).argmin(1)
        mutual = nearest[nearest] == torch.arange(len(nearest))
        partners[FIRST_LABEL:][mutual] = nearest[mutual] + FIRST_LABEL
        return partners

    def _sum(self, rows: list[Tensor]) -> Tensor:
        total = torch.zeros(FIRST_LABEL + len(self.ids), rows[0].shape[1] if rows else 1)
        for scan, values in zip(self.labelled, rows, strict=True):
            total.index_add_(0, self.numbering(scan)[FIRST_LABEL:], values)
        return total
