"""Process-wide settings, for a process that is ours alone. The library never changes them behind a caller's back."""

import ctypes
import gc
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_KEPT_BYTES = 256 << 20


def tune_for_command_line() -> None:
    """Call before importing torch. Page faults on fresh tensors would otherwise take a third of the time."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # NumPy only multiplies 4x4 matrices here, and its idle threads would spin on the cores that torch needs.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(200_000)
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _KEPT_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, 4 * _KEPT_BYTES)
        libc.mallopt(_M_ARENA_MAX, 1)
