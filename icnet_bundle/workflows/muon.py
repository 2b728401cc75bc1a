"""The optimiser of the shipped weights."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)


class KernelMuon(torch.optim.AdamW):
    """Muon (Jordan and others, 2024) on the hidden convolution kernels, and AdamW on the other weights.

    `torch.optim.Muon` takes only matrices. Here a kernel counts as a matrix of outputs by inputs x taps, and its
    step is scaled to the size of AdamW's, so that one rate serves both.

    Args:
        params: named parameters. Those with `head` in their name, or with one input channel, stay with AdamW.
    """

    def __init__(
        self,
        params: Iterable[tuple[str, nn.Parameter]],
        lr: float = 2e-3,
        momentum: float = 0.93,
        kernel_decay: float = 0.05,
        weight_decay: float = 0.02,
    ) -> None:
        kernels: list[Tensor] = []
        others: list[Tensor] = []
        for name, weight in params:
            (kernels if weight.dim() == 5 and weight.shape[1] > 1 and "head" not in name else others).append(weight)
        muon: dict[str, Any] = {"params": kernels, "momentum": momentum, "weight_decay": kernel_decay}
        super().__init__([muon, {"params": others}], lr, betas=(0.9, 0.99), weight_decay=weight_decay)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Updates the weights, and clears the kernels' gradients so that AdamW passes them over."""
        group = self.param_groups[0]
        for kernel in (kernel for kernel in group["params"] if kernel.grad is not None):
            state = self.state[kernel]
            if not state:
                state.update(step=torch.zeros(()), velocity=torch.zeros_like(kernel))  # AdamW expects a step
            velocity = state["velocity"].lerp_(kernel.grad, 1 - group["momentum"])
            direction = orthogonalised(kernel.grad.lerp(velocity, group["momentum"]).flatten(1))
            kernel.mul_(1 - group["lr"] * group["weight_decay"])
            kernel.sub_(direction.view(kernel.shape), alpha=group["lr"] * 0.2 * max(direction.shape) ** 0.5)
            kernel.grad = None
        super().step()


def orthogonalised(matrix: Tensor, iterations: int = 5) -> Tensor:
    """The matrix with its singular values brought near 1."""
    linear, cubic, quintic = NEWTON_SCHULZ
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(iterations):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix
