import torch

import cassi_fast as cf
from tests.tools import patchwork


def measured(bands=8, height=32, width=40, **optics):
    """A camera, its measurement, and the cube."""
    camera = cf.CASSI(cf.random_mask((height, width), generator=torch.Generator().manual_seed(1)), bands, **optics)
    truth = patchwork(bands, height, width)
    return camera, camera(truth), truth


def error(actual, expected):
    actual, expected = torch.as_tensor(actual).double(), torch.as_tensor(expected).double()
    return float((actual - expected).norm() / expected.norm())
