import pytest
import torch

import cassi_fast as cf
from cassi_fast.ops.band_mixing import mix, mix_and_extrapolate
from tests.tools import patchwork, relative_error


@pytest.mark.parametrize("backend", ["torch", "native"])
@pytest.mark.parametrize(("outputs", "shape"), [(1, (1, 1, 1)), (3, (7, 5, 3)), (7, (3, 32, 32)), (10, (28, 23, 51))])
def test_matches_einsum(instruction_set, backend, outputs, shape):
    matrix, planes = torch.randn(shape[0], outputs).T, torch.randn(shape)
    expected = torch.einsum("mk,khw->mhw", matrix.double(), planes.double()).float()
    before = torch.randn_like(expected).contiguous()
    estimate, ahead = before.clone(), torch.full_like(before, torch.nan)
    with cf.backend(backend):
        torch.testing.assert_close(mix(matrix, planes, out=ahead.clone()), expected)
        mix_and_extrapolate(matrix, planes, 0.5, estimate=estimate, ahead=ahead)
    torch.testing.assert_close(estimate, expected.relu())
    torch.testing.assert_close(ahead, 1.5 * expected.relu() - 0.5 * before)


def test_refuses_an_output_of_another_shape():
    with pytest.raises(ValueError, match="product's shape"):
        mix(torch.ones(2, 3), torch.ones(3, 4, 4), out=torch.ones(2, 4, 3))


@pytest.mark.parametrize("width", [1, 37, 128, 300])
@pytest.mark.parametrize("kind", ["whole", "prism", "per band"])
def test_spectral_tv_without_cubes_gives_the_plain_result(instruction_set, kind, width):
    mask = torch.rand(*[14] * (kind == "per band"), 50, width)
    camera = cf.CASSI(mask, offsets=torch.arange(14.0) ** (1.2 if kind == "prism" else 1), sheared=False)
    y = camera(patchwork(14, 50, width))
    found = cf.reconstruct(y, camera, method="spectral-tv", iterations=15)
    with cf.backend("torch"):
        assert relative_error(found, cf.reconstruct(y, camera, method="spectral-tv", iterations=15)) < 1e-4
