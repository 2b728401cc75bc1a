"""The Model Zoo's checks, for a Python that lacks this package. It works in the current folder.

python tests/bundle_checks.py ARCHIVE SCHEMA FIXED MOVING
"""

import sys
from importlib.util import find_spec
from pathlib import Path

import torch
from monai import bundle

NAME = "icnet_brain_registration"


def check(archive: str, schema: str, fixed: str, moving: str) -> None:
    assert find_spec("icnet_bundle") is None
    root = Path.cwd() / "bundles" / NAME
    files = {"config_file": str(root / "configs/inference.json"), "meta_file": str(root / "configs/metadata.json")}
    bundle.download(name=NAME, url=Path(archive).resolve().as_uri(), bundle_dir=root.parent)
    bundle.verify_metadata(meta_file=files["meta_file"], filepath=schema)

    scripted, metadata, _ = bundle.load(NAME, bundle_dir=root.parent, load_ts_module=True, device="cpu")
    assert "icnet_bundle" not in sys.modules and metadata["network_data_format"]
    pair = torch.rand(2, 2, 12, 17, 9)
    with torch.no_grad():
        torch.save({"pair": pair, "fields": scripted(pair), "weights": scripted.state_dict()}, "scripted.pt")

    bundle.run(config_file=files["config_file"], fixed=fixed, moving=moving, output_dir="result")
    assert Path(sys.modules["icnet_bundle"].__file__).parents[1] == root

    # The run has put the bundle on the path, as the zoo does before these.
    assert bundle.create_workflow(workflow_type="inference", bundle_root=str(root), **files).check_properties() == []
    bundle.verify_net_in_out(net_id="network_def", bundle_root=str(root), **files)
    bundle.ckpt_export(net_id="network_def", filepath="exported.ts", bundle_root=str(root), **files)


if __name__ == "__main__":
    check(*sys.argv[1:])
