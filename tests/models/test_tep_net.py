import numpy as np
import pytest
import scipy.fft
import torch
import torch.nn.functional as F

import cassi_fast as cf
from benchmarks.tep_net import plain_forward
from cassi_fast.models.tep_net.blocks import DCTBasis
from cassi_fast.models.tep_net.config import FREQUENCIES
from tests.tools import relative_error


def random_model(**settings):
    model = cf.TEPNet(stages=2, **settings)
    for stage in model.stages:
        torch.nn.init.normal_(stage.mapping, std=0.1)
    return model


@pytest.mark.parametrize("size", [(7, 7), (28, 14), (19, 33), (3, 5)])
def test_the_pooling_is_scipys_dct_of_the_averaged_grid(size):
    x = torch.randn(2, 32, *size)
    spectrum = scipy.fft.dctn(F.adaptive_avg_pool2d(x, 7).numpy(), axes=(2, 3), norm="ortho")
    expected = np.stack([spectrum[:, channel, *FREQUENCIES[channel // 2]] for channel in range(32)], 1)
    along_rows, along_columns = DCTBasis(32)(2, *size)
    torch.testing.assert_close((x * along_rows * along_columns).sum((2, 3)), torch.from_numpy(expected))


def test_each_g_gives_another_function():
    camera = cf.CASSI(torch.rand(12, 12), bands=4)
    y, weights = camera(torch.rand(4, 12, 12)), random_model(bands=4).state_dict()
    results = []
    for groups in (1, 2, 8, 16):
        model = cf.TEPNet(stages=2, bands=4, shuffle_groups=groups)
        model.load_state_dict(weights)
        results.append(model(y, camera).flatten())
    assert torch.pdist(torch.stack(results)).min() > 1e-4 * results[0].norm()


@pytest.mark.parametrize("backend", ["torch", "native", "triton"])
def test_outputs_and_gradients_match_plain_layers(backend):
    device = "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"
    model, mask, truth = random_model(bands=5), torch.rand(9, 13), torch.rand(2, 5, 9, 13)
    camera = cf.CASSI(mask, bands=5)
    y = camera(truth)
    expected = plain_forward(model, y, mask)
    gradients = torch.autograd.grad(((expected - truth) ** 2 + 1e-6).sqrt().mean(), list(model.parameters()))
    model, camera, y, truth = (item.to(device) for item in (model, camera, y, truth))
    with cf.backend(backend), torch.backends.cudnn.flags(allow_tf32=False):
        assert relative_error(model(y, camera), expected) < 1e-5
        model.loss(y, camera, truth).backward()
    assert relative_error([weight.grad for weight in model.parameters()], gradients) < 1e-4


def test_it_serves_a_prism_along_the_height_and_refuses_another_camera():
    geometry = {"offsets": [0, 1.4, 2.5, 3.3], "axis": "height"}
    model, camera = cf.TEPNet(**geometry), cf.CASSI(torch.rand(10, 8), **geometry)
    y = camera(torch.rand(4, 10, 8)).numpy() * 4095
    cube = cf.reconstruct(y, camera, method="tep-net", weights=model)
    assert relative_error(camera(torch.from_numpy(cube)), y) < 0.02
    with pytest.raises(ValueError, match="the model is made for"):
        model(torch.rand(10, 14), cf.CASSI(torch.rand(10, 8), bands=4))


@pytest.mark.parametrize("settings", [{"width": 24}, {"shuffle_groups": 5}, {"stages": 0}, {"blocks": 1.5}])
def test_impossible_settings_are_refused(settings):
    with pytest.raises(ValueError, match="expected"):
        cf.TEPNet(**settings)
