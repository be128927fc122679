import copy

import numpy as np
import pytest
import safetensors.torch
import scipy.io
import torch

import cassi_fast as cf
from benchmarks.lrdun import Reference
from cassi_fast.cli import main
from cassi_fast.models.lrdun.published import from_published, published_names
from cassi_fast.ops import low_rank
from cassi_fast.ops.network.orthonormal import by_reflections
from tests.golden import lrdun as golden
from tests.tools import patchwork, relative_error, validation_case


def published_gradients(model):
    found = {}
    for ours, theirs in published_names(model).items():
        found.setdefault(theirs, []).append(model.get_parameter(ours).grad.flatten())
    return {name: torch.cat(parts) for name, parts in found.items()}


def check_golden(dtype=torch.float32, device="cpu"):
    model, inputs = from_published(golden.checkpoint(), scaling="none").to(device, dtype), golden.inputs(dtype)
    y, camera = inputs.y.to(device), cf.CASSI(inputs.mask, 28).to(device)
    loss = model.loss(y, camera, inputs.truth.to(device))
    loss.backward()
    with torch.no_grad():
        golden.check(model(y, camera), loss, published_gradients(model))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_plain_definitions_give_the_golden_values(dtype):
    with cf.backend("torch"):
        check_golden(dtype)


def test_native_kernels_give_the_golden_values(instruction_set):
    check_golden()


def test_the_reference_gives_the_golden_values():
    reference, inputs = Reference().double(), golden.inputs(torch.float64)
    reference.load_state_dict({name: golden.checkpoint()[name] for name in reference.state_dict()})
    loss = reference.loss(inputs.y, inputs.mask, inputs.truth)
    loss.backward()
    golden.check(reference(inputs.y, inputs.mask), loss, {name: w.grad for name, w in reference.named_parameters()})


def check_against_reference(size, bands, rank, width, device="cpu"):
    reference, mask, truth = Reference(1, bands, rank, width), torch.rand(size), torch.rand(2, bands, *size)
    model, camera = from_published(reference.state_dict(), scaling="none", rank=rank), cf.CASSI(mask, bands)
    y = camera(truth)
    expected = reference.double()(y.double(), mask.double())
    (expected - truth).square().mean().sqrt().backward()
    actual = model.to(device)(y.to(device), camera.to(device))
    (actual - truth.to(device)).square().mean().sqrt().backward()
    assert relative_error(actual, expected) < 1e-5
    with torch.no_grad():  # the data steps then take another path
        assert relative_error(model(y.to(device), camera), expected) < 1e-5
    gradients = published_gradients(model)
    assert relative_error([*gradients.values()], [reference.get_parameter(name).grad for name in gradients]) < 1e-4


@pytest.mark.parametrize("settings", [((13, 22), 9, 3, 5), ((7, 530), 6, 6, 6), ((18, 9), 40, 1, 3)], ids=str)
def test_any_size_band_count_and_rank(settings):
    check_against_reference(*settings)


@pytest.mark.parametrize(("width", "bands", "step"), [(1, 2, 1), (128, 28, 2), (131, 5, 19), (300, 40, 3)])
def test_factors_are_measured_as_their_cube_is(width, bands, step, instruction_set):
    spectra, images, mask = torch.randn(2, bands, 3).mT, torch.randn(2, 5, 3, width)[:, :3], torch.rand(2, 1, 3, width)
    expected = cf.CASSI(mask.double(), bands, step)(torch.einsum("bkl,bkhw->blhw", spectra, images).double())
    assert relative_error(low_rank.measure_factors(spectra, images, mask[:, 0], step), expected) < 1e-6


@pytest.mark.parametrize(
    "camera",
    [
        lambda: cf.CASSI(torch.rand(10, 8), offsets=[0, 1.4, 2.5, 3.3], axis="height"),
        lambda: cf.CASSI(torch.rand(2, 5, 6, 19), sheared=True),
        lambda: cf.CASSI(torch.rand(3, 1, 3), step=0),
        lambda: cf.CASSI(torch.rand(9, 9), bands=1),
        lambda: cf.CASSI(torch.rand(4, 9, 9), sheared=False),
        lambda: cf.CASSI(torch.rand(9, 9), bands=4, blur=0.7, cut=True),
    ],
    ids=["prism", "sheared for each sample", "dual disperser", "one band", "a mask for each band", "optics"],
)
def test_any_camera_with_fewer_bands_than_the_width(camera):
    camera = camera()
    model = cf.LRDUN(1, offsets=camera.offsets, axis=camera.axis)
    y = camera(torch.rand(2, camera.bands, *camera.scene_shape))
    assert (model.config.rank, model.config.width) == (camera.bands, 16)
    expected = copy.deepcopy(model).double()(y.double(), camera.with_mask(camera.mask.double()))
    assert relative_error(model(y, camera), expected) < 1e-4
    assert relative_error(torch.no_grad()(model)(y, camera), expected) < 1e-4
    assert model(y[:0], camera.with_mask(camera.mask[0] if camera.sheared else camera.mask)).shape[0] == 0


@pytest.mark.parametrize("settings", [{"rank": 29}, {"rank": 12, "width": 8}, {"rank": 0}, {"stages": 0}, {"width": 0}])
def test_impossible_settings_are_refused(settings):
    with pytest.raises(ValueError, match="expected"):
        cf.LRDUN(**settings)


@pytest.mark.parametrize("shape", [(11, 28), (4, 4), (1, 1)], ids=str)
def test_reflections_are_lapacks_qr(shape):
    rows, probe = torch.randn(2, 3, *shape, dtype=torch.float64)
    rows[0, 0, 1:] = 0
    results = [by_reflections(rows.requires_grad_()), torch.linalg.qr(rows.mT).Q.mT]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(result, rows, probe)[0][1:] for result in results))


def test_an_unknown_published_file_has_to_be_told_its_scaling(tmp_path):
    safetensors.torch.save_file(golden.checkpoint(), path := tmp_path / "lrdun_3stg.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=r"lrdun_3stg.*scaling=.*--scaling"):
        cf.load(path)
    model = cf.load(path, scaling="peak", step=1)
    assert (model.config.scaling, model.config.offsets[-1], model.config.spectral_step) == ("peak", 27, "sum")
    with pytest.raises(ValueError, match="has 3 stages"):
        cf.load(path, 6, scaling="none")


def test_the_commands_take_a_published_file_and_fine_tune_it(tmp_path, monkeypatch):
    def run(command):
        with pytest.raises(SystemExit) as ending:
            main(command.split())
        assert ending.value.code == 0

    monkeypatch.chdir(tmp_path)
    tensors, camera = Reference(1, bands=12).state_dict(), cf.CASSI(torch.rand(16, 16), 12)
    y = camera(patchwork(12, 16, 16))
    safetensors.torch.save_file(tensors, "theirs.safetensors")
    np.save("mask.npy", camera.mask), np.save("frame.npy", y)
    run("reconstruct frame.npy --mask mask.npy --weights theirs.safetensors --scaling peak --no-picture --out cube.tif")
    expected = cf.reconstruct(y, camera, weights=from_published(tensors, scaling="peak"))
    assert relative_error(cf.io.read_cube("cube.tif").data, expected) < 1e-5

    recipe = "--synthetic 1 --crop 16 --epochs 1 --epoch-samples 4 --workers 0"
    run(f"train --start-from theirs.safetensors --scaling peak {recipe} --out run")
    tuned = cf.load("run/model.safetensors")
    assert (type(tuned), tuned.config.scaling) == (cf.LRDUN, "peak")
    assert 0 < relative_error(tuned.start.mix, tensors["init_x.weight"]) < 0.1


def test_it_learns():
    camera, truth = cf.CASSI(torch.rand(16, 16), 6), patchwork(6, 16, 16)[None]
    model, losses = cf.LRDUN(1, bands=6, rank=3, width=8), []
    optimiser = torch.optim.Adam(model.parameters(), 3e-3, fused=True)
    for _ in range(40):
        optimiser.zero_grad()
        losses.append(model.loss(camera(truth), camera, truth))
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < losses[0] / 4


@pytest.mark.parametrize(
    "change",
    [{"init_x.bias": None}, {"init_x.bias": torch.ones(3)}, {"more": torch.ones(1)}, {"eta_Es": torch.ones(2)}],
    ids=["missing", "misshapen", "extra", "too few rates"],
)
def test_a_damaged_published_file_is_refused(change):
    tensors = {name: tensor for name, tensor in (golden.checkpoint() | change).items() if tensor is not None}
    with pytest.raises(ValueError, match="expected a published LRDUN checkpoint"):
        from_published(tensors, scaling="none")


def test_the_spectral_step_does_not_grow_without_bound():
    mean, summed = (cf.LRDUN.Config.create(spectral_step=kind).pixel_weight for kind in ("mean", "sum"))
    assert [pixels * mean(pixels) for pixels in (64, 256**2, 2048**2)] == [256**2] * 3
    assert [pixels * summed(pixels) for pixels in (64, 660**2, 2048**2)] == [64, 660**2, 660**2]


def test_the_published_weights_on_the_validation_case(real_data):
    (cube, mask), path = validation_case(real_data), real_data / "lrdun" / "simulated.safetensors"
    camera = cf.CASSI(mask, 28)
    full, narrow = (
        float(cf.metrics.psnr(cf.reconstruct(camera(cube), camera, weights=path, precision=precision), cube))
        for precision in ("float32", "bfloat16")
    )
    assert full == pytest.approx(38.93, abs=0.01)
    assert narrow == pytest.approx(full, abs=0.1)
    with pytest.raises(ValueError, match="agree with the checkpoint"):
        cf.load(path, scaling="peak")


def test_a_real_capture_comes_out_in_its_own_units_at_any_exposure(real_data):
    camera = cf.CASSI(cf.io.read_mask(real_data / "tsa" / "mask660.mat")[280:380], 28)
    y = torch.from_numpy(scipy.io.loadmat(real_data / "tsa" / "scene1.mat")["meas_real"][280:380]).float()
    reconstruct = cf.Reconstructor(camera, weights=real_data / "lrdun" / "real.safetensors")
    cube = reconstruct(y)
    assert relative_error(camera(cube), y) < 0.25  # these weights leave out the pedestal and the noise
    for exposure in 1e-9, 4095:
        assert relative_error(reconstruct(y * exposure) / exposure, cube) < 1e-4
