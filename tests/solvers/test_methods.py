import pytest
import torch
from skimage.restoration import denoise_tv_chambolle

import cassi_fast as cf
from benchmarks import gap_tv
from cassi_fast.ops import total_variation
from cassi_fast.solvers import METHODS
from cassi_fast.solvers.problem import Problem, Term
from cassi_fast.solvers.solver import Method
from tests.solvers.scenes import error, measured
from tests.tools import patchwork, validation_case

TV_METHODS = ["spectral-tv", "gap-tv", "admm-tv", "twist"]


def iterate(method, camera, y, guess, penalty=0.0):
    """The method's own steps, without the scaling and the care for dim pixels that surround them."""
    gram = camera.gram()
    problem = Problem([Term(camera, y, gram, 1 / (gram + penalty))])
    state = method.start(problem, guess.clone())
    for weights in torch.cat(
        [method.weights(camera.bands, done) for done in range(0, method.iterations, Method.ROUND)]
    ):
        state = method.step(problem, state, weights)
    return state[0]


@pytest.fixture
def grey():
    camera = cf.CASSI(0.2 + 0.8 * torch.rand(12, 14), 5)
    y = camera(patchwork(5, 12, 14))
    return camera, y, camera.adjoint(y / camera.gram())


def smoothed(cube, weight):
    return torch.from_numpy(denoise_tv_chambolle(cube.numpy(), weight, eps=0, max_num_iter=5, channel_axis=0))


def test_gap_tv_is_the_algorithm_that_the_field_runs(grey):
    camera, y, guess = grey
    ours = iterate(METHODS["gap-tv"](iterations=20), camera, y, guess)
    assert error(ours, gap_tv.with_scikit_image(y.numpy(), camera.mask.numpy(), 5, 20, eps=0)) < 1e-5
    assert error(ours, gap_tv.with_torch(y, camera.mask, 5, 20)) < 1e-5


def test_admm_tv_is_textbook_admm(grey):
    camera, y, guess = grey
    v, multiplier = guess, torch.zeros_like(guess)
    for _ in range(20):
        x = cf.GAPStep()(v + multiplier, y, camera, penalty=0.4)
        v = smoothed(x - multiplier, 0.3)
        multiplier = multiplier - (x - v)
    assert error(iterate(METHODS["admm-tv"](iterations=20), camera, y, guess, penalty=0.4), v) < 1e-5


def test_twist_is_the_two_step_recurrence(grey):
    camera, y, guess = grey
    method = METHODS["twist"](iterations=20, weight=0.02, decay=1)
    low, high = method.EIGENVALUES
    rho = (1 - low / high) / (1 + low / high)
    alpha = 2 / (1 + (1 - rho**2) ** 0.5)
    beta = 2 * alpha / (low + high)
    x = before = guess
    for _ in range(20):
        x, before = (1 - alpha) * before + (alpha - beta) * x + beta * smoothed(cf.GAPStep()(x, y, camera), 0.02), x
    assert error(iterate(method, camera, y, guess), x) < 1e-4


def test_plug_and_play_with_total_variation_is_gap_tv():
    camera, y, _ = measured()
    seen = []

    def denoiser(cube, weight):
        seen.append((cube.shape, weight))
        return smoothed(cube[0], weight)[None]

    options = {"iterations": 5, "weight": 0.4, "decay": 0.25}
    ours = cf.reconstruct(y, camera, method="pnp", denoiser=denoiser, **options)
    assert error(ours, cf.reconstruct(y, camera, method="gap-tv", **options)) < 1e-5
    assert seen[::2] == [((1, 8, 32, 40), pytest.approx(weight)) for weight in (0.4, 0.2, 0.1)]


def test_plug_and_play_refuses_a_bad_denoiser():
    camera, y, _ = measured()
    with pytest.raises(TypeError, match="denoiser"):
        cf.reconstruct(y, camera, method="pnp")
    with pytest.raises(ValueError, match="denoiser to return"):
        cf.reconstruct(y, camera, method="pnp", denoiser=lambda cube, _: cube[:, :1])
    with pytest.raises(ValueError, match="NaN"):
        cf.reconstruct(y, camera, method="pnp", denoiser=lambda cube, _: cube * torch.nan)


def cameras():
    mask = cf.random_mask((32, 40), generator=torch.Generator().manual_seed(1))
    per_band = torch.stack([mask.roll(band, 1) for band in range(8)])
    return {
        "upwards": cf.CASSI(mask, 8, -1, axis="height"),
        "prism": cf.CASSI(mask, offsets=[0, 1.7, 3.2, 4.6, 5.9, 7.1, 8.2, 9.25]),
        "dual disperser": cf.CASSI(per_band, step=0),
        "with margins": cf.CASSI(cf.shear(per_band, step=1).clamp_min(0.05), step=1, sheared=True),
        "negative values": cf.CASSI(mask - 0.05, 8, 1.5),
    }


@pytest.mark.parametrize("method", TV_METHODS)
@pytest.mark.parametrize("name", cameras())
def test_any_camera(name, method):
    camera, truth = cameras()[name], patchwork(8, 32, 40)
    y = camera(truth)
    cube = cf.reconstruct(y, camera, method=method)
    assert error(cube, truth) < 0.15
    assert error(camera(cube), y) < 0.03


@pytest.mark.parametrize("method", TV_METHODS)
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 5, 6), (3, 1, 9), (40, 4, 3)])
def test_tiny_scenes_and_an_open_aperture_stay_stable(method, shape):
    camera = cf.CASSI(torch.ones(shape[1:]), shape[0])
    y = camera(0.5 + 0.1 * torch.rand(shape))
    assert error(camera(cf.reconstruct(y, camera, method=method, iterations=300, tolerance=0)), y) < 0.06


@pytest.mark.parametrize("method", TV_METHODS)
def test_backends_agree(method):
    camera, y, _ = measured(height=6, width=10)
    native = cf.reconstruct(y, camera, method=method, iterations=12, device="cpu")
    with cf.backend("torch"):
        assert error(cf.reconstruct(y, camera, method=method, iterations=12), native) < 1e-4


def test_the_triton_kernels_give_the_same_cube():
    pytest.importorskip("triton")
    camera, y, _ = measured(bands=3, height=4, width=9)
    native = cf.reconstruct(y, camera, iterations=2, device="cpu")
    with cf.backend("triton"):
        assert error(cf.reconstruct(y, camera, iterations=2), native) < 1e-5


@pytest.mark.parametrize("noise", [0, 0.01, 0.05])
def test_the_default_is_far_better_than_gap_tv(noise):
    camera, y, truth = measured(28, 48, 96)
    y = y + noise * y.max() * torch.randn_like(y)
    errors = [error(cf.reconstruct(y, camera, method=method), truth) for method in ("spectral-tv", "gap-tv")]
    assert errors[0] < 0.8 * errors[1]


def test_the_default_resolves_a_laser_line():
    camera, _, patches = measured(28, 32, 64)
    truth = patches * (torch.arange(28) == 9)[:, None, None]
    named, reconstructor = (cf.Reconstructor(camera, method=name, iterations=100) for name in ("spectral-tv", None))
    named(camera(truth))
    cube = reconstructor(camera(truth))
    assert named.methods_used == ["spectral-tv"] and reconstructor.methods_used == ["gap-tv"]
    assert error(cube, truth) < 0.15
    assert error(camera(cube), camera(truth)) < 0.01


def test_a_saturated_colour_needs_few_iterations():
    camera, _, patches = measured(28, 48, 96)
    truth = patches.mean(0) * (-(((torch.arange(28) - 13) / 4) ** 2)).exp()[:, None, None]
    few, many = (error(cf.reconstruct(camera(truth), camera, iterations=count), truth) for count in (30, 300))
    assert few < 1.5 * many


def test_the_work_grows_no_faster_than_the_bands_but_a_warm_start_keeps_its_components():
    assert [METHODS["spectral-tv"]().kept(bands) for bands in (6, 28, 100, 1000)] == [6, 10, 16, 16]
    assert cf.WarmStarted(cf.TEPNet(1)).solver.kept(100) == 35


def test_a_high_cap_on_the_iterations_takes_no_memory():
    camera, y, _ = measured()
    assert error(camera(cf.reconstruct(y, camera, method="gap-tv", iterations=10**15)), y) < 0.01


def test_components_limit_the_spectra():
    camera, y, _ = measured()
    cube = cf.reconstruct(y, camera, components=1)
    torch.testing.assert_close(cube, cube[:1].expand_as(cube))


@pytest.mark.parametrize("method", TV_METHODS)
def test_noise_at_dim_detector_pixels_is_not_amplified(method):
    camera, _, truth = measured()
    camera.mask.clamp_(min=0.005)  # as dark as real masks get
    y = camera(truth)
    assert camera.gram().min() < 1e-4
    noisy = y + 0.05 * torch.randn_like(y) * (camera.gram() < 1e-3)
    clean, disturbed = (cf.reconstruct(frame, camera, method=method) for frame in (y, noisy))
    assert (clean - disturbed).abs().max() < (noisy - y).abs().max()  # an exact projection multiplies it by 200


def test_progress_counts_iterations_across_frames():
    camera, y, _ = measured()
    calls = []
    cf.reconstruct(torch.stack([y, y]), camera, iterations=25, progress=lambda *call: calls.append(call))
    assert calls == [(done, 50) for done in (10, 20, 25, 35, 45, 50)]


def test_stops_once_converged(monkeypatch):
    camera, y, _ = measured()
    full = cf.reconstruct(y, camera, method="gap-tv", iterations=1000, tolerance=0)
    denoise, calls, reports = total_variation.denoise, [], []
    monkeypatch.setattr(total_variation, "denoise", lambda *a, **k: calls.append(1) or denoise(*a, **k))
    stopped = cf.reconstruct(y, camera, method="gap-tv", iterations=1000, progress=lambda *call: reports.append(call))
    assert Method.ROUND < len(calls) < 500
    assert reports[-1] == (1000, 1000)
    assert error(stopped, full) < 5e-3


@pytest.mark.parametrize("method", TV_METHODS)
def test_replayed_rounds_follow_the_frame_and_the_mask(replaying_device, method):
    camera, _, truth = measured()
    reconstructor = cf.Reconstructor(camera, method=method, iterations=25, device=replaying_device)
    results = []
    for _ in range(5):
        camera.mask.copy_(camera.mask.roll(1, 0))
        results.append((camera.mask.clone(), reconstructor(camera(truth))))
    for mask, cube in results:
        fresh = camera.with_mask(mask)
        assert error(cube, cf.reconstruct(fresh(truth), fresh, method=method, iterations=25, device="cpu")) < 1e-4


@pytest.mark.parametrize(("method", "psnr"), [("gap-tv", 24.45), ("spectral-tv", 28.5)])
def test_validation_case(real_data, method, psnr):
    truth, mask = validation_case(real_data)
    camera = cf.CASSI(mask)
    assert cf.metrics.psnr(cf.reconstruct(camera(truth), camera, method=method), truth) >= psnr
