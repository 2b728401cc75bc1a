"""`icnet bids`, read back by pybids, nitransforms and ITK."""

import csv
import gzip
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import itk
import nibabel as nib
import numpy as np
import pytest
from bids import BIDSLayout
from bidsschematools.rules import regexify_filename_rules
from bidsschematools.schema import load_schema
from brains import ball, brain, grid, pose
from nitransforms.manip import TransformChain
from nitransforms.resampling import apply
from study_support import icnet

from icnet_bundle import bids, io
from icnet_bundle.datasets.derivatives import Derivatives, Space
from icnet_bundle.geometry import Image
from icnet_bundle.registration import Registrar, Result

TEMPLATE = "tpl-Small_T1w.nii.gz"
LINE = f"bids raw out participant --template {TEMPLATE}"
FIRST = "sub-01/ses-a/anat/sub-01_ses-a_run-01"
SCANS = (FIRST, "sub-01/ses-a/anat/sub-01_ses-a_run-02", "sub-01/ses-b/anat/sub-01_ses-b", "sub-02/anat/sub-02")
POSES = [pose((3, -4, 2 * number), (12 - 9 * number, 8, -5)) for number in range(len(SCANS))]
LESION = np.array([22, -5, 22])


@pytest.fixture(scope="module")
def finished(originals, tmp_path_factory):
    """Two people, with visits, runs and one lesion, after one job for all."""
    folder = tmp_path_factory.mktemp("bids")
    shutil.copytree(originals / "model", folder / "model")
    io.write_image(folder / TEMPLATE, brain(on=grid((5, 5.5, 6), extent=(200, 230, 200))))
    on = grid((-5, 6, 5.5), (14, 0, -9), order=(1, 2, 0), extent=(230, 250, 230))
    for name, moved in zip(SCANS, POSES, strict=True):
        io.write_image(folder / f"raw/{name}_T1w.nii.gz", brain(on=on, moved_by=moved))
    lesion = ball(on, tuple(nib.affines.apply_affine(POSES[0], LESION)))
    io.write_image(folder / f"raw/{FIRST}_label-lesion_roi.nii.gz", Image(lesion, on))
    io.write_json(folder / "raw/dataset_description.json", {"Name": "Two people", "BIDSVersion": "1.10.0"})
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert icnet(LINE) == 0
    return folder


@pytest.fixture(autouse=True)
def study(finished, tmp_path, monkeypatch):
    """A copy, whose output knows the scans under their former paths."""
    monkeypatch.chdir(shutil.copytree(finished, tmp_path / "study"))


def tree(folder):
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    # The same content is not always compressed into the same bytes.
    return {
        path.relative_to(folder).as_posix(): (gzip.decompress if path.suffix == ".gz" else bytes)(path.read_bytes())
        for path in files
    }


def group(template=TEMPLATE):
    code = icnet(f"bids raw out group --template {template}")
    with open("out/group_space-Small_T1w.tsv", encoding="utf-8") as file:
        return code, list(csv.DictReader(file, delimiter="\t"))


def test_pybids_finds_each_visit_and_run():
    layout = BIDSLayout("raw", derivatives="out")
    warped = layout.get(scope="ICNet", space="Small", desc="preproc", suffix="T1w", extension=".nii.gz")
    found = [tuple(str(file.entities.get(key)) for key in ("subject", "session", "run")) for file in warped]
    assert found == [("01", "a", "01"), ("01", "a", "02"), ("01", "b", "None"), ("02", "None", "None")]
    for way in ({"from": "T1w", "to": "Small"}, {"from": "Small", "to": "T1w"}):
        assert len(layout.get(scope="ICNet", suffix="xfm", mode="image", extension=".h5", **way)) == 4
    masks = layout.get(scope="ICNet", desc="brain", suffix="mask", extension=".nii.gz")
    assert [mask.get_metadata()["Type"] for mask in masks] == ["Brain"] * 8
    assert warped[3].get_metadata()["SkullStripped"] is True
    assert warped[3].get_metadata()["Sources"] == ["bids:raw:sub-02/anat/sub-02_T1w.nii.gz"]


def test_the_standard_allows_every_name_that_is_not_ignored():
    rules = regexify_filename_rules(load_schema().rules.files.deriv.imaging, load_schema(), 1)
    rules = [re.compile(rule["regex"]) for rule in rules if "anat" in rule["regex"]]
    unknown = [name for name in tree("out") if name[:4] == "sub-" and not any(rule.match(name) for rule in rules)]
    assert len(unknown) == 16 and all("_xfm." in path for path in unknown)


def through_itk(transform, image, reference):
    options = {"use_reference_image": True, "reference_image": itk.imread(reference, itk.F)}
    moved = itk.resample_image_filter(itk.imread(image, itk.F), transform=itk.transformread(transform)[0], **options)
    return itk.array_from_image(moved).T


def through_nitransforms(transform, image, reference):
    return apply(TransformChain.from_filename(transform, fmt="h5"), image, reference, order=1).get_fdata()


@pytest.mark.parametrize("reader", [through_nitransforms, through_itk])
def test_other_programs_carry_images_both_ways(reader):
    raw, start = f"raw/{FIRST}_T1w.nii.gz", f"out/{FIRST}"
    assert icnet(f"apply out/sourcedata/icnet/Small/{Path(FIRST).name}_T1w --image {TEMPLATE} --inverse -o b.nii") == 0
    for way, image, reference, ours in (
        ("from-T1w_to-Small", raw, TEMPLATE, f"{start}_space-Small_desc-preproc_T1w.nii.gz"),
        ("from-Small_to-T1w", TEMPLATE, f"{start}_desc-preproc_T1w.nii.gz", "b.nii"),
    ):
        theirs = reader(f"{start}_{way}_mode-image_xfm.h5", image, reference)
        np.testing.assert_allclose(theirs, nib.load(ours).get_fdata(), atol=0.05)
        assert np.corrcoef(theirs.ravel(), nib.load(reference).get_fdata().ravel())[0, 1] > 0.95


def test_a_lesion_is_used_for_its_own_run_and_reaches_the_template():
    (file,) = Path("out").glob("sub-*/**/*lesion*.nii.gz")
    assert file == Path(f"out/{FIRST}_space-Small_label-lesion_mask.nii.gz")
    lesion = nib.load(file)
    centre = nib.affines.apply_affine(lesion.affine, np.argwhere(lesion.get_fdata()).mean(0))
    result = Result.load(f"out/sourcedata/icnet/Small/{Path(FIRST).name}_T1w")
    (carried,) = result.inverse.map_points([nib.affines.apply_affine(POSES[0], LESION)])
    np.testing.assert_allclose(centre, carried, atol=2.5)  # half a voxel
    np.testing.assert_allclose(centre, LESION, atol=8)  # The tests' quick model has no affine stage.
    code, rows = group()
    assert code == 0 and [row["lesion"] != "n/a" for row in rows] == [True, False, False, False]
    inside = nib.load(f"out/{FIRST}_space-Small_desc-brain_mask.nii.gz").get_fdata() > 0
    tissue = nib.load(TEMPLATE).get_fdata() > 30
    assert 2 * (inside & tissue).sum() / (inside.sum() + tissue.sum()) > 0.85


def test_a_job_for_each_participant_gives_the_same_tree_as_one_for_all(finished, monkeypatch):
    monkeypatch.chdir(finished)
    together, real = threading.Barrier(2, timeout=60), Registrar.run

    def run(self, fixed, moving, output, *args, **kwargs):
        if Path(output).name in ("sub-01_ses-a_run-01_T1w", "sub-02_T1w"):
            together.wait()
        return real(self, fixed, moving, output, *args, **kwargs)

    def job(label):
        return bids("raw", "apart", "participant", participant_label=label, template=TEMPLATE, model="model").status

    monkeypatch.setattr(Registrar, "run", run)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(job, ["sub-02", "01"])) == ["ok", "ok"]
    one, many = tree("out"), tree("apart")
    assert one.keys() == many.keys()
    # What may differ tells of the seconds taken, or of the order in which the jobs came.
    different = [name for name in one if one[name] != many[name]]
    assert all(name.startswith("sourcedata/") and name.endswith((".json", ".csv", ".html")) for name in different)


def test_a_second_run_mends_what_is_missing_and_follows_a_changed_scan(registered):
    assert icnet(LINE) == 0 and not registered
    io.write_json("out/dataset_description.json", io.read_json("out/dataset_description.json") | {"License": "CC0"})
    before = tree("out/sub-01")
    Path(f"out/{SCANS[1]}_from-Small_to-T1w_mode-image_xfm.h5").unlink()
    Path(f"out/{SCANS[2]}_from-T1w_to-Small_mode-image_xfm.json").unlink()
    code, rows = group()
    assert code == 2 and [row["status"] for row in rows] == ["ok", "pending", "pending", "ok"]
    shutil.copy(f"raw/{SCANS[1]}_T1w.nii.gz", f"raw/{SCANS[3]}_T1w.nii.gz")
    assert icnet(LINE) == 0 and registered == ["sub-02_T1w"]
    after = tree("out/sub-01")
    assert after.keys() == before.keys() and all(after[name] == before[name] for name in after if ".json" not in name)
    for ending in ("desc-preproc_T1w.nii.gz", "from-T1w_to-Small_mode-image_xfm.h5"):
        assert Path(f"out/{SCANS[3]}_{ending}").read_bytes() == Path(f"out/{SCANS[1]}_{ending}").read_bytes()
    assert io.read_json("out/dataset_description.json")["License"] == "CC0"


def test_the_group_level_does_not_pass_results_of_a_scan_or_lesion_that_has_changed():
    shutil.copy(f"raw/{SCANS[1]}_T1w.nii.gz", f"raw/{SCANS[3]}_T1w.nii.gz")
    shutil.copy(f"raw/{FIRST}_label-lesion_roi.nii.gz", f"raw/{SCANS[1]}_label-lesion_roi.nii.gz")
    code, rows = group()
    assert code == 2 and [row["status"] for row in rows] == ["ok", "outdated", "ok", "outdated"]


def test_other_settings_need_overwrite_and_leave_nothing_of_the_old_result(capsys):
    line, before = f"{LINE} --participant-label 02", tree("out/sub-02")
    assert icnet(f"{line} --smoothness 2") == 2 and "--overwrite" in capsys.readouterr().err
    shutil.move("out/sourcedata", "batches")
    assert icnet(f"{line} --smoothness 2") == 2 and "smoothness (was 1.0, now 2.0)" in capsys.readouterr().err
    assert tree("out/sub-02") == before
    shutil.rmtree("out/sourcedata")
    shutil.move("batches", "out/sourcedata")

    own = Path(f"out/{SCANS[3]}_space-Small_res-2_seg-mine_desc-brain_mask.nii.gz")
    own.write_text("a user's")
    for res, size in (("2", 6), ("3", 7)):
        io.write_image(name := f"tpl-Small_res-{res}_T1w.nii.gz", brain(on=grid((size,) * 3)))
        assert icnet(f"{line.replace(TEMPLATE, name)} --overwrite") == 0
    (warped,) = Path("out/sub-02").rglob("*space-*T1w.json")
    assert "_res-3_" in warped.name and io.read_json(warped)["Resolution"] == "7 x 7 x 7 mm" and own.exists()
    assert [row["status"] for row in group(name)[1]] == ["outdated"] * 3 + ["ok"]


def test_bad_scans_stop_no_other_and_take_nobodys_files(registered, capsys):
    before = tree("out/sub-02")
    for name in ("sub-03/anat/sub-02_T1w.nii.gz", "sub-04/anat/sub-04_T1w.nii", "sub-04/anat/sub-04_T1w.nii.gz"):
        io.write_image(f"raw/{name}", io.read_image(TEMPLATE))
    io.write_image("raw/sub-05/anat/sub-05_T1w.nii.gz", io.read_image(TEMPLATE))
    Path("raw/sub-05/anat/sub-05_run-1_T1w.nii.gz").write_text("")
    assert icnet(LINE) == 2 and registered == ["sub-05_T1w"] and tree("out/sub-02") == before
    complaints = capsys.readouterr().err
    assert all(words in complaints for words in ("not a valid BIDS name", "keep one of them", "the file is empty"))
    assert sorted(path.name for path in Path("out").glob("sub-*")) == ["sub-01", "sub-02", "sub-05"]
    assert [row["status"] for row in group()[1]] == ["ok"] * 4 + ["failed"] * 3 + ["ok", "failed"]


def test_another_data_sets_scan_of_the_same_name_is_refused(capsys):
    before = tree("out/sub-02")
    io.write_image("other/sub-02/anat/sub-02_T1w.nii.gz", io.read_image(TEMPLATE))
    assert icnet(LINE.replace("raw", "other")) == 2 and "belongs to another scan" in capsys.readouterr().err
    assert tree("out/sub-02") == before


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("raw raw participant", "among the raw data"),
        ("raw raw/sub-02/icnet participant", "among the raw data"),
        ("raw fmriprep participant --overwrite", "that ICNet did not write"),
        ("raw unknown participant", "may be another program's"),
        ("raw/sub-02 new participant", "not the root of a BIDS data set"),
        ("raw new participant --participant-label 02 2", "has no participant sub-2"),
        ("raw new participant --participant-label 09", "has no T1w scan"),
        ("raw new participant --template template.nii.gz", "tpl-NAME_T1w.nii.gz"),
        ("raw new session", "participant, group"),
        ("raw out group", "no registrations to MNI152NLin2009cAsym"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(words, complaint, capsys):
    io.write_json("fmriprep/dataset_description.json", {"GeneratedBy": [{"Name": "fMRIPrep"}]})
    for folder in ("unknown/sub-01", "raw/sub-09/anat"):
        Path(folder).mkdir(parents=True)
    before = tree(".")
    assert icnet(f"bids {words}") == 2 and complaint in capsys.readouterr().err
    assert tree(".") == before and not Path("new").exists()


@pytest.mark.parametrize(
    ("template", "in_images", "in_transforms"),
    [
        ("mni152", "space-MNI152NLin2009aSym", "MNI152NLin2009aSym"),
        ("MNIInfant:res-2:cohort-3", "space-MNIInfant_cohort-3_res-2", "MNIInfant+3"),
    ],
)
def test_templates_are_named_as_smriprep_names_them(template, in_images, in_transforms):
    files = Derivatives(Path(), Path("sub-1/anat/sub-1_acq-x_T1w.nii"), Space.of(template))
    assert files.warped == Path(f"sub-1/anat/sub-1_acq-x_{in_images}_desc-preproc_T1w.nii.gz")
    assert files.to_template.name == f"sub-1_acq-x_from-T1w_to-{in_transforms}_mode-image_xfm.h5"


def test_the_manuals_examples():
    """With the small template and model in place of the defaults."""
    page = (Path(__file__).parents[2] / "docs/bids.md").read_text(encoding="utf-8")
    shutil.copytree("raw", "study", ignore=shutil.ignore_patterns("*run-02*", "ses-b", "sub-02"))
    template, scan = io.read_image(TEMPLATE), io.read_image(f"raw/{FIRST}_T1w.nii.gz")
    io.write_image("atlas.nii.gz", Image(template.data > 60, template.grid))
    for language, example in re.findall(
        r"```(sh|python)\n(.*?)```", page.replace("MNI152NLin2009cAsym", "Small"), re.S
    ):
        if language == "python":
            exec(example, {})
        for line in example.splitlines() * (language == "sh"):
            assert icnet(line.removeprefix("icnet ") + f" --template {TEMPLATE}" * ("icnet bids" in line)) == 0
    for file in ("atlas_on_scan.nii.gz", *Path("native_atlases").iterdir()):
        assert (io.read_mask(file).data == (scan.data > 60))[scan.data > 0].float().mean() > 0.85
