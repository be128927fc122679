"""``python -m benchmarks.gpu [PART ...]`` builds into a folder, runs on this machine's card, and records the results.

It needs no network and installs nothing. Each part stands alone and ends within 8 minutes. One that ran out of time
gets further when it is run again, from the compilers' caches in the folder.
"""

import argparse
import os
import signal
import sys
import time
from pathlib import Path

import torch

from benchmarks import report
from benchmarks.gpu import build, jobs
from benchmarks.gpu.jobs import ROOT, Job
from cassi_fast.ops import backends

SECONDS = 465
KERNEL_TESTS = "tests/triton_kernels"
FIRST, OTHERS = ("inference", "training"), ("batch", "capture")  # of the network suite's HEADLINE


def headline(out: str) -> dict[str, Job]:
    """All start at once, since `torch.compile` takes longest and needs nothing of ours."""
    module = "benchmarks.gpu.headline"
    found = {
        "check": Job([module, "check", out], starts_after="build"),
        "eager": Job([module, "eager", out, *FIRST, *OTHERS], times_after="check"),
    }
    for name in (*FIRST, *OTHERS):
        wrapper = ["nice"] if name in OTHERS else []
        found[f"compiled {name}"] = Job([module, "compiled", out, name], wrapper, times_after="check")
    return found


def in_turn(steps: dict[str, Job]) -> dict[str, Job]:
    pairs = zip(["build", *steps], steps.items(), strict=False)
    return {name: Job(job.module, job.wrapper, before, None, job.environment) for before, (name, job) in pairs}


def parts(out: str) -> dict[str, dict[str, Job]]:
    """The jobs of each part, after the build."""
    pytest = ["pytest", "-q", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
    pytest += ["-n", str(min(len(os.sched_getaffinity(0)), 12))]
    info, tune = ["benchmarks.gpu.commands", "info", out, "training"], ["benchmarks.gpu.commands", "tune", out]
    benchmark = ["benchmarks", "--device", "cuda", "--out", out]
    sanitizer = ["compute-sanitizer", "--error-exitcode=1", "--target-processes=application-only"]
    unpooled = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}  # a pool would hide a read beyond a tensor's end
    apart = [f"--ignore={KERNEL_TESTS}/test_{name}.py" for name in ("gpu", "lrdun")]
    single = {
        "test-kernels": [*pytest, KERNEL_TESTS, *apart, "tests/models/test_tep_net.py"],
        "test-network": [*pytest, f"{KERNEL_TESTS}/test_gpu.py"],
        "test-lrdun": [*pytest, f"{KERNEL_TESTS}/test_lrdun.py"],
        "test-rest": [*pytest, "-m", "gpu", "tests/physics", "tests/solvers"],
        "test-training": [*pytest, "-m", "gpu", "tests/training"],
        "kernel-times": ["benchmarks.gpu.kernel_times", out],
        "tune": tune,
        "tune-training": [*tune, "training"],
        "network": [*benchmark, "network", "--no-compile"],
        "bfloat16": [*benchmark, "network", "--only", "3 stages, 10 × 256 × 256, bfloat16"],
        "operations": [*benchmark, "operations", "--no-compile"],
        **{suite.replace("_", "-"): [*benchmark, suite] for suite in ("physics", "solvers", "tep_net", "lrdun")},
    }
    sanitize = {
        tool: Job(info, [*sanitizer, f"--tool={tool}"], environment=unpooled) for tool in ("memcheck", "racecheck")
    }
    return {
        "headline": headline(out),
        "sanitize": in_turn({"info": Job(info), **sanitize}),
        **{name: in_turn({name: Job(module)}) for name, module in single.items()},
    }


def environment(folder: Path) -> dict[str, str]:
    """Whatever is compiled or remembered goes into the folder."""
    paths = [str(build.copy_triton_kernels(folder)), *filter(None, [os.environ.get("PYTHONPATH")])]
    caches = {"TRITON_CACHE_DIR": "triton", "TORCHINDUCTOR_CACHE_DIR": "inductor", "CASSI_FAST_CACHE_DIR": "verdicts"}
    return {
        **os.environ,
        **{name: str(folder / cache) for name, cache in caches.items()},
        "PYTHONPATH": os.pathsep.join(paths),
        "PATH": os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)]),
    }


def main() -> None:
    names = list(parts(""))
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(names)} (default: the first)")
    parser.add_argument("--out", type=Path, default=ROOT / "benchmarks/results/cuda.json", help="the results file")
    parser.add_argument("--folder", type=Path, default=ROOT / "build/gpu", help="for the build and the caches")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="the time for each part")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(names):
        parser.error(f"expected parts among {names}, got {sorted(unknown)}")
    try:
        major, minor = torch.cuda.get_device_capability(backends.existing_device("cuda"))
    except ValueError:
        parser.error(f"expected an NVIDIA GPU, but torch {torch.__version__} finds none")

    for ending in (signal.SIGTERM, signal.SIGHUP):  # the jobs would otherwise live on, some of them paused
        signal.signal(ending, signal.default_int_handler)
    out, folder, failures = options.out.absolute(), options.folder.absolute(), []
    building = {"build": Job(["benchmarks.gpu.build", str(folder), f"{major}{minor}"])}
    for name in options.parts or names[:1]:
        print(f"== {name}", flush=True)
        report.add(out, "parts", name, {"started": time.strftime("%Y-%m-%d %H:%M")})  # fails now if it ever will
        start = time.monotonic()
        problems = jobs.run(building | parts(str(out))[name], environment(folder), options.seconds)
        outcomes = {job: problem or "done" for job, problem in problems.items()}
        report.add(out, "parts", name, {"jobs": outcomes, "seconds": round(time.monotonic() - start)})
        failures += [f"{name}: {job} {problem}" for job, problem in problems.items() if problem]
    print(f"The results are in {out}.", flush=True)
    sys.exit("\n".join(failures) or 0)


if __name__ == "__main__":
    main()
