import copy
from unittest.mock import Mock

import pytest
import torch

import cassi_fast as cf
from cassi_fast.ops.replay import EAGER_CALLS, KEPT_GRAPHS, Replay, tensors_of

CALLS = EAGER_CALLS + 3


def test_lists_every_parameter_and_buffer():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False), torch.nn.Sequential(torch.nn.BatchNorm1d(2)))
    assert set(map(id, tensors_of(model))) == set(map(id, [*model.parameters(), *model.buffers()]))


def test_cpu_calls_are_plain_calls():
    function = Mock(side_effect=torch.sin)
    replayed = Replay(function)
    for _ in range(CALLS):
        replayed(torch.ones(2))
    assert function.call_count == CALLS


def test_replays_skip_python_and_return_results_to_keep(replaying_device):
    function = Mock(side_effect=lambda a, b: {"sum": a + b, "product": a * b})
    replayed = Replay(function)
    inputs = torch.rand(CALLS, 2, 5, device=replaying_device)
    results = [replayed(a, b) for a, b in inputs]
    assert function.call_count == EAGER_CALLS + 1
    assert torch.equal(torch.stack([result["sum"] for result in results]), inputs.sum(1))
    assert torch.equal(torch.stack([result["product"] for result in results]), inputs.prod(1))


@pytest.mark.parametrize("change", ["in place", "replaced", "new data"])
def test_follows_the_tensors_that_it_reads(replaying_device, change):
    weights = [torch.ones(3, device=replaying_device)]
    folded = {"weight": 2 * weights[0]}
    replayed = Replay(lambda x: x * folded["weight"], reads=lambda: weights)
    x = torch.ones(3, device=replaying_device)
    for _ in range(CALLS):
        replayed(x)
    if change == "in place":
        weights[0].fill_(5)
    elif change == "replaced":
        weights[0] = 5 * x
    else:
        weights[0].data = 5 * x
    folded["weight"] = 2 * weights[0]
    for _ in range(CALLS):
        assert replayed(x).tolist() == [10, 10, 10]


def test_a_training_step_takes_effect_once_a_call(replaying_device):
    def stepper(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False)

        def step(x):
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step

    model = torch.nn.Linear(4, 2, device=replaying_device)
    twin = copy.deepcopy(model)
    replayed, eager = Replay(stepper(model), updates=model.parameters), stepper(twin)
    for x in torch.rand(CALLS, 3, 4, device=replaying_device):
        version = model.weight._version
        torch.testing.assert_close(replayed(x), eager(x))
        torch.testing.assert_close(model.weight, twin.weight)
        assert model.weight._version > version


def test_shapes_and_modes_have_graphs_of_their_own(recorded_graphs):
    replayed = Replay(lambda x: x @ x)
    for _ in range(CALLS):
        assert replayed(torch.eye(2)).shape == (2, 2)
        assert replayed(torch.eye(3)).shape == (3, 3)
    assert len(recorded_graphs) == 2
    with torch.autocast("cpu"):
        assert replayed(torch.eye(3)).dtype == torch.bfloat16
    with cf.backend("torch"):
        replayed(torch.eye(3))
    assert [graph.replays for graph in recorded_graphs] == [CALLS - EAGER_CALLS] * 2


def test_shapes_that_keep_changing_are_never_captured(recorded_graphs):
    replayed = Replay(torch.neg)
    for _ in range(CALLS):
        for size in range(1, KEPT_GRAPHS + 2):
            replayed(torch.ones(size))
    assert not recorded_graphs
