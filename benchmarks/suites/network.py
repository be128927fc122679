"""The whole of LDM-DUN against the reference, eager and in its best form."""

import collections
import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import cassi_fast as cf
from benchmarks.reference import Reference
from benchmarks.shifts import GATHERS
from benchmarks.suites import Cases
from benchmarks.timing import OURS, Comparison, compare, is_gpu
from cassi_fast.models.ldm_dun.published import from_published
from cassi_fast.ops.backends import instruction_set, instruction_sets
from cassi_fast.ops.gpu import guard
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

    @property
    def name(self) -> str:
        kind = "training step" if self.training else "inference"
        return f"{kind}, {self.stages} stages, {self.batch} × {self.height} × {self.width}"


HEADLINE = {
    "inference": Work(1, 256, 256, 3, (10, 2.5)),
    "training": Work(1, 256, 256, 3, (5, 2), training=True),
    "batch": Work(10, 256, 256, 3, (5, 2)),
    "capture": Work(1, 660, 660, 3, (5, 2)),
}
MEMORY_TARGET = 3  # how many times more the reference's training step holds on a GPU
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
    "cuda": [*HEADLINE.values(), Work(1, 256, 256, 9, (10, 2.5)), Work(4, 256, 256, 3, (5, 2), training=True)],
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


def models(stages: int) -> tuple[Any, Any]:
    """Ours and the reference, with the same weights."""
    reference = Reference("sim3" if stages == 3 else "simN", stages).eval()
    return from_published(reference.checkpoint(), stages), reference


class Contest:
    """The contenders for one piece of work. Making them needs none of our kernels."""

    def __init__(
        self, work: Work, device: torch.device, *, compiled: bool = False, precision: torch.dtype = torch.float32
    ) -> None:
        self.work, self.device, self.precision = work, device, precision
        torch.backends.cudnn.benchmark = is_gpu(device)
        torch.set_float32_matmul_precision("high" if is_gpu(device) else "highest")
        with cf.backend("torch"):
            camera, y, truth, noise = scene(work.batch, work.height, work.width, device)
            phi = camera.sheared_mask()
        ours, reference = (model.to(device) for model in models(work.stages))
        self.models, self.y = {OURS: ours, EAGER: reference}, y
        if compiled:
            self.models[COMPILED] = copy.deepcopy(reference).to(memory_format=torch.channels_last)
            self.models[COMPILED].shifts = GATHERS
            torch.compiler.reset()

        self.forwards: dict[str, Callable[[], Tensor]] = {}
        for name, model in self.models.items():
            function = model.loss if work.training else model
            if name == COMPILED:
                function = torch.compile(function, options={"freezing": not work.training})
            narrowed = torch.autocast(device.type, precision, precision != torch.float32, cache_enabled=False)
            arguments = y, camera if name == OURS else phi, *[truth] * work.training
            function = torch.set_grad_enabled(work.training)(narrowed(function))
            self.forwards[name] = functools.partial(function, *arguments, noise=noise)

    def dry_run(self, name: str) -> Sequence[Tensor]:
        """The cube, or the loss's gradients. No weight changes."""
        result, weights = self.forwards[name](), [w for w in self.models[name].parameters() if w.requires_grad]
        return torch.autograd.grad(result, weights, materialize_grads=True) if self.work.training else [result]

    def runs(self) -> dict[str, Callable[[], Tensor]]:
        """On a GPU, ours and the compiled reference each replay one graph, with the optimiser in it."""
        runs = dict(self.forwards)
        if self.work.training:
            runs = {name: training_step(self.models[name], loss) for name, loss in runs.items()}
        return {name: run if name == EAGER else replayed(run, self.y) for name, run in runs.items()}

    def memory(self) -> dict[str, Any]:
        saved = {name: saved_bytes(self.forwards[name], self.models[name]) for name in (OURS, EAGER)}
        notes: dict[str, Any] = {f"{name} saves, GB": round(size / 1e9, 2) for name, size in saved.items()}
        if is_gpu(self.device):
            peaks = {name: self._peak_bytes(name) for name in self.models}
            notes |= {f"{name} peaks at, GB": round(size / 1e9, 2) for name, size in peaks.items()}
            ratio = peaks[EAGER] / peaks[OURS]
            notes["less memory"] = f"{ratio:.2f}×, {MEMORY_TARGET}× {'met' if ratio >= MEMORY_TARGET else 'MISSED'}"
        return notes

    def _peak_bytes(self, name: str) -> int:
        self.dry_run(name)  # cuDNN's search for algorithms takes memory that later calls do not
        torch.cuda.reset_peak_memory_stats(self.device)
        before = torch.cuda.memory_allocated(self.device)
        self.dry_run(name)
        return torch.cuda.max_memory_allocated(self.device) - before

    def compare(self, name: str | None = None, **options: Any) -> Comparison:
        on_gpu, notes = is_gpu(self.device), {}
        if on_gpu:
            guards = guard.prepare(lambda: self.dry_run(OURS))
            notes["operations"] = dict(collections.Counter(one.choice for one in guards))
        if self.work.training:
            notes |= self.memory()
        options["tolerance"] = 0.1 if self.precision != torch.float32 else 1e-2 if on_gpu else 1e-4
        options["targets"] = dict(zip((EAGER, COMPILED), self.work.targets, strict=True))
        comparison = compare(name or self.work.name, self.runs(), min_rounds=20 if on_gpu else 5, **options)
        comparison.notes = notes
        return comparison


def replayed(run: Callable[[], Any], like: Tensor) -> Callable[[], Any]:
    """As `reconstruct` and the trainer run a network: on a GPU, from a graph."""
    return functools.partial(Replay(lambda _: run()), like)


def measure(name: str, *, work: Work, device: torch.device, compiled: bool, precision: torch.dtype) -> Comparison:
    return Contest(work, device, compiled=compiled, precision=precision).compare(name)


def measure_gap_projection(name: str, *, device: torch.device) -> Comparison:
    """No published code has this form, so it is checked against its plain definition."""
    camera, y, _, _ = scene(1, 256, 256, device)
    model, released = cf.LDMDUN(projection="gap").to(device), cf.LDMDUN().to(device)
    for denoiser in model.denoisers:
        nn.init.normal_(denoiser.get_parameter("mapping"), std=0.1)
    with torch.no_grad():
        runs = {OURS: lambda: model(y, camera), "plain PyTorch": cf.backend("torch")(lambda: model(y, camera))}
        floors = {"cassi_fast, learned projection": lambda: released(y, camera)}
        return compare(name, runs, floors=floors, tolerance=1e-2 if is_gpu(device) else 1e-4)


def measure_avx2(name: str) -> Comparison:
    """Ours is held to AVX2, while the reference uses all that the processor has."""
    runs = Contest(WORK["cpu"][0], torch.device("cpu")).runs()
    runs[OURS] = instruction_set("avx2")(runs[OURS])
    return compare(name, runs, targets={EAGER: 3.5})


def cases(device: torch.device, compiled: bool) -> Cases:
    found: Cases = {}
    for precision in (torch.float32, torch.bfloat16) if is_gpu(device) else (torch.float32,):
        for work in WORK["cuda" if is_gpu(device) else "cpu"]:
            name = work.name + ", bfloat16" * (precision == torch.bfloat16)
            found[name] = functools.partial(measure, work=work, device=device, compiled=compiled, precision=precision)
    found["GAP projection, 3 stages, 1 × 256 × 256"] = functools.partial(measure_gap_projection, device=device)
    if not is_gpu(device) and "avx2" in instruction_sets():
        found["AVX2 only, 3 stages, 1 × 256 × 256"] = measure_avx2
    return found
