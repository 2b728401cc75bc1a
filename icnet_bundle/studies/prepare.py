"""The ICNet paper's preparation, from a data set of heads or brains to a training folder."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError
from ..geometry import Grid, Image, resample
from ..io import (
    Case,
    atomic_file,
    list_dataset,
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
from ..io.datasets import check_grids, digest, stem_of
from ..io.files import PathLike, as_path, check_writable, writing
from ..registration import Registrar, normalise
from ..registration.intensity import zero_background
from .outcome import Outcome, progress

FORMAT_VERSION = 1
RECORD = "prepared.json"
FOLDERS = ("images", "labels", "landmarks", "masks", "affines")
COPIED = ("participants.csv", "participants.tsv")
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
        return Image(resample(labels, grid.moved(self.affine), nearest=True) * self.mask.data, grid)


def paper_grid() -> Grid:
    return read_grid("colin27").cropped(BOX_START, BOX_STOP)


def prepare_scan(image: Image, registrar: Registrar) -> Prepared:
    """Removes skull and cerebellum, aligns to Colin27 by an affine, matches its histogram and z-scores."""
    result = registrar(read_image("colin27"), image)
    if not result.moving.has_brain:
        raise InputError(f"{image.name}: no whole brain was found in it")
    grid = paper_grid()
    in_scan = grid.moved(result.affine)
    signal = Image(zero_background(image.data), image.grid)
    mask = resample(result.inverse.to("cpu").pull(read_image(TEMPLATE_MASK)), in_scan) > 0.5
    values = normalise(resample(signal, in_scan, average=True) * mask, "colin27")
    return Prepared(Image(values, grid), Image(mask, grid), result.affine, list(result.report["reasons"]))


def prepare(inputs: PathLike, output: PathLike, overwrite: bool = False) -> Outcome:
    """Prepares every scan of a data set folder, with its labels and landmarks. A run that was stopped resumes.

    Beside `images/`, `labels/` and `landmarks/`, the output holds `masks/` and `affines/`.
    """
    inputs, output = as_path(inputs), as_path(output)
    cases = {stem_of(case.image): case for case in list_dataset(inputs)}
    for case in cases.values():
        check_grids(case)
        if case.landmarks is not None:
            read_points(case.landmarks)
    sources = {name: [digest(path) for path in (c.image, c.labels, c.landmarks)] for name, c in cases.items()}
    record = _claim(output, inputs, list(cases.values()), sources, overwrite)
    for name in COPIED:
        if (inputs / name).is_file():
            with atomic_file(output / name) as partial:
                shutil.copyfile(inputs / name, partial)
    registrar = Registrar(preset="fast")
    left = [name for name in cases if name not in record["doubts"] or not _image_path(output, name).exists()]
    for name in progress(left, "scan"):
        record["doubts"][name] = _prepare_case(cases[name], name, output, registrar)
        write_json(output / RECORD, record)
    reasons = [f"{cases[name].image}: {doubt}" for name, doubts in record["doubts"].items() for doubt in doubts]
    summary = f"Prepared {len(left)} of {len(cases)} scans; the other {len(cases) - len(left)} were there already"
    summary = f"Prepared {len(cases)} scans" if len(left) == len(cases) else summary
    return Outcome(summary, [output], "suspect" if reasons else "ok", reasons)


def _image_path(output: Path, name: str) -> Path:
    return output / "images" / f"{name}.nii.gz"


def _claim(output: Path, inputs: Path, cases: list[Case], sources: dict[str, Any], overwrite: bool) -> dict[str, Any]:
    """The output folder's record, once the folder holds nothing but what was prepared from these sources."""
    check_writable(output, output)
    paths = [inputs / "images", *(path for case in cases for path in (case.image, case.labels, case.landmarks) if path)]
    if any(path.resolve().is_relative_to((output / name).resolve()) for path in paths for name in FOLDERS):
        raise InputError(f"{output}: holds the inputs, which would be overwritten; choose another output")
    record = {"format_version": FORMAT_VERSION, "sources": sources, "doubts": {}}
    stored = read_json(output / RECORD) if (output / RECORD).exists() else None
    if isinstance(stored, dict) and stored.get("format_version") == FORMAT_VERSION:
        if stored["sources"].items() <= sources.items():
            record["doubts"] = stored["doubts"]
        elif not overwrite:
            raise InputError(f"{output}: was prepared from other inputs; pass --overwrite to replace it")
        else:
            with writing(output):
                for name in FOLDERS:
                    shutil.rmtree(output / name, ignore_errors=True)
                for name in COPIED:
                    (output / name).unlink(missing_ok=True)
    elif taken := [name for name in (*FOLDERS, *COPIED, RECORD) if (output / name).exists()]:
        # Even --overwrite removes only what this command made: these could be someone's only scans.
        raise InputError(f"{output}: holds {taken[0]}, which this release did not prepare; choose another output")
    write_json(output / RECORD, record)
    return record


def _prepare_case(case: Case, name: str, output: Path, registrar: Registrar) -> list[str]:
    prepared = prepare_scan(read_image(case.image), registrar)
    write_image(_image_path(output, name), prepared.image)
    write_image(output / "masks" / f"{name}.nii.gz", prepared.mask)
    write_affine(output / "affines" / f"{name}.mat", prepared.affine)
    if case.labels is not None:
        write_image(output / "labels" / f"{name}.nii.gz", prepared.carry_labels(read_labels(case.labels)))
    if case.landmarks is not None:
        points, back = read_points(case.landmarks), np.linalg.inv(prepared.affine)
        write_points(output / "landmarks" / f"{name}.csv", points.at(points.positions @ back[:3, :3].T + back[:3, 3]))
    return prepared.doubts
