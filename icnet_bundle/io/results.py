"""Result folders, which hold a whole result or none.

A result is written into a hidden staging folder. Renaming that folder is the commit; the files then move into place,
with the report last. The next run finishes a move that was cut short, and discards a result that was not committed.
"""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..errors import InputError
from .files import PathLike, as_path, check_not_input, check_writable, read_json, writing

RESULT_FORMAT_VERSION = 1
REPORT = "report.json"
RESULT_FILES = ("warped.nii.gz", "warp.nii.gz", "inverse_warp.nii.gz", "affine.mat", "qc.png", REPORT)
STAGING_PREFIX = ".icnet-staging-"
COMMITTED = ".icnet-committed"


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
            f"but this release reads version {RESULT_FORMAT_VERSION}"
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
    return bool(stored := stored_identity(folder)) and stored == json.loads(json.dumps(identity))


def check_result_folder(
    folder: PathLike, identity: dict[str, Any], overwrite: bool = False, inputs: Iterable[object] = ()
) -> None:
    """Before long work: refuses a folder that cannot take this result, and tidies up after a killed run.

    Args:
        identity: the inputs and settings. A result with the same identity may be replaced without `overwrite`.
        inputs: sources that must not be overwritten, even with `overwrite`. Those that are not paths are passed over.
    """
    folder, inputs = as_path(folder), list(inputs)
    check_writable(folder, folder)
    recover(folder)
    present = [name for name in RESULT_FILES if os.path.lexists(folder / name)]
    for name in present:
        check_not_input(folder / name, inputs)
        if (folder / name).is_dir():
            raise InputError(f"{folder / name}: is a folder, but the result has a file of this name")
    if present and not overwrite and not holds_result(folder, identity):
        what = "a result of other inputs or settings" if REPORT in present else present[0]
        raise InputError(f"{folder}: already holds {what}; pass --overwrite to replace it")


@contextmanager
def staged_result(
    folder: PathLike, identity: dict[str, Any], overwrite: bool = False, inputs: Iterable[object] = ()
) -> Iterator[Path]:
    """Checks `folder`, and yields an empty one whose files, `report.json` among them, move there on success."""
    folder = as_path(folder)
    check_result_folder(folder, identity, overwrite, inputs)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(prefix=STAGING_PREFIX, dir=folder))
        try:
            yield staging
            if not (staging / REPORT).exists():
                raise RuntimeError(f"a staged result needs its {REPORT}")
            staging.rename(folder / COMMITTED)
        except InputError as error:
            raise InputError(str(error).replace(str(staging), str(folder))) from error
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        _move_into_place(folder)


def recover(folder: Path) -> None:
    """Finishes or discards what a killed run left in a result folder."""
    with writing(folder):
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
