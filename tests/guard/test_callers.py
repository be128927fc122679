"""Who waits for the compiler, and what that means for their results."""

import copy
import threading

import numpy as np
import pytest
import torch

import cassi_fast as cf
from cassi_fast.cli import main
from tests.guard.work import Rectifier

BANDS = 4


@pytest.fixture
def waits(compiler, kernels, camera_kernels, monkeypatch):
    """The compiler finishes only when it is waited for. This lists how many jobs it had at each such time."""
    found, compiler.is_slow = [], True
    submit = compiler.submit

    class Slow(threading.Event):
        def wait(self):
            if not self.is_set():
                found.append(len(compiler.jobs))
                compiler.finish()

    monkeypatch.setattr("cassi_fast.ops.gpu.workers.submit", lambda *job: submit(*job, done=Slow()))
    kernels.fault = lambda program, results, tiling: results[0].mul_(1 + 1e-6)  # they round otherwise
    return found


@pytest.fixture
def camera():
    return cf.CASSI(torch.rand(8, 8), BANDS)


def test_the_command_waits_only_when_told_to(waits, kernels, camera, tmp_path, monkeypatch):
    def reconstruct(*options):
        network = ["--weights", "model.safetensors", "--network", "tests.guard.work:Rectifier", "--model", "bands=4"]
        files = ["y.npy", "--mask", "mask.npy", "--bands", "4", "--out", "x.npy", "--no-picture", "--overwrite"]
        with pytest.raises(SystemExit) as ending:
            main(["reconstruct", *files, *network, *options])
        assert ending.value.code == 0
        return np.load("x.npy")

    monkeypatch.chdir(tmp_path)
    np.save("y.npy", camera(torch.rand(BANDS, 8, 8)))
    np.save("mask.npy", camera.mask)
    cf.save(Rectifier(BANDS), "model.safetensors")
    first = reconstruct()
    assert not waits
    assert not kernels.calls
    waited = reconstruct("--wait-for-kernels")
    assert waits
    np.testing.assert_allclose(first, waited, rtol=1e-4)
    assert not np.array_equal(first, waited)
    assert np.array_equal(reconstruct(), waited)


def test_the_first_call_from_python_is_like_all_later_ones(waits, kernels, camera):
    model, y = Rectifier(BANDS), camera(torch.rand(BANDS, 8, 8))
    first = cf.reconstruct(y, camera, weights=model)
    assert kernels.calls
    assert torch.equal(first, cf.reconstruct(y, camera, weights=model))


def test_training_waits_once_for_all_kernels_and_takes_the_same_steps(waits, camera):
    pytest.importorskip("pydantic")
    from cassi_fast.training.recipe import read_recipe
    from cassi_fast.training.step import Stepper

    def two_steps(backend):
        torch.manual_seed(1)
        stepper = Stepper(copy.deepcopy(model), camera, read_recipe(data="unused", masks="unused"))
        with cf.backend(backend):
            losses = [stepper((y, camera.mask[None, None], truth), 1e-3) for _ in range(2)]
        return losses, stepper.model.calls

    model, y = Rectifier(BANDS), camera(truth := torch.rand(1, BANDS, 8, 8))
    losses, calls = two_steps(None)
    assert (waits, calls) == ([2], 2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cassi_fast.ops.backends.is_on_gpu", lambda tensor: False)
        torch.testing.assert_close(losses, two_steps("torch")[0])
