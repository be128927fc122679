"""LRDUN's output and gradients as its authors' code computes them in float64 (huang-he99/LRDUN, commit c04b982)."""

import functools
import json

import numpy as np
import torch

from tests.golden import CASES, HERE, check_figures, formula
from tests.tools import relative_error

LAYOUT = json.loads((HERE / "lrdun3.layout.json").read_text())
GAINS = {"eta_As": 0.1, "eta_Es": 0.002, "to_out.weight": 0.3, "net.4.weight": 0.3, ".out.weight": 0.1}
inputs = CASES[0].inputs


@functools.cache
def checkpoint():
    """A published file's contents. Do not change them in place."""
    gains = {name: next((gain for end, gain in GAINS.items() if name.endswith(end)), 1) for name in LAYOUT}
    return {name: gains[name] * formula(name, shape) for name, shape in LAYOUT.items()}


def check(output, loss, gradients):
    exact = output.dtype == torch.float64
    with np.load(HERE / "lrdun3.npz") as file:
        assert relative_error(output, file["output"]) <= (1e-10 if exact else 1e-5)
    check_figures("lrdun3", loss, gradients, LAYOUT, *((1e-10, (1e-10, 1e-14)) if exact else (1e-5, (1e-4, 1e-6))))
