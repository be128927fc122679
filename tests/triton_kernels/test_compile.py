"""Every kernel compiles for a GPU at its largest configuration, within a consumer card's shared memory."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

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
