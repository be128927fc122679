"""The largest kernel of each kind compiles for a GPU, within a consumer card's shared memory."""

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
        (90, "tf32", "^(?!across_window)"),
        (90, "tf32", "^across_window"),
        (80, "bfloat16", "^(window_product|product_sum|pack_weights|add_up_sums)$"),
        (80, "float32", "^(window_product|product_sum)$"),
    ],
    ids=["short", "long", "bfloat16", "float32"],
)
def test_kernels_compile(sm, precision, only):
    options = ["--sm", str(sm), "--precision", precision, "--model", "ldm-dun", "--largest", "--only", only]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "benchmarks.gpu_compile", *options]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"^[1-9]\d* kernels", result.stdout, re.MULTILINE)
