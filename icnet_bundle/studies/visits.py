"""One person's own space, in which each point lies at the mean of its places in all the visits.

Every pair of visits is registered directly, so the descent can match one scan's slices and contrast to the other's.
An average of visits has neither's, and registering to it would turn the difference into change.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nibabel.affines import from_matvec

from ..datasets import ScanRecord
from ..distributed import gathered, own_share, rank
from ..errors import InputError
from ..geometry import Image
from ..geometry.grid import nearest_rotation
from ..geometry.precision import full_precision
from ..io import read_grid
from ..registration import AffineStage, DescentStage, Job, LesionStage, Midway, Stage
from ..registration.midway import scale_of
from ..transforms import Affine, DisplacementField, Transform
from .averaging import upright_grid
from .batch_job import cause_of
from .group import Group
from .outcome import progress
from .reconciling import reconcile

# Two people reach about 0.4. In coarse voxels a brain fits its own mirror image too well for that test to tell.
ONLY_ONE_PERSON = 0.8

Pair = tuple[ScanRecord, ScanRecord]


@dataclass(frozen=True)
class OnePersonStage:
    """Takes the user's word that both scans show one person, and keeps what the images themselves said."""

    def __call__(self, midway: Midway, job: Job) -> Midway:
        found = midway.decisions
        is_likely = found.get("one_person", True) or found["affine_similarity"] > ONLY_ONE_PERSON
        return midway.decided(looks_like_one_person=is_likely, one_person=True)


PAIR_STAGES: tuple[Stage, ...] = (AffineStage(), OnePersonStage(), DescentStage(), LesionStage())


class PersonSpace:
    """Registers the pairs that the group's folder does not hold yet. It is also the stage that places a visit.

    Attributes:
        visits: those that make up the space. One that matches none of the others, while these match, is left out.
        left_out: by path, why.
        reasons: why the space is suspect.
        grid: upright, around the brain, and as fine as the pairs' fields.
    """

    def __init__(self, group: Group) -> None:
        self.group, self.left_out = group, dict(group.unreadable)
        pairs = list(combinations(group.readable, 2))
        errors = gathered(
            [self._register(pair) for pair in progress(own_share(pairs), "pair", rank(), "pairs of visits")]
        )
        found: dict[Pair, dict[str, Any]] = {
            pair: {"doubt": error} if error else self._load(pair, "doubt", "ends", "same_contrast")
            for pair, error in zip(pairs, errors, strict=True)
        }
        doubts = {pair: f"{pair[0].image} and {pair[1].image}: {found[pair]['doubt']}" for pair in pairs}
        sound = {scan for pair in pairs for scan in pair if not found[pair]["doubt"]}
        self.visits = [scan for scan in group.readable if scan in sound or not sound]
        self.left_out |= {scan.image: doubts[pair] for pair in pairs for scan in pair if scan not in self.visits}
        pairs = list(combinations(self.visits, 2))
        if failed := [pair for pair in pairs if "ends" not in found[pair]]:
            raise InputError(doubts[failed[0]])
        self.reasons = [doubts[pair] for pair in pairs if found[pair]["doubt"]]
        self.notes = [
            f"{a.image} and {b.image}: differ in contrast, so only coarse change is measured between them"
            for a, b in pairs
            if not found[a, b]["same_contrast"]
        ]
        self._ends = {pair: found[pair]["ends"] for pair in pairs}
        # Any rigid pose would do for the space. A pair's midway space is upright, and centred on the brain.
        anchor = self._ends[pairs[0]][0]
        self._poses = {scan: _rigid(self._matrix(self.visits[0], scan) @ anchor) for scan in self.visits}
        grids = [self._half(p).grid.moved(np.linalg.inv(self._poses[p[0]]) @ self._ends[p][0]) for p in pairs]
        self.grid = upright_grid(np.vstack([one.corners for one in grids]), min(one.spacing.min() for one in grids))

    def _name(self, pair: Pair) -> str:
        return "-".join(self.group.keys[scan.image] for scan in pair)

    def _load(self, pair: Pair, *wanted: str) -> dict[str, np.ndarray]:
        return self.group.load(self._name(pair), *wanted)

    def _half(self, pair: Pair) -> Image:
        return self.group.load_image(self._name(pair), "half")

    def _register(self, pair: Pair) -> str:
        """Stores the pair unless it is stored. Gives the error if there is one: it may not recur, so it is not kept."""
        if self.group.has(self._name(pair)) and self._load(pair, "ends"):
            return ""
        a, b = pair
        try:
            result = self.group.registrar(
                a.image, b.image, a.mask, b.mask, fixed_lesion=a.lesion, moving_lesion=b.lesion
            )
            midway, reasons = result.midway, result.reasons
        except Exception as error:  # Whatever one visit does, the others go on.
            return cause_of(error, "their registration")
        assert midway.half is not None
        if not midway.decisions["looks_like_one_person"]:
            reasons = [*reasons, "they do not look like one person's scans"]
        self.group.store(
            self._name(pair),
            doubt="; ".join(reasons),
            ends=np.stack([midway.to_fixed, midway.to_moving]),
            same_contrast=midway.decisions["same_contrast"],
            half=midway.half.data.numpy(force=True),
            affine=midway.half.grid.affine,
        )
        return ""

    def _matrix(self, start: ScanRecord, end: ScanRecord) -> np.ndarray:
        """From one visit's world to another's."""
        if start == end:
            return np.eye(4)
        to_start, to_end = self._ends[start, end] if (start, end) in self._ends else self._ends[end, start][::-1]
        return to_end @ np.linalg.inv(to_start)

    def _between(self, start: ScanRecord, end: ScanRecord) -> Transform:
        """Likewise, with the deformation."""
        if start == end:
            return Affine(np.eye(4))
        pair = (start, end) if (start, end) in self._ends else (end, start)
        half = self._half(pair)
        sides = {
            scan: DisplacementField(sign * half.data, half.grid, np.eye(4)).then(Affine(matrix))
            for scan, sign, matrix in zip(pair, (-1, 1), self._ends[pair], strict=True)
        }
        return sides[start].inverted().then(sides[end])

    @cached_property
    @full_precision()
    def forwards(self) -> dict[ScanRecord, DisplacementField]:
        """From the space's points to each visit's."""
        forwards = {visit: self._from_mean(visit) for visit in self.visits}
        if len(self.visits) > 2:
            pairs = {pair: partial(self._between, *pair) for pair in self._ends}
            reconcile(forwards, pairs, {visit: read_grid(visit.image).spacing.max() for visit in self.visits})
        return forwards

    def _from_mean(self, visit: ScanRecord) -> DisplacementField:
        """The inverse of the transform that takes each point of a visit to the mean of its places in all."""
        back = {other: np.linalg.inv(pose) for other, pose in self._poses.items()}
        linear = np.linalg.inv(np.mean([back[other] @ self._matrix(visit, other) for other in self.visits], 0))
        moves = torch.zeros(3, *self.grid.shape)
        for other in self.visits:
            moves += (
                Affine(linear).then(self._between(visit, other)).then(Affine(back[other])).displacement_on(self.grid)
            )
        whole = DisplacementField(moves / len(self.visits), self.grid, np.eye(4)).inverted().then(Affine(linear))
        return DisplacementField(whole.displacement_on(self.grid), self.grid, linear)

    def ratio(self, before: ScanRecord, after: ScanRecord) -> Image:
        """The local volume at one visit over that at another."""
        old, new = (self.forwards[visit].jacobian_determinant().clamp_(min=1e-3) for visit in (before, after))
        return Image(new / old, self.grid)

    def visit_at(self, path: Path) -> ScanRecord:
        if path in self.left_out:
            raise InputError(f"{path}: is left out; {self.left_out[path]}")
        return next(visit for visit in self.visits if visit.image == path)

    def __call__(self, midway: Midway, job: Job) -> Midway:
        """As a stage between the person's template and a visit, it gives the transform that is known already."""
        forward = self.forwards[self.visit_at(Path(midway.moving.image.name))]
        spacing, size = float(self.grid.spacing[0]), scale_of(midway.fixed.frame)
        to_middle = DisplacementField(forward.deformation() * spacing / 2, self.grid, np.eye(4))
        half = -to_middle.inverted().displacement_on(self.grid).to(midway.fixed.tissue.data.device)
        to_fixed = np.diag([size] * 3 + [1])
        return replace(
            midway,
            to_fixed=to_fixed,
            to_moving=forward.linear @ to_fixed,
            half=Image(half / size, self.grid.moved(np.linalg.inv(to_fixed))),
        ).decided(one_person=True, visits=len(self.visits))


def _rigid(matrix: np.ndarray) -> np.ndarray:
    return from_matvec(nearest_rotation(matrix[:3, :3]), matrix[:3, 3])
