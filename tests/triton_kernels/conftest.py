"""These tests run on a GPU where there is one, and otherwise in Triton's interpreter."""

import dataclasses

import pytest
import torch

import cassi_fast as cf
from cassi_fast.ops import backends

interpreter = pytest.importorskip("triton.runtime.interpreter")


@pytest.fixture(autouse=True)
def triton_backend():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), cf.backend("triton"):
        yield


@pytest.fixture(autouse=True)
def quicker_interpreter(monkeypatch):
    """It sets itself up again for each call of a device function, and works out overflows that it never reports."""
    call, builder = interpreter.InterpretedFunction.__call__, interpreter.interpreter_builder

    def call_directly(self, *args, **kwargs):
        return self.rewrite()(*args, **kwargs) if self.fn in self.rewritten_fn else call(self, *args, **kwargs)

    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call_directly)
    monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))


@pytest.fixture
def reverse_programs(monkeypatch):
    """A GPU runs a launch's programs in any order. After this call the interpreter takes them from last to first."""
    builder = interpreter.interpreter_builder
    select = builder.set_grid_idx
    return lambda: monkeypatch.setattr(builder, "set_grid_idx", lambda x, *yz: select(builder.grid_dim[0] - 1 - x, *yz))


@pytest.fixture
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def tiling(monkeypatch):
    """Takes a function from an image's height and width to the sizes of tiles to use instead."""
    launch = backends.kernels("fused.launch")
    return lambda sizes: monkeypatch.setattr(launch, "tiling_for", lambda _, *image: launch.Tiling(**sizes(*image)))
