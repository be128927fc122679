"""What version 0.1.0 stored has to open in every later one. Never regenerate these files.

``released/run`` is a TEP-net run with Muon and Adam, stopped after six of its ten steps on the one sample in
``outputs.npz``. That file also holds the model's output then, and once 0.1.0 had finished the run.
"""

import hashlib
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import cassi_fast as cf
from cassi_fast.training.recipe import read_recipe
from cassi_fast.training.samples import Sample, Samples
from cassi_fast.training.trainer import train
from tests.tools import relative_error

RELEASED = Path(__file__).with_name("released")


@pytest.fixture
def stored():
    with np.load(RELEASED / "outputs.npz") as arrays:
        return {name: torch.from_numpy(array) for name, array in arrays.items()}


def output(path, stored):
    return cf.load(path)(stored["y"], cf.CASSI(stored["mask"][0], bands=4))


def test_a_released_checkpoint_gives_its_output(stored):
    assert relative_error(output(RELEASED / "run" / "model.safetensors", stored), stored["stopped"]) < 1e-5


def test_a_released_run_resumes_and_ends_as_it_would_have(stored, tmp_path, monkeypatch):
    sample = Sample(stored["y"], stored["mask"], stored["truth"], torch.zeros(16, 256))
    monkeypatch.setattr(Samples, "__getitem__", lambda *_: sample)
    run = shutil.copytree(RELEASED / "run", tmp_path / "run")
    assert relative_error(output(train(read_recipe(run / "recipe.toml"), run), stored), stored["finished"]) < 1e-4


@pytest.mark.parametrize(
    ("stages", "phase", "digest"),
    [(3, 1, "df05a440c2dcc4dd"), (3, 2, "35bfdd39ef9b2dfc"), (5, 1, "172ed739edcbd0ad"), (5, 2, "f27476df6d60e3c1")],
)
def test_ldm_dun_keeps_the_order_of_its_weights(stages, phase, digest):
    """A run stores the optimiser's state by position, and even the smallest LDM-DUN run is too large to keep here."""
    weights = cf.LDMDUN(stages, phase=phase).named_parameters()
    layout = [(name, tuple(weight.shape), weight.requires_grad) for name, weight in weights]
    assert hashlib.sha256(repr(layout).encode()).hexdigest()[:16] == digest
