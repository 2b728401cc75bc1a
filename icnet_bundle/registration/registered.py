"""The result of a registration that has just run: its fields, its report and its files."""

import platform
import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import torch
from torch import Tensor

from .. import __version__
from ..geometry import Grid, Image, regrid
from ..geometry.lanes import side_by_side
from ..geometry.precision import full_precision
from ..io import RESULT_FORMAT_VERSION, staged_result, write_affine, write_field, write_image, write_json
from ..io.files import PathLike
from ..io.results import BRAIN_MASK
from ..metrics import regularity, round_trip_error
from ..preprocessing.scan import FAINTEST_TISSUE
from ..reports.qc import draw_qc
from ..transforms import DisplacementField, surroundings
from .checks import Agreement, agreement, doubts
from .export import forward_field, inverse_field
from .midway import Midway
from .result import Result

ROUND_TRIP_POINTS = 150_000


class Stopwatch(dict[str, float]):
    """Seconds by step."""

    @contextmanager
    def __call__(self, step: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self[step] = round(self.get(step, 0) + time.perf_counter() - start, 3)


@dataclass(frozen=True)
class Record:
    """What a report says about how its result came about.

    Attributes:
        identity: the inputs' fingerprints and the method, by which a folder's result is recognised.
        sources: the inputs as they were given, so that saving never overwrites one.
        files: the inputs' absolute paths, by role.
    """

    identity: dict[str, Any]
    sources: tuple[Any, ...]
    files: dict[str, str]
    model_name: str
    notes: list[str]
    seconds: Stopwatch


class Registered(Result):
    """A `Result` that still has both prepared scans."""

    def __init__(self, midway: Midway, record: Record) -> None:
        self.midway, self.record, self.seconds, self.identity = midway, record, record.seconds, record.identity
        self.fixed, self.moving, self.affine = midway.fixed, midway.moving, midway.matrix

    def __repr__(self) -> str:
        return f"<Result: {self.moving.image.name} onto {self.fixed.image.name}>"

    @cached_property
    def forward(self) -> DisplacementField:  # type: ignore[override]
        return self._exported[0]

    @cached_property
    @full_precision()
    def inverse(self) -> DisplacementField:  # type: ignore[override]
        grid, forward = self.moving.image.grid.without_shear(), self.forward
        with self.seconds("invert"):
            if self.midway.half is None:
                return DisplacementField.from_matrix(np.linalg.inv(self.affine), grid, forward.displacement.device)
            return inverse_field(forward, grid)

    @cached_property
    def warped(self) -> Image:  # type: ignore[override]
        forward = self.forward
        with self.seconds("warp"):
            return forward.pull(self.moving.image, fill=surroundings(self.moving.image.data))

    @cached_property
    @full_precision()
    def brain_mask(self) -> Image:  # type: ignore[override]
        grid = self.moving.image.grid.without_shear()
        return Image(self.moving.brain_mask(grid), grid)

    @cached_property
    def predicted(self) -> Image | None:  # type: ignore[override]
        return self.midway.predicted() if self.midway.predicted else None

    @property
    def similarity(self) -> dict[str, float]:
        return {stage: round(seen.similarity, 4) for stage, seen in self._agreements.items()}

    @cached_property
    def reasons(self) -> list[str]:  # type: ignore[override]
        reasons = doubts(self.midway, self._agreements["affine"], self._agreements["after"])
        if folded := len(self._exported[1]):
            reasons.append(f"{folded} voxels of the field fold and could not be repaired. Try a larger --smoothness")
        return reasons

    @cached_property
    @full_precision()
    def report(self) -> dict[str, Any]:  # type: ignore[override]
        forward, inverse, scans = self.forward, self.inverse, {"fixed": self.fixed, "moving": self.moving}
        with self.seconds("check"):
            inside = regrid(self.fixed.tissue, forward.grid) > FAINTEST_TISSUE
            folds = torch.zeros_like(inside).flatten().index_fill_(0, self._exported[1], True).view(inside.shape)
            measured, decisions = regularity(self.jacobian[inside], folds[inside]), self.midway.decisions
            return {
                "format_version": RESULT_FORMAT_VERSION,
                "status": self.status,
                "reasons": self.reasons,
                "notes": list(
                    dict.fromkeys([*self.record.notes, *self.fixed.notes, *self.moving.notes, *self._sizes()])
                ),
                "model": self.record.model_name,
                "inputs": {side: scan.image.name for side, scan in scans.items()},
                "files": self.record.files,
                "decisions": {key: round(one, 4) if isinstance(one, float) else one for key, one in decisions.items()},
                "similarity": self.similarity,
                "folded_voxels": measured["folded_voxels"],
                "sd_log_jacobian": measured["sdlogj"],
                "round_trip_mm": self._round_trip_mm(),
                "seconds": self.seconds,
                "device": str(forward.displacement.device),
                "versions": _versions(),
                "identity": self.identity,
                "grids": {
                    side: {"shape": list(grid.shape), "affine": grid.affine.tolist()}
                    for side, grid in (("fixed", forward.grid), ("moving", inverse.grid))
                },
                "qforms": {side: one.image.qform.affine.tolist() for side, one in scans.items() if one.image.qform},
                "ants_commands": self._ants_commands(),
            }

    def save(self, folder: PathLike, overwrite: bool = False) -> Path:
        with staged_result(folder, self.identity, overwrite, self.record.sources) as staged:
            # These three keep all threads busy by themselves. The picture and the files do not.
            inverse, warped, jacobian = self.inverse, self.warped, self.jacobian

            def draw() -> None:
                deformation = None if self.midway.half is None else (self.forward, jacobian)
                picture = draw_qc(self.fixed, self.moving, warped, deformation, self.report)
                picture.save(staged / "qc.png", compress_level=1)

            writes: list[Callable[[], None]] = [
                draw,
                partial(write_field, staged / "inverse_warp.nii.gz", inverse),
                partial(write_field, staged / "warp.nii.gz", self.forward),
                partial(write_image, staged / "warped.nii.gz", warped),
                lambda: write_image(staged / BRAIN_MASK, self.brain_mask),
            ]
            side_by_side(lambda write: write(), writes, jacobian.device)
            write_affine(staged / "affine.mat", self.affine)
            write_json(staged / "report.json", self.report)
        return Path(folder)

    @cached_property
    @full_precision()
    def _exported(self) -> tuple[DisplacementField, Tensor]:
        with self.seconds("unfold"):
            return forward_field(self.midway)

    @cached_property
    @full_precision()
    def _agreements(self) -> dict[str, Agreement]:
        linear = self.midway if self.midway.half is None else replace(self.midway, half=None)
        placed = replace(linear, to_moving=linear.to_fixed)
        return {"before": agreement(placed, sides=(0,)), "affine": agreement(linear), "after": agreement(self.midway)}

    def _sizes(self) -> list[str]:
        ratio = float(np.cbrt(np.linalg.det(self.affine)))
        note = f"the moving brain is {ratio:.2g} times as wide as the fixed one; check the headers' voxel sizes"
        return [] if 0.5 < ratio < 2 else [note]

    def _round_trip_mm(self) -> float:
        """Over an even sample of the moving tissue."""
        grid = self.inverse.grid
        step = max(1, round((np.prod(grid.shape) / ROUND_TRIP_POINTS) ** (1 / 3)))
        sparse = Grid(-(-np.array(grid.shape) // step), grid.affine @ np.diag([step] * 3 + [1]))
        inside = regrid(self.moving.tissue, sparse) > FAINTEST_TISSUE
        sample = DisplacementField(self.inverse.displacement[:, ::step, ::step, ::step], sparse, self.inverse.linear)
        return round_trip_error(self.forward, sample, inside) if inside.any() else 0.0

    def _ants_commands(self) -> dict[str, str]:
        """To be run in the result folder. Each field is the whole transform, so `affine.mat` must not be added."""

        def path(side: str, image: Image) -> str:
            """The image's file, unless there is none or ITK might place it elsewhere than we did."""
            plain = Path(image.name).is_file() and not image.notes and image.grid.without_shear() is image.grid
            return shlex.quote(self.record.files[side]) if plain and side in self.record.files else side.upper()

        fixed, moving, apply = (
            path("fixed", self.fixed.image),
            path("moving", self.moving.image),
            "antsApplyTransforms -d 3",
        )
        return {
            "moving_to_fixed": f"{apply} -i {moving} -r warped.nii.gz -t warp.nii.gz -o moving_on_fixed.nii.gz",
            "fixed_to_moving": f"{apply} -i {fixed} -r {moving} -t inverse_warp.nii.gz -o fixed_on_moving.nii.gz",
            "affine_only": f"{apply} -i {moving} -r warped.nii.gz -t affine.mat -o moving_affine.nii.gz",
        }


def _versions() -> dict[str, str]:
    return {
        "icnet_bundle": __version__,
        "python": platform.python_version(),
        **{library.__name__: str(library.__version__) for library in (torch, np, nibabel)},
    }
