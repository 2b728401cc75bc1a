"""The paper's preparation, on Colin27 itself in another pose and with a made-up skull."""

import shutil

import numpy as np
import pytest
import torch

from icnet_bundle.datasets import list_dataset
from icnet_bundle.datasets.splits import split_of_folder
from icnet_bundle.errors import InputError
from icnet_bundle.geometry import Image, dilate, regrid
from icnet_bundle.io import Points, read_image, read_labels, read_points, write_image, write_json, write_points
from icnet_bundle.registration import Registrar
from icnet_bundle.studies.prepare import paper_grid, prepare, prepare_scan

POSE = np.array([[0.93, -0.14, 0, 20], [0.14, 0.95, 0.05, -30], [0, -0.05, 0.9, 10], [0, 0, 0, 1]])
# In Colin27's world.
PLACES = {"thalamus": (10, -18, 8), "frontal": (-25, 40, 15), "cerebellum": (25, -65, -38)}


def at(image, place):
    return image.data[tuple((image.grid.to_voxel @ [*place, 1])[:3].round().astype(int))]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    inputs, output = tmp_path_factory.mktemp("heads"), tmp_path_factory.mktemp("prepared")
    template = read_image("colin27")
    grid = template.grid.cropped([-10] * 3, np.add(template.grid.shape, 10)).with_spacing(2.5)
    brain = regrid(template, grid, average=True)
    head = 7 * brain + 900 * (dilate(brain > 0, 5) & ~dilate(brain > 0, 3))
    labels = torch.zeros(grid.shape, dtype=torch.int32)
    for label, place in enumerate(PLACES.values(), 2001):
        labels[tuple(slice(n - 2, n + 3) for n in (grid.to_voxel @ [*place, 1])[:3].round().astype(int))] = label
    posed = grid.moved(POSE)
    upright = posed.without_shear()
    write_image(inputs / "images/sub-1_T1w.nii.gz", Image(regrid(Image(head, posed), upright), upright))
    write_image(
        inputs / "labels/sub-1_dseg.nii.gz", Image(regrid(Image(labels, posed), upright, nearest=True), upright)
    )
    points = Points(np.array(list(PLACES.values())) @ POSE[:3, :3].T + POSE[:3, 3], (("name", list(PLACES)),))
    write_points(inputs / "landmarks/sub-1.csv", points)
    (inputs / "participants.csv").write_text("id,split\nsub-1,training\n")
    assert prepare(inputs, output).status == "ok"
    return inputs, output


def test_the_scan_is_stripped_aligned_matched_and_z_scored(folders):
    (case,) = list_dataset(folders[1])
    image, template = read_image(case.image), regrid(read_image("colin27"), paper_grid())
    assert image.grid.shape == (144, 192, 160) and image.grid.matches(paper_grid()) and case.person == "sub-1"
    assert (float(image.data.mean()), float(image.data.std())) == pytest.approx((0, 1), abs=1e-3)
    kept = image.data > image.data.min()
    assert at(image, PLACES["cerebellum"]) == image.data.min() < at(image, PLACES["frontal"])
    assert not (kept & ~dilate(template > 0, 7)).any()
    assert torch.corrcoef(torch.stack([image.data[kept], template[kept]]))[0, 1] > 0.8
    shares = torch.tensor([0.1, 0.3, 0.5, 0.9])
    ours, theirs = (image.data[kept] - image.data.min()).quantile(shares), template[template > 0].quantile(shares)
    assert ours / ours[-1] == pytest.approx(theirs / theirs[-1], abs=0.02)


def test_labels_landmarks_and_the_split_come_along(folders):
    (case,) = list_dataset(folders[1])
    labels, points = read_labels(case.labels), read_points(case.landmarks)
    assert [int(at(labels, place)) for place in PLACES.values()] == [2001, 2002, 0]
    assert points.names == list(PLACES) and np.abs(points.positions - list(PLACES.values())).max() < 1.5
    assert (folders[1] / "participants.csv").read_text().endswith("sub-1,training\n")


def test_finished_scans_are_kept_and_other_files_are_safe(folders, tmp_path):
    inputs, output = folders
    assert prepare(inputs, output).summary == "Prepared 1 of 1 scans (1 earlier)"
    write_image(tmp_path / "images/other.nii.gz", read_image(inputs / "images/sub-1_T1w.nii.gz"))
    with pytest.raises(InputError, match="prepared from other inputs"):
        prepare(tmp_path, output)
    with pytest.raises(InputError, match="holds the inputs"):
        prepare(inputs, inputs, overwrite=True)
    with pytest.raises(InputError, match="holds images, which this release of icnet prepare did not write"):
        prepare(inputs, tmp_path, overwrite=True)


def test_copied_tables_follow_their_source_and_never_replace_a_users_edit(folders, tmp_path):
    inputs, output = (shutil.copytree(folder, tmp_path / folder.name) for folder in folders)
    (inputs / "participants.csv").unlink()
    write_json(inputs / "dataset.json", {"test": ["images/sub-1_T1w.nii.gz"]})
    (inputs / "label_names.csv").write_text("index,name\n1,old\n")
    prepare(inputs, output)
    assert split_of_folder(output, list_dataset(output)) == {"sub-1": "test"}
    (output / "label_names.csv").write_text("mine")
    prepare(inputs, output)
    (inputs / "label_names.csv").write_text("index,name\n1,new\n")
    with pytest.raises(InputError, match=r"label_names.csv: differs from .* --overwrite"):
        prepare(inputs, output)
    assert (output / "label_names.csv").read_text() == "mine"
    prepare(inputs, output, overwrite=True)
    assert (output / "label_names.csv").read_text().endswith("new\n")


def test_scans_of_another_pipeline_are_not_kept_beside_new_ones(folders, monkeypatch):
    monkeypatch.setattr(Registrar, "identity", lambda *_: {"pipeline": "later"})
    with pytest.raises(InputError, match="another version of the pipeline"):
        prepare(*folders)


def test_a_bad_scan_is_named_and_costs_the_others_nothing(folders, tmp_path):
    inputs, output = (shutil.copytree(folder, tmp_path / folder.name) for folder in folders)
    blank = inputs / "images/sub-0_T1w.nii.gz"
    write_image(blank, Image(torch.zeros(4, 4, 4), paper_grid().cropped([0] * 3, [4] * 3)))
    outcome = prepare(inputs, output)
    assert outcome.status == "failed" and outcome.reasons == [f"{blank}: is constant (every voxel is 0)"]
    blank.unlink()
    assert prepare(inputs, output).summary == "Prepared 1 of 1 scans (1 earlier)"
    for path in inputs.glob("*/sub-1*"):
        path.unlink()
    write_image(blank, Image(torch.zeros(4, 4, 4), paper_grid().cropped([0] * 3, [4] * 3)))
    prepare(inputs, output, overwrite=True)
    assert not list(output.glob("*/sub-1*"))


def test_half_a_brain_is_doubted_and_its_mask_ends_where_it_does():
    template = read_image("colin27")
    grid = template.grid.cropped([0, 0, 0], [*template.grid.shape[:2], 95]).with_spacing(2.5)
    prepared = prepare_scan(Image(regrid(template, grid, average=True), grid), Registrar("fast"))
    assert "of the cerebrum" in prepared.doubts[0]
    assert at(prepared.mask, PLACES["thalamus"]) and not at(prepared.mask, (20, -20, 50))
