"""Which scan a file of labels, points or a mask belongs to."""

import re
from pathlib import Path

from ..errors import InputError
from .images import IMAGE_ENDINGS
from .points import POINT_ENDINGS

BIDS_NAME = re.compile(r"(sub-[^_]+(?:_[^_-]+-[^_]+)*)_[A-Za-z][A-Za-z0-9]*")
COMMON_SUFFIX = re.compile(r"_(T1w|T2w|PDw|FLAIR|UNIT1|dseg|seg|mask|labels?|landmarks)$", re.IGNORECASE)
DERIVATIVE_ENTITY = re.compile(r"_(desc|atlas|seg|label)-[^_]+")


def stem_of(path: Path) -> str:
    """A file's name without the ending of an image or point list, which may have two parts."""
    endings = [ending for ending in IMAGE_ENDINGS + POINT_ENDINGS if path.name.lower().endswith(ending)]
    return path.name[: -max(map(len, endings))] if endings else path.name


def less_suffix(stem: str) -> str:
    bids = BIDS_NAME.fullmatch(stem)
    return bids[1] if bids else COMMON_SUFFIX.sub("", stem)


def _keys(stem: str) -> list[tuple[int, str]]:
    """A name under each rule of matching, strictest first."""
    return list(enumerate([stem, less_suffix(stem), DERIVATIVE_ENTITY.sub("", less_suffix(stem))]))


def is_named_like(file: Path, name: str) -> bool:
    return not set(_keys(stem_of(file))).isdisjoint(_keys(name))


def match_files(files: list[Path], scans: dict[str, Path]) -> tuple[dict[str, Path], list[Path]]:
    """Each file under the id of its scan, and the files that are no scan's.

    A file is named like its scan's id or like the scan's own file. Where names repeat, as with a `t1.nii.gz` in each
    person's folder, the file and the scan that share most folder names belong together.
    """
    named: dict[tuple[int, str], list[str]] = {}
    for scan, path in scans.items():
        for key in {*_keys(scan), *_keys(stem_of(path))}:
            named.setdefault(key, []).append(scan)
    sidecars = {file.with_name(f"{stem_of(file)}.json") for file in files if file.suffix.lower() != ".json"}
    files = [file for file in files if file not in sidecars]
    folders = {path: set(path.absolute().parent.parts) for path in (*files, *scans.values())}
    in_one_folder = len({file.parent for file in files}) == 1

    def closeness(file: Path, scan: str) -> tuple[int, bool]:
        return len(folders[file] & folders[scans[scan]]), in_one_folder and is_named_like(file, scan)

    nearest: dict[Path, list[str]] = {}
    claims: dict[str, list[Path]] = {}
    for file in files:
        fits = next((named[key] for key in _keys(stem_of(file)) if key in named), [])
        scores = {scan: closeness(file, scan) for scan in fits}
        best = max(scores.values(), default=None)
        nearest[file] = [scan for scan, score in scores.items() if score == best]
        for scan in nearest[file]:
            claims.setdefault(scan, []).append(file)
    matched = {}
    for scan, claiming in claims.items():
        file, *rivals = sorted(claiming, key=lambda file: -closeness(file, scan)[0])
        if len(fits := nearest[file]) > 1:
            raise InputError(f"{file}: fits both {fits[0]} and {fits[1]}; give it the full name of its scan")
        if rivals and closeness(rivals[0], scan)[0] == closeness(file, scan)[0]:
            raise InputError(f"{rivals[0]}: belongs to the same scan as {file}; keep one of them")
        matched[scan] = file
    return matched, sorted(set(files) - set(matched.values()))
