"""The guard on a card that is not there. The CPU's kernels stand in for the GPU's, unless a test plants others."""

import functools
import threading
from types import SimpleNamespace

import pytest
import torch

from cassi_fast.ops import backends
from cassi_fast.ops.fused import native
from cassi_fast.ops.gpu import guard, records, workers
from cassi_fast.ops.physics import launch
from tests.rehearsal.card import absent_card

pytest.importorskip("triton")


def _restart():
    """What a new process would know."""
    for cached in (guard.guard_of, guard._shared, guard.has_triton, records._setting):
        cached.cache_clear()
    guard.state.warned.clear()


@pytest.fixture
def restart():
    return _restart


@pytest.fixture(autouse=True)
def card(tmp_path, monkeypatch):
    monkeypatch.setenv("CASSI_FAST_CACHE_DIR", str(tmp_path / "ours"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    _restart()
    with absent_card():
        yield
    _restart()


class Compiler:
    """Compiles at once, or while ``is_slow``, when told to `finish`."""

    def __init__(self):
        self.is_slow, self.complaint, self.jobs = False, "", []

    def submit(self, operation, tiling, capability, record, done=None):
        self.jobs.append((record, done := done or threading.Event()))
        if not self.is_slow:
            self.finish()
        return done

    def finish(self):
        for record, done in self.jobs:
            if not done.is_set():
                records.write(record, self.complaint)
                done.set()


@pytest.fixture
def compiler(monkeypatch):
    monkeypatch.setattr(workers, "submit", (compiler := Compiler()).submit)
    return compiler


@pytest.fixture
def kernels(monkeypatch, compiler):
    """Lists the programs that run on kernels in ``calls``. ``fault(program, results, tiling)`` follows each."""
    module, planted = backends.kernels("fused"), SimpleNamespace(calls=[], fault=lambda *_: None)

    @functools.wraps(module.run)
    def run(program, tensors, results, dtype, tiling=None):
        planted.calls.append(program)
        dense = [torch.empty(result.shape) for result in results]
        native.run(
            program, [tensor if tensor is None else tensor.contiguous() for tensor in tensors], dense, torch.float32
        )
        torch._foreach_copy_(list(results), dense)
        planted.fault(program, results, tiling)

    monkeypatch.setattr(module, "run", run)
    monkeypatch.setattr(module, "TILINGS", {name: name for name in ("default", "narrow", "wide")})
    return planted


@pytest.fixture
def camera_kernels(monkeypatch):
    """Those of the CPU, in the place of the CUDA module."""
    module = f"_cpu_{backends.instruction_sets()[0]}"
    monkeypatch.setattr(launch, "_gpu_module", lambda *_: module)
    return backends.kernels(module)
