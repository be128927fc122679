"""Every kernel compiles for a GPU at its largest configuration, within a consumer card's shared memory."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import gpu
from benchmarks.suites import network

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("sm", "precision", "only"),
    [
        (90, "tf32", "^(?!spatial_flow|cross_prior_flow)"),
        (90, "tf32", "^spatial_flow"),
        (90, "tf32", r"^cross_prior_flow.*interaction_(\d|backward)"),
        (80, "bfloat16", r"^cross_spectral_flow|mix_to_level_2_\d"),
        (80, "float32", r"^cross_spectral_flow|mix_to_level_2_\d"),
    ],
    ids=["between the blocks", "attention", "feed-forward", "bfloat16", "float32"],
)
def test_kernels_compile(sm, precision, only):
    options = ["--sm", str(sm), "--precision", precision, "--model", "ldm-dun", "--largest", "--only", only]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "benchmarks.gpu_compile", *options]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"^[1-9]\d* kernels", result.stdout, re.MULTILINE)


def test_a_part_of_the_gpu_command_reports_how_it_ended():
    assert gpu.run_part("platform", 90) is None
    assert gpu.run_part("platform_that_is_missing", 90) == "failed"
    assert "ran out of time" in gpu.run_part("timeit -n 1 -r 1 'import time; time.sleep(60)'", 90, seconds=0.2)


def test_the_gpu_command_names_real_work():

    names = network.cases(torch.device("cuda"), compiled=True)
    assert all(any(work in name for name in names) for work in gpu.NETWORK_WORK.values())
    paths = {word for command in gpu.parts(90, 1).values() for word in command.split() if word.startswith("tests/")}
    assert paths and all((ROOT / path).exists() for path in paths)
