"""`icnet batch`, from end to end."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from study_support import agrees, icnet, summary

from icnet_bundle import io

pytestmark = pytest.mark.usefixtures("workspace")


def test_a_batch_goes_on_resumes_and_keeps_names_as_text(registered, capsys):
    markup, line = "=1+1<img src=x onerror=alert(1)>&#", "batch template.nii.gz 'scans/**/*.gz' --output out"
    for name in ("a/t1", "b/t1", markup):
        io.write_image(f"scans/{name}.nii.gz", io.read_image("scan.nii.gz"))
    Path("scans/b/t1.nii.gz").write_bytes(Path("scan.nii.gz").read_bytes()[:2000])
    assert icnet(line) == 2 and "b/t1.nii.gz: the file is truncated" in capsys.readouterr().err
    rows, page = summary(), Path("out/index.html").read_text(encoding="utf-8")
    assert [row["status"] for row in rows.values()] == ["failed", "ok", "ok"] and any(key[:2] == "'=" for key in rows)
    assert "<img src=x" not in page and "&lt;img src=x" in page and page.count("data:image/jpeg") == 2
    assert icnet("apply out --jacobian --output maps") == 2 and len(list(Path("maps").iterdir())) == 2

    registered.clear()
    shutil.copy("atlases/images/0.nii.gz", "scans/b/t1.nii.gz")
    shutil.copy("atlases/images/1.nii.gz", "scans/a/t1.nii.gz")
    assert icnet(line) == 0 and registered == ["a_t1", "b_t1"]
    shutil.rmtree("out/.icnet-records")
    Path("out/b_t1/warp.nii.gz").unlink()
    assert icnet(line) == 0 and registered[2:] == ["b_t1"]
    assert icnet(f"{line} --preset fast") == 2 and "preset (was default, now fast)" in capsys.readouterr().err
    assert len(registered) == 3 and {row["status"] for row in summary().values()} == {"ok"}


def test_a_batch_takes_a_file_for_each_scan(capsys):
    assert icnet("batch template.nii.gz atlases --moving_mask atlases/labels --output out") == 0
    assert io.read_report("out/1")["identity"]["moving_mask"]
    assert icnet("apply out --labels atlases/labels --output moved") == 0
    assert all(agrees(f"moved/{number}_warped.nii.gz", "atlas.nii.gz") for number in (0, 1))
    assert icnet("apply out --labels atlas.nii.gz --output moved") == 2 and "--inverse" in capsys.readouterr().err


def add_person(name, number):
    Path(f"study/{name}").mkdir(parents=True)
    shutil.copy(f"atlases/images/{number}.nii.gz", f"study/{name}/t1.nii.gz")
    shutil.copy(f"atlases/labels/{number}.nii.gz", f"study/{name}/t1_seg.nii.gz")


def test_people_whose_files_share_a_name_keep_their_own_results_and_labels(registered, capsys):
    line = "batch template.nii.gz 'study/*/t1.nii.gz' --output out"
    add_person("first", 0)
    assert icnet(line) == 0 and "\n1 scan: 1 ok" in capsys.readouterr().out
    shutil.move("study/first", "first")
    add_person("second", 1)
    assert icnet(line) == 0 and "1 scan of other runs" in capsys.readouterr().err
    shutil.move("first", "study/renamed")
    assert icnet(line) == 0 and registered == ["t1", "second_t1"]
    assert icnet("apply out --labels 'study/*/t1_seg.nii.gz' --output moved") == 0
    assert [agrees(file, "atlas.nii.gz") for file in Path("moved").iterdir()] == [True, True]
    assert icnet("apply out --labels 'study/second/*_seg.nii.gz' --output one") == 2
    assert [agrees(file, "atlas.nii.gz") for file in Path("one").iterdir()] == [True]


def test_a_rerun_that_forgets_the_masks_is_refused(capsys):
    line = "batch template.nii.gz atlases/images/0.nii.gz --output out"
    assert icnet(f"{line} --moving_mask atlases/labels") == 0
    assert icnet(line) == 2 and "with a mask" in capsys.readouterr().err
    assert icnet(f"{line} --overwrite") == 0 and io.read_report("out/0")["identity"]["moving_mask"] is None


def test_torchrun_shares_a_batch():
    Path("atlases/images/00.nii").write_text("")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node", "2"]
    words = ["batch", "template.nii.gz", "atlases", "--output", "out", "--model", "model"]
    done = subprocess.run([*launcher, "-m", "icnet_bundle.cli", *words], capture_output=True, text=True)
    assert done.returncode != 0 and done.stdout.count("3 scans: 1 failed, 2 ok") == 1
