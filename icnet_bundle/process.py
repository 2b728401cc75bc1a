"""Process-wide settings of memory and threads. Nothing here imports torch before it has to."""

import ctypes
import math
import os
import platform
import time
from contextlib import suppress
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
# Up to version 2.34, glibc accepts only the second size.
_LARGEST_KEPT_BLOCKS, _MOST_KEPT_BYTES = (256 << 20, 32 << 20), 1 << 30


def keep_freed_memory() -> bool:
    """Lets glibc keep up to 1 GiB of freed memory for reuse, unless the user has tuned it. Says whether it does.

    Without this, page faults on fresh tensors take a third of a registration's time.
    """
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        libc = ctypes.CDLL(None)
        # Any setting stops glibc from raising the first threshold by itself, so the others depend on that one.
        if any(libc.mallopt(_M_MMAP_THRESHOLD, size) for size in _LARGEST_KEPT_BLOCKS):
            libc.mallopt(_M_TRIM_THRESHOLD, _MOST_KEPT_BYTES)
            libc.mallopt(_M_ARENA_MAX, 1)
            return True
    return False


def cpu_quota(root: Path = Path("/")) -> float:
    """How many cores' time a container or a scheduler allows this process. Infinite without a quota."""
    quotas, groups = [math.inf], root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, name = line.split(":", 2)
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)  # versions 1 and 2
        for group in (Path(name), *Path(name).parents):
            folder = root / "sys/fs/cgroup" / controllers / group.relative_to("/")
            with suppress(OSError, ValueError):  # no such file, or the word "max"
                allowed, period = (int(word) for file in files for word in (folder / file).read_text().split())
                quotas += [allowed / period] * (allowed > 0)
    return min(quotas)


def idle_cores(load: Path = Path("/proc/loadavg")) -> float:
    """How many of the machine's cores no other task is running on just now. Infinite where Linux does not tell."""
    if not load.exists():
        return math.inf
    running = []
    for _ in range(4):  # The least of a few looks passes over tasks that only wake for a moment.
        running.append(int(load.read_text().split()[3].partition("/")[0]))
        time.sleep(0.002)
    return (os.cpu_count() or 1) - min(running) + 1


def limit_threads(count: int | None = None, most: float = math.inf) -> None:
    """Makes torch use `count` threads. Without a count, it keeps its own number if `most` and the CPU quota allow."""
    import torch

    if count is not None:
        torch.set_num_threads(count)
    elif (quota := min(most, cpu_quota())) < torch.get_num_threads():
        torch.set_num_threads(max(1, round(quota)))
