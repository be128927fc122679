"""Makes CPU tensors count as a GPU's, with `torch.cuda`'s functions replaced by ones of the same signatures."""

import contextlib
from unittest import mock

import torch

from cassi_fast.ops import backends

# A capture on a card fails on each of these, which wait for the card or copy to it.
HOST_CALLS = [(torch.Tensor, name) for name in ("item", "tolist", "cpu", "__bool__", "__float__", "new_tensor")]
HOST_CALLS += [(torch, name) for name in ("tensor", "from_numpy")] + [(torch.cuda, "synchronize")]


class Stream:
    def __init__(self, device=None):
        self.device = device

    def wait_stream(self, stream):
        assert isinstance(stream, Stream)

    def synchronize(self):
        pass


class Graph:
    """Capturing has the effects of one call, and replaying has none."""

    captured, capturing = [], False

    def replay(self):
        assert self in Graph.captured


@contextlib.contextmanager
def _capturing(graph, *_, **__):
    with contextlib.ExitStack() as stack:
        for owner, name in HOST_CALLS:
            stack.enter_context(mock.patch.object(owner, name, side_effect=AssertionError(f"{name} in a capture")))
        stack.enter_context(mock.patch.object(Graph, "capturing", True))
        yield
    Graph.captured.append(graph)


CUDA = {
    "get_device_name": lambda *_: "Absent H100",
    "get_device_capability": lambda *_: (9, 0),
    "current_device": lambda: 0,
    "current_stream": Stream,
    "is_current_stream_capturing": lambda: Graph.capturing,
    "synchronize": lambda *_: None,
    "stream": contextlib.nullcontext,
    "graph": _capturing,
    "reset_peak_memory_stats": lambda *_: None,
    "memory_allocated": lambda *_: 0,
    "max_memory_allocated": lambda *_: 1,
}


@contextlib.contextmanager
def absent_card():
    with contextlib.ExitStack() as stack:
        for name, function in CUDA.items():
            stack.enter_context(mock.patch.object(torch.cuda, name, autospec=True, side_effect=function))
        for owner, name, value in (
            (torch.cuda, "Stream", Stream),
            (torch.cuda, "CUDAGraph", Graph),
            (torch.cuda.device, "__init__", lambda self, device: setattr(self, "idx", -1)),
            (Graph, "captured", []),
            (backends, "is_on_gpu", lambda tensor: True),
        ):
            stack.enter_context(mock.patch.object(owner, name, value))
        yield
