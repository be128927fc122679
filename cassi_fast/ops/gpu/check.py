"""Compares an operation's kernels with its definition in float64, on made-up values.

How far a right kernel may be off depends on the operation: sums cancel, and rounding pushes values across the kink of a
ReLU. So where a result misses the bound for its precision, the definition is run again with noise of that size in every
step, and the result may be off by a few times as much as those runs are.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from .operation import Operation

# At least the largest relative error of one rounding. That for float32 leaves room for long sums and quick functions.
NOISE = {"ieee": 2**-17, "float32": 2**-17, "tf32": 2**-10, "float16": 2**-10, "bfloat16": 2**-8}
MARGIN = 4
NOISY_RUNS = 8


class _Noisy(TorchDispatchMode):
    def __init__(self, noise: float, device: torch.device) -> None:
        super().__init__()
        self._noise, self._generator = noise, torch.Generator(device).manual_seed(1)

    def _disturbed(self, tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point() or tensor.device.type != self._generator.device.type:
            return tensor
        return torch.empty_like(tensor).normal_(1, self._noise, generator=self._generator).mul_(tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (func.is_view or func._schema.is_mutable):
            args = tree_map_only(Tensor, self._disturbed, args)
        return func(*args, **(kwargs or {}))


def _distances(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> Tensor:
    """For each result, over all of it and at its worst element: (results, 2)."""
    errors = [(a.detach() - b).where(b.isfinite(), 0) for a, b in zip(actual, expected, strict=True)]
    return torch.stack([torch.stack([error.norm(), error.abs().max()]) for error in errors]).cpu()


def _compare(operation: Operation, tiling: str, device: torch.device) -> str | None:
    def definition(positive: bool) -> list[Tensor]:
        arguments = operation.made_up(device, positive=positive)
        return [result.detach() for result in operation.plain(tree_map_only(Tensor, Tensor.double, arguments))]

    expected = definition(False)
    if positive := not all(result.isfinite().all() for result in expected):  # a root or a logarithm, say
        expected = definition(True)
    actual = operation.run(operation.made_up(device, positive=positive), tiling)
    errors = _distances(actual, expected).nan_to_num(torch.inf, torch.inf)
    sizes = _distances([torch.zeros_like(result) for result in expected], expected)

    dtypes = [str(form.dtype).removeprefix("torch.") for form in operation.forms.values()]
    noise = max(NOISE.get(name, 0) for name in (operation.precision, *dtypes))
    allowed, noisy = MARGIN * noise * sizes, _Noisy(noise, device)
    for _ in range(NOISY_RUNS):
        if (errors <= allowed).all():
            break
        with noisy:
            disturbed = definition(positive)
        allowed = allowed.fmax(MARGIN * _distances(disturbed, expected))
    if (is_right := errors <= allowed).all():
        return None
    return f"they are off by {float((errors / sizes)[~is_right].max()):.2g} from the definition"


def disagreement(operation: Operation, tiling: str, device: torch.device) -> str | None:
    """What is wrong with the kernels' results, if anything."""

    def compare() -> str | None:
        # The caller may be autograd's own thread for this card, which is not free to run another backward pass.
        with torch.autograd.set_multithreading_enabled(False):
            return _compare(operation, tiling, device)

    # A new thread is outside the caller's autocast, inference mode, hooks and counters.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(compare).result()
