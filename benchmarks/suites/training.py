"""A step of ``cassi-fast train``, with its loading, averaging and logging, against the bare step on a fixed batch."""

import contextlib
import functools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

import cassi_fast as cf
from benchmarks.suites import Cases
from benchmarks.suites.network import BANDS, training_step
from benchmarks.timing import OURS, Comparison, compare
from cassi_fast.ops.replay import Replay
from cassi_fast.training.data import Data
from cassi_fast.training.processes import joined
from cassi_fast.training.recipe import read_recipe
from cassi_fast.training.run import Run
from cassi_fast.training.trainer import Phase
from tests.tools import scene

BARE, WITHIN_A_TENTH = "bare step", 1 / 1.1


def measure(name: str, *, batch: int, size: int, device: torch.device, **settings: Any) -> Comparison:
    camera, y, truth, noise = scene(batch, size, size, device)
    bare, model = cf.LDMDUN().to(device), cf.LDMDUN()
    step = training_step(bare, lambda: bare.loss(y, camera, truth, noise=noise))
    with tempfile.TemporaryDirectory() as place, joined(str(device)) as processes:
        folder, random = Path(place), np.random.default_rng(0)
        np.save(folder / "cube.npy", random.random((1024, 1024, BANDS), np.float32))
        np.save(folder / "mask.npy", random.random((660, 660)))
        recipe = read_recipe(
            data=folder / "cube.npy", masks=folder / "mask.npy", crop=size, batch_size=batch, **settings
        )
        run = Run(folder / "run", recipe)
        phase = Phase(model, Data(recipe, model.config, run.scenes), run, processes, None)
        with contextlib.closing(phase.steps()) as steps:
            # They learn from different samples, so there is no result to compare.
            replayed = Replay(lambda _: step())
            runs = {OURS: lambda: next(steps), BARE: lambda: replayed(y)}
            rounds = 50 if device.type == "cuda" else 8
            return compare(name, runs, targets={BARE: WITHIN_A_TENTH}, tolerance=None, min_rounds=rounds)


def cases(device: torch.device, compiled: bool) -> Cases:
    case = functools.partial(measure, device=device)
    return {
        "trainer, published recipe, 1 × 256 × 256": functools.partial(case, batch=1, size=256),
        "trainer, shot noise, 4 × 96 × 96": functools.partial(case, batch=4, size=96, noisy=1),
        "trainer, made-up scenes, 1 × 128 × 128": functools.partial(
            case, batch=1, size=128, synthetic=0.5, recoloured=0.5
        ),
    }
