"""AnyCam's parts against dense matrices and plain PyTorch. Its weights' quality is tested with the default."""

from pathlib import Path

import numpy as np
import pytest
import torch

import cassi_fast as cf
from cassi_fast.models.anycam import data_step
from cassi_fast.models.anycam.basis import cosines, mixed, refitted
from cassi_fast.models.anycam.belief import SPREADS, Doubts
from cassi_fast.models.anycam.inputs import Inputs
from cassi_fast.models.anycam.solving import conjugate_gradients
from tests.tools import patchwork, relative_error, small_anycam

SMALL = {"stages": 2, "components": 4, "thin": 4, "width": 8, "coarse_width": 8}


@pytest.fixture
def model():
    return small_anycam(**SMALL)
    for weight in model.denoisers[
        0
    ].colours.parameters():  # they start at 0, which would hide all the others' gradients
        torch.nn.init.normal_(weight, std=0.1)
    return model


def random_belief(model, size, context):
    mean, u, v = torch.randn(3, 1, 4, *size, dtype=context.dtype)
    sizes = torch.rand(1, SPREADS + 1, *size, dtype=context.dtype) + 0.5
    doubts = Doubts(sizes, (u, v), (u * u + v * v).sum(1, keepdim=True))
    return model.profiles.belief(mean, doubts, mean.new_ones(4), context)


def matrix_of(function, shape):
    units = torch.eye(torch.Size(shape).numel(), dtype=torch.float64).view(-1, *shape)
    return torch.stack([function(unit).flatten() for unit in units], 1)


@torch.no_grad()
def test_the_data_step_tends_to_the_posterior_mean_of_two_shots(model):
    model, like = model.double(), torch.zeros(1, 32, dtype=torch.float64)
    cameras = [cf.CASSI(torch.rand(8, 8).double(), 6, 1.5, axis=axis) for axis in ("width", "height")]
    ys = [torch.rand(1, *camera.detector_shape).double() for camera in cameras]
    inputs = Inputs(ys, cameras, [torch.rand_like(y) > 0.1 for y in ys], like, 4)
    belief, basis = random_belief(model, (8, 8), like), inputs.cosines[None]

    covariance = matrix_of(belief.covariance.times, belief.mean.shape)
    assert relative_error(covariance, covariance.T) < 1e-12
    assert torch.linalg.eigvalsh(covariance).min() > 0

    def measured(components):
        cube = mixed(components, basis)
        return torch.cat([(shot.measure(cube) * shot.valid).flatten() for shot in inputs.shots])

    residuals = [(shot.y - shot.measure(mixed(belief.mean, basis))) * shot.valid for shot in inputs.shots]
    weighed = [model.data_step._weighed(*pair, belief, like) for pair in zip(inputs.shots, residuals, strict=True)]
    whiteners, variances, _ = zip(*weighed, strict=True)
    found = conjugate_gradients(belief, basis, residuals, variances, whiteners, 200, 1e9 * belief.trace)[0]

    a, noise = matrix_of(measured, belief.mean.shape), torch.cat([variance.flatten() for variance in variances])
    dual = torch.linalg.solve(a @ covariance @ a.T + noise.diag(), torch.cat([r.flatten() for r in residuals]))
    assert relative_error(found.flatten(), belief.mean.flatten() + covariance @ a.T @ dual) < 1e-5


@torch.no_grad()
def test_a_side_image_conditions_each_pixel_as_the_dense_formula_does(model):
    model, like = model.double(), torch.zeros(1, 32, dtype=torch.float64)
    belief = random_belief(model, (8, 8), like)
    spreads, profiles, (u, v), *_ = belief.covariance
    responses, image = torch.rand(1, 3, 4).double(), torch.rand(1, 3, 8, 8).double()
    found, one = belief, torch.ones(1, 1, 8, 8).double()
    for y, response in zip(image.split(1, 1), responses.split(1, 1), strict=True):
        mean, certainty, trace = data_step._observed(found, y, one, 0.1 * one, response)
        certainties = *found.covariance.certainties, certainty
        found = found._replace(mean=mean, trace=trace, covariance=found.covariance._replace(certainties=certainties))

    (s, u, v, prior, y), b = (t[0, :, 3, 5] for t in (spreads, u, v, belief.mean, image)), responses[0]
    covariance = (profiles[0] @ s).diag() + u.outer(u) + v.outer(v)
    expected = prior + covariance @ b.T @ torch.linalg.solve(b @ covariance @ b.T + 0.1 * torch.eye(3), y - b @ prior)
    assert relative_error(found.mean[0, :, 3, 5], expected) < 1e-6


@torch.no_grad()
def test_the_basis_learns_a_lamps_lines_from_the_frame(model):
    camera, like = cf.CASSI(cf.random_mask((48, 48)), 12), torch.zeros(1, 32)
    spectrum = torch.ones(12).index_fill(0, torch.tensor([3, 8]), 4)
    truth = spectrum[:, None, None] * patchwork(1, 48, 48)[None]
    inputs = Inputs(camera(truth), camera, None, like, 4)
    truth, (shot,), basis = inputs.in_units(truth), inputs.shots, cosines(12, 4, like)[None]
    belief = random_belief(model, (48, 48), like)._replace(mean=mixed(truth, basis.mT / 12))
    assert relative_error(mixed(belief.mean, basis), truth) > 0.3
    for _ in range(6):
        residual = shot.y - shot.measure(mixed(belief.mean, basis))
        basis, _ = refitted(basis, belief, [residual], [model.data_step._weighed(shot, residual, belief, like)[0]])
    assert relative_error(mixed(belief.mean, basis), truth) < 0.05


def test_the_kernels_give_the_plain_values_and_gradients(model):
    cameras = [cf.CASSI(torch.rand(2, 1, 13, 19), 7), cf.SideCamera(torch.rand(2, 7))]
    truth = torch.rand(2, 7, 1, 1) * patchwork(1, 13, 19)
    start = truth + 0.1 * torch.rand_like(truth)

    def run(dtype):
        model.to(dtype)
        views, cube = [camera.to(dtype) for camera in cameras], truth.to(dtype)
        ys = [view(cube) for view in views]
        loss = model.loss(ys, views, cube) + model.loss(ys, views, cube, start=start)
        return model(ys, views), torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)

    found, expected = run(torch.float32), run(torch.float64)
    assert relative_error(found[0], expected[0]) < 1e-4
    assert relative_error(found[1], expected[1]) < 1e-3


@torch.no_grad()
def test_units_axes_batches_and_left_out_values_do_not_matter(model):
    mask, truth = torch.rand(13, 19), patchwork(7, 13, 19)
    camera = cf.CASSI(mask, 7, 1.3)
    y, valid = camera(truth), torch.rand(camera.detector_shape) > 0.1
    cube = model(y, camera, valid=valid)
    assert relative_error(model(1e-9 * y, camera.with_mask(255 * mask), valid=valid) * 255e9, cube) < 1e-3
    assert relative_error(model(y.T, cf.CASSI(mask.T, 7, 1.3, axis="height"), valid=valid.T).mT, cube) < 1e-3
    batch = model(torch.stack([y.masked_fill(~valid, torch.nan), 0 * y]), camera, valid=valid)
    assert relative_error(batch[0], cube) < 1e-3
    assert not batch[1].any()


@pytest.mark.parametrize(("size", "bands", "step"), [((1, 1), 1, 0), ((1, 9), 2, 1), ((9, 1), 40, -3), ((8, 8), 5, 0)])
def test_the_smallest_cameras_give_finite_cubes(model, size, bands, step):
    camera = cf.CASSI(torch.rand(size) + 0.1, bands, step)
    cube = model(camera(torch.rand(bands, *size)), camera)
    assert cube.shape == (bands, *size)
    assert cube.isfinite().all()


def test_wrong_views_are_refused(model):
    camera, side = cf.CASSI(torch.rand(8, 8), 4), cf.SideCamera(torch.rand(3, 4))
    y, image = torch.rand(8, 14), torch.rand(3, 8, 8)
    with pytest.raises(TypeError, match="expected a CASSI camera"):
        model([image, y], [side, camera])
    with pytest.raises(ValueError, match="for each of 2 cameras"):
        model(y, [camera, side])
    with pytest.raises(ValueError, match=r"shape \(3, 8, 8\)"):
        model([y, image[:2]], [camera, side])
    with pytest.raises(ValueError, match="cameras for one scene"):
        model([y, y], [camera, cf.CASSI(torch.rand(8, 10), 3)])
    with pytest.raises(ValueError, match="batches of one size"):
        model([y, image.expand(2, -1, -1, -1)], [camera, side])


def test_a_saved_model_gives_the_same_cube(model, tmp_path):
    camera = cf.CASSI(torch.rand(8, 8), 9)
    y = camera(torch.rand(9, 8, 8))
    cf.save(model, tmp_path / "model.safetensors")
    assert torch.equal(cf.load(tmp_path / "model.safetensors")(y, camera), model(y, camera))


def test_a_released_file_still_gives_the_output_that_it_was_saved_with():
    """Users' fine-tuned files depend on every constant of the network, so a change needs a new setting."""
    with np.load(Path(__file__).with_name("anycam_output.npz")) as stored:
        y, mask, expected = (torch.from_numpy(stored[name]) for name in ("y", "mask", "output"))
    model = cf.load(Path(__file__).with_name("anycam.safetensors")).double()
    assert relative_error(model(y, cf.CASSI(mask, 6, 1.5)), expected) < 1e-6


def test_so_does_one_with_the_built_in_settings_from_a_start_and_a_side_image():
    with np.load(Path(__file__).with_name("anycam_followed_output.npz")) as stored:
        mask, response, truth, expected = (torch.from_numpy(stored[n]) for n in ("mask", "response", "truth", "output"))
    model = cf.load(Path(__file__).with_name("anycam_followed.safetensors")).double()
    cameras = [cf.CASSI(mask, 6, 1.5), cf.SideCamera(response)]
    ys = [camera(truth) for camera in cameras]
    assert relative_error(model(ys, cameras, start=model(ys[0], cameras[0])), expected) < 1e-6
