"""The whole of LDM-DUN against the reference, eager and in its best form."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import cassi_fast as cf
from benchmarks.reference import Reference
from benchmarks.suites import Cases
from benchmarks.timing import OURS, Comparison, compare
from cassi_fast.models.ldm_dun.published import from_published
from cassi_fast.ops.backends import instruction_set, instruction_sets
from cassi_fast.ops.replay import Replay
from tests.tools import saved_bytes, scene

EAGER, COMPILED = "reference", "reference, torch.compile"
BANDS = 28


class Work(NamedTuple):
    batch: int
    height: int
    width: int
    stages: int
    targets: tuple[float, float]  # against the reference, and against its best form
    training: bool = False


WORK = {
    "cpu": [
        Work(1, 256, 256, 3, (5, 2.5)),
        Work(1, 256, 256, 9, (5, 2.5)),
        Work(1, 660, 660, 3, (5, 2.5)),
        Work(1, 181, 333, 3, (5, 2.5)),
        Work(1, 64, 64, 3, (3, 1.5)),
        Work(1, 256, 256, 3, (3.5, 2), training=True),
        Work(4, 96, 96, 3, (3.5, 2), training=True),
    ],
    "cuda": [
        Work(1, 256, 256, 3, (10, 2)),
        Work(1, 256, 256, 9, (10, 2)),
        Work(10, 256, 256, 3, (5, 2)),
        Work(1, 660, 660, 3, (5, 2)),
        Work(1, 256, 256, 3, (4, 2), training=True),
        Work(4, 256, 256, 3, (4, 2), training=True),
    ],
}


def training_step(model: nn.Module, loss: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Forward, backward, clipping and Adam. Returns the loss and the gradient norm, for contenders to agree on."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimiser = torch.optim.Adam(parameters, 4e-4, fused=True, capturable=parameters[0].is_cuda)

    def step() -> Tensor:
        optimiser.zero_grad()
        value = loss()
        value.backward()
        norm = nn.utils.clip_grad_norm_(parameters, 0.2, foreach=True)
        optimiser.step()
        return torch.stack([value.detach(), norm])

    return step


def contenders(
    work: Work, device: torch.device, compiled: bool, precision: torch.dtype
) -> tuple[dict[str, Callable[[], Tensor]], dict[str, Any]]:
    camera, y, truth, noise = scene(work.batch, work.height, work.width, device)
    phi = camera.sheared_mask()
    reference = Reference("sim3" if work.stages == 3 else "simN", work.stages).to(device).eval()
    ours = from_published(reference.checkpoint(), work.stages).to(device)
    best = copy.deepcopy(reference).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    torch.compiler.reset()
    options: dict[str, Any] = {"freezing": not work.training, "triton.cudagraphs": device.type == "cuda"}

    def autocast(function: Callable[..., Tensor], *arguments: Any, **named: Any) -> Callable[[], Tensor]:
        narrowed = torch.autocast(device.type, precision, precision != torch.float32, cache_enabled=False)
        return functools.partial(torch.set_grad_enabled(work.training)(narrowed(function)), *arguments, **named)

    notes: dict[str, Any] = {}
    if work.training:
        runs = {OURS: autocast(ours.loss, y, camera, truth, noise=noise)}
        runs[EAGER] = autocast(reference.loss, y, phi, truth, noise)
        models = {OURS: ours, EAGER: reference, COMPILED: best}
        notes = {f"{name} saves, GB": round(saved_bytes(run, models[name]) / 1e9, 2) for name, run in runs.items()}
        if compiled:
            runs[COMPILED] = autocast(torch.compile(best.loss, options=options), y, phi, truth, noise)
        runs = {name: training_step(models[name], loss) for name, loss in runs.items()}
    else:
        runs = {OURS: autocast(ours, y, camera, noise=noise), EAGER: autocast(reference, y, phi, noise)}
        if compiled:
            runs[COMPILED] = autocast(torch.compile(best, options=options), y, phi, noise)
    step = runs[OURS]
    runs[OURS] = functools.partial(Replay(lambda _: step()), y)  # as `reconstruct` and the trainer run it
    return runs, notes


def measure(name: str, *, work: Work, device: torch.device, compiled: bool, precision: torch.dtype) -> Comparison:
    on_gpu = device.type == "cuda"
    torch.backends.cudnn.benchmark = on_gpu
    torch.set_float32_matmul_precision("high" if on_gpu else "highest")
    runs, notes = contenders(work, device, compiled, precision)
    tolerance = 0.1 if precision != torch.float32 else 1e-2 if on_gpu else 1e-4
    targets = dict(zip((EAGER, COMPILED), work.targets, strict=True))
    comparison = compare(name, runs, targets=targets, tolerance=tolerance, min_rounds=20 if on_gpu else 5)
    comparison.notes = notes
    return comparison


def measure_gap_projection(name: str, *, device: torch.device) -> Comparison:
    """No published code has this form, so it is checked against its plain definition."""
    camera, y, _, _ = scene(1, 256, 256, device)
    model, released = cf.LDMDUN(projection="gap").to(device), cf.LDMDUN().to(device)
    for denoiser in model.denoisers:
        nn.init.normal_(denoiser.get_parameter("mapping"), std=0.1)
    with torch.no_grad():
        runs = {OURS: lambda: model(y, camera), "plain PyTorch": cf.backend("torch")(lambda: model(y, camera))}
        floors = {"cassi_fast, learned projection": lambda: released(y, camera)}
        return compare(name, runs, floors=floors, tolerance=1e-2 if device.type == "cuda" else 1e-4)


def measure_avx2(name: str) -> Comparison:
    """Ours is held to AVX2, while the reference uses all that the processor has."""
    runs, _ = contenders(WORK["cpu"][0], torch.device("cpu"), False, torch.float32)
    runs[OURS] = instruction_set("avx2")(runs[OURS])
    return compare(name, runs, targets={EAGER: 3.5})


def cases(device: torch.device, compiled: bool) -> Cases:
    found: Cases = {}
    for precision in (torch.float32, torch.bfloat16) if device.type == "cuda" else (torch.float32,):
        for work in WORK[device.type]:
            name = f"{'training step' if work.training else 'inference'}, {work.stages} stages"
            name += f", {work.batch} × {work.height} × {work.width}" + ", bfloat16" * (precision == torch.bfloat16)
            found[name] = functools.partial(measure, work=work, device=device, compiled=compiled, precision=precision)
    found["GAP projection, 3 stages, 1 × 256 × 256"] = functools.partial(measure_gap_projection, device=device)
    if device.type == "cpu" and "avx2" in instruction_sets():
        found["AVX2 only, 3 stages, 1 × 256 × 256"] = measure_avx2
    return found
