"""Each fused operation at 256 × 256 against its plain definition, eager and compiled for channels-last tensors."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import cassi_fast as cf
from benchmarks.suites import Cases
from benchmarks.timing import OURS, Comparison, compare, is_gpu
from tests.operations import Example, examples

WITH_BACKWARD = ("spatial_flow", "cross_spectral_flow", "feed_forward")


def measure(
    work: str, *, make: Callable[[], Example], device: torch.device, compiled: bool, backward: bool
) -> Comparison:
    torch.manual_seed(0)
    example = make().to(device)
    last = example.to(device)
    last.tensors = [
        t.detach().contiguous(memory_format=torch.channels_last).requires_grad_(t.requires_grad)
        if t is not None and t.ndim == 4
        else t
        for t in last.tensors
    ]
    with torch.no_grad():
        probes = [torch.randn_like(result) for result in example()]

    def run(arguments: Example, function: Callable[..., Any], backend: Any) -> tuple[Tensor, ...]:
        with torch.set_grad_enabled(backward), cf.backend(backend):
            results = arguments(function)
        return torch.autograd.grad(results, arguments.leaves(), probes) if backward else results

    contenders = {
        OURS: functools.partial(run, example, example.function, None),
        "plain PyTorch": functools.partial(run, example, example.function, "torch"),
    }
    if compiled:
        torch.compiler.reset()
        contenders["torch.compile"] = functools.partial(run, last, torch.compile(example.function), "torch")
    return compare(work, contenders, tolerance=1e-2 if is_gpu(device) else 1e-4, seconds=0.5)


def cases(device: torch.device, compiled: bool) -> Cases:
    return {
        name + ", with backward" * backward: functools.partial(
            measure, make=make, device=device, compiled=compiled, backward=backward
        )
        for name, make in examples().items()
        for backward in (False, True)
        if "/" not in name and (name in WITH_BACKWARD or not backward)
    }
