"""The generated kernels against the plain definitions in float64."""

import pytest
import torch

from cassi_fast.ops import backends
from cassi_fast.ops.fused import fused
from tests.network.test_operations import NAMES, check_against_definition, check_registration, results_and_gradients
from tests.operations import Example, convolution, examples
from tests.tools import relative_error


def rearranged(example, arrange):
    example.tensors = [t if t is None else arrange(t.detach()).requires_grad_(t.requires_grad) for t in example.tensors]
    return example


def channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


@pytest.mark.parametrize("name", NAMES)
def test_matches_the_definition(name, device):
    check_against_definition(examples(2, 4, 12, 10, 1)[name]().to(device))


@pytest.mark.parametrize("name", ["cross_spectral_flow", "cross_prior_flow", "feed_forward", "mix_to_level_1"])
def test_channels_in_several_chunks(name, device, tiling):
    tiling(lambda *size: {"window_channels": 16, "product_channels": 16})
    check_against_definition(rearranged(examples(1, 4, 4, 10, 0)[name]().to(device), channels_last))


@pytest.mark.parametrize("name", ["cross_spectral_flow", "merge/gelu", "spatial_flow"])
def test_the_widest_level(name, device):
    check_against_definition(rearranged(examples(1, 4, 4, 28, 2)[name]().to(device), channels_last))


def test_sums_ignore_the_programs_order(device, tiling, reverse_programs):
    tiling(lambda *size: {"most_pixels": 16, "product_pixels": 16, "sum_tiles": 1})
    # 17 tiles for each sample: the batch has more rows of partial sums than are added at once.
    example = examples(2, 4, 68, 4)["spatial_flow"]().to(device)
    first = results_and_gradients(example)
    assert all(error < 2e-5 for error in map(relative_error, first, results_and_gradients(example.to(torch.float64))))
    reverse_programs()
    assert all(map(torch.equal, results_and_gradients(example), first))


@pytest.mark.parametrize("name", ["cross_spectral_flow", "cross_prior_flow", "downsample", "learned_projection"])
def test_strided_inputs_and_frozen_operands(name, device):
    example = examples(2, 4, 4, 6)[name]().to(device)
    rearranged(example, lambda t: t.movedim(0, -1).repeat_interleave(2, -1)[..., ::2].movedim(-1, 0))
    for tensor in example.tensors[1::2]:
        tensor.requires_grad_(False)
    check_against_definition(example)


@pytest.mark.parametrize("name", ["cross_spectral_flow", "spatial_flow"])
def test_gradients_of_plain_sums(name, device):
    """They arrive with every stride 0."""

    def gradients(example):
        return torch.autograd.grad(sum(result.sum() for result in example()), example.leaves())

    example = examples(2, 4, 4, 6)[name]().to(device)
    assert relative_error(gradients(example), gradients(example.to(torch.float64))) < 1e-5


@pytest.mark.parametrize(
    ("groups", "inputs", "outputs", "window", "per_sample"),
    [
        (1, 1, 1, (3, 5), True),
        (1, 2, 1, (3, 3), False),
        (1, 1, 2, (1, 3), False),
        (1, 1, 5, (3, 1), False),
        (1, 7, 1, (3, 3), True),
        (3, 2, 2, (3, 3), True),
        (3, 7, 5, (1, 5), False),
        (35, 2, 1, (1, 1), False),
    ],
)
def test_any_convolution(groups, inputs, outputs, window, per_sample, device):
    shapes = (2, groups * inputs, 3, 5), (*[2] * per_sample, groups * outputs, inputs, *window), (groups * outputs,)
    tensors = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    check_against_definition(Example(convolution, tensors))


@pytest.mark.parametrize("name", ["feed_forward", "cross_spectral_flow"])
def test_float16(name, device):
    """The interpreter's bfloat16 products are wrong, so that type is left to the GPU tests."""
    example = examples(1, 4, 8, 6)[name]().to(device, torch.float16)
    assert example()[-1].dtype == torch.float16
    check_against_definition(example, tolerance=8 * torch.finfo(torch.float16).eps)


def test_tf32_follows_cudnn_and_rounds_to_nearest(device):
    x, weight = torch.rand(1, 32, 8, 8, device=device), torch.rand(32, 32, 1, 1, device=device)
    expected = convolution(x.double(), weight.double())
    assert relative_error(convolution(x, weight), expected) < 1e-6
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        rounded = convolution(x, weight)
        assert 1e-5 < relative_error(rounded, expected) < 1e-4  # cutting bits off would give 7e-4
        x.view(torch.int32)[0, 0, 0, 0] = 0x7FFFFFFF  # a GPU's own NaN
        assert convolution(x, weight).isnan().sum() == 32


@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.parametrize("name", NAMES)
def test_nan_is_not_hidden(name, device):
    example = examples(1, 4, 4, 6)[name]().to(device)
    with torch.no_grad():
        example.tensors[0][0, :, 0, 0] = torch.nan
        for actual, expected in zip(example(), example.to(torch.float64)(), strict=True):
            assert actual.isnan().any() == expected.isnan().any()


def test_joined_operations_match_separate_ones(device):
    @fused
    def twice(x, weight):
        once = convolution(x, weight, activate=True)
        return convolution(once, weight, residual=x), once

    tensors = [torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 5, 3, 4), (5, 5, 3, 3))]
    check_against_definition(Example(twice, tensors))
    assert twice(tensors[0][:0], tensors[1])[0].shape == (0, 5, 3, 4)


def test_compiles_as_one_graph(device):
    example = examples(1, 4, 4, 6)["feed_forward"]().to(device)
    compiled = Example(torch.compile(example.function, fullgraph=True, backend="aot_eager"), example.tensors)
    assert all(map(torch.equal, results_and_gradients(compiled), results_and_gradients(example)))


def test_registration(device):
    check_registration("triton", device, test_utils=("test_schema", "test_faketensor"))


def test_a_new_size_needs_no_new_kernels(device):
    generate = backends.kernels("fused.kernel").generate
    examples(1, 4, 4, 6)["stage_interaction"]().to(device)()
    before = generate.cache_info().misses
    examples(2, 8, 12, 6)["stage_interaction"]().to(device)()
    assert generate.cache_info().misses == before
