"""The generated kernels against the plain definitions in float64."""

import pytest

from benchmarks.operations import examples
from tests.network.test_operations import NAMES, check_against_definition


@pytest.mark.parametrize("name", NAMES)
def test_matches_the_definition(name, device):
    check_against_definition(examples(2, 4, 12, 10, 1)[name]().to(device))
