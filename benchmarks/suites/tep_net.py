"""TEP-net against the same network in ordinary PyTorch layers."""

import copy
import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

import cassi_fast as cf
from benchmarks.shifts import GATHERS
from benchmarks.suites import Cases
from benchmarks.suites.network import COMPILED, EAGER, Work, replayed
from benchmarks.tep_net import BASES, plain_forward
from benchmarks.timing import OURS, Comparison, compare, is_gpu
from cassi_fast.models.inputs import charbonnier
from cassi_fast.ops.gpu import guard
from tests.tools import scene

WORK = [
    Work(1, 256, 256, 6, (2, 2)),
    Work(1, 181, 333, 6, (2, 2)),
    Work(4, 96, 96, 6, (2, 2), training=True),
]


def measure(name: str, *, work: Work, device: torch.device, compiled: bool) -> Comparison:
    camera, y, truth, _ = scene(work.batch, work.height, work.width, device)
    model = cf.TEPNet(work.stages).to(device)
    for stage in model.stages:
        nn.init.normal_(stage.get_parameter("mapping"), std=0.05)

    def run(forward: Callable[[], Tensor], model: nn.Module) -> Tensor | tuple[Tensor, ...]:
        with torch.set_grad_enabled(work.training):
            x = forward()
            return torch.autograd.grad(charbonnier(x - truth), list(model.parameters())) if work.training else x

    torch.backends.cudnn.benchmark = is_gpu(device)
    ours, given = functools.partial(run, lambda: model(y, camera), model), (y, camera.mask, BASES.to(device))
    if is_gpu(device):
        guard.prepare(ours)
    runs = {OURS: replayed(ours, y)}
    runs[EAGER] = functools.partial(run, lambda: plain_forward(model, *given), model)
    if compiled:
        torch.compiler.reset()
        best = copy.deepcopy(model).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        forward = torch.compile(plain_forward, options={"freezing": not work.training})
        runs[COMPILED] = replayed(functools.partial(run, lambda: forward(best, *given, GATHERS), best), y)
    targets = dict(zip((EAGER, COMPILED), work.targets, strict=True))
    return compare(name, runs, targets=targets, tolerance=1e-2 if is_gpu(device) else 1e-3)


def cases(device: torch.device, compiled: bool) -> Cases:
    return {
        f"TEP-net {'forward and backward' if work.training else 'inference'}, "
        f"{work.batch} × {work.height} × {work.width}": functools.partial(
            measure, work=work, device=device, compiled=compiled
        )
        for work in WORK
    }
