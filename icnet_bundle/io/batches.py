"""Batch folders: one result folder a scan, a manifest that names them, and a record of how each went."""

import os
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..errors import InputError
from .files import read_json, reading, write_json
from .results import stored_identity

BATCH_FORMAT_VERSION = 1
MANIFEST, SUMMARY, PAGE, RECORDS = "batch.json", "summary.csv", "index.html", ".icnet-records"
UNSAFE_IN_NAMES = re.compile(r'[<>:"/\\|?*\x00-\x1f]|^\.|[. ]$')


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

    @property
    def paths(self) -> dict[str, Path]:
        """The latest run's scans, by id."""
        return {scan: Path(self.sources[scan]) for scan in self.scans}

    def notes(self, folder: Path) -> list[str]:
        """Says so if the folder holds results of earlier runs that the latest one left out."""
        others = [scan for scan in sorted(self.sources.keys() - self.scans) if stored_identity(folder / scan)]
        if not others:
            return []
        return [
            f"{folder}: also holds results for {len(others)} scans, such as {others[0]}, that were not among the "
            "latest inputs; to include them, run the batch with all its inputs"
        ]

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
