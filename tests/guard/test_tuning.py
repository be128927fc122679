import pytest
import torch

from cassi_fast.cli import main
from cassi_fast.ops import backends
from cassi_fast.ops.gpu import tuning
from tests.guard.work import arguments, assert_right, rectified
from tests.rehearsal.card import Graph


@pytest.fixture
def clock(kernels, monkeypatch):
    """Takes each candidate's time. A tiling named "wide" is wrong. Returns the list of the tilings that run."""

    def set_times(times):
        used = []
        kernels.fault = lambda _, results, tiling: (used.append(tiling), results[0].mul_(1 + (tiling == "wide")))
        monkeypatch.setattr(tuning, "replayed_seconds", lambda call, device: times[call.args[0]])
        return used

    return set_times


@pytest.mark.parametrize(
    ("times", "kept", "launched"),
    [
        ({"default": 3, "narrow": 2, "wide": 1, "plain": 4}, "narrow", ["narrow"]),
        ({"default": 3, "narrow": 2, "plain": 1}, "plain", []),
        ({"default": 3, "narrow": 2.99, "plain": 4}, "default", [None]),
    ],
    ids=["a tiling", "plain PyTorch", "a tie"],
)
def test_the_fastest_that_is_right_is_kept(times, kept, launched, clock, restart):
    used = clock(times)
    (tuned,) = tuning.tune(lambda: [rectified(*arguments(1, size, size)) for size in (4, 8, 8)])
    assert (tuned.name, tuned.calls, tuned.choice, list(tuned.problems)) == ("rectified", 3, kept, ["wide"])
    for _ in range(2):
        used.clear()
        assert_right()
        assert used == launched
        restart()


def test_tuning_tries_kernels_that_were_set_aside(kernels, compiler, clock, restart):
    compiler.complaint = "they do not compile"
    with pytest.warns(RuntimeWarning):
        assert_right()
    compiler.complaint, used = "", clock({"default": 1, "narrow": 2, "plain": 3})
    assert [tuned.choice for tuned in tuning.tune(assert_right)] == ["default"]
    restart()
    used.clear()
    assert_right()
    assert used == [None]


def test_a_full_card_does_not_make_the_definition_the_fastest(kernels, clock, restart):
    def fail(*_):
        raise torch.OutOfMemoryError

    clock({"plain": 1})
    kernels.fault = fail
    with pytest.warns(RuntimeWarning):
        assert [tuned.choice for tuned in tuning.tune(assert_right)] == ["plain"]
    restart()
    used = clock({})
    assert_right()
    assert used


def test_the_command_times_a_network_and_its_gradients_in_graphs(kernels, camera_kernels, monkeypatch, capsys):
    monkeypatch.setattr(tuning, "CALLS", 1)
    monkeypatch.setattr(backends.kernels("fused"), "TILINGS", {"default": None})
    network = ["--network", "tests.guard.work:Rectifier", "--model", "bands=28"]
    with pytest.raises(SystemExit) as ending:
        main(["tune", *network, "--training", "--size", "8", "--device", "cpu"])
    *lines, _, kept = capsys.readouterr().out.splitlines()
    assert ending.value.code == 0
    assert len([line for line in lines if "rectified" in line]) == 2
    assert len(Graph.captured) == sum(line.count("µs") for line in lines) == 2 * len(lines)
    assert kept.startswith("kept in")


def test_the_command_needs_a_gpu(capsys):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(backends, "is_on_gpu", lambda tensor: False)
        main(["tune", "--device", "cpu"])
    assert "expected an NVIDIA GPU" in capsys.readouterr().err
