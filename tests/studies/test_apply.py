"""`apply` and the transform files, on a result whose mapping is known in closed form."""

from dataclasses import replace

import itk
import nibabel as nib
import numpy as np
import pytest
import torch
from hand_made import FIXED, MATRIX, MOVING, SLOPE, field_of, make_result, save, to_fixed, to_moving, within, world
from scipy.spatial.transform import Rotation

from icnet_bundle import Route, io
from icnet_bundle.cli import run
from icnet_bundle.errors import InputError
from icnet_bundle.geometry import Grid, Image, regrid
from icnet_bundle.registration.inputs import fingerprint
from icnet_bundle.studies.apply import apply
from icnet_bundle.transforms import Link, Side


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    return make_result(tmp_path_factory.mktemp("result"))


DIRECTIONS = pytest.mark.parametrize(
    ("inverse", "source", "destination", "back"), [(False, MOVING, FIXED, to_moving), (True, FIXED, MOVING, to_fixed)]
)


@DIRECTIONS
def test_a_series_is_pulled_frame_by_frame(result, tmp_path, monkeypatch, inverse, source, destination, back):
    monkeypatch.setattr("icnet_bundle.studies.volumes.VALUES_PER_PASS", 2 * np.prod(MOVING.shape))
    series = nib.Nifti1Image((world(source) @ SLOPE)[..., None] + [0, 10, 20], source.affine)
    series.header["pixdim"][4], series.header["xyzt_units"] = 800, 2 + 16
    nib.save(series, tmp_path / "in.nii")
    apply(result, tmp_path / "out.nii.gz", image=tmp_path / "in.nii", inverse=inverse)
    out, origins = nib.load(tmp_path / "out.nii.gz"), back(world(destination))
    seen = within(origins, source)
    np.testing.assert_allclose(out.get_fdata()[seen], (origins @ SLOPE)[seen, None] + [0, 10, 20], atol=1e-3)
    assert seen.sum() > 5000 and out.header.get_zooms()[3] == pytest.approx(0.8)


@DIRECTIONS
def test_itk_resamples_as_we_do(result, tmp_path, inverse, source, destination, back):
    noise = save(tmp_path / "in.nii", np.random.default_rng(0).random(source.shape, np.float32), source)
    apply(result, tmp_path / "out.nii", image=noise, inverse=inverse)
    field = itk.imread(result / ("inverse_warp.nii.gz" if inverse else "warp.nii.gz"), itk.Vector[itk.F, 3])
    ours, scalars = itk.imread(tmp_path / "out.nii"), itk.Image[itk.F, 3]
    warper = itk.WarpImageFilter[scalars, scalars, type(field)].New(Input=itk.imread(noise), DisplacementField=field)
    warper.SetOutputParametersFromImage(ours)
    warper.Update()
    theirs = warper.GetOutput()
    assert (np.abs(np.asarray(theirs) - np.asarray(ours)) > 1e-3).mean() < 1e-3


def test_affines_go_to_and_from_itk(result, tmp_path):
    lps, point = np.array([-1, -1, 1]), np.array([10.0, 20, -30])
    (transform,) = itk.transformread(str(result / "affine.mat"))
    assert np.allclose(transform.TransformPoint(point * lps) * lps, nib.affines.apply_affine(MATRIX, point))
    transform.SetCenter([5, -6, 7])
    itk.transformwrite([transform], str(tmp_path / "centred.mat"))
    ours = nib.affines.apply_affine(io.read_affine(tmp_path / "centred.mat"), point)
    assert np.allclose(transform.TransformPoint(point * lps) * lps, ours)


@pytest.mark.parametrize(
    ("dtype", "largest"), [("u1", 255), ("i1", -7), ("u2", 65535), ("u4", 614454277), ("i8", 2**55 + 1)]
)
def test_label_ids_and_types_stay_exact(result, tmp_path, dtype, largest):
    labels = np.where(world(MOVING)[..., 0] > 12, largest, 3).astype(dtype)
    apply(result, tmp_path / "out.nii", labels=save(tmp_path / "in.nii", labels, MOVING))
    out, origins = np.asarray(nib.load(tmp_path / "out.nii").dataobj), to_moving(world(FIXED))
    assert out.dtype == dtype and set(np.unique(out).tolist()) <= {0, 3, largest}
    assert (out[within(origins, MOVING) & (origins[..., 0] > 14)] == largest).all()


@DIRECTIONS
def test_points_go_the_way_of_the_image(result, tmp_path, inverse, source, destination, back):
    spots = destination.centre + np.array([[0, 0, 0], [5, -8, 4], [0, 0, 300]])
    io.write_points(tmp_path / "in.csv", io.Points(back(spots)))
    outcome = apply(result, tmp_path / "out.mrk.json", points=tmp_path / "in.csv", inverse=inverse)
    errors = np.linalg.norm(io.read_points(tmp_path / "out.mrk.json").positions - spots, axis=1)
    assert (errors < [0.02, 0.02, 4]).all() and "1 points lie outside" in outcome.notes[0]


def test_points_between_thick_slices_land_where_the_image_does(tmp_path):
    thick = Grid.around(MOVING.centre, (40, 5, 40), np.diag([2, 45, 2.0]))
    spots = FIXED.centre + np.random.default_rng(0).uniform(-15, 15, (200, 3))
    stored = io.read_field(make_result(tmp_path, thick) / "inverse_warp.nii.gz").map_points(to_moving(spots))
    io.write_points(tmp_path / "in.csv", io.Points(to_moving(spots)))
    apply(tmp_path, tmp_path / "out.csv", points=tmp_path / "in.csv")
    landed, missed = io.read_points(tmp_path / "out.csv").positions, np.linalg.norm(stored - spots, axis=1) > 1.52
    assert missed.any() and np.abs(landed - spots)[missed].max() < 0.02
    assert np.linalg.norm(landed - spots, axis=1).max() < 1.52


def test_a_series_in_memory_keeps_its_repetition_time(result, tmp_path):
    series = nib.Nifti1Image(world(MOVING), MOVING.affine)
    series.header["pixdim"][4] = 2.5
    apply(result, tmp_path / "out.nii", image=series)
    assert nib.load(tmp_path / "out.nii").header["pixdim"][4] == 2.5


def test_an_unplaced_point_of_slicers_table_is_refused(result, tmp_path):
    (tmp_path / "in.csv").write_text("label,l,p,s,defined\nAC,1,2,3,1\nPC,0,0,0,0\n")
    with pytest.raises(InputError, match="line 3: the point has not been placed"):
        apply(result, tmp_path / "out.csv", points=tmp_path / "in.csv")


@pytest.mark.parametrize("inverse", [False, True])
def test_the_jacobian_is_moving_volume_over_fixed(result, tmp_path, inverse):
    def jacobian(**options):
        apply(result, tmp_path / "j.nii", jacobian=True, inverse=inverse, **options)
        return nib.load(tmp_path / "j.nii").get_fdata()[1:-1, 1:-1, 1:-1]

    ratio = np.linalg.det(MATRIX) ** (-1 if inverse else 1)
    np.testing.assert_allclose(jacobian(), ratio, atol=2e-3)
    np.testing.assert_allclose(jacobian(log=True), np.log(ratio), atol=2e-3)
    np.testing.assert_allclose(jacobian(nonlinear_only=True), 1, atol=2e-3)


def test_the_wrong_direction_is_refused_with_a_hint(result, tmp_path):
    on_fixed = nib.Nifti1Image(world(FIXED)[..., 0], FIXED.affine)
    far = nib.Nifti1Image(world(FIXED)[..., 0], nib.affines.from_matvec(np.eye(3), [900, 0, 0]))
    for image in (on_fixed, nib.as_closest_canonical(on_fixed), far):
        with pytest.raises(InputError, match="add --inverse"):
            apply(result, tmp_path / "out.nii", image=image)
    assert not (tmp_path / "out.nii").exists()
    assert apply(result, tmp_path / "out.nii", image=on_fixed, force=True).files[0].exists()


def test_a_sheared_scan_lies_on_its_own_result(tmp_path):
    sheared = Grid(MOVING.shape, MOVING.affine @ nib.affines.from_matvec(np.eye(3) + np.eye(3, k=1) * 0.05))
    scan = Image(torch.tensor(world(sheared) @ SLOPE), sheared)
    apply(make_result(tmp_path, sheared), tmp_path / "out.nii", image=scan)
    origins = to_moving(world(FIXED))
    seen = within(origins, sheared)
    np.testing.assert_allclose(nib.load(tmp_path / "out.nii").get_fdata()[seen], (origins @ SLOPE)[seen], atol=1e-3)
    with pytest.raises(InputError, match="drop --inverse"):
        apply(tmp_path, tmp_path / "out.nii", image=scan, inverse=True)


def test_no_input_is_overwritten(result, tmp_path):
    scan = save(tmp_path / "in.nii", world(MOVING)[..., 0], MOVING)
    for output in (scan, result / "warp.nii.gz"):
        with pytest.raises(InputError, match="is an input"):
            apply(result, output, image=scan)


def test_a_suspect_result_is_named(tmp_path, capsys):
    make_result(tmp_path, reasons=["the brains hardly overlap"])
    assert run(["apply", str(tmp_path), "--jacobian", "--output", str(tmp_path / "j.nii")]) == 3
    assert "suspect: the brains hardly overlap" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["1e3", "a,b", "True", "007", "[é] 'x'", "-"])
def test_names_stay_text_on_the_command_line(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    make_result(tmp_path / name)
    assert run(["apply", "--jacobian", name, "--nonlinear-only", f"--output={name},1.mgz"]) == 0
    assert io.read_grid(tmp_path / f"{name},1.mgz").matches(FIXED)


def test_labels_stored_as_floats_become_integers(result, tmp_path):
    labels = save(tmp_path / "in.nii", np.where(world(MOVING)[..., 0] > 12, 2035.0, np.nan), MOVING)
    apply(result, tmp_path / "out.nii", labels=labels)
    out = np.asarray(nib.load(tmp_path / "out.nii").dataobj)
    assert out.dtype == np.int16 and np.unique(out).tolist() == [0, 2035]


def test_an_output_never_replaces_what_was_registered(tmp_path, monkeypatch):
    values = np.random.default_rng(0).random(MOVING.shape, np.float32)
    scan, other = (save(tmp_path / name, values + n, MOVING) for n, name in enumerate(["t1.nii", "other.nii"]))
    mask = save(tmp_path / "mask.nii", (values[::2] > 0.5).astype("u1"), MOVING.with_spacing([3.6, 2.2, 2]))
    placed = Image(regrid(io.read_mask(mask), io.read_grid(scan)) > 0.5, io.read_grid(scan))
    identity = {"moving": fingerprint(io.read_image(scan)), "moving_mask": fingerprint(placed)}
    make_result(tmp_path / "result", inputs={"moving": "t1.nii"}, identity=identity)
    monkeypatch.chdir(tmp_path / "result")
    for output in (scan, mask):
        with pytest.raises(InputError, match="is an input"):
            apply(".", output, jacobian=True)
    assert apply(".", other, jacobian=True).files == [other]


def standard_grid(shape, first, spacing):
    return Grid(shape, nib.affines.from_matvec(np.diag(spacing), first))


MNI152 = standard_grid((197, 233, 189), (-98, -134, -72), (1, 1, 1))
COLIN = standard_grid((181, 217, 181), (-90, -125, -71), (1, 1, 1))
NATIVE = standard_grid((176, 240, 200), (-88, -110, -100), (1, 1, 1))


@pytest.mark.parametrize("scan", [NATIVE, COLIN, MOVING])
@pytest.mark.parametrize(
    "atlas",
    [
        standard_grid((99, 117, 95), (-98, -134, -72), (2, 2, 2)),
        standard_grid((91, 109, 91), (90, -126, -72), (-2, 2, 2)),  # FSL
        standard_grid((182, 218, 182), (90, -126, -72), (-1, 1, 1)),
        standard_grid((97, 115, 97), (-96.5, -132.5, -78.5), (2, 2, 2)),  # fMRIPrep
    ],
)
def test_an_mni_atlas_on_any_usual_grid_goes_only_one_way(atlas, scan):
    link = Link("result", lambda: None, moving=Side(scan, "scan"), fixed=Side(MNI152, "template"))
    with pytest.raises(InputError, match="space of template, not of scan; add --inverse"):
        Route(link).admit(Side(atlas, "atlas"))
    assert Route(link, inverse=True).admit(Side(atlas, "atlas"))[1] == []


def test_spms_box_and_a_crop_with_the_mni_code_are_known_but_a_scans_own_series_passes():
    route = Route(Link("result", lambda: None, moving=Side(NATIVE, "scan"), fixed=Side(MNI152, "template")))
    crop = replace(standard_grid((30, 30, 30), (-20.2, -20, -20), (0.7, 0.7, 0.7)), space="mni")
    for grid in (standard_grid((79, 95, 79), (78, -112, -70), (-2, 2, 2)), crop):
        with pytest.raises(InputError, match="add --inverse"):
            route.admit(Side(grid, "atlas"))
    for grid in (NATIVE.with_spacing(2), NATIVE.cropped([9, 9, 9], [99, 99, 99]), MOVING):
        assert route.admit(Side(grid, "bold"))[1] == []


def test_an_mni_atlas_does_not_pass_for_one_of_another_space():
    def back_from(grid):
        return Route(Link("result", lambda: None, moving=Side(MOVING, "scan"), fixed=Side(grid, "own")), inverse=True)

    atlas = Side(standard_grid((91, 109, 91), (90, -126, -72), (-2, 2, 2)), "atlas")
    assert "seems to lie in MNI space" in back_from(NATIVE).admit(atlas)[1][0]
    # The second has its centre where a standard box has.
    for own in (NATIVE, standard_grid((161, 201, 161), (-80, -118, -73), (1, 1, 1))):
        route = back_from(replace(own, space="template"))
        with pytest.raises(InputError, match="own has a space of its own"):
            route.admit(atlas)
        assert route.admit(Side(replace(own.with_spacing(2), space="mni"), "drawn on it"))[1] == []


QFORM = MOVING.moved(nib.affines.from_matvec(np.eye(3), [0, 20, 0]))


@pytest.mark.parametrize(
    "entries",
    [
        {"qforms": {"moving": QFORM.affine.tolist()}},
        {"inputs": {"moving": "a"}, "notes": ["a: qform and sform disagree by up to 20.0 mm; the sform is used"]},
    ],
)
def test_labels_that_itk_saved_by_the_qform_land_like_their_scan(tmp_path, entries):
    labels = nib.Nifti1Image(np.random.default_rng(0).integers(0, 4, MOVING.shape, "u1"), MOVING.affine)
    labels.set_qform(QFORM.affine, 1)
    labels.set_sform(MOVING.affine, 2)
    nib.save(labels, tmp_path / "both.nii")
    itk.imwrite(itk.imread(tmp_path / "both.nii"), tmp_path / "saved.nii")
    assert io.read_grid(tmp_path / "saved.nii").matches(QFORM)
    route = Route(make_result(tmp_path, **entries))
    expected, carried = (route.labels(tmp_path / name) for name in ("both.nii", "saved.nii"))
    assert (expected.data != carried.data).float().mean() < 1e-3 and "placed by the qform" in carried.notes[0]


def test_lost_labels_are_named(result):
    labels = np.zeros(MOVING.shape, "i2")
    labels[15:20, 11:16, 13:17] = np.arange(1, 101).reshape(5, 5, 4)
    carried = Route(result).labels(nib.Nifti1Image(labels, MOVING.affine), spacing=2.5)
    lost = sorted(set(range(1, 101)) - set(carried.data.unique().tolist()))
    assert len(lost) > 10 and carried.notes[0].endswith(": " + ", ".join(map(str, lost)))


def test_points_far_outside_a_stored_field_follow_its_affine(result):
    far = FIXED.centre + 150 * Rotation.random(50, 0).apply([1, 0, 0])
    stored = io.StoredResult(result)
    for field in (stored.forward, io.read_field(result / "warp.nii.gz"), io.read_transform(result / "warp.nii.gz")):
        # The wave's own height is 2.2 mm. Without the affine's slope, the miss would be 20 mm.
        assert np.linalg.norm(field.map_points(far) - to_moving(far), axis=1).max() < 4.5
    assert np.linalg.norm(stored.inverse.map_points(to_moving(far)) - far, axis=1).max() < 4.5
    linear = field_of(lambda points: nib.affines.apply_affine(MATRIX, points), FIXED)
    np.testing.assert_allclose(linear.map_points(far), nib.affines.apply_affine(MATRIX, far), atol=1e-3)
