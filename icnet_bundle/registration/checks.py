"""Measuring how well two scans match, and deciding whether to doubt the result."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ..geometry import box_mean
from ..preprocessing.scan import FAINTEST_TISSUE
from .midway import Midway
from .similarity import LocalCorrelation
from .view import View

VOXELS_ACROSS = 50
# After the affine, two people's T1 scans score about 0.4, T1 against another's T2 about 0.25, and chance about 0.1.
# Without two clear human brains, the search is wider and chance scores higher.
LEAST_SIMILARITY, LEAST_SIMILARITY_UNLOCATED = 0.15, 0.3
# Once the folds are aligned, one contrast correlates positively nearly everywhere. FLAIR against T1 then reaches 0.93.
SAME_CONTRAST_LINEAR, SAME_CONTRAST_DEFORMED = 0.75, 0.95
LEAST_KEPT_SHARE, LEAST_OVERLAP = 0.2, 0.15
MOST_STRETCH = 1 / 0.6
MIRROR_MARGIN = 1.25
WHAT_TO_DO = "Look at qc.png, and give a start with --initial if the scans are misaligned"


@dataclass(frozen=True)
class Agreement:
    """How two scans compare inside the tissue that both show, on a grid of about 3 mm for a brain.

    Attributes:
        similarity: the mean squared local correlation, from 0 to 1.
        same_contrast: whether that correlation is positive nearly wherever it is strong.
        overlap: the shared tissue's share of the fixed scan's.
    """

    similarity: float
    same_contrast: bool
    overlap: float


def agreement(midway: Midway, sides: Sequence[int] = (0, 1)) -> Agreement:
    """Of a pair as it lies, in the box around the fixed (0) and the moving (1) tissue."""
    if (key := tuple(sides)) not in midway.measured:
        midway.measured[key] = _measure(midway, sides)
    return midway.measured[key]


def _measure(midway: Midway, sides: Sequence[int]) -> Agreement:
    grid = midway.box(VOXELS_ACROSS, sides)
    half = midway.half_on(grid)
    view = View(midway, grid, half)
    images = view.images(half)
    shared = view.shared(images, half)
    # The outline of any two stripped brains correlates, so only the inside tells.
    for radius in (2, 1):  # The larger window may not fit into a thin slab.
        if (inside := box_mean(shared.float(), radius) > 0.95).sum() > 0.03 * shared.sum():
            break
    values = LocalCorrelation(images, radius, floor=1e-4).values[inside]
    squared, signed = (float(one.sum(dtype=torch.float64)) for one in (values.square(), values * values.abs()))
    overlap = int(shared.sum()) / max(int((images[0] > FAINTEST_TISSUE).sum()), 1)
    least = SAME_CONTRAST_LINEAR if midway.half is None else SAME_CONTRAST_DEFORMED
    return Agreement(squared / max(len(values), 1), signed > least * squared, overlap)


def doubts(midway: Midway, affine: Agreement, final: Agreement) -> list[str]:
    """The reasons to think that a result is wrong. None, if it looks right.

    The affine's agreement tells more than the final one, since a deformation can make almost anything look alike.
    """
    fixed, moving, reasons = midway.fixed, midway.moving, []
    for side, scan in (("fixed", fixed), ("moving", moving)):
        if scan.kept_share < LEAST_KEPT_SHARE:
            reasons.append(
                f"the {side} mask keeps only {scan.kept_share:.0%} of the brain. A mask marks what counts, and a "
                "lesion file marks the lesion; is it inverted?"
            )
    stretches = np.linalg.svd(midway.matrix[:3, :3], compute_uv=False)
    sizes = np.linalg.norm(moving.frame[:3, 0]) / np.linalg.norm(fixed.frame[:3, 0])
    if all(np.abs(np.log(stretches / size)).max() > np.log(MOST_STRETCH) for size in (1, sizes)):
        reasons.append(
            f"the affine stretches the scan by {stretches.min():.2f} to {stretches.max():.2f} along its axes, which is "
            "implausible. Check the voxel sizes in both headers"
        )
    if final.overlap < LEAST_OVERLAP and not midway.decisions.get("one_person"):
        reasons.append(f"the moving image covers only {final.overlap:.0%} of the fixed one. {WHAT_TO_DO}")
    # A model for other anatomy may have no affine stage to judge.
    stage, seen = ("affine", affine) if fixed.brain else ("registration", final)
    unclear = [scan.image.name for scan in (fixed, moving) if scan.brain and not scan.brain.is_clear]
    if seen.similarity < (least := LEAST_SIMILARITY_UNLOCATED if unclear else LEAST_SIMILARITY):
        cause = f", and {unclear[0]} does not clearly show a human brain" if unclear else ""
        reasons.append(
            f"the {stage} found no good match: similarity is {seen.similarity:.3f}, below {least}{cause}. {WHAT_TO_DO}"
        )
    elif (mirrored := midway.decisions.get("mirrored_similarity", 0)) > MIRROR_MARGIN * affine.similarity:
        reasons.append(
            f"the mirror image fits clearly better (similarity {mirrored:.2f} against {affine.similarity:.2f}), so one "
            "header probably swaps left and right. Convert the scans again from their source"
        )
    return reasons
