"""Reading a pair, and running the stages on it."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, is_dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..distributed import usable_device
from ..errors import InputError
from ..geometry import Image
from ..geometry.lanes import side_by_side
from ..geometry.precision import full_precision
from ..io import ImageSource, check_result_folder, held_folder, read_transform
from ..io.images import shear_notes
from ..io.links import LinkSource
from ..options import one_of
from ..preprocessing import Scan
from ..preprocessing.brain import shipped_checksum
from ..process import keep_freed_memory, limit_threads
from ..transforms import Affine
from .inputs import ROLES, SIDES, checksum, files_of, fingerprint, read_inputs
from .midway import Midway
from .model import Model
from .prediction import Inferer, Predictor
from .presets import preset_stages
from .registered import Record, Registered, Stopwatch
from .stage import Job, Stage

TRANSFORMS = ("rigid", "affine", "deformable")
# Raise it with any change of the code that moves a result, so that a study never mixes old results with new ones.
PIPELINE_VERSION = 3


class Registrar:
    """Registers pairs with one model and one set of options. Keep it to register many.

    Args:
        preset: `fast`, `default` or `accurate`.
        transform: `rigid`, `affine` or `deformable`.
        model: `default`, `paper`, a training run's folder, or a `Model`.
        device: a torch device. By default CUDA if there is one, else the CPU.
        inferer: a MONAI inferer to use instead of EDW with the model's own window.
        smoothness: a positive number. Larger ones give gentler fields.
        stages: to run instead of the preset's.

    Raises:
        InputError: here and in every method, for input that is refused.
    """

    def __init__(
        self,
        preset: str = "default",
        transform: str = "deformable",
        model: str | Path | Model = "default",
        device: str | torch.device | None = None,
        inferer: Inferer | None = None,
        smoothness: float = 1.0,
        stages: Sequence[Stage] | None = None,
    ) -> None:
        if isinstance(smoothness, bool) or not isinstance(smoothness, int | float) or not 0 < smoothness < math.inf:
            raise InputError(f"smoothness must be a positive number, not {smoothness!r}")
        self.preset, self.stages = preset, preset_stages(preset) if stages is None else list(stages)
        self.device = usable_device(device)
        self.model = model if isinstance(model, Model) else Model.load(model)
        predictor = Predictor(self.model, self.device, inferer)
        self._job = Job(predictor, one_of("transform", transform, *TRANSFORMS), float(smoothness))
        self._latest: dict[tuple[str | None, ...], Scan] = {}
        keep_freed_memory()
        limit_threads()

    def __call__(
        self,
        fixed: ImageSource,
        moving: ImageSource,
        fixed_mask: ImageSource | None = None,
        moving_mask: ImageSource | None = None,
        *,
        fixed_lesion: ImageSource | None = None,
        moving_lesion: ImageSource | None = None,
        initial: LinkSource | None = None,
    ) -> Registered:
        """Registers `moving` to `fixed`: paths, template names, nibabel images or MetaTensors.

        Only what lies inside a mask, and outside a lesion, drives the result. `initial` is a result or another
        program's transform between the same two images, whose linear part replaces the search for a start.
        """
        return self._register(*self._read(fixed, moving, fixed_mask, moving_mask, fixed_lesion, moving_lesion, initial))

    def run(
        self,
        fixed: ImageSource,
        moving: ImageSource,
        output: str | Path,
        fixed_mask: ImageSource | None = None,
        moving_mask: ImageSource | None = None,
        overwrite: bool = False,
        **more: Any,
    ) -> Registered:
        """Registers and saves, with the keywords of a call. A folder that can't take the result is refused first."""
        with held_folder(output):
            images, job, record = self._read(fixed, moving, fixed_mask, moving_mask, **more)
            check_result_folder(output, record.identity, overwrite, record.sources)
            result = self._register(images, job, record)
            result.save(output, overwrite)
        return result

    def identity(self, *inputs: Any, **more: Any) -> dict[str, Any]:
        """What the report of a call with these arguments would hold under `identity`."""
        return self._read(*inputs, **more)[2].identity

    @full_precision()
    def prepared(self, image: ImageSource, mask: ImageSource | None = None, lesion: ImageSource | None = None) -> Scan:
        """One scan, as the stages get it."""
        return self._prepare(read_inputs({"moving": image, "moving_mask": mask, "moving_lesion": lesion}), "moving")

    def _read(
        self,
        fixed: ImageSource,
        moving: ImageSource,
        fixed_mask: ImageSource | None = None,
        moving_mask: ImageSource | None = None,
        fixed_lesion: ImageSource | None = None,
        moving_lesion: ImageSource | None = None,
        initial: LinkSource | None = None,
    ) -> tuple[dict[str, Image], Job, Record]:
        sources, seconds = (fixed, moving, fixed_mask, moving_mask, fixed_lesion, moving_lesion), Stopwatch()
        with seconds("read"):
            images = read_inputs(dict(zip(ROLES, sources, strict=True)))
            start = None if initial is None else read_transform(initial, images["fixed"], images["moving"])
            job = replace(self._job, initial=None if start is None else start.linear)
            identity = {role: fingerprint(images[role]) if role in images else None for role in ROLES}
        notes = [note for image in images.values() for note in image.notes]
        notes += [note for side in SIDES for note in shear_notes(images[side])]
        if start is not None and not isinstance(start, Affine):
            notes.append("only the linear part of the initial transform is used")
        if start is not None and not np.linalg.det(start.linear) > 0:
            raise InputError(f"{initial}: mirrors or flattens the image, so it cannot be the start of a registration")
        is_usual = self.preset == "default" and job.smoothness == 1
        if job.transform == "deformable" and not self.model.settings.refine and not is_usual:
            notes.append(f"no descent follows the model {self.model.name}, so preset and smoothness have no effect")
        files = files_of(images)
        return (
            images,
            job,
            Record(identity | self._method(job), (*sources, initial), files, self.model.name, notes, seconds),
        )

    def _method(self, job: Job) -> dict[str, Any]:
        """Everything but the images that decides a result."""
        settings = {"preset": self.preset, "transform": job.transform, "smoothness": job.smoothness}
        stages = [
            {"stage": _name_of(stage), **(asdict(stage) if is_dataclass(stage) else {})}  # type: ignore[arg-type]
            for stage in self.stages
        ]
        return {
            "initial": None if job.initial is None else checksum(torch.tensor(job.initial).float()),
            "pipeline": PIPELINE_VERSION,
            "settings": settings | asdict(self.model.settings) | job.predictor.tiling(),
            "stages": json.loads(json.dumps(stages, default=repr)),
            "network_always_runs": self.model.name != "default" or None,
            "weights": self.model.checksum(),
            "locator": shipped_checksum(),
        }

    @full_precision()
    def _register(self, images: dict[str, Image], job: Job, record: Record) -> Registered:
        with record.seconds("find_brain"):
            keys = [
                (images[side].name, *(record.identity[role] for role in ROLES if role.startswith(side)))
                for side in SIDES
            ]
            # A template or a target usually comes again in the next pair, and is then not prepared twice.
            known = {key: self._latest[key] for key in keys if key in self._latest}
            new = {key: side for side, key in zip(SIDES, keys, strict=True) if key not in known}
            scans = side_by_side(partial(self._prepare, images), new.values(), self.device)
            self._latest = known | dict(zip(new, scans, strict=True))
            fixed, moving = (
                replace(self._latest[key], image=self._on_device(images[side]))
                for side, key in zip(SIDES, keys, strict=True)
            )
        midway = Midway.between(fixed, moving, np.eye(4) if job.initial is None else job.initial)
        for stage in self.stages:
            with record.seconds(_name_of(stage).removesuffix("Stage").lower()):
                midway = stage(midway, job)
        return Registered(midway, record)

    def _prepare(self, images: dict[str, Image], side: str) -> Scan:
        roles, settings = (f"{side}_mask", f"{side}_lesion"), self.model.settings
        mask, lesion = (self._on_device(images[role]) if role in images else None for role in roles)
        image = self._on_device(images[side])
        return Scan.prepare(image, mask, settings.alignment == "brain", settings.spacing / 2, lesion)

    def _on_device(self, image: Image) -> Image:
        return replace(image, data=image.data.to(self.device))


def _name_of(stage: Stage) -> str:
    return getattr(stage, "__qualname__", type(stage).__name__)


def register(
    fixed: ImageSource,
    moving: ImageSource,
    *,
    fixed_mask: ImageSource | None = None,
    moving_mask: ImageSource | None = None,
    fixed_lesion: ImageSource | None = None,
    moving_lesion: ImageSource | None = None,
    initial: LinkSource | None = None,
    preset: str = "default",
    transform: str = "deformable",
    smoothness: float = 1.0,
    model: str | Path | Model = "default",
    device: str | torch.device | None = None,
) -> Registered:
    """Registers `moving` to `fixed`. See `Registrar` for the options, and `Result.save` for the files."""
    registrar = Registrar(preset, transform, model, device, smoothness=smoothness)
    lesions = {"fixed_lesion": fixed_lesion, "moving_lesion": moving_lesion}
    return registrar(fixed, moving, fixed_mask, moving_mask, initial=initial, **lesions)
