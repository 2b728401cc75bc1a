"""Failures that name their file, and writes that are whole or absent."""

import hashlib
import json
import os
import secrets
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..wording import PASS_OVERWRITE
from .locks import locked

PathLike = str | os.PathLike[str]


def as_path(path: PathLike) -> Path:
    return Path(path).expanduser()


def absolute(path: Path) -> Path:
    """Links are not followed: in a DataLad data set they lead to files that are named by their hash."""
    return Path(os.path.abspath(path))


def is_broken_link(path: PathLike) -> bool:
    return os.path.islink(path) and not os.path.exists(path)


def one_line(error: BaseException) -> str:
    """An exception's cause, short enough to end a message."""
    cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return " ".join(cause.split())[-300:]


@contextmanager
def reading(name: PathLike) -> Iterator[None]:
    """Turns whatever a parser raises on a damaged file into an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"{name}: no such file") from None
    except UnicodeDecodeError:
        raise InputError(f"{name}: is not UTF-8 text; save it as UTF-8") from None
    except EOFError:
        raise InputError(f"{name}: the file is truncated; copy or download it again") from None
    except MemoryError:
        raise InputError(f"{name}: does not fit into memory") from None
    except Exception as error:  # nibabel, ITK and isal share no narrower base class.
        raise InputError(f"{name}: cannot be read: {one_line(error)}") from error


@contextmanager
def writing(name: PathLike) -> Iterator[None]:
    """Turns a full disk or a lack of permission into an `InputError`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{name}: cannot be written: {one_line(error)}") from error


@contextmanager
def atomic_file(path: PathLike) -> Iterator[Path]:
    """Yields a hidden path with the same ending, which replaces `path` if the block succeeds.

    Writers of one path take turns, and each removes what a killed one left behind.
    """
    path = as_path(path)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with locked(path.with_name(f".lock-{path.name}"), wait=True) as exclusive:
            partial = path.with_name(f".partial-{'' if exclusive else secrets.token_hex(4)}-{path.name}")
            partial.unlink(missing_ok=True)
            try:
                yield partial
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)


def check_writable(folder: Path, name: PathLike) -> None:
    """Refuses a folder that could not be created or written into. It creates nothing."""
    with writing(name):
        existing = next(parent for parent in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(parent))
        if not existing.is_dir():
            raise InputError(f"{name}: cannot be written: {existing} is not a folder")
        tempfile.TemporaryFile(dir=existing).close()


def _origin(source: Any) -> object:
    """The file behind a nibabel image or a MetaTensor."""
    if hasattr(source, "get_filename"):
        return source.get_filename()
    return source.meta.get("filename_or_obj") if hasattr(source, "meta") else source


def check_not_input(path: Path, inputs: Iterable[object]) -> None:
    """Refuses an output that is one of `inputs` under any name, or the file that one was loaded from."""
    if os.path.exists(path):
        for source in map(_origin, inputs):
            if isinstance(source, str | os.PathLike) and as_path(source).exists() and path.samefile(as_path(source)):
                raise InputError(f"{path}: is an input and would be overwritten; choose another output")


def check_output(path: PathLike, inputs: Iterable[object] = (), overwrite: bool = True) -> Path:
    """Before long work: refuses an output file that cannot be written, is an input or, unless `overwrite`, exists."""
    path = as_path(path)
    check_writable(path.parent, path)
    check_not_input(path, inputs)
    if os.path.isdir(path):
        raise InputError(f"{path}: is a folder, but the output is a file")
    if os.path.exists(path) and not overwrite:
        raise InputError(f"{path}: already exists; {PASS_OVERWRITE} to replace it")
    return path


def json_digest(content: object) -> str:
    """Sixteen hex digits that stand for anything JSON can hold, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def read_json(path: PathLike) -> Any:
    with reading(path):
        return json.loads(as_path(path).read_bytes())


def write_json(path: PathLike, content: Any) -> None:
    with atomic_file(path) as partial:
        partial.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
