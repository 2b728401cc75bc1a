"""Batch folders: one result folder a scan, a manifest that names them, and a record of how each went."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..errors import InputError
from .datasets import stem_of
from .files import read_json, reading, write_json
from .results import RESULT_FILES
from .scan_lists import ListedScan

BATCH_FORMAT_VERSION = 1
MANIFEST, SUMMARY, PAGE, RECORDS = "batch.json", "summary.csv", "index.html", ".icnet-records"
UNSAFE_IN_NAMES = re.compile(r'[<>:"/\\|?*\x00-\x1f]|^\.|[. ]$')
LONGEST_ID_BYTES = 150


@dataclass(frozen=True)
class Manifest:
    """What a batch is of.

    Attributes:
        identity: the template and the settings.
        scans: the ids of the latest run's scans.
        sources: the path behind every id that any run has given out, so that ids stay put as the list changes.
    """

    template: str
    identity: dict[str, Any]
    scans: list[str]
    sources: dict[str, str]

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        stored = read_json(folder / MANIFEST)
        with reading(folder / MANIFEST):
            if stored.pop("format_version", None) != BATCH_FORMAT_VERSION:
                raise InputError(f"{folder / MANIFEST}: is not a batch of format version {BATCH_FORMAT_VERSION}")
            manifest = cls(**stored)
            if any(not name or UNSAFE_IN_NAMES.search(name) for name in [*manifest.scans, *manifest.sources]):
                raise InputError(f"{folder / MANIFEST}: has a scan id that is not a plain folder name")
            return manifest

    def write(self, folder: Path) -> None:
        write_json(folder / MANIFEST, {"format_version": BATCH_FORMAT_VERSION, **asdict(self)})


@dataclass(frozen=True)
class Record:
    """How one scan went: `ok`, `suspect`, `failed` or `pending`. `thumbnail` is a JPEG in base 64."""

    id: str
    status: str = "pending"
    reasons: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    measures: dict[str, float | None] = field(default_factory=dict)
    thumbnail: str = ""
    identity: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path, manifest: Manifest, scan: str) -> "Record":
        """A record that is absent, damaged or of other settings reads as pending."""
        try:
            stored = read_json(folder / RECORDS / f"{scan}.json")
            return cls(**stored) if stored.pop("batch") == manifest.identity else cls(scan)
        except (InputError, KeyError, TypeError):
            return cls(scan)

    def write(self, folder: Path, manifest: Manifest) -> None:
        write_json(folder / RECORDS / f"{self.id}.json", {"batch": manifest.identity, **asdict(self)})


def is_batch(folder: Path) -> bool:
    return os.path.exists(folder / MANIFEST)


def assign_ids(scans: list[ListedScan], folder: Path, earlier: dict[str, str]) -> dict[str, ListedScan]:
    """Names each scan's result folder after its file, and after as many parent folders as tell equal names apart.

    A scan keeps the id that it had in `earlier` (id to path). A scan that has moved finds its old id again.
    """
    known = {path: name for name, path in earlier.items()}
    listed = {str(scan.path) for scan in scans}
    present = {_folded(entry.name) for entry in folder.iterdir()} if folder.is_dir() else set()
    vacated = {_folded(name) for name, path in earlier.items() if path not in listed and not os.path.lexists(path)}
    taken = (present | set(map(_folded, [*earlier, *RESULT_FILES, MANIFEST, SUMMARY, PAGE]))) - vacated
    wanted = Counter(_folded(name) for scan in scans for name in _candidates(scan))
    named = {}
    for scan in scans:
        name = known.get(str(scan.path))
        if name is None:
            choices = _candidates(scan)
            unique = [choice for choice in choices if wanted[_folded(choice)] == 1]
            name = next(choice for choice in _then_numbered(unique, choices[0]) if _folded(choice) not in taken)
        taken.add(_folded(name))
        named[name] = scan
    return named


def _candidates(scan: ListedScan) -> list[str]:
    parts = [*scan.path.parts[1:-1], stem_of(scan.path)]
    from_path = ["_".join(parts[-count:]) for count in range(1, len(parts) + 1)]
    names = [scan.id, f"{scan.id}_{parts[-1]}"] if scan.id else from_path
    shortened = (name.encode(errors="replace")[-LONGEST_ID_BYTES:].decode(errors="ignore") for name in names)
    return [UNSAFE_IN_NAMES.sub("_", name) or "scan" for name in shortened]


def _then_numbered(names: list[str], base: str) -> Iterator[str]:
    yield from names
    yield base
    yield from (f"{base}_{number}" for number in range(2, 1 << 31))


def _folded(name: str) -> str:
    """Names that differ only in case or in how an accent is encoded are one folder on macOS."""
    return unicodedata.normalize("NFC", name).casefold()
