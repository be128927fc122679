"""``python -m benchmarks [SUITE ...]`` prints each comparison and adds it to a results file."""

import argparse
import datetime
import importlib
import json
import pkgutil
import platform
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.table import Table

from benchmarks.timing import OURS, Comparison, keep_freed_memory
from cassi_fast.ops.backends import instruction_sets

HERE = Path(__file__).parent


def hardware(device: torch.device) -> dict[str, Any]:
    return {
        "processor": torch.cpu.get_capabilities()["cpu_name"],
        "instruction_set": instruction_sets()[0],
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "torch": torch.__version__,
        "python": platform.python_version(),
        "date": datetime.date.today().isoformat(),
    }


def table(comparison: Comparison) -> Table:
    result = Table("", "median ms", "10–90% ms", "first ms", "our speed-up", "target", title=comparison.work)
    for name, seconds in comparison.seconds.items():
        speedup, target = comparison.speedup(name), comparison.targets.get(name)
        result.add_row(
            name,
            f"{1e3 * seconds['median']:.4g}",
            f"{1e3 * seconds['q10']:.4g}–{1e3 * seconds['q90']:.4g}",
            f"{1e3 * seconds['first']:.0f}",
            "" if name == OURS else f"{speedup:.2f}×",
            "" if target is None else f"{target:.3g}× {'met' if speedup >= target else 'MISSED'}",
        )
    result.caption = ", ".join(f"{name}: {value}" for name, value in comparison.notes.items())
    return result


def main() -> None:
    suites = [module.name for module in pkgutil.iter_modules([str(HERE / "suites")])]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{', '.join(suites)} (default: all)")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--only", default="", metavar="TEXT", help="run only the work whose name contains this")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which takes minutes")
    parser.add_argument("--out", type=Path, help="the results file (default: benchmarks/results/DEVICE.json)")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(suites):
        parser.error(f"expected suites among {suites}, got {sorted(unknown)}")
    keep_freed_memory()

    out = options.out or HERE / "results" / f"{options.device.type}.json"
    out.parent.mkdir(parents=True, exist_ok=True)
    results = json.loads(out.read_text()) if out.exists() else {}
    for suite in options.suites or suites:
        cases = importlib.import_module(f"benchmarks.suites.{suite}").cases(options.device, not options.no_compile)
        for work, measure in cases.items():
            if options.only in work:
                comparison = measure(work)
                Console().print(table(comparison))
                results.setdefault(suite, {})[work] = asdict(comparison) | {"hardware": hardware(options.device)}
                out.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    main()
