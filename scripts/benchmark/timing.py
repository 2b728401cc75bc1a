"""Whole processes, timed from outside, and measurements that survive an interruption."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from icnet_bundle.io import read_json, write_json

ICNET = (sys.executable, "-m", "icnet_bundle.cli")


def timed(*command: object, may_be_suspect: bool = True) -> dict[str, float]:
    """Runs a command to its end. `cpu_seconds` is the figure to trust on a busy machine."""
    start = time.perf_counter()
    process = subprocess.Popen([str(word) for word in command], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in ((0, 3) if may_be_suspect else (0,)):
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return {
        "seconds": round(time.perf_counter() - start, 2),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 2),
        "peak_gib": round(usage.ru_maxrss / 2**20, 2),
    }


def once(record: Path, measure: Callable[[], Any]) -> Any:
    """A measurement's stored result, which is made first if there is none."""
    if not record.exists():
        write_json(record, measure())
    return read_json(record)
