"""Whole commands in fresh processes, beside the import of torch that none but --help and convert can avoid."""

import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

import cassi_fast as cf
from benchmarks.suites.files import SIZES, Size, scene
from benchmarks.timing import OURS, Comparison, compare

OVERHEAD_TARGET = 2.0  # seconds of `reconstruct` beyond importing torch and reconstructing
LINES = {
    "reconstruct": "reconstruct y.mat --mask mask.npy --out out.mat --method gap-tv --iterations 1 --overwrite",
    "simulate": "simulate truth.mat --mask mask.npy --out out.mat --overwrite",
    "evaluate": "evaluate truth.mat --truth truth.mat",
    "convert": "convert truth.mat --out out.hdr --overwrite",
}
WITH_WEIGHTS = "reconstruct y.mat --mask mask.npy --out out.mat --weights model.safetensors --overwrite"
CAPTURE = (660, 660, 28)


def python(folder: str, *arguments: str) -> str:
    """Run as users do, with the default allocator."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True, text=True).stdout


def command(line: str, size: Size | None, work: str) -> Comparison:
    with tempfile.TemporaryDirectory() as folder:
        if size is not None:
            truth, mask = Path(folder, "truth.mat"), Path(folder, "mask.npy")
            cf.io.write_cube(truth, scene(size))
            np.save(mask, cf.random_mask(size[:2]).numpy())
            cf.simulate(truth, mask=mask, out=Path(folder, "y.mat"))
            if "--weights" in line:
                cf.save(cf.LDMDUN(bands=size[2]), Path(folder, "model.safetensors"))
        said: list[str] = []
        ours = {OURS: lambda: said.append(python(folder, "-m", "cassi_fast.cli", *line.split()))}
        floors = {"import torch": lambda: python(folder, "-c", "import torch")}
        comparison = compare(work, ours, floors=floors, tolerance=None, seconds=0, min_rounds=2)
    if line.startswith("reconstruct"):
        solving = statistics.median(map(float, re.findall(r"reconstructed in ([\d.]+) s", "".join(said[1:]))))
        overhead = comparison.seconds[OURS]["median"] - comparison.seconds["import torch"]["median"] - solving
        comparison.notes = {"overhead in seconds": round(overhead, 2), "target": OVERHEAD_TARGET}
    return comparison


def cases(device: torch.device, compile: bool) -> dict[str, Callable[[str], Comparison]]:
    result: dict[str, Callable[[str], Comparison]] = {
        "--help": partial(command, "--help", None),
        "demo": partial(command, "demo", None),
        "reconstruct with weights, 660 × 660 × 28": partial(command, WITH_WEIGHTS, CAPTURE),
    }
    for size in (CAPTURE, *SIZES):
        for name, line in LINES.items():
            result[f"{name}, {' × '.join(map(str, size))}"] = partial(command, line, size)
    return result
