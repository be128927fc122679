"""One optimisation step. On a GPU it replays as one CUDA graph, or as two around the exchange between processes."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributed, nn

from cassi_fast.models.interface import Loss, is_replayable, loss_of
from cassi_fast.ops import backends
from cassi_fast.ops.gpu import guard
from cassi_fast.ops.replay import Replay
from cassi_fast.physics.camera import CASSI
from cassi_fast.training.exchange import Exchange, take_from_first
from cassi_fast.training.recipe import Recipe
from cassi_fast.training.update import Update
from cassi_fast.training.varied import batches

Losses = Callable[..., Iterator[Tensor]]  # of the batches that make one step


def learning_rate(recipe: Recipe, step: int, epoch_steps: int, steps: int) -> float:
    """A linear warm-up over the first epoch (at most a tenth of the phase), the hold, and a cosine decay."""
    warm_up = min(epoch_steps, steps // 10)
    if step < warm_up:
        return recipe.learning_rate * (step + 1) / warm_up
    start = max(warm_up, int(recipe.hold * steps))
    return recipe.learning_rate * (1 + math.cos(math.pi * max(step - start, 0) / max(steps - start, 1))) / 2


class Stepper:
    """Trains one model in one phase. Without a ``camera``, each batch brings its own, and no step is like another."""

    def __init__(self, model: nn.Module, camera: CASSI | None, recipe: Recipe) -> None:
        self.model, self.steps, self._recipe = model.train(), 0, recipe
        if distributed.is_initialized():
            take_from_first([*model.parameters(), *model.buffers()])
        self._update = Update(model, recipe)
        losses: Losses = (
            functools.partial(batches.losses, model)  # type: ignore[arg-type]
            if camera is None
            else functools.partial(_losses, loss_of(model), camera, recipe.accumulate)
        )
        self._backward = functools.partial(_backward, losses, recipe, self._update)
        replayable = camera is not None and is_replayable(model)
        self._step, self._lacks_kernels = _whole_step(self._backward, self._update, replayable), replayable

    def __call__(self, sample: tuple[Tensor, ...], rate: float) -> Tensor:
        """Learns from ``accumulate`` batches of samples. Returns their loss, or NaN if the step was skipped."""
        self.steps += 1
        self._update.rate.fill_(rate)
        self._update.average_gain.fill_(1 - min(self._recipe.ema, (1 + self.steps) / (10 + self.steps)))
        sample = tuple(tensor.to(self._update.device, non_blocking=True) for tensor in sample)
        if self._lacks_kernels and backends.is_on_gpu(sample[0]):
            self._compile_kernels(sample)
        return self._step(*sample)

    def _compile_kernels(self, sample: tuple[Tensor, ...]) -> None:
        """Side by side, where the first step would wait for each in turn. The pass that finds them leaves no trace."""
        buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers()]
        with torch.random.fork_rng(devices=[sample[0].device] * sample[0].is_cuda):
            guard.prepare(lambda: self._backward(*sample))
        for buffer, before in buffers:
            buffer.copy_(before)
        self._lacks_kernels = False

    @contextmanager
    def averaged(self) -> Iterator[Any]:
        """The model, with its averaged weights until the block ends."""
        with self._update.averaged():
            yield self.model

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps, **self._update.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = state["steps"]
        self._update.load_state_dict(state)


def _losses(loss: Loss, camera: CASSI, count: int, *sample: Tensor) -> Iterator[Tensor]:
    for y, mask, truth in zip(*(tensor.chunk(count) for tensor in sample), strict=True):
        yield loss(y, camera.with_mask(mask), truth)


def _backward(losses_of: Losses, recipe: Recipe, update: Update, *sample: Tensor) -> Tensor:
    """Gives the weights their gradients, and returns the loss."""
    half = None if recipe.precision == "float32" else getattr(torch, recipe.precision)
    for weight in update.weights.values():
        weight.grad = None
    losses: list[Tensor] = []
    upcoming = losses_of(*sample)
    for _ in range(recipe.accumulate):
        with torch.autocast(update.device.type, half, enabled=half is not None, cache_enabled=False):
            loss = next(upcoming)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"the shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise ValueError(f"expected the loss as a tensor of one number, got {found}")
        losses.append(loss.detach().float())
        # 0 · loss turns a non-finite loss into NaN gradients, which every process gets to see.
        loss.backward(0 * losses[-1] + update.scale / recipe.accumulate)
    return torch.stack(losses).mean()


def _whole_step(backward: Callable[..., Tensor], update: Update, replayable: bool) -> Callable[..., Tensor]:
    weights = list(update.weights.values())

    def replayed(function: Callable[..., Any]) -> Callable[..., Any]:
        return Replay(function, updates=lambda: [*weights, *update.buffers().values()]) if replayable else function

    if not distributed.is_initialized():
        return replayed(lambda *sample: update(backward(*sample)))

    exchange = Exchange(weights, same_graph=replayable)
    before, after = replayed(lambda *sample: exchange.pack(backward(*sample))), replayed(update)

    def step(*sample: Tensor) -> Tensor:
        before(*sample)
        loss = exchange.average()
        take_from_first(update.buffers().values())  # only the first process's are saved
        return after(loss)

    return step
