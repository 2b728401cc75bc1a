"""Starting and ending a process that is ours alone, in less time than Python would take by itself."""

import ctypes
import gc
import mmap
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from types import ModuleType
from typing import Any, NoReturn

from .process import keep_freed_memory

# An idle thread that spins for longer bridges more gaps between tensor operations, but holds up other processes.
SPINS_WHEN_ALONE, SPINS_OTHERWISE = 20_000, 1000
BLOCK_BYTES = 16 << 20
COMPILING_RULES = "torch._meta_registrations"


def load_libraries(spare_bytes: int = 0, only_shipped_networks: bool = False) -> None:
    """Tunes and imports torch and nibabel. Meanwhile, another core makes `spare_bytes` of memory ready for use.

    Ask for those only in a short job that has found idle cores.
    For `only_shipped_networks` on a CPU, it leaves out torch's rules for compiling, a quarter of its import time.
    Optimisers and other people's networks may need those.
    """
    spare_bytes *= keep_freed_memory() and not _has_address_limit()
    if not spare_bytes:  # Those are huge pages already, which torch's own alignment for them would only fragment.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # NumPy only multiplies 4x4 matrices here, and its idle threads would spin on the cores that torch needs.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(SPINS_WHEN_ALONE if spare_bytes else SPINS_OTHERWISE))
    gc.disable()  # An import makes next to no garbage, and looking for it takes a sixth of its time.
    with _faulting_in(spare_bytes):
        with _standing_in(COMPILING_RULES, _Postponed(COMPILING_RULES)) if only_shipped_networks else nullcontext():
            torch = import_module("torch")
        if only_shipped_networks and torch.cuda.is_available():
            import_module(COMPILING_RULES)
        with _standing_in("pydicom", None):  # nibabel would load it for a kind of extension that we never read.
            import_module("nibabel")
    gc.freeze()
    gc.set_threshold(200_000)
    gc.enable()


def exit_now(code: int) -> NoReturn:
    """Ends the process without taking torch apart, which would last a tenth of a second."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    os._exit(code)


def _has_address_limit() -> bool:
    import resource  # Windows has none.

    return resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY


class _Postponed(ModuleType):
    """Becomes the module of its name as soon as anything is taken from it."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]
        return getattr(import_module(self.__name__), name)


@contextmanager
def _standing_in(name: str, stand_in: Any) -> Iterator[None]:
    """Within the block, importing `name` gives the stand-in, or for None fails. Later imports get the real module."""
    sys.modules.setdefault(name, stand_in)
    try:
        yield
    finally:
        if sys.modules.get(name, sys) is stand_in:
            del sys.modules[name]


@contextmanager
def _faulting_in(size: int) -> Iterator[None]:
    """Until the block ends, a thread touches memory and so pays for its page faults. glibc then keeps it for reuse."""
    if not size:
        yield
        return
    libc, is_over = ctypes.CDLL(None), threading.Event()
    libc.malloc.restype = ctypes.c_void_p
    blocks = [block for _ in range(size // BLOCK_BYTES) if (block := libc.malloc(BLOCK_BYTES))]

    def touch() -> None:
        for block in blocks:
            libc.madvise(
                ctypes.c_void_p(block - block % mmap.PAGESIZE), BLOCK_BYTES + mmap.PAGESIZE, mmap.MADV_HUGEPAGE
            )
        for block in blocks:
            if not is_over.is_set():
                ctypes.memset(block, 0, BLOCK_BYTES)

    thread = threading.Thread(target=touch)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()
        for block in blocks:
            libc.free(ctypes.c_void_p(block))
