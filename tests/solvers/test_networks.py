import copy
import pickle

import pytest
import torch

import cassi_fast as cf
from benchmarks.reference import Reference
from cassi_fast.ops.replay import EAGER_CALLS
from cassi_fast.reconstruction import choosing
from tests.networks import Awkward, Plain
from tests.solvers.scenes import error, measured


def small(warm_start=0, **settings):
    model = cf.LDMDUN(2, **{"bands": 8, "width": 8, "projection": "gap", "prior": "none"} | settings)
    for denoiser in model.denoisers:
        torch.nn.init.normal_(denoiser.get_parameter("mapping"), std=0.1)
    return (cf.WarmStarted(model, iterations=warm_start) if warm_start else model).requires_grad_(False)


def published(folder, variant, **settings):
    reference = Reference(variant, 3, **settings).eval().requires_grad_(False)
    torch.save(reference.checkpoint(), folder / "published.pth")
    return folder / "published.pth"


@pytest.mark.parametrize("exposure", [0.3, 1])
def test_frames_in_range_give_exactly_the_published_function(tmp_path, exposure):
    camera, y, _ = measured(28, 16, 24)
    camera.mask.mul_(0.95)
    path = published(tmp_path, "sim3")
    with torch.no_grad():
        expected = cf.load(path)(y * exposure, camera)
    assert torch.equal(cf.reconstruct(y * exposure, camera, weights=path, device="cpu"), expected)


def test_a_model_for_real_captures_gives_its_cube_times_the_best_gain(tmp_path):
    camera, y, _ = measured(28, 16, 24)
    path = published(tmp_path, "real3")
    with torch.no_grad():
        raw = cf.load(path)(y, camera)
    gain = torch.linalg.lstsq(camera(raw).reshape(-1, 1), 4095 * y.reshape(-1, 1)).solution
    assert error(cf.reconstruct(4095 * y, camera, weights=path, device="cpu"), gain * raw) < 1e-4


@pytest.mark.parametrize("method", ["ldm-dun", "tep-net"])
def test_a_file_gives_what_its_model_gives(tmp_path, method):
    camera, y, _ = measured()
    model = small() if method == "ldm-dun" else cf.TEPNet(stages=1, bands=8).requires_grad_(False)
    cf.save(model, tmp_path / "model.safetensors")
    reconstructor = cf.Reconstructor(camera, weights=str(tmp_path / "model.safetensors"), device="cpu")
    calls = []
    cubes = reconstructor(torch.stack([y, y]), progress=lambda *call: calls.append(call))
    assert reconstructor.method == method
    assert torch.equal(cubes[1], model(y, camera))
    assert calls == [(1, 2), (2, 2)]


def test_weights_that_cannot_serve_are_refused_before_any_frame(tmp_path):
    camera, _, _ = measured()
    cf.save(small(prior="all", phase=1), tmp_path / "first.safetensors")
    for kind, message, arguments in [
        (ValueError, "phase-1", {"weights": tmp_path / "first.safetensors"}),
        (ValueError, "made for 6 bands", {"weights": small(bands=6)}),
        (ValueError, "along the height", {"weights": small(axis="height")}),
        (ValueError, "got weights for ldm-dun", {"weights": small(), "method": "tep-net"}),
        (ValueError, "training-free", {"weights": small(), "method": "gap-tv"}),
        (ValueError, "9 stages", {"weights": small(), "stages": 9}),
        (TypeError, "got iterations", {"weights": small(), "iterations": 9}),
        (TypeError, "got OrderedDict", {"weights": small().state_dict()}),
        (TypeError, "got Identity", {"weights": torch.nn.Identity()}),
        (FileNotFoundError, "missing.pth", {"weights": tmp_path / "missing.pth"}),
    ]:
        with pytest.raises(kind, match=message):
            cf.Reconstructor(camera, **arguments)


def test_only_anycam_has_built_in_weights():
    camera, _, _ = measured()
    assert cf.Reconstructor(camera).method == cf.Reconstructor(camera, method="anycam").method == "anycam"
    assert cf.Reconstructor(camera, iterations=5).method == "spectral-tv"
    with pytest.raises(ValueError, match="expected weights for ldm-dun"):
        cf.Reconstructor(camera, method="ldm-dun")


def test_precision_chooses_the_autocast_around_the_network():
    camera, y, _ = measured()
    model, seen = small(), []
    model.register_forward_hook(lambda *_: seen.append(torch.is_autocast_enabled("cpu")))
    exact = cf.reconstruct(y, camera, weights=model)
    narrow = cf.reconstruct(y, camera, weights=model, precision="bfloat16")
    with torch.autocast("cpu"):
        assert torch.equal(cf.reconstruct(y, camera, weights=model, precision="float32"), exact)
    assert seen == [False, True, False]
    assert narrow.dtype == torch.float32
    assert error(narrow, exact) < 0.05


@pytest.mark.parametrize("settings", [{}, {"projection": "learned", "prior": "all"}, {"warm_start": 3}])
def test_replays_follow_the_weights_and_the_mask(replaying_device, settings):
    camera, _, truth = measured(height=16, width=16)
    model = small(**settings).to(replaying_device)
    reconstructor = cf.Reconstructor(camera, weights=model)
    for _ in range(2):
        for _ in range(EAGER_CALLS + 2):
            camera.mask.copy_(camera.mask.roll(1, 0))
            cube = reconstructor(camera(truth))
        assert error(cube, cf.Reconstructor(camera, weights=model)(camera(truth))) < 1e-5
        getattr(model, "network", model).denoisers[-1].get_parameter("mapping").mul_(2)


def test_the_built_in_weights_replay(replaying_device):
    camera, y, _ = measured(28, 16, 16)
    reconstructor = cf.Reconstructor(camera, device=replaying_device)
    first = reconstructor(y)
    for _ in range(EAGER_CALLS + 1):
        reconstructor(y.flip(0))
    assert error(reconstructor(y), first) < 1e-4


@pytest.mark.parametrize("source", ["model", "file", "built in"])
def test_repeated_calls_of_the_function_replay_and_follow_changes(recorded_graphs, tmp_path, monkeypatch, source):
    camera, _, truth = measured(height=16, width=16)
    model, path = small(warm_start=2), tmp_path / "model.safetensors"
    monkeypatch.setattr(choosing, "BUILT_IN_WEIGHTS", path)
    weights = {"model": model, "file": path, "built in": None}[source]
    for graphs in (1, 2):
        cf.save(model, path)
        for _ in range(EAGER_CALLS + 2):
            camera = camera.with_mask(camera.mask.roll(1, 0))
            cube = cf.reconstruct(camera(truth), camera, weights=weights)
        assert [graph.replays for graph in recorded_graphs] == [2] * graphs
        assert torch.equal(cube, cf.Reconstructor(camera, weights=weights)(camera(truth)))
        model.network.denoisers[-1].get_parameter("mapping").mul_(2)


def test_the_function_follows_a_camera_with_other_optics(recorded_graphs):
    model, truth = Plain(8), torch.rand(8, 8, 8)
    model.replayable = True
    for step in (1, -1):
        camera = cf.CASSI(torch.rand(8, 8), bands=8, step=step)
        for _ in range(EAGER_CALLS + 2):
            cube = cf.reconstruct(camera(truth), camera, weights=model)
        assert torch.equal(cube, model(camera(truth[None]), camera)[0])
    assert len(recorded_graphs) == 2


@pytest.mark.parametrize("kind", ["own", "hooked"])
def test_other_peoples_python_runs_in_every_call(recorded_graphs, kind):
    camera, y, _ = measured(height=16, width=16)
    model = Plain(8) if kind == "own" else small()
    if kind == "hooked":
        model.denoisers[0].register_forward_hook(lambda *_: None)
    for _ in range(EAGER_CALLS + 1):
        cf.reconstruct(y, camera, weights=model)
    assert not recorded_graphs


def test_any_module_runs_in_evaluation_mode_and_is_left_as_it_was():
    camera, y, _ = measured(4)
    model = Awkward()
    model.mix.eval()
    before, expected = copy.deepcopy(model), copy.deepcopy(model).eval()(y[None], camera)[0]
    reconstructor = cf.Reconstructor(camera, weights=model)
    assert reconstructor.method == "Awkward"
    assert torch.equal(reconstructor(y), expected)
    assert torch.equal(pickle.loads(pickle.dumps(reconstructor))(y), expected)
    assert [part.training for part in model.modules()] == [part.training for part in before.modules()]
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("result", "message"), [(lambda x: x, None), (lambda x: x[:, :1], r"got \(1, 1, "), (lambda x: [x], "got a list")]
)
def test_a_module_without_weights_serves_if_it_returns_cubes(result, message):
    class Adjoint(torch.nn.Module):
        def forward(self, y, camera):
            return result(camera.adjoint(y))

    camera, y, _ = measured()
    if message:
        with pytest.raises(ValueError, match=f"expected Adjoint to return cubes.*{message}"):
            cf.reconstruct(y, camera, weights=Adjoint())
    else:
        assert error(cf.reconstruct(4095 * y, camera, weights=Adjoint()), 4095 * camera.adjoint(y)) < 1e-6


@pytest.mark.gpu
def test_results_come_back_to_the_frames_device_and_the_model_stays():
    camera, y, _ = measured()
    model = small()
    on_cpu = cf.reconstruct(y, camera, weights=model)
    assert error(cf.reconstruct(y.numpy(), camera, weights=model, device="cuda"), on_cpu) < 1e-2
    assert cf.reconstruct(y.cuda(), camera, weights=model, device="cuda").is_cuda
    assert next(model.parameters()).is_cpu
