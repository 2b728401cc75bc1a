"""The `icnet` command. It parses and prints; each command imports its work late, so that help is quick."""

import difflib
import gc
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from io import TextIOWrapper
from pathlib import Path
from typing import Any

import fire

from . import __version__
from .errors import InputError

EXIT_CODES = {"ok": 0, "failed": 2, "suspect": 3}
INTERRUPTED = 130
FLAG = re.compile(r"--?([A-Za-z][\w-]*)(?:=(.*))?", re.DOTALL)


def register(
    fixed: str,
    moving: str,
    *,
    output: str,
    preset: str = "default",
    transform: str = "deformable",
    fixed_mask: str = "",
    moving_mask: str = "",
    model: str = "default",
    device: str = "",
    overwrite: bool = False,
) -> int:
    """Registers MOVING to FIXED.

    Args:
        fixed: an image (NIfTI, MGZ, NRRD, MHA or a DICOM folder), mni152 or colin27.
        moving: the image to move.
        output: the folder for the warped image, both fields, the affine, qc.png and report.json.
        preset: fast, default or accurate.
        transform: rigid, affine or deformable.
        fixed_mask: only what lies inside this mask of FIXED drives the result.
        moving_mask: the same for MOVING.
        model: default, paper, or the folder of a training run.
        device: cpu, cuda or cuda:N. A GPU is used if there is one.
        overwrite: replace a result of other inputs or settings.
    """
    from .io import display_name
    from .registration import Registrar

    registrar = Registrar(preset=preset, transform=transform, model=model, device=device or None)
    result = registrar.run(fixed, moving, output, fixed_mask or None, moving_mask or None, overwrite=overwrite)
    print(f"Registered {display_name(moving)} to {display_name(fixed)}")
    print(f"Look at {Path(output) / 'qc.png'}")
    return _conclude(result.status, result.reasons, result.report.get("notes", ()))


def apply(
    result: str,
    *,
    output: str,
    image: str = "",
    labels: str = "",
    points: str = "",
    jacobian: bool = False,
    inverse: bool = False,
    log: bool = False,
    nonlinear_only: bool = False,
    force: bool = False,
) -> int:
    """Carries an image, labels or points from moving to fixed, or writes the Jacobian.

    Args:
        result: the output folder of `register` or `batch`.
        output: the file to write; for a batch, a folder.
        image: an image or 4-D series, interpolated linearly.
        labels: a label map, whose ids stay exact.
        points: CSV with x, y and z in RAS mm, or Slicer markups.
        jacobian: write moving volume over fixed volume.
        inverse: go from fixed to moving.
        log: with --jacobian, its natural logarithm.
        nonlinear_only: with --jacobian, leave out the affine's change of volume.
        force: go on although the input seems to belong to the other direction.
    """
    from .studies.apply import apply

    sources = {"image": image or None, "labels": labels or None, "points": points or None}
    switches = {"jacobian": jacobian, "inverse": inverse, "log": log, "nonlinear_only": nonlinear_only, "force": force}
    options: dict[str, Any] = {**sources, **switches}
    return _show(apply(result, output, **options))


def batch(
    fixed: str,
    *inputs: str,
    output: str,
    preset: str = "default",
    transform: str = "deformable",
    fixed_mask: str = "",
    moving_mask: str = "",
    model: str = "default",
    device: str = "",
    overwrite: bool = False,
) -> int:
    """Registers many scans to FIXED. Run it again to do what is missing or changed.

    Args:
        fixed: an image, mni152 or colin27.
        inputs: a folder, a glob, a BIDS tree, a CSV list, or the scans themselves.
        output: the folder for each scan's result, summary.csv and index.html.
        preset: fast, default or accurate.
        transform: rigid, affine or deformable.
        fixed_mask: only what lies inside this mask of FIXED drives the results.
        moving_mask: a folder or glob of masks named like the scans, or one mask for all.
        model: default, paper, or the folder of a training run.
        device: cpu, cuda or cuda:N. A GPU is used if there is one.
        overwrite: replace a batch of another template or other settings.
    """
    from .io import display_name
    from .studies.batch import batch

    settings = {"preset": preset, "transform": transform, "model": model, "device": device or None}
    masks = {"fixed_mask": fixed_mask or None, "moving_mask": moving_mask or None}
    options: dict[str, Any] = {**settings, **masks}
    outcome = batch(fixed, inputs, output, overwrite=overwrite, **options)
    if not outcome.files:  # Under torchrun, the first process speaks for all.
        return 0
    print(f"Template: {display_name(fixed)}")
    return _show(outcome)


def segment(
    image: str,
    *,
    atlases: str,
    output: str,
    fusion: str = "local",
    preset: str = "default",
    model: str = "default",
    device: str = "",
) -> int:
    """Labels IMAGE by a vote of atlases, and writes each label's volume and a picture beside the labels.

    Args:
        image: the scan to label.
        atlases: a folder with images/ and labels/.
        output: the label map to write.
        fusion: local weights each atlas by its local similarity; majority weights all alike.
        preset: fast, default or accurate.
        model: default, paper, or the folder of a training run.
        device: cpu, cuda or cuda:N. A GPU is used if there is one.
    """
    from .studies.segment import segment

    return _show(segment(image, atlases, output, fusion=fusion, preset=preset, model=model, device=device or None))


def landmarks(
    image: str, *, atlases: str, output: str, preset: str = "default", model: str = "default", device: str = ""
) -> int:
    """Places landmarks on IMAGE, as the mean of the atlases' points, with their spread.

    Args:
        image: the scan to place them on.
        atlases: a folder with images/ and landmarks/.
        output: the .csv, .fcsv or .mrk.json to write.
        preset: fast, default or accurate.
        model: default, paper, or the folder of a training run.
        device: cpu, cuda or cuda:N. A GPU is used if there is one.
    """
    from .studies.landmarks import landmarks

    return _show(landmarks(image, atlases, output, preset=preset, model=model, device=device or None))


def prepare(inputs: str, *, output: str, overwrite: bool = False) -> int:
    """Prepares scans as the ICNet paper does, into a training folder.

    Args:
        inputs: a folder with images/, and optionally labels/ and landmarks/.
        output: the folder to write.
        overwrite: replace what was prepared from other inputs.
    """
    from .studies.prepare import prepare

    return _show(prepare(inputs, output, overwrite=overwrite))


COMMANDS: dict[str, Callable[..., int]] = {
    command.__name__: command for command in (register, apply, batch, segment, landmarks, prepare)
}


def _show(outcome: Any) -> int:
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


def _for_fire(name: str, words: Sequence[str]) -> list[str]:
    """Checks a command's words, and quotes its text.

    Left alone, Fire would do the work before it noticed an unknown flag, read `1e3` as a number and `a,b` as a pair,
    give a flag that lacks its value the value True, and let a switch swallow the file name after it.
    """
    parameters = inspect.signature(COMMANDS[name]).parameters
    named = {key: parameter for key, parameter in parameters.items() if parameter.kind != parameter.VAR_POSITIONAL}
    values: dict[str, str | bool] = {}
    positional, rest = [], iter(words)
    for word in rest:
        if word == "--":
            positional += list(rest)
        elif not (flag := FLAG.fullmatch(word)):
            positional.append(word)
        elif (key := _resolve_flag(flag[1], named, name)) in values:
            raise InputError(f"--{key}: is given twice")
        elif named[key].annotation is bool:
            switch = "true" if flag[2] is None else flag[2]
            if switch.lower() not in ("true", "false"):
                raise InputError(f"--{key}: is a switch and takes no value")
            values[key] = switch.lower() == "true"
        else:
            values[key] = value = next(rest, "") if flag[2] is None else flag[2]
            if not value or (flag[2] is None and FLAG.fullmatch(value)):
                raise InputError(f"--{key}: needs a value")
    leading = []
    for key, parameter in parameters.items():
        if parameter.kind == parameter.KEYWORD_ONLY:
            if parameter.default is parameter.empty and key not in values:
                raise InputError(f"{name} needs --{key}; see icnet {name} --help")
        elif key in values:
            leading.append(values.pop(key))
        elif not positional or not positional[0]:
            raise InputError(f"{name} needs {key.upper()}; see icnet {name} --help")
        else:
            count = len(positional) if parameter.kind == parameter.VAR_POSITIONAL else 1
            leading, positional = [*leading, *positional[:count]], positional[count:]
    if positional:
        raise InputError(f"{positional[0]}: is one argument too many; see icnet {name} --help")
    return [name, *map(repr, leading), *(f"--{key}={value!r}" for key, value in values.items())]


def _resolve_flag(flag: str, named: dict[str, inspect.Parameter], command: str) -> str:
    key = "output" if flag == "o" else flag.replace("-", "_")
    if key in named:
        return key
    # Fire's help offers a flag's first letter where no other flag has it.
    initialled = [title for title, option in named.items() if option.kind == option.KEYWORD_ONLY and title[0] == key]
    if len(initialled) == 1:
        return initialled[0]
    close = difflib.get_close_matches(key, named, n=1)
    hint = f"did you mean --{close[0]}?" if close else f"see icnet {command} --help"
    raise InputError(f"--{flag}: is not a flag of {command}; {hint}")


def run(words: Sequence[str], before_work: Callable[[], None] = lambda: None) -> int:
    """Runs a command line in this process, and gives its exit code."""
    if list(words) == ["--version"]:
        print(__version__)
        return 0
    try:
        if not words or {"-h", "--help"} & set(words):
            topic = [word for word in words[:1] if word in COMMANDS]
            fire.Fire(COMMANDS, [*topic, "--", "--help"], "icnet")
        if words[0] not in COMMANDS:
            raise InputError(f"{words[0]}: is not a command; choose from {', '.join(COMMANDS)}")
        checked = _for_fire(words[0], words[1:])
        before_work()
        return fire.Fire(COMMANDS, checked, "icnet", serialize=lambda _: None)
    except fire.core.FireExit as done:
        return int(done.code or 0)
    except InputError as error:
        _complain(str(error))
        return EXIT_CODES["failed"]
    except KeyboardInterrupt:
        _complain("interrupted")
        return INTERRUPTED


def main() -> None:
    """The console script."""
    from .process import tune_for_command_line

    if isinstance(sys.stdout, TextIOWrapper):  # A file name that the terminal cannot show must not end a run.
        sys.stdout.reconfigure(errors="backslashreplace")
    code = run(sys.argv[1:], tune_for_command_line)
    gc.freeze()  # Collecting torch's objects on the way out would take a third of a second.
    sys.exit(code)


if __name__ == "__main__":
    main()
