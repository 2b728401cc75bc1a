"""`icnet template`, `longitudinal` and `morphometry`, on brains whose sizes and changes are known."""

import csv
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from brains import ball, brain, grid, noisy, pose, waves, world

from icnet_bundle import Route, apply, io, longitudinal, morphometry, template
from icnet_bundle.cli import run
from icnet_bundle.commands import COMMANDS
from icnet_bundle.errors import InputError
from icnet_bundle.geometry import Image
from icnet_bundle.registration import ModelSettings, Registrar
from icnet_bundle.studies import batch_job
from icnet_bundle.studies.group import Group
from icnet_bundle.studies.reconciling import reconcile
from icnet_bundle.transforms import Affine, DisplacementField, resample

ROOMY = grid((-4.5, 5, 4.7), (8, 0, 5), (1, 2, 0), (215, 250, 215))
SIZES = {"small": 0.85, "middle": 0.95, "large": 1.15}
SWELLING = (10, -12, 18)


def volumes(folder):
    with open(Path(folder) / "volumes.csv") as file:
        return {(row["scan"], int(row["label"])): float(row["volume_mm3"] or "nan") for row in csv.DictReader(file)}


def volume_of(image):
    return float(image.data.double().sum()) * image.grid.voxel_volume


def forbid_registration(monkeypatch):
    monkeypatch.setattr(Registrar, "_register", lambda *_: pytest.fail("it registered again"))


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A template of one brain in three sizes, two of them bent in opposite ways, and of a broken file."""
    folder = tmp_path_factory.mktemp("study")
    for number, (name, size) in enumerate(SIZES.items()):
        bent = waves(grid(), 4 * (number - 1)).pull(brain())
        placed = Affine(np.linalg.inv(pose((6 * number, 0, -5), (4, -3 * number, 2), size)))
        scan = resample(bent, placed, ROOMY, antialias=True)
        io.write_image(folder / f"scans/{name}.nii.gz", scan)
        io.write_image(folder / f"tissue/{name}.nii.gz", Image((scan.data > 60).float(), ROOMY))
    (folder / "scans/broken.nii.gz").write_text("x")
    (folder / "model").mkdir()
    shutil.copy(io.bundle_file("models/model.pt"), folder / "model")
    (folder / "model/model.json").write_text(ModelSettings(spacing=4.5).to_json())
    outcome = template(folder / "scans", folder / "group", model=folder / "model", preset="fast")
    assert outcome.status == "failed" and [reason[:6] for reason in outcome.reasons] == ["broken"]
    return folder


def test_a_template_has_the_mean_size_and_shape(study):
    tissue, mask = io.read_image(study / "group/template.nii.gz"), io.read_mask(study / "group/template_mask.nii.gz")
    assert torch.equal(mask.data, tissue.data > 0)
    points = world(mask.grid)[:, mask.data].T.numpy()
    moves, mean_size = [], np.prod(list(SIZES.values())) ** (1 / 3)
    for name, size in SIZES.items():
        result = io.StoredResult(study / "group" / name)
        assert np.linalg.det(result.affine) ** (1 / 3) == pytest.approx(size / mean_size, rel=0.015)
        assert result.report["decisions"]["one_person"] is False
        moves.append(result.forward.then(Affine(result.affine).inverted()).map_points(points) - points)
    lengths = np.linalg.norm([*moves, np.mean(moves, 0)], axis=-1).mean(1)
    assert max(lengths[1], lengths[3]) < 0.3 * min(lengths[0], lengths[2])


def test_a_template_resumes_and_is_not_replaced_unasked(study, monkeypatch):
    forbid_registration(monkeypatch)
    options = {"model": study / "model", "preset": "fast"}
    assert "3 ok" in template(study / "scans", study / "group", **options).summary
    with pytest.raises(InputError, match="was made from other scans or settings; pass --overwrite"):
        template([study / "scans/small.nii.gz", study / "scans/large.nii.gz"], study / "group", **options)
    with pytest.raises(InputError, match="holds the scans"):
        template(study / "scans", study / "scans")
    with pytest.raises(InputError, match="at least two readable"):
        template([study / "scans/small.nii.gz", study / "scans/broken.nii.gz"], study / "two")


def test_two_processes_finish_the_last_round_alike_in_another_order(study):
    max(shutil.copytree(study / "group/.icnet-work", study / "shared/.icnet-work").glob("*draft*")).unlink()
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node", "2"]
    scans = [study / f"scans/{name}.nii.gz" for name in SIZES]
    words = ["template", *scans, "--output", study / "shared", "--model", study / "model", "--preset", "fast"]
    done = subprocess.run([*launcher, "-m", "icnet_bundle.cli", *words], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("3 scans: 3 ok") == 1, done.stderr
    one, other = (io.read_image(study / name / "template.nii.gz") for name in ("group", "shared"))
    assert one.grid.matches(other.grid) and (one.data - other.data).abs().mean() < 1e-3


def test_log_jacobians_give_each_brains_size_and_nothing_around_it(study, tmp_path):
    mask = io.read_mask(study / "group/template_mask.nii.gz")
    x, _, z = world(mask.grid)
    atlas = Image(torch.where(z > z.max() - 1, 9, mask.data * (1 + (x > 0))), mask.grid)
    outcome = morphometry(study / "group", tmp_path, labels=atlas, fwhm=12, spacing=6)
    assert outcome.status == "failed" and any(note.endswith("inside its skull: 9") for note in outcome.notes)
    inside, table = io.read_mask(tmp_path / "mask.nii.gz").data, volumes(tmp_path)
    maps = torch.stack([io.read_image(tmp_path / f"maps/{name}.nii.gz").data for name in SIZES])
    logs = 3 * np.log(list(SIZES.values()))
    np.testing.assert_allclose(maps[:, inside].mean(1), logs - logs.mean(), atol=0.04)
    assert (maps != 0).sum() < 1.05 * 3 * inside.sum()
    for name, expected in {"mean": maps.mean(0), "deviation": maps.std(0)}.items():
        torch.testing.assert_close(io.read_image(tmp_path / f"{name}.nii.gz").data, expected * inside)
    assert table["large", 1] / table["small", 1] == pytest.approx((1.15 / 0.85) ** 3, rel=0.05)
    assert np.isnan(table["large", 9])


def test_tissue_maps_keep_their_volume(study, tmp_path):
    mask = study / "group/template_mask.nii.gz"
    words = ["morphometry", study / "group", "--image", study / "tissue", "--labels", mask, "--fwhm", 8, "-o", tmp_path]
    assert run(list(map(str, words))) == 2
    for name in SIZES:
        native = volume_of(io.read_image(study / f"tissue/{name}.nii.gz"))
        assert volume_of(io.read_image(tmp_path / f"maps/{name}.nii.gz")) == pytest.approx(native, rel=1e-4)
        assert volumes(tmp_path)[name, 1] == pytest.approx(native, rel=0.01)


def test_morphometry_spares_other_files(study, tmp_path):
    (tmp_path / "mask.nii.gz").write_text("mine")
    with pytest.raises(InputError, match="is not from icnet morphometry"):
        morphometry(study / "group", tmp_path)
    for atlas in (study / "tissue/small.nii.gz", Image(brain("mni152").data > 0, replace(grid(), space="mni"))):
        with pytest.raises(InputError, match="does not lie in the space of the batch's template"):
            morphometry(study / "group", tmp_path / "new", labels=atlas)


@pytest.fixture(scope="module")
def visits(tmp_path_factory):
    """Three visits of a brain whose middle swells, each in its own pose, with the true growth of a ball there."""
    folder, source, growth = tmp_path_factory.mktemp("visits"), brain(on=grid((2, 2, 2))), {}
    offsets = world(source.grid) - torch.tensor(SWELLING).view(3, 1, 1, 1)
    for number, name in enumerate(["year0", "year2", "year5"]):
        moves = offsets * -0.04 * number * (-offsets.square().sum(0) / 30**2).exp()
        swelling, on = (
            DisplacementField(moves, source.grid, np.eye(4)),
            grid((3.2, -3.4, 3 + number / 3), (0, number, 9)),
        )
        placed = Affine(pose((3 * number, 0, -2 * number), (number, -2 * number, 0))).then(swelling)
        io.write_image(folder / f"{name}.nii.gz", noisy(resample(source, placed, on, antialias=True), number))
        growth[name] = float(
            swelling.inverted().jacobian_determinant(source.grid)[ball(source.grid, SWELLING, 20)].mean()
        )
    first = io.read_grid(folder / "year0.nii.gz")
    labels = ball(first, SWELLING, 20) + 2 * ball(first, (-35, -70, -10)) + 3 * ball(first, (70, 65, 80), 8)
    io.write_image(folder / "labels.nii.gz", Image(labels, first))
    scans = [folder / f"{name}.nii.gz" for name in growth]
    assert longitudinal(scans, folder / "person", labels=folder / "labels.nii.gz").status == "ok"
    return folder, scans, growth


def test_three_visits_show_their_true_change(visits):
    folder, _, growth = visits
    table, labels = volumes(folder / "person"), io.read_labels(folder / "labels.nii.gz")
    assert table["year0", 1] == pytest.approx(volume_of(Image(labels.data == 1, labels.grid)))
    for name in ("year2", "year5"):
        assert 0.65 < (table[name, 1] / table["year0", 1] - 1) / (growth[name] - 1) < 1.1  # Coarse voxels miss some.
        assert table[name, 2] / table["year0", 2] == pytest.approx(1, abs=0.04) and np.isnan(table[name, 3])
    stored = Route([folder / "person/year5", f"{folder}/person/year0,inverse"]).jacobian().data
    assert float(stored[labels.data == 1].mean()) == pytest.approx(table["year5", 1] / table["year0", 1], abs=0.005)
    change = io.read_image(folder / "person/change_year0_to_year5.nii.gz").data
    swollen = Route(folder / "person/year0").labels(labels).data == 1
    assert float(change[swollen].exp().mean()) == pytest.approx(table["year5", 1] / table["year0", 1], abs=0.01)
    assert not change[~io.read_mask(folder / "person/change_mask.nii.gz").data].any()


def test_a_stranger_is_left_out_and_swapping_inverts_the_change(visits, tmp_path):
    _, (first, _, last), _ = visits
    io.write_image(stranger := tmp_path / "stranger.nii.gz", brain("mni152", grid((4, 4, 4))))
    outcome = longitudinal([first, stranger, last], tmp_path / "there")
    assert len(outcome.reasons) == 1 and "stranger: failed" in outcome.reasons[0] and "one person" in outcome.reasons[0]
    assert longitudinal([last, first], tmp_path / "back").status == "ok"
    there = io.read_image(tmp_path / "there/change_year0_to_year5.nii.gz").data
    back = io.read_image(tmp_path / "back/change_year5_to_year0.nii.gz").data
    assert there.max() > 0.1 and (there + back).abs().max() < 1e-5


def test_visits_resume_and_take_a_chain(visits, tmp_path, monkeypatch):
    folder, scans, _ = visits
    io.write_image(standard := tmp_path / "standard.nii.gz", expected := brain(on=grid((5, 5, 5))))
    onward = Registrar(transform="rigid")(standard, folder / "person/template.nii.gz")
    assert not apply(
        [folder / "person/year2", onward], tmp_path / "out.nii.gz", image=scans[1], no_antialias=True
    ).notes
    found = io.read_image(tmp_path / "out.nii.gz").data
    assert torch.stack([found.flatten(), expected.data.flatten()]).corrcoef()[0, 1] > 0.97
    forbid_registration(monkeypatch)
    assert run(["longitudinal", *map(str, scans), "--output", str(folder / "person")]) == 0
    assert (folder / "person/volumes.csv").exists()
    with pytest.raises(InputError, match="give the labelled scan first"):
        longitudinal(scans[::-1], folder / "person", labels=folder / "labels.nii.gz")
    with pytest.raises(InputError, match="are two people"):
        longitudinal([shutil.copy(scans[0], tmp_path / f"sub-{n}_T1w.nii.gz") for n in (1, 2)], tmp_path / "two")


def test_a_pair_that_ran_out_of_memory_is_tried_again(visits, tmp_path, monkeypatch):
    folder, scans, _ = visits
    work = shutil.copytree(folder / "person/.icnet-work", tmp_path / ".icnet-work")
    for file in work.glob("*average*"):
        file.unlink()
    held = {file: file.read_bytes() for file in work.glob("*.npz")}
    kept = max(held)
    for file in held.keys() - {kept}:
        file.unlink()

    def out_of_memory(*_, **__):
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(Registrar, "__call__", out_of_memory)
        assert "1 failed, 2 ok" in longitudinal(scans, tmp_path).summary
    for file, content in held.items():  # Stands in for registering what is not stored.
        if not file.exists():
            file.write_bytes(content)
    assert longitudinal(scans, tmp_path).status == "ok"
    one, other = (io.read_image(at / "change_year0_to_year5.nii.gz").data for at in (tmp_path, folder / "person"))
    assert torch.equal(one, other)


def test_a_finished_group_reads_each_scan_once_and_names_its_baseline(visits, monkeypatch):
    folder, scans, _ = visits
    forbid_registration(monkeypatch)
    monkeypatch.setattr(
        batch_job, "read_image", lambda one: pytest.fail(str(one)) if one in scans else io.read_image(one)
    )
    outcome = longitudinal(folder / "year*.nii.gz", folder / "person")
    assert "Baseline: year0" in outcome.summary and any("comes first by name" in note for note in outcome.notes)


def test_visits_that_are_mixed_up_are_refused(visits, tmp_path):
    folder, (first, *_), _ = visits
    for name in ("pre", "post"):  # One protocol gives both the same grid.
        shutil.copy(first, tmp_path / f"{name}.nii.gz")
    for name, message in {"pre_labels": "is named like pre", "labels": "is also given as a visit"}.items():
        with pytest.raises(InputError, match=message):
            longitudinal(
                tmp_path, tmp_path / "out", labels=shutil.copy(folder / "labels.nii.gz", tmp_path / f"{name}.nii.gz")
            )
    (tmp_path / "list.csv").write_text("person,image\nanna,pre.nii.gz\nben,post.nii.gz\n")
    with pytest.raises(InputError, match="anna and ben: are two people"):
        longitudinal(tmp_path / "list.csv", tmp_path / "out")


def test_a_scan_that_is_given_twice_is_named(visits, tmp_path):
    _, (first, *_), _ = visits
    group = Group(
        [first, copy := shutil.copy(first, tmp_path / "copy.nii.gz")], tmp_path / "out", Registrar(), None, None
    )
    with group.held([], overwrite=False):
        assert group.notes == [f"{copy}: is the same image as {first}, so it counts twice"]


def test_a_coarse_visit_does_not_spoil_what_the_others_agree_on():
    on = grid((6, 6, 6), extent=(120, 130, 110))
    swelling = 0.1 * world(on) * (-world(on).square().sum(0) / 25**2).exp()
    # Only c has swollen. The thick slices of b miss half of that, and equal weights would take a sixth from a to c.
    shares = {("a", "b"): 0, ("a", "c"): 1, ("b", "c"): 0.5}
    pairs = {pair: partial(DisplacementField, share * swelling, on, np.eye(4)) for pair, share in shares.items()}
    equal = {"a": -1 / 3, "b": -1 / 6, "c": 1 / 2}
    forwards = {name: DisplacementField(share * swelling, on, np.eye(4)) for name, share in equal.items()}
    reconcile(forwards, pairs, {"a": 1, "b": 5, "c": 1})
    a, b, c = (one.displacement for one in forwards.values())
    assert float(((c - a) * swelling).sum() / swelling.square().sum()) == pytest.approx(1, abs=0.07)
    assert (a + b + c).abs().max() < 1e-3


@pytest.mark.parametrize("page", ["templates", "longitudinal", "morphometry"])
def test_the_manual_gives_commands_that_parse(page):
    text = (Path(__file__).parents[2] / f"docs/{page}.md").read_text(encoding="utf-8")
    lines = [line.split() for line in re.findall(r"^icnet (.*)", text, re.M)]
    assert lines and all(COMMANDS[name].parse(words)["output"] for name, *words in lines)
