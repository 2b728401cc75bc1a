"""Which scan a file of labels, points, a mask or a lesion belongs to."""

import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import TypeVar

from ..errors import InputError
from .naming import less_suffix, stem_of

DERIVATIVE_ENTITY = re.compile(r"_(desc|atlas|seg|label)-[^_]+")
LESION_SUFFIX = re.compile(r"_((label|desc)-)?lesions?(_?(mask|roi|seg))?$", re.IGNORECASE)
MARKS_SUFFIX = re.compile(r"_(d?seg|mask|labels?|lesions?(_?(mask|roi|seg))?)$", re.IGNORECASE)

Item = TypeVar("Item")
Key = tuple[int, str]


def is_named_like(file: Path, name: str) -> bool:
    return not set(_file_keys(file)).isdisjoint(_keys(name))


def marks_among(files: list[Path]) -> list[Path]:
    """Those that are named as the mask, lesion or labels of another one in their folder."""
    marks = [file for file in files if MARKS_SUFFIX.search(stem_of(file))]
    scans = {(file.parent, key) for file in set(files) - set(marks) for key in _keys(stem_of(file))}
    return [file for file in marks if any((file.parent, key) in scans for key in _file_keys(file))]


def match_files(files: list[Path], scans: dict[str, Path]) -> tuple[dict[str, Path], list[Path]]:
    """Each file under the id of its scan, and the files that are no scan's.

    A file is named like its scan's id, or else like the scan's own file. Where that name repeats, as with a
    `t1.nii.gz` in each person's folder, the file must lie in folders named like those that tell its scan apart.
    """
    by_id = _index({scan: scan for scan in scans})
    by_file = _index({scan: stem_of(path) for scan, path in scans.items()})
    sidecars = {file.with_name(f"{stem_of(file)}.json") for file in files if file.suffix.lower() != ".json"}
    files = [file for file in files if file not in sidecars]
    folders = {scan: folder_names(path) for scan, path in scans.items()}
    namesakes = {key: _Namesakes({scan: folders[scan] for scan in ids}) for key, ids in by_file.items() if ids[1:]}
    is_flat = len(files) > 1 and len({file.parent for file in files}) == 1
    claims = defaultdict(list)
    folders_by_name: dict[str, set[str]] = defaultdict(set)
    for file in files:
        folders_by_name[file.name] |= folder_names(file)
    for file in files:
        key = next((key for key in _file_keys(file) if key in by_id or key in by_file), (0, ""))
        ids = by_id.get(key, [])
        fits = (namesakes[key].owners_of(file) or ids * is_flat) if key in namesakes else ids or by_file.get(key, [])
        if len(fits) > 1:
            raise InputError(f"{file}: fits both {fits[0]} and {fits[1]}; give it the full name of its scan")
        for scan in fits:
            claims[scan].append(file)
    matched = {}
    for scan, claiming in claims.items():
        file, *rivals = greatest({file: len(folder_names(file) & folders[scan]) for file in claiming})
        if rivals:
            raise InputError(f"{rivals[0]}: belongs to the same scan as {file}; keep one of them")
        # Where files of one name differ by a folder that the scan has too, one without it is another person's.
        if folders[scan] & folders_by_name[file.name] <= folder_names(file):
            matched[scan] = file
    return matched, sorted(set(files) - set(matched.values()))


def folder_names(path: Path) -> set[str]:
    return set(path.absolute().parent.parts)


def greatest(scores: dict[Item, int]) -> list[Item]:
    best = max(scores.values(), default=0)
    return [item for item, score in scores.items() if score == best]


class _Namesakes:
    """Scans whose files have one name, and which only their own folders, those that not all share, tell apart."""

    def __init__(self, folders: dict[str, set[str]]) -> None:
        uses = Counter(name for names in folders.values() for name in names)
        self._own = {scan: {name for name in names if uses[name] < len(folders)} for scan, names in folders.items()}
        # Filed under its rarest folder, a scan is compared with only the few files that could be its own.
        self._by_rarest = defaultdict(list)
        for scan, own in self._own.items():
            self._by_rarest[min(own, key=uses.__getitem__, default="")].append(scan)

    def owners_of(self, file: Path) -> list[str]:
        """The scans with the most own folders, all of which are in the file's path."""
        around = folder_names(file)
        near = sorted(scan for name in ("", *around) for scan in self._by_rarest.get(name, ()))
        return greatest({scan: len(self._own[scan]) for scan in near if self._own[scan] <= around})


def _keys(stem: str) -> list[Key]:
    """A name under each rule of matching, strictest first."""
    plainest = DERIVATIVE_ENTITY.sub("", less_suffix(LESION_SUFFIX.sub("", stem)))
    return list(enumerate([stem, less_suffix(stem), plainest]))


def _file_keys(file: Path) -> list[Key]:
    """`_keys`, where a suffix may also follow the scan's whole name, as in `anna_T1w_mask`."""
    whole, *looser = _keys(stem := stem_of(file))
    return [whole, (0, MARKS_SUFFIX.sub("", LESION_SUFFIX.sub("", stem))), *looser]


def _index(names: dict[str, str]) -> dict[Key, list[str]]:
    index: dict[Key, list[str]] = {}
    for scan, name in names.items():
        for key in _keys(name):
            index.setdefault(key, []).append(scan)
    return index
