"""``cassi-fast reconstruct`` takes a real capture through the GPU's kernels, and gets the CPU's cube."""

import numpy as np
import pytest
import torch

import cassi_fast as cf
from cassi_fast.cli import main
from cassi_fast.ops import backends
from tests.tools import relative_error
from tests.triton_kernels.test_golden import tiles_like_the_image

STRIP = "400:408,:"


@pytest.fixture(autouse=True)
def triton_backend():
    """Each run chooses its own."""


@pytest.fixture
def reconstruct(real_data, tmp_path):
    def run(*options):
        files = [real_data / "tsa" / "scene1.mat", "--mask", real_data / "tsa" / "mask660.mat"]
        with pytest.raises(SystemExit) as ending:
            main(["reconstruct", *map(str, files), "--out", str(tmp_path / "cube.npy"), "--overwrite", *options])
        assert ending.value.code == 0
        return np.load(tmp_path / "cube.npy")

    return run


@pytest.fixture
def launched(monkeypatch):
    """The names of the Triton kernels that run."""
    interface, names = pytest.importorskip("triton.runtime.jit").KernelInterface, set()
    launcher = interface.__getitem__
    monkeypatch.setattr(
        interface, "__getitem__", lambda kernel, grid: names.add(kernel.__name__) or launcher(kernel, grid)
    )
    return names


@pytest.mark.gpu
def test_the_whole_frame_on_a_card(reconstruct, launched):
    actual = reconstruct("--no-picture", "--device", "cuda", "--wait-for-kernels")
    assert {"total_variation_kernel", "pack_weights"} <= launched
    assert relative_error(actual, reconstruct("--no-picture", "--device", "cpu")) < 5e-3


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU takes the whole frame")
def test_a_strip_in_the_interpreter(reconstruct, launched, tiling, monkeypatch):
    # The interpreter's time goes by the number of tiles, so each is as wide as the strip.
    tiling(tiles_like_the_image)
    for name, size in {"COLUMNS": 1024, "PLANES": 32, "ROWS": 8}.items():
        monkeypatch.setattr(backends.kernels("total_variation"), name, size)
    monkeypatch.setattr(backends.kernels("physics.geometry").COLUMNS, "value", 1024)
    options = "--no-picture", "--crop", STRIP, "--mask-crop", STRIP
    with cf.backend("triton"), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        actual = reconstruct(*options)
    assert {"measure_kernel", "spread_kernel", "total_variation_kernel", "pack_weights"} <= launched
    print(f"relative error {(error := relative_error(actual, reconstruct(*options))):.2g}")
    assert error < 1e-4
