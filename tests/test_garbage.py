"""No tensor and no CUDA graph may wait for the garbage collector, which could run in the middle of a capture."""

import gc
import weakref
from collections import Counter

import pytest
import torch

import cassi_fast as cf
from cassi_fast.ops.replay import EAGER_CALLS, Replay
from cassi_fast.training.recipe import read_recipe
from cassi_fast.training.trainer import train
from tests.graphs import RecordedGraph

SMALL = {"stages": 1, "bands": 4, "width": 8}
CALLS = EAGER_CALLS + 2


@pytest.fixture
def without_collector(recorded_graphs):
    gc.disable()
    yield
    gc.enable()


def left_to_the_collector(work):
    """The kinds of tensors, modules and graphs that only the collector can free after ``work``."""
    work()  # imports and caches leave garbage of their own
    RecordedGraph.captured.clear()
    gc.collect()
    work()
    graphs = [weakref.ref(graph) for graph in RecordedGraph.captured]
    RecordedGraph.captured.clear()
    assert graphs and not any(graph() for graph in graphs)
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        gc.collect()
        return Counter(type(item) for item in gc.garbage if issubclass(type(item), torch.Tensor | torch.nn.Module))
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


@pytest.mark.parametrize("method", ["gap-tv", "spectral-tv", "ldm-dun", "warm start", "tep-net"])
def test_reconstructing_leaves_nothing(without_collector, method):
    networks = {
        "ldm-dun": lambda: cf.LDMDUN(**SMALL),
        "warm start": lambda: cf.WarmStarted(cf.LDMDUN(**SMALL, projection="gap", prior="none"), iterations=2),
        "tep-net": lambda: cf.TEPNet(1, bands=4),
    }

    def work():
        camera = cf.CASSI(torch.rand(8, 8), bands=4)
        settings = {"weights": networks[method]()} if method in networks else {"method": method, "iterations": 50}
        for _ in range(CALLS if method in networks else 1):
            cf.reconstruct(torch.rand(8, 14), camera, **settings)

    assert not left_to_the_collector(work)


def test_training_leaves_nothing(without_collector, tmp_path):
    short = {"crop": 8, "epochs": 1, "epoch_samples": CALLS, "synthetic": 1, "device": "cpu", "optimiser": "muon"}
    recipe, folders = read_recipe(model=SMALL | {"prior": "none"}, **short), iter("ab")
    assert not left_to_the_collector(lambda: train(recipe, tmp_path / next(folders)))


@pytest.mark.parametrize("fails", [False, True])
def test_the_collector_does_not_run_during_a_capture(recorded_graphs, fails):
    enabled = []

    def function(x):
        enabled.append(gc.isenabled())
        return x.item() if fails else -x

    replayed = Replay(function)
    for _ in range(EAGER_CALLS):
        replayed(torch.ones(1))
    if fails:
        with pytest.raises(AssertionError, match="cannot synchronise"):
            replayed(torch.ones(1))
    else:
        replayed(torch.ones(1))
    assert enabled == [True] * EAGER_CALLS + [False] and gc.isenabled()
