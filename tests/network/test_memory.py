"""Large CPU results come from recycled memory, which must never be handed out while someone can still see it."""

import copy
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import cassi_fast as cf
from cassi_fast.ops import memory
from tests.operations import convolution

ONES = torch.ones(1, 4, 256, 257)


def filled(value):
    return convolution(ONES, torch.full((4,), float(value)))


def test_a_freed_result_is_used_again_and_is_aligned():
    address = filled(1).data_ptr()
    assert filled(2).data_ptr() == address
    assert address % 64 == 0


@pytest.mark.parametrize(
    "keep",
    [
        lambda x: x[0, 1],
        lambda x: x.detach(),
        lambda x: x.numpy(),
        lambda x: torch.from_dlpack(x),
        lambda x: torch.empty(0).set_(x.untyped_storage()),
        lambda x: x.share_memory_(),
        lambda x: pickle.loads(pickle.dumps(x)),
        copy.deepcopy,
    ],
)
def test_whatever_keeps_a_result_keeps_its_values(keep):
    kept = keep(filled(1))
    others = [filled(2) for _ in range(3)]
    assert (kept == 1).all()
    assert all((other == 2).all() for other in others)


def test_a_result_saved_for_backward_keeps_its_values():
    weight = torch.ones(4, requires_grad=True)
    total = convolution(filled(1), weight).sum()
    filled(2), filled(3)
    assert torch.autograd.grad(total, weight)[0].tolist() == [256 * 257] * 4


def test_threads_never_share_a_block():
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda value: bool((filled(value) == value).all()), range(200)))


def test_idle_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(memory, "MOST_IDLE", 3 * ONES.nbytes)
    monkeypatch.setattr(memory, "_idle", {})
    filled(0)
    tracemalloc.start()
    results = [filled(value) for value in range(40)]
    held = tracemalloc.get_traced_memory()[0]
    results.clear()
    left = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held > 38 * ONES.nbytes
    assert left <= max(memory.MOST_IDLE, sum(memory._in_use.values()))


@pytest.fixture
def traced_bytes():
    """NumPy tells tracemalloc of its blocks, and PyTorch does not."""
    filled(0)
    cf.empty_cache()
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    cf.recycle_memory(True)


def test_emptying_frees_only_idle_memory(traced_bytes):
    kept = [filled(value) for value in range(4)][1]
    assert traced_bytes() > 4 * ONES.nbytes
    cf.empty_cache()
    assert traced_bytes() < 1.5 * ONES.nbytes
    assert (filled(2) - kept == 1).all()


def test_turned_off_it_keeps_nothing(traced_bytes):
    earlier = [filled(value) for value in range(4)][1]
    cf.recycle_memory(False)
    del earlier
    result = filled(2)
    assert traced_bytes() < 0.5 * ONES.nbytes
    assert (result.resize_(2 * ONES.numel())[: ONES.numel()] == 2).all()
    cf.recycle_memory(True)
    filled(3)
    assert traced_bytes() > ONES.nbytes
