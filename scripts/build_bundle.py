"""Builds the Model Zoo archive, which runs without an install and holds the default network as TorchScript too.

python scripts/build_bundle.py [FOLDER]     (by default, dist)
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from monai.bundle import ckpt_export

from icnet_bundle import __version__
from icnet_bundle.io import atomic_file

ROOT = Path(__file__).resolve().parents[1]
# `monai.bundle.download` expects the archive's top folder to bear the bundle's name.
NAME = "icnet_brain_registration"
FOLDERS = ("configs", "docs", "icnet_bundle", "models")
FILES = ("CHANGELOG.md", "LICENSE", "README.md", "metadata.json", "pyproject.toml")


def requirements() -> str:
    """The metadata's packages, in the form that pip reads."""
    metadata = json.loads((ROOT / "configs/metadata.json").read_text(encoding="utf-8"))
    core = {"torch": "pytorch_version", "monai": "monai_version", "numpy": "numpy_version"}
    pins = {name: metadata[key] for name, key in core.items()} | metadata["required_packages_version"]
    return "".join(f"{name}=={version}\n" for name, version in pins.items())


def build(output: Path) -> Path:
    archive = output / f"{NAME}_v{__version__}.zip"
    with tempfile.TemporaryDirectory() as staging:
        bundle = Path(staging) / NAME
        for name in FOLDERS:
            shutil.copytree(ROOT / name, bundle / name, ignore=shutil.ignore_patterns("__pycache__", ".*"))
        for name in FILES:
            shutil.copy(ROOT / name, bundle)
        (bundle / "requirements.txt").write_text(requirements(), encoding="utf-8")
        ckpt_export(config_file=str(bundle / "configs/inference.json"), bundle_root=str(bundle))
        with atomic_file(archive) as partial:
            shutil.move(shutil.make_archive(str(bundle), "zip", staging, NAME), partial)
    return archive


if __name__ == "__main__":
    print(build(Path(sys.argv[1]) if sys.argv[1:] else ROOT / "dist"))
