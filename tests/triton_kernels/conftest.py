"""These tests run on a GPU where there is one, and otherwise in Triton's interpreter."""

import pytest
import torch

import cassi_fast as cf
from cassi_fast.ops import backends

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def triton_backend(monkeypatch):
    from triton.runtime.interpreter import InterpretedFunction

    # The interpreter sets itself up again for each call of a device function, which takes most of its time.
    call = InterpretedFunction.__call__

    def quick_call(self, *args, **kwargs):
        return call(self, *args, **kwargs) if self.fn not in self.rewritten_fn else self.rewrite()(*args, **kwargs)

    monkeypatch.setattr(InterpretedFunction, "__call__", quick_call)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), cf.backend("triton"):
        yield


@pytest.fixture
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def tiling(monkeypatch):
    """Changes the sizes of the fused kernels' tiles."""
    launch = backends.kernels("fused.launch")
    return lambda **sizes: monkeypatch.setattr(launch, "TILING", launch.Tiling(**sizes))
