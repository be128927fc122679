import copy
import functools
import pickle

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import cassi_fast as cf
from benchmarks.reference import Reference
from cassi_fast.models.ldm_dun.published import from_published, published_names
from tests.golden import checkpoint
from tests.tools import relative_error, saved_bytes

SMALL = {"bands": 4, "width": 8}


def capture(batch=2, height=9, width=11, bands=4, **geometry):
    camera = cf.CASSI(torch.rand(height, width) + 0.1, bands, **geometry)
    truth = torch.rand(batch, bands, height, width)
    return camera(truth), camera, truth


def disturbed(model):
    """Some models start with a last layer of zeros, which would hide all before it."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize(
    ("variant", "stages", "bands", "step", "size"),
    [("sim3", 3, 4, 1, (13, 37)), ("simN", 4, 31, 2, (18, 9)), ("real3", 3, 3, 3, (33, 21))],
)
def test_matches_the_reference_at_other_sizes(variant, stages, bands, step, size):
    reference = Reference(variant, stages, bands=bands, step=step)
    imported = from_published(reference.checkpoint(), stages)
    model = cf.LDMDUN(**vars(imported.config) | {"offsets": None, "step": step})
    model.load_state_dict(imported.state_dict())
    y, camera, truth = capture(2, *size, bands, step=step)
    noise, phi = torch.randn(2, 16, 256), camera.sheared_mask()
    assert relative_error(model(y, camera, noise=noise), reference(y, phi, noise)) < 1e-5

    model.loss(y, camera, truth, noise=noise).backward()
    reference.loss(y, phi, truth, noise).backward()
    names = published_names(model)
    pairs = [(p.grad, reference.get_parameter(names[n]).grad) for n, p in model.named_parameters() if p.requires_grad]
    assert relative_error(*zip(*pairs, strict=True)) < 1e-4


@pytest.mark.parametrize(
    "settings",
    [
        *({"projection": name} for name in ("learned", "corrected-gap", "gap", "hqs", "pgd")),
        {"prior": "last"},
        {"prior": "none"},
        {"diffusion_training": "separate"},
        {"phase": 1},
        {"stages": 1},
        {"stages": 4, "shared": False},
        {"stages": 5, "prior": "all"},
    ],
    ids=str,
)
def test_every_ablation_trains_all_of_its_weights(settings):
    model = disturbed(cf.LDMDUN(**{"stages": 2} | SMALL | settings))
    y, camera, truth = capture()
    noise, trained = torch.randn(16, 256), [p for p in model.parameters() if p.requires_grad]
    loss = model.loss(y, camera, truth, noise=noise)
    gradients = torch.autograd.grad(loss, trained)  # raises for a weight that is not used
    with cf.backend("torch"):
        expected = torch.autograd.grad(model.loss(y, camera, truth, noise=noise), trained)
    assert relative_error(gradients, expected) < 1e-3
    with torch.no_grad():
        for parameter, gradient in zip(trained, gradients, strict=True):
            parameter -= 1e-5 * gradient.sign()
        assert model.loss(y, camera, truth, noise=noise) < loss


def test_the_prior_and_the_sharing_are_where_they_are_asked_for():
    def priors(**settings):
        return [denoiser.blocks[0].with_prior for denoiser in cf.LDMDUN(**SMALL, **settings).denoisers]

    assert priors() == [True] * 3
    assert priors(stages=9) == [False, False, True]
    assert priors(stages=4, shared=False, prior="all") == [True] * 4
    assert priors(prior="none") == [False] * 3
    assert cf.LDMDUN(stages=5, **SMALL).config.stage_weights == [0, 1, 1, 1, 2]


def test_a_perfect_noise_predictor_recovers_the_prior():
    diffusion = cf.LDMDUN(1, diffusion_training="separate", **SMALL).diffusion.double()
    prior, z = torch.randn(2, 16, 256, dtype=torch.float64)
    for of_prediction, of_z, signal, spread, _ in diffusion.schedule:
        z = of_prediction * (z - signal * prior) / spread + of_z * z
    assert relative_error(z, prior) < 1e-5


@pytest.mark.parametrize("projection", ["gap", "corrected-gap"])
@pytest.mark.parametrize("scaling", ["mean", "peak", "none"])
def test_an_untrained_gap_model_explains_the_measurement(projection, scaling):
    y, camera, _ = capture()
    model = cf.LDMDUN(2, projection=projection, scaling=scaling, **SMALL)
    assert relative_error(camera(model(40 * y, camera)), 40 * y) < 1e-5


@pytest.mark.parametrize(
    "geometry", [{"step": -1, "axis": "height"}, {"offsets": [0, 1.5, 2.25, 4], "projection": "gap"}], ids=str
)
def test_other_optics(geometry):
    y, camera, truth = capture(**{name: value for name, value in geometry.items() if name != "projection"})
    model = disturbed(cf.LDMDUN(2, **SMALL, **geometry))
    with cf.backend("torch"):
        expected = model(y, camera)
    assert expected.shape == truth.shape
    assert relative_error(model(y, camera), expected) < 1e-5


@pytest.mark.parametrize("size", [(1, 1), (1, 20), (3, 2)])
def test_tiny_scenes(size):
    y, camera, truth = capture(1, *size)
    x = cf.LDMDUN(2, **SMALL)(y[0], camera)
    assert x.shape == truth.shape[1:]
    assert x.isfinite().all()


@pytest.mark.parametrize("projection", ["learned", "gap"])
def test_an_empty_batch(projection):
    y, camera, truth = capture(0)
    assert cf.LDMDUN(2, projection=projection, **SMALL)(y, camera).shape == truth.shape


def test_runs_in_forked_loader_workers():
    y, camera, _ = capture(2, 40, 40)
    run = torch.no_grad()(functools.partial(cf.LDMDUN(1, **SMALL), camera=camera))
    expected = run(y)  # starts this process's threads, which a forked one lacks
    loader = torch.utils.data.DataLoader(
        y, None, collate_fn=run, num_workers=1, multiprocessing_context="fork", timeout=60
    )
    assert relative_error(torch.stack(list(loader)), expected) < 1e-5


def test_a_sample_does_not_depend_on_its_batch_and_dark_pixels_give_no_nan():
    masks = (torch.rand(3, 1, 9, 11) > 0.6).float()
    camera = cf.CASSI(masks, 4)
    y, model = camera(torch.rand(3, 4, 9, 11)), cf.LDMDUN(2, **SMALL)
    assert (camera.gram() == 0).any()
    alone = model(y[1], cf.CASSI(masks[1, 0], 4))
    assert relative_error(model(y, camera)[1], alone) < 1e-5


@pytest.mark.parametrize("projection", ["learned", "gap"])
def test_gradients_reach_a_learned_mask(projection):
    model = disturbed(cf.LDMDUN(2, projection=projection, **SMALL))
    camera, truth = cf.CASSI(torch.nn.Parameter(torch.rand(9, 11) + 0.1), 4), torch.rand(2, 4, 9, 11)

    def gradient():
        return torch.autograd.grad(model(camera(truth), camera).square().sum(), camera.mask)

    assert relative_error(gradient(), cf.backend("torch")(gradient)()) < 1e-4


def test_changed_weights_count_at_once():
    y, camera, _ = capture()
    model = cf.LDMDUN(1, **SMALL)
    with torch.no_grad():
        model(y, camera)
        for parameter in model.parameters():
            parameter.data.mul_(1.1)  # leaves no trace in the version counter
        assert torch.equal(model(y, camera), pickle.loads(pickle.dumps(model))(y, camera))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision(dtype):
    y, camera, truth = capture()
    model = cf.LDMDUN(2, **SMALL)
    expected = model(y, camera)
    with torch.autocast("cpu", dtype):
        assert relative_error(model(y, camera), expected) < 0.02
        loss = model.loss(y, camera, truth)
    loss.backward()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)
    assert relative_error(copy.deepcopy(model).to(dtype)(y, camera), expected) < 0.05


def test_compiles_as_one_graph():
    y, camera, truth = capture()
    model, noise = cf.LDMDUN(1, **SMALL), torch.randn(16, 256)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    losses = [
        loss(y, camera, truth, noise=noise)
        for loss in (torch.compile(model.loss, fullgraph=True, backend="aot_eager"), model.loss)
    ]
    assert relative_error(*(torch.autograd.grad(loss, trained) for loss in losses)) < 1e-5


def test_saves_a_fraction_of_the_references_activations():
    y, camera, truth = capture(1, 64, 64, 28)
    reference, noise = Reference(), torch.randn(1, 16, 256)
    model = from_published(reference.checkpoint())
    theirs = saved_bytes(lambda: reference.loss(y, camera.sheared_mask(), truth, noise), reference)
    assert saved_bytes(lambda: model.loss(y, camera, truth), model) < theirs / 4


def test_phase_two_starts_from_phase_one():
    first = cf.LDMDUN(2, phase=1, **SMALL)
    second = first.start_phase_two()
    assert all(torch.equal(tensor, second.state_dict()[name]) for name, tensor in first.state_dict().items())
    assert not any(parameter.requires_grad for parameter in second.truth_encoder.parameters())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, y, c: m(y[..., 1:], c), r"shape \(9, 17\), got \(2, 9, 16\)"),
        (lambda m, y, c: m(y.int(), c), "floats on cpu, got torch.int32"),
        (lambda m, y, c: m(y, cf.CASSI(c.mask, 4, step=-2)), r"made for 4 bands at offsets \[0, 2, 4, 6\]"),
        (lambda m, y, c: m(y, c, noise=torch.zeros(3)), r"noise of shape \(16, 256\)"),
        (lambda m, y, c: m.loss(y, c, torch.zeros(2, 4, 9, 9)), r"true cube of shape \(2, 4, 9, 11\)"),
        (lambda m, y, c: cf.LDMDUN(1, phase=1, **SMALL)(y, c), "phase-1 model .* cannot reconstruct"),
        (lambda m, y, c: cf.LDMDUN(projection="admm"), "projection to be one of"),
        (lambda m, y, c: cf.LDMDUN(step=1.5), "whole offsets"),
        (lambda m, y, c: from_published(checkpoint("simN-phase2")), "pass stages="),
        (lambda m, y, c: from_published(checkpoint("sim3-phase2"), 5), "has 3 stages"),
        (lambda m, y, c: from_published({"model": {}}), "published LDM-DUN checkpoint"),
    ],
)
def test_bad_input_is_explained(call, message):
    y, camera, _ = capture()
    with pytest.raises(ValueError, match=message):
        call(cf.LDMDUN(1, **SMALL), y, camera)


@pytest.mark.parametrize("backward", [False, True])
def test_flops_are_those_of_the_reference(backward):
    """Two small matrices in each block are folded into its attention, which saves a little."""

    def flops(loss):
        with FlopCounterMode(display=False) as counter:
            value = loss()
            if backward:
                value.backward()
        return counter.get_total_flops()

    y, camera, truth = capture(1, 32, 32, 28)
    reference, noise = Reference(), torch.randn(1, 16, 256)
    model = from_published(reference.checkpoint())
    ours = flops(lambda: model.loss(y, camera, truth, noise=noise))
    assert 0.96 < ours / flops(lambda: reference.loss(y, camera.sheared_mask(), truth, noise)) < 1.01
