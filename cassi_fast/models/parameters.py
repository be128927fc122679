"""Fresh weights for the fused operations, drawn as ``nn.Conv2d`` draws its own."""

import torch
from torch import nn


def _uniform(shape: tuple[int, ...], fan_in: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).uniform_(-(fan_in**-0.5), fan_in**-0.5))


def kernel(inputs: int, outputs: int, rows: int = 1, columns: int | None = None) -> nn.Parameter:
    """A convolution's weight; ``inputs`` counts the channels of one group."""
    columns = columns or rows
    return _uniform((outputs, inputs, rows, columns), inputs * rows * columns)


def depthwise(channels: int, size: int = 3) -> nn.Parameter:
    return kernel(1, channels, size)


def bias_for(weight: torch.Tensor) -> nn.Parameter:
    return _uniform(weight.shape[:1], weight.shape[1:].numel())


def ones(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.ones(shape))


def zeros(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(shape))
