import pytest
import torch
from brains import brain, grid

from icnet_bundle.geometry import compose, jacobian_determinant, resize_field, warp
from icnet_bundle.preprocessing import normalise
from icnet_bundle.registration import Model


@pytest.fixture(scope="module")
def network():
    return Model.load().network.requires_grad_(False)


@pytest.fixture(scope="module")
def pair():
    on = grid((2, 2, 2), extent=(58, 70, 50))
    return normalise(torch.stack([brain(name, on).data for name in ("mni152", "colin27")]), "tissue")[None]


def test_swapping_the_images_swaps_the_fields_in_a_batch_of_any_size(network, pair):
    fields = network(torch.cat([pair, pair.flip(1), pair[:, [0, 0]]]))
    assert fields.shape == (3, 6, 29, 35, 25)
    assert torch.allclose(fields[0], fields[1].roll(3, 0), atol=1e-3)
    assert torch.allclose(fields[:1], network(pair), atol=1e-3)
    assert fields[2].abs().max() < 1e-3


def test_the_fields_are_in_voxels_and_undo_each_other(network, pair):
    shift = torch.tensor([1.5, 0, -1]).view(1, 3, 1, 1, 1).expand(1, 3, *pair.shape[2:])
    fields = network(torch.cat([warp(pair[:, 1:], shift), pair[:, 1:]], 1))
    inner = (..., slice(8, -8), slice(8, -8), slice(8, -8))
    assert (fields[:, :3] - shift)[inner].abs().mean() < 0.2
    assert compose(fields[:, :3], fields[:, 3:])[inner].abs().mean() < 0.05
    assert jacobian_determinant(fields[:, :3]).min() > 0


@pytest.mark.parametrize(("skipped", "tolerance"), [(0, 0.08), (1, 0.4)])
def test_the_half_way_fields_lead_to_points_that_the_forward_field_joins(network, pair, skipped, tolerance):
    both = torch.cat([pair, pair.flip(1)])[..., :24, :32, :24]
    to_fixed, to_moving = resize_field(network.halfway(both, skipped), [24, 32, 24]).chunk(2)
    gap = (compose(to_fixed, network(both)[:, :3]) - to_moving)[..., 4:-4, 4:-4, 4:-4]
    assert gap.abs().mean() < tolerance < (to_moving - to_fixed).abs().mean()


def test_torchscript_gives_the_same(network, pair):
    assert torch.allclose(torch.jit.script(network)(pair), network(pair), atol=1e-4)
