"""TEP-net against the same network in ordinary PyTorch layers."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

import cassi_fast as cf
from benchmarks.suites import Cases
from benchmarks.suites.network import COMPILED, EAGER, Work, scene
from benchmarks.tep_net import plain_forward
from benchmarks.timing import OURS, Comparison, compare
from cassi_fast.models.inputs import charbonnier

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

    def plain() -> Tensor:
        return plain_forward(model, y, camera.mask)

    def run(forward: Callable[[], Tensor]) -> Tensor | tuple[Tensor, ...]:
        with torch.set_grad_enabled(work.training):
            x = forward()
            return torch.autograd.grad(charbonnier(x - truth), list(model.parameters())) if work.training else x

    forwards = {OURS: lambda: model(y, camera), EAGER: plain}
    if compiled:
        torch.compiler.reset()
        options = {"freezing": not work.training, "triton.cudagraphs": device.type == "cuda"}
        forwards[COMPILED] = torch.compile(plain, options=options)  # type: ignore[arg-type]
    runs = {contender: functools.partial(run, forward) for contender, forward in forwards.items()}
    targets = dict(zip((EAGER, COMPILED), work.targets, strict=True))
    return compare(name, runs, targets=targets, tolerance=1e-2 if device.type == "cuda" else 1e-3)


def cases(device: torch.device, compiled: bool) -> Cases:
    return {
        f"TEP-net {'forward and backward' if work.training else 'inference'}, "
        f"{work.batch} × {work.height} × {work.width}": functools.partial(
            measure, work=work, device=device, compiled=compiled
        )
        for work in WORK
    }
