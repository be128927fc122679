import dataclasses

import pytest

from cassi_fast.ops.fused import gradients
from cassi_fast.ops.fused.kinds import KINDS
from tests.network.test_operations import nan_filled_memory, threads
from tests.random_graphs import Graph


@pytest.mark.parametrize("count", [1, 3])
def test_random_graphs_match_float64(count, instruction_set):
    first = sum(map(ord, instruction_set)) * 1000 + 100 * count
    with threads(count), nan_filled_memory():
        assert [seed for seed in range(first, first + 80) if Graph(seed).misses()] == []


def test_a_gradient_that_is_a_thousandth_off_is_found(monkeypatch):
    right = KINDS["convolve"].gradient
    wrong = dataclasses.replace(KINDS["convolve"], gradient=lambda node, gradient: right(node, gradient * 1.001))
    monkeypatch.setitem(KINDS, "convolve", wrong)
    monkeypatch.setattr("cassi_fast.ops.fused.launch.backward_of", gradients.backward_of.__wrapped__)
    assert sum(bool(Graph(seed).misses()) for seed in range(20)) > 5
