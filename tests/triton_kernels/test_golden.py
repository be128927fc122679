import pytest
import torch

from tests.golden import CASES
from tests.network.test_golden import check_golden


def tiles_like_the_image(height, width):
    """The interpreter's time goes by the number of tiles, and by their size."""
    pixels = min(1024, 1 << (height * width - 1).bit_length())
    large = {"window_channels": 64, "total_columns": 2048, "elements": 2**16, "window_elements": 2**16}
    return {"most_pixels": pixels, **large}


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs every case")
def test_the_whole_model_in_the_interpreter(tiling, reverse_programs):
    tiling(tiles_like_the_image)
    reverse_programs()
    check_golden(next(case for case in CASES if case.name == "sim3-phase2"))


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_case(case):
    check_golden(case, device="cuda")
