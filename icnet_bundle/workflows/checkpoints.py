"""The best and the last state of a run."""

import logging
import math
from typing import Any

import torch
from ignite.engine import Events

from ..distributed import rank
from ..errors import InputError
from ..io import atomic_file, write_table
from ..io.files import reading
from ..registration.model import WEIGHTS_FILE
from .evaluator import PairEvaluator
from .run_folder import CHECKPOINT, FORMAT_VERSION, METRICS, RunFolder
from .trainer import PairTrainer

logger = logging.getLogger(__name__)


class CheckpointHandler:
    """Resumes a trainer from its folder, and writes there after each epoch. Attach it after the validation.

    `model.pt` gets the averaged weights whenever they validate best, by Dice or, without labels, by similarity.
    `checkpoint.pt` is written last, and each file is replaced whole, so a kill at any moment costs at most an epoch.
    MONAI's `CheckpointSaver` is not used because it writes in place, and also after an exception.
    """

    def __init__(self, folder: RunFolder, validator: PairEvaluator) -> None:
        self.folder, self.validator = folder, validator
        self.history: list[dict[str, float]] = []

    def attach(self, trainer: PairTrainer) -> None:
        self.parts: dict[str, Any] = {name: getattr(trainer, name) for name in ("objective", "averaged", "optimizer")}
        trainer.add_event_handler(Events.STARTED, self._resume)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, self._save)

    def _resume(self, trainer: PairTrainer) -> None:
        self.folder.open()
        if not (path := self.folder.path / CHECKPOINT).exists():
            return
        with reading(path):
            stored = torch.load(path, map_location="cpu", weights_only=True)
            for name, part in self.parts.items():
                part.load_state_dict(stored[name])
        self.history = stored["history"]
        state = trainer.state
        state.epoch, state.iteration = len(self.history), len(self.history) * state.epoch_length
        left = "nothing is left to train" if state.epoch >= state.max_epochs else "resuming"
        logger.info("%s holds %d of %d epochs: %s.", self.folder.path, state.epoch, state.max_epochs, left)

    def _save(self, trainer: PairTrainer) -> None:
        state = trainer.state
        if not all(bool(value.isfinite().all()) for value in trainer.objective.state_dict().values()):
            raise InputError(f"epoch {state.epoch}: the weights turned NaN, so the last checkpoint is kept")
        scores = {f"val_{name}": value for name, value in self.validator.state.metrics.items()}
        row = {"epoch": state.epoch, "steps": state.iteration, **state.metrics, **scores}
        is_best = not self.history or _merit(row) > max(map(_merit, self.history))
        self.history.append(row)
        if rank() > 0:
            return
        columns = list({name: None for row in self.history for name in row})
        write_table(self.folder.path / METRICS, columns, [[row.get(name) for name in columns] for row in self.history])
        if is_best:
            weights = {name: value.cpu().contiguous() for name, value in trainer.averaged.state_dict().items()}
            self._write(WEIGHTS_FILE, weights)
        parts = {name: part.state_dict() for name, part in self.parts.items()}
        self._write(CHECKPOINT, {"format_version": FORMAT_VERSION, "history": self.history, **parts})
        shown = ", ".join(f"{name} {value:.4g}" for name, value in {"loss": row["loss"], **scores}.items())
        logger.info("Epoch %d of %d: %s%s", state.epoch, state.max_epochs, shown, " (best)" * is_best)

    def _write(self, name: str, content: dict[str, Any]) -> None:
        with atomic_file(self.folder.path / name) as partial, partial.open("wb") as file:
            torch.save(content, file)


def _merit(row: dict[str, float]) -> float:
    score = row.get("val_dice", row.get("val_similarity", math.nan))
    return score if math.isfinite(score) else -math.inf
