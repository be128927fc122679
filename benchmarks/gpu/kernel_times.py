"""``python -m benchmarks.gpu.kernel_times OUT`` records each launch of a replayed call, in order, with its time."""

import json
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks import report
from benchmarks.suites.network import HEADLINE, Contest
from benchmarks.timing import OURS
from cassi_fast.ops import backends
from cassi_fast.ops.gpu import guard
from cassi_fast.ops.replay import EAGER_CALLS

REPEATS = 7
DETAILS = ("grid", "block", "registers per thread", "shared memory")
LONGEST_NAME = 80  # PyTorch's own kernels have names of many lines


def launches_of(run: Callable[[], Any]) -> list[dict[str, Any]]:
    with torch.profiler.profile() as profile:
        run()
        torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
    return sorted((event for event in events if event.get("cat") == "kernel"), key=lambda event: event["ts"])


def profiled(contest: Contest) -> list[dict[str, Any]]:
    guard.prepare(lambda: contest.dry_run(OURS))
    run = contest.runs()[OURS]
    for _ in range(EAGER_CALLS + 2):
        run()
    calls = [launches_of(run) for _ in range(REPEATS)]
    # The profiler can drop events, so only the calls that it saw whole are compared.
    whole = [call for call in calls if len(call) == max(map(len, calls))]
    return [
        {"name": same[0]["name"][:LONGEST_NAME], "microseconds": statistics.median(event["dur"] for event in same)}
        | {detail: same[0]["args"].get(detail) for detail in DETAILS}
        for same in zip(*whole, strict=True)
    ]


def main() -> None:
    out, device = Path(sys.argv[1]), backends.existing_device("cuda")
    for work in (HEADLINE[name] for name in ("inference", "batch", "training")):
        launches = profiled(Contest(work, device))
        if not launches:
            sys.exit("expected the profiler to see the card's kernels, but it saw none")
        print(f"{work.name}: {len(launches)} launches, {sum(one['microseconds'] for one in launches):.0f} µs in them")
        report.add(out, "kernel times", work.name, {"launches": launches, "hardware": report.hardware(device)})


if __name__ == "__main__":
    main()
