"""A folder of DICOM slices. ITK decodes them; their own positions place them, so no gap or tilt is hidden."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError
from .files import reading
from .itk_formats import read_header, read_voxels
from .volume import Volume, no_orientation

SERIES, DESCRIPTION, POSITION, ORIENTATION = "0020|000e", "0008|103e", "0020|0032", "0020|0037"
MAGIC_OFFSET, MAGIC = 128, b"DICM"
DICOM_ENDINGS = (".dcm", ".ima")
# How far a slice may lie from an even stack, as a share of the distance between slices.
SPACING_TOLERANCE = 0.1


@dataclass(frozen=True, eq=False)
class _Slice:
    path: Path
    image_io: Any
    shape: tuple[int, ...]
    affine: np.ndarray
    tags: dict[str, str]


def is_dicom(path: Path) -> bool:
    """Whether a file is a slice, by its ending or its preamble."""
    if path.name.startswith(".") or path.name.upper().startswith("DICOMDIR") or not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix.lower() in DICOM_ENDINGS or file.read(MAGIC_OFFSET + len(MAGIC))[MAGIC_OFFSET:] == MAGIC


def open_dicom_folder(folder: Path) -> Volume:
    """Reads the headers of one series: evenly spaced slices, or a single file with all its frames."""
    paths = [path for path in sorted(folder.iterdir()) if is_dicom(path)]
    if not paths:
        raise InputError(f"{folder}: is a folder with no DICOM slices directly in it")
    slices = [_open_slice(path) for path in paths]
    _check_one_series(slices, folder)
    first = slices[0]
    if first.shape[2] > 1 and len(slices) > 1:
        raise InputError(f"{folder}: holds {len(slices)} DICOM volumes; one is needed")
    if not all(one.tags[POSITION] and one.tags[ORIENTATION] for one in slices) and first.shape[2] == 1:
        raise no_orientation(str(folder), "a slice lacks ImagePositionPatient or ImageOrientationPatient")
    if len(slices) == 1:
        if first.shape[2] > 1 and np.array_equal(np.abs(first.affine), np.eye(4)):  # ITK's default.
            raise no_orientation(str(folder), "its frames have no position")
        return Volume(str(folder), first.shape, first.affine, lambda: read_voxels(first.image_io, first.path))
    slices.sort(key=lambda one: one.affine[:3, 3] @ first.affine[:3, 2])

    def load() -> np.ndarray:
        return np.concatenate([read_voxels(one.image_io, one.path).T for one in slices]).T

    shape = (*first.shape[:2], len(slices), *first.shape[3:])
    return Volume(str(folder), shape, _stack_affine(slices, folder), load)


def _open_slice(path: Path) -> _Slice:
    import itk

    image_io = itk.GDCMImageIO.New()
    with reading(path):
        shape, affine = read_header(image_io, path)
        header = image_io.GetMetaDataDictionary()
        tags = {
            tag: header[tag].strip() if header.HasKey(tag) else ""
            for tag in (SERIES, DESCRIPTION, POSITION, ORIENTATION)
        }
    return _Slice(path, image_io, shape, affine, tags)


def _check_one_series(slices: list[_Slice], folder: Path) -> None:
    counts = Counter(one.tags[SERIES] for one in slices)
    if len(counts) > 1:
        names = {one.tags[SERIES]: one.tags[DESCRIPTION] or "unnamed" for one in slices}
        listed = ", ".join(f"{names[series]}: {count} files" for series, count in counts.most_common(5))
        raise InputError(f"{folder}: holds {len(counts)} DICOM series ({listed}); put one in a folder of its own")


def _stack_affine(slices: list[_Slice], folder: Path) -> np.ndarray:
    """The affine of sorted slices, if they form one even stack."""
    affine = slices[0].affine.copy()
    for one in slices:
        if one.shape != slices[0].shape or not np.allclose(one.affine[:3, :2], affine[:3, :2], atol=1e-3):
            raise InputError(f"{folder}: the slices differ in size or orientation ({one.path.name})")
    positions = np.array([one.affine[:3, 3] for one in slices])
    gaps = np.linalg.norm(np.diff(positions, axis=0), axis=1)
    if gaps.min() < 1e-3:
        twin = slices[int(gaps.argmin())].path.name
        raise InputError(f"{folder}: several slices lie in one place ({twin}): copies, echoes or time points")
    even = np.linspace(positions[0], positions[-1], len(slices))
    if np.linalg.norm(positions - even, axis=1).max() > SPACING_TOLERANCE * gaps.min():
        raise InputError(
            f"{folder}: slices are missing or unevenly spaced: {gaps.max():.2f} mm follow "
            f"{slices[int(gaps.argmax())].path.name}, but most are {np.median(gaps):.2f} mm apart"
        )
    affine[:3, 2] = even[1] - even[0]
    return affine
