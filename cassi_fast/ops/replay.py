"""Replays a function as a CUDA graph, so that launching its kernels costs no Python time."""

import gc
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from . import backends
from .gpu import guard

Result = TypeVar("Result")

EAGER_CALLS = 3  # they compile kernels and fill caches, and spare a one-off call the cost of a capture
KEPT_GRAPHS = 2  # each holds the memory of a whole call; two cover full batches and a shorter last one

_capturing = threading.RLock()


def modules_of(model: nn.Module) -> list[nn.Module]:
    """``modules()`` is several times slower, and the GPU idles while a replay lists them."""
    modules = [model]
    for module in modules:
        if module._modules:
            modules += [child for child in module._modules.values() if child is not None]
    return modules


def tensors_of(model: nn.Module) -> list[Tensor]:
    """Parameters and buffers."""
    found: list[Any] = []
    for module in modules_of(model):
        found += [*module._parameters.values(), *module._buffers.values()]
    return [tensor for tensor in found if tensor is not None]


@contextmanager
def _collector_held() -> Iterator[None]:
    """Destroying a graph in the middle of another's capture is a CUDA error, and anyone's garbage may hold one."""
    with _capturing:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()


def _copies(tensors: Iterable[Tensor]) -> tuple[Tensor, ...]:
    return tuple(tensor.detach().clone() for tensor in tensors)


class CudaGraph:
    """One graph, and the side stream that it is warmed up and captured on."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._graph = torch.cuda.CUDAGraph()

    @staticmethod
    def applies_to(tensor: Tensor) -> bool:
        if not backends.is_on_gpu(tensor) or torch.compiler.is_compiling():
            return False
        return not torch.cuda.is_current_stream_capturing()

    def warm_up(self, call: Callable[[], Result]) -> Result:
        callers = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(callers)
        with torch.cuda.stream(self._stream):
            result = call()
        callers.wait_stream(self._stream)
        return result

    def capture(self, call: Callable[[], Result]) -> Result:
        # Weights cast by an enclosing autocast block are freed when that block ends, and the graph would outlive them.
        torch.clear_autocast_cache()
        # "thread_local" lets other threads, such as a data loader's, go on using the GPU.
        recording = torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local")
        with torch.cuda.device(self._stream.device), recording:
            result = call()
        torch.clear_autocast_cache()
        return result

    def replay(self) -> None:
        with torch.cuda.device(self._stream.device):
            self._graph.replay()


@dataclass
class _Recording:
    graph: CudaGraph
    eager_calls: int = 0
    inputs: tuple[Tensor, ...] = ()
    result: Any = None


class Replay(Generic[Result]):
    """Calls ``function(*tensors)``; on a GPU, repeated calls of the same shapes replay a CUDA graph.

    Every call has the effects of exactly one call of the function, and returns tensors that the caller may keep. The
    function may not synchronise with the host, and a replay gives it copies of its arguments. Autograd does not see
    through a replay: a training step calls ``backward`` inside. Python values that the function uses are frozen at
    capture, so what varies, such as a learning rate, has to be a tensor.

    Args:
        function: takes tensors on one device, and returns a tensor or a tuple, list or dict of them. A method of
            the object that keeps the replay makes a cycle, which leaves the graphs' memory to the garbage collector.
        reads: lists other tensors that the function uses, such as a model's weights. Changing or replacing one
            starts a new graph, since values derived from it may have been cached.
        updates: lists tensors that the function changes in place, such as the weights in a training step. Only
            replacing one starts a new graph. Each replay marks them as changed, as the function itself would.
    """

    def __init__(
        self,
        function: Callable[..., Result],
        *,
        reads: Callable[[], Iterable[Tensor]] = tuple,
        updates: Callable[[], Iterable[Tensor]] = tuple,
    ) -> None:
        self._function, self._reads, self._updates = function, reads, updates
        self._recordings: dict[Hashable, _Recording] = {}
        self._state: Hashable = None
        self._watched: list[Tensor] = []
        self._lock = threading.Lock()

    def __call__(self, *tensors: Tensor) -> Result:
        if not CudaGraph.applies_to(tensors[0]):
            return self._function(*tensors)
        with self._lock:
            reads, updates = list(self._reads()), list(self._updates())
            if any(tensor.is_inference() for tensor in reads):  # these keep no count of their changes
                return self._function(*tensors)
            self._forget_if_changed(reads, updates)
            recording = self._recording_for(tensors)
            if recording.eager_calls < EAGER_CALLS:
                stand_ins = guard.state.stand_ins
                if recording.eager_calls == EAGER_CALLS - 1:  # copies may lie otherwise, and so need other kernels
                    tensors = _copies(tensors)
                result = recording.graph.warm_up(lambda: self._function(*tensors))
                recording.eager_calls += guard.state.stand_ins == stand_ins  # a graph waits for all of its kernels
                return result
            if recording.inputs:
                for kept, tensor in zip(recording.inputs, tensors, strict=True):
                    kept.copy_(tensor.detach())
            else:
                inputs = _copies(tensors)
                with _collector_held():
                    recording.result = recording.graph.capture(lambda: self._function(*inputs))
                recording.inputs = inputs
            recording.graph.replay()
            torch.autograd.graph.increment_version(updates)
            return tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), recording.result)

    def _forget_if_changed(self, reads: list[Tensor], updates: list[Tensor]) -> None:
        state = (*((t.data_ptr(), t._version) for t in reads), *(t.data_ptr() for t in updates))
        if state != self._state:
            self._recordings.clear()
            # While these aliases live, no new tensor can take the address of one that it replaces.
            self._state, self._watched = state, [tensor.detach() for tensor in reads + updates]

    def _recording_for(self, tensors: tuple[Tensor, ...]) -> _Recording:
        device = tensors[0].device
        key = (
            *((tensor.shape, tensor.dtype, tensor.device) for tensor in tensors),
            backends.choose(tensors[0]),
            guard.state.revision,
            tensors[0].is_cuda and torch.cuda.current_stream(device).cuda_stream,  # streams would race for its memory
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
            torch.backends.cuda.matmul.fp32_precision,
            torch.backends.cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
        )
        recording = self._recordings.pop(key, None) or _Recording(CudaGraph(device))
        self._recordings[key] = recording  # the most recently used comes last
        if len(self._recordings) > KEPT_GRAPHS:
            del self._recordings[next(iter(self._recordings))]
        return recording
