"""``python -m benchmarks.viewer`` times the viewer: writing its page, and using that in headless Chromium."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from rich import print
from rich.table import Table

import cassi_fast as cf
from benchmarks.suites.files import Size, scene
from tests.browser import NEXT_FRAME, chromium

CASES: tuple[tuple[Size, bool], ...] = (
    ((256, 256, 28), False),
    ((660, 660, 28), False),
    ((660, 660, 28), True),
    ((333, 517, 200), False),
    ((1392, 1300, 31), False),
)
TARGETS = {((660, 660, 28), False): {"opening": 2.0, "pointer": 1 / 60}}  # seconds
ROUNDS = 3
# The median time in which the page answers an event: its script, and the layout that follows.
ANSWER = """(kind) => {
  const stage = document.querySelector(".stage"), slider = document.getElementById("band"), times = [];
  const { x, y, width, height } = stage.getBoundingClientRect();
  for (let step = 0; step < 15; step++) {
    const start = performance.now(), place = { clientX: x + width / 2 + step, clientY: y + height / 2 };
    slider.value = step;
    if (kind === "band") slider.dispatchEvent(new Event("input"));
    else stage.dispatchEvent(new PointerEvent("pointermove", place));
    draw();
    document.body.getBoundingClientRect();
    times.push(performance.now() - start);
  }
  return times.sort((one, other) => one - other)[7];
}"""


def measure(browser: Any, size: Size, with_truth: bool, folder: Path) -> dict[str, float]:
    cube, page = scene(size), folder / "page.html"
    cf.io.write_cube(folder / "cube.mat", cube, overwrite=True)
    cf.io.write_cube(folder / "truth.mat", cf.io.Cube(cube.data**1.1, cube.wavelengths), overwrite=True)
    command = [sys.executable, "-m", "cassi_fast.cli", "view", "cube.mat", "--out", page.name, "--overwrite"]
    rounds = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        cf.view(cube, truth=cube if with_truth else None)
        middle = time.perf_counter()
        subprocess.run(command + ["--truth", "truth.mat"] * with_truth, cwd=folder, check=True, capture_output=True)
        seconds = {"cf.view": middle - start, "command": time.perf_counter() - middle}
        tab = browser.new_page(viewport={"width": 1440, "height": 820})
        tab.goto(page.as_uri())
        seconds["opening"] = tab.evaluate(NEXT_FRAME) / 1e3
        rounds.append(seconds | {kind: tab.evaluate(ANSWER, kind) / 1e3 for kind in ("pointer", "band")})
        tab.close()
    return {name: statistics.median(seconds[name] for seconds in rounds) for name in rounds[0]}


def main() -> None:
    table = Table("cube", "page", "cf.view", "command", "opening", "pointer", "band", "targets")
    with chromium() as browser, tempfile.TemporaryDirectory() as folder:
        for size, with_truth in CASES:
            seconds = measure(browser, size, with_truth, Path(folder))
            met = [seconds[name] <= most for name, most in TARGETS.get((size, with_truth), {}).items()]
            table.add_row(
                " × ".join(map(str, size)) + ", with truth" * with_truth,
                f"{Path(folder, 'page.html').stat().st_size / 1e6:.0f} MB",
                *(f"{1e3 * value:.0f} ms" for value in seconds.values()),
                "" if not met else "met" if all(met) else "MISSED",
            )
    print(table)


if __name__ == "__main__":
    main()
