"""Guards around `monai.bundle run`, which accepts any override and buries an error's cause under its own."""

import difflib
import inspect
import json
import math
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import TracebackType
from typing import Any

from monai.bundle import ConfigParser

from ..errors import InputError
from ..io import bundle_file, read_json

REFUSED_INPUT = 2
MONAI_IDS = {"_meta_", "imports", "initialize", "run", "finalize", "save_execute_config"}


def running_config() -> dict[str, Any]:
    """The config being run, with its overlays and overrides. It is empty outside a bundle workflow."""
    # MONAI hands a component only its own arguments, so the parser has to be found among the callers.
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(parser := frame.f_locals.get("self"), ConfigParser):
            return json.loads(json.dumps(parser.get(), default=str))
        frame = frame.f_back
    return {}


def flattened(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every value of nested dicts, under the id that would override it."""
    if isinstance(config, dict) and config:
        for key, value in config.items():
            yield from flattened(value, f"{prefix}#{key}" if prefix else key)
    else:
        yield prefix, config


def _item_ids(config: dict[str, Any], prefix: str = "") -> Iterator[str]:
    """The ids of a config's items, but not of a component's arguments, which its constructor checks."""
    for key, value in config.items():
        if prefix + key not in MONAI_IDS and not key.startswith("_"):
            yield prefix + key
            if isinstance(value, dict) and "_target_" not in value:
                yield from _item_ids(value, f"{prefix}{key}#")


def check_config(shipped: list[str]) -> None:
    """Refuses an item that the `shipped` configs lack and that nothing refers to, as a misspelt override is.

    From here on, refused input ends the process with one line and exit code 2, as it does for `icnet`.
    """
    _report_refusals_plainly()
    config = running_config()
    defaults = {key: value for name in shipped for key, value in read_json(bundle_file("configs") / name).items()}
    _check_numbers(config, defaults)
    known = set(_item_ids(defaults))
    used = set(re.findall(r"@(\w+(?:#\w+)*)", json.dumps(config).replace("::", "#")))
    for item in _item_ids(config):
        inside_used = any(f"{item}#".startswith(f"{other}#") for other in used)
        if item not in known and not inside_used and not any(other.startswith(f"{item}#") for other in used):
            close = difflib.get_close_matches(item, known, 1)
            raise InputError(f"--{item}: there is no such setting" + (f"; did you mean --{close[0]}?" if close else ""))


def _check_numbers(config: dict[str, Any], defaults: dict[str, Any]) -> None:
    """Refuses text or a list where the default is a number, as `none` and `0,5` become."""
    numeric = {name for name, value in flattened(defaults) if type(value) in (int, float)}
    for name, value in flattened(config):
        if name in numeric and isinstance(value, str | list) and not str(value).startswith(("$", "@", "%")):
            raise InputError(f"--{name}: must be a number, not {value!r}")


def _report_refusals_plainly() -> None:
    usual = sys.excepthook

    def report(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        cause: BaseException | None = error
        while cause is not None and not _is_refusal(cause):
            cause = cause.__cause__
        if cause is None:
            return usual(kind, error, trace)
        print(f"error: {cause}", file=sys.stderr)
        sys.exit(REFUSED_INPUT)

    sys.excepthook = report


def _is_refusal(error: BaseException) -> bool:
    return isinstance(error, InputError) or (isinstance(error, TypeError) and "unexpected keyword" in str(error))


def whole_number(name: str, value: Any, least: int = 1) -> int:
    """A setting that must be a count."""
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise InputError(f"--{name}: must be a whole number of at least {least}, not {value!r}")
    return value


def positive_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise InputError(f"--{name}: must be a positive number, not {value!r}")
    return float(value)


def label_ids(ignored: Any) -> set[int]:
    """The background, and the ids of `--ignored_labels`, which may be one number or several."""
    ids = ignored if isinstance(ignored, list | tuple | set) else [ignored]
    if not all(isinstance(label, int) for label in ids):
        raise InputError(f"--ignored_labels: must be label ids, such as [1,24], not {ignored!r}")
    return {0, *ids}


def path_setting(name: str, value: Any) -> Path:
    """A setting that is a path. MONAI reads `1e3` as a number and `#` as `::`, and the spelling can't be had back."""
    if value is True or value == "":
        raise InputError(f"--{name}: needs a value")
    if not isinstance(value, str | Path):
        raise InputError(f"--{name}: was read as {value!r}, not as a path; put ./ before it")
    if "::" in str(value):
        raise InputError(f"--{name}: MONAI turns # into ::, so it can't take {value}; use a path without #")
    return Path(value).expanduser()
