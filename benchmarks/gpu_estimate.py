"""``python -m benchmarks.gpu_estimate`` ranks a network's kernels by the time that they might take on an H100.

It needs no GPU. It is a model that has never been calibrated: use it to compare kernels and changes, and take none of
its times for a measurement. For each launch it joins the limits of latency, issue rate, the L1 cache and memory.
PyTorch's own launches, and the camera's, count for their bytes alone.
"""

import argparse
import ast
import collections
import linecache
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton

import cassi_fast as cf
from benchmarks.gpu_compile import AbsentGPU, compile_kernel, cubin_of
from benchmarks.launches import Launch, recorded
from benchmarks.machine_code import Place, disassembled, resources, walk
from cassi_fast.models.registry import NETWORKS

MHZ, MULTIPROCESSORS, BYTES_PER_MICROSECOND, LAUNCH_MICROSECONDS = 1755, 132, 2.8e6, 1.5
REGISTERS, WARPS, SHARED_BYTES, PROGRAMS = 65536, 64, 233472, 32  # of one multiprocessor


class Task(NamedTuple):
    programs: int
    lines: range
    names: dict[str, Any]  # what its loops' bounds may refer to


@dataclass
class Estimate:
    name: str
    microseconds: float
    limits: tuple[float, ...] = ()  # latency, issue rate, L1 and memory
    registers: int = 0
    counts: collections.Counter[str] | None = None  # of warp instructions


def launches_of(
    batch: int, dtype: torch.dtype, *, training: bool, size: int = 256, stages: int = 3, network: str = "ldm-dun"
) -> list[Launch]:
    camera, truth = cf.CASSI(torch.rand(size, size), bands=28), torch.rand(batch, 28, size, size)
    model, y = NETWORKS[network](stages=stages), camera(truth)
    for _ in range(2):  # the first call also makes tables
        with recorded() as launches:
            with torch.autocast("cpu", dtype, dtype is not torch.float32), torch.set_grad_enabled(training):
                result = model.loss(y, camera, truth) if training else model(y, camera)
            if training:
                model.zero_grad()
                result.backward()
    return launches


def tasks_of(launch: Launch) -> Iterator[Task]:
    """A generated kernel calls one function for each range of programs."""
    given = dict(zip(launch.kernel.arg_names, launch.arguments, strict=False)) | launch.options
    if "task0_end" not in given:
        constants = {name: getattr(value, "value", value) for name, value in launch.kernel.fn.__globals__.items()}
        yield Task(launch.programs, range(2**31), {k: v for k, v in (constants | given).items() if k.isupper()})
        return
    module = ast.parse("".join(linecache.getlines(launch.kernel.fn.__code__.co_filename)))
    functions = {node.name: node for node in module.body if isinstance(node, ast.FunctionDef)}
    start = 0
    for call in sorted((node for node in ast.walk(module) if isinstance(node, ast.Call)), key=lambda node: node.lineno):
        if function := functions.get(ast.unparse(call.func)):
            pairs = zip(function.args.args, call.args, strict=True)
            names = {parameter.arg: given.get(ast.unparse(argument)) for parameter, argument in pairs}
            end = given[f"{function.name}_end"]
            yield Task(end - start, range(function.lineno, (function.end_lineno or 0) + 1), names)
            start = end


def trips(place: Place, names: dict[str, Any]) -> int:
    """Of the loop that starts on that line. One whose bounds are not among the kernel's arguments counts once."""
    header = re.search(r"for \w+ in (?:tl\.)?(range\(.*\)):", linecache.getline(place.file, place.line))
    try:
        return len(eval(header[1] if header else "[0]", {"range": lambda *bounds, **_: range(*bounds)}, names))
    except NameError:
        return 1


def estimate(launch: Launch) -> Estimate:
    memory = launch.traffic / BYTES_PER_MICROSECOND
    if launch.kernel is None:
        return Estimate(launch.name, LAUNCH_MICROSECONDS + memory)
    compiled = compile_kernel(launch)
    cubin, warps = cubin_of(compiled), compiled.metadata.num_warps
    code, registers = disassembled(cubin, launch.kernel.fn.__code__.co_filename), resources(cubin).registers
    resident = min(
        REGISTERS // (math.ceil(registers / 8) * 256 * warps),
        WARPS // warps,
        SHARED_BYTES // (compiled.metadata.shared + 1024),
        PROGRAMS,
    )
    longest, cycles, counts = 0, 0, collections.Counter[str]()
    for task in tasks_of(launch):
        own_cycles, own_counts = walk(code, task.lines, lambda place, task=task: trips(place, task.names))  # type: ignore[misc]
        longest, cycles = max(longest, own_cycles), cycles + own_cycles * task.programs
        counts.update({name: count * task.programs * warps for name, count in own_counts.items()})
    latency = max(longest, cycles / resident / MULTIPROCESSORS)
    issue = max(counts["all"], 1.5 * counts["bookkeeping"]) / 4 / MULTIPROCESSORS
    limits = latency / MHZ, issue / MHZ, counts["l1"] / MULTIPROCESSORS / MHZ, memory
    return Estimate(
        launch.name, LAUNCH_MICROSECONDS + sum(limit**3 for limit in limits) ** (1 / 3), limits, registers, counts
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_estimate", description=__doc__)
    parser.add_argument("--network", choices=NETWORKS, default="ldm-dun")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--training", action="store_true", help="the loss and its gradients")
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    parser.add_argument("--rows", type=int, default=25, help="how many kernels to list")
    options = parser.parse_args()
    torch.set_flush_denormal(True)  # the tensors hold anything
    triton.runtime.driver.set_active(AbsentGPU(90))

    launches = launches_of(
        options.batch, getattr(torch, options.dtype), training=options.training, network=options.network
    )
    start = _processor_seconds()
    kernels = {id(compile_kernel(launch)) for launch in launches if launch.kernel}
    compiling = _processor_seconds() - start
    alike = collections.defaultdict(list)
    for launch in launches:
        alike[launch.kernel or launch.name, launch.programs, launch.traffic].append(launch)
    rows = sorted(
        ((estimate(same[0]), same) for same in alike.values()), key=lambda row: -row[0].microseconds * len(row[1])
    )

    print(f"{len(kernels)} kernels, compiled or found in Triton's cache in {compiling:.0f} s")
    report(rows, options.rows)


def report(rows: list[tuple[Estimate, list[Launch]]], listed: int) -> None:
    print("    µs calls programs registers latency  issue     L1 memory  kernel (the four limits are of one call)")
    for found, same in rows[:listed]:
        figures = f"{found.microseconds * len(same):6.0f}{len(same):6}{same[0].programs:9}{found.registers:10}"
        print(figures, "".join(f"{limit:7.1f}" for limit in found.limits or [0] * 4), "", found.name)
    total = collections.Counter[str]()
    for title, is_ours in ("Triton", True), ("other", False):
        own = [(found, launch) for found, same in rows if bool(found.limits) == is_ours for launch in same]
        milliseconds, gigabytes = sum(f.microseconds for f, _ in own) / 1e3, sum(each.traffic for _, each in own) / 1e9
        print(f"{len(own)} {title} launches: estimated {milliseconds:.2f} ms, {gigabytes:.2f} GB")
        for found, _ in own:
            total.update(found.counts)
    print(
        f"{total['all'] / 1e6:.0f} M warp instructions, {total['bookkeeping'] / total['all']:.0%} of them bookkeeping;",
        f"{total['scalar loads'] / total['LDG']:.0%} of loads scalar",
    )


def _processor_seconds() -> float:
    """The assembler's included."""
    return sum(os.times()[:4])


if __name__ == "__main__":
    main()
