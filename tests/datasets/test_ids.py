"""The naming rule, and ids that last from one run of a batch to the next."""

from pathlib import Path

from study_support import touch

from icnet_bundle.datasets import ScanRecord, list_dataset
from icnet_bundle.datasets.ids import assign_ids
from icnet_bundle.datasets.naming import named
from icnet_bundle.datasets.sources import list_scans
from icnet_bundle.datasets.splits import read_data_list
from icnet_bundle.io import RESULT_FORMAT_VERSION, write_json


def ids_of(folder, scans, earlier=None):
    """Each id's file. `earlier` names results by their files, whose text stands for their content."""
    sources = {name: str(folder / file) for name, file in (earlier or {}).items()}
    for name, file in (earlier or {}).items():
        report = {"format_version": RESULT_FORMAT_VERSION, "identity": {"moving": file}, "status": "ok", "grids": {}}
        write_json(folder / "out" / name / "report.json", report)
    listed = [ScanRecord("".join(name), "", folder / file) for file, *name in map(str.split, scans)]
    assigned = assign_ids(listed, touch(folder / "out", "mine"), sources, Path.read_text)
    return {scan.id: str(scan.image.relative_to(folder)) for scan in assigned}


def test_every_kind_of_collection_names_a_scan_alike(tmp_path):
    names = ["images/p2_T1w.nii", "images/sub-1_ses-a_T1w.nii.gz"]
    write_json(touch(tmp_path, *names) / "list.json", {"training": [{"image": name} for name in names]})
    (tmp_path / "list.txt").write_text("\n".join(names))
    listed = list_scans([tmp_path / "list.txt"], tmp_path / "out")[0]
    in_batch = assign_ids(listed, tmp_path / "out", {}, Path.read_text)
    assert list_dataset(tmp_path) == read_data_list(tmp_path / "list.json")[0] == in_batch
    assert [(scan.id, scan.person, scan.visit) for scan in in_batch] == [
        ("p2_T1w", "p2", ""),
        ("sub-1_ses-a_T1w", "sub-1", "ses-a"),
    ]


def test_a_lists_visits_tell_one_persons_scans_apart(tmp_path):
    (tmp_path / "list.csv").write_text("subject,session,image\np1,early,a/t1.nii\np1,late,b/t1.nii\n")
    scans = named(list_scans([tmp_path / "list.csv"], tmp_path / "out")[0])
    assert [(scan.id, scan.person, scan.visit) for scan in scans] == [
        ("p1_early", "p1", "early"),
        ("p1_late", "p1", "late"),
    ]


def test_ids_never_collide(tmp_path):
    assert list(ids_of(tmp_path, ["a/t1.nii", "b/T1.nii", "c/mine.nii"])) == ["a_t1", "b_T1", "c_mine"]
    assert list(ids_of(tmp_path, ["a/x.nii", "a/x.mgz"])) == ["x", "x_2"]
    assert list(ids_of(tmp_path, ["a.nii ../up"])) == ["_._up"]


def test_an_id_stays_with_its_scan_wherever_that_moves(tmp_path):
    earlier = {"t1": "b/t1.nii"}
    touch(tmp_path, "a/t1.nii", "moved/t1.nii")
    (tmp_path / "moved/t1.nii").write_text("b/t1.nii")
    assert list(ids_of(tmp_path, ["a/t1.nii", "b/t1.nii"], earlier)) == ["a_t1", "t1"]
    assert list(ids_of(tmp_path, ["a/t1.nii"], earlier)) == ["a_t1"]
    assert list(ids_of(tmp_path, ["a/t1.nii", "moved/t1.nii"], earlier)) == ["a_t1", "t1"]


def test_ids_that_are_corrected_in_a_list_win(tmp_path):
    swapped = ids_of(tmp_path, ["a.nii p2", "b.nii p1"], {"p1": "a.nii", "p2": "b.nii"})
    assert swapped == {"p2": "a.nii", "p1": "b.nii"}


def test_another_list_with_the_same_ids_leaves_the_first_ones_results_alone(tmp_path):
    assert ids_of(touch(tmp_path, "v1.nii"), ["v2.nii p1"], {"p1": "v1.nii"}) == {"p1_v2": "v2.nii"}


def test_another_jobs_scan_keeps_its_id_before_it_has_a_result(tmp_path):
    """Its file may be on that job's own machine."""
    (tmp_path / "out/t1").mkdir(parents=True)
    (scan,) = assign_ids([ScanRecord.of(Path("/job2/anat/t1.nii"))], tmp_path / "out", {"t1": "/job1/anat/t1.nii"}, str)
    assert scan.id == "anat_t1"


def test_scans_without_a_result_move_with_the_study(tmp_path):
    ids_of(tmp_path, [], {"done": "old/a/t1.nii"})
    (tmp_path / "out/waiting").mkdir()
    (touch(tmp_path, "new/a/t1.nii", "new/b/t1.nii") / "new/a/t1.nii").write_text("old/a/t1.nii")
    earlier = {"done": str(tmp_path / "old/a/t1.nii"), "waiting": str(tmp_path / "old/b/t1.nii")}
    scans = [ScanRecord.of(tmp_path / f"new/{name}/t1.nii") for name in "ba"]
    assert [scan.id for scan in assign_ids(scans, tmp_path / "out", earlier, Path.read_text)] == ["waiting", "done"]


def test_a_scan_that_was_zipped_keeps_its_id(tmp_path):
    (tmp_path / "anna.nii.gz").write_text("anna.nii")
    assert list(ids_of(tmp_path, ["anna.nii.gz"], {"anna": "anna.nii"})) == ["anna"]
