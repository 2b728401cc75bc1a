"""What each stage must achieve. These fail if a stage is switched off."""

import pickle
from dataclasses import dataclass, replace

import nibabel as nib
import numpy as np
import pytest
import torch
from brains import CENTRE, ball, brain, grid, inverted, mean_gap, noisy, pose, waves, world

from icnet_bundle import Registrar, register
from icnet_bundle.errors import InputError
from icnet_bundle.geometry import Image, apply_matrix, gaussian_blur
from icnet_bundle.geometry.regridding import block_average
from icnet_bundle.io import RESULT_FILES, write_affine
from icnet_bundle.registration import AffineStage, DescentStage, Model, NetworkStage, Result, preset_stages, registrar
from icnet_bundle.transforms import DisplacementField

ON = grid((2.5, 2.5, 2.5))
OTHER = grid((-2.4, 2.6, 2.5), (5, 0, 10), (1, 2, 0))


def without(kind):
    return Registrar(stages=[stage for stage in preset_stages("default") if not isinstance(stage, kind)])


@pytest.fixture(scope="module")
def pair():
    return brain("mni152", ON), brain("colin27", OTHER)


@pytest.fixture(scope="module")
def usual(pair):
    return register(*pair)


def points_in(image):
    return apply_matrix(image.grid.affine, (image.data > 20).nonzero().T.double())


def test_the_descent_improves_on_the_network(pair, usual):
    assert 1 - usual.similarity["after"] < 0.93 * (1 - without(DescentStage)(*pair).similarity["after"])
    assert usual.report["decisions"]["network"] == "used" and not usual.report["decisions"]["one_person"]


def test_a_result_can_be_handed_to_another_process_with_its_networks_fields(usual):
    copy = pickle.loads(pickle.dumps(usual))
    assert copy.predicted.data.shape[0] == 6 and torch.equal(copy.forward.displacement, usual.forward.displacement)


def test_a_hook_on_the_network_takes_effect(pair):
    registrar = Registrar(stages=[AffineStage(), NetworkStage(zoom=0.4)], model=Model(Model.load().network))
    registrar.model.network.register_forward_hook(lambda _, __, fields: 0 * fields)
    assert not registrar(*pair).midway.half.data.any()


def test_swapping_the_scans_inverts_the_result(pair, usual):
    start = points_in(pair[0])
    assert (usual.forward.then(register(*pair[::-1]).forward)(start) - start).norm(dim=0).mean() < 0.4


def test_smoothness_trades_detail_for_gentleness_and_nothing_folds(pair, usual):
    results = [register(*pair, smoothness=0.1), usual, register(*pair, smoothness=4), register(*pair, smoothness=1e3)]
    spreads = [result.report["sd_log_jacobian"] for result in results]
    assert spreads == sorted(spreads, reverse=True) and spreads[2] < 0.7 * spreads[1]
    assert not any(result.forward.folds().any() for result in results)


@pytest.mark.parametrize("smoothness", [0, -1, float("nan"), "soft", True])
def test_smoothness_must_be_positive(smoothness):
    with pytest.raises(InputError, match="positive number"):
        Registrar(smoothness=smoothness)


def test_what_is_no_human_brain_converges_without_the_network_at_its_own_scale():
    on = grid((4, 4, 4))
    texture = gaussian_blur(torch.randn(on.shape, generator=torch.Generator().manual_seed(0)), 1.2)
    body = ((world(on) - torch.tensor(CENTRE).view(3, 1, 1, 1)) / torch.tensor([60, 95, 40]).view(3, 1, 1, 1)).norm(
        dim=0
    )
    moving, truth = Image((1 + 3 * texture).clamp(min=0.1) * (body < 1), on), waves(on)
    fixed, tiny, turned = truth.pull(moving), np.diag([0.05, 0.05, 0.05, 1]), pose((90, 0, 0))
    result = register(Image(fixed.data, on.moved(tiny)), Image(moving.data, on.moved(tiny @ turned)))
    start = points_in(replace(fixed, data=fixed.data * 100))
    found = apply_matrix(np.linalg.inv(tiny @ turned), result.forward(apply_matrix(tiny, start)))
    assert result.status == "ok" and "only human" in result.report["decisions"]["network"]
    assert (found - truth(start)).norm(dim=0).mean() < 1 < 3 < (start - truth(start)).norm(dim=0).mean()


@pytest.mark.parametrize("scanner", ["alike", "gamma", "thick slices"])
def test_one_persons_change_of_volume_is_read_and_none_is_invented(scanner):
    first, centre = brain(on=grid((1.6, 1.6, 1.6))), torch.tensor([-14.0, -10, 20]).view(3, 1, 1, 1)
    offset = world(first.grid) - centre
    growth = DisplacementField(-0.06 * offset * (-(offset / 26).square().sum(0).square()).exp(), first.grid, np.eye(4))
    # The same interpolation for both visits, so that neither is sharper.
    half_voxel = DisplacementField.from_matrix(pose(shift=(0.5, 0.5, 0.5)), first.grid)
    first, second = (
        DisplacementField(half_voxel.displacement + u, first.grid).pull(brain(on=first.grid))
        for u in (0, growth.displacement)
    )
    second = {
        "alike": second,
        "gamma": replace(second, data=second.data**1.5 / 10),
        "thick slices": block_average(second, second.grid.with_spacing((1.6, 1.6, 4.8))),
    }[scanner]
    result = register(noisy(first, 1), noisy(second, 2))
    changed, unchanged = (ball(first.grid, at, 14) for at in ((-14, -10, 20), (26, -45, 10)))
    changed &= first.data < 50  # the ventricle
    assert result.report["decisions"]["one_person"] and "not used" in result.report["decisions"]["network"]
    truth = float(growth.inverted().jacobian_determinant(first.grid)[changed].mean())
    # Slices as thick as the ventricle itself show only part of its growth.
    least = 1 + (truth - 1) / 2 if scanner == "thick slices" else truth - 0.03
    assert truth > 1.15 and least < result.jacobian[changed].mean() < truth + 0.03
    assert result.jacobian[unchanged].mean() == pytest.approx(1, abs=0.015)


def test_a_contrast_agent_at_one_visit_is_not_read_as_change():
    scan = brain(on=grid((2, 2, 2)))
    spots = ball(scan.grid, (-24, -36, 10), 4) | ball(scan.grid, (2, -62, 12), 4)  # a choroid plexus and a sinus
    enhanced = replace(scan, data=scan.data.masked_fill(spots, 1.5 * float(scan.data.max())))
    around = ball(scan.grid, (-24, -36, 10), 14) | ball(scan.grid, (2, -62, 12), 14)
    plain, changed = (register(noisy(scan, 1), noisy(later, 2)).jacobian[around].log() for later in (scan, enhanced))
    assert changed.abs().max() < 1.5 * plain.abs().max() and changed.std() < 1.25 * plain.std()


def test_one_persons_other_contrast_stays_near_the_rigid_result():
    fixed, moved = brain(on=ON), pose((3, -4, 5), (4, 2, -3))
    result = register(noisy(fixed, 1), noisy(inverted(brain(on=OTHER, moved_by=moved)), 2, 4))
    assert result.report["decisions"]["one_person"] and mean_gap(result.forward, moved, fixed) < 0.5


def test_a_mirrored_header_of_the_same_person_is_suspect():
    scan = inverted(brain(on=OTHER))
    result = register(brain(on=ON), replace(scan, grid=scan.grid.moved(np.diag([-1.0, 1, 1, 1]))), transform="rigid")
    assert result.status == "suspect" and "swaps left and right" in result.reasons[0]


def test_a_smaller_head_goes_rigidly_onto_a_template_without_doubt(pair):
    assert (
        register(pair[0], brain(on=OTHER, moved_by=pose((0, 0, 0), (0, 0, 0), 0.92)), transform="rigid").status == "ok"
    )


def test_two_peoples_hemispheres_are_not_taken_for_one_person(pair):
    halves = [replace(image, data=image.data * (world(image.grid)[0] < 0)) for image in pair]
    assert Registrar(stages=[AffineStage()])(*halves).midway.decisions.get("one_person") is False


def test_noise_alone_deforms_one_person_by_little():
    scan = brain(on=ON)
    assert mean_gap(register(scan, noisy(scan, 1, 0.3)).forward, np.eye(4), scan) < 0.05


@pytest.mark.parametrize("marked", ["fixed_lesion", "moving_lesion", "soft mask", "not at all"])
def test_a_lesion_keeps_its_volume(pair, marked):
    images, side = list(pair), int(marked != "fixed_lesion")
    image, lesion = pair[side], ball(pair[side].grid, (24, -5, 26))
    images[side] = replace(image, data=image.data.masked_fill(lesion, 10))
    marks = {marked: Image(lesion, image.grid)} if marked.endswith("lesion") else {}
    if marked == "soft mask":
        marks = {"moving_mask": nib.Nifti1Image((1 - 0.95 * lesion).numpy(), image.grid.affine)}
    result = register(*images, preset="fast", **marks)
    field = (result.forward, result.inverse)[side]
    change = field.jacobian_determinant()[lesion] / np.linalg.det(field.linear)
    assert change.mean() == pytest.approx(1, abs=0.03) and change.std() < 0.06
    assert any("like a lesion" in note for note in result.report["notes"]) == (marked == "not at all")


def test_marks_that_hide_nothing_get_a_note():
    everything = Image(torch.ones(grid().shape), grid(), "all")
    nothing = Image(torch.zeros(grid().shape), grid(), "none")
    result = register(brain("mni152"), brain(), fixed_mask=everything, moving_lesion=nothing, transform="affine")
    assert [note.split(",")[0] for note in result.report["notes"]] == [
        "all: this mask hides nothing of the brain",
        "none: marks nothing inside the brain",
    ]


def test_a_start_that_fails_is_rescued_by_an_initial_transform(tmp_path):
    corner = grid((2, 2, 2), extent=(34, 40, 34)).moved(pose(shift=(35, -45, 25)))
    truth, fixed = pose((40, 35, -30), (10, 20, 0)), brain(on=corner)
    moving = brain(on=grid((2, 2, 2), extent=(215, 215, 215)), moved_by=truth)
    write_affine(start := tmp_path / "start.mat", truth @ pose((3, -2, 2), (2, -2, 1)))
    failed, rescued = (register(fixed, moving, transform="rigid", initial=one) for one in (None, start))
    assert failed.status == "suspect" and mean_gap(failed.affine, truth, fixed) > 10
    assert mean_gap(rescued.affine, truth, fixed) < 0.3 and rescued.identity["initial"]


def test_a_stage_of_ones_own_runs_and_is_part_of_the_identity():
    @dataclass(frozen=True)
    class Nudge:
        mm: float

        def __call__(self, midway, job):
            return replace(midway, to_moving=pose(shift=(self.mm, 0, 0)) @ midway.to_moving)

    result = Registrar(stages=[Nudge(2)])(brain(), brain())
    assert np.allclose(result.affine, pose(shift=(2, 0, 0))) and result.identity["stages"] == [
        {"stage": "Nudge", "mm": 2}
    ]


def test_whatever_moves_a_result_changes_its_identity(pair, monkeypatch):
    identities = [
        Registrar(**options).identity(*pair) for options in ({}, {"smoothness": 2}, {"stages": [AffineStage((9,))]})
    ]
    for name, value in (("PIPELINE_VERSION", 0), ("shipped_checksum", lambda: "other")):
        monkeypatch.setattr(registrar, name, value)
        identities.append(Registrar().identity(*pair))
    assert len(set(map(str, identities))) == 5


def test_a_loaded_result_is_the_fresh_one(usual, tmp_path):
    loaded = Result.load(Result.load(usual.save(tmp_path / "first")).save(tmp_path / "copy"))
    assert {path.name for path in (tmp_path / "copy").iterdir()} == set(RESULT_FILES)
    assert isinstance(usual, Result) and (loaded.status, loaded.similarity) == (usual.status, usual.similarity)
    assert torch.equal(loaded.brain_mask.data, usual.brain_mask.data) and torch.equal(
        loaded.warped.data, usual.warped.data
    )
    assert torch.allclose(loaded.jacobian, usual.jacobian, atol=1e-3) and np.allclose(loaded.affine, usual.affine)
    far = np.array([[300.0, -200, 150]])
    assert np.allclose(loaded.inverse.map_points(far), usual.inverse.map_points(far), atol=1e-2)
