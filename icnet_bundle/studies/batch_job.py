"""The engine of a batch: one job's scans, into a folder that other jobs may share."""

import gc
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from torch import distributed

from ..datasets import ScanRecord
from ..datasets.ids import Fingerprint, assign_ids
from ..distributed import leave_processes, own_share, rank, wait_for_all
from ..errors import InputError
from ..io import RESULT_FILES, ImageSource, check_result_folder, held_folder, read_image, read_report
from ..io.batches import MANIFEST, PAGE, SUMMARY, Manifest, Record, batch_differences, is_batch, turn
from ..io.files import check_writable, one_line
from ..io.locks import BusyError
from ..io.results import REPORT, holds_result, stored_identity
from ..registration import Registrar
from ..registration.inputs import fingerprint
from ..reports.overview import measures_of, tally, write_overview
from ..reports.thumbnails import Thumbnails
from ..wording import PASS_OVERWRITE, counted
from .outcome import Outcome, progress, worst_status

SECONDS_BETWEEN_OVERVIEWS = 60
# A process that finds its share done already waits for the others' whole share.
LONGEST_WAIT = timedelta(days=14)


class BatchJob:
    """Registers scans to `fixed`, each into `folder/<id>/`. Nothing is written before `run`.

    Args:
        overwrite: lets the batch change its template or settings, and a scan drop its mask or lesion.
        known: by path, an identity with that scan as the moving one. Such a scan is read only to be registered.
    """

    def __init__(
        self,
        folder: Path,
        registrar: Registrar,
        fixed: ImageSource,
        fixed_mask: ImageSource | None = None,
        fixed_lesion: ImageSource | None = None,
        overwrite: bool = False,
        known: Mapping[Path, dict[str, Any]] | None = None,
    ) -> None:
        check_writable(folder, folder)
        if (folder / REPORT).exists():
            raise InputError(f"{folder}: holds the result of a single registration; choose another output")
        for name in (SUMMARY, PAGE):
            # In this order, since a job that starts the batch meanwhile writes its manifest first.
            if os.path.lexists(folder / name) and not is_batch(folder) and not overwrite:
                raise InputError(f"{folder / name}: already exists; {PASS_OVERWRITE} to replace it")
        self.folder, self.registrar, self.overwrite = folder, registrar, overwrite
        self.fixed, self.fixed_mask, self.fixed_lesion = fixed, fixed_mask, fixed_lesion
        self.template = read_image(fixed)
        self.identity = registrar.identity(self.template, self.template, fixed_mask, fixed_lesion=fixed_lesion)
        self._content, self._known = cache(_content), known or {}

    def name(self, scans: Sequence[ScanRecord]) -> list[ScanRecord]:
        """The scans under the ids that they would get now. Another job may take one first."""
        return name_scans(scans, self.folder, self._manifest(), self._content)

    def run(self, scans: Sequence[ScanRecord]) -> Outcome:
        """Does what is missing or has changed, for scans with absolute paths. A scan that fails stops no other.

        The status is that of these scans, and the overviews are of the whole batch. Under `torchrun` the processes
        share the scans, and all but the first return an outcome without files.
        """
        with together():
            scans, busy, overview_due = self._admit(scans), [], 0.0
            for scan in progress(own_share(scans), "scan", rank()):
                if rank() == 0 and time.monotonic() >= overview_due:
                    with turn(self.folder):
                        write_overview(self.folder, self._still_ours(scans))
                    overview_due = time.monotonic() + SECONDS_BETWEEN_OVERVIEWS
                try:
                    self._attempt(scan, wait=False)
                except BusyError:  # Another job has this scan too. It may yet be killed.
                    busy.append(scan)
            for scan in busy:
                self._attempt(scan, wait=True)
            wait_for_all()
            return self._outcome(scans) if rank() == 0 else Outcome("")

    def _manifest(self) -> Manifest:
        """The batch as it stands, with this job's template and settings."""
        if not is_batch(self.folder):
            return Manifest(self.template.name, self.identity)
        stored = Manifest.read(self.folder)
        if (changes := batch_differences(stored.identity, self.identity)) and not self.overwrite:
            raise InputError(
                f"{self.folder}: holds a batch that differs from this run in {changes}. One study must not mix them: "
                f"{PASS_OVERWRITE} with all its scans to register them again, or choose another output"
            )
        return replace(stored, template=self.template.name, identity=self.identity)

    def _admit(self, scans: Sequence[ScanRecord]) -> list[ScanRecord]:
        with turn(self.folder):
            manifest = self._manifest()
            named = name_scans(scans, self.folder, manifest, self._content)
            for scan in () if self.overwrite else named:
                stored = stored_identity(self.folder / scan.id)
                for role in ("mask", "lesion"):
                    if stored.get(f"moving_{role}") and getattr(scan, role) is None:
                        raise InputError(
                            f"{self.folder / scan.id}: was registered with a {role}; give it again, or {PASS_OVERWRITE}"
                        )
            manifest.admit(self.folder, {scan.id: str(scan.image) for scan in named})
        return named

    def _attempt(self, scan: ScanRecord, wait: bool) -> None:
        try:
            with held_folder(self.folder / scan.id, wait):
                self._update(scan)
        except (BusyError, _SupersededError):
            raise
        except Exception as error:  # Whatever one scan does, the others go on.
            self._store(scan, Record(scan.id, "failed", [cause_of(error, scan.image)]))
        gc.collect(1)  # The collector counts objects, not bytes, and one cycle can hold whole volumes.

    def _update(self, scan: ScanRecord) -> None:
        output, known = self.folder / scan.id, self._known.get(scan.image, {})
        pair = self.template, scan.image if known else read_image(scan.image)
        masks = self.fixed_mask, scan.mask
        lesions: dict[str, Any] = {"fixed_lesion": self.fixed_lesion, "moving_lesion": scan.lesion}
        moving = {role: part for role, part in known.items() if role.startswith("moving")}
        identity, notes = self.identity | moving if known else self.registrar.identity(*pair, *masks, **lesions), []
        check_result_folder(output, identity, True, [self.fixed, scan.image, *masks, *lesions.values()])
        if not holds_result(output, identity) or not all((output / file).exists() for file in RESULT_FILES):
            if stored_identity(output).get("moving", identity["moving"]) != identity["moving"]:
                notes.append(f"{scan.image}: is not the image that {output} was made from; that result was replaced")
            self._store(scan, Record(scan.id))
            warped = self.registrar.run(*pair, output, *masks, overwrite=True, **lesions).warped
        elif not Record.read(self.folder, Manifest(self.template.name, self.identity), scan.id).identity:
            warped = read_image(output / "warped.nii.gz")
        else:
            return
        report = read_report(output)
        findings = report["status"], report["reasons"], [*notes, *report["notes"]], measures_of(report)
        files = str(scan.mask or ""), str(scan.lesion or "")
        self._store(scan, Record(scan.id, *findings, self._thumbnails(warped), report["identity"], *files))

    @cached_property
    def _thumbnails(self) -> Thumbnails:
        return Thumbnails(self.template)

    def _store(self, scan: ScanRecord, record: Record) -> None:
        with turn(self.folder):
            record.write(self.folder, self._still_ours([scan]))

    def _still_ours(self, scans: Sequence[ScanRecord]) -> Manifest:
        """The stored manifest, unless a later job has changed the settings or given these scans' ids away."""
        manifest = Manifest.read(self.folder)
        taken = (f"the scan of {s.id}" for s in scans if manifest.sources.get(s.id) != str(s.image))
        if changes := batch_differences(self.identity, manifest.identity) or next(taken, ""):
            raise _SupersededError(f"{self.folder / MANIFEST}: another job has changed {changes}, so this one stops")
        return manifest

    def _outcome(self, scans: Sequence[ScanRecord]) -> Outcome:
        ids = {scan.id for scan in scans}
        with turn(self.folder):
            manifest = self._still_ours(scans)
            records = write_overview(self.folder, manifest)
        own, others = ([record for record in records if (record.id in ids) == is_own] for is_own in (True, False))
        reasons = [
            f"{one.id}: {one.status}: {'; '.join(one.reasons) or 'do all processes see the same output folder?'}"
            for one in own
            if one.status != "ok"
        ]
        notes = list(dict.fromkeys(note for record in own for note in record.notes)) + manifest.notes(self.folder)
        if others:
            notes.append(
                f"{self.folder}: the overviews also cover {counted(len(others), 'scan')} of other runs "
                f"({tally(others)}), such as {others[0].id}; to take one out of the batch, delete its folder"
            )
        summary = f"{counted(len(own), 'scan')}: {tally(own)}\nLook at {self.folder / PAGE}"
        files = [self.folder / SUMMARY, self.folder / PAGE]
        return Outcome(summary, files, worst_status(record.status for record in own), reasons, notes)


class _SupersededError(InputError):
    """Going on would put this job's results over those of a later one."""


@contextmanager
def together() -> Iterator[None]:
    """Joins `torchrun`'s other processes, and leaves with them: it stops them all when one exits with an error."""
    joins = distributed.is_torchelastic_launched() and not distributed.is_initialized()
    if joins:
        distributed.init_process_group("gloo", timeout=LONGEST_WAIT)
    yield
    if joins:
        leave_processes()


def _content(scan: Path) -> str | None:
    """None for a scan that cannot be read. It fails later, under its own name."""
    try:
        return fingerprint(read_image(scan))
    except InputError:
        return None


def name_scans(
    scans: Sequence[ScanRecord], folder: Path, manifest: Manifest, content: Fingerprint = _content
) -> list[ScanRecord]:
    """The scans under the ids that they would get in a batch."""
    # Where a scan has had several ids, the last counts, and that must be the one in use.
    earlier = {name: manifest.sources[name] for name in [*manifest.sources.keys() - manifest.scans, *manifest.scans]}
    return assign_ids(scans, folder, earlier, content)


def cause_of(error: Exception, scan: object) -> str:
    """One line on why a scan failed."""
    return str(error) if isinstance(error, InputError) else f"{scan}: {type(error).__name__}: {one_line(error)}"
