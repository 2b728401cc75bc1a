"""Devices, and one process or several under `torchrun`. Every function here works alike in both cases."""

import logging
import os
from datetime import timedelta
from typing import TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from .errors import InputError

T = TypeVar("T")


def default_device() -> torch.device:
    """This process's GPU if there is one, else the CPU."""
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    return torch.device("cpu")


def usable_device(name: str | torch.device | None) -> torch.device:
    """The named device if it works here; for None, the default. Under `torchrun`, `cuda` is this process's own GPU."""
    if name is None:
        return default_device()
    if str(name) == "cuda" and "LOCAL_RANK" in os.environ and torch.cuda.is_available():
        name = default_device()
    try:
        torch.zeros(1, dtype=torch.float64, device=name).item()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise InputError(f"device {name}: can't be used here ({str(error).splitlines()[0][:120]})") from error
    return torch.device(name)


def join_processes(device: torch.device | str, seed: int = 0) -> None:
    """Connects to the other processes, and seeds all alike so that they build the same random weights."""
    torch.manual_seed(seed)
    device = usable_device(device)
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    if dist.is_torchelastic_launched() and not dist.is_initialized():
        # One process may wait for another that is still aligning scans.
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=2))
    if rank() > 0:  # The first process speaks for all.
        logging.getLogger(__package__).setLevel(logging.ERROR)


def leave_processes() -> None:
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def process_count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def wait_for_all() -> None:
    if dist.is_initialized():
        dist.barrier()


def own_share(items: list[T]) -> list[T]:
    return items[rank() :: process_count()]


def gathered(share: list[T]) -> list[T]:
    """Every process's results for its `own_share`, back in the items' order."""
    if not dist.is_initialized():
        return share
    shares: list[list[T]] = [[] for _ in range(process_count())]
    dist.all_gather_object(shares, share)
    return [shares[index % len(shares)][index // len(shares)] for index in range(sum(map(len, shares)))]


def average_in_place(tensors: list[Tensor]) -> None:
    """Replaces each tensor by its mean over the processes, in one exchange."""
    if dist.is_initialized():
        joined = torch.cat([tensor.flatten() for tensor in tensors]) / process_count()
        dist.all_reduce(joined)
        for tensor, mean in zip(tensors, joined.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(mean.view(tensor.shape))
