"""The native kernels against the plain definitions in float64."""

import contextlib

import pytest
import torch

import cassi_fast as cf
from benchmarks.operations import examples
from benchmarks.timing import relative_error
from cassi_fast.ops.fused.operation import DEFINITIONS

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


def test_the_table_lists_every_operation():
    listed = {name.split("/")[0] for name in NAMES}
    assert {name for name, d in DEFINITIONS.items() if d.function.__module__.startswith("cassi_fast.")} == listed


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("size", "count"),
    [((2, 12, 20, 10, 0), 1), ((1, 4, 4, 6, 2), 2), ((3, 20, 68, 6, 1), 5), ((1, 8, 2100, 4, 0), 3)],
    ids=["odd channels", "tiny", "strips across samples", "column tiles"],
)
def test_matches_the_definition(name, size, count, instruction_set):
    with threads(count):
        check_against_definition(examples(*size)[name]())
