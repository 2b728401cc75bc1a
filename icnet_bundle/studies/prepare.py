"""The ICNet paper's preparation, from a data set of heads or brains to a training folder."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..datasets import ScanRecord, list_dataset
from ..datasets.folders import check_grids, digest
from ..datasets.naming import stem_of
from ..datasets.splits import DATA_LIST, TRAINING, split_of_folder
from ..errors import InputError
from ..geometry import Grid, Image, regrid
from ..io import (
    atomic_file,
    held_folder,
    read_grid,
    read_image,
    read_json,
    read_labels,
    read_points,
    write_affine,
    write_image,
    write_json,
    write_points,
)
from ..io.bundle import PACKAGE
from ..io.files import PathLike, as_path, reading, writing
from ..io.results import differences
from ..preprocessing import normalise
from ..preprocessing.intensity import zero_background
from ..registration import Registrar
from ..wording import PASS_OVERWRITE
from .outcome import Outcome, progress

FORMAT_VERSION = 1
RECORD, COPIES = "prepared.json", ".icnet-copies.json"
LEAST_SHOWN_SHARE = 0.9
FOLDERS = {"images": ".nii.gz", "labels": ".nii.gz", "landmarks": ".csv", "masks": ".nii.gz", "affines": ".mat"}
COPIED = ("participants.csv", "participants.tsv", "label_names.csv", "dseg.tsv")
TEMPLATE_MASK = PACKAGE / "templates" / "colin27_mask.nii.gz"
# The paper's 144 x 192 x 160 voxels, around the brain on Colin27's own 1 mm grid.
BOX_START, BOX_STOP = (18, 13, 0), (162, 205, 160)


@dataclass(frozen=True, eq=False)
class Prepared:
    """A scan on the paper's grid.

    `affine` takes that grid's world to the scan's, `mask` is what was kept, and `doubts` are the registration's.
    """

    image: Image
    mask: Image
    affine: np.ndarray
    doubts: list[str]

    def carry_labels(self, labels: Image) -> Image:
        """The scan's labels on the same grid, less those of what was removed."""
        grid = self.mask.grid
        return Image(regrid(labels, grid.moved(self.affine), nearest=True) * self.mask.data, grid)


def paper_grid() -> Grid:
    return read_grid("colin27").cropped(BOX_START, BOX_STOP)


def prepare_scan(image: Image, registrar: Registrar) -> Prepared:
    """Removes skull and cerebellum, aligns to Colin27 by an affine, matches its histogram and z-scores."""
    result = registrar(read_image("colin27"), image)
    if not result.moving.has_brain:
        raise InputError(
            f"{image.name}: no whole brain was found in it, and only scans of a whole human brain can be prepared"
        )
    grid = paper_grid()
    in_scan = grid.moved(result.affine)
    signal = Image(zero_background(image.data), image.grid)
    mask = regrid(result.inverse.to("cpu").pull(read_image(TEMPLATE_MASK)), in_scan) > 0.5
    doubts = list(result.report["reasons"])
    if confidence := result.moving.confidence:
        known = regrid(confidence, in_scan, extend=True)
        if lesion := result.moving.lesion:
            known += regrid(lesion, in_scan)
        mask &= known.cpu() > 0.5
        if (share := int(mask.sum()) / int((read_image(TEMPLATE_MASK).data > 0.5).sum())) < LEAST_SHOWN_SHARE:
            doubts.append(f"it shows only {share:.0%} of the cerebrum")
    values = normalise(regrid(signal, in_scan, average=True) * mask, "colin27")
    return Prepared(Image(values, grid), Image(mask, grid), result.affine, doubts)


def prepare(inputs: PathLike, output: PathLike, overwrite: bool = False) -> Outcome:
    """Prepares every scan of a data set folder, with its labels and landmarks. A run that was stopped resumes.

    Beside `images/`, `labels/` and `landmarks/`, the output holds `masks/` and `affines/`. A scan that is refused
    is named in the outcome, and the others go on.
    """
    inputs, output = as_path(inputs), as_path(output)
    scans = {stem_of(scan.image): scan for scan in list_dataset(inputs)}
    for scan in scans.values():
        check_grids(scan)
        if scan.landmarks is not None:
            read_points(scan.landmarks)
    sources = {name: [digest(path) for path in (one.image, one.labels, one.landmarks)] for name, one in scans.items()}
    registrar, template, failures = Registrar(preset="fast"), read_image("colin27"), []
    identity = registrar.identity(template, template)
    _check_apart(output, inputs, list(scans.values()))
    tables = _tables(inputs, scans)
    with held_folder(output):
        finished = _claim(output, identity, sources, overwrite)
        _copy_tables(output, tables, overwrite)
        before = len(finished)
        for name in progress([name for name in scans if name not in finished], "scan"):
            _record(output, identity, finished, started=name)
            try:
                finished[name] = {"source": sources[name], "doubts": _write_scan(scans[name], name, output, registrar)}
            except InputError as error:
                failures.append(str(error))
                _remove(output, name)
        _record(output, identity, finished)
    doubts = [f"{scans[name].image}: {doubt}" for name, scan in finished.items() for doubt in scan["doubts"]]
    summary = f"Prepared {len(finished)} of {len(scans)} scans" + f" ({before} earlier)" * bool(before)
    return Outcome(summary, [output], "failed" if failures else "suspect" if doubts else "ok", failures + doubts)


def _paths(output: Path, name: str) -> dict[str, Path]:
    return {folder: output / folder / f"{name}{ending}" for folder, ending in FOLDERS.items()}


def _remove(output: Path, name: str) -> None:
    with writing(output):
        for path in _paths(output, Path(name).name).values():
            path.unlink(missing_ok=True)


def _record(output: Path, identity: dict[str, Any], finished: dict[str, Any], started: str | None = None) -> None:
    record = {"format_version": FORMAT_VERSION, "identity": identity, "finished": finished, "started": started}
    write_json(output / RECORD, record)


def _check_apart(output: Path, inputs: Path, scans: list[ScanRecord]) -> None:
    paths = [inputs / "images", *(path for scan in scans for path in (scan.image, scan.labels, scan.landmarks) if path)]
    if any(path.resolve().is_relative_to((output / name).resolve()) for path in paths for name in FOLDERS):
        raise InputError(f"{output}: holds the inputs, which would be overwritten; choose another output")


def _claim(output: Path, identity: dict[str, Any], sources: dict[str, Any], overwrite: bool) -> dict[str, Any]:
    """The scans that are finished already, once the folder holds nothing from other sources or another pipeline."""
    stored = read_json(output / RECORD) if (output / RECORD).exists() else None
    finished = {}
    if isinstance(stored, dict) and stored.get("format_version") == FORMAT_VERSION:
        changes = differences(stored.get("identity", {}), identity)
        stale = [name for name, scan in stored["finished"].items() if changes or scan["source"] != sources.get(name)]
        if stale and not overwrite:
            cause = (
                "by another version of the pipeline"
                if changes
                else f"from other inputs (the files of {stale[0]} have changed or are gone)"
            )
            raise InputError(f"{output}: was prepared {cause}; {PASS_OVERWRITE} to prepare those scans again")
        for name in filter(None, [*stale, stored["started"]]):
            _remove(output, name)
        finished = {name: scan for name, scan in stored["finished"].items() if _paths(output, name)["images"].exists()}
    elif taken := [name for name in (*FOLDERS, *COPIED, DATA_LIST, RECORD) if (output / name).exists()]:
        # Even --overwrite removes only what this command made: these could be someone's only scans.
        raise InputError(
            f"{output}: already holds {taken[0]}, "
            "which this release of icnet prepare did not write and will not replace; choose another output"
        )
    _record(output, identity, finished)
    return finished


def _tables(inputs: Path, scans: dict[str, ScanRecord]) -> dict[str, bytes]:
    """What goes beside the prepared scans. A data list that holds the split is made anew, with their paths."""
    with reading(inputs):
        tables = {name: (inputs / name).read_bytes() for name in COPIED if (inputs / name).is_file()}
    split = split_of_folder(inputs, list(scans.values())) if (inputs / DATA_LIST).is_file() else {}
    if set(split.values()) - {TRAINING}:
        parts: dict[str, list[dict[str, str]]] = {}
        for name, scan in scans.items():
            labels = {"label": f"labels/{name}.nii.gz"} if scan.labels else {}
            parts.setdefault(split[scan.person], []).append({"image": f"images/{name}.nii.gz", **labels})
        tables[DATA_LIST] = json.dumps(parts, indent=2).encode()
    return tables


def _copy_tables(output: Path, tables: dict[str, bytes], overwrite: bool) -> None:
    """A copy follows its source. One that the user has edited or added stays, until its source changes."""
    copied = read_json(output / COPIES) if (output / COPIES).exists() else {}
    wanted = {name: hashlib.sha256(content).hexdigest()[:16] for name, content in tables.items()}
    for name in (*COPIED, DATA_LIST):
        path = output / name
        present = digest(path) if path.exists() else None
        if present not in (None, copied.get(name), wanted.get(name)):
            if wanted.get(name) in (None, copied.get(name)):
                continue
            if not overwrite:
                raise InputError(f"{path}: differs from that of the inputs; {PASS_OVERWRITE} to replace it")
        if name in tables:
            with atomic_file(path) as partial:
                partial.write_bytes(tables[name])
        else:
            with writing(path):
                path.unlink(missing_ok=True)
    write_json(output / COPIES, wanted)


def _write_scan(scan: ScanRecord, name: str, output: Path, registrar: Registrar) -> list[str]:
    prepared, paths = prepare_scan(read_image(scan.image), registrar), _paths(output, name)
    write_image(paths["images"], prepared.image)
    write_image(paths["masks"], prepared.mask)
    write_affine(paths["affines"], prepared.affine)
    if scan.labels is not None:
        write_image(paths["labels"], prepared.carry_labels(read_labels(scan.labels)))
    if scan.landmarks is not None:
        points, back = read_points(scan.landmarks), np.linalg.inv(prepared.affine)
        write_points(paths["landmarks"], points.at(points.positions @ back[:3, :3].T + back[:3, 3]))
    return prepared.doubts
