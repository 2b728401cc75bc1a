"""Result folders, which hold a whole result or none.

A result is written into a hidden staging folder. Renaming that folder is the commit; the files then move into place,
with the report last. The next run finishes a move that was cut short, and discards a result that was not committed.
One run at a time holds a folder, so what is found there in a staging folder is always that of a dead run.
"""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..wording import PASS_OVERWRITE
from .files import PathLike, as_path, check_not_input, check_writable, read_json, writing
from .locks import locked

RESULT_FORMAT_VERSION = 1
REPORT = "report.json"
BRAIN_MASK = "moving_brain_mask.nii.gz"  # Results of release 0.1.0 have none.
RESULT_FILES = ("warped.nii.gz", "warp.nii.gz", "inverse_warp.nii.gz", "affine.mat", BRAIN_MASK, "qc.png", REPORT)
STAGING_PREFIX = ".icnet-staging-"
COMMITTED = ".icnet-committed"
LOCK = ".icnet-lock"
# The parts of an identity that are checksums, which would tell a reader nothing.
CHECKSUMS = {
    "fixed": "the fixed image",
    "moving": "the moving image",
    "fixed_mask": "the fixed mask",
    "moving_mask": "the moving mask",
    "fixed_lesion": "the fixed lesion",
    "moving_lesion": "the moving lesion",
    "initial": "the initial transform",
    "weights": "the model's weights",
    "locator": "the weights that find and examine a brain",
}
MOST_DIFFERENCES_NAMED = 4


def read_report(folder: PathLike) -> dict[str, Any]:
    """The report of a finished result in a format that this version reads."""
    folder = as_path(folder)
    if not os.path.isdir(folder):
        raise InputError(f"{folder}: no such result folder")
    if not os.path.exists(folder / REPORT):
        raise InputError(f"{folder}: holds no finished result ({REPORT} is missing); run the registration again")
    report = read_json(folder / REPORT)
    if not isinstance(report, dict) or not {"format_version", "identity", "status", "grids"} <= report.keys():
        raise InputError(f"{folder / REPORT}: is not the report of a registration")
    if report["format_version"] != RESULT_FORMAT_VERSION:
        raise InputError(
            f"{folder / REPORT}: has format version {report['format_version']}, "
            f"but this release reads version {RESULT_FORMAT_VERSION}; upgrade icnet"
        )
    return report


def stored_identity(folder: Path) -> dict[str, Any]:
    """The inputs and settings of the folder's result. Empty if it holds none."""
    try:
        return dict(read_report(folder)["identity"])
    except InputError:
        return {}


def holds_result(folder: Path, identity: dict[str, Any]) -> bool:
    """Whether the folder's report is of exactly these inputs and settings."""
    return bool(stored := stored_identity(folder)) and not differences(stored, identity)


def differences(stored: dict[str, Any], wanted: dict[str, Any]) -> str:
    """In words, what sets two identities apart. Empty if nothing does."""
    old, new = (dict(_leaves(json.loads(json.dumps(identity)))) for identity in (stored, wanted))
    found = [
        CHECKSUMS.get(name) or f"{name} (was {old.get(name, 'not set')}, now {new.get(name, 'not set')})"
        for name in new | old
        if old.get(name) != new.get(name)
    ]
    more = len(found) - MOST_DIFFERENCES_NAMED
    return ", ".join(found[:MOST_DIFFERENCES_NAMED]) + f" and {more} more" * (more > 0)


def _leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The values that are set in nested dicts and lists, under dotted names."""
    if isinstance(value, dict | list):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(part, str(key) if name in ("", "settings") else f"{name}.{key}")
    elif value is not None:
        yield name, value


@contextmanager
def held_folder(folder: PathLike, wait: bool = False) -> Iterator[Path]:
    """Keeps every other run out of a folder, from before the work until it is saved. The holder may nest it.

    It first tidies up after a killed run. Folders that it had to create are removed again if they stay empty.

    Raises:
        BusyError: if another run holds the folder, unless `wait`. Nothing is touched then.
    """
    folder = as_path(folder)
    check_writable(folder, folder)
    with ExitStack() as stack:
        stack.callback(_remove_if_empty, [path for path in (folder, *folder.parents) if not os.path.lexists(path)])
        with writing(folder):
            try:
                stack.enter_context(locked(_made(folder) / LOCK, wait))
            except FileNotFoundError:  # Another run has just removed its empty folders.
                stack.enter_context(locked(_made(folder) / LOCK, wait))
            _recover(folder)
        yield folder


def check_result_folder(
    folder: PathLike, identity: dict[str, Any], overwrite: bool = False, inputs: Iterable[object] = ()
) -> None:
    """Before long work: refuses a folder that is busy or cannot take this result.

    Args:
        identity: the inputs and settings. A result with the same identity may be replaced without `overwrite`.
        inputs: sources that must not be overwritten, even with `overwrite`. Those that are not paths are passed over.
    """
    inputs = list(inputs)
    with held_folder(folder) as folder:
        present = [name for name in RESULT_FILES if os.path.lexists(folder / name)]
        for name in present:
            check_not_input(folder / name, inputs)
            if (folder / name).is_dir():
                raise InputError(f"{folder / name}: is a folder, but the result has a file of this name")
        if present and not overwrite and not holds_result(folder, identity):
            what = present[0]
            if stored := stored_identity(folder):
                what = f"a result of other inputs or settings, which differs in {differences(stored, identity)}"
            raise InputError(f"{folder}: already holds {what}; {PASS_OVERWRITE} to replace it")


@contextmanager
def staged_result(
    folder: PathLike, identity: dict[str, Any], overwrite: bool = False, inputs: Iterable[object] = ()
) -> Iterator[Path]:
    """Holds and checks `folder`, and yields an empty one for all the result's files, which move there on success."""
    with held_folder(folder) as folder, writing(folder):
        check_result_folder(folder, identity, overwrite, inputs)
        staging = Path(tempfile.mkdtemp(prefix=STAGING_PREFIX, dir=folder))
        try:
            yield staging
            # Where the file system has no locks, another run may have cleared the staging folder.
            if missing := [name for name in RESULT_FILES if name != BRAIN_MASK and not (staging / name).exists()]:
                raise InputError(f"{folder}: the new result lacks {missing[0]}; is another run writing there?")
            staging.rename(folder / COMMITTED)
        except InputError as error:
            raise InputError(str(error).replace(str(staging), str(folder))) from error
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        _move_into_place(folder)


def _made(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _remove_if_empty(folders: list[Path]) -> None:
    with suppress(OSError):
        for folder in folders:
            folder.rmdir()


def _recover(folder: Path) -> None:
    """Finishes or discards what a killed run left in a result folder."""
    if (folder / COMMITTED).is_dir():
        _move_into_place(folder)
    for staging in folder.glob(f"{STAGING_PREFIX}*"):
        shutil.rmtree(staging)


def _move_into_place(folder: Path) -> None:
    committed = folder / COMMITTED
    if (committed / REPORT).exists():
        (folder / REPORT).unlink(missing_ok=True)
        for file in sorted(committed.iterdir(), key=lambda file: file.name == REPORT):
            file.replace(folder / file.name)
    committed.rmdir()
