import pytest

from tests.golden import CASES
from tests.network.test_golden import check_golden


def test_the_whole_model(device, tiling):
    if device == "cpu":  # the interpreter's time goes by the number of tiles
        tiling(elements=2**20, pixels=1024, narrowest=256, widest=256, weight_tile=2**16, gradient_side=256)
    check_golden(next(case for case in CASES if case.name == "sim3-phase2"), device=device)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_case(case):
    check_golden(case, device="cuda")
