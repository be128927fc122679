"""What a released version stored has to open in every later one. Never regenerate these files.

``released/run`` is a TEP-net run with Muon and Adam, stopped after six of its ten steps on the one sample in
``outputs.npz``. That file also holds the model's output then, and once 0.1.0 had finished the run.

The archives are LDM-DUN runs of 0.2.0 on that sample, with a diffusion noise of ones, stopped after two of a phase's
four steps. So that they compress, each tensor was then filled with repeats of its first 13 values. They also hold the
outputs, and the first value of each weight's momentum as 0.2.0's optimisers had it.
"""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch

import cassi_fast as cf
from cassi_fast.training.recipe import read_recipe
from cassi_fast.training.run import Run
from cassi_fast.training.samples import Sample, Samples
from cassi_fast.training.trainer import train
from tests.tools import relative_error

RELEASED = Path(__file__).with_name("released")


@pytest.fixture
def stored():
    with np.load(RELEASED / "outputs.npz") as arrays:
        return {name: torch.from_numpy(array) for name, array in arrays.items()}


def output(path, stored, **more):
    return cf.load(path)(stored["y"], cf.CASSI(stored["mask"][0], bands=4), **more)


def test_a_released_checkpoint_gives_its_output(stored):
    assert relative_error(output(RELEASED / "run" / "model.safetensors", stored), stored["stopped"]) < 1e-5


def test_a_released_run_resumes_and_ends_as_it_would_have(stored, tmp_path, monkeypatch):
    sample = Sample(stored["y"], stored["mask"], stored["truth"])
    monkeypatch.setattr(Samples, "__getitem__", lambda *_: sample)
    run = shutil.copytree(RELEASED / "run", tmp_path / "run")
    assert relative_error(output(train(read_recipe(run / "recipe.toml"), run), stored), stored["finished"]) < 1e-4


@pytest.mark.parametrize("name", ["phase1-adam", "phase2-muon", "warm-start-muon"])
def test_a_released_ldm_dun_run_keeps_its_state_and_ends_as_it_would_have(name, stored, tmp_path, monkeypatch):
    with tarfile.open(RELEASED / f"{name}.tar.xz") as archive:
        for member in archive:
            (tmp_path / member.name).write_bytes(archive.extractfile(member).read())
    (result,), recipe = tmp_path.glob("*.safetensors"), read_recipe(tmp_path / "recipe.toml")
    with np.load(tmp_path / "outputs.npz") as arrays:
        stopped, finished, exact = (torch.from_numpy(arrays[n]) for n in ("stopped", "finished", "stopped_in_float64"))
    # These weights amplify float32's rounding to 2e-5, so only float64 shows that nothing was lost.
    y, mask, truth = (stored[name].double() for name in ("y", "mask", "truth"))
    assert relative_error(cf.load(result).double()(y, cf.CASSI(mask[0], bands=4), truth=truth), exact) < 1e-9

    momenta = {
        weight.removeprefix("network."): float(state.get("momentum", state.get("exp_avg")).flatten()[0])
        for weight, state in Run(tmp_path, recipe).state()["stepper"]["optimisers"].items()
    }
    assert momenta == json.loads((tmp_path / "momenta.json").read_text())

    monkeypatch.setattr(Samples, "__getitem__", lambda *_: Sample(stored["y"], stored["mask"], stored["truth"]))
    monkeypatch.setattr(torch, "randn_like", torch.ones_like)
    train(recipe, tmp_path)
    assert relative_error(output(result, stored, truth=stored["truth"]) - stopped, finished - stopped) < 1e-2
