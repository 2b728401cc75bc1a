"""A data set's scans, split by person."""

import logging
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from monai.data import load_decathlon_datalist

from ..errors import InputError
from ..io import Case, list_dataset, read_json
from ..io.bundle import find_template
from ..io.datasets import check_grids, digest
from ..io.files import PathLike, reading
from ..io.matching import stem_of
from ..io.tables import parse_table, read_text
from .config import path_setting, whole_number

TRAINING, VALIDATION, TEST = SPLITS = ("training", "validation", "test")
SPLIT_NAMES = {"train": TRAINING, "val": VALIDATION, "valid": VALIDATION, "testing": TEST} | {s: s for s in SPLITS}
ID_COLUMNS = ("participant_id", "id", "subject_id", "subject")
VALIDATION_SHARE = 0.1
TEMPLATE_ID = "(template)"

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Cohort:
    """`cases`, with each person's part of the `split`. With a `template`, that is the fixed image of every pair."""

    source: Path
    cases: list[Case]
    split: dict[str, str]
    template: Case | None = None

    def part(self, name: str) -> list[Case]:
        return [case for case in self.cases if self.split.get(case.person) == name]

    def training(self) -> list[Case]:
        """The training scans, if there are enough for a pair."""
        if (count := len(self.part(TRAINING))) < (1 if self.template else 2):
            raise InputError(f"{self.source}: has {count} scan{'s' * (count != 1)} to train on, but a pair takes two")
        return self.part(TRAINING)

    @cached_property
    def digests(self) -> dict[str, str]:
        """A hash of each case's image and labels, by id."""
        cases = [*self.cases, *filter(None, [self.template])]
        return {case.id: f"{digest(case.image)}-{digest(case.labels)}" for case in cases}

    def pairs(self, cases: list[Case]) -> list[tuple[Case, Case]]:
        """Fixed and moving scans for scoring `cases`: each is fixed, and the next of another person is moving.

        If they are all one person's, the partner comes from the rest of the cohort.
        """
        if self.template is not None:
            return [(self.template, case) for case in cases]
        pairs = []
        for index, fixed in enumerate(cases):
            others = cases[index + 1 :] + cases[:index] + self.cases
            partner = next((other for other in others if other.person != fixed.person), None)
            if (partner := partner or next((other for other in others if other != fixed), None)) is None:
                raise InputError(f"{self.source}: has 1 scan, but a pair takes two")
            pairs.append((fixed, partner))
        return pairs

    def validation_pairs(self, limit: int) -> list[tuple[Case, Case]]:
        if not self.part(VALIDATION):
            logger.warning("Nobody is held out for validation, so the best epoch is chosen on training scans.")
        return self.pairs(self.part(VALIDATION) or self.training())[: whole_number("validation_pairs", limit)]


def load_cohort(
    dataset_dir: PathLike,
    seed: int = 0,
    test_last: int = 0,
    template: PathLike | None = None,
    template_labels: PathLike | None = None,
) -> Cohort:
    """Reads a data set folder or a Decathlon data list, checks its headers, and splits it by person.

    The split is the one in `participants.csv` or in the list. Where that holds nobody out for validation, a tenth
    of the training people are drawn with `seed`.

    Args:
        test_last: keep this many people, the last by name, for the test.
        template: `mni152`, `colin27` or an image, to be the fixed image of every pair.
    """
    source = path_setting("dataset_dir", dataset_dir)
    if not (source / "images").is_dir() and (source / "dataset.json").is_file():
        source = source / "dataset.json"
    if source.is_file():
        cases, split = _read_data_list(source)
    else:
        cases = list_dataset(source)
        split = _read_participants(source, cases)
    fixed = _template_case(template, template_labels)
    for case in [*cases, *filter(None, [fixed])]:
        check_grids(case)
    if whole_number("test_last", test_last, least=0):
        split |= dict.fromkeys(sorted(split)[-test_last:], TEST)
    return Cohort(source, cases, _with_validation(split, seed), fixed)


def _template_case(template: PathLike | None, labels: PathLike | None) -> Case | None:
    if template is None:
        if labels is not None:
            raise InputError("--template_labels: needs --template")
        return None
    path, _ = find_template(template) or (path_setting("template", template), None)
    return Case(
        TEMPLATE_ID,
        TEMPLATE_ID,
        path.resolve(),
        None if labels is None else path_setting("template_labels", labels).resolve(),
    )


def _with_validation(split: dict[str, str], seed: int) -> dict[str, str]:
    people = sorted(person for person, part in split.items() if part == TRAINING)
    if VALIDATION in split.values() or len(people) < 3:
        return split
    count = min(max(2, round(VALIDATION_SHARE * len(people))), len(people) // 2)
    drawn = np.random.default_rng(whole_number("seed", seed, least=0)).permutation(len(people))[:count]
    return split | {people[index]: VALIDATION for index in drawn}


def _assign(split: dict[str, str], person: str, part: str, source: Path) -> None:
    if split.setdefault(person, part) != part:
        raise InputError(f"{source}: puts {person} in both {split[person]} and {part}; a person belongs to one")


def _read_participants(folder: Path, cases: list[Case]) -> dict[str, str]:
    path = next((path for ending in ("csv", "tsv") if (path := folder / f"participants.{ending}").is_file()), None)
    table = None if path is None else parse_table(read_text(path), str(path), [["split"]])
    if path is None or table is None or (column := table.find("split")) is None:
        return {case.person: TRAINING for case in cases}
    if (names := table.find(*ID_COLUMNS)) is None:
        raise InputError(f"{path}: has a column split, but no column id")
    people = {name: case.person for case in cases for name in (case.id, case.person)}
    split: dict[str, str] = {}
    for line, row in table.rows.items():
        if (person := people.get(row[names].strip())) is None:
            continue
        if (part := SPLIT_NAMES.get(row[column].strip().lower())) is None:
            raise InputError(f"{path}: line {line}: the split is {row[column]!r}; give {', '.join(SPLITS)}")
        _assign(split, person, part, path)
    if missing := [case.person for case in cases if case.person not in split]:
        raise InputError(f"{path}: has no row for {missing[0]}")
    return split


def _read_data_list(path: Path) -> tuple[list[Case], dict[str, str]]:
    content = read_json(path)
    if not isinstance(content, dict) or TRAINING not in content:
        raise InputError(f"{path}: is not a Decathlon data list, since it has no training entries")
    with reading(path):
        parts = {part: load_decathlon_datalist(path, data_list_key=part) for part in SPLITS if part in content}
        entries = [(part, Path(entry["image"]), entry.get("label")) for part in parts for entry in parts[part]]
    if any(labels for *_, labels in entries):
        # The Decathlon's own test scans come without labels, so they cannot be scored.
        entries = [(part, image, labels) for part, image, labels in entries if labels or part != TEST]
    uses = Counter(stem_of(image) for _, image, _ in entries)
    cases: dict[str, Case] = {}
    split: dict[str, str] = {}
    for part, image, labels in entries:
        name = stem_of(image) if uses[stem_of(image)] == 1 else f"{image.parent.name}_{stem_of(image)}"
        case = Case(name, name.split("_")[0] if name.startswith("sub-") else name, image, labels and Path(labels))
        if cases.setdefault(name, case) != case:
            raise InputError(f"{path}: two scans are called {name}")
        _assign(split, case.person, part, path)
    return [cases[name] for name in sorted(cases)], split
