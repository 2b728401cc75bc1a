"""What all commands share: the manual's examples, exit codes, refusals and help."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from study_support import SPOTS, agrees, icnet

from icnet_bundle import io
from icnet_bundle.commands import COMMANDS
from icnet_bundle.geometry import Image

DOCS = Path(__file__).parents[2] / "docs"
pytestmark = pytest.mark.usefixtures("workspace")


def test_the_manual():
    pages = ("normalise.md", "atlases.md", "batch.md", "commands.md", "files.md")
    manual = "".join((DOCS / page).read_text(encoding="utf-8") for page in pages)
    for line in re.findall(r"^icnet (.*)", "".join(re.findall(r"```sh\n(.*?)```", manual, re.S)), re.M):
        assert icnet(line.replace("mni152", "template.nii.gz")) == 0, line
    for example in re.findall(r"```python\n(.*?)```", manual, re.S):
        exec(example, {})
    assert torch.allclose(io.read_image("on_fixed.nii.gz").data, io.read_image("on_template.nii.gz").data, atol=0.1)
    assert agrees("labels_on_template.nii.gz", "atlas.nii.gz") and agrees("atlas_on_scan.nii.gz", "scan_labels.nii.gz")
    assert agrees("native/sub-01_ses-a_T1w_atlas.nii.gz", "atlases/labels/1.nii.gz")
    assert io.read_grid("native/sub-01_ses-a_T1w_atlas.nii.gz").matches(io.read_grid("atlases/labels/1.nii.gz"))
    np.testing.assert_allclose(
        io.read_points("electrodes_on_template.csv").positions - SPOTS, [[9, 0, 0]] * 3, atol=0.5
    )

    assert agrees("seg.nii.gz", "scan_labels.nii.gz") and Path("seg_qc.png").exists()
    voxels = int((io.read_labels("seg.nii.gz").data == 17).sum())
    label, name, count, volume = Path("seg_volumes.csv").read_text().splitlines()[1].split(",")
    assert (label, name, int(count), float(volume)) == ("17", "'=grey", voxels, pytest.approx(voxels * 165))

    found = io.read_points("found.csv")
    np.testing.assert_allclose(found.positions, SPOTS, atol=0.5)
    np.testing.assert_allclose(np.array(found.column("spread"), float), 1, atol=0.2)
    assert found.names == ["A", "B", "C"]


def test_a_suspect_result_exits_with_3(capsys):
    io.write_image(
        "noise.nii",
        Image(
            torch.rand(30, 30, 30, generator=torch.Generator().manual_seed(0)),
            io.read_grid("scan.nii.gz").cropped([3] * 3, [33] * 3),
        ),
    )
    assert icnet("register scan.nii.gz noise.nii --output out") == 3
    printed = capsys.readouterr()
    assert (
        "Status: suspect" in printed.out
        and "qc.png" in printed.out
        and io.read_report("out")["reasons"][0] in printed.err
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("regster a b", "regster: is not a command"),
        ("register scan.nii.gz scan.nii.gz --output out --presett fast", "did you mean --preset?"),
        ("register scan.nii.gz scan.nii.gz --output out --preset quick", "preset must be one of"),
        ("register scan.nii.gz scan.nii.gz extra --output out", "extra: is one argument too many"),
        ("register scan.nii.gz --output out", "needs MOVING"),
        ("register scan.nii.gz scan.nii.gz", "needs --output"),
        ("register scan.nii.gz scan.nii.gz --output --overwrite", "--output: needs a value"),
        ("register scan.nii.gz scan.nii.gz --output out --overwrite=maybe", "takes no value"),
        ("register scan.nii.gz 1e3 --output out", "1e3: no such file"),
        ("register scan.nii.gz scan.nii.gz --output scan.nii.gz/out", "is not a folder"),
        ("apply atlases --jacobian --output out.nii", "no finished result"),
        ("apply atlases --output out.nii", "exactly one of"),
        ("apply atlases --image scan.nii.gz --log --output out.nii", "go with --jacobian"),
        ("batch template.nii.gz model --output out", "model: holds no scans"),
        ("batch template.nii.gz bids --moving_mask atlases/labels --output out", "no mask"),
        ("segment scan.nii.gz --atlases atlases --output scan.nii.gz", "is an input"),
        ("segment scan.nii.gz --atlases atlases --output out.png", "must end in"),
        ("segment scan.nii.gz --atlases atlases --output out.nii --fusion best", "fusion must be"),
        ("landmarks scan.nii.gz --atlases atlases --output atlases/landmarks/0.csv", "is an input"),
    ],
)
def test_refusals_are_one_line_and_come_first(line, message, capsys):
    before = set(Path().rglob("*"))
    assert icnet(line) == 2
    printed = capsys.readouterr()
    assert message in printed.err and printed.err.count("\n") == 1 and set(Path().rglob("*")) == before


def test_help_needs_no_torch():
    script = "import sys; from icnet_bundle.cli import run; sys.exit(run(['--help']) or 'torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0 and all(command in done.stdout + done.stderr for command in COMMANDS)


def test_registering_nifti_files_loads_no_heavy_library():
    script = "import sys; from icnet_bundle.cli import run; assert not run(sys.argv[1:]); print(*sys.modules)"
    words = ["register", "template.nii.gz", "scan.nii.gz", "--output", "out"]
    loaded = set(subprocess.check_output([sys.executable, "-c", script, *words], text=True).split())
    assert "torch" in loaded and not loaded & {"monai", "itk", "ignite", "nitransforms", "sympy", "scipy.ndimage"}
