"""What a registration gives, whether it has just been made or is read from its folder."""

import shutil
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ..errors import InputError
from ..geometry import Image
from ..io import RESULT_FILES, StoredResult, read_mask, staged_result
from ..io.files import PathLike, reading
from ..io.results import BRAIN_MASK
from ..transforms import DisplacementField


class Result(ABC):
    """One registration. What costs time is computed, or read, when it is first asked for.

    Attributes:
        affine: the linear part, a matrix from fixed RAS to moving RAS.
        forward: the whole transform from fixed points to moving ones, on the fixed grid. It pulls moving images.
        inverse: the whole transform from moving points to fixed ones, on the moving grid. It pulls fixed images.
        warped: the moving image on the fixed grid, in its own intensities, resampled once.
        brain_mask: the inside of the moving scan's skull, on the moving grid.
        report: the content of `report.json`.
        predicted: both fields of one whole pass of the network, (6, X, Y, Z) in voxels of their grid. Not stored.
    """

    affine: np.ndarray
    forward: DisplacementField
    inverse: DisplacementField
    warped: Image
    brain_mask: Image
    report: dict[str, Any]
    predicted: Image | None = None

    @staticmethod
    def load(folder: PathLike) -> "Result":
        """The result in a folder, which any release may have written."""
        return _Loaded(folder)

    @cached_property
    def jacobian(self) -> Tensor:
        """Moving volume over fixed volume, (X, Y, Z) on the fixed grid, the affine included."""
        return self.forward.jacobian_determinant()

    @property
    def reasons(self) -> list[str]:
        """Why the result is probably wrong. Empty if it looks right."""
        return list(self.report["reasons"])

    @property
    def status(self) -> str:
        """`ok` or `suspect`."""
        return "suspect" if self.reasons else "ok"

    @property
    def similarity(self) -> dict[str, float]:
        """From 0 to 1: `before` as the headers place the scans, after the `affine`, and `after` everything."""
        return dict(self.report["similarity"])

    @abstractmethod
    def save(self, folder: PathLike, overwrite: bool = False) -> Path:
        """Writes the files of a result folder, all or nothing. Another pair's result needs `overwrite`."""


class _Loaded(StoredResult, Result):  # type: ignore[override]
    @cached_property
    def brain_mask(self) -> Image:  # type: ignore[override]
        if not (self.folder / BRAIN_MASK).exists():
            raise InputError(f"{self.folder}: has no brain mask, as results of release 0.1.0 don't; register it again")
        return read_mask(self.folder / BRAIN_MASK)

    def save(self, folder: PathLike, overwrite: bool = False) -> Path:
        inputs = self.report.get("files", {}).values()
        with staged_result(folder, self.report["identity"], overwrite, inputs) as staged:
            for name in RESULT_FILES:
                if name != BRAIN_MASK or (self.folder / name).exists():
                    with reading(self.folder / name):
                        shutil.copyfile(self.folder / name, staged / name)
        return Path(folder)
