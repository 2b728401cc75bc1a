"""What the parser hands to the commands."""

import shlex

import pytest
import torch

import icnet_bundle
from icnet_bundle.cli import run
from icnet_bundle.commands import COMMANDS
from icnet_bundle.errors import InputError
from icnet_bundle.studies.outcome import Outcome


def parsed(line):
    name, *words = shlex.split(line)
    return COMMANDS[name].parse(words)


def test_only_what_was_given_is_passed_on():
    assert parsed("segment a -a b -o c") == {"image": "a", "atlases": "b", "output": "c"}
    line = "register a --fixed-mask m-1 b --moving_lesion=l-2 --smoothness 4 -o c --overwrite=false --initial x"
    given = {"fixed_mask": "m-1", "moving_lesion": "l-2", "smoothness": 4.0, "initial": "x"}
    assert parsed(line) == {"fixed": "a", "moving": "b", "output": "c", **given}


def test_scans_may_stand_anywhere_and_have_any_name():
    assert parsed("batch t a --overwrite b -o out 1e3")["inputs"] == ["a", "b", "1e3"]
    assert parsed("batch -o out -- t --odd-name -x")["inputs"] == ["--odd-name", "-x"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--fixed_mask a --fixed-mask b", "--fixed_mask: is given twice"),
        ("--moving_mask ''", "--moving_mask: needs a value"),
        ("--smoothness 0", "--smoothness: must be above zero"),
        ("--smoothness nan", "--smoothness: must be above zero"),
        ("--threads 1.5", "--threads: invalid number"),
        ("--over", "--over: is not a flag"),
    ],
)
def test_doubtful_flags_are_refused(flags, message):
    with pytest.raises(InputError, match=message):
        parsed(f"register a b -o c {flags}")


def test_threads_are_limited_before_the_work(monkeypatch):
    seen, before = [], torch.get_num_threads()
    monkeypatch.setitem(vars(icnet_bundle), "prepare", lambda **_: seen.append(torch.get_num_threads()) or Outcome(""))
    try:
        assert run(["prepare", "a", "-o", "b", "--threads", "3"]) == 0 and seen == [3]
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_help(name, capsys):
    assert run([name, "--help"]) == 0 and "--threads" in capsys.readouterr().out
