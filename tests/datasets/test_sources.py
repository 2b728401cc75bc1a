"""Folders, globs, lists and BIDS trees."""

import pytest
from study_support import touch

from icnet_bundle.datasets import ScanRecord
from icnet_bundle.datasets.bids import with_lesions_beside
from icnet_bundle.datasets.sources import list_scans
from icnet_bundle.errors import InputError


def test_ways_to_list_scans(tmp_path):
    def names(source):
        return [scan.image.name for scan in list_scans([tmp_path / source], outside=tmp_path / "plain" / "out")[0]]

    touch(tmp_path / "bids", "sub-1/anat/sub-1_T1w.nii.gz", "sub-1/anat/sub-1_T1w.json", "sub-1/anat/sub-1_T2w.nii")
    touch(tmp_path / "bids", "sub-2/ses-a/anat/sub-2_ses-a_run-1_T1w.nii", "derivatives/x/sub-1/anat/sub-1_T1w.nii")
    touch(tmp_path / "plain", "a.nii", "b [1].mgz", "notes.md", "series/1.dcm", "out/a/warped.nii.gz")
    assert names("bids") == ["sub-1_T1w.nii.gz", "sub-2_ses-a_run-1_T1w.nii"]
    assert names("bids/sub-2") == ["sub-2_ses-a_run-1_T1w.nii"]
    assert names("plain") == ["a.nii", "b [1].mgz", "series"]
    assert names("plain/**/*.nii*") == ["a.nii"]
    assert names("plain/b [1].mgz") == ["b [1].mgz"]
    assert names("plain/series") == ["series"]
    (tmp_path / "bare.txt").write_text("plain/absent.nii\n\nplain/a.nii\nplain/a.nii\n")
    assert names("bare.txt") == ["absent.nii", "a.nii"]
    (tmp_path / "list.csv").write_bytes(
        "\ufeffMy study;;\r\nID;Image ;Mask\r\n007;plain/a.nii;m.nii\r\n;;\r\n".encode()
    )
    listed = ScanRecord("007", "", tmp_path / "plain/a.nii", mask=tmp_path / "m.nii")
    assert list_scans([tmp_path / "list.csv"], tmp_path / "out") == ([listed], [])
    with pytest.raises(InputError, match="no match"):
        names("*.mha")


def test_a_scan_listed_twice_under_other_ids_is_refused(tmp_path):
    (tmp_path / "list.csv").write_text("id,image\np1,a.nii\np2,a.nii\n")
    with pytest.raises(InputError, match="another id or mask"):
        list_scans([tmp_path / "list.csv"], tmp_path / "out")


def read(folder, text):
    (folder / "list.csv").write_text(text)
    return list_scans([folder / "list.csv"], folder / "out")


@pytest.mark.parametrize("title", ["Lesion_Mask", "lesion", "Lesion mask", "moving_lesion", "LesionROI", "tumor_seg"])
def test_a_lesion_column_is_no_mask(tmp_path, title):
    scans, notes = read(tmp_path, f"image,{title},Brain Mask\na.nii,l.nii.gz,m.nii\nb.nii,n/a,\n")
    assert [(scan.lesion, scan.mask) for scan in scans] == [(tmp_path / "l.nii.gz", tmp_path / "m.nii"), (None, None)]
    assert not notes


def test_columns_that_are_not_used_are_named(tmp_path):
    (scan,), (note,) = read(tmp_path, "image,lesion,lesion_volume,WMH\na.nii,left,3.5,w.nii\n")
    assert scan.lesion is None and "not used: lesion, lesion_volume, WMH;" in note
    with pytest.raises(InputError, match="lesion_mask and tumour each give a lesion"):
        read(tmp_path, "image,lesion_mask,tumour\na.nii,l.nii,t.nii\n")


def test_bidsignore_hides_scans_but_not_lesions(tmp_path):
    scans = ["sub-1/anat/sub-1_T1w.nii", "sub-1/anat/sub-1_acq-bad_T1w.nii", "sub-2/ses-a/anat/sub-2_ses-a_T1w.nii"]
    touch(tmp_path, *scans, "sub-3/anat/sub-3_acq-bad_T1w.nii", "sub-4/anat/sub-4_T2w.nii")
    touch(tmp_path, "sub-1/anat/sub-1_T1w_label-lesion_roi.nii.gz")
    (tmp_path / ".bidsignore").write_bytes(b"# poor\r\n*acq-bad*\r\n!sub-3_*\r\nsub-2/\r\n*lesion_roi.nii.gz\r\n")
    found, notes = list_scans([tmp_path], tmp_path / "out")
    assert [scan.image.name for scan in found] == ["sub-1_T1w.nii", "sub-3_acq-bad_T1w.nii"]
    assert "leaves out 2" in notes[0] and notes[1].endswith("such as sub-4")
    assert [bool(scan.lesion) for scan in with_lesions_beside(found)[0]] == [True, False]
    assert len(list_scans([tmp_path / "sub-1/anat"], tmp_path / "out")[0]) == 2


@pytest.mark.parametrize(
    ("lesions", "used"),
    [
        ("sub-1_label-lesion_roi", 0),
        ("sub-1_run-1_space-orig_label-lesion_mask", 0),
        ("sub-1_label-L_desc-T1lesion_mask", 0),
        ("sub-1_label-lesion_roi sub-1_run-1_T1w_label-lesion_roi sub-1_run-2_label-lesion_roi", 1),
        ("sub-1_run-2_label-lesion_roi", None),
        ("sub-1_FLAIR_label-lesion_roi", None),
        ("sub-1_space-MNI152NLin6Asym_label-lesion_mask", None),
    ],
)
def test_a_lesion_beside_a_scan_is_used_if_its_name_fits(tmp_path, lesions, used):
    files = [f"{stem}.nii.gz" for stem in lesions.split()]
    touch(tmp_path, *files, "sub-10_label-lesion_roi.nii", "sub-1_desc-brain_mask.nii")
    (scan,), notes = with_lesions_beside([ScanRecord.of(tmp_path / "sub-1_run-1_T1w.nii")])
    assert scan.lesion == (None if used is None else tmp_path / files[used]) and len(notes) == (used is None)


@pytest.mark.parametrize("source", ["bids", "bids/**/*.nii.gz", "bids/sub-1/anat", "dicom"])
def test_unfetched_links_are_listed(tmp_path, source):
    links = [tmp_path / "bids/sub-1/anat/sub-1_T1w.nii.gz", tmp_path / "dicom/series/1.dcm"]
    for link in links:
        link.parent.mkdir(parents=True)
        link.symlink_to("../../.git/annex/objects/absent")
    (scan,), _ = list_scans([tmp_path / source], tmp_path / "out")
    assert scan.image == (links[1].parent if source == "dicom" else links[0])


@pytest.mark.parametrize("pattern", ["m{}.nii", "sub-1/ses-m{0}/anat/sub-1_ses-m{0}_T1w.nii"])
def test_numbers_in_names_are_sorted_by_value(tmp_path, pattern):
    names = [pattern.format(month) for month in (3, 3.5, 6, 12)]
    found, _ = list_scans([touch(tmp_path, *names)], tmp_path / "out")
    assert [scan.image for scan in found] == [tmp_path / name for name in names]


def test_a_scans_own_mask_lesion_and_labels_are_no_scans(tmp_path):
    scans = ["alone_seg.nii", "anna.nii", "sub-1_T1w.nii", "sub-1_T2w.nii"]
    touch(tmp_path, *scans, "anna_labels.nii", "anna_lesion.nii", "sub-1_desc-brain_mask.nii", "sub-1_T1w_mask.nii")
    found, (note,) = list_scans([tmp_path], tmp_path / "out")
    assert [scan.image.name for scan in found] == scans and "anna_labels.nii" in note and "3 more" in note
    assert len(read(tmp_path, "anna.nii\nanna_labels.nii\n")[0]) == 2
