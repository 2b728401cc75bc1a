"""Data set folders: `images/`, and optionally `labels/` and `landmarks/`, matched by file name."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from ..errors import InputError
from .files import PathLike, as_path, reading
from .images import IMAGE_ENDINGS
from .points import POINT_ENDINGS

BIDS_NAME = re.compile(r"(sub-[^_]+(?:_[^_-]+-[^_]+)*)_[A-Za-z][A-Za-z0-9]*")
COMMON_SUFFIX = re.compile(r"_(T1w|T2w|PDw|FLAIR|UNIT1|dseg|seg|mask|labels?|landmarks)$", re.IGNORECASE)
DERIVATIVE_ENTITY = re.compile(r"_(desc|atlas|seg|label)-[^_]+")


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


def _less_suffix(stem: str) -> str:
    bids = BIDS_NAME.fullmatch(stem)
    return bids[1] if bids else COMMON_SUFFIX.sub("", stem)


def _less_derivation(stem: str) -> str:
    return DERIVATIVE_ENTITY.sub("", _less_suffix(stem))


def _match(folder: Path, endings: tuple[str, ...], stems: list[str]) -> dict[str, Path]:
    """Each file of `folder` under the stem of its scan, by the strictest rule that finds one."""
    if not folder.is_dir():
        return {}
    rules = (str, _less_suffix, _less_derivation)
    scans: dict[tuple[object, str], list[str]] = {}
    for rule in rules:
        for stem in stems:
            scans.setdefault((rule, rule(stem)), []).append(stem)
    matched: dict[str, Path] = {}
    files = list_files(folder, endings)
    described = {stem_of(file) for file in files if file.suffix.lower() != ".json"}
    for file in files:
        if file.name == f"{stem_of(file)}.json" and stem_of(file) in described:
            continue  # A BIDS sidecar.
        found = next((scans[key] for rule in rules if (key := (rule, rule(stem_of(file)))) in scans), [])
        if not found:
            raise InputError(f"{file}: has no scan of the same name in images/")
        if len(found) > 1:
            raise InputError(f"{file}: fits both {found[0]} and {found[1]}; give it the full name of its scan")
        if (first := matched.setdefault(found[0], file)) != file:
            raise InputError(f"{file}: belongs to the same scan as {first.name}; keep one of them")
    return matched
