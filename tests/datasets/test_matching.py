"""Which scan a file belongs to."""

from pathlib import Path

import pytest
from study_support import touch

from icnet_bundle.datasets import ScanRecord
from icnet_bundle.datasets.matching import match_files
from icnet_bundle.datasets.naming import named
from icnet_bundle.datasets.sources import images_by_scan


@pytest.mark.parametrize("root", ["study", "derived/labels"])
def test_files_of_one_name_go_to_the_scan_in_their_own_folder(root):
    scans = {"t1": Path("study/a/t1.nii"), "b_t1": Path("study/b/t1.nii"), "p3": Path("study/c/third.nii")}
    files = [Path(root, name) for name in ("b/t1_seg.nii", "stranger/t1_seg.nii", "a/t1_seg.nii", "third_seg.nii")]
    assert match_files(files, scans) == ({"b_t1": files[0], "t1": files[2], "p3": files[3]}, [files[1]])
    assert match_files(files[:2], scans) == ({"b_t1": files[0]}, [files[1]])


def test_a_neighbours_file_is_not_taken_for_a_missing_one():
    scans = {"p1_t1": Path("study/A/p1/t1.nii"), "p2_t1": Path("study/B/p2/t1.nii")}
    files = [Path("study/A/p1/t1_seg.nii"), Path("study/B/p3/t1_seg.nii")]
    assert match_files(files, scans) == ({"p1_t1": files[0]}, files[1:])


def test_an_id_counts_before_another_scans_file_name():
    files = [Path("seg/1/1.nii"), Path("seg/2/2.nii")]
    assert match_files(files, {"1": Path("raw/2/2.nii"), "2": Path("raw/3/3.nii")})[0] == {"1": files[0], "2": files[1]}


@pytest.mark.parametrize(
    "name", ["sub-1_label-lesion_roi", "sub-1_T1w_label-lesion_mask", "sub-1_T1w_lesion", "p1_Lesion_Mask"]
)
def test_lesion_files_are_named_like_their_scan(name):
    scans = {"p1": Path("sub-1_T1w.nii"), "p2": Path("sub-2_T1w.nii")}
    assert list(match_files([Path(f"{name}.nii.gz")], scans)[0]) == ["p1"]


@pytest.mark.parametrize("pattern", ["*/*/t1_lesion.nii", "**/*lesion.nii"])
def test_one_jobs_scans_never_take_another_persons_file(tmp_path, pattern):
    touch(tmp_path, *(f"{person}/{visit}/t1.nii" for person in "ab" for visit in "12"), "b/1/t1_lesion.nii")
    for person, found in (("a", {}), ("b", {"1_t1": tmp_path / "b/1/t1_lesion.nii"})):
        scans = named(ScanRecord.of(tmp_path / person / visit / "t1.nii") for visit in "12")
        assert images_by_scan(tmp_path / pattern, scans) == found
        assert list(images_by_scan(tmp_path / pattern, scans[:1])) == list(found)


def test_a_thousand_namesakes_each_get_their_own_file():
    folders = [Path(f"site{n % 3}/p{n // 2}/visit{n % 2}") for n in range(1000)]
    files = ["labels" / folder / "t1_seg.nii.gz" for folder in folders]
    matched, spare = match_files(files, {str(n): "raw" / folder / "t1.nii.gz" for n, folder in enumerate(folders)})
    assert list(matched.values()) == files and list(matched) == list(map(str, range(1000))) and not spare


def test_a_person_outside_the_batch_does_not_fill_a_gap_in_it():
    scans = {"1_t1": Path("raw/a/1/t1.nii"), "2_t1": Path("raw/a/2/t1.nii")}
    files = [Path("seg/a/1/t1_seg.nii"), Path("seg/b/1/t1_seg.nii"), Path("seg/b/2/t1_seg.nii")]
    assert match_files(files, scans)[0] == {"1_t1": files[0]}


@pytest.mark.parametrize("person", ["anna", "sub-1_ses-a"])
@pytest.mark.parametrize("suffix", ["mask", "seg", "lesion_mask"])
def test_a_scans_full_name_and_a_suffix_name_that_scan(person, suffix):
    scans = {contrast: Path(f"{person}_{contrast}.nii") for contrast in ("T1w", "FLAIR")}
    files = {contrast: Path(f"{person}_{contrast}_{suffix}.nii") for contrast in scans}
    assert match_files(list(files.values()), scans) == (files, [])
