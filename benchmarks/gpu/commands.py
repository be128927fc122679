"""What ``cassi-fast info`` and ``tune`` do, without the command line's libraries: ``COMMAND OUT [training]``."""

import sys
from pathlib import Path

from benchmarks import report
from cassi_fast.workflows.self_check import run_checks
from cassi_fast.workflows.tuning import tune_method


def main() -> None:
    command, out, training = sys.argv[1], Path(sys.argv[2]), sys.argv[3:] == ["training"]
    found = []
    checks = run_checks(training=training, networks=["ldm-dun"])
    for result in checks if command == "info" else tune_method(network="ldm-dun", training=training):
        print(result, flush=True)
        found.append(result._asdict())
        report.add(out, command, "training" if training else "inference", found)
    sys.exit(not all(result.get("passed", True) for result in found))


if __name__ == "__main__":
    main()
