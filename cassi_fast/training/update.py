"""The second half of a step: clipping, the optimisers and the average. It never asks the host anything."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from cassi_fast.training.muon import Muon, suits_muon
from cassi_fast.training.recipe import Recipe

FIRST_LOSS_SCALE, LOSS_SCALE_GROWTH = 2.0**16, 2 ** (1 / 2000)  # GradScaler's defaults
STATISTICS = ("running_mean", "running_var")  # averaged with the weights that they describe


def trained_weights(model: nn.Module) -> dict[str, Tensor]:
    """A tied weight is listed once."""
    weights: dict[str, Tensor] = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    if not weights:
        raise ValueError(f"expected a model with weights to train, got a {type(model).__name__} with none")
    for name, weight in weights.items():
        if nn.parameter.is_lazy(weight) or weight.dtype != torch.float32:
            found = "a lazy layer" if nn.parameter.is_lazy(weight) else weight.dtype
            raise ValueError(f"expected float32 weights that the constructor makes, got {found} for {name}")
    return weights


class Update:
    """Owns the optimisers and the averaged weights. The caller fills ``rate`` and ``average_gain`` before each call."""

    def __init__(self, model: nn.Module, recipe: Recipe) -> None:
        self.model, self._recipe = model, recipe
        self.weights = trained_weights(model)
        saved = model.state_dict().keys()
        self._last_buffers = {name: buffer.clone() for name, buffer in model.named_buffers() if name in saved}
        self._average = {name: tensor.detach().clone() for name, tensor in self._followed().items()}
        weights = list(self.weights.values())
        self.device = weights[0].device
        self.rate, self.average_gain, self._skip = (torch.zeros((), device=self.device) for _ in range(3))
        self.loss_scale = torch.tensor(FIRST_LOSS_SCALE, device=self.device)

        muon, decay = recipe.optimiser == "muon", recipe.weight_decay
        self._optimisers: list[Any] = []
        if others := [weight for weight in weights if not (muon and suits_muon(weight))]:
            on_gpu = self.device.type == "cuda"
            self._optimisers += [
                torch.optim.AdamW(others, self.rate, weight_decay=decay, fused=True, capturable=on_gpu)
            ]
        if len(others) < len(weights):
            self._optimisers += [Muon(filter(suits_muon, weights), self.rate, decay)]
        for optimiser in self._optimisers:
            optimiser.found_inf = self._skip

    @property
    def scale(self) -> Tensor | float:
        """What the gradients have to come multiplied by."""
        return self.loss_scale if self._recipe.precision == "float16" else 1.0

    def buffers(self) -> dict[str, Tensor]:
        """Those that are saved, such as batch statistics. A forward pass may have put new tensors in their place."""
        return {name: self.model.get_buffer(name) for name in self._last_buffers}

    @torch.no_grad()
    def __call__(self, loss: Tensor) -> Tensor:
        """Follows the weights' gradients. Returns ``loss``, or NaN if they are not finite and the step is skipped."""
        weights = list(self.weights.values())
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        norm = nn.utils.get_total_norm(gradients, foreach=True) / self.scale
        finite = norm.isfinite()
        self._skip.copy_(~finite)
        torch._foreach_mul_(gradients, (self._recipe.clip / (norm + 1e-6)).clamp(max=1) / self.scale)
        for optimiser in self._optimisers:
            optimiser.step()
        torch.autograd.graph.increment_version(weights)  # the fused Adam does not mark them as changed
        for buffer, last in zip(self.buffers().values(), self._last_buffers.values(), strict=True):
            buffer.copy_(torch.where(finite, buffer, last, out=last))
        averages = list(self._average.values())
        moves = torch._foreach_sub(list(self._followed().values()), averages)
        torch._foreach_mul_(moves, self.average_gain)
        torch._foreach_add_(averages, moves)
        if self._recipe.precision == "float16":
            self.loss_scale.mul_(torch.where(finite, LOSS_SCALE_GROWTH, 0.5))
        return torch.where(finite, loss, math.nan)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Gives the model its averaged weights for a while."""
        tensors = [tensor.detach() for tensor in self._followed().values()]
        present = [tensor.clone() for tensor in tensors]
        torch._foreach_copy_(tensors, list(self._average.values()))
        try:
            yield
        finally:
            torch._foreach_copy_(tensors, present)

    def state_dict(self) -> dict[str, Any]:
        """Everything is kept by name, so the order in which a model lists its weights does not matter."""
        states = {weight: state for optimiser in self._optimisers for weight, state in optimiser.state.items()}
        return {
            "weights": self.model.state_dict(),
            "average": self._average,
            "optimisers": {name: states[weight] for name, weight in self.weights.items() if weight in states},
            "loss_scale": self.loss_scale,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["weights"])
        self.loss_scale.copy_(state["loss_scale"])
        if changed := sorted(state["average"].keys() ^ self._average.keys()):
            raise ValueError(f"expected to train the same weights as before the run stopped, got another {changed[0]}")
        for kept, saved in (self._average, state["average"]), (self._last_buffers, state["weights"]):
            for name, tensor in kept.items():
                tensor.copy_(saved[name])
        states = {self.weights[name]: saved for name, saved in state["optimisers"].items()}
        for optimiser in self._optimisers:
            listed = (weight for group in optimiser.param_groups for weight in group["params"])
            by_place = {place: states[weight] for place, weight in enumerate(listed) if weight in states}
            optimiser.load_state_dict(optimiser.state_dict() | {"state": by_place})
            for group in optimiser.param_groups:
                group["lr"] = self.rate  # loading made a copy

    def _followed(self) -> dict[str, Tensor]:
        return self.weights | {name: buffer for name, buffer in self.buffers().items() if name.endswith(STATISTICS)}
