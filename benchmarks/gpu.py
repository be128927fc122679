"""``python -m benchmarks.gpu [PART ...]`` builds for this machine's card, tests on it, and adds to the results file.

It needs no network. A part is stopped just short of 8 minutes; run it again, and it goes on from the compilers' caches.
"""

import argparse
import os
import shlex
import sys
from pathlib import Path

import psutil
import torch

ROOT = Path(__file__).parents[1]
SECONDS = 470
KERNEL_TESTS = "tests/triton_kernels"
NETWORK_WORK = {
    "inference": "inference, 3 stages, 1 × 256",
    "batch": "inference, 3 stages, 10 × 256",
    "training": "training step, 3 stages, 1 × 256",
    "nine-stages": "inference, 9 stages",
    "capture": "inference, 3 stages, 1 × 660",
    "batch-training": "training step, 3 stages, 4 × 256",
}


def parts(capability: int, workers: int) -> dict[str, str]:
    """What follows ``python -m`` in each part, the most important first."""
    pytest, benchmark = f"pytest -n {min(workers, 8)}", "benchmarks --device cuda"
    compiling = f"benchmarks.gpu_compile --sm {capability} --jobs {workers} --precision"
    return {
        "build": "pip install --no-build-isolation --no-deps --no-index .",
        **{f"compile-{precision}": f"{compiling} {precision}" for precision in ("float32", "tf32", "bfloat16")},
        "test-operations": f"{pytest} {KERNEL_TESTS}/test_operations.py {KERNEL_TESTS}/test_small_operations.py",
        "test-golden": f"{pytest} {KERNEL_TESTS}/test_golden.py",
        "test-network": f"{pytest} {KERNEL_TESTS}/test_gpu.py",
        "test-rest": f"{pytest} -m gpu --ignore {KERNEL_TESTS}",
        "eager-inference": f"{benchmark} network --no-compile --only inference",
        "eager-training": f"{benchmark} network --no-compile --only training",
        "physics": f"{benchmark} physics",
        "solvers": f"{benchmark} solvers",
        **{
            f"compiled-{name}": f"{benchmark} network --only {shlex.quote(work)}" for name, work in NETWORK_WORK.items()
        },
        "operations": f"{benchmark} operations --no-compile",
    }


def run_part(command: str, capability: int, seconds: float = SECONDS) -> str | None:
    """What went wrong, if anything."""
    build = f"{os.environ.get('CMAKE_ARGS', '')} -DCMAKE_CUDA_ARCHITECTURES={capability}-real"
    process = psutil.Popen(
        [sys.executable, "-m", *shlex.split(command)], cwd=ROOT, env=os.environ | {"CMAKE_ARGS": build}
    )
    try:
        return "failed" if process.wait(seconds) else None
    except psutil.TimeoutExpired:
        for started in [process, *process.children(recursive=True)]:
            started.kill()
        process.wait()
        return "ran out of time; run it again"


def main() -> None:
    names = list(parts(0, 1))
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(names)} (default: all, in this order)")
    chosen = parser.parse_args().parts or names
    if unknown := set(chosen) - set(names):
        parser.error(f"expected parts among {names}, got {sorted(unknown)}")
    if not torch.cuda.is_available():
        parser.error(f"expected an NVIDIA GPU, but torch {torch.__version__} finds none")

    major, minor = torch.cuda.get_device_capability()
    capability, problems = 10 * major + minor, {}
    commands = parts(capability, min(len(os.sched_getaffinity(0)), 16))
    for name in chosen:
        print(f"== {name}: python -m {commands[name]}", flush=True)
        if problem := run_part(commands[name], capability):
            problems[name] = problem
            if name == "build":
                break
    sys.exit("\n".join(f"{name} {problem}" for name, problem in problems.items()) or 0)


if __name__ == "__main__":
    main()
