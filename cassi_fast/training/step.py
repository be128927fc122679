"""One optimisation step. It never asks the host anything, so on a GPU it replays as one CUDA graph."""

import contextlib
import math
from typing import Any

import torch
from torch import Tensor, distributed, nn

from cassi_fast.models.ldm_dun import LDMDUN
from cassi_fast.ops.replay import Replay
from cassi_fast.physics.camera import CASSI
from cassi_fast.training.muon import Muon, suits_muon
from cassi_fast.training.recipe import Recipe

FIRST_LOSS_SCALE, LOSS_SCALE_GROWTH = 2.0**16, 2 ** (1 / 2000)  # GradScaler's defaults


def learning_rate(recipe: Recipe, step: int, epoch_steps: int, steps: int) -> float:
    """A linear warm-up over the first epoch (at most a tenth of the phase), the hold, and a cosine decay."""
    warm_up = min(epoch_steps, steps // 10)
    if step < warm_up:
        return recipe.learning_rate * (step + 1) / warm_up
    start = max(warm_up, int(recipe.hold * steps))
    return recipe.learning_rate * (1 + math.cos(math.pi * max(step - start, 0) / max(steps - start, 1))) / 2


class Objective(nn.Module):
    """A model's loss as ``forward``, the only method whose gradients DistributedDataParallel synchronises."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, y: Tensor, camera: CASSI, truth: Tensor, noise: Tensor) -> Tensor:
        if isinstance(self.model, LDMDUN):
            return self.model.loss(y, camera, truth, noise=noise)
        return self.model.loss(y, camera, truth)


class Stepper:
    """Owns the optimisers and the averaged weights of one model in one phase."""

    def __init__(self, model: nn.Module, camera: CASSI, recipe: Recipe) -> None:
        self.model, self.steps = model.train(), 0
        self._camera, self._recipe = camera, recipe
        self._weights: dict[str, Tensor] = {
            name: weight for name, weight in model.named_parameters() if weight.requires_grad
        }
        self._average = {name: weight.detach().clone() for name, weight in self._weights.items()}
        weights = list(self._weights.values())
        self.device = weights[0].device
        self._rate, self._average_gain, self._skip = (torch.zeros((), device=self.device) for _ in range(3))
        self._loss_scale = torch.tensor(FIRST_LOSS_SCALE, device=self.device)

        muon = recipe.optimiser == "muon"
        others = [weight for weight in weights if not (muon and suits_muon(weight))]
        on_gpu, decay = self.device.type == "cuda", recipe.weight_decay
        self._optimisers: list[Any] = [
            torch.optim.AdamW(others, self._rate, weight_decay=decay, fused=True, capturable=on_gpu)
        ]
        if len(others) < len(weights):
            self._optimisers.append(Muon(filter(suits_muon, weights), self._rate, decay))
        for optimiser in self._optimisers:
            optimiser.found_inf = self._skip

        self._objective: Any = Objective(model)
        self._run: Any = Replay(self._step, updates=lambda: weights)
        if distributed.is_initialized():
            self._objective = nn.parallel.DistributedDataParallel(self._objective, find_unused_parameters=True)
            self._run = self._step

    def __call__(self, sample: tuple[Tensor, ...], rate: float) -> Tensor:
        """Learns from ``accumulate`` batches of samples. Returns their loss, or NaN if the step was skipped."""
        self.steps += 1
        self._rate.fill_(rate)
        self._average_gain.fill_(1 - min(self._recipe.ema, (1 + self.steps) / (10 + self.steps)))
        return self._run(*(tensor.to(self.device, non_blocking=True) for tensor in sample))

    def _step(self, *sample: Tensor) -> Tensor:
        recipe, weights = self._recipe, list(self._weights.values())
        scale = self._loss_scale if recipe.precision == "float16" else 1.0
        for weight in weights:
            weight.grad = None
        losses: list[Tensor] = []
        for y, mask, truth, noise in zip(*(tensor.chunk(recipe.accumulate) for tensor in sample), strict=True):
            with self._synchronising(len(losses) + 1 == recipe.accumulate):
                with torch.autocast(self.device.type, **self._precision()):
                    loss = self._objective(y, self._camera.with_mask(mask), truth, noise)
                # 0 · loss turns a non-finite loss into NaN gradients, which every process gets to see.
                loss.backward(0 * loss.detach() + scale / recipe.accumulate)
            losses.append(loss.detach())

        with torch.no_grad():
            gradients = [weight.grad for weight in weights if weight.grad is not None]
            norm = nn.utils.get_total_norm(gradients, foreach=True) / scale
            finite = norm.isfinite()
            self._skip.copy_(~finite)
            torch._foreach_mul_(gradients, (recipe.clip / (norm + 1e-6)).clamp(max=1) / scale)
            for optimiser in self._optimisers:
                optimiser.step()
            torch.autograd.graph.increment_version(weights)  # the fused Adam does not mark them as changed
            averages = list(self._average.values())
            moves = torch._foreach_sub(weights, averages)
            torch._foreach_mul_(moves, self._average_gain)
            torch._foreach_add_(averages, moves)
            if recipe.precision == "float16":
                self._loss_scale.mul_(torch.where(finite, LOSS_SCALE_GROWTH, 0.5))
            return torch.where(finite, torch.stack(losses).mean(), math.nan)

    def _precision(self) -> dict[str, Any]:
        name = self._recipe.precision
        return {"enabled": False} if name == "float32" else {"dtype": getattr(torch, name), "cache_enabled": False}

    def _synchronising(self, wanted: bool) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if wanted or not distributed.is_initialized() else self._objective.no_sync()

    def averaged_weights(self) -> dict[str, Tensor]:
        return self.model.state_dict() | self._average

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "weights": self.model.state_dict(),
            "average": self._average,
            "optimisers": [optimiser.state_dict()["state"] for optimiser in self._optimisers],
            "loss_scale": self._loss_scale,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = state["steps"]
        self.model.load_state_dict(state["weights"])
        self._loss_scale.copy_(state["loss_scale"])
        for name, average in self._average.items():
            average.copy_(state["average"][name])
        for optimiser, saved in zip(self._optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(optimiser.state_dict() | {"state": saved})
            for group in optimiser.param_groups:
                group["lr"] = self._rate  # loading made a copy
