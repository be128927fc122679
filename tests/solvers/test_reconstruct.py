"""The units, dtypes and left-out pixels that every method has to handle, and bad input."""

import copy
import pickle

import numpy as np
import pytest
import torch

import cassi_fast as cf
from tests.solvers.scenes import error, measured

SOLVERS = ["spectral-tv", "gap-tv", "admm-tv", "twist"]


@pytest.fixture(params=[*SOLVERS, "mean", "peak", "tep-net"])
def choice(request):
    """Arguments that choose a method."""
    if request.param in SOLVERS:
        return {"method": request.param, "iterations": 40}
    if request.param == "tep-net":
        return {"weights": cf.TEPNet(stages=1, bands=8)}
    return {"weights": cf.LDMDUN(2, bands=8, width=8, projection="gap", prior="none", scaling=request.param)}


@pytest.mark.parametrize(("exposure", "mask_scale"), [(4095, 1), (1, 255), (4095, 255), (1e-9, 1), (1e20, 1e-3)])
def test_the_cube_is_in_the_units_of_the_measurement(choice, exposure, mask_scale):
    camera, y, _ = measured()
    scaled = camera.with_mask(camera.mask * mask_scale)
    cube = cf.reconstruct(y * exposure, scaled, **choice)
    assert error(scaled(cube), y * exposure) < 0.1
    # Far out of range, so that networks are rescaled too.
    assert error(cube.double() * mask_scale / exposure, cf.reconstruct(y * 64, camera, **choice) / 64) < 1e-4


def test_frames_of_a_batch_do_not_affect_each_other(choice):
    camera, y, _ = measured()
    frames = torch.stack([y * 4095, torch.zeros_like(y), y.flip(0), y * 1e-4])
    cubes = cf.reconstruct(frames, camera, **choice)
    assert not cubes[1].any()
    for index in (0, 2, 3):
        assert error(cubes[index], cf.reconstruct(frames[index], camera, **choice)) < 1e-4


def test_each_sample_may_have_its_own_mask(choice):
    camera, _, truth = measured()
    masks = torch.stack([camera.mask, 255 * camera.mask.flip(1)])
    both = camera.with_mask(masks[:, None])
    frames = both(truth.expand(2, -1, -1, -1))
    for cube, y, mask in zip(cf.reconstruct(frames, both, **choice), frames, masks, strict=True):
        assert error(cube, cf.reconstruct(y, camera.with_mask(mask), **choice)) < 1e-4
    with pytest.raises(ValueError, match="each of 2 masks"):
        cf.reconstruct(frames[0], both, **choice)


def test_pixels_that_are_left_out_do_not_matter(choice):
    camera, y, truth = measured()
    valid = torch.rand_like(y) > 0.03
    valid[:, 20] = False
    cube = cf.reconstruct(y, camera, valid=valid, **choice)
    for damage in (torch.nan, 1e6):
        assert torch.equal(cf.reconstruct(y.masked_fill(~valid, damage), camera, valid=valid, **choice), cube)
    assert error(cube, truth) < 1.15 * error(cf.reconstruct(y, camera, **choice), truth)


def test_valid_may_differ_between_frames_or_come_from_a_masked_array():
    camera, y, _ = measured()
    frames, valid = torch.stack([y, y]).numpy(), np.random.default_rng(0).random((2, *y.shape)) > 0.1
    solve = cf.Reconstructor(camera, iterations=10)
    cubes = solve(frames, valid=valid)
    assert np.array_equal(cubes[1], solve(frames[1], valid=valid[1].astype(np.uint8) * 255))
    assert np.array_equal(cubes, solve(np.ma.array(frames, mask=~valid)))


def test_a_hot_pixel_in_the_frame_or_the_mask_does_not_upset_the_scale():
    camera, y, truth = measured(28, 96, 128)
    clean = error(cf.reconstruct(y, camera, method="spectral-tv"), truth)
    y[40, 90] = 20 * y.max()
    assert error(cf.reconstruct(y, camera, method="spectral-tv")[:, 48:], truth[:, 48:]) < 1.3 * clean
    camera.mask[40, 60] = 30
    assert error(cf.reconstruct(camera(truth), camera, method="spectral-tv"), truth) < 1.3 * clean


@pytest.mark.parametrize("method", [None, "spectral-tv"])
@pytest.mark.parametrize("height", [20, 1e4])
def test_hot_pixels_do_no_harm_even_where_little_light_falls(method, height):
    camera, y, truth = measured(28, 48, 96)
    clean = error(cf.reconstruct(y, camera, method=method), truth)
    y[[5, 20, 30, 40], [1, 4, 70, -2]] = height * y.max()
    assert error(cf.reconstruct(y, camera, method=method), truth) < 1.05 * clean


def test_a_line_that_the_components_cannot_fit_is_not_dropped_as_hot_pixels():
    camera, _, patches = measured(28, 48, 96)
    truth = patches * (torch.arange(28) == 9)[:, None, None]
    assert cf.reconstruct(camera(truth), camera, components=10).sum() > 0.2 * truth.sum()


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "convert",
    [
        lambda counts: counts.astype(np.uint16),
        lambda counts: counts.astype(">u2"),
        lambda counts: counts.astype(np.float16),
        lambda counts: np.asfortranarray(counts, np.float64),
        lambda counts: counts[::-1].copy()[::-1],
        read_only,
        lambda counts: torch.from_numpy(counts.astype(np.uint16)),
        lambda counts: torch.from_numpy(counts).double().requires_grad_(),
    ],
)
def test_any_real_array_gives_the_same_float32_cube(convert):
    camera, y, _ = measured()
    counts = (y * 400).round()
    given = convert(counts.numpy().copy())
    cube = cf.reconstruct(given, camera, iterations=5)
    assert type(cube) is type(given)
    assert torch.equal(torch.as_tensor(cube), cf.reconstruct(counts, camera, iterations=5))
    assert cube.dtype in (np.float32, torch.float32)


def test_inputs_are_left_alone_and_no_gradient_flows(choice):
    camera, y, _ = measured()
    learned, frame = camera.with_mask(torch.nn.Parameter(255 * camera.mask)), y.clone()
    assert not cf.reconstruct(frame, learned, **choice).requires_grad
    assert torch.equal(frame, y)
    assert torch.equal(learned.mask, 255 * camera.mask)


def test_an_empty_batch_gives_no_cubes(choice):
    camera, y, _ = measured()
    assert cf.reconstruct(y[None][:0], camera, **choice).shape == (0, 8, 32, 40)


@pytest.mark.parametrize("method", SOLVERS)
def test_solvers_always_compute_in_float32(method):
    camera, y, _ = measured()
    solve = {"method": method, "iterations": 5}
    for backend in (None, "torch"):
        with cf.backend(backend):
            expected = cf.reconstruct(y, camera, **solve)
            assert torch.equal(cf.reconstruct(y, camera, precision="bfloat16", **solve), expected)


CAMERA, Y, _ = measured()


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"y": Y.index_fill(0, torch.tensor(3), torch.nan)}, ValueError, "NaN or infinity at 54 pixels"),
        ({"y": Y + torch.inf}, ValueError, "NaN or infinity"),
        ({"y": Y.T}, ValueError, r"shape \(32, 54\).* got \(54, 32\)"),
        ({"y": Y[None, None]}, ValueError, "shape"),
        ({"y": Y.tolist()}, TypeError, "got list"),
        ({"y": Y.numpy() * 1j}, TypeError, "got complex64"),
        ({"camera": CAMERA.mask}, TypeError, "CASSI"),
        ({"camera": CAMERA.with_mask(0 * CAMERA.mask)}, ValueError, "lets light through"),
        ({"camera": CAMERA.with_mask(CAMERA.mask / CAMERA.mask)}, ValueError, "finite mask"),
        ({"camera": CAMERA.with_mask(CAMERA.mask[:0]), "y": Y[:0]}, ValueError, "mask with pixels"),
        ({"valid": torch.ones(32, 40)}, ValueError, "valid to have"),
        ({"valid": torch.zeros(32, 54)}, ValueError, "keep some pixels"),
        ({"method": "gaptv"}, ValueError, "gap-tv.* got 'gaptv'"),
        ({"method": "ldm-dun"}, ValueError, "expected weights for ldm-dun"),
        ({"iteration": 3}, TypeError, "iterations.* got iteration$"),
        ({"iterations": 0}, ValueError, "positive integer"),
        ({"components": 2.5}, ValueError, "positive integer"),
        ({"weight": float("nan")}, ValueError, "positive number"),
        ({"penalty": -1}, ValueError, "non-negative"),
        ({"stages": 3}, ValueError, "weights to go with"),
        ({"precision": "half"}, ValueError, "bfloat16"),
        ({"device": "cuda:99"}, ValueError, "cuda:99"),
        ({"device": "graphics card"}, ValueError, "device"),
    ],
)
def test_bad_input_is_named(arguments, kind, message):
    with pytest.raises(kind, match=message):
        cf.reconstruct(**{"y": Y, "camera": CAMERA} | arguments)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda item: pickle.loads(pickle.dumps(item))])
@pytest.mark.parametrize("kind", ["built in", "solver", "network"])
def test_a_copy_of_a_reconstructor_is_independent(kind, duplicate):
    camera = cf.CASSI(torch.rand(16, 16))
    settings = {"built in": {}, "solver": {"method": "twist", "iterations": 7}, "network": {"weights": cf.TEPNet(1)}}
    original, y = cf.Reconstructor(camera, **settings[kind]), camera(torch.full((28, 16, 16), 0.5))
    expected, twin = original(y), duplicate(original)
    camera.mask.uniform_()
    for weight in original.model.parameters() if original.model else ():
        weight.detach().fill_(1)
    assert torch.equal(twin(y), expected)
