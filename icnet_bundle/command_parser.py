"""The parser of one command: how its flags may be spelt, and how a line is refused."""

import argparse
import difflib
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from .errors import InputError

METAVARS = {"result": "TRANSFORM", "transforms": "TRANSFORM", "scans": "SCAN"}
PLAIN_WORDS = {
    r"^argument |-\w/(?=--)": "",
    "the following arguments are required:": "the command needs",
    r"unrecognized arguments: (\S+).*": r"\1: is one argument too many",
    "expected one argument": "needs a value",
}


class _Once(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        if flag and hasattr(namespace, self.dest):
            parser.error(f"{flag}: is given twice")
        if value == "" or (isinstance(value, list) and "" in value):  # most often a shell variable that is not set
            parser.error(f"{flag or self.metavar}: needs a value")
        setattr(namespace, self.dest, value)


class Command(argparse.ArgumentParser):
    """One command's parser, whose refusals are one line."""

    def __init__(self, name: str, summary: str, output: str, many: str = "", **positionals: str) -> None:
        super().__init__(f"icnet {name}", description=summary, argument_default=argparse.SUPPRESS, allow_abbrev=False)
        self.flags: dict[str, argparse.Action] = {}
        for key, text in positionals.items():
            self.add_argument(
                key, metavar=METAVARS.get(key, key.upper()), help=text, nargs="+" if key == many else None, action=_Once
            )
        if "output_dir" not in positionals:
            self.flag("-o --output", output, required=True)
        self.flag("--threads", "how many CPU threads to use; by default, all that are allowed", type=positive(int))

    def flag(self, names: str, text: str, **details: Any) -> None:
        action = self.add_argument(*names.split(), help=text, **{"action": _Once, **details})
        self.flags[action.option_strings[-1]] = action

    def switch(self, names: str, text: str) -> None:
        self.flag(names, text, action="store_true")

    def error(self, message: str) -> NoReturn:
        for theirs, ours in PLAIN_WORDS.items():
            message = re.sub(theirs, ours, message)
        raise InputError(f"{message}; see {self.prog} --help")

    def parse(self, words: Sequence[str]) -> dict[str, Any]:
        end = words.index("--") if "--" in words else len(words)
        spelt = [spelling for word in words[:end] for spelling in self._spelt(word)]
        parse = self.parse_args if words[end:] else self.parse_intermixed_args  # The second would lose the `--`.
        return vars(parse([*spelt, *words[end:]]))

    def _spelt(self, word: str) -> list[str]:
        """Takes `--fixed-mask` for `--fixed_mask`, and `true` or `false` after a switch, as `monai.bundle` does."""
        if not word.startswith("--"):
            return [word]
        name, equals, value = word.partition("=")
        flag = "--" + name[2:].replace("-", "_")
        if flag not in self.flags:
            close = difflib.get_close_matches(flag, self.flags, n=1)
            self.error(f"{name}: is not a flag" + (f" (did you mean {close[0]}?)" if close else ""))
        if not equals or self.flags[flag].nargs != 0:
            return [flag + equals + value]
        if value.lower() not in ("true", "false"):
            self.error(f"{flag}: is a switch and takes no value")
        return [flag] * (value.lower() == "true")


def positive(kind: type) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be above zero, not {text}")
        return kind(text)

    return number
