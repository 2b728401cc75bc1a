"""The `bids` command: a BIDS App that registers a data set's T1 scans to a template."""

import glob
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..datasets import ScanRecord
from ..datasets.bids import is_bids, list_t1, with_lesions_beside
from ..datasets.derivatives import BATCHES, Derivatives, Space, check_derivatives_folder, check_raw_name, describe
from ..datasets.naming import stem_of
from ..errors import InputError
from ..io import write_table
from ..io.batches import PAGE, Manifest, Record, is_batch, turn
from ..io.files import PathLike, absolute, as_path, reading
from ..options import one_of
from ..registration import Model, Registrar
from ..reports.overview import MEASURES, tally, write_overview
from ..wording import counted
from .bids_job import BidsJob
from .outcome import Outcome, worst_status
from .recognition import changed_notes

GROUP_MEASURES = [name for name in MEASURES if name != "seconds"]


def bids(
    bids_dir: PathLike,
    output_dir: PathLike,
    analysis_level: str,
    *,
    participant_label: str | Sequence[str] | None = None,
    template: PathLike = "MNI152NLin2009cAsym",
    preset: str = "default",
    smoothness: float = 1.0,
    model: str | Path | Model = "default",
    device: str | None = None,
    overwrite: bool = False,
) -> Outcome:
    """Registers every visit's and every run's T1 scan, and writes BIDS Derivatives under sMRIPrep's names.

    As in `batch`, a scan that fails stops no other, a second call does only what is missing or has changed, and any
    number of calls may write into one output at the same time.

    Args:
        analysis_level: `participant` registers. `group` only writes a table of how each scan of the data set went.
        participant_label: with or without `sub-`. By default, everyone.
        template: a template's name, or a file named like `tpl-NAME_T1w.nii.gz`.
        overwrite: replaces results of other settings.
    """
    one_of("the analysis level", analysis_level, "participant", "group")
    root, output, space = absolute(as_path(bids_dir)), absolute(as_path(output_dir)), Space.of(template)
    selection = _select(root, [participant_label] if isinstance(participant_label, str) else participant_label)
    check_derivatives_folder(output, root)
    if analysis_level == "group":
        return _group(root, output, space, selection)
    registrar = Registrar(preset, "deformable", model, device, smoothness=smoothness)
    return _participants(BidsJob(root, output, template, registrar, overwrite), selection)


@dataclass
class _Selection:
    """The chosen participants' scans under their files' names as ids, and why some can't be used."""

    scans: list[ScanRecord] = field(default_factory=list)
    refused: dict[Path, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def usable(self) -> list[ScanRecord]:
        return [scan for scan in self.scans if scan.image not in self.refused]


def _select(root: Path, labels: Sequence[str] | None) -> _Selection:
    if not root.is_dir():
        raise InputError(f"{root}: no such folder")
    people = list(dict.fromkeys(f"sub-{label.removeprefix('sub-')}" for label in labels or ()))
    images, selection = [], _Selection()
    with reading(root):
        if not is_bids(root):
            raise InputError(f"{root}: is not the root of a BIDS data set; it has no sub-*/anat or sub-*/ses-*/anat")
        if unknown := sorted(set(people) - {path.name for path in root.iterdir()}):
            raise InputError(f"{root}: has no participant {', '.join(unknown)}")
        for pattern in list(map(glob.escape, people)) or ["sub-*"]:
            found, notes = list_t1(root, pattern)
            images += found
            selection.notes += notes
    if not images:
        raise InputError("; ".join(selection.notes))
    uses = Counter((image.parent, stem_of(image)) for image in images)
    for image in sorted(images):
        person, visit = image.relative_to(root).parts[:2]
        scan = ScanRecord(stem_of(image), person, image, visit=visit if visit.startswith("ses-") else "")
        try:
            check_raw_name(root, image)
            if uses[image.parent, scan.id] > 1:
                raise InputError(f"{image}: is there both as .nii and as .nii.gz; keep one of them")
            (scan,), notes = with_lesions_beside([scan])
            selection.notes += notes
        except InputError as error:
            selection.refused[image] = str(error)
        selection.scans.append(scan)
    return selection


def _participants(job: BidsJob, selection: _Selection) -> Outcome:
    # A batch would keep both scans under two ids, but their derivatives would have the same names.
    for scan, named in zip(selection.usable, job.name(selection.usable), strict=True):
        if named.id != scan.id:
            selection.refused[scan.image] = (
                f"{scan.image}: {job.folder / scan.id} belongs to another scan of this name; choose another output, "
                "or delete that folder to replace the other scan's derivatives"
            )
    if not selection.usable:
        return Outcome("No scan can be registered", [], "failed", list(selection.refused.values()), selection.notes)
    describe(job.output, job.root)
    outcome = job.run(selection.usable)
    if not outcome.files:  # Under torchrun, the first process speaks for all.
        return outcome
    left_out = f"Left out: {len(selection.refused)} of the scans\n" * bool(selection.refused)
    return Outcome(
        f"Derivatives in {job.space.label}: {job.output}\n{left_out}{outcome.summary}",
        [job.output, *outcome.files],
        "failed" if selection.refused else outcome.status,
        [*selection.refused.values(), *outcome.reasons],
        [*selection.notes, *outcome.notes],
    )


def _changes(scan: ScanRecord, record: Record, folder: Path) -> list[str]:
    """How the raw files differ from those that a scan's result was made from."""
    if bool(scan.lesion) != bool(record.identity.get("moving_lesion")):
        return [f"its lesion file was {'added' if scan.lesion else 'removed'} since; run the participant level"]
    return changed_notes(scan.image, folder / scan.id)


def _group(root: Path, output: Path, space: Space, selection: _Selection) -> Outcome:
    folder, table = output / BATCHES / space.label, output / f"group_space-{space.label}_T1w.tsv"
    if not is_batch(folder):
        raise InputError(
            f"{output}: holds no registrations to {space.label}; run the participant level first, and give both "
            "levels the same --template"
        )
    with turn(folder):
        stored = {record.id: record for record in write_overview(folder, Manifest.read(folder))}
    records, rows = [], []
    for scan in selection.scans:
        path, record = scan.image.relative_to(root), stored.get(scan.id, Record(scan.id))
        if scan.image in selection.refused:
            record = Record(scan.id, "failed", [selection.refused[scan.image]])
        elif record.identity and not Derivatives(output, path, space).are_of(record.identity):
            record = Record(scan.id)
        elif record.identity and (changes := _changes(scan, record, folder)):
            record = Record(scan.id, "outdated", changes)
        if record.status == "pending":
            record = replace(record, reasons=[f"its {space.entities} files are missing; run the participant level"])
        cells = [scan.person, scan.visit, path.as_posix(), record.status, *map(record.measures.get, GROUP_MEASURES)]
        cells += [Path(record.lesion).name, "; ".join(record.reasons)]
        rows.append(["n/a" if cell in (None, "") else cell for cell in cells])
        records.append(record)
    header = ["participant_id", "session_id", "filename", "status", *GROUP_MEASURES, "lesion", "reasons"]
    write_table(table, header, rows)
    people = len({scan.person for scan in selection.scans})
    return Outcome(
        f"{counted(len(records), 'scan')} of {counted(people, 'participant')}: {tally(records)}\n"
        f"Wrote {table}\nLook at {folder / PAGE}",
        [table, folder / PAGE],
        worst_status(record.status for record in records),
        [f"{one.id}: {one.status}: {'; '.join(one.reasons)}" for one in records if one.status != "ok"],
        selection.notes,
    )
