"""The CPU's row functions and their schedule, on graphs built node by node, against the records in float64."""

import pytest
import torch

from cassi_fast.ops.fused import native
from cassi_fast.ops.fused.gradients import backward_of
from cassi_fast.ops.fused.graph import Operand, Program, concat, step
from cassi_fast.ops.fused.kinds import KINDS

ELEMENTWISE = [name for name, kind in KINDS.items() if kind.formula and kind.row]
POSITIVE = ("sqrt", "rsqrt")


def image(index, channels):
    return step("load", channels=channels, operand=index)


def weight(index, tensor):
    return Operand(index, tuple(tensor.shape), per_sample=False)


def defined(program, tensors):
    values = {}
    for node in program.nodes:
        images = [values[source] for source in node.inputs] or tensors[:1]
        values[node] = KINDS[node.kind].plain(node, *images, *(tensors[index] for index in node.operands))
    return [values[result] for result in program.results]


def computed(program, tensors, dtype=torch.float32):
    batch, _, *size = tensors[0].shape
    results = [torch.full(shape, torch.nan) for shape in program.result_shapes(batch, *size)]
    native.run(program, tensors, results, dtype)
    return results


def check(results, tensors, tolerance=3e-6, dtype=torch.float32):
    """Each result, and each operand's gradient."""
    program, exact = Program("test", len(tensors), results), [t.double().requires_grad_() for t in tensors]
    expected = defined(program, exact)
    probes = [torch.randn(result.shape) for result in expected]
    expected += torch.autograd.grad(expected, exact, probes)
    backward = backward_of(program, tuple(range(len(tensors))))
    actual = computed(program, tensors, dtype) + computed(backward.program, tensors + probes, dtype)
    for index, (ours, truth) in enumerate(zip(actual, expected, strict=True)):
        assert (ours - truth).norm() <= tolerance * truth.norm(), f"result or gradient {index}"


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise_rows_over_the_whole_range(name, instruction_set):
    sizes = torch.cat([torch.logspace(-6, 3, 200), torch.linspace(0, 12, 200), torch.tensor([1e12, torch.nan])])
    a = (sizes if name in POSITIVE else torch.cat([sizes, -sizes])).expand(1, 5, 1, -1)
    if name == "sigmoid_backward":
        a = a.sigmoid()
    tensors = [a, torch.rand(a.shape) + 0.5][: 1 + ("{1}" in KINDS[name].formula)]
    program = Program("test", len(tensors), [step(name, *(image(i, 5) for i in range(len(tensors))), factor=0.3)])
    (actual,), (expected,) = computed(program, tensors), defined(program, [t.double() for t in tensors])
    slack = 1e-5 if name.endswith("backward") else 1e-6 if name in ("gelu", "plus", "add", "hard_sigmoid") else 1e-30
    torch.testing.assert_close(actual, expected.float(), rtol=1e-6, atol=slack, equal_nan=True)


@pytest.mark.parametrize("channels", [(6, 1), (1, 6), (1, 1)], ids=str)
@pytest.mark.parametrize("name", ["add", "multiply", "divide"])
def test_one_channel_serves_all(name, channels, instruction_set):
    a, b = (image(index, count) for index, count in enumerate(channels))
    tensors = [*(torch.rand(2, count, 3, 21) + 0.5 for count in channels), torch.randn(channels[0], 1, 3, 3)]
    check([step(name, step("convolve", a, weight=weight(2, tensors[2])), b * 2.0)], tensors)


@pytest.mark.parametrize("channels", [3, 28])
def test_layer_norm(channels, instruction_set):
    check([step("layer_norm", image(0, channels) + 3.0, factor=1e-2)], [torch.randn(2, channels, 3, 37)], 1e-5)


@pytest.mark.parametrize(
    "window", [(5, 5), (7, 7), (1, 7), (7, 1), (5, 3), (11, 9), (9, 13), (19, 3), (1, 41)], ids=str
)
@pytest.mark.parametrize(("groups", "inputs", "outputs"), [(3, 1, 1), (2, 2, 3), (1, 5, 6)])
def test_any_odd_window(window, groups, inputs, outputs, instruction_set):
    kernel, bias = torch.randn(groups * outputs, inputs, *window), torch.randn(groups * outputs)
    convolved = step("convolve", image(0, groups * inputs), weight=weight(1, kernel), bias=weight(2, bias))
    for batch, *size in (2, 9, 32), (1, 2, 3), (1, 5, 531):
        x, added = (torch.randn(batch, groups * count, *size) for count in (inputs, outputs))
        check([convolved + image(3, groups * outputs)], [x, kernel, bias, added])


def test_growing_adds_its_bias(instruction_set):
    x, kernel, bias = torch.randn(2, 3, 4, 19), torch.randn(3, 1, 4, 4), torch.randn(3)
    check([step("grow", image(0, 3), weight=weight(1, kernel), bias=weight(2, bias))], [x, kernel, bias])


@pytest.mark.parametrize("width", [32, 33])
def test_part_of_a_concatenation(width):
    x = image(0, 6)
    v = step("gated_gelu", step("scale_border", x, factor=1.5))
    joined = concat(x, v, v)
    check([joined.slice(0, 6), joined.slice(4, 6)], [torch.randn(1, 6, 7, width)])


@pytest.mark.parametrize("inputs", [1, 12], ids=["depthwise", "Winograd"])
def test_a_window_cut_off_by_a_tile_leaves_no_nan(inputs, instruction_set):
    """The root's argument is positive in the whole image, and negative where a tile lacks a neighbour."""
    x, smooth, last = torch.ones(1, 12, 4, 600), torch.tensor([1.0, -1.5, 1]), torch.randn(12, inputs, 3, 3)
    x[..., [0, -1]] = 0.5
    tensors = [x, smooth.expand(12, 1, 1, 3).clone(), last]
    x[..., [1, -2]] = 0.9
    root = step("sqrt", step("convolve", image(0, 12), weight=weight(1, tensors[1])))
    check([step("convolve", root, weight=weight(2, last))], tensors, 1e-5)


@pytest.mark.parametrize("shape", [(2, 3, 2, 5), (1, 28, 3, 32), (1, 37, 2, 531)], ids=str)
def test_channels_last_is_read_in_place(shape, instruction_set):
    x = torch.randn(shape).contiguous(memory_format=torch.channels_last)
    for view in x, x[:, 1:, :, :-1]:
        (doubled,) = computed(Program("test", 1, [image(0, view.shape[1]) * 2.0]), [view])
        assert torch.equal(doubled, 2 * view)


def test_a_chain_longer_than_pythons_stack():
    result = image(0, 2)
    for _ in range(600):
        result = result + 0.5
    check([result], [torch.randn(1, 2, 2, 3)], 1e-5)
