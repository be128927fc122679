"""The CPU's steps with bfloat16 products, against the definitions in float64."""

import pytest
import torch

from cassi_fast.ops import backends
from cassi_fast.ops.fused import native
from cassi_fast.ops.fused.graph import Program, step
from tests.network.test_operations import nan_filled_memory, results_and_gradients, threads
from tests.network.test_rows import computed, defined, image
from tests.operations import Example, convolution, examples
from tests.tools import relative_error

EPSILON = torch.finfo(torch.bfloat16).eps
SIZES = [(1, 1, 1), (3, 3, 5), (1, 13, 64), (2, 6, 67), (1, 5, 300), (1, 7, 1031)]


@pytest.fixture
def pairs(monkeypatch):
    if not backends.cpu_kernels().multiply_adds(1, 1, True):
        pytest.skip("needs a processor with bfloat16 products")
    monkeypatch.setattr(native, "gains_from_bfloat16", lambda module: True)


def narrowly(example):
    function = torch.autocast("cpu", torch.bfloat16)(example.function)
    with nan_filled_memory():
        return results_and_gradients(Example(function, example.tensors, example.options))


def errors(example):
    return list(map(relative_error, narrowly(example), results_and_gradients(example.to(torch.float64))))


def convolution_of(size, groups, inputs, outputs, window, per_sample=False):
    batch, *pixels = size
    kernel = *[batch] * per_sample, groups * outputs, inputs, *window
    shapes = (batch, groups * inputs, *pixels), kernel, (groups * outputs,), (batch, groups * outputs, *pixels)
    return Example(convolution, [torch.randn(shape, requires_grad=True) for shape in shapes])


@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize(
    "layer",
    [(1, 11, 37, (1, 1)), (2, 150, 16, (1, 1)), (1, 17, 12, (1, 1), True), (3, 1, 1, (11, 11)), (2, 1, 1, (5, 7))],
    ids=str,
)
def test_only_the_factors_are_rounded(size, layer, pairs):
    """So with factors that bfloat16 holds, results are as exact as in float32."""
    example = convolution_of(size, *layer)
    exact = example.to(torch.bfloat16).to(torch.float32)
    with threads(3):
        assert max(errors(example)) < EPSILON
        assert errors(example)[0] > EPSILON / 100 or size == (1, 1, 1)
        assert errors(exact)[0] < 1e-6


@pytest.mark.parametrize("size", SIZES[1:], ids=str)
@pytest.mark.parametrize("layer", [(1, 17, 12, (3, 3), True), (1, 32, 70, (3, 3))], ids=str)
@pytest.mark.parametrize("count", [1, 3])
def test_strips_cut_by_borders_threads_and_tiles(size, layer, count, pairs):
    with threads(count):
        assert EPSILON / 100 < max(errors(convolution_of(size, *layer))) < EPSILON


@pytest.mark.parametrize("name", ["attention_block", "upsample_and_fuse", "wide_attention", "feed_forward"])
def test_layers_ignore_what_an_earlier_call_left(name, pairs):
    stale = examples(1, 16, 600, 32)[name]()
    stale.tensors = [torch.full_like(t, torch.nan, requires_grad=t.requires_grad) for t in stale.tensors]
    with threads(3):
        narrowly(stale)
        assert max(errors(examples(2, 20, 532, 22)[name]())) < 3 * EPSILON


@pytest.mark.parametrize(("name", "bound"), [("gelu", 7e-4), ("gelu_backward", 2e-3)])
def test_the_rough_gelu(name, bound, pairs):
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e30, 1e30, torch.nan])]).view(1, 1, 1, -1)
    tensors = [x, torch.ones_like(x)][: 1 + name.endswith("backward")]
    program = Program("test", len(tensors), [step(name, *(image(i, 1) for i in range(len(tensors))))])
    (actual,), (expected,) = computed(program, tensors, torch.bfloat16), defined(program, [t.double() for t in tensors])
    torch.testing.assert_close(actual, expected.float(), rtol=1e-6, atol=bound, equal_nan=True)


@pytest.mark.parametrize("ratio", [0, 1])
def test_a_processor_that_gains_nothing_keeps_float32(ratio, monkeypatch):
    monkeypatch.setattr(native, "peak_rate", lambda module, narrow=False: ratio if narrow else 1)
    monkeypatch.setattr(native, "gains_from_bfloat16", native.gains_from_bfloat16.__wrapped__)
    example = examples(1, 8, 20, 16)["wide_attention"]()
    assert all(map(torch.equal, narrowly(example), results_and_gradients(example)))
