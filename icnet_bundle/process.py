"""Process-wide settings. Without them, page faults on fresh tensors take a third of a registration's time."""

import ctypes
import gc
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_LARGEST_KEPT_BLOCK, _MOST_KEPT_BYTES = 256 << 20, 1 << 30


def keep_freed_memory() -> None:
    """Lets glibc keep up to 1 GiB of freed memory for reuse, unless the user has tuned it in the environment."""
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BLOCK)
        libc.mallopt(_M_TRIM_THRESHOLD, _MOST_KEPT_BYTES)
        libc.mallopt(_M_ARENA_MAX, 1)


def tune_for_command_line() -> None:
    """For a process that is ours alone. Call it before importing torch."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # NumPy only multiplies 4x4 matrices here, and its idle threads would spin on the cores that torch needs.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(200_000)
    keep_freed_memory()
