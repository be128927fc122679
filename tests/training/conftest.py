import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from scipy.ndimage import gaussian_filter

from cassi_fast.training.recipe import read_recipe
from cassi_fast.training.step import Stepper

BANDS = 4
TINY = {"stages": 1, "bands": BANDS, "width": 8, "projection": "hqs"}


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """Folders of smooth cubes, ``train`` and ``held-out``, and ``mask.npy``."""
    folder, random = tmp_path_factory.mktemp("files"), np.random.default_rng(0)
    for name in ("train/a", "train/b", "held-out/c"):
        (folder / name).parent.mkdir(exist_ok=True)
        cube = gaussian_filter(random.random((24, 28, BANDS)), (3, 3, 1))
        np.save(folder / name, (cube - cube.min()) / np.ptp(cube))
    np.save(folder / "mask", random.random((20, 22)))
    return folder


@pytest.fixture(scope="session")
def recipe(files):
    """Makes recipes for runs of a few steps; by default the model has one phase."""

    def make(**settings):
        short = {"epochs": 2, "first_phase_epochs": 1, "epoch_samples": 2, "crop": 16, "device": "cpu"}
        sources = {"data": files / "train", "masks": files / "mask.npy", "model": TINY | {"prior": "none"}}
        return read_recipe(**short | sources | settings)

    return make


def assert_same_weights(one, other):
    torch.testing.assert_close(load_file(one), load_file(other), rtol=0, atol=0)


def after_steps(monkeypatch, count, action):
    step, seen = Stepper.__call__, []

    def counted(*arguments):
        seen.append(step(*arguments))
        if len(seen) == count:
            action()
        return seen[-1]

    monkeypatch.setattr(Stepper, "__call__", counted)


def torchrun(*arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    local = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run([*launcher, *local, *arguments], check=True, timeout=600)
