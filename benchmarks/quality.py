"""``python -m benchmarks.quality DATA [WEIGHTS ...]`` draws docs/quality.png: each method's PSNR against its time.

DATA has CAVE scenes in ``cave-validation`` and TSA-Net's ``tsa/mask256.mat``. The default and two training-free methods
are always shown, and so is each checkpoint in WEIGHTS. Networks run in float32 and in bfloat16.
"""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import torch
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter
from torch import Tensor

import cassi_fast as cf
from benchmarks import report
from benchmarks.timing import OURS, compare, keep_freed_memory

ROOT = Path(__file__).parents[1]
SOLVERS = ("gap-tv", "spectral-tv")
STYLES = {"float32": {"color": "#d9480f"}, "bfloat16": {"facecolor": "white", "edgecolor": "#d9480f"}}


def validation_scenes(data: Path) -> tuple[cf.CASSI, Tensor]:
    """The benchmark's camera, and the middle 256 × 256 pixels of each scene at its wavelengths."""
    cubes = []
    for path in sorted((data / "cave-validation").iterdir()):
        scene = cf.io.read_cube(path, wavelengths=range(400, 701, 10)).normalised()
        cubes.append(torch.from_numpy(scene.resampled(cf.io.BENCHMARK_WAVELENGTHS).data[:, 128:384, 128:384]))
    mask = cf.io.read_mask(data / "tsa" / "mask256.mat")
    return cf.CASSI(mask, wavelengths=cf.io.BENCHMARK_WAVELENGTHS), torch.stack(cubes)


def psnrs(reconstruct: Callable[[Tensor], Any], camera: cf.CASSI, cubes: Tensor) -> list[float]:
    return [float(cf.metrics.psnr(reconstruct(camera(cube)), cube)) for cube in cubes]


def measure(camera: cf.CASSI, cubes: Tensor, weights: list[Path]) -> list[dict[str, Any]]:
    """Through `Reconstructor`, without its check of the camera."""
    choices: list[dict[str, Any]] = [{"method": name} for name in SOLVERS]
    for given in (None, *weights):
        choices += [{"weights": given, "precision": precision} for precision in STYLES]
    methods = [cf.Reconstructor(camera, check=False, device="cpu", **choice) for choice in choices]
    runs = {str(number or OURS): functools.partial(method, camera(cubes[0])) for number, method in enumerate(methods)}
    times = compare("quality", runs, tolerance=None, min_rounds=3).seconds.values()
    return [
        {
            "method": method.method if choice.get("weights") or "method" in choice else "default",
            "precision": choice.get("precision"),
            "psnr": psnrs(method, camera, cubes),
            "seconds": seconds["median"],
        }
        for choice, method, seconds in zip(choices, methods, times, strict=True)
    ]


def draw(points: list[dict[str, Any]], path: Path) -> None:
    figure, axes = plt.subplots(figsize=(7, 4.2), layout="constrained")
    for point in points:
        place = point["seconds"], sum(point["psnr"]) / len(point["psnr"])
        style: Any = STYLES.get(point["precision"], {"color": "#6f7b8a"})
        axes.scatter(*place, s=50, label=point["precision"] or "training-free", zorder=2, **style)
        if point["precision"] != "bfloat16":
            axes.annotate(point["method"], place, (8, 0), textcoords="offset points", va="center")
    axes.set(xscale="log", xlabel="seconds for 256 × 256 × 28 on a CPU", ylabel="mean PSNR, dB")
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 3, 5)), minor_formatter=NullFormatter())
    axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
    axes.margins(0.2, 0.1)
    axes.grid(color="#e9ecef")
    axes.spines[["top", "right"]].set_visible(False)
    handles = {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.legend(handles.values(), handles, loc="outside upper right", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("weights", type=Path, nargs="*")
    parser.add_argument("--out", type=Path, default=ROOT / "benchmarks/results/cpu.json", help="the results file")
    parser.add_argument("--chart", type=Path, default=ROOT / "docs/quality.png")
    options = parser.parse_args()
    keep_freed_memory()
    points = measure(*validation_scenes(options.data), options.weights)
    for point in points:
        scores = " ".join(f"{psnr:.2f}" for psnr in point["psnr"])
        print(f"{point['method']:14}{point['precision'] or '':10}{point['seconds']:7.3f} s   {scores} dB")
    entry = {"points": points, "hardware": report.hardware(torch.device("cpu"))}
    report.add(options.out, "quality", "PSNR against time", entry)
    draw(points, options.chart)


if __name__ == "__main__":
    main()
