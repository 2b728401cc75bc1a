"""A user's own split by person, from a table of participants or a Decathlon data list."""

from pathlib import Path
from typing import Any

from ..errors import InputError
from ..io import read_json
from ..io.files import reading
from ..io.tables import parse_table, read_text
from .folders import list_files
from .naming import less_suffix, named, stem_of
from .records import ScanRecord

TRAINING, VALIDATION, TEST = SPLITS = ("training", "validation", "test")
SPLIT_NAMES = {"train": TRAINING, "val": VALIDATION, "valid": VALIDATION, "testing": TEST} | {s: s for s in SPLITS}
DATA_LIST = "dataset.json"
SPLIT_COLUMNS = ("split", "set", "subset", "partition")
ID_COLUMNS = ("participant_id", "id", "subject_id", "subject")


def split_of_folder(folder: Path, scans: list[ScanRecord]) -> dict[str, str]:
    """Each person's part, by the folder's `participants` table or else its `dataset.json`. Without one, all train."""
    people = {name: scan.person for scan in scans for name in (less_suffix(scan.id), scan.person, stem_of(scan.image))}
    for path in list_files(folder, (".csv", ".tsv")):
        if path.stem.lower() == "participants" and (split := _read_participants(path, people)) is not None:
            return _complete(split, scans, f"{path}: has no row")
    if (path := folder / DATA_LIST).is_file():
        split, owners = {}, {scan.image.resolve(): scan.person for scan in scans}
        for part, entry in _raw_entries(path):
            if isinstance(image := entry.get("image"), str) and (person := owners.get((folder / image).resolve())):
                _assign(split, person, part, path)
        if set(split.values()) - {TRAINING}:
            return _complete(split, scans, f"{path}: has no entry")
    return {scan.person: TRAINING for scan in scans}


def read_data_list(path: Path) -> tuple[list[ScanRecord], dict[str, str]]:
    """A Decathlon list's scans, sorted by name, and each person's part."""
    folder = path.absolute().parent
    with reading(path):
        entries = [
            (part, folder / entry["image"], folder / entry["label"] if entry.get("label") else None)
            for part, entry in _raw_entries(path)
        ]
    if TRAINING not in {part for part, *_ in entries}:
        raise InputError(f"{path}: is not a Decathlon data list, since it has no training entries")
    if any(labels for *_, labels in entries):
        # The Decathlon's own test scans come without labels, so they cannot be scored.
        entries = [(part, image, labels) for part, image, labels in entries if labels or part != TEST]
    listed: dict[Path, ScanRecord] = {}
    for _, image, labels in sorted(entries, key=lambda entry: entry[1]):
        if listed.setdefault(image, ScanRecord.of(image, labels)).labels != labels:
            raise InputError(f"{path}: lists {image.name} twice, with other labels")
    scans = {scan.image: scan for scan in named(listed.values())}
    split: dict[str, str] = {}
    for part, image, _ in entries:
        _assign(split, scans[image].person, part, path)
    return sorted(scans.values(), key=lambda scan: scan.id), split


def _raw_entries(path: Path) -> list[tuple[str, dict[str, Any]]]:
    """Each entry of a data list, with its part. Test entries are often a bare path."""
    content = read_json(path)
    return [
        (SPLIT_NAMES[key], entry if isinstance(entry, dict) else {"image": entry})
        for key, entries in (content.items() if isinstance(content, dict) else ())
        if key in SPLIT_NAMES and isinstance(entries, list)
        for entry in entries
    ]


def _read_participants(path: Path, people: dict[str, str]) -> dict[str, str] | None:
    """None if the table holds no split."""
    table = parse_table(read_text(path), str(path), [SPLIT_COLUMNS])
    if table is None:
        return None
    column = table.index(*SPLIT_COLUMNS)
    parts = {line: SPLIT_NAMES.get(row[column].strip().lower()) for line, row in table.rows.items()}
    if table.find("split") is None and not any(parts.values()):
        return None
    if (names := table.find(*ID_COLUMNS)) is None:
        raise InputError(f"{path}: has a column {table.header[column]}, but no column id")
    split: dict[str, str] = {}
    for line, row in table.rows.items():
        if (person := people.get(stem_of(Path(row[names].strip())))) is None:
            continue
        if (part := parts[line]) is None:
            raise InputError(f"{path}: line {line}: the split is {row[column]!r}; give {', '.join(SPLITS)}")
        _assign(split, person, part, path)
    return split


def _assign(split: dict[str, str], person: str, part: str, source: Path) -> None:
    if split.setdefault(person, part) != part:
        raise InputError(f"{source}: puts {person} in both {split[person]} and {part}; a person belongs to one")


def _complete(split: dict[str, str], scans: list[ScanRecord], complaint: str) -> dict[str, str]:
    if missing := [scan.person for scan in scans if scan.person not in split]:
        raise InputError(f"{complaint} for {missing[0]}")
    return split
