"""Running independent steps two at a time.

Torch's own threads share only its large operations. Steps that are made of small ones, or of NumPy's or of compression,
are faster in two *lanes*: threads that each have half of torch's.
"""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import TypeVar

import torch

from .precision import full_precision

Item = TypeVar("Item")
Answer = TypeVar("Answer")


class _Thread(threading.local):
    is_lane = False
    lanes: ThreadPoolExecutor
    started_for = (0, 0)


_this_thread = _Thread()


@full_precision()
def side_by_side(work: Callable[[Item], Answer], items: Iterable[Item], device: torch.device) -> list[Answer]:
    """`work` of each item, in their order and without gradients. A GPU, or a lane itself, takes them in turn."""
    items = list(items)
    if len(items) < 2 or device.type != "cpu" or _this_thread.is_lane or torch.get_num_threads() < 2:
        return [work(item) for item in items]
    is_inference = torch.is_inference_mode_enabled()

    def in_callers_mode(item: Item) -> Answer:
        with torch.inference_mode(is_inference), torch.no_grad():
            return work(item)

    futures = [_lanes().submit(in_callers_mode, item) for item in items]
    try:
        wait(futures, return_when=FIRST_EXCEPTION)
    finally:  # Nothing may still be writing while the caller cleans up.
        wait([future for future in futures if not future.cancel()])
    return [future.result() for future in futures]


def _lanes() -> ThreadPoolExecutor:
    """The calling thread's own two. They are started anew after a fork, or when torch's threads have changed."""
    threads = torch.get_num_threads()
    if _this_thread.started_for != (os.getpid(), threads):
        shares, one_by_one, both = [threads // 2, threads - threads // 2], threading.Lock(), threading.Barrier(2)

        def start(share: int) -> None:
            _this_thread.is_lane = True
            with one_by_one:
                torch.get_num_threads()  # A thread's first call would overwrite its own setting.
                torch.set_num_threads(share)
            both.wait()

        _this_thread.lanes = ThreadPoolExecutor(2, "icnet")
        try:
            list(_this_thread.lanes.map(start, shares))
        finally:
            both.abort()  # If only one could be started, it must not wait for ever.
            torch.set_num_threads(threads)  # The latest setting is also that of any new thread.
        _this_thread.started_for = os.getpid(), threads
    return _this_thread.lanes
