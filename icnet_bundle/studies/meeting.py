"""Whether a chain's links meet, and whether an input lies where the chain starts."""

from collections.abc import Sequence
from itertools import pairwise

import torch

from ..errors import InputError
from ..geometry import regrid
from ..transforms import Link, Side
from ..transforms.sides import likeness, overlap
from .recognition import reopened

COMPARED_VOXELS_PER_AXIS = 64
# A scan and its stripped or bias-corrected copy are well above this, and two people's scans well below.
SAME_SCAN_CORRELATION = 0.8


def check_links(links: Sequence[Link]) -> list[str]:
    """Refuses links, in the order that the data travels, unless each ends where the next starts. Gives notes."""
    return [note for first, second in pairwise(links) for note in _check_meeting(first, second)]


def _check_meeting(first: Link, second: Link) -> list[str]:
    end, start = first.destination, second.source
    if end is None or start is None:
        return []
    found, gap = likeness(end, start), f"{first.name} ends on {end.name}, but {second.name} starts on {start.name}"
    remedies = (
        (first.source, second.destination, "list them in the other order, as the data travels from moving to fixed"),
        (end, second.destination, f"add or drop ,inverse after {second.name}"),
        (first.source, start, f"add or drop ,inverse after {first.name}"),
    )
    better = [(likeness(a, b), remedy) for a, b, remedy in remedies if a and b and likeness(a, b) > found]
    if better:
        raise InputError(f"{gap}; {max(better, key=lambda pair: pair[0])[1]}, or add --force to go on")
    if found.image or (found.voxels and not (end.fingerprint and start.fingerprint)):
        return []
    same = _is_same_scan(end, start)
    if same is False or (same is None and not any(found)):
        raise InputError(f"{gap}, which is another image; if the two do lie in one space, add --force")
    return [] if same and not found.standard else [f"{gap}; they are taken to lie in one space"]


def _is_same_scan(a: Side, b: Side) -> bool | None:
    """Whether two images show the same, where both show something. None if their files are not at hand."""
    if not (one := reopened(a)) or not (other := reopened(b)):
        return None
    grid = one.grid.with_spacing(one.grid.side_mm / COMPARED_VOXELS_PER_AXIS)
    values = torch.stack([regrid(image, grid, nearest=True).flatten() for image in (one, other)])
    shared = values[:, (values > values.mean(1, keepdim=True)).all(0)]
    return bool(shared.shape[1] > 1 and shared.corrcoef()[0, 1] > SAME_SCAN_CORRELATION)


def check_side(image: Side, expected: Side | None, others: Sequence[Side | None], remedy: str) -> list[str]:
    """Refuses an image that belongs to one of the `others` rather than to the `expected` side. Gives notes."""
    if expected is None:
        return []
    best = max([expected, *filter(None, others)], key=lambda side: likeness(image, side))
    if best is not expected:
        raise InputError(f"{image.name}: lies in the space of {best.name}, not of {expected.name}; {remedy}")
    if not overlap(image.grid, expected.grid):
        raise InputError(f"{image.name}: lies wholly outside {expected.name}; {remedy}")
    return _check_standard_space(image, expected)


def _check_standard_space(image: Side, expected: Side) -> list[str]:
    """An atlas in MNI space overlaps almost any brain, and would be carried from there without a sign."""
    found = likeness(image, expected)
    is_standard = image.grid.space != "template" and likeness(image, image).standard
    if not is_standard or found.voxels or found.box or found.mni152:
        return []
    advice = "register that image to the MNI template, and add the result to the chain"
    if expected.grid.space == "template":  # A group's template may have MNI's box by chance.
        raise InputError(f"{image.name}: lies in MNI space, but {expected.name} has a space of its own; {advice}")
    note = f"{image.name}: seems to lie in MNI space, and {expected.name} does not; if so, {advice}"
    return [note] * (not found.standard and not found.centre)
