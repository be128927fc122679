"""Other networks' blocks with ``@fused``, against ordinary PyTorch: eager and compiled, in both memory formats."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.blocks import pair
from benchmarks.suites import Cases
from benchmarks.timing import OURS, Comparison, compare

# Each network's channels and size where it spends most. DAUHST shuffles from its second level on, in whole windows.
SHAPES = {
    "MST": [(28, 256, 256), (28, 181, 333)],
    "DAUHST": [(56, 128, 160), (56, 88, 168)],
    "Restormer": [(48, 256, 256), (48, 181, 333)],
    "NAFNet": [(32, 256, 256), (32, 181, 333)],
}
FORMATS = {"": torch.contiguous_format, ", channels-last": torch.channels_last}
COMPILED, TARGET = "torch.compile", 2.0


def measure(
    work: str, *, name: str, shape: tuple[int, int, int], backward: bool, device: torch.device, compiled: bool
) -> Comparison:
    torch.manual_seed(0)
    ours, ordinary = (block.to(device) for block in pair(name, *shape))
    image, gradient = torch.randn(2, 1, *shape, device=device)

    def contender(block: nn.Module, forward: Callable[[Tensor], Tensor], form: Any) -> Callable[[], Any]:
        x, probe = (tensor.clone(memory_format=form) for tensor in (image, gradient))
        if not backward:
            return torch.no_grad()(lambda: forward(x))
        leaves = [x.requires_grad_(), *block.parameters()]
        return lambda: torch.autograd.grad(forward(x), leaves, probe)

    torch.compiler.reset()
    runs = {OURS: contender(ours, ours, torch.contiguous_format)}
    for label, form in FORMATS.items():
        block = copy.deepcopy(ordinary).to(memory_format=form)  # type: ignore[call-overload]
        runs["eager" + label] = contender(block, block, form)
        if compiled:
            options: dict[str, Any] = {"freezing": not backward}
            runs[COMPILED + label] = contender(block, torch.compile(block, dynamic=False, options=options), form)
    targets = {peer: TARGET for peer in runs if peer.startswith(COMPILED) and device.type == "cpu"}
    return compare(work, runs, targets=targets, tolerance=1e-2 if device.type == "cuda" else 1e-4, seconds=1)


def cases(device: torch.device, compiled: bool) -> Cases:
    return {
        f"{name} {'forward and backward' if backward else 'inference'}, {' × '.join(map(str, shape))}": (
            functools.partial(measure, name=name, shape=shape, backward=backward, device=device, compiled=compiled)
        )
        for name, shapes in SHAPES.items()
        for shape in shapes
        for backward in (False, True)
    }
