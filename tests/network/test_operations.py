"""The native kernels against the plain definitions in float64."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cassi_fast as cf
from cassi_fast.ops.fused.graph import Operand, program_of, step
from tests.operations import Example, convolution, examples
from tests.tools import relative_error

NAMES = list(examples())


@contextlib.contextmanager
def threads(count):
    previous = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


@contextlib.contextmanager
def nan_filled_memory():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def results_and_gradients(example):
    results = example()
    generator = torch.Generator().manual_seed(1)
    probes = [torch.randn(result.shape, generator=generator).to(result) for result in results]
    return *results, *torch.autograd.grad(results, example.leaves(), probes)


def check_against_definition(example, tolerance=2e-5):
    with nan_filled_memory():
        actual = results_and_gradients(example)
    for index, expected in enumerate(results_and_gradients(example.to(torch.float64))):
        assert actual[index].shape == expected.shape
        assert (actual[index] - expected).norm() <= tolerance * expected.norm(), f"result or gradient {index}"


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("size", "count"),
    [
        ((2, 12, 20, 10, 0), 1),
        ((1, 4, 4, 6, 2), 2),
        ((3, 20, 68, 6, 1), 5),
        ((1, 8, 1060, 4, 0), 2),
        ((2, 12, 64, 6, 1), 3),
        ((1, 8, 1024, 4, 0), 2),
    ],
    ids=["odd channels", "tiny", "strips across samples", "column tiles", "whole vectors", "tiles of whole vectors"],
)
def test_matches_the_definition(name, size, count, instruction_set):
    with threads(count):
        check_against_definition(examples(*size)[name]())


@pytest.mark.parametrize("name", NAMES)
def test_views_are_read_in_place_and_left_unchanged(name):
    example = examples(2, 8, 64, 6)[name]()
    framed = [t if t is None else torch.nn.functional.pad(t.detach(), (1, 2), value=torch.nan) for t in example.tensors]
    before = [frame.clone() for frame in framed if frame is not None]
    for index, frame in enumerate(framed):
        if frame is not None:
            example.tensors[index] = frame[..., 1:-2].requires_grad_(example.tensors[index].requires_grad)
    check_against_definition(example)
    torch.testing.assert_close([frame for frame in framed if frame is not None], before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", NAMES)
def test_strided_inputs_and_frozen_operands(name):
    example = examples(2, 8, 12, 6)[name]()
    for index, tensor in enumerate(example.tensors):
        if tensor is not None:
            spaced = tensor.detach().movedim(0, -1).repeat_interleave(2, -1)[..., ::2].movedim(-1, 0)
            example.tensors[index] = spaced.requires_grad_(tensor.requires_grad and index % 2 == 0)
    check_against_definition(example)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["feed_forward", "cross_spectral_flow"])
def test_half_precision_rounds_only_its_results(name, dtype):
    example = examples(1, 8, 12, 6)[name]().to(dtype)
    assert example()[-1].dtype == dtype
    check_against_definition(example, tolerance=4 * torch.finfo(dtype).eps)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    size=st.tuples(st.integers(1, 3), st.integers(1, 5), st.integers(1, 70)),
    groups=st.integers(1, 3),
    channels=st.tuples(st.sampled_from([1, 2, 3, 7, 18]), st.sampled_from([1, 2, 5, 17, 35])),
    window=st.tuples(st.sampled_from([1, 3]), st.sampled_from([1, 3, 5])),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_any_convolution(size, groups, channels, window, flags):
    torch.manual_seed(0)
    (batch, *image), (inputs, outputs), (per_sample, biased, added) = size, channels, flags
    shapes = [
        (batch, groups * inputs, *image),
        (*[batch] * per_sample, groups * outputs, inputs, *window),
        (groups * outputs,) if biased else None,
        (batch, groups * outputs, *image) if added else None,
    ]
    tensors = [shape and torch.randn(shape, requires_grad=True) for shape in shapes]
    check_against_definition(Example(convolution, tensors))


@pytest.mark.parametrize("size", [(1, 1, 1), (2, 3, 5), (1, 13, 64), (3, 6, 67), (1, 9, 129), (1, 7, 1031)], ids=str)
@pytest.mark.parametrize("count", [1, 3])
def test_winograd_blocks_cut_by_borders_threads_and_tiles(size, count, instruction_set):
    batch, *image = size
    shapes = (batch, 17, *image), (batch, 12, 17, 3, 3), (12,), (batch, 12, *image)
    with threads(count):
        example = Example(convolution, [torch.randn(shape, requires_grad=True) for shape in shapes])
        check_against_definition(example, tolerance=3e-6)


@pytest.mark.parametrize("name", ["attention_block", "upsample_and_fuse", "mix_to_level_1", "mix_to_level_2"])
def test_winograd_blocks_ignore_what_an_earlier_call_left(name, instruction_set):
    """A block mixes its pixels, so one stale row or column would spoil results that do not depend on it."""
    stale = examples(1, 16, 600, 32)[name]()
    stale.tensors = [torch.full_like(t, torch.nan, requires_grad=t.requires_grad) for t in stale.tensors]
    with threads(3):
        results_and_gradients(stale)
        check_against_definition(examples(2, 20, 532, 24)[name]())


def test_gelu_is_the_exact_one(instruction_set):
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e30, 1e30, 1e-30])]).requires_grad_()
    actual = convolution(x.view(1, 1, 1, -1), torch.ones(1), activate=True).flatten()
    expected = torch.nn.functional.gelu(x.double())
    torch.testing.assert_close(actual.double(), expected, rtol=2e-7, atol=1e-6)
    slopes = [torch.autograd.grad(result.sum(), x)[0] for result in (actual, expected)]
    torch.testing.assert_close(*slopes, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_nan_is_not_hidden(name):
    example = examples(1, 8, 8, 6)[name]()
    with torch.no_grad():
        example.tensors[0][0, :, 0, 0] = torch.nan
        for actual, expected in zip(example(), example.to(torch.float64)(), strict=True):
            assert actual.isnan().any() == expected.isnan().any()


def test_results_repeat_bit_for_bit_across_python_threads():
    def made():
        torch.manual_seed(0)
        return examples(2, 40, 48, 12)["cross_spectral_flow"]()

    def run(example):
        torch.set_num_threads(3)
        return results_and_gradients(example)

    with threads(3), ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(run, [made() for _ in range(12)])
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))


def test_double_backward():
    def second_derivatives(example):
        (slope,) = torch.autograd.grad(example()[0].square().sum(), example.tensors[0], create_graph=True)
        return torch.autograd.grad(slope.square().sum(), example.leaves())

    example = examples(1, 4, 8, 6)["feed_forward"]()
    assert relative_error(second_derivatives(example), second_derivatives(example.to(torch.float64))) < 1e-4


def test_function_transforms_use_the_definition():
    example = examples(1, 4, 8, 6)["feed_forward"]()
    t, *weights = example.tensors
    tangent, probe = torch.randn_like(t), torch.randn_like(t)
    _, pushed = torch.func.jvp(lambda t: example.function(t, *weights), (t,), (tangent,))
    (pulled,) = torch.autograd.grad(example(), t, probe)
    torch.testing.assert_close((pushed * probe).sum(), (pulled * tangent).sum(), rtol=1e-4, atol=0)


def check_registration(backend, device="cpu", **options):
    program = program_of(
        "test", 2, [step("convolve", step("load", channels=3, operand=0), weight=Operand(1, (3,), False))]
    )
    tensors = [torch.randn(2, 3, 4, 8, device=device), torch.randn(3, device=device)]
    call = program.key, tensors, [0], torch.float32, backend
    torch.library.opcheck(torch.ops.cassi_fast.fused, call, **options)


def test_registration():
    check_registration("native")


def test_backward_keeps_the_backend_of_its_forward():
    example = examples(1, 4, 8, 6)["feed_forward"]()
    expected = torch.autograd.grad(example()[0].sum(), example.leaves())
    result = example()[0].sum()
    with cf.backend("torch"):
        actual = torch.autograd.grad(result, example.leaves())
    assert all(map(torch.equal, actual, expected))


@pytest.mark.parametrize(
    ("position", "wrong", "message"),
    [
        (0, torch.zeros(6, 4, 8), r"images \(B, C, H, W\), got \(6, 4, 8\)"),
        (2, torch.zeros(30, 5, 1, 1), r"weight for 6 channels.* got \(30, 5, 1, 1\)"),
        (2, torch.zeros(30, 6, 1, 1, dtype=torch.int64), "floats on cpu, got torch.int64"),
        (2, torch.zeros(30, 6, 1, 1, device="meta"), "on cpu, got torch.float32 on meta"),
        (3, torch.zeros(30, 1, 4, 4), "an odd window"),
        (4, torch.zeros(2, 6, 15), r"a batch of 1, got \(2, 6, 15\)"),
        (4, torch.zeros(0, 15, 1, 1), "weight for 15 channels"),
        (4, torch.zeros(6, 0, 1, 1), "weight for 15 channels"),
    ],
)
def test_bad_operands_are_named(position, wrong, message):
    example = examples(1, 4, 8, 6)["feed_forward"]()
    example.tensors[position] = wrong
    with pytest.raises(ValueError, match=message):
        example()


def test_sizes_that_cannot_be_halved_are_refused():
    example = examples(1, 4, 8, 6)["downsample"]()
    example.tensors[0] = torch.zeros(1, 6, 5, 8)
    with pytest.raises(ValueError, match="divisible by 2, got 5 × 8"):
        example()
