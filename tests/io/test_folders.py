"""Result folders."""

import errno
import itertools
import os
import shutil
from pathlib import Path

import pytest
from study_support import touch

from icnet_bundle.errors import InputError
from icnet_bundle.io import (
    RESULT_FILES,
    RESULT_FORMAT_VERSION,
    atomic_file,
    check_result_folder,
    read_report,
    staged_result,
    write_json,
)


def save(folder, tag, overwrite=False, version=RESULT_FORMAT_VERSION, during=lambda staging: None):
    with staged_result(folder, {"tag": (tag,)}, overwrite) as staging:
        report = {"format_version": version, "identity": {"tag": [tag]}, "status": "ok", "grids": {}}
        write_json(staging / "report.json", report)
        for name in RESULT_FILES[:-1]:
            (staging / name).write_text(tag)
            during(staging)


def whole_result(folder):
    tag = read_report(folder)["identity"]["tag"][0]
    assert [(folder / name).read_text() for name in RESULT_FILES[:-1]] == [tag] * 6
    return tag


def test_only_the_same_result_is_replaced_unasked(tmp_path):
    save(tmp_path, "old")
    save(tmp_path, "old")
    with pytest.raises(InputError, match=r"differs in tag.0 \(was old, now new\).*--overwrite.*Python, overwrite=True"):
        save(tmp_path, "new")
    with pytest.raises(InputError, match="is an input"):
        check_result_folder(tmp_path, {}, True, [None, "mni152", tmp_path / "." / "warped.nii.gz"])
    save(tmp_path, "new", overwrite=True)
    assert whole_result(tmp_path) == "new"


def test_unusable_folders_are_refused(tmp_path):
    touch(tmp_path, "file", "theirs/warp.nii.gz")
    with pytest.raises(InputError, match="not a folder"):
        check_result_folder(tmp_path / "file" / "below", {})
    with pytest.raises(InputError, match=r"already holds warp\.nii\.gz"):
        check_result_folder(tmp_path / "theirs", {})
    save(tmp_path / "future", "a", version=RESULT_FORMAT_VERSION + 1)
    with pytest.raises(InputError, match="format version"):
        read_report(tmp_path / "future")


def test_a_kill_at_any_step_leaves_one_whole_result(tmp_path, monkeypatch):
    """A copy of the folder before each step is what a kill at that moment would leave."""
    folder, numbers, copies = touch(tmp_path / "result", "mine.txt"), itertools.count(), []
    save(folder, "old")

    def snapshot(*_):
        copies.append(shutil.copytree(folder, tmp_path / str(next(numbers))))

    with monkeypatch.context() as patch:
        for step in ("rename", "replace", "unlink", "rmdir"):
            real = getattr(Path, step)
            patch.setattr(Path, step, lambda *args, real=real, **kwargs: (snapshot(), real(*args, **kwargs))[1])
        save(folder, "new", overwrite=True, during=snapshot)
    tags = []
    for copy in copies:
        if (copy / "report.json").exists():
            whole_result(copy)
        check_result_folder(copy, {}, overwrite=True)
        tags.append(whole_result(copy))
        assert sorted(os.listdir(copy)) == sorted([*RESULT_FILES, "mine.txt"])
    assert tags == sorted(tags, reverse=True) and tags.count("old") > 5 and tags.count("new") > 5


def test_a_full_disk_keeps_the_earlier_result(tmp_path):
    def fill(staging):
        with atomic_file(staging / "warp.nii.gz"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    save(tmp_path, "old")
    with pytest.raises(InputError) as error:
        save(tmp_path, "new", overwrite=True, during=fill)
    assert str(error.value) == f"{tmp_path / 'warp.nii.gz'}: cannot be written: No space left on device"
    assert whole_result(tmp_path) == "old" and sorted(os.listdir(tmp_path)) == sorted(RESULT_FILES)
