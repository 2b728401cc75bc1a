"""The `icnet` command. It runs a command and prints; each imports its work late, so that help is quick."""

import atexit
import math
import sys
from collections.abc import Iterable, Sequence
from importlib import import_module
from io import TextIOWrapper
from pathlib import Path
from typing import Any

from . import __version__
from .commands import COMMANDS
from .errors import InputError
from .process import cpu_quota, idle_cores, limit_threads
from .startup import exit_now, load_libraries

EXIT_CODES = {"ok": 0, "failed": 2, "suspect": 3}
INTERRUPTED = 130
REGISTRATION_BYTES = 640 << 20  # about what the smallest one needs
REGISTRAR_SETTINGS = ("preset", "transform", "smoothness", "model", "device")


def _register(fixed: str, moving: str, output: str, **options: Any) -> int:
    from .io import display_name
    from .registration import Registrar

    settings = {name: options.pop(name) for name in REGISTRAR_SETTINGS if name in options}
    result = Registrar(**settings).run(fixed, moving, output, **options)
    print(f"Registered {display_name(moving)} to {display_name(fixed)}")
    print(f"Look at {Path(output) / 'qc.png'}")
    return _conclude(result.status, result.reasons, result.report.get("notes", ()))


def _study(name: str, **options: Any) -> int:
    from .io import display_name

    outcome = getattr(import_module("icnet_bundle"), name)(**options)
    if not outcome.summary:  # Under torchrun, the first process speaks for all.
        return 0
    if name == "batch":
        print(f"Template: {display_name(options['fixed'])}")
    print(outcome.summary)
    return _conclude(outcome.status, outcome.reasons, outcome.notes)


def _conclude(status: str, reasons: Iterable[str], notes: Iterable[str]) -> int:
    print(f"Status: {status}", flush=True)
    for note in notes:
        _complain(f"note: {note}")
    for reason in reasons:
        _complain(reason)
    return EXIT_CODES[status]


def _complain(message: str) -> None:
    print("icnet:", *message.splitlines(), file=sys.stderr)


def _overview() -> str:
    rows = [f"  {name:<14}{command.description}" for name, command in COMMANDS.items()]
    return "\n".join(["usage: icnet COMMAND ...", "", *rows, "", "icnet COMMAND --help lists a command's flags."])


def run(words: Sequence[str], owns_process: bool = False) -> int:
    """Runs a command line in this process, and gives its exit code. If it `owns_process`, it tunes that for speed."""
    name, *rest = words or ["--help"]
    try:
        if name in ("-h", "--help", "--version"):
            print(__version__ if name == "--version" else _overview())
            return 0
        if name not in COMMANDS:
            raise InputError(f"{name}: is not a command; choose from {', '.join(COMMANDS)}")
        if {"-h", "--help"} & set(rest):
            COMMANDS[name].print_help()
            return 0
        options = COMMANDS[name].parse(rest)
        threads = options.pop("threads", None)
        if owns_process:
            deforms = name == "register" and options.get("transform", "deformable") == "deformable"
            has_spare_core = deforms and min(threads or idle_cores(), cpu_quota()) >= 2
            load_libraries(REGISTRATION_BYTES * has_spare_core, "model" not in options)
        # Threads that share a core wait for each other. Processes that start together see each other only by now.
        # A long job must not go by the load of one moment, though.
        limit_threads(threads, idle_cores() if name == "register" else math.inf)
        return _register(**options) if name == "register" else _study(name, **options)
    except InputError as error:
        _complain(str(error))
        return EXIT_CODES["failed"]
    except KeyboardInterrupt:
        _complain("interrupted")
        return INTERRUPTED


def main() -> None:
    """The console script."""
    if isinstance(sys.stdout, TextIOWrapper):  # A file name that the terminal cannot show must not end a run.
        sys.stdout.reconfigure(errors="backslashreplace")
    codes: list[int] = []
    atexit.register(lambda: codes and exit_now(*codes))  # Registered first, it runs after every library's own handler.
    codes.append(run(sys.argv[1:], owns_process=True))
    sys.exit(*codes)


if __name__ == "__main__":
    main()
