"""Keeps one sample's gradient from drowning the others'.

Where AnyCam fails on a crop, its stages amplify every change. That crop's gradient is then up to a thousand times the
usual size and points nowhere, and clipping the batch's sum would keep little else. So each sample's is limited on its
way back, at every denoiser.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from cassi_fast.models.anycam import AnyCam
from cassi_fast.models.anycam.belief import Doubts

STEEPEST = 4.0  # of the loss in a denoiser's results, in units of their doubt; about the median
Results = tuple[Tensor, Doubts, Tensor]


def steadied(model: AnyCam, loss_of: Callable[[], Tensor]) -> Tensor:
    """The loss, whose backward pass is limited."""
    weights: list[Tensor] = []  # the gradient that the loss is given, which float16 scales up

    def limit(denoiser: nn.Module, given: Any, results: Results) -> Results:
        mean, (sizes, directions, energy), memory = results
        energy, memory, sizes, mean, *others = _Limited.apply(weights, energy, memory, sizes, mean, *directions)
        return mean, Doubts(sizes, tuple(others), energy), memory

    hooks = [denoiser.register_forward_hook(limit) for denoiser in model.denoisers]
    try:
        loss = loss_of()
    finally:
        for hook in hooks:
            hook.remove()
    loss.register_hook(weights.append)
    return loss


class _Limited(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: list[Tensor], *images: Tensor) -> tuple[Tensor, ...]:
        ctx.weights = weights
        ctx.save_for_backward(images[2])
        return images

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (sizes,), (of_sizes, *of_components) = ctx.saved_tensors, gradients[2:]
        samples, _, height, width = sizes.shape
        doubt = sizes.mean(1, keepdim=True)
        slopes = [of_sizes * sizes, *(gradient[:, :2] * doubt for gradient in of_components)]
        steepness = (
            torch.cat(slopes, 1).div_(ctx.weights[-1] / samples).flatten(1).norm(dim=1) * (height * width) ** 0.5
        )
        kept = (STEEPEST / steepness).clamp_max(1).view(-1, 1, 1, 1)
        return None, *(gradient * kept for gradient in gradients)
