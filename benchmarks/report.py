"""Prints comparisons, and keeps them in a results file."""

import datetime
import json
import os
import platform
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from benchmarks.timing import OURS, Comparison, is_gpu
from cassi_fast.io.atomic import atomic_write
from cassi_fast.ops.backends import instruction_sets


def hardware(device: torch.device) -> dict[str, Any]:
    found = {
        "processor": torch.cpu.get_capabilities()["cpu_name"],
        "instruction_set": None if is_gpu(device) else instruction_sets()[0],
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name(device) if is_gpu(device) else None,
        "torch": torch.__version__,
        "python": platform.python_version(),
        "date": datetime.date.today().isoformat(),
    }
    if is_gpu(device):
        import triton

        found |= {"triton": triton.__version__, "cuda": torch.version.cuda, "cores": len(os.sched_getaffinity(0))}
    return found


def table(comparison: Comparison) -> str:
    rows = [("", "median ms", "10–90% ms", "first ms", "our speed-up", "target")]
    for name, seconds in comparison.seconds.items():
        speedup, target = comparison.speedup(name), comparison.targets.get(name)
        rows.append(
            (
                name,
                f"{1e3 * seconds['median']:.4g}",
                f"{1e3 * seconds['q10']:.4g}–{1e3 * seconds['q90']:.4g}",
                f"{1e3 * seconds['first']:.0f}",
                "" if name == OURS else f"{speedup:.2f}×",
                "" if target is None else f"{target:.3g}× {'met' if speedup >= target else 'MISSED'}",
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    notes = [f"{name}: {value}" for name, value in comparison.notes.items()]
    return "\n  ".join([comparison.work, *lines, *notes]) + "\n"


def add(out: Path, section: str, name: str, entry: Any) -> None:
    """Several processes may add to one file, which is whole at every moment."""
    out.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{out}.lock"):
        results = json.loads(out.read_text("utf-8")) if out.exists() else {}
        results.setdefault(section, {})[name] = entry
        with atomic_write(out) as partial:
            partial.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n", "utf-8")
