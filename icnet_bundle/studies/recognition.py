"""Knowing a registration's inputs again by their content, wherever they are and whatever they are called."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from ..errors import InputError
from ..geometry import Image, regrid
from ..io import check_output, read_image
from ..io.bundle import SHIPPED_TEMPLATES, template_name
from ..io.results import REPORT, stored_identity
from ..transforms import Link, Side


def _fingerprint(image: Image) -> str:
    from ..registration.inputs import fingerprint  # The pipeline is slow to import, and seldom needed here.

    return fingerprint(image)


def _read(source: str | Path) -> Image | None:
    try:
        return read_image(source)
    except InputError:
        return None


def reopened(side: Side) -> Image | None:
    """A side's image, if its name still leads to it."""
    # Checking a chain is no reason for a download.
    is_remote = template_name(side.name) not in (None, *SHIPPED_TEMPLATES.values())
    image = _read(side.name) if side.fingerprint and not is_remote else None
    return image if image and _fingerprint(image) == side.fingerprint else None


def changed_notes(scan: Path, result: Path) -> list[str]:
    """Says so if a scan's file now holds another image than its result was made from."""
    try:
        touched = max(max(one.st_mtime, one.st_ctime) for one in (os.stat(scan), os.lstat(scan)))
        image = _read(scan) if touched >= os.stat(result / REPORT).st_mtime else None
    except OSError:  # The scans need not be at hand.
        return []
    has_changed = image is not None and _fingerprint(image) != stored_identity(result).get("moving")
    return [f"{scan}: has changed since {result} was made from it; register it again"] * has_changed


def twin_notes(fingerprints: Mapping[str, str]) -> list[str]:
    """Names the scans that are copies of an earlier one."""
    first = {content: name for name, content in reversed(list(fingerprints.items()))}
    return [
        f"{name}: is the same image as {first[content]}, so it counts twice"
        for name, content in fingerprints.items()
        if first[content] != name
    ]


def check_spares_inputs(output: Path, links: Sequence[Link], inputs: Iterable[object] = ()) -> None:
    """Refuses an output that would replace one of `inputs`, a link's files, or what a link was registered from.

    The inputs may have moved since, and a report of release 0.1.0 names them only as they were typed.
    """
    named = [name for link in links for key in ("inputs", "files") for name in link.report.get(key, {}).values()]
    check_output(output, [*inputs, *named, *(file for link in links for file in link.files)])
    recorded = [(link, side) for link in links for side in (link.moving, link.fixed) if side and link.report]
    if not (recorded and output.exists() and (image := _read(output))):
        return
    mask = Image(image.data > 0, image.grid)
    own = {_fingerprint(image), _fingerprint(mask)}
    for link, side in recorded:
        known = {value for value in link.report["identity"].values() if isinstance(value, str)}
        # A mask was recorded after it had been brought onto its scan's grid.
        has_masks = any(value for key, value in link.report["identity"].items() if key.endswith(("mask", "lesion")))
        placed = {_fingerprint(Image(regrid(mask, side.grid) > 0.5, side.grid))} if has_masks else set()
        if known & (own | placed):
            raise InputError(f"{output}: is an input of {link.name} and would be overwritten; choose another output")
