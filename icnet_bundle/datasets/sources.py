"""The ways to name many scans, or a file for each: a folder, a BIDS tree, a glob or a list."""

import glob
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

from ..errors import InputError
from ..io.dicom import DICOM_ENDINGS, is_dicom
from ..io.files import PathLike, absolute, as_path, is_broken_link, reading
from ..io.images import IMAGE_ENDINGS
from . import bids
from .folders import list_files
from .lists import LIST_ENDINGS, read_list
from .matching import folder_names, marks_among, match_files
from .naming import natural_order
from .records import ScanRecord


def list_scans(inputs: Iterable[PathLike], outside: Path) -> tuple[list[ScanRecord], list[str]]:
    """Every scan that the inputs name, once each and by its absolute path, and notes on what was left out.

    The scans have only the names that a list gives them. Searches pass over what lies in the folder `outside`.
    """
    scans: dict[Path, ScanRecord] = {}
    notes, listed = [], set()
    for source in map(as_path, inputs):
        is_list = source.suffix.lower() in LIST_ENDINGS
        found, remarks = read_list(source) if is_list else _search(source, absolute(outside))
        if not found:
            advice = "to search below a folder, give a glob such as 'DIR/**/*.nii.gz'"
            raise InputError(f"{source}: holds no scans; {remarks[0] if remarks else advice}")
        notes += remarks
        listed |= {scan.image for scan in found if is_list}
        for scan in found:
            bare = ScanRecord.of(scan.image)
            if scans.get(scan.image, bare) == bare:
                scans[scan.image] = scan
            elif scan not in (bare, scans[scan.image]):
                raise InputError(f"{source}: lists {scan.image} again, with another id or mask")
    if not scans:
        raise InputError("no scans were given")
    if marks := [path for path in marks_among(list(scans)) if path not in listed]:
        more = f", as are {len(marks) - 1} more" * (len(marks) > 1)
        notes.append(f"{marks[0]}: is named as another scan's mask, lesion or labels, so it is passed over{more}")
    for path in marks:
        del scans[path]
    return list(scans.values()), notes


def list_collection(source: PathLike, endings: tuple[str, ...]) -> list[Path] | None:
    """The files with these endings in a folder or glob, or None if the source is a single image or file."""
    path = as_path(source)
    if path.is_dir():
        files = list_files(path, endings)
        if not files and not _is_scan(path):
            raise InputError(f"{source}: holds no such files; to search below a folder, give a glob with **")
        return files or None
    if not os.path.lexists(path) and _has_wildcard(str(path)):
        if not (files := [file for file in _expand(path) if file.name.lower().endswith(endings)]):
            raise InputError(f"{source}: matches no files")
        return files
    return None


def images_by_scan(source: PathLike, scans: Sequence[ScanRecord]) -> dict[str, Path] | None:
    """The images of a folder or glob under their scans' ids, or None if the source is a single image."""
    if (files := list_collection(source, IMAGE_ENDINGS)) is None:
        return None
    # The scans may be one job's share of a study, and another person's `t1_mask.nii` must not pass for theirs.
    pattern, file_names = as_path(source), Counter(file.name for file in files)
    own = {name for scan in scans for name in (*folder_names(scan.image), scan.id, scan.person)}
    own |= {*folder_names(pattern), pattern.name}
    scan_names = {scan.image.name for scan in scans} - file_names.keys()
    holds_namesake = cache(lambda folder: not scan_names.isdisjoint(os.listdir(folder)))

    def is_anothers(file: Path) -> bool:
        is_common_name = file.name == pattern.name or file_names[file.name] > 1
        return not folder_names(file) <= own and (is_common_name or holds_namesake(file.parent))

    return match_files([file for file in files if not is_anothers(file)], {scan.id: scan.image for scan in scans})[0]


def _has_wildcard(text: str) -> bool:
    return glob.escape(text) != text


def _expand(pattern: Path) -> list[Path]:
    return [Path(match) for match in sorted(glob.glob(str(pattern), recursive=True))]


def _is_scan(path: Path) -> bool:
    """What cannot be opened, such as a DataLad link that is not fetched, counts, to fail later under its own name."""
    if not path.is_dir():
        return path.name.lower().endswith(IMAGE_ENDINGS) and not bids.is_lesion(path)
    try:
        return any(
            is_dicom(file) or (file.suffix.lower() in ("", *DICOM_ENDINGS) and is_broken_link(file))
            for file in path.iterdir()
        )
    except OSError:
        return True


def _search(source: Path, outside: Path) -> tuple[list[ScanRecord], list[str]]:
    notes: list[str] = []
    with reading(source):
        if os.path.lexists(source) and not source.is_dir():
            return [ScanRecord.of(absolute(source))], []
        if not source.is_dir():
            if not (found := _expand(source)):
                raise InputError(f"{source}: no such file or folder, and no match as a glob")
        elif bids.is_bids(source):
            found, notes = bids.list_t1(source)
        elif source.name.startswith("sub-") and bids.is_bids(source.parent, glob.escape(source.name)):
            found, notes = bids.list_t1(source.parent, glob.escape(source.name))
        else:
            folder = source / "images" if (source / "images").is_dir() else source
            found = list_files(folder, IMAGE_ENDINGS, with_folders=True)
        scans = [path for path in found if _is_scan(path)] or ([source] if _is_scan(source) and source.is_dir() else [])
    if absolute(source).is_relative_to(outside):  # Scans that share a folder with their results.
        scans = [path for path in scans if not (path.parent / "report.json").exists()]
    else:
        scans = [path for path in scans if not absolute(path).is_relative_to(outside)]
    return [ScanRecord.of(absolute(path)) for path in sorted(scans, key=natural_order)], notes
