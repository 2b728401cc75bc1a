"""The ids of a batch's scans. They name the result folders, so one person's must never pass to another."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from ..io.batches import MANIFEST, PAGE, SUMMARY
from ..io.results import RESULT_FILES, stored_identity
from .naming import Naming, folded, stem_of
from .records import ScanRecord

Fingerprint = Callable[[Path], str | None]


def assign_ids(
    scans: Sequence[ScanRecord], folder: Path, earlier: dict[str, str], fingerprint: Fingerprint
) -> list[ScanRecord]:
    """The scans, named so that they keep clear of all that the batch `folder` holds for other scans.

    Unless its list says otherwise, a scan keeps the id that it had in `earlier` (id to path), even if it has moved.
    """
    present = os.listdir(folder) if folder.is_dir() else []
    naming, paths = Naming(scans), {str(scan.image) for scan in scans}
    naming.withhold({*present, *RESULT_FILES, MANIFEST, SUMMARY, PAGE} - earlier.keys())
    others = {name: Path(earlier[name]) for name in present if name in earlier and earlier[name] not in paths}
    # Another visit's list may use the same ids, and must not take the results of scans that are still there.
    owners = {folded(name): path for name, path in others.items()}
    for scan in scans:
        if (name := naming.listed_id(scan)) and not os.path.lexists(owners.get(folded(name), "")):
            naming.give(scan, name)
    known = {path: name for name, path in earlier.items()}
    for scan in scans:
        naming.give(scan, known.get(str(scan.image)))
    if new := [scan for scan in scans if scan not in naming.ids]:
        _follow_moves(naming, new, folder, others, fingerprint)
    naming.withhold(present)
    return naming.finish()


def _follow_moves(
    naming: Naming, scans: list[ScanRecord], folder: Path, others: dict[str, Path], fingerprint: Fingerprint
) -> None:
    """Knows a moved scan by its name and its content, or, before it has a result, by moving with the rest."""
    stems, parents = {stem_of(scan.image) for scan in scans}, {scan.image.parent.name for scan in scans}
    # A file that is still there counts only if its folder was copied: other jobs' scans must stay their own.
    left = {
        name: path
        for name, path in others.items()
        if stem_of(path) in stems and (path.parent.name in parents or not os.path.lexists(path))
    }
    contents = {name: stored_identity(folder / name).get("moving") for name in left if naming.is_free(name)}
    results = {(stem_of(left[name]), content): name for name, content in contents.items() if content}
    old_roots: dict[Path, Path] = {}
    for scan in scans if results else ():
        if name := results.get((stem_of(scan.image), fingerprint(scan.image) or "")):
            naming.give(scan, name)
            old, new = left[name].parent, scan.image.parent
            while new.name and old.name == new.name:
                old, new = old.parent, new.parent
            old_roots[new] = old
    waiting = {left[name]: name for name, content in contents.items() if not content}
    for scan in scans:
        for root in filter(old_roots.__contains__, scan.image.parents):
            naming.give(scan, waiting.get(old_roots[root] / scan.image.relative_to(root)))
