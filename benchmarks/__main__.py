"""``python -m benchmarks [SUITE ...]`` prints each comparison and adds it to a results file."""

import argparse
import importlib
import pkgutil
from dataclasses import asdict
from pathlib import Path

import torch

from benchmarks import report
from benchmarks.timing import keep_freed_memory
from cassi_fast.ops import backends

HERE = Path(__file__).parent


def main() -> None:
    suites = [module.name for module in pkgutil.iter_modules([str(HERE / "suites")])]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{', '.join(suites)} (default: all)")
    parser.add_argument(
        "--device", type=backends.existing_device, default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--only", default="", metavar="TEXT", help="run only the work whose name contains this")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which takes minutes")
    parser.add_argument("--out", type=Path, help="the results file (default: benchmarks/results/DEVICE.json)")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(suites):
        parser.error(f"expected suites among {suites}, got {sorted(unknown)}")
    keep_freed_memory()

    out = options.out or HERE / "results" / f"{options.device.type}.json"
    for suite in options.suites or suites:
        cases = importlib.import_module(f"benchmarks.suites.{suite}").cases(options.device, not options.no_compile)
        for work, measure in cases.items():
            if options.only in work:
                comparison = measure(work)
                print(report.table(comparison), flush=True)
                report.add(out, suite, work, asdict(comparison) | {"hardware": report.hardware(options.device)})


if __name__ == "__main__":
    main()
