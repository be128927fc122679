"""A small fused operation with a kink, and its independent truth."""

import torch
import torch.nn.functional as F

from cassi_fast.ops.fused import Image, Weight, fused
from cassi_fast.ops.fused.steps import convolve, relu


@fused
def rectified(x: Image, first: Weight, second: Weight) -> Image:
    return x + convolve(relu(convolve(x, first)), second)


def by_hand(x, first, second):
    return x + F.conv2d(F.conv2d(x, first, padding=1).relu(), second)


def arguments(*size, requires_grad=False):
    batch, height, width = size or (1, 6, 7)
    generator, shapes = torch.Generator().manual_seed(2), [(batch, 3, height, width), (5, 3, 3, 3), (3, 5, 1, 1)]
    return [torch.randn(shape, generator=generator).requires_grad_(requires_grad) for shape in shapes]


def assert_right(*size, gradients=False):
    def results(function):
        result = function(*(tensors := arguments(*size, requires_grad=gradients)))
        return result, *(torch.autograd.grad(result.square().mean(), tensors) if gradients else ())

    torch.testing.assert_close(results(rectified), results(by_hand), rtol=1e-4, atol=1e-4)


class Rectifier(torch.nn.Module):
    """A network that draws random numbers and counts its calls in a buffer."""

    replayable = True

    def __init__(self, bands):
        super().__init__()
        self.first = torch.nn.Parameter(0.1 * torch.randn(5, bands, 3, 3))
        self.second = torch.nn.Parameter(0.1 * torch.randn(bands, 5, 1, 1))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, y, camera):
        self.calls += self.training
        return F.dropout(rectified(camera.adjoint(y), self.first, self.second), 0.1, self.training)
