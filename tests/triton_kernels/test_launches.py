"""What the model asks of a GPU, listed without one."""

import pytest
import torch

from benchmarks.gpu_estimate import launches_of
from benchmarks.launches import recorded
from tests.operations import examples

WAITS_FOR_THE_HOST = ("aten::_local_scalar_dense", "aten::nonzero", "aten::lift_fresh", "aten::is_nonzero")


@pytest.fixture(autouse=True)
def triton_backend():
    """Backends are chosen as on a GPU."""


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("network", ["ldm-dun", "lrdun", "anycam"])
def test_nothing_keeps_the_model_out_of_a_cuda_graph(network, training):
    launches = launches_of(1, torch.float32, training=training, size=16, stages=2, network=network)
    assert any(launch.kernel for launch in launches)
    assert not [launch.name for launch in launches if launch.name in WAITS_FOR_THE_HOST or "linalg_qr" in launch.name]


def test_the_list_sees_the_host():
    with recorded() as launches:
        torch.tensor([1.0]).item()
    assert [launch.name in WAITS_FOR_THE_HOST for launch in launches] == [True, True]


def test_a_feed_forward_hands_over_only_its_hidden_channels():
    example = examples(1, 256, 256, 28)["feed_forward"]()
    for _ in range(2):  # the first call also makes tables
        with recorded() as launches, torch.no_grad():
            example()
    # The input is read twice, each half of the hidden channels is written and read, and the result is written.
    images = 4 * 256 * 256 * (3 * 28 + 4 * 80)
    assert images < sum(launch.traffic for launch in launches) < 1.01 * images
