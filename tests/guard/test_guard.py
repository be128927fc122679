import sys
import warnings

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import cassi_fast as cf
from cassi_fast.ops.gpu import guard, records
from cassi_fast.ops.replay import EAGER_CALLS, Replay
from tests.guard.work import arguments, assert_right, by_hand, rectified
from tests.rehearsal.card import Graph

FAULTS = {
    "a few percent": lambda result: result.mul_(1.03),
    "one element": lambda result: result[-1, -1, -1, -1].add_(1),
    "the last column": lambda result: result[..., -1].zero_(),
    "the second sample": lambda result: result[1:].copy_(result[:1]),
    "NaN": lambda result: result[0, 0, 0, 0].fill_(torch.nan),
}


def raising(error):
    def fault(*_):
        raise error

    return fault


def test_right_kernels_are_checked_once_for_all_sizes_and_processes(kernels, compiler, restart):
    assert_right(1, 6, 7)
    assert_right(3, 9, 4)
    restart()
    assert_right(2, 5, 5)
    assert (len(compiler.jobs), len(kernels.calls)) == (1, 1 + 3)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_kernel_gives_way_with_one_warning_in_each_process(fault, kernels, restart):
    kernels.fault = lambda program, results, tiling: FAULTS[fault](results[0])
    for _ in range(2):
        with pytest.warns(cf.KernelWarning, match="rectified .* off by") as caught:
            assert_right(2, 6, 7)
            assert_right(2, 8, 8)
        assert len(caught) == len(kernels.calls) == 1
        restart()


def test_a_wrong_gradient_leaves_the_forward_kernels_in_use(kernels):
    kernels.fault = lambda program, results, tiling: results[-1].mul_(1 if len(results) == 1 else 1.5)
    with pytest.warns(cf.KernelWarning, match="rectified"):
        assert_right(gradients=True)
    kernels.calls.clear()
    assert_right(gradients=True)
    assert [len(program.results) for program in kernels.calls] == [1]


def test_kernels_that_are_asked_for_run_unchecked(kernels):
    kernels.fault = lambda program, results, tiling: [result.fill_(7) for result in results]
    with cf.backend("triton"):
        result = rectified(*(tensors := arguments(requires_grad=True)))
    assert all((tensor == 7).all() for tensor in (result, *torch.autograd.grad(result.sum(), tensors)))


@pytest.mark.parametrize("change", ["card", "torch", "triton", "source", "precision", "layout", "compiler's switch"])
def test_a_verdict_holds_only_for_what_was_checked(change, kernels, restart, monkeypatch):
    tensors = arguments()
    rectified(*tensors)
    restart()
    changes = {
        "card": lambda: setattr(torch.cuda.get_device_name, "side_effect", lambda device: "another"),
        "torch": lambda: monkeypatch.setattr(torch, "__version__", "9.0"),
        "triton": lambda: monkeypatch.setattr("triton.__version__", "9.0"),
        "source": lambda: monkeypatch.setattr(records, "_sources", lambda: b"edited"),
        "precision": lambda: monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False),
        "layout": lambda: tensors.insert(0, tensors.pop(0).contiguous(memory_format=torch.channels_last)),
        "compiler's switch": lambda: monkeypatch.setenv("DISABLE_MMA_V3", "1"),
    }
    changes[change]()
    rectified(*tensors)
    assert len(kernels.calls) == 4


def test_kernels_that_do_not_compile_are_not_tried_again(kernels, compiler, restart):
    compiler.complaint = "they do not compile: no such instruction"
    for _ in range(2):
        with pytest.warns(cf.KernelWarning, match="rectified .* no such instruction"):
            assert_right()
        restart()
    assert (len(compiler.jobs), len(kernels.calls)) == (1, 0)


def test_a_full_card_is_no_verdict(kernels, restart):
    kernels.fault = raising(torch.OutOfMemoryError("CUDA out of memory"))
    with pytest.warns(cf.KernelWarning, match="out of memory"):
        assert_right()
    restart()
    kernels.fault, kernels.calls = lambda *_: None, []
    assert_right()
    assert len(kernels.calls) == 2


def test_kernels_that_make_the_card_fail_are_left_out_of_the_next_run(kernels, restart):
    with pytest.MonkeyPatch.context() as patch:
        fail = raising(RuntimeError("an illegal memory access"))
        kernels.fault = lambda *_: (patch.setattr(torch.cuda.Stream, "synchronize", fail), fail())
        with pytest.raises(RuntimeError, match="kernels of rectified did this"):
            assert_right()
    restart()
    with pytest.warns(cf.KernelWarning, match="illegal memory access"):
        assert_right()


@pytest.mark.parametrize("damage", [b"", b'"cut sho', b"\xff\xfe\xfd", b"[]"])
def test_damaged_records_are_made_again(damage, kernels, restart, tmp_path):
    assert_right()
    assert len([path.write_bytes(damage) for path in tmp_path.rglob("*.json")]) == 2
    for _ in range(2):
        restart()
        assert_right()
    assert len(kernels.calls) == 2 + 2 + 1


def test_folders_that_cannot_be_written_to(kernels, tmp_path):
    for name in ("ours", "triton"):
        (tmp_path / name).touch()
    assert_right()
    assert_right()
    assert len(kernels.calls) == 1 + 2


def test_without_triton_everything_runs_with_one_warning(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    camera = cf.CASSI(torch.rand(8, 8), 4)
    y = camera.to(torch.float64)(torch.rand(4, 8, 8).double()).float()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_right(gradients=True)
        cube = cf.reconstruct(y, camera.float(), method="gap-tv", iterations=3)
    assert [str(w.message).count("need Triton") for w in caught if w.category is cf.KernelWarning] == [1]
    with cf.backend("torch"):
        torch.testing.assert_close(cube, cf.reconstruct(y, camera, method="gap-tv", iterations=3))


def test_the_check_leaves_no_trace_on_the_caller(kernels):
    tensors, before = arguments(requires_grad=True), torch.get_rng_state()
    with torch.autocast("cpu"):
        result = checkpoint(rectified, *tensors, use_reentrant=False)
    result.float().sum().backward()
    with torch.inference_mode():
        assert_right()
    assert torch.equal(torch.get_rng_state(), before)
    assert len(kernels.calls) >= 6


def test_in_the_background_the_definition_serves_until_the_kernels_are_there(kernels, compiler):
    compiler.is_slow = True
    with cf.compiling_in_background():
        assert_right(gradients=True)
        assert_right(gradients=True)
        assert (len(compiler.jobs), len(kernels.calls)) == (2, 0)
        compiler.finish()
        assert_right(gradients=True)
    assert len(kernels.calls) == 2 + 2


def test_lost_kernels_are_compiled_in_the_background_again(kernels, compiler, restart, monkeypatch, tmp_path):
    assert_right()
    restart()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "empty"))
    compiler.is_slow, kernels.calls = True, []
    with cf.compiling_in_background():
        assert_right()
    assert not kernels.calls


def test_a_graph_waits_for_its_kernels_and_follows_a_new_choice(kernels, compiler):
    replay, tensors, compiler.is_slow = Replay(rectified), arguments(), True

    def graphs_after_many_calls():
        for _ in range(EAGER_CALLS + 2):
            torch.testing.assert_close(replay(*tensors), by_hand(*tensors), rtol=1e-4, atol=1e-4)
        return len(Graph.captured)

    with cf.compiling_in_background():
        assert graphs_after_many_calls() == 0
        compiler.finish()
        assert graphs_after_many_calls() == 1
    (settled,) = guard.prepare(lambda: rectified(*tensors))
    settled.keep("plain")
    assert graphs_after_many_calls() == 2


def test_nothing_is_checked_within_a_capture(kernels):
    tensors = arguments()
    with torch.cuda.graph(Graph()):
        result = rectified(*tensors)
    torch.testing.assert_close(result, by_hand(*tensors), rtol=1e-4, atol=1e-4)
    assert not kernels.calls


def test_a_graph_has_the_kernels_for_its_own_copies_of_the_arguments(kernels):
    x, *weights = arguments()
    replay = Replay(rectified)
    for _ in range(EAGER_CALLS + 1):
        kernels.calls.clear()
        replay(x[..., 1:], *weights)
    assert len(Graph.captured) == len(kernels.calls) == 1
