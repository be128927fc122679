import errno
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import cassi_fast as cf
from benchmarks.reference import Reference
from cassi_fast.cli import main
from cassi_fast.training.recipe import read_recipe
from cassi_fast.training.run import Run
from cassi_fast.training.trainer import first_model, train

from .conftest import BANDS, TINY, after_steps, assert_same_weights, torchrun

TEP_NET = {"network": "tep-net", "model": {"stages": 1, "blocks": 1, "width": 16, "bands": BANDS}}


def command(recipe, folder):
    (folder / "given.toml").write_text(recipe.to_toml())
    return ["-m", "cassi_fast.cli", "train", str(folder / "given.toml"), "--out", str(folder / "run")]


def test_the_command_trains_both_phases_and_keeps_its_recipe(files, tmp_path, capsys):
    sources = ["--data", files / "train", "--validation", files / "held-out", "--mask", files / "mask.npy"]
    flags = "--stages 1 --bands 4 --model width=8 --crop 16,20 --epochs 2 --first-phase-epochs 2 --epoch-samples 6"
    with pytest.raises(SystemExit, match="0"):
        main(["train", *map(str, sources), *flags.split(), "--learning-rate", "3e-3", "--out", str(tmp_path)])
    assert "phase 2, epoch 2/2" in capsys.readouterr().out
    saved = read_recipe(tmp_path / "recipe.toml")
    assert (saved.crop, saved.learning_rate, saved.model) == ((16, 20), 3e-3, {"stages": 1, "bands": 4, "width": 8})

    first, second = cf.load(tmp_path / "phase1.safetensors"), cf.load(tmp_path / "model.safetensors")
    assert (first.config.phase, second.config.phase) == (1, 2)
    torch.testing.assert_close(first.truth_encoder.state_dict(), second.truth_encoder.state_dict(), rtol=0, atol=0)
    for phase in ("phase 1", "phase 2"):
        board = EventAccumulator(str(tmp_path / "tensorboard" / phase)).Reload()
        losses = [event.value for event in board.Scalars("training/loss")]
        assert losses[-1] < losses[0]
        assert [event.step for event in board.Scalars("validation/psnr")] == [6, 12]
        assert board.Images("result and truth/1")[0].width == 2 * 22
    assert not (tmp_path / ".scenes").exists()


@pytest.mark.parametrize(
    "settings", [{}, TEP_NET, {"optimiser": "muon", **TEP_NET}], ids=["ldm-dun", "tep-net", "muon"]
)
def test_training_improves_a_held_out_scene(recipe, files, tmp_path, settings):
    chosen = recipe(epochs=1, epoch_samples=60, learning_rate=5e-3, **settings)
    truth = torch.from_numpy(np.load(files / "held-out" / "c.npy")).float().permute(2, 0, 1)
    camera = cf.CASSI(torch.rand(24, 28), bands=BANDS)
    before, after = (
        cf.metrics.psnr(cf.reconstruct(camera(truth), camera, weights=weights), truth)
        for weights in (first_model(chosen), train(chosen, tmp_path))
    )
    assert after > before + 2


@pytest.mark.parametrize("steps", [1, 2, 3], ids=["in phase 1", "between the phases", "in phase 2"])
def test_a_run_resumed_after_ctrl_c_ends_with_the_same_weights(recipe, tmp_path, monkeypatch, steps):
    chosen = recipe(model=TINY | {"diffusion_training": "separate"}, optimiser="muon", noisy=0.5, epochs=1)
    unbroken = train(chosen, tmp_path / "unbroken")
    after_steps(monkeypatch, steps, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train(chosen, tmp_path / "broken")
    assert_same_weights(train(chosen, tmp_path / "broken"), unbroken)


@pytest.mark.parametrize("scale", [900.5, 0.2])
def test_a_mask_in_other_units_trains_the_model_that_reconstruct_expects(recipe, files, tmp_path, scale):
    mask = np.load(files / "mask.npy")
    mask /= mask.max()
    results = []
    for factor in (1, scale):
        np.save(tmp_path / "mask.npy", factor * mask)
        results.append(cf.load(train(recipe(masks=tmp_path / "mask.npy", **TEP_NET), tmp_path / str(factor))))
    torch.testing.assert_close(*(model.state_dict() for model in results), rtol=0, atol=1e-5)


def test_a_run_resumed_after_being_killed_ends_with_the_same_weights(recipe, tmp_path):
    chosen = recipe(epochs=1, epoch_samples=40, save_minutes=0, **TEP_NET)
    with subprocess.Popen([sys.executable, *command(chosen, tmp_path)]) as process:
        while not (tmp_path / "run" / "model.safetensors").exists() and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert_same_weights(train(chosen, tmp_path / "run"), train(chosen, tmp_path / "unbroken"))
    assert not list((tmp_path / "run").glob(".partial-*"))


def test_sigterm_to_the_whole_job_saves_the_run_although_it_reaches_the_loaders(recipe, tmp_path):
    arguments = [sys.executable, "-u", *command(recipe(epochs=10**5, workers=1, **TEP_NET), tmp_path)]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, process_group=0) as process:
        next(line for line in process.stdout if b"epoch 1/" in line)
        os.killpg(process.pid, signal.SIGTERM)
        assert b"the same command resumes" in process.communicate()[0]
    assert (tmp_path / "run" / "state.pt").exists()


def test_a_full_disk_leaves_the_last_checkpoint_intact(recipe, tmp_path, monkeypatch):
    def write_half(path, contents):
        with path.open("wb") as file:
            file.write(contents[: len(contents) // 2])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    chosen = recipe(save_minutes=0, **TEP_NET)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        after_steps(patch, 3, lambda: patch.setattr(Path, "write_bytes", write_half))
        train(chosen, tmp_path / "run")
    assert Run(tmp_path / "run", chosen).state()["stepper"]["steps"] == 2
    assert_same_weights(train(chosen, tmp_path / "run"), train(chosen, tmp_path / "unbroken"))


def test_a_failed_first_checkpoint_leaves_nothing_in_the_way(recipe, tmp_path, monkeypatch):
    def fail(path, contents):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"state\.pt: No space"):
        patch.setattr(Path, "write_bytes", fail)
        train(recipe(**TEP_NET), tmp_path)
    assert train(recipe(save_minutes=1, **TEP_NET), tmp_path).exists()


def test_a_run_resumes_only_on_what_it_has_trained_on(recipe, files, tmp_path):
    copy = shutil.copytree(files, tmp_path / "files")
    settings = {"data": copy / "train", "masks": copy / "mask.npy", **TEP_NET}
    train(recipe(epochs=1, **settings), tmp_path / "run")
    for change, message in (
        (lambda: (copy / "train/b.npy").unlink(), "b.npy is gone"),
        (lambda: np.save(copy / "train/a.npy", np.load(files / "train/b.npy")), "a.npy gives other values"),
        (lambda: np.save(copy / "mask.npy", np.load(files / "mask.npy")[::-1]), "mask.npy gives other values"),
        (lambda: shutil.copy(files / "held-out/c.npy", copy / "train"), "c.npy is new"),
    ):
        change()
        with pytest.raises(ValueError, match=message):
            train(recipe(**settings), tmp_path / "run")
        shutil.rmtree(copy)
        shutil.copytree(files, copy, copy_function=shutil.copy)  # with new times, which do not count
    with pytest.raises(ValueError, match="gives other values"):
        train(recipe(peak=2, **settings), tmp_path / "run")
    train(recipe(**settings), tmp_path / "run")


def test_phase_one_cannot_be_made_longer_once_it_is_over(recipe, tmp_path):
    train(recipe(model=TINY, epochs=1), tmp_path)
    with pytest.raises(ValueError, match="first_phase_epochs has to stay 1, got 5"):
        train(recipe(model=TINY, epochs=1, first_phase_epochs=5), tmp_path)


def test_two_processes_match_one_with_twice_the_batch(recipe, tmp_path, capfd):
    settings = {"accumulate": 2, "epoch_samples": 16, "epochs": 1, "learning_rate": 1e-3}
    torchrun(*command(recipe(**settings), tmp_path))
    single = recipe(batch_size=2, **settings)
    start, one, two = (
        torch.nn.utils.parameters_to_vector(model.denoisers.parameters())
        for model in (
            first_model(single),
            cf.load(train(single, tmp_path / "one")),
            cf.load(tmp_path / "run/model.safetensors"),
        )
    )
    assert (one - two).norm() < 1e-3 * (one - start).norm()
    of_two, of_one = map(float, re.findall(r"loss (\d\.\d+)", capfd.readouterr().out))
    assert of_two == pytest.approx(of_one, abs=2e-5)


def test_loader_processes_do_not_change_the_result(recipe, tmp_path):
    assert_same_weights(*(train(recipe(workers=count, **TEP_NET), tmp_path / str(count)) for count in (0, 1)))


@pytest.mark.parametrize("source", ["ours", "published"])
def test_fine_tuning_starts_from_the_checkpoint(recipe, tmp_path, source):
    path = tmp_path / ("start.safetensors" if source == "ours" else "start.pth")
    if source == "ours":
        cf.save(cf.LDMDUN(**TINY), path)
    else:
        torch.save(Reference("real3", bands=BANDS).checkpoint(), path)
    chosen = recipe(start_from=path, model={}, epochs=1, learning_rate=1e-5)
    start, tuned = cf.load(path), cf.load(train(chosen, tmp_path / "run"))
    assert tuned.config == start.config
    moves = [(a - b).abs().max() for a, b in zip(start.parameters(), tuned.parameters(), strict=True)]
    assert 0 < max(moves) < 3e-5


def test_fine_tuning_refuses_settings_that_the_checkpoint_does_not_have(recipe, tmp_path):
    path = tmp_path / "start.safetensors"
    cf.save(cf.LDMDUN(**TINY), path)
    assert first_model(recipe(start_from=path, model=TINY | {"step": 2})).config == cf.load(path).config
    with pytest.raises(ValueError, match="agree with the checkpoint"):
        first_model(recipe(start_from=path, model={"width": 16}))


def test_a_folder_with_other_work_is_left_alone(recipe, tmp_path):
    result = train(recipe(**TEP_NET), tmp_path)
    contents = result.read_bytes()
    with pytest.raises(ValueError, match=r"holds a run with learning_rate = 0\.0004, got 0\.1"):
        train(recipe(learning_rate=0.1, **TEP_NET), tmp_path)
    with pytest.raises(ValueError, match="to stay 1 when resuming, got 2"):
        train(recipe(batch_size=2, **TEP_NET), tmp_path)
    with Run(tmp_path, recipe(**TEP_NET)).claimed(True), pytest.raises(OSError, match="another run is training"):
        train(recipe(**TEP_NET), tmp_path)
    (tmp_path / "state.pt").unlink()
    with pytest.raises(FileExistsError, match="no run to resume"):
        train(recipe(**TEP_NET), tmp_path)
    assert result.read_bytes() == contents


def test_a_finished_run_can_be_made_longer(recipe, tmp_path):
    for epochs in (1, 3):
        train(recipe(epochs=epochs, **TEP_NET), tmp_path)
    assert read_recipe(tmp_path / "recipe.toml").epochs == 3
    assert Run(tmp_path, recipe(**TEP_NET)).state()["stepper"]["steps"] == 6


@pytest.mark.parametrize("samples", [3, 1000])
def test_a_run_without_finite_losses_fails(recipe, tmp_path, monkeypatch, samples):
    monkeypatch.setattr(cf.TEPNet, "loss", lambda self, y, camera, truth: math.nan * self(y, camera).sum())
    with pytest.raises(ValueError, match="expected a finite loss"):
        train(recipe(epoch_samples=samples, **TEP_NET), tmp_path)
