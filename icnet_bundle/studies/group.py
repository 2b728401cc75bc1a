"""What `template` and `longitudinal` share: a batch whose template is first made from its own scans."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..datasets import ScanRecord
from ..datasets.sources import list_scans
from ..distributed import gathered, own_share, rank, wait_for_all
from ..errors import InputError
from ..geometry import Grid, Image
from ..io import atomic_file, check_output, read_image, read_json, write_image, write_json
from ..io.batches import MANIFEST, PAGE, SUMMARY, Manifest, is_batch
from ..io.files import PathLike, absolute, as_path, json_digest, reading, writing
from ..io.locks import locked
from ..io.results import REPORT
from ..preprocessing import Scan
from ..registration import Registrar
from ..wording import PASS_OVERWRITE
from .batch import with_masks
from .batch_job import BatchJob, cause_of, name_scans, together
from .outcome import Outcome, progress
from .recognition import twin_notes

TEMPLATE, TEMPLATE_MASK, WORK = "template.nii.gz", "template_mask.nii.gz", ".icnet-work"
OWN_FILES = (TEMPLATE, TEMPLATE_MASK, MANIFEST, SUMMARY, PAGE)


@dataclass(frozen=True)
class _Claim:
    """What a folder is being made from, and the files in it that are of that.

    `overwrite` outlasts a killed run, until the batch has taken on the new template.
    """

    key: str = ""
    files: Sequence[str] = ()
    overwrite: bool = False

    @classmethod
    def read(cls, path: Path) -> "_Claim":
        with reading(path):
            return cls(**read_json(path)) if path.exists() else cls()


class Group:
    """Scans, and the folder in which they become a batch onto their own template. Nothing is written before `held`.

    Attributes:
        keys: by path, a digest of each readable scan with its masks and the settings. It is set by `held`.
        unreadable: by path, why a scan has no key.
    """

    def __init__(
        self,
        inputs: PathLike | Sequence[PathLike],
        output: PathLike,
        registrar: Registrar,
        moving_mask: PathLike | None,
        moving_lesion: PathLike | None,
    ) -> None:
        self.folder, self.registrar = as_path(output), registrar
        inputs = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
        scans, self.notes = list_scans(inputs, outside=self.folder)
        if len(scans) < 2:
            raise InputError(f"{scans[0].image}: is the only scan, and at least two are needed")
        if any(scan.image.parent == absolute(self.folder) for scan in scans):
            raise InputError(f"{self.folder}: holds the scans, and the template would pass for one; choose another")
        if (self.folder / REPORT).exists():
            raise InputError(f"{self.folder}: holds the result of a single registration; choose another output")
        manifest = Manifest.read(self.folder) if is_batch(self.folder) else Manifest("", {})
        self.named = name_scans(scans, self.folder, manifest)
        self.scans, remarks = with_masks(scans, self.named, moving_mask, moving_lesion)
        self.notes += remarks
        self.inputs: list[object] = [*inputs, *(file for s in self.scans for file in (s.image, s.mask, s.lesion))]
        self.keys: dict[Path, str] = {}
        self.unreadable: dict[Path, str] = {}
        self._identities: dict[Path, dict[str, Any]] = {}
        self._claim = _Claim()

    @property
    def readable(self) -> list[ScanRecord]:
        """In an order that depends only on their content."""
        return sorted((scan for scan in self.scans if scan.image in self.keys), key=lambda scan: self.keys[scan.image])

    @contextmanager
    def held(self, settings: object, overwrite: bool, outputs: Sequence[str] = ()) -> Iterator[None]:
        """Joins `torchrun`'s other processes, and takes the folder for these scans and settings.

        `outputs` name the command's own files, beside the template and the batch. Those of other scans are removed.
        """
        names, path = [*OWN_FILES, *outputs], self.folder / WORK / "claim.json"
        files = [check_output(self.folder / name, self.inputs) for name in names]
        with together(), ExitStack() as stack:
            self._read_keys()
            stored = _Claim.read(path)
            fresh = _Claim(json_digest([sorted(self.keys.values()), settings]))
            earlier = stored if stored.key == fresh.key else fresh
            for file in () if overwrite else filter(os.path.lexists, files):
                if file.name not in earlier.files:
                    cause = "was made from other scans or settings" if file.name in stored.files else "already exists"
                    raise InputError(f"{file}: {cause}; {PASS_OVERWRITE} to replace it, or choose another output")
            self._claim = _Claim(fresh.key, sorted({*earlier.files, *names}), overwrite or earlier.overwrite)
            wait_for_all()
            if rank() == 0:
                with writing(self.folder):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    stack.enter_context(locked(self.folder / ".icnet-group-lock", wait=False))
                    for name in set(stored.files) - set(earlier.files) - set(OWN_FILES):
                        check_output(self.folder / Path(name).name, self.inputs).unlink(missing_ok=True)
                    for file in set(path.parent.glob("*.npz")) - set(path.parent.glob(f"{fresh.key}-*")):
                        file.unlink()
                    write_json(path, asdict(self._claim))
            wait_for_all()
            yield
            if rank() == 0:
                write_json(path, asdict(replace(self._claim, overwrite=False)))

    def _read_keys(self) -> None:
        def identity_of(scan: ScanRecord) -> dict[str, Any] | str:
            try:
                image = read_image(scan.image)
                return self.registrar.identity(image, image, None, scan.mask, moving_lesion=scan.lesion)
            except Exception as error:  # The batch will record it under the scan's name.
                return cause_of(error, scan.image)

        found = gathered([identity_of(scan) for scan in progress(own_share(self.scans), "scan", rank(), "reading")])
        for scan, one in zip(self.scans, found, strict=True):
            if isinstance(one, str):
                self.unreadable[scan.image] = one
            else:
                self._identities[scan.image], self.keys[scan.image] = one, json_digest(one)
        self.notes += twin_notes({str(path): one["moving"] for path, one in self._identities.items()})
        if len(self.keys) < 2:
            raise InputError(f"{next(iter(self.unreadable.values()))}; at least two readable scans are needed")

    def prepared(self, scan: ScanRecord) -> Scan:
        """As a registration would see it."""
        return self.registrar.prepared(scan.image, scan.mask, scan.lesion)

    def has(self, name: str) -> bool:
        """Whether this run or an earlier one has stored a step's arrays."""
        return self._path(name).exists()

    def store(self, name: str, **arrays: Any) -> None:
        with atomic_file(self._path(name)) as partial:
            np.savez(partial, **arrays)

    def load(self, name: str, *wanted: str) -> dict[str, np.ndarray]:
        """All of a step's arrays, or those that it has of the wanted ones."""
        with reading(self._path(name)), np.load(self._path(name)) as stored:
            return {key: stored[key] for key in stored if key in wanted or not wanted}

    def load_image(self, name: str, key: str = "values") -> Image:
        """One of a step's arrays, on the grid that its `affine` gives."""
        stored = self.load(name, key, "affine")
        return Image(torch.from_numpy(stored[key]), Grid(stored[key].shape[-3:], stored["affine"]), "the template")

    def _path(self, name: str) -> Path:
        return self.folder / WORK / f"{self._claim.key}-{name}.npz"

    def finish(self, template: Image, registrar: Registrar, is_new: bool = False) -> Outcome:
        """Writes the template, which is above zero exactly in its brain, and runs the batch onto it.

        A template that `is_new` replaces one that the same scans gave earlier, when some of them had failed.
        """
        files = [self.folder / TEMPLATE, self.folder / TEMPLATE_MASK]
        grid = replace(template.grid, space="template")
        if rank() == 0:
            write_image(files[0], Image(template.data, grid))
            write_image(files[1], Image(template.data > 0, grid))
        wait_for_all()
        overwrite = is_new or self._claim.overwrite
        outcome = BatchJob(self.folder, registrar, files[0], overwrite=overwrite, known=self._identities).run(
            self.scans
        )
        if not outcome.files:
            return outcome
        summary = f"Wrote {files[0]}\n{outcome.summary}"
        return replace(outcome, summary=summary, files=[*files, *outcome.files], notes=[*self.notes, *outcome.notes])
