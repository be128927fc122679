import pytest
import torch

import cassi_fast as cf
from cassi_fast.ops.gpu import guard
from cassi_fast.ops.replay import EAGER_CALLS, Replay
from tests.models.test_lrdun import check_against_reference, check_golden
from tests.tools import relative_error, scene
from tests.triton_kernels.test_golden import tiles_like_the_image


def test_a_small_model_matches_the_reference(device, tiling):
    if device == "cpu":
        tiling(tiles_like_the_image)
    check_against_reference((7, 12), bands=5, rank=2, width=3, device=device)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs the next test")
def test_the_golden_values_in_the_interpreter(tiling, reverse_programs):
    tiling(tiles_like_the_image)
    reverse_programs()
    check_golden()


@pytest.mark.gpu
def test_the_golden_values():
    check_golden(device="cuda")


def test_a_graph_replays_it_on_new_frames(replaying_device):
    camera, y, _, _ = scene(1, 9, 14, torch.device(replaying_device))
    model = cf.LRDUN(1, width=4).to(replaying_device).requires_grad_(False)
    with cf.backend(None):
        guard.prepare(lambda: model(y, camera))
        replay = Replay(lambda frames: model(frames, camera))
        for _ in range(EAGER_CALLS + 3):
            frames = torch.rand_like(y)
            assert relative_error(replay(frames), model(frames, camera)) < 1e-5
