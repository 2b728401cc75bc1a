"""Jobs that share one batch, and results that have become outdated. Threads stand in for the jobs' processes."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from study_support import summary

from icnet_bundle import Route, apply, batch, convert, io, morphometry
from icnet_bundle.errors import InputError
from icnet_bundle.io.batches import Manifest
from icnet_bundle.registration import Registrar


@pytest.fixture(scope="module")
def stored_result(originals, tmp_path_factory):
    registrar = Registrar(transform="rigid", model=originals / "model")
    result = registrar(originals / "template.nii.gz", originals / "scan.nii.gz")
    return result, result.save(tmp_path_factory.mktemp("result"))


@pytest.fixture(autouse=True)
def runs(workspace, stored_result, monkeypatch):
    """Registering copies one stored result, under the true identity. `runs.meanwhile` is called during each."""

    def run(self, fixed, moving, output, *masks, overwrite, **lesions):
        identity = self.identity(fixed, moving, *masks, **lesions)
        run.done.append(output.name)
        run.meanwhile()
        with io.staged_result(output, identity, overwrite) as staging:
            shutil.copytree(stored_result[1], staging, dirs_exist_ok=True)
            report = io.read_report(staging) | {"identity": identity, "notes": [f"a note on {output.name}"]}
            io.write_json(staging / "report.json", report)
        return stored_result[0]

    run.done, run.meanwhile = [], lambda: None
    monkeypatch.setattr(Registrar, "run", run)
    for number, name in enumerate("ab"):
        Path(name).mkdir()
        shutil.copy(f"atlases/images/{number}.nii.gz", f"{name}/t1.nii.gz")
    return run


def job(*scans, **settings):
    return batch("template.nii.gz", scans, "out", model="model", **settings)


def statuses():
    return {Path(row["image"]).parent.name: row["status"] for row in summary().values()}


def assert_each_has_its_own_result(count):
    paths, registrar = Manifest.read(Path("out")).paths, Registrar(model="model")
    assert len(paths) == len(summary()) == count
    for name, path in paths.items():
        assert io.read_report(f"out/{name}")["identity"] == registrar.identity("template.nii.gz", path)
        assert sorted(os.listdir(f"out/{name}")) == sorted(io.RESULT_FILES)


def test_jobs_at_the_same_time_keep_every_result(runs):
    runs.meanwhile = threading.Barrier(2, timeout=60).wait
    with ThreadPoolExecutor(2) as pool:
        assert [outcome.status for outcome in pool.map(job, ["a/t1.nii.gz", "b/t1.nii.gz"])] == ["ok", "ok"]
    assert statuses() == {"a": "ok", "b": "ok"}
    assert_each_has_its_own_result(2)


def test_jobs_of_the_same_scans_share_the_work(runs):
    runs.meanwhile = threading.Barrier(2, timeout=60).wait
    with ThreadPoolExecutor(2) as pool:
        assert [outcome.summary[:13] for outcome in pool.map(job, ["?/t1.nii.gz"] * 2)] == ["2 scans: 2 ok"] * 2
    assert sorted(runs.done) == ["a_t1", "b_t1"]


def test_jobs_in_a_row_add_up_until_a_scans_folder_is_deleted():
    shutil.copytree("a", "copy")
    Path("c").mkdir()
    Path("c/t1.nii.gz").symlink_to("../.git/annex/objects/absent")
    outcomes = [job(f"{name}/t1.nii.gz") for name in ("c", "a", "copy")]
    assert [outcome.status for outcome in outcomes] == ["failed", "ok", "ok"]
    assert statuses() == {"c": "failed", "a": "ok", "copy": "ok"}
    assert summary()["t1"]["reasons"].startswith(f"{Path('c/t1.nii.gz').absolute()}: ")
    assert "2 scans of other runs (1 failed, 1 ok)" in outcomes[2].notes[-1]
    Path("out/t1").rmdir()
    job("b/t1.nii.gz")
    assert_each_has_its_own_result(3)
    assert len(apply("out", "maps", jacobian=True).files) == 3


def test_outdated_results_are_named_and_never_used(monkeypatch):
    job("?/t1.nii.gz")
    older = Registrar.identity
    monkeypatch.setattr(Registrar, "identity", lambda *args, **kwargs: older(*args, **kwargs) | {"stage": {"steps": 9}})
    with pytest.raises(InputError, match=r"differs from this run in stage.steps \(was not set, now 9\).*--overwrite"):
        job("a/t1.nii.gz")
    assert "(1 outdated)" in job("a/t1.nii.gz", overwrite=True).notes[-1]
    assert statuses() == {"a": "ok", "b": "outdated"} and "stage.steps" in summary()["b_t1"]["reasons"]
    applied = apply("out", "maps", jacobian=True)
    assert (applied.status, len(applied.files)) == ("failed", 1) and "outdated" in applied.reasons[0]
    assert job("b/t1.nii.gz").status == "ok" and statuses() == {"a": "ok", "b": "ok"}


def test_a_result_that_was_replaced_by_hand_is_outdated():
    job("a/t1.nii.gz")
    gentler = Registrar(model="model", smoothness=4)
    gentler.run("template.nii.gz", "a/t1.nii.gz", Path("out/t1"), overwrite=True)
    assert "smoothness (was 4.0, now 1.0)" in apply("out", "maps", jacobian=True).reasons[0]


def test_a_job_stops_once_a_later_one_has_changed_the_settings(runs):
    def later_job():
        runs.meanwhile = lambda: None
        job("b/t1.nii.gz", smoothness=2, overwrite=True)

    runs.meanwhile = later_job
    with pytest.raises(InputError, match="another job has changed"):
        job("?/t1.nii.gz")
    assert io.read_report("out/b_t1")["identity"]["settings"]["smoothness"] == 2
    assert "outdated" in apply("out", "maps", jacobian=True).reasons[0]


def test_ids_swapped_by_a_job_that_is_stopped_carry_nobody_wrongly(runs):
    def interrupt():
        raise KeyboardInterrupt

    Path("list.csv").write_text("id,image\np1,a/t1.nii.gz\np2,b/t1.nii.gz\n")
    job("list.csv")
    Path("list.csv").write_text("id,image\np2,a/t1.nii.gz\np1,b/t1.nii.gz\n")
    runs.meanwhile = interrupt
    with pytest.raises(KeyboardInterrupt):
        job("list.csv")
    assert not apply("out", "maps", jacobian=True).files


def test_a_scan_that_a_list_renames_counts_once():
    job("a/t1.nii.gz")
    Path("list.csv").write_text("id,image\np1,a/t1.nii.gz\n")
    assert "such as t1, that are not part" in job("list.csv").notes[-1] and list(summary()) == ["p1"]
    job("a/t1.nii.gz")
    assert list(summary()) == ["p1"]


def test_lesions_and_notes_reach_the_registration_and_the_summary():
    beside = Path("bids/sub-00/ses-a/anat/sub-00_ses-a_label-lesion_roi.nii.gz").absolute()
    for path in (beside, "a/t1_lesion.nii.gz"):
        shutil.copy("atlases/labels/0.nii.gz", path)
    Path("list.csv").write_text("image,Lesion_Mask,age\nb/t1.nii.gz,atlases/labels/1.nii.gz,70\n")
    outcome = job("bids", "list.csv", "a/t1.nii.gz", moving_lesion="?/t1_lesion.nii.gz", fixed_lesion="atlas.nii.gz")
    assert "not used: age" in outcome.notes[0] and "no lesion for 1 of the scans" in outcome.notes[1]
    used = {"sub-00_ses-a_T1w": beside, "a_t1": "a/t1_lesion.nii.gz", "b_t1": "atlases/labels/1.nii.gz"}
    for name, row in summary().items():
        identity = io.read_report(f"out/{name}")["identity"]
        assert row["lesion"] == (os.path.abspath(used[name]) if name in used else "")
        assert bool(identity["moving_lesion"]) == (name in used) and identity["fixed_lesion"]
        assert not identity["moving_mask"] and row["notes"] == f"a note on {name}" and row["notes"] in outcome.notes
    with pytest.raises(InputError, match="was registered with a lesion"):
        job("a/t1.nii.gz", fixed_lesion="atlas.nii.gz")
    with pytest.raises(InputError, match="each person needs their own"):
        job("bids", moving_lesion=beside, overwrite=True)


def test_a_scan_that_has_changed_since_its_registration_is_named():
    job("?/t1.nii.gz")
    Path("a/t1.nii.gz").touch()
    shutil.copy("scan.nii.gz", "b/t1.nii.gz")
    for outcome in (apply("out", "maps", jacobian=True), morphometry("out", "volume", mask="atlas.nii.gz")):
        (note,) = (note for note in outcome.notes if "has changed since" in note)
        assert note.startswith(str(Path("b/t1.nii.gz").absolute()))


def test_one_file_for_all_gives_each_scan_an_output_of_its_own():
    job(*(shutil.copy("scan.nii.gz", f"anna_{contrast}.nii.gz") for contrast in ("T1w", "FLAIR")))
    apply("out", "native", labels=shutil.copy("atlas.nii.gz", "anna_seg.nii.gz"), inverse=True)
    assert sorted(os.listdir("native")) == ["anna_FLAIR_anna_seg.nii.gz", "anna_T1w_anna_seg.nii.gz"]


def test_a_batch_is_refused_where_one_result_is_needed():
    job("a/t1.nii.gz")
    with pytest.raises(InputError, match=r"out: is a batch, .* such as out.t1"):
        convert("out", "out.h5", to="ants")
    with pytest.raises(InputError, match="out: is a batch"):
        apply(["out", "out,inverse"], "maps", jacobian=True)
    shutil.rmtree("out/t1")
    with pytest.raises(InputError, match="holds no scans"):
        apply("out", "maps", jacobian=True)


def test_morphometry_names_an_image_that_counts_twice_and_a_map_that_is_no_share():
    job("a/t1.nii.gz", shutil.copy("a/t1.nii.gz", "copy.nii.gz"))
    Path("grey").mkdir()
    shutil.copy("a/t1.nii.gz", "grey")
    io.write_image("grey/copy.nii.gz", io.read_mask("atlases/labels/0.nii.gz"))
    notes = morphometry("out", "volume", image="grey", mask="atlas.nii.gz").notes
    assert "copy: is the same image as t1, so it counts twice" in notes
    assert [Path(note.partition(": ")[0]).name for note in notes if "from 0 to 1" in note] == ["t1.nii.gz"]


def test_a_stopped_morphometry_leaves_no_tables_of_the_earlier_maps(monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    job("?/t1.nii.gz")
    morphometry("out", "volume", mask="atlas.nii.gz")
    monkeypatch.setattr(Route, "jacobian", interrupt)
    with pytest.raises(KeyboardInterrupt):
        morphometry("out", "volume", mask="atlas.nii.gz", fwhm=20)
    assert [path.name for path in Path("volume").glob("[!.]*")] == ["maps"]
