"""LRDUN against the same network in ordinary PyTorch layers with channels-last tensors, eager and compiled."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.lrdun import Reference
from benchmarks.shifts import GATHERS
from benchmarks.suites import Cases
from benchmarks.suites.network import COMPILED, EAGER, Work, replayed, training_step
from benchmarks.timing import OURS, Comparison, compare, is_gpu
from cassi_fast.models.lrdun.published import from_published
from cassi_fast.ops.gpu import guard
from tests.tools import scene

WORK = [
    Work(1, 256, 256, 3, (3, 2.5)),
    Work(1, 181, 333, 3, (3, 2.5)),
    Work(1, 660, 660, 3, (3, 2.5)),
    Work(1, 256, 256, 3, (3, 2), training=True),
]


def contenders(work: Work, device: torch.device, compiled: bool) -> dict[str, Callable[[], Tensor]]:
    camera, y, truth, _ = scene(work.batch, work.height, work.width, device)
    torch.backends.cudnn.benchmark = is_gpu(device)
    reference = Reference(work.stages).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    models: dict[str, Any] = {OURS: from_published(reference.state_dict(), scaling="none").to(device), EAGER: reference}
    if compiled:
        torch.compiler.reset()
        models[COMPILED] = copy.deepcopy(reference).eval()
        models[COMPILED].shifts = GATHERS

    runs = {}
    for name, model in models.items():
        function = model.loss if work.training else model
        if name == COMPILED:
            function = torch.compile(function, options={"freezing": not work.training})
        arguments = y, camera if name == OURS else camera.mask, *[truth] * work.training
        forward = functools.partial(torch.set_grad_enabled(work.training)(function), *arguments)
        if name == OURS and is_gpu(device):
            guard.prepare(lambda forward=forward: forward().backward() if work.training else forward())  # type: ignore[misc]
        run = training_step(model, forward) if work.training else forward
        runs[name] = replayed(run, y) if name == OURS else run  # the reference's QR cannot be in a graph
    return runs


def measure(name: str, *, work: Work, device: torch.device, compiled: bool) -> Comparison:
    targets = dict(zip((EAGER, COMPILED), work.targets, strict=True))
    return compare(
        name, contenders(work, device, compiled), targets=targets, tolerance=1e-2 if is_gpu(device) else 1e-4
    )


def cases(device: torch.device, compiled: bool) -> Cases:
    return {
        f"LRDUN {work.name}": functools.partial(measure, work=work, device=device, compiled=compiled) for work in WORK
    }
