"""Trains a model through all its phases, from the start or from where an earlier run stopped."""

import math
import os
import time
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from cassi_fast import metrics
from cassi_fast.models import checkpoints
from cassi_fast.models.description import Description
from cassi_fast.models.interface import config_of, cubes_from, evaluating, phase_of
from cassi_fast.training.data import Data
from cassi_fast.training.models import first_model, resumed_model, seed_generators
from cassi_fast.training.monitor import Monitor
from cassi_fast.training.processes import Processes, joined, outlive_stop_requests, stop_requests
from cassi_fast.training.recipe import Recipe
from cassi_fast.training.run import Run
from cassi_fast.training.step import Stepper, learning_rate

MOST_WORKERS = 8
PHASE_SAMPLES = 2**40  # each phase draws from its own stretch of the series


def train(recipe: Recipe, out: str | os.PathLike[str]) -> Path:
    """Follow ``recipe`` in the folder ``out``, resuming the run in it if there is one. Returns the model's file."""
    with joined(recipe.device) as processes:
        run = Run(Path(out), recipe)
        state = run.state()
        model = resumed_model(recipe, state) if state else first_model(recipe)
        config = config_of(model)
        assert config is not None
        with run.claimed(processes.is_first):
            with processes.first_goes_first():
                data = Data(recipe, config, run.scenes)
            if state:
                run.check_resumable(state, data.digests, phase_of(model))
            if phase_of(model) == 1:
                model, state = _through_phase_one(Phase(model, data, run, processes, state)), None
            Phase(model, data, run, processes, state).train()
            processes.wait()
            if processes.is_first:
                run.tidy()
    return run.result(2)


def _through_phase_one(phase: "Phase") -> nn.Module:
    if phase.epochs:
        phase.train()
    seed_generators(phase.recipe.seed + 1)
    with phase.stepper.averaged() as model:
        return model.start_phase_two()


class Phase:
    """One schedule of the learning rate, for one model."""

    def __init__(
        self, model: nn.Module, data: Data, run: Run, processes: Processes, state: dict[str, Any] | None
    ) -> None:
        self.model, self.data, self.run, self.processes = model.to(processes.device), data, run, processes
        self.recipe = recipe = run.recipe
        self.number = phase_of(model) or 2  # a model with one phase has only the last
        self.step_samples = recipe.batch_size * recipe.accumulate * processes.count
        self.epoch_steps = math.ceil(recipe.epoch_samples / self.step_samples)
        self.epochs = recipe.first_phase_epochs if self.number == 1 else recipe.epochs
        self.stepper = Stepper(model, data.camera, recipe)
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
        title = f"phase {self.number}" if phase_of(self.model) else "training"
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
            collate_fn=self.data.samples.collate,
            num_workers=workers,
            pin_memory=on_gpu,
            worker_init_fn=outlive_stop_requests,
        )
        return (batch for batch in loader)

    def _seed_step(self) -> None:
        """A step's random numbers depend on its place in the run alone, so a resumed run draws the same."""
        place = (self.recipe.seed, self.number, self.stepper.steps, self.processes.rank)
        seed_generators(int(np.random.SeedSequence(place).generate_state(1)[0]), self.processes.device)

    @torch.no_grad()
    def _validate(self, monitor: Monitor) -> float | None:
        if not self.recipe.validation or not self.processes.is_first:
            return None
        device, scores = self.processes.device, []
        with self.stepper.averaged() as model, evaluating(model):
            for index, (camera, truth) in enumerate(self.data.validation_cases()):
                camera, truth = camera.to(device), truth.to(device)
                result = cubes_from(model, camera(truth), camera, **({"truth": truth} if self.number == 1 else {}))
                scores.append(float(metrics.psnr(result, truth).mean()))
                monitor.picture(index, result[0], truth[0], self.data.wavelengths)
        return float(np.mean(scores))

    def _save(self) -> None:
        if self.processes.is_first:
            state = {"model": Description.of(self.model).header(), "step_samples": self.step_samples}
            self.run.save_state(state | {"stepper": self.stepper.state_dict(), "inputs": self.data.digests})
            with self.stepper.averaged() as model:
                checkpoints.save(model, self.run.result(self.number))
