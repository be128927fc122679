"""``python -m benchmarks.chart`` draws docs/speed.png from the network's results on a CPU."""

import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from benchmarks.suites.network import COMPILED, EAGER
from benchmarks.timing import OURS

ROOT = Path(__file__).parents[1]
COLOURS = {EAGER: "#b8bec7", COMPILED: "#6f7b8a", OURS: "#d9480f"}


def main() -> None:
    results = json.loads((ROOT / "benchmarks/results/cpu.json").read_text())["network"]
    rows = {work: result["seconds"] for work, result in results.items() if COMPILED in result["seconds"]}
    figure, axes = plt.subplots(figsize=(9, 0.75 * len(rows) + 1), layout="constrained")
    for index, (name, colour) in enumerate(COLOURS.items()):
        seconds = [row[name]["median"] for row in rows.values()]
        speeds = [row[EAGER]["median"] / time for row, time in zip(rows.values(), seconds, strict=True)]
        bars = axes.barh(np.arange(len(rows)) + 0.28 * (index - 1), speeds, 0.26, color=colour, label=name)
        axes.bar_label(bars, [f"{time:.3g} s" for time in seconds], padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set_xlabel("LDM-DUN's speed on a CPU, relative to the reference")
    axes.invert_yaxis()
    axes.margins(0.08, 0.02)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    figure.savefig(ROOT / "docs/speed.png", dpi=100)


if __name__ == "__main__":
    main()
