"""`window_attention` against attention over all pixels, with those of other groups masked out."""

import functools

import pytest
import torch

import cassi_fast as cf
from cassi_fast.ops.fused import fused
from cassi_fast.ops.window_attention import window_attention
from tests.tools import relative_error


def masked_attention(qkv, position, *, window, shuffled):
    height, width = qkv.shape[2:]
    y, x = torch.cartesian_prod(torch.arange(height), torch.arange(width)).T
    square, place = y // window * (width // window) + x // window, y % window * window + x % window
    group, token = (place, square) if shuffled else (square, place)
    q, k, v = qkv.flatten(2).unflatten(1, (3, len(position), -1)).unbind(1)
    scores = q.mT @ k / q.shape[2] ** 0.5 + position[:, token[:, None], token]
    return (v @ scores.masked_fill(group[:, None] != group, -torch.inf).softmax(-1).mT).reshape(
        len(q), -1, height, width
    )


def operands(batch, heads, depth, height, width, window, shuffled):
    tokens = height * width // window**2 if shuffled else window**2
    shapes = (batch, 3 * heads * depth, height, width), (heads, tokens, tokens)
    return [torch.randn(shape, requires_grad=True) for shape in shapes], {"window": window, "shuffled": shuffled}


def check(tensors, options, order=1):
    def derivatives(function, tensors):
        results = [function(*tensors, **options)]
        for remaining in reversed(range(order)):
            results += torch.autograd.grad(results[-1].square().sum(), tensors, create_graph=remaining > 0)
        return results

    truth = derivatives(masked_attention, [tensor.detach().double().requires_grad_() for tensor in tensors])
    for actual, expected in zip(derivatives(window_attention, tensors), truth, strict=True):
        assert (actual - expected).norm() <= 3e-6 * order * expected.norm()


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize(
    "size",
    [(2, 2, 28, 8, 16, 8), (1, 3, 5, 18, 27, 9), (3, 1, 17, 14, 22, 2), (1, 1, 1, 3, 5, 1), (1, 1, 2, 17, 17, 17)],
)
def test_values_and_gradients(size, shuffled, instruction_set):
    check(*operands(*size, shuffled))


@pytest.mark.parametrize("shuffled", [False, True])
def test_the_plain_definition(shuffled):
    with cf.backend("torch"):
        check(*operands(2, 2, 3, 4, 6, 2, shuffled))


def test_second_derivatives():
    check(*operands(2, 2, 3, 4, 6, 2, True), order=2)


def test_forward_mode_and_batched_gradients():
    tensors, options = operands(1, 2, 3, 4, 6, 2, True)
    ours, truth = (functools.partial(function, **options) for function in (window_attention, masked_attention))
    expected = torch.autograd.functional.jacobian(truth, tuple(tensors))
    assert relative_error(torch.func.jacfwd(ours, (0, 1))(*tensors), expected) < 1e-5
    assert relative_error(torch.autograd.functional.jacobian(ours, tuple(tensors), vectorize=True), expected) < 1e-5


def test_inside_a_compiled_fused_function():
    (qkv, position), options = operands(1, 2, 3, 4, 6, 2, False)
    function = fused(lambda x: window_attention(x.relu(), position, **options) + 1)
    results = torch.compile(function, backend="aot_eager")(qkv), masked_attention(qkv.relu(), position, **options) + 1
    actual, expected = ([y, *torch.autograd.grad(y.square().sum(), [qkv, position])] for y in results)
    assert relative_error(actual, expected) < 1e-5


def test_a_boolean_mask_is_refused():
    with pytest.raises(TypeError, match=r"floats on one device, got torch\.float32 on cpu and torch\.bool"):
        window_attention(torch.zeros(1, 3, 8, 8), torch.ones(1, 64, 64, dtype=torch.bool))


def test_strides_and_half_precision():
    (qkv, position), options = operands(2, 2, 3, 4, 6, 2, False)
    check([qkv.contiguous(memory_format=torch.channels_last), position.mT], options)
    narrow = window_attention(qkv.bfloat16(), position, **options)
    assert narrow.dtype == torch.bfloat16
    assert relative_error(narrow, masked_attention(qkv, position, **options)) < 1e-2


@pytest.mark.parametrize(
    ("qkv", "position", "message"),
    [
        ((1, 6, 8, 12), (1, 64, 64), r"whole windows of 8, got \(1, 6, 8, 12\)"),
        ((1, 6, 8, 8), (64, 64), r"\(heads, 64, 64\).* got \(64, 64\)"),
        ((1, 9, 8, 8), (2, 64, 64), "a third of 9 channels"),
    ],
)
def test_bad_shapes_are_named(qkv, position, message):
    with pytest.raises(ValueError, match=message):
        window_attention(torch.zeros(qkv), torch.zeros(position))
