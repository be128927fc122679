import copy
import json
import math
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import cassi_fast as cf
from cassi_fast.cli import main
from cassi_fast.models.interface import loss_of
from cassi_fast.training.step import Stepper
from cassi_fast.training.trainer import first_model, train
from tests.networks import Awkward, Brighter, Plain

from .conftest import BANDS, TINY, after_steps, assert_same_weights, torchrun

OWN = {"network": Awkward, "model": {}, "optimiser": "muon", "weight_decay": 0.1, "epoch_samples": 6}


def run(*arguments, status="0"):
    with pytest.raises(SystemExit, match=status):
        main([str(argument) for argument in arguments])


@pytest.fixture
def in_a_project(tmp_path, monkeypatch):
    (tmp_path / "my_project.py").write_text("from tests.networks import Awkward\nclass Mine(Awkward): pass\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    yield
    sys.modules.pop("my_project", None)


def test_a_network_in_the_current_folder_goes_through_the_commands(in_a_project, files, capsys):
    network, mask, scene = ("--network", "my_project:Mine"), ("--mask", "mask.npy"), files / "held-out" / "c.npy"
    np.save("mask.npy", np.random.default_rng(0).random((24, 28)) < 0.5)
    flags = "--model width=8 --step 1 --crop 16 --epochs 1 --epoch-samples 80 --learning-rate 1e-2 --out run"
    run("train", *network, *mask, "--data", files / "train", "--validation", scene, *flags.split())
    validation = float(capsys.readouterr().out.split("validation ")[1].split()[0])

    weights = "--weights", "run/model.safetensors"
    run("evaluate", scene, *mask, *weights, *network, "--format", "json")
    assert json.loads(capsys.readouterr().out)["mean"]["PSNR"] == pytest.approx(validation, abs=0.02)
    camera = cf.CASSI(np.load("mask.npy"), bands=BANDS, step=1)
    truth = torch.from_numpy(np.load(scene)).float().permute(2, 0, 1)
    assert validation > cf.metrics.psnr(cf.reconstruct(camera(truth), camera, weights=Awkward()), truth) + 2

    np.save("frame.npy", camera(truth))
    run("reconstruct", "frame.npy", *mask, *weights, *network, "--no-picture", "--out", "cube.npy")
    model = cf.load("run/model.safetensors", into=sys.modules["my_project"].Mine(width=8))
    torch.testing.assert_close(cf.io.read_cube("cube.npy").data, model(camera(truth[None]), camera)[0].detach().numpy())
    assert cf.evaluate(scene, mask="mask.npy", weights=model).mean["PSNR"] == pytest.approx(validation, abs=0.02)
    with pytest.raises(ValueError, match="made for 4 bands at offsets"):
        cf.Reconstructor(cf.CASSI(camera.mask, bands=BANDS, step=-1), weights=model)

    del sys.modules["my_project"]
    run("reconstruct", "frame.npy", *mask, *weights, "--out", "other.npy", status="1")
    assert "my_project:Mine; name that class with --network" in capsys.readouterr().err
    run("train", "--data", files / "train", *flags.split(), status="1")
    assert "my_project" not in sys.modules


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--network mst", "ldm-dun, tep-net"),
        ("--network my_project.py:Mine", "such as"),
        ("--network my_porject:Mine", "No module named 'my_porject'"),
        ("--network my_project:Yours", "subclass of torch.nn.Module, got None"),
        ("--network math:sqrt", "subclass of torch.nn.Module"),
        ("--network torch.nn:Flatten", "forward(y, camera), got Flatten"),
        ("--network torch.nn:Linear", "--model in_features=VALUE"),
        ("--network my_project:Mine --model depth=3", "(bands, width), got depth"),
        ("--model warm_start=3 --bands 4 --stages 1", "a warm start needs"),
    ],
)
def test_mistakes_end_in_one_line(in_a_project, files, capsys, flags, message):
    run("train", "--data", files / "train", "--crop", 16, "--out", "run", *flags.split(), status="1")
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_fault_in_the_network_keeps_its_traceback(in_a_project, files, monkeypatch):
    monkeypatch.setattr(Awkward, "forward", lambda self, y, camera: int("one"))
    with pytest.raises(ValueError, match="invalid literal"):
        run("train", "--network", "my_project:Mine", "--data", files / "train", "--crop", 16, "--out", "run")


def test_a_resumed_run_ends_with_the_same_weights_and_statistics(recipe, files, tmp_path, monkeypatch):
    chosen = recipe(**OWN, validation=files / "held-out")
    unbroken = train(chosen, tmp_path / "unbroken")
    after_steps(monkeypatch, 7, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train(chosen, tmp_path / "broken")
    assert_same_weights(train(chosen, tmp_path / "broken"), unbroken)
    assert_same_weights(train(recipe(**OWN), tmp_path / "not validated"), unbroken)

    start, end = first_model(chosen).state_dict(), cf.load(unbroken, into=Awkward).state_dict()
    assert {name for name in start if torch.equal(start[name], end[name])} == {"never.weight", "never.bias"}
    average = torch.load(tmp_path / "unbroken" / "state.pt")["stepper"]["average"]
    assert torch.equal(end["tied.weight"], average["mix.weight"])


def test_several_processes_replay_and_resume_exactly(recipe, tmp_path, monkeypatch):
    ours = recipe(
        network="tep-net", model={"stages": 1, "width": 16, "bands": BANDS}, optimiser="muon", epoch_samples=6
    )
    (tmp_path / "ours.toml").write_text(ours.to_toml())
    (tmp_path / "own.toml").write_text(recipe(**OWN, save_minutes=0).to_toml())
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    torchrun("-m", "tests.training.several_processes", str(tmp_path))
    for names in ("eager", "replayed"), ("unbroken", "resumed"):
        assert_same_weights(*(tmp_path / name / "model.safetensors" for name in names))
    start, end = first_model(recipe(**OWN)), cf.load(tmp_path / "resumed" / "model.safetensors", into=Awkward)
    assert torch.equal(start.never.weight, end.never.weight) and not torch.equal(start.seldom.weight, end.seldom.weight)


def test_fine_tuning_keeps_the_keywords_and_the_geometry(recipe, tmp_path):
    first = train(recipe(**OWN | {"model": {"width": 8, "step": 1}}), tmp_path / "first")
    tuned = cf.load(train(recipe(**OWN, start_from=first, learning_rate=1e-6), tmp_path / "tuned"), into=Awkward)
    torch.testing.assert_close(tuned.first.weight, cf.load(first, into=Awkward).first.weight, rtol=0, atol=1e-4)
    with pytest.raises(ValueError, match="agree with the checkpoint"):
        first_model(recipe(**OWN | {"model": {"step": 2}}, start_from=first))


def test_a_subclass_trains_through_both_phases(recipe, tmp_path):
    model = cf.load(train(recipe(network=Brighter, model=TINY | {"gain": 3}, epochs=1), tmp_path), into=Brighter)
    assert (model.gain, model.config.phase) == (3, 2)
    assert cf.load(tmp_path / "phase1.safetensors", into=Brighter).config.phase == 1


def test_a_skipped_step_leaves_the_batch_statistics_alone(recipe):
    camera, truth = cf.CASSI(torch.rand(2, 1, 8, 8), bands=BANDS), torch.rand(2, BANDS, 8, 8)
    stepper = Stepper(Awkward(), camera, recipe())
    stepper((camera(truth), camera.mask, truth), 1e-3)
    before = copy.deepcopy(stepper.model.state_dict())
    assert stepper((math.inf * camera(truth), camera.mask, truth), 1e-3).isnan()
    torch.testing.assert_close(stepper.model.state_dict(), before, rtol=0, atol=0)


def test_the_loss_is_the_models_own_in_either_form_or_else_charbonnier():
    camera, truth, model = cf.CASSI(torch.rand(8, 8), bands=BANDS), torch.rand(2, BANDS, 8, 8), Plain(BANDS)
    arguments = camera(truth), camera, truth
    error = model(camera(truth), camera) - truth
    torch.testing.assert_close(loss_of(model)(*arguments), torch.hypot(error, torch.tensor(1e-3)).mean())
    model.loss = lambda y, camera, truth: y.sum()
    assert loss_of(model)(*arguments) == camera(truth).sum()
    model.loss = lambda estimate: estimate
    with pytest.raises(TypeError, match=r"got loss\(estimate\)"):
        loss_of(model)
    model.loss = torch.nn.MSELoss()
    torch.testing.assert_close(loss_of(model)(*arguments), error.square().mean())
