"""The training engine."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
import torch
from ignite.engine import Events
from monai.engines import Trainer
from torch import Tensor, nn

from ..distributed import average_in_place, gathered, process_count, rank
from ..errors import InputError
from .batches import BatchMaker
from .config import whole_number
from .objective import Objective


@dataclass(frozen=True)
class Schedule:
    """A rate that rises over `warmup` steps, and falls linearly to `floor` over the last `decay` share of the run."""

    warmup: int = 0
    decay: float = 0.0
    floor: float = 0.02

    def factor(self, step: int, steps: int) -> float:
        """The share of the peak rate at a step, counted from 1. A short run warms up over a tenth of its steps."""
        rising = step / max(1, min(self.warmup, steps // 10))
        falling = max(self.floor, (1 - (step - 1) / steps) / self.decay) if self.decay else 1
        return min(1, rising) * min(1, falling)


class PairTrainer(Trainer):
    """Minimises an `Objective` on random pairs. All that is random in a step follows from `seed` and its number.

    `state.output` holds a step's loss and its terms, and `state.metrics` their means over the last epoch.

    Args:
        averaged: a copy of the network, which follows its weights. This is the one to validate and keep.
        averaging: how far the copy moves at each step. It moves faster at first, so it soon forgets its start.
        batch_size: pairs for each step, in each process.
        clip: the longest gradient.
    """

    def __init__(
        self,
        device: torch.device | str,
        max_epochs: int,
        epoch_length: int,
        batches: BatchMaker,
        objective: Objective,
        optimizer: torch.optim.Optimizer,
        averaged: nn.Module,
        schedule: Schedule | None = None,
        averaging: float = 1.0,
        batch_size: int = 1,
        clip: float | None = None,
        seed: int = 0,
        train_handlers: Sequence[Any] = (),
    ) -> None:
        steps = range(whole_number("steps_per_epoch", epoch_length))
        super().__init__(device, whole_number("epochs", max_epochs), steps, decollate=False)
        self.batches, self.objective, self.optimizer, self.averaged = batches, objective, optimizer, averaged
        self.network, self.schedule, self.averaging = objective.network, schedule or Schedule(), averaging
        self.batch_size, self.clip, self.seed = whole_number("batch_size", batch_size), clip or math.inf, seed
        self.peak_rates = [group["lr"] for group in optimizer.param_groups]
        self._outputs: list[dict[str, float]] = []
        self.add_event_handler(Events.EPOCH_COMPLETED, self._summarise_epoch)
        self._register_handlers(train_handlers)

    def _iteration(self, engine: Any, batchdata: Any) -> dict[str, float]:
        step = self.state.iteration
        draw = (step - 1) * process_count() + rank()
        torch.manual_seed(int(np.random.SeedSequence([self.seed, draw]).generate_state(1)[0]))
        batch = self.batches(range(draw * self.batch_size, (draw + 1) * self.batch_size))
        terms = self.objective.train()(batch)
        terms = {"loss": torch.stack(list(terms.values())).sum(), **terms}
        output = {name: float(value.detach()) for name, value in terms.items()}
        self._find_gradients(terms["loss"], output)
        factor = self.schedule.factor(step, self.state.max_epochs * self.state.epoch_length)
        for group, peak in zip(self.optimizer.param_groups, self.peak_rates, strict=True):
            group["lr"] = peak * factor
        with self.objective.reduced_precision(self.state.device):  # reaches only Muon's matrix products
            self.optimizer.step()
        self._follow(min(1, max(self.averaging, 20 / (step + 19))))
        self._outputs.append(output)
        return output

    def _find_gradients(self, loss: Tensor, output: dict[str, float]) -> None:
        weights = list(self.objective.parameters())
        gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = torch.empty_like(weight).copy_(gradient)
        average_in_place([weight.grad for weight in weights if weight.grad is not None])
        length = nn.utils.clip_grad_norm_(weights, self.clip)
        if not math.isfinite(length + output["loss"]):
            bad = [name for name, value in output.items() if name != "loss" and not math.isfinite(value)]
            raise InputError(
                f"step {self.state.iteration}: the loss's {', '.join(bad) or 'gradient'} turned NaN or infinite, "
                "so training stopped with its checkpoints intact; try a lower --learning_rate"
            )

    def _follow(self, share: float) -> None:
        for mean, value in zip(self.averaged.state_dict().values(), self.network.state_dict().values(), strict=True):
            mean.lerp_(value, share) if mean.is_floating_point() else mean.copy_(value)

    def _summarise_epoch(self) -> None:
        values = defaultdict(list)
        for output in gathered(self._outputs):
            for name, value in output.items():
                values[name].append(value)
        self.state.metrics = {"learning_rate": self.optimizer.param_groups[0]["lr"]}
        self.state.metrics |= {name: fmean(each) for name, each in values.items()}
        self._outputs = []
