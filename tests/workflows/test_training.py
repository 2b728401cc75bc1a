"""Training and evaluation through the bundle's configs."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from monai.bundle import ConfigWorkflow
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training_data import (
    LEFT,
    MIDDLE,
    RIGHT,
    SHORT,
    SMALL_ICNET,
    config_files,
    last_weights,
    read_rows,
    run_bundle,
    train,
    write_dataset,
)

from icnet_bundle import cli
from icnet_bundle.datasets import ScanRecord
from icnet_bundle.errors import InputError
from icnet_bundle.geometry import Image
from icnet_bundle.io import bundle_file, read_field, read_image, read_labels, write_image
from icnet_bundle.losses import SmoothnessLoss
from icnet_bundle.metrics import label_overlap
from icnet_bundle.registration import Model, ModelSettings, Registrar
from icnet_bundle.workflows.cohort import load_cohort
from icnet_bundle.workflows.evaluation import TrainedRun
from icnet_bundle.workflows.evaluator import PairEvaluator
from icnet_bundle.workflows.scoring import DiceHandler, JacobianHandler, LabelHandler, RoundTripHandler

EXACTLY = {"rtol": 0, "atol": 0}
PARTS = ["train", "train", "train", "val", "val", "test"]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def run(dataset, tmp_path_factory):
    """The default recipe, with alignment and spacing left to it."""
    folder = tmp_path_factory.mktemp("run")
    run_bundle(dataset_dir=dataset, output_dir=folder, epochs=2, steps_per_epoch=4, test_last=2)
    return folder


def train_icnet(dataset, output, **overrides):
    return train(dataset, output, "train_paper", **SMALL_ICNET, **overrides)


def command(*overlays, **overrides):
    flags = [f"--{name}={value}" for name, value in overrides.items()]
    return ["-m", "monai.bundle", "run", f"--config_file={config_files(*overlays)}", *flags]


def test_a_run_writes_a_model_its_metrics_and_pictures(run):
    settings = Model.load(run).settings
    assert (settings.network, settings.alignment) == ("PyramidICNet", "centres")
    assert settings.spacing == pytest.approx(1.2 ** (1 / 3), abs=0.01)
    rows = read_rows(run / "metrics.csv")
    assert [row["epoch"] for row in rows] == ["1", "2"]
    assert {"loss", "label", "similarity", "val_dice", "val_folded_share", "val_sdlogj"} <= rows[0].keys()
    assert float(rows[1]["val_round_trip_mm"]) < 0.3
    logged = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.step for event in logged.Scalars("train/loss")] == list(range(1, 9))
    assert len(logged.Scalars("validation/dice")) == 2 and len(logged.Tags()["images"]) == 3


def test_evaluation_scores_the_held_out_people_as_the_command_line_does(dataset, run, tmp_path):
    run_bundle("evaluate", output_dir=run)
    pairs, labels, summary = (read_rows(run / "evaluation" / f"{name}.csv") for name in ("pairs", "labels", "summary"))
    held_out = [("p4", "p5"), ("p5", "p4")]
    expected = [(method, *pair) for method in ("run", "affine", "shipped") for pair in held_out]
    assert [(row["method"], row["fixed"], row["moving"]) for row in pairs] == expected
    assert {int(row["label"]) for row in labels} == {LEFT, MIDDLE, RIGHT} and len(labels) == 18
    assert {"dice", "sensitivity", "ppv", "assd", "hd", "hd95"} <= labels[0].keys()
    mean = {(row["method"], row["metric"]): float(row["mean"]) for row in summary if row["label"] == "all"}
    assert mean["run", "dice"] > 0.7 and mean["run", "landmark_mm"] < 1 and mean["run", "folded_voxels"] == 0
    assert mean["shipped", "sdlogj"] > 0.01  # Its network runs, although these are not brains.

    fixed, moving = (str(dataset / "images" / f"{name}.nii.gz") for name in held_out[0])
    assert cli.run(["register", fixed, moving, "--output", str(tmp_path), "--model", str(run)]) == 0
    carried = read_field(tmp_path / "warp.nii.gz").pull(read_labels(dataset / "labels/p5.nii.gz"), nearest=True)
    overlaps = label_overlap(carried.data, read_labels(dataset / "labels/p4.nii.gz").data)
    assert sum(each.dice for each in overlaps.values()) / 3 == pytest.approx(float(pairs[0]["dice"]), abs=1e-6)


@pytest.mark.parametrize(
    ("overlays", "overrides", "terms"),
    [
        (["train_paper"], {}, {"similarity", "smoothness", "inverse", "folding"}),
        (["train_paper", "train_icnet1"], SMALL_ICNET, {"similarity", "smoothness", "folding"}),
        (["train_paper", "train_icnet2"], SMALL_ICNET, {"similarity", "smoothness", "inverse"}),
        (["train_paper", "train_paper_cpu"], SMALL_ICNET, {"similarity", "smoothness", "inverse", "folding"}),
        (["train_voxelmorph"], {"patch": 8}, {"similarity", "smoothness"}),
        (["train_voxelmorph", "train_voxelmorph_jacobian"], {}, {"similarity", "smoothness", "folding"}),
        (["train_voxelmorph", "train_localnet"], {"network_def#filters": 2}, {"label", "smoothness"}),
        (
            ["train_shipped"],
            {"batch_size": 2},
            {"similarity", "smoothness", "folding", "label", "coarse", "segmentation"},
        ),
    ],
)
def test_each_overlay_trains_with_its_own_terms(dataset, tmp_path, overlays, overrides, terms):
    train(dataset, tmp_path, *overlays, epochs=1, **overrides)
    row = read_rows(tmp_path / "metrics.csv")[0]
    assert {name for name in row if not name.startswith("val_")} == {"epoch", "steps", "learning_rate", "loss", *terms}
    assert sum(float(row[name]) for name in terms) == pytest.approx(float(row["loss"]), rel=1e-5)
    assert Model.load(tmp_path).settings.window == overrides.get("patch", 64 if "voxel" in overlays[0] else 112)


def test_without_labels_a_network_learns_from_similarity_against_a_template(tmp_path):
    dataset = write_dataset(tmp_path / "data", ["a"], labels=False)
    template = write_dataset(tmp_path / "other", ["a", "b"]) / "images/b.nii.gz"
    train_icnet(dataset, tmp_path / "run", template=template, steps_per_epoch=25, clip=0.1)
    first, last = read_rows(tmp_path / "run/metrics.csv")
    assert "val_dice" not in last and float(last["similarity"]) < 0.8 * float(first["similarity"])


def test_volumes_too_thin_for_bfloat16_are_trained_in_float32(dataset, tmp_path):
    trainers = [
        train(dataset, tmp_path / str(on), epochs=1, steps_per_epoch=1, bfloat16=on).trainer for on in (True, False)
    ]
    assert min(trainers[0].batches.shape) == 16
    assert trainers[0].state.output[0]["similarity"] == trainers[1].state.output[0]["similarity"]


def test_a_sheared_scan_scores_perfectly_against_itself(dataset, tmp_path):
    shear = np.array([[1, 0, 0, 0], [0, 1, 0.3, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    paths = [tmp_path / f"{kind}.nii.gz" for kind in ("images", "labels")]
    for path in paths:
        stored = nibabel.load(dataset / path.name.removesuffix(".nii.gz") / "p0.nii.gz")
        nibabel.Nifti1Image(np.asarray(stored.dataobj), shear @ stored.affine).to_filename(path)
    model = replace(Model.load(), settings=ModelSettings(spacing=1, alignment="none", refine=False))
    handlers = [LabelHandler(), JacobianHandler(), RoundTripHandler()]
    case = ScanRecord("a", "a", *paths)
    evaluator = PairEvaluator("cpu", [(case, case)], {"still": lambda: Registrar(model=model)}, val_handlers=handlers)
    evaluator.run()
    assert evaluator.state.metrics["dice"] > 0.99 and evaluator.state.metrics["assd"] < 0.05


def test_scans_with_and_without_labels_train_together(dataset, tmp_path):
    shutil.copytree(dataset, tmp_path / "data", ignore=lambda folder, _: ["p0.nii.gz"] * folder.endswith("labels"))
    (tmp_path / "data/participants.csv").write_text("id,split\n" + "".join(f"p{n},{s}\n" for n, s in enumerate(PARTS)))
    train(tmp_path / "data", tmp_path / "run", epochs=1, steps_per_epoch=3, batch_size=2)
    assert 0 < float(read_rows(tmp_path / "run/metrics.csv")[0]["label"]) < 1


def test_the_config_has_the_ids_that_monai_requires_and_builds_its_network_without_data(dataset, tmp_path):
    workflow = ConfigWorkflow(config_files(), logging_file=False, dataset_dir="nowhere")
    workflow.initialize()
    workflow.network_def.load_state_dict(torch.load(bundle_file("models/model.pt"), weights_only=True))
    folders = {"dataset_dir": str(dataset), "output_dir": str(tmp_path)}
    workflow = ConfigWorkflow(config_files(), logging_file=False, **folders, **SHORT)
    workflow.initialize()
    assert workflow.check_properties() == [] and not (tmp_path / "model.json").exists()


def test_without_data_the_demonstration_runs_in_an_ignored_folder(tmp_path, caplog):
    run_bundle(bundle_root=tmp_path, epochs=1, steps_per_epoch=1, spacing=8, validation_pairs=1)
    assert "DEMONSTRATION" in caplog.text
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]
    assert Model.load(tmp_path / "runs/demonstration").settings.alignment == "brain"
    assert float(read_rows(tmp_path / "runs/demonstration/metrics.csv")[0]["val_dice"]) > 0.4


class Killed(BaseException):
    pass


def test_a_run_stopped_at_each_write_in_turn_reaches_the_same_weights(dataset, tmp_path, monkeypatch):
    run, tmp_path = tmp_path / "whole", tmp_path / "stopped"
    train(dataset, run, steps_per_epoch=1)
    stops, replace = ["model.json", "model.pt", "metrics.csv", "checkpoint.pt", "metrics.csv"], Path.replace

    def stop_instead(partial, target):
        if stops and Path(target).name == stops[0] and (len(stops) > 1 or (tmp_path / "checkpoint.pt").exists()):
            raise Killed(stops.pop(0))
        return replace(partial, target)

    monkeypatch.setattr(Path, "replace", stop_instead)
    while stops:
        with pytest.raises(Killed):
            train(dataset, tmp_path, steps_per_epoch=1)
    for _ in range(2):  # the second time, nothing is left to do
        train(dataset, tmp_path, steps_per_epoch=1)
        torch.testing.assert_close(last_weights(tmp_path), last_weights(run), **EXACTLY)
        torch.testing.assert_close(torch.load(tmp_path / "model.pt"), torch.load(run / "model.pt"), **EXACTLY)
        assert read_rows(tmp_path / "metrics.csv") == read_rows(run / "metrics.csv")


def test_a_killed_process_resumes_to_the_same_weights(dataset, tmp_path):
    settings = {**SHORT, "epochs": 3, "steps_per_epoch": 8}
    arguments = command("train_paper", dataset_dir=dataset, output_dir=tmp_path / "killed", **SMALL_ICNET, **settings)
    with subprocess.Popen([sys.executable, "-u", *arguments], stdout=subprocess.PIPE, text=True) as process:
        assert any("Epoch 1 of 3" in line for line in process.stdout)
        process.kill()
    assert len(read_rows(tmp_path / "killed/metrics.csv")) < 3
    for name in ("killed", "whole"):
        train_icnet(dataset, tmp_path / name, **settings)
    torch.testing.assert_close(last_weights(tmp_path / "killed"), last_weights(tmp_path / "whole"), **EXACTLY)


def test_a_worse_epoch_or_a_nan_leaves_the_good_files_alone(dataset, tmp_path, monkeypatch):
    train_icnet(dataset, tmp_path, epochs=1)
    best = (tmp_path / "model.pt").read_bytes()
    monkeypatch.setattr(DiceHandler, "score", lambda _, pair: pair.scores.overall.update(dice=0.0))
    train_icnet(dataset, tmp_path, epochs=2)
    last = (tmp_path / "checkpoint.pt").read_bytes()
    monkeypatch.setattr(SmoothnessLoss, "forward", lambda _, field: field.mean() * torch.nan)
    with pytest.raises(InputError, match="step 5: the loss's smoothness turned NaN"):
        train_icnet(dataset, tmp_path, epochs=3)
    assert (tmp_path / "model.pt").read_bytes() == best and (tmp_path / "checkpoint.pt").read_bytes() == last


def test_a_folder_with_a_run_of_other_data_or_settings_is_refused(dataset, tmp_path):
    data, output = shutil.copytree(dataset, tmp_path / "moved"), tmp_path / "run"
    train_icnet(dataset, output, epochs=1)
    train_icnet(data, output, epochs=1)
    with pytest.raises(InputError, match=r"other settings \(learning_rate was 0.0005 and is now 0.1\)"):
        train_icnet(data, output, learning_rate=0.1, overwrite="false")
    image = read_image(data / "images/p3.nii.gz")
    write_image(data / "images/p3.nii.gz", Image(image.data + 1, image.grid))
    with pytest.raises(InputError, match=r"other data \(p3 differs\)"):
        train_icnet(data, output)
    before = read_rows(output / "metrics.csv")
    train_icnet(data, output, epochs=1, seed=1, overwrite=True)
    assert read_rows(output / "metrics.csv") != before


def test_a_model_whose_run_was_tidied_up_is_not_replaced(dataset, tmp_path):
    train_icnet(dataset, tmp_path, epochs=1)
    for name in ("checkpoint.pt", "metrics.csv"):
        (tmp_path / name).unlink()
    with pytest.raises(InputError, match="has lost its checkpoint"):
        train_icnet(dataset, tmp_path, epochs=1)


def test_the_networks_own_folds_and_inverse_are_scored_before_the_pipeline_mends_them(dataset):
    class Zigzag(torch.nn.Module):
        def forward(self, pair):
            fields = pair.new_zeros(len(pair), 6, *pair.shape[2:])
            fields[:, 0] = 1.5 * torch.tensor([1.0, 0, -1, 0]).repeat(9)[: pair.shape[2], None, None]
            return fields

    model, cohort = Model(Zigzag(), ModelSettings(spacing=1, alignment="centres", refine=False)), load_cohort(dataset)
    methods, handlers = {"zigzag": lambda: Registrar(model=model)}, [JacobianHandler(), RoundTripHandler()]
    evaluator = PairEvaluator("cpu", cohort.pairs(cohort.cases), methods, val_handlers=handlers)
    evaluator.run()
    scores = evaluator.state.metrics
    assert scores["folded_share"] == 0 and scores["network_folded_share"] == pytest.approx(0.75, abs=0.05)
    assert scores["round_trip_mm"] < 0.1 and scores["network_round_trip_mm"] == pytest.approx(0.75, abs=0.1)


def scored(run, dataset):
    return {fixed.id for fixed, _ in TrainedRun(run).held_out_pairs(load_cohort(dataset))}


def test_people_are_recognised_by_their_files_and_namesakes_are_left_out(dataset, run, tmp_path, caplog):
    renamed = tmp_path / "renamed/images"
    renamed.mkdir(parents=True)
    for number in range(6):
        shutil.copy(dataset / f"images/p{number}.nii.gz", renamed / f"q{number}.nii.gz")
    assert scored(run, renamed.parent) == {"q4", "q5"}
    other = write_dataset(tmp_path / "other", [*(f"spare{n}" for n in range(6)), *(f"p{n}" for n in range(8))], False)
    for spare in other.glob("*/spare*"):
        spare.unlink()
    trained = {person for person, part in TrainedRun(run).record["split"].items() if part == "training"}
    assert scored(run, other) == {f"p{n}" for n in range(8)} - trained and "people of the same names" in caplog.text
    with pytest.raises(InputError, match="--test_last: is set by training"):
        run_bundle("evaluate", output_dir=run, test_last=3)


def test_whom_the_starting_weights_trained_on_is_not_scored(dataset, tmp_path):
    data = shutil.copytree(dataset, tmp_path / "data")
    for name, parts, start in (("first", PARTS, "scratch"), ("second", PARTS[::-1], str(tmp_path / "first"))):
        (data / "participants.csv").write_text("id,split\n" + "".join(f"p{n},{s}\n" for n, s in enumerate(parts)))
        train_icnet(data, tmp_path / name, epochs=1, start_from=start)
    with pytest.raises(InputError, match="nobody is left to score"):
        scored(tmp_path / "second", data)


@pytest.mark.parametrize(
    ("overlays", "overrides", "message"),
    [
        ([], {"epoch": 3}, "--epoch: there is no such setting; did you mean --epochs"),
        ([], {"train#datset": 3}, "--train#datset: there is no such setting"),
        ([], {"output_dir": "run#2"}, "--output_dir: MONAI turns # into ::"),
        ([], {"epochs": 0}, "--epochs: must be a whole number"),
        ([], {"learning_rate": -1}, "--learning_rate: must be a positive number"),
        ([], {"clip": "none"}, "--clip: must be a number"),
        ([], {"loss#smoothness_weight": (0, 5)}, "--loss#smoothness_weight: must be a number"),
        ([], {"device": "gpu"}, "device gpu: can't be used"),
        (["train_paper"], {"loss#inverse#form": "literal"}, "form must be one of"),
        ([], {"patch": 12}, "--patch: must be a multiple of 8"),
        ([], {"alignment": "brains"}, "alignment must be one of"),
        ([], {"output_dir": bundle_file("models"), "overwrite": True}, "holds a shipped model"),
        (["train_paper"], {"start_from": "default"}, "holds another network"),
        (["train_voxelmorph", "train_localnet"], {"ignored_labels": [LEFT, MIDDLE, RIGHT]}, "has no similarity term"),
        (["evaluate"], {}, "holds no trained run"),
    ],
)
def test_bad_settings_stop_before_training(dataset, tmp_path, overlays, overrides, message):
    with pytest.raises(InputError, match=message):
        train(dataset, tmp_path, *overlays, **overrides)
    assert not (tmp_path / "model.json").exists()


def test_the_command_ends_a_refusal_with_one_line_and_code_2(tmp_path):
    ended = subprocess.run([sys.executable, *command(dataset_dir=tmp_path)], capture_output=True, text=True)
    assert ended.returncode == 2 and "Traceback" not in ended.stderr
    assert ended.stderr.splitlines()[-1] == f"error: {tmp_path}: has no images/ folder"


def test_torchrun_trains_and_evaluates_with_two_processes(dataset, tmp_path):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    folders = {"dataset_dir": dataset, "output_dir": tmp_path / "two"}
    said = ""
    for arguments in (
        command("train_paper", **folders, **SMALL_ICNET, **SHORT, bfloat16=False),
        command("evaluate", **folders),
    ):
        said += subprocess.check_output([*launcher, *arguments], text=True, timeout=300)
    assert [said.count(line) for line in ("Training ICNet at", "The split has", "Scoring the")] == [1, 1, 1]
    assert json.loads((tmp_path / "two/run.json").read_text())["config"]["processes"] == 2
    assert [row["method"] for row in read_rows(tmp_path / "two/evaluation/pairs.csv")][::2] == [
        "run",
        "affine",
        "shipped",
    ]
    # The paper's recipe has no augmentation, so two processes see just what one sees with twice the batch.
    train_icnet(dataset, tmp_path / "one", batch_size=2, bfloat16=False)
    torch.testing.assert_close(last_weights(tmp_path / "two"), last_weights(tmp_path / "one"), atol=1e-4, rtol=0)
