"""The jobs behind the headline figures: ``check OUT``, ``eager OUT WORK...`` and ``compiled OUT WORK``."""

import collections
import importlib
import sys
from dataclasses import asdict
from pathlib import Path

import torch

import cassi_fast as cf
from benchmarks import report
from benchmarks.gpu.jobs import turn
from benchmarks.suites.network import COMPILED, HEADLINE, Contest, Work
from benchmarks.timing import OURS
from cassi_fast.ops import backends
from cassi_fast.ops.gpu import guard
from tests.tools import relative_error

TOLERANCE = 1e-2  # of TF32, over a whole network


def check(out: Path, device: torch.device) -> None:
    """Compiles all kernels side by side. Each operation, and then the whole, is compared with the plain definitions."""
    contests = {name: Contest(HEADLINE[name], device) for name in ("inference", "training")}
    torch.backends.cudnn.benchmark = False  # nothing here is timed
    guards = guard.prepare(lambda: [contest.dry_run(OURS) for contest in contests.values()])
    errors = {}
    for name, contest in contests.items():
        actual = contest.dry_run(OURS)
        with cf.backend("torch"), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            errors[name] = relative_error(actual, contest.dry_run(OURS))
    found = {
        "operations": collections.Counter(one.choice for one in guards),
        "set aside": [f"{one.operation.name}: {one.problem}" for one in guards if one.problem],
        "relative error": errors,
    }
    print(f"check: {found}", flush=True)
    report.add(out, "check", "kernels", found | {"hardware": report.hardware(device)})
    if found["set aside"] or not all(error <= TOLERANCE for error in errors.values()):
        sys.exit(1)


def measure(out: Path, device: torch.device, work: Work, *, compiled: bool) -> None:
    contest = Contest(work, device, compiled=compiled)
    if compiled:
        contest.dry_run(COMPILED)
    with turn():  # the first comes once our kernels are built and checked
        importlib.invalidate_caches()
    comparison = contest.compare(alone=turn)
    print(report.table(comparison), flush=True)
    suite = "network" if compiled else "network, without torch.compile"
    report.add(out, suite, work.name, asdict(comparison) | {"hardware": report.hardware(device)})


def main() -> None:
    (job, out, *names), device = sys.argv[1:], backends.existing_device("cuda")
    if job == "check":
        check(Path(out), device)
    for name in names:
        measure(Path(out), device, HEADLINE[name], compiled=job == "compiled")


if __name__ == "__main__":
    main()
