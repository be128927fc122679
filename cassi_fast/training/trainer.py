"""Trains a model through all its phases, from the start or from where an earlier run stopped."""

import math
import os
import time
from collections.abc import Generator
from contextlib import closing
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from cassi_fast import metrics
from cassi_fast.models import checkpoints
from cassi_fast.models.checkpoints import Model, phase_of
from cassi_fast.models.config import ModelConfig
from cassi_fast.models.ldm_dun import LDMDUN, LDMDUNConfig
from cassi_fast.models.tep_net import TEPNetConfig
from cassi_fast.training.data import Data
from cassi_fast.training.monitor import Monitor
from cassi_fast.training.processes import Processes, joined, outlive_stop_requests, stop_requests
from cassi_fast.training.recipe import Recipe
from cassi_fast.training.run import Run
from cassi_fast.training.scenes import list_cubes, natural_wavelengths
from cassi_fast.training.step import Stepper, learning_rate

MOST_WORKERS = 8
PHASE_SAMPLES = 2**40  # each phase draws from its own stretch of the series


def train(recipe: Recipe, out: str | os.PathLike[str]) -> Path:
    """Follow ``recipe`` in the folder ``out``, resuming the run in it if there is one. Returns the model's file."""
    with joined(recipe.device) as processes:
        run = Run(Path(out), recipe)
        state = run.state()
        if state:
            model = checkpoints.assemble(state["network"], state["config"], state["stepper"]["weights"])
        else:
            model = first_model(recipe)
        with run.claimed(processes.is_first):
            with processes.first_goes_first():
                data = Data(recipe, model.config, run.scenes)
            if isinstance(model, LDMDUN) and phase_of(model) == 1:
                if recipe.first_phase_epochs:
                    first = Phase(model, data, run, processes, state)
                    first.train()
                    model.load_state_dict(first.stepper.averaged_weights())
                torch.manual_seed(recipe.seed + 1)
                model, state = model.start_phase_two(), None
            Phase(model, data, run, processes, state).train()
            processes.wait()
            if processes.is_first:
                run.tidy()
    return run.result(2)


def first_model(recipe: Recipe) -> Model:
    if recipe.start_from:
        return _checkpoint_with(recipe.start_from, recipe.model)
    network, settings = checkpoints.NETWORKS[recipe.network], dict(recipe.model)
    _check_settings(settings, LDMDUNConfig if network is LDMDUN else TEPNetConfig)
    if network is LDMDUN and settings.get("prior") != "none":
        settings.setdefault("phase", 1)
    config = network(**settings).config
    if config.wavelengths is None and recipe.data:
        settings["wavelengths"] = natural_wavelengths(list_cubes(recipe.data)[0], config.bands)
    torch.manual_seed(recipe.seed)
    return network(**settings)


def _checkpoint_with(path: Path, settings: dict[str, Any]) -> Model:
    model = checkpoints.load(path, settings.get("stages"))
    _check_settings(settings, type(model.config))
    kept = asdict(model.config) | ({"offsets": None} if "step" in settings else {})
    if model.config.create(**kept | settings) != model.config:
        raise ValueError(f"expected model settings that agree with the checkpoint's {model.config}, got {settings}")
    return model


def _check_settings(settings: dict[str, Any], config: type[ModelConfig]) -> None:
    kinds = {field.name: field.type for field in fields(config)} | {"step": float}
    for name, value in settings.items():
        if name not in kinds:
            raise ValueError(f"expected model settings among {', '.join(kinds)}, got {name}")
        if (kind := kinds[name]) in (int, bool) and type(value) is not kind:
            raise ValueError(f"expected {name} to be {'an integer' if kind is int else 'true or false'}, got {value!r}")


class Phase:
    """One schedule of the learning rate, for one model."""

    def __init__(self, model: Model, data: Data, run: Run, processes: Processes, state: dict[str, Any] | None) -> None:
        self.model, self.data, self.run, self.processes = model.to(processes.device), data, run, processes
        self.recipe = recipe = run.recipe
        self.number = phase_of(model)
        self.step_samples = recipe.batch_size * recipe.accumulate * processes.count
        self.epoch_steps = math.ceil(recipe.epoch_samples / self.step_samples)
        self.epochs = recipe.first_phase_epochs if self.number == 1 else recipe.epochs
        self.stepper = Stepper(model, data.samples.camera, recipe)
        if state:
            if state["step_samples"] != self.step_samples:
                raise ValueError(
                    f"expected batch size × accumulate × processes to stay {state['step_samples']} when resuming, "
                    f"got {self.step_samples}"
                )
            self.stepper.load_state_dict(state["stepper"])

    def train(self) -> None:
        for _ in self.steps():
            pass

    def steps(self) -> Generator[Tensor, None, None]:
        """Takes the remaining steps, with all that goes with them, and yields each one's loss."""
        recipe, stepper, steps = self.recipe, self.stepper, self.epochs * self.epoch_steps
        title = f"phase {self.number}" if hasattr(self.model, "truth_encoder") else "training"
        board = self.run.folder / "tensorboard" / title if self.processes.is_first else None
        batches, saved = self._batches(range(stepper.steps, steps)), time.monotonic()
        with closing(batches), Monitor(title, board, stepper.steps, steps) as monitor, stop_requests() as stop:
            for batch in batches:
                self._seed_step()
                rate = learning_rate(recipe, stepper.steps, self.epoch_steps, steps)
                loss = stepper(batch, rate)
                monitor.step(stepper.steps, loss, rate)
                if stepper.steps % self.epoch_steps == 0:
                    monitor.epoch(stepper.steps // self.epoch_steps, self.epochs, self._validate(monitor))
                if stop.is_set():
                    self._save()
                    raise KeyboardInterrupt
                if time.monotonic() - saved >= 60 * recipe.save_minutes:
                    self._save()
                    saved = time.monotonic()
                yield loss
            self._save()

    def _batches(self, steps: range) -> Generator[tuple[Tensor, ...], None, None]:
        """Starts the loader's workers at once, before the monitor has threads. Closing the result ends them."""
        processes, workers = self.processes, self.recipe.workers
        on_gpu, share = processes.device.type == "cuda", self.step_samples // processes.count
        if workers is None:
            workers = min(MOST_WORKERS, (os.cpu_count() or 1) // max(torch.cuda.device_count(), 1)) if on_gpu else 0
        starts = (self.number * PHASE_SAMPLES + step * self.step_samples + processes.rank * share for step in steps)
        indices = (range(start, start + share) for start in starts)
        loader = DataLoader(
            self.data.samples,
            batch_sampler=indices,  # type: ignore[arg-type]
            num_workers=workers,
            pin_memory=on_gpu,
            worker_init_fn=outlive_stop_requests,
        )
        return (batch for batch in loader)

    def _seed_step(self) -> None:
        """For the random numbers that a loss draws by itself."""
        place = (self.recipe.seed, self.number, self.stepper.steps, self.processes.rank)
        seed, device = int(np.random.SeedSequence(place).generate_state(1)[0]), self.processes.device
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        generator.manual_seed(seed)

    def _averaged_model(self) -> Model:
        network, config = checkpoints.network_name(self.model), asdict(self.model.config)
        return checkpoints.assemble(network, config, self.stepper.averaged_weights())

    @torch.no_grad()
    def _validate(self, monitor: Monitor) -> float | None:
        if not self.recipe.validation or not self.processes.is_first:
            return None
        device, scores = self.processes.device, []
        model = self._averaged_model().to(device).eval()
        for index, (camera, truth) in enumerate(self.data.validation_cases()):
            camera, truth = camera.to(device), truth.to(device)
            result = model(camera(truth), camera, **({"truth": truth} if self.number == 1 else {}))
            scores.append(float(metrics.psnr(result, truth).mean()))
            monitor.picture(index, result[0], truth[0], model.config.wavelengths)
        return float(np.mean(scores))

    def _save(self) -> None:
        if self.processes.is_first:
            model = {"network": checkpoints.network_name(self.model), "config": asdict(self.model.config)}
            self.run.save_state(model | {"step_samples": self.step_samples, "stepper": self.stepper.state_dict()})
            checkpoints.save(self._averaged_model(), self.run.result(self.number))
