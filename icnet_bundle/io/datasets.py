"""Data set folders: `images/`, and optionally `labels/` and `landmarks/`, matched by file name."""

import hashlib
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from ..errors import InputError
from .files import PathLike, as_path, reading
from .images import IMAGE_ENDINGS, read_grid
from .points import POINT_ENDINGS
from .tables import read_table

BIDS_NAME = re.compile(r"(sub-[^_]+(?:_[^_-]+-[^_]+)*)_[A-Za-z][A-Za-z0-9]*")
COMMON_SUFFIX = re.compile(r"_(T1w|T2w|PDw|FLAIR|UNIT1|dseg|seg|mask|labels?|landmarks)$", re.IGNORECASE)
DERIVATIVE_ENTITY = re.compile(r"_(desc|atlas|seg|label)-[^_]+")
LABEL_ID_COLUMNS = ("index", "id", "label number", "label")
LABEL_NAME_COLUMNS = ("name", "label name")


@dataclass(frozen=True)
class Case:
    """One scan of a data set. `person` is its BIDS subject, or else its id."""

    id: str
    person: str
    image: Path
    labels: Path | None = None
    landmarks: Path | None = None


def stem_of(path: Path) -> str:
    """A file's name without the ending of an image or point list, which may have two parts."""
    endings = [ending for ending in IMAGE_ENDINGS + POINT_ENDINGS if path.name.lower().endswith(ending)]
    return path.name[: -max(map(len, endings))] if endings else path.name


def list_files(folder: Path, endings: tuple[str, ...], with_folders: bool = False) -> list[Path]:
    """The folder's files with these endings, sorted, less hidden ones."""
    with reading(folder):
        entries = [entry for entry in sorted(folder.iterdir()) if not entry.name.startswith(".")]
        return [
            entry for entry in entries if (with_folders if entry.is_dir() else entry.name.lower().endswith(endings))
        ]


def list_dataset(folder: PathLike) -> list[Case]:
    """The cases of a data set folder, sorted by name. An image may be a folder of DICOM slices."""
    folder = as_path(folder)
    if not (folder / "images").is_dir():
        raise InputError(f"{folder}: " + ("has no images/ folder" if folder.is_dir() else "no such folder"))
    images: dict[str, Path] = {}
    for image in list_files(folder / "images", IMAGE_ENDINGS, with_folders=True):
        if (first := images.setdefault(stem_of(image), image)) != image:
            raise InputError(f"{image}: has the same name as {first.name}; keep one of them")
    if not images:
        raise InputError(f"{folder / 'images'}: holds no scans")
    labels = _match(folder / "labels", IMAGE_ENDINGS, list(images))
    landmarks = _match(folder / "landmarks", POINT_ENDINGS, list(images))
    uses = Counter(map(_less_suffix, images))
    cases = []
    for stem, image in images.items():
        case_id = _less_suffix(stem) if uses[_less_suffix(stem)] == 1 else stem
        person = stem.split("_")[0] if stem.startswith("sub-") else _less_suffix(stem)
        cases.append(Case(case_id, person, image, labels.get(stem), landmarks.get(stem)))
    return cases


def check_grids(case: Case) -> None:
    """Refuses, from the headers alone, a scan that cannot be opened or labels that do not lie on it."""
    grid = read_grid(case.image)
    if case.labels is not None and not read_grid(case.labels).matches(grid, tolerance_mm=0.1 * grid.spacing.min()):
        raise InputError(f"{case.labels}: lies on another grid than its scan {case.image.name}; resample the labels")


def digest(path: Path | None) -> str:
    """A hash of a file's bytes, or of those of a folder's files."""
    if path is None:
        return "none"
    total = hashlib.sha256()
    with reading(path):
        for file in sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]:
            total.update(file.read_bytes())
    return total.hexdigest()[:16]


def _less_suffix(stem: str) -> str:
    bids = BIDS_NAME.fullmatch(stem)
    return bids[1] if bids else COMMON_SUFFIX.sub("", stem)


def _less_derivation(stem: str) -> str:
    return DERIVATIVE_ENTITY.sub("", _less_suffix(stem))


def _match(folder: Path, endings: tuple[str, ...], stems: list[str]) -> dict[str, Path]:
    files = list_files(folder, endings) if folder.is_dir() else []
    matched, spare = match_by_name(files, stems)
    if spare:
        raise InputError(f"{spare[0]}: has no scan of the same name in images/")
    return matched


def match_by_name(files: list[Path], stems: list[str]) -> tuple[dict[str, Path], list[Path]]:
    """Each file under the stem of its scan, by the strictest rule that finds one; and the files that fit no scan."""
    rules = (str, _less_suffix, _less_derivation)
    scans: dict[tuple[object, str], list[str]] = {}
    for rule in rules:
        for stem in stems:
            scans.setdefault((rule, rule(stem)), []).append(stem)
    matched: dict[str, Path] = {}
    spare = []
    sidecars = {file.with_name(f"{stem_of(file)}.json") for file in files if file.suffix.lower() != ".json"}
    for file in (file for file in files if file not in sidecars):
        found = next((scans[key] for rule in rules if (key := (rule, rule(stem_of(file)))) in scans), [])
        if not found:
            spare.append(file)
        elif len(found) > 1:
            raise InputError(f"{file}: fits both {found[0]} and {found[1]}; give it the full name of its scan")
        elif (first := matched.setdefault(found[0], file)) != file:
            raise InputError(f"{file}: belongs to the same scan as {first.name}; keep one of them")
    return matched, spare


def read_label_names(folder: PathLike) -> dict[int, str]:
    """From a data set's `label_names.csv` or BIDS `dseg.tsv`, if it has one."""
    for path in (as_path(folder) / name for name in ("label_names.csv", "dseg.tsv")):
        if path.is_file():
            table = read_table(path, [LABEL_ID_COLUMNS, LABEL_NAME_COLUMNS])
            ids, names = table.index(*LABEL_ID_COLUMNS), table.index(*LABEL_NAME_COLUMNS)
            return {int(table.number(line, ids)): row[names].strip() for line, row in table.rows.items()}
    return {}
