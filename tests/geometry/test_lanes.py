"""Two steps at a time, and stencils in slabs."""

import threading
from functools import partial

import pytest
import torch

from icnet_bundle.geometry import box_mean, slabs
from icnet_bundle.geometry.lanes import side_by_side
from icnet_bundle.registration import descent, forces

CPU = torch.device("cpu")


@pytest.fixture
def three_threads():
    usual = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(usual)


def test_two_lanes_run_at_once_and_share_the_threads_without_changing_anyone_elses(three_threads):
    both, later = threading.Barrier(2, timeout=20), []
    shares = side_by_side(lambda _: (both.wait(), torch.get_num_threads())[1], "ab", CPU)
    (thread := threading.Thread(target=lambda: later.append(torch.get_num_threads()))).start()
    thread.join()
    assert sorted(shares) == [1, 2] and later == [torch.get_num_threads()] == [3]


def test_answers_keep_their_order_also_when_lanes_nest(three_threads):
    inner = partial(side_by_side, lambda n: n * n, device=CPU)
    assert side_by_side(inner, [range(n) for n in range(5)], CPU) == [[], [0], [0, 1], [0, 1, 4], [0, 1, 4, 9]]


def test_an_error_arrives_only_after_the_other_lane_has_finished(three_threads):
    started, finished = threading.Event(), []

    def fail():
        started.wait(20)
        raise KeyError("first")

    def write():
        started.set()
        threading.Event().wait(0.05)
        finished.append(True)

    with pytest.raises(KeyError, match="first"):
        side_by_side(lambda step: step(), (fail, write), CPU)
    assert finished


def test_lanes_may_change_the_tensors_of_a_caller_in_inference_mode(three_threads):
    with torch.inference_mode():
        values = torch.zeros(2)
        side_by_side(lambda n: values[n].add_(n + 1), (0, 1), CPU)
    assert values.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("function", "reach", "channels"),
    [
        (partial(box_mean, radius=1), 1, [(3,)]),
        (forces.difference_force, forces.DIFFERENCE_REACH, [(2,), ()]),
        (partial(forces.correlation_force, same_contrast=True), forces.CORRELATION_REACH, [(2,), ()]),
        (partial(descent._relaxed, bulk=0.2, shear=0.1), descent.RELAXATION_REACH, [(3,)]),
    ],
)
def test_a_stencil_leaves_no_seams(monkeypatch, function, reach, channels):
    monkeypatch.setattr(slabs, "SLAB_VOXELS", 20)
    volumes = [torch.rand(*count, 55, 7, 6, generator=torch.Generator().manual_seed(0)) for count in channels]
    found = slabs.stencil(function, reach, *volumes, out=torch.empty(3, 55, 7, 6))
    torch.testing.assert_close(found, function(*volumes))
