"""The archive, as the Model Zoo checks it and as its users load it."""

import json
import os
import re
import runpy
import zipfile
from pathlib import Path

import pytest
import torch
from bundle_support import METADATA, PINS, ROOT, link_packages, run_isolated, write_small_pair
from monai import bundle

from icnet_bundle import ICNet, __version__
from icnet_bundle.io import RESULT_FILES, read_report
from icnet_bundle.registration import Model

NAME = "icnet_brain_registration"
TEXT_FIELDS = "schema version monai_version pytorch_version numpy_version task description authors copyright"


@pytest.fixture(scope="module")
def schema(tmp_path_factory) -> Path:
    """The file that MONAI_META_SCHEMA names. Without it, the fields that MONAI's schema requires."""
    if named := os.environ.get("MONAI_META_SCHEMA"):
        return Path(named).resolve(strict=True)  # MONAI would download a missing one
    tensor = {"required": ["type", "format", "num_channels", "spatial_shape", "dtype", "value_range"]}
    sides = {side: {"additionalProperties": tensor} for side in ("inputs", "outputs")}
    fields = {name: {"type": "string"} for name in TEXT_FIELDS.split()} | {
        "required_packages_version": {"type": "object"},
        "network_data_format": {"required": list(sides), "properties": sides},
    }
    path = tmp_path_factory.mktemp("schema") / "schema.json"
    path.write_text(json.dumps({"required": list(fields), "properties": fields}))
    return path


@pytest.fixture(scope="module")
def archive(tmp_path_factory) -> Path:
    return runpy.run_path(str(ROOT / "scripts/build_bundle.py"))["build"](tmp_path_factory.mktemp("dist"))


@pytest.fixture(scope="module")
def checked(archive, schema, tmp_path_factory) -> Path:
    """The folder in which `bundle_checks.py` has passed, with only the metadata's packages."""
    folder = tmp_path_factory.mktemp("zoo")
    words = [ROOT / "tests/bundle_checks.py", archive, schema, *write_small_pair(folder)]
    run_isolated(words, [link_packages(PINS, folder / "site")], folder)
    return folder


def assert_weights(found: dict, model: str = "default") -> None:
    torch.testing.assert_close(dict(found), dict(Model.load(model).network.state_dict()), rtol=0, atol=0)


def test_the_metadata_has_one_text_and_the_package_version():
    assert (ROOT / "metadata.json").read_bytes() == (ROOT / "configs/metadata.json").read_bytes()
    assert METADATA["version"] == __version__ and __version__ in METADATA["changelog"]
    assert f"\n## {__version__}\n" in (ROOT / "CHANGELOG.md").read_text()
    assert all(re.fullmatch(r"\d+(\.\d+)+", pin) for pin in PINS.values())


def test_the_schema_is_one_that_can_refuse(schema, tmp_path):
    broken = tmp_path / "metadata.json"
    broken.write_text(json.dumps({key: value for key, value in METADATA.items() if key != "authors"}))
    with pytest.raises(ValueError, match="authors"):
        bundle.verify_metadata(meta_file=str(broken), filepath=schema)


def test_the_archive_has_the_files_that_the_zoo_asks_for(archive):
    with zipfile.ZipFile(archive) as opened:
        sizes = {entry.filename: entry.file_size for entry in opened.infolist()}
    wanted = "LICENSE configs/metadata.json configs/inference.json models/model.pt docs/README.md docs/data_license.txt"
    assert all(sizes[f"{NAME}/{name}"] > 0 for name in wanted.split())
    assert all(name.startswith(f"{NAME}/") and "__pycache__" not in name for name in sizes)
    assert max(sizes.values()) < 25e6


def test_the_archives_requirements_are_the_metadatas_packages(archive):
    lines = zipfile.Path(archive, f"{NAME}/requirements.txt").read_text().splitlines()
    assert dict(line.split("==") for line in lines) == PINS
    assert archive.name in (ROOT / "docs/bundle.md").read_text()


def test_inference_runs_from_the_archive_alone(checked):
    assert {path.name for path in (checked / "result").iterdir()} == set(RESULT_FILES)
    assert read_report(checked / "result")["status"] == "ok"


def test_torchscript_is_the_shipped_network(checked):
    scripted = torch.load(checked / "scripted.pt", weights_only=True)
    assert_weights(scripted["weights"])
    assert_weights(torch.jit.load(checked / "exported.ts", map_location="cpu").state_dict())
    with torch.no_grad():
        expected = Model.load().network(scripted["pair"])
    assert expected.abs().max() > 0.1
    torch.testing.assert_close(scripted["fields"], expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("workflow_type", ["train", "inference"])
def test_load_gives_the_shipped_weights(checked, workflow_type):
    network = bundle.load(NAME, bundle_dir=checked / "bundles", workflow_type=workflow_type, device="cpu")
    assert_weights(network.state_dict())


def test_the_manuals_python_examples_run(checked, monkeypatch):
    monkeypatch.chdir(checked)
    names: dict = {}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs/bundle.md").read_text(), re.DOTALL):
        exec(example, names)
    for name, model in {"network": "default", "scripted": "default", "paper": "paper"}.items():
        assert_weights(names[name].cpu().state_dict(), model)
    assert isinstance(names["paper"], ICNet)
    assert names["paper"].arguments == Model.load("paper").network.arguments
