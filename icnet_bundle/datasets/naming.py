"""The one rule by which scans are named.

A scan's id is the one that its list gives, or else its file's name, after as many of its folders as tell it from the
others. Its person is its BIDS subject, or else its id less a suffix such as `_T1w`. Its visit is its BIDS session.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain, count
from pathlib import Path

from ..io.batches import UNSAFE_IN_NAMES
from ..io.images import IMAGE_ENDINGS
from ..io.points import POINT_ENDINGS
from .records import ScanRecord

LONGEST_ID_BYTES = 150
ENDINGS = sorted(IMAGE_ENDINGS + POINT_ENDINGS, key=len, reverse=True)
BIDS_NAME = re.compile(r"(sub-[^_]+(?:_[^_-]+-[^_]+)*)_[A-Za-z][A-Za-z0-9]*")
SESSION = re.compile(r"(?:^|_)(ses-[^_]+)")
NUMBER = re.compile(r"(\d+(?:\.\d+)?)")
COMMON_SUFFIX = re.compile(r"_(T1w|T2w|PDw|FLAIR|UNIT1|dseg|seg|mask|labels?|landmarks)$", re.IGNORECASE)


def stem_of(path: Path) -> str:
    """A file's name without the ending of an image or point list, which may have two parts."""
    lower = path.name.lower()
    return next((path.name[: -len(ending)] for ending in ENDINGS if lower.endswith(ending)), path.name)


def less_suffix(stem: str) -> str:
    bids = BIDS_NAME.fullmatch(stem)
    return bids[1] if bids else COMMON_SUFFIX.sub("", stem)


def natural_order(path: Path) -> list[list[str | float]]:
    """A key to sort by name, with numbers by their value, so that month 6 comes before month 12."""
    names = (NUMBER.split(name) for name in (*path.parent.parts, stem_of(path)))
    return [[float(piece) if index % 2 else piece for index, piece in enumerate(name)] for name in names]


def person_of(name: str) -> str:
    return name.split("_")[0] if name.startswith("sub-") else less_suffix(name)


def named(scans: Iterable[ScanRecord]) -> list[ScanRecord]:
    """The scans in their order, each with its id, person and visit."""
    return Naming(list(scans)).finish()


class Naming:
    """Hands out ids, each once. Ids may be given or withheld before the rule names the rest."""

    def __init__(self, scans: Sequence[ScanRecord]) -> None:
        self.ids: dict[ScanRecord, str] = {}
        self._choices = {scan: _choices(scan) for scan in scans}
        self._uses = Counter(folded(name) for names in self._choices.values() for name in names)
        self._taken: set[str] = set()

    def listed_id(self, scan: ScanRecord) -> str | None:
        """The id that a list gives to this scan and no other."""
        first = self._choices[scan][0]
        return first if scan.id and self._uses[folded(first)] == 1 else None

    def is_free(self, name: str) -> bool:
        return folded(name) not in self._taken

    def withhold(self, names: Iterable[str]) -> None:
        self._taken.update(map(folded, names))

    def give(self, scan: ScanRecord, name: str | None) -> None:
        """Does nothing if the scan has an id already, or the name is taken."""
        if name is not None and scan not in self.ids and self.is_free(name):
            self.ids[scan] = name
            self.withhold([name])

    def finish(self) -> list[ScanRecord]:
        for scan, choices in self._choices.items():
            if scan not in self.ids:
                distinct = (name for name in choices if self._uses[folded(name)] == 1)
                numbered = (f"{choices[0]}_{number}" for number in count(2))
                self.give(scan, next(filter(self.is_free, chain(distinct, choices[:1], numbered))))
        return [_completed(scan, self.ids[scan]) for scan in self._choices]


def folded(name: str) -> str:
    """Names that differ only in case or in how an accent is encoded are one folder on macOS."""
    return unicodedata.normalize("NFC", name).casefold()


def _choices(scan: ScanRecord) -> list[str]:
    """The ids that would suit a scan, best first."""
    parts = [*scan.image.absolute().parts[1:-1], stem_of(scan.image)]
    if scan.id:
        names = [scan.id, *(f"{scan.id}_{detail}" for detail in (scan.visit, parts[-1]) if detail)]
    else:
        names = ["_".join(parts[start:]) for start in reversed(range(len(parts)))]
    shortened = (name.encode(errors="replace")[-LONGEST_ID_BYTES:].decode(errors="ignore") for name in names)
    return list(dict.fromkeys(UNSAFE_IN_NAMES.sub("_", name) or "scan" for name in shortened))


def _completed(scan: ScanRecord, name: str) -> ScanRecord:
    session = SESSION.search(stem_of(scan.image))
    visit = scan.visit or (session[1] if session else "")
    return replace(scan, id=name, person=scan.person or person_of(scan.id or name), visit=visit)
