"""What the model asks of a GPU, counted without one."""

import pytest
import torch

from benchmarks.gpu_budget import BUDGET, count_ours
from benchmarks.launches import recorded
from tests.operations import examples

WAITS_FOR_THE_HOST = ("aten::_local_scalar_dense", "aten::nonzero", "aten::lift_fresh", "aten::is_nonzero")


@pytest.fixture(autouse=True)
def triton_backend():
    """Backends are chosen as on a GPU."""


@pytest.fixture(scope="module")
def counts():
    return count_ours()


@pytest.mark.parametrize("figure", BUDGET)
def test_within_the_budget(counts, figure):
    assert 0 < counts.figures()[figure] <= BUDGET[figure]


def test_nothing_keeps_the_model_out_of_a_cuda_graph(counts):
    assert not [launch.name for launch in counts.inference + counts.training if launch.name in WAITS_FOR_THE_HOST]


def test_the_count_sees_the_host():
    with recorded() as launches:
        torch.tensor([1.0]).item()
    assert [launch.name in WAITS_FOR_THE_HOST for launch in launches] == [True, True]


def test_the_count_includes_scratch_memory():
    example = examples(1, 32, 32, 28)["feed_forward"]()
    with recorded() as launches, torch.no_grad():
        example()
    weights = sum(tensor.nbytes for tensor in example.tensors[1:])
    # The input is read twice, the hidden channels are written and read, and the result is written.
    assert sum(launch.traffic for launch in launches) == 4 * 32 * 32 * (2 * 28 + 2 * 148 + 28) + weights
