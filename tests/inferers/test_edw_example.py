"""EDWInferer in someone else's MONAI app."""

import re
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from monai.bundle import ConfigParser

from icnet_bundle import EDWInferer

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "edw_segmentation.json"


def test_example_config_segments_with_edw(tmp_path):
    torch.manual_seed(0)
    scan, affine = torch.randn(30, 41, 20), np.diag([1.0, 2.0, 3.0, 1.0])
    scan = (scan - scan.mean()) / scan.std(correction=0)
    nib.save(nib.Nifti1Image(scan.numpy(), affine), tmp_path / "scan.nii.gz")
    network = ConfigParser(ConfigParser.load_config_file(EXAMPLE)).get_parsed_content("network_def").eval()
    torch.save(network.state_dict(), tmp_path / "segmenter.pt")

    config = ConfigParser(ConfigParser.load_config_file(EXAMPLE))
    config.update({"dataset_dir": str(tmp_path), "output_dir": str(tmp_path / "out"), "device": "cpu"})
    config["checkpoint"] = str(tmp_path / "segmenter.pt")
    config.get_parsed_content("run")

    saved = nib.load(tmp_path / "out" / "scan_seg.nii.gz")
    with torch.no_grad():
        expected = EDWInferer(24)(scan[None, None], network)[0].argmax(0).numpy()
    assert len(np.unique(expected)) > 1
    assert np.mean(saved.get_fdata() == expected) > 0.999  # Rounding may tip a tie.
    np.testing.assert_allclose(saved.affine, affine)


def test_the_manuals_example_runs():
    (example,) = re.findall(r"```python\n(.*?)```", (EXAMPLE.parents[1] / "edw.md").read_text(encoding="utf-8"), re.S)
    exec(example, names := {})
    assert names["output"].shape == (1, 2, 96, 96, 80)


def test_import_loads_nothing_beyond_monai():
    code = (
        "import sys, monai; before = set(sys.modules); from icnet_bundle import EDWInferer; "
        "print(*set(sys.modules) - before)"
    )
    added = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "icnet_bundle.inferers.edw" in added
    assert [name for name in added if not name.startswith("icnet_bundle.inferers")] == ["icnet_bundle"]
