"""The hand-written kernels of the folds, the diffusion and the QR against their plain definitions in float64."""

import pytest
import torch

from cassi_fast.ops.network import diffusion, folds
from cassi_fast.ops.network.orthonormal import orthonormal_rows
from tests.network.test_operations import check_against_definition
from tests.operations import Example
from tests.tools import relative_error


def leaf(*shape, scale=1.0):
    return (scale * torch.randn(shape)).requires_grad_()


def attention(heads, width):
    channels, squares = heads * width, (torch.rand(2, 2 * heads * width, 1) + 0.5).requires_grad_()
    tensors = [leaf(2, channels, width), squares, leaf(heads, 1, 1), leaf(channels, channels, 1, 1)]
    return Example(folds.channel_attention, tensors)


def tokens(count, heads, width):
    channels = heads * width
    weights = [leaf(2 * channels, 40), leaf(2 * channels), leaf(heads, 1, 1), leaf(channels, channels, 1, 1)]
    return Example(folds.token_keys_values, [leaf(2, count, 40), *weights])


def steps(width):
    layers = [*(leaf(width, width, scale=width**-0.5) for _ in range(3)), leaf(width), leaf(width)]
    return Example(diffusion.diffusion_steps, [leaf(2, 2, width), leaf(3, 2, 2, width), torch.rand(3, 2), *layers])


def merge():
    last = [leaf(35, 36, 1, 1), leaf(35, 7, 1, 1), leaf(35)]
    return Example(folds.compose_merge, [*last, leaf(36, 33, 1, 1), leaf(36), leaf(7, 14, 1, 1)])


def moments():
    means = leaf(3, 21)
    squares = (means.detach() ** 2 + torch.rand(3, 21) + 0.1).requires_grad_()
    return Example(folds.norm_factors, [means, squares, leaf(21), leaf(21)])


EXAMPLES = {
    "norm factors": moments,
    "channel attention": lambda: attention(2, 19),
    "narrow channel attention": lambda: attention(1, 3),
    "tokens": lambda: tokens(17, 2, 19),
    "one token": lambda: tokens(1, 4, 3),
    "compose": lambda: Example(folds.compose, [leaf(35, 34, 3, 3), leaf(34, 5, 1, 1)]),
    "merge": merge,
    "diffusion": lambda: steps(256),
    "narrow diffusion": lambda: steps(21),
    "orthonormal": lambda: Example(orthonormal_rows, [leaf(2, 11, 28)]),
    "orthonormal square": lambda: Example(orthonormal_rows, [leaf(2, 5, 5)]),
    "orthonormal row": lambda: Example(orthonormal_rows, [leaf(2, 1, 70)]),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_matches_the_definition(name, device):
    check_against_definition(EXAMPLES[name]().to(device))


@pytest.mark.parametrize("name", ["channel attention", "one token", "merge", "narrow diffusion", "orthonormal"])
def test_half_precision(name, device):
    check_against_definition(EXAMPLES[name]().to(device, torch.float16), tolerance=4 * torch.finfo(torch.float16).eps)


def test_rows_with_nothing_to_clear_keep_lapacks_signs(device):
    rows = torch.tensor([[[-2.0, 0, 0, 0], [0, 0, 0, 0], [1, 2, 0, -3]]])
    torch.testing.assert_close(orthonormal_rows(rows.to(device)).cpu(), torch.linalg.qr(rows.mT).Q.mT)


def test_a_dark_channel_has_no_direction(device):
    example = attention(2, 5)
    with torch.no_grad():
        example.tensors[0][:, 3], example.tensors[1][:, 3] = 0, 0
    check_against_definition(example.to(device))


@pytest.mark.parametrize("name", ["one token", "compose"])
def test_double_backward(name, device):
    def second_derivatives(example):
        (slope,) = torch.autograd.grad(example()[0].square().sum(), example.tensors[0], create_graph=True)
        return torch.autograd.grad(slope.square().sum(), example.leaves())

    example = EXAMPLES[name]().to(device)
    assert relative_error(second_derivatives(example), second_derivatives(example.to(torch.float64))) < 1e-4
