"""``python -m benchmarks.shares``: where a network's time goes on a CPU, and how far each part is from the floor.

The floor is the time that its multiply-adds alone would take at the processor's measured peak rate in float32.
Winograd's method is counted with the quarter of them that it needs.
"""

import argparse
from collections import Counter
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from rich.console import Console
from rich.table import Table

from benchmarks.timing import keep_freed_memory, timed
from cassi_fast.models.registry import NETWORKS
from cassi_fast.ops import backends
from cassi_fast.ops.fused import native
from cassi_fast.ops.fused.graph import Program
from cassi_fast.ops.fused.rows import Step
from cassi_fast.ops.fused.schedule import schedule
from tests.tools import scene

ROUNDS = 5


def multiply_adds(step: Step, pixels: int) -> float:
    if step.weight is None or step.kind in ("spread", "offset", "pixel_sum"):
        return 0
    _, outputs, inputs, rows, columns = step.weight
    taps = 36 / 16 if step.kind.endswith("_blocks") else rows * columns
    return outputs * inputs * taps * pixels / 4 ** (step.level + (step.kind == "grow"))


def step_name(step: Step) -> str:
    if step.weight is None or not step.kind.startswith(("convolve", "correlate")):
        return step.kind
    if step.kind.endswith("_blocks"):
        return f"{step.kind.removesuffix('_blocks')} 3 × 3, Winograd"
    return f"{step.kind} {step.weight.rows} × {step.weight.columns}{', grouped' if step.groups > 4 else ''}"


def table(title: str, seconds: Counter[str], work: Counter[str], total: float, rate: float) -> Table:
    result = Table(title, "ms", "share", "floor ms", "× floor")
    rows = [(name, duration) for name, duration in seconds.most_common() if duration > total / 200]
    for name, duration in [*rows, ("all else", total - sum(duration for _, duration in rows)), ("total", total)]:
        floor = (work.total() if name == "total" else work[name]) / rate
        against_floor = (f"{1e3 * floor / ROUNDS:.1f}", f"{duration / floor:.1f}") if floor else ()
        result.add_row(name, f"{1e3 * duration / ROUNDS:.1f}", f"{duration / total:.0%}", *against_floor)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, nargs=2, default=(256, 256), metavar=("H", "W"))
    parser.add_argument("--backward", action="store_true")
    parser.add_argument("--network", choices=NETWORKS, default="ldm-dun")
    parser.add_argument("--bfloat16", action="store_true")
    options = parser.parse_args()
    keep_freed_memory()
    camera, y, truth, _ = scene(1, options.size[0], options.size[1], torch.device("cpu"))
    model = NETWORKS[options.network]()
    calls: list[tuple[Program, int, float, list[float]]] = []

    plan_for = native.plan

    def run() -> None:
        with torch.autocast("cpu", torch.bfloat16, options.bfloat16), torch.set_grad_enabled(options.backward):
            result = model.loss(y, camera, truth) if options.backward else model(y, camera)
        if options.backward:
            result.backward()

    def profiled(program: Program, *choices: Any) -> Any:
        def profile(tensors: Sequence[Any], batch: int, height: int, width: int, threads: int) -> None:
            seconds, steps = timed(lambda: plan_for(program, *choices).profile(tensors, batch, height, width, threads))
            calls.append((program, batch * height * width, seconds, steps))

        return SimpleNamespace(run=profile)

    run()
    with mock.patch.object(native, "plan", profiled):
        total = sum(timed(run)[0] for _ in range(ROUNDS))

    counters: list[Any] = [Counter() for _ in range(4)]
    operation_seconds, operation_work, step_seconds, step_work = counters
    schedules = {program: schedule(program) for program in {call[0] for call in calls}}
    for program, pixels, seconds, durations in calls:
        operation_seconds[program.name] += seconds
        for step, duration in zip(schedules[program], durations, strict=True):
            operation_work[program.name] += multiply_adds(step, pixels)
            step_seconds[step_name(step)] += duration
            step_work[step_name(step)] += multiply_adds(step, pixels)
    rate = native.peak_rate(backends.cpu_kernels(), threads=torch.get_num_threads(), rounds=10**6)
    Console().print(
        f"Peak: {rate / 1e9:.0f} G multiply-adds a second. Work: {step_work.total() / ROUNDS / 1e9:.1f} G.",
        table("operation", operation_seconds, operation_work, total, rate),
        table("row step", step_seconds, step_work, total, rate),
    )


if __name__ == "__main__":
    main()
