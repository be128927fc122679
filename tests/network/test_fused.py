"""A fused function does what it would do without the decorator."""

import gc
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import cassi_fast as cf
from cassi_fast.models.ldm_dun import trident
from cassi_fast.ops.fused import Image, Weight, eagerly, fused, native, steps
from tests.tools import relative_error

SCALE = [2.0]


@pytest.fixture
def programs(monkeypatch):
    """Those that the native kernels have run."""
    seen, run = [], native.run
    monkeypatch.setattr(native, "run", lambda program, *tensors: (seen.append(program), run(program, *tensors)))
    return seen


def image(*shape):
    return torch.randn(shape or (2, 6, 4, 10), requires_grad=True)


def check(function, *tensors, **options):
    """Against the undecorated function in float64."""

    def outcome(run, dtype):
        leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in tensors]
        results = run(*(leaf * 1 for leaf in leaves), **options)
        results = results if isinstance(results, tuple) else (results,)
        assert all(type(result) is torch.Tensor and result.dtype is dtype for result in results)
        loss = sum((result * torch.arange(result.numel()).view(result.shape).cos()).sum() for result in results)
        return *results, *torch.autograd.grad(loss, leaves)

    for actual, expected in zip(outcome(fused(function), torch.float32), outcome(function, torch.float64), strict=True):
        assert actual.shape == expected.shape
        assert relative_error(actual, expected) < 1e-5


def test_functions_with_one_name_stay_apart():
    def make(factor):
        @fused
        def feed_forward(x: Image) -> Image:
            return x * factor

        return feed_forward

    x, layer = image(), cf.nn.FeedForward(6)
    before, double, triple = layer(x), make(2.0), make(3.0)
    assert torch.equal(double(x), 2 * x)
    assert torch.equal(triple(x), 3 * x)
    assert torch.equal(layer(x), before)


def test_what_a_function_reads_counts_at_once(monkeypatch):
    x, held = image(), {"bias": torch.ones(6, 1, 1)}
    function = fused(lambda x: x * SCALE[0] + held["bias"])
    function(x)
    monkeypatch.setitem(globals(), "SCALE", [4.0])
    held["bias"] = torch.zeros(6, 1, 1)
    assert torch.equal(function(x), 4 * x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.inner = 1.0, cf.nn.FeedForward(6)
        self.layers = nn.Sequential(nn.Conv2d(6, 6, 3, padding=1), nn.ReLU(inplace=True), nn.Dropout(1.0))

    @fused
    def forward(self, x):
        return self.inner(x + self.layers(x) * self.gain)


@pytest.mark.parametrize("compiled", [False, True])
def test_what_a_module_holds_counts_at_once(compiled, programs):
    block, x = Block(), image()
    run = torch.compile(block, fullgraph=True, backend="aot_eager") if compiled else block
    changes = [block.eval, lambda: setattr(block, "gain", 3.0), lambda: block.layers.append(nn.Tanh()), block.train]
    for change in changes:
        change()
        programs.clear()
        assert relative_error(run(x), cf.backend("torch")(block)(x)) < 1e-6
        assert programs


@pytest.mark.parametrize(
    "change",
    [
        lambda block, _: setattr(block.merge, "activated", True),
        lambda block, _: setattr(block, "feed_forward", nn.Tanh()),
        lambda block, _: setattr(block.spatial, "norm", block.spectral.norm),
        lambda block, _: setattr(block.feed_forward, "depthwise", nn.Parameter(torch.randn(126, 1, 5, 5))),
        lambda block, _: setattr(block.feed_forward, "forward", lambda x: x),
        lambda block, patch: patch.setattr(trident.Merge, "_activate", lambda self, t: t * 2),
        lambda block, patch: patch.setattr(trident, "gelu", steps.relu),
    ],
)
def test_our_own_layers_are_recorded_again_only_after_a_change(change, monkeypatch):
    block, inputs = cf.nn.TridentBlock(24, merge="two-step"), (image(1, 24, 4, 6), image(1, 4, 256))
    nn.init.normal_(block.spectral.norm)
    before = block(*inputs)
    with monkeypatch.context() as patch:
        patch.delattr("cassi_fast.ops.fused.operation.Tape")
        assert torch.equal(block(*inputs), before)
    change(block, monkeypatch)
    expected = cf.backend("torch")(block)(*inputs)
    assert relative_error(block(*inputs), expected) < 1e-5 < 1e-4 < relative_error(before, expected)


def test_one_compiled_graph_serves_all_sizes(programs):
    block = cf.nn.FeedForward(6)
    run = torch.compile(block, fullgraph=True, backend="aot_eager", dynamic=True)
    run(image(2, 6, 4, 10))
    with torch.compiler.set_stance("fail_on_recompile"):
        x = image(3, 6, 7, 9)
        assert torch.equal(run(x), block(x))
    assert len(programs) == 3


@pytest.mark.parametrize("width", [32, 33])
def test_slices_of_a_concatenation(width):
    def function(x, weight):
        v = steps.gated_gelu(steps.scale_border(x, 1.5))
        a, b = steps.halves(steps.concat(x, x))
        return steps.halves(steps.concat(x, v, v))[0], b, steps.convolve(a, weight)

    check(function, image(1, 6, 7, width), image(6, 6, 3, 3))


def test_keywords_keep_their_type():
    def function(x: Image, weight: Weight, *, g: float = 1.0, form: str = "relu") -> Image:
        return getattr(steps, form)(steps.convolve(x, weight)) * g

    check(function, image(), image(6), g=0.5, form="tanh")


def in_place(x):
    alias = y = x * 2
    y += x
    y.sub_(1)
    view = y.flatten(2)
    y.mul_(3)
    y[:, 0] = 1
    return alias, view


def without_gradient(x):
    y = x * x
    with torch.no_grad():
        z = y + x
    return y * z + y.detach()


def window_attention(x):
    q, k, v = (part.flatten(2).unflatten(2, (-1, 5)).permute(0, 2, 3, 1) for part in F.gelu(x).chunk(3, 1))
    return F.silu(F.scaled_dot_product_attention(q, k, v).permute(0, 3, 1, 2).reshape(2, 2, 4, 10))


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x: steps.pixel_mean(x) * 2.0, id="a sum as a tensor"),
        pytest.param(lambda x: (steps.gram(x, x, 2) / 40).softmax(-1).mT, id="a Gram matrix"),
        pytest.param(lambda x: x * 2 if (x * x).sum() > 1 else x, id="a branch on values"),
        pytest.param(lambda x: (x * 2)[x > 0], id="a shape that depends on values"),
        pytest.param(lambda x: (x + 1) / (x + 1).abs().max().item(), id="a number"),
        pytest.param(lambda x: (x + 1).max(1, keepdim=True).values * x, id="named results"),
        pytest.param(lambda x: torch.add(x * 2, x, alpha=3) + F.gelu(x, approximate="tanh"), id="other arguments"),
        pytest.param(lambda x: F.conv2d(x + 1, x[:1, :, :3, :3], dilation=1, padding=2), id="an image as a weight"),
        pytest.param(lambda x: F.interpolate(x + 1, scale_factor=2, mode="bilinear", align_corners=True), id="corners"),
        pytest.param(lambda x: torch.where(x * 2 > 0, x * x, 0.5) * (x < 1), id="booleans"),
        pytest.param(lambda x: F.pad(x * 2, (1, 2, 0, 1), mode="reflect").tanh().view(2, -1), id="other sizes"),
        pytest.param(lambda x: cf.unshear(cf.shear(x * 2, 1) * 3, 1), id="the camera's operations"),
        pytest.param(lambda x: F.instance_norm(x, None, None, x[0, :, 0, 0], x[1, :, 0, 0]), id="instance norm"),
        pytest.param(lambda x: np.float32(2) * (x * np.float64(3)), id="NumPy's numbers"),
        in_place,
        without_gradient,
        window_attention,
    ],
)
def test_plain_torch_between_steps(function, programs):
    check(function, image())
    assert programs


def test_batch_norm_keeps_its_statistics():
    norms, x = [nn.BatchNorm2d(6) for _ in range(2)], image()
    seen = fused(lambda x: (norms[0](x + 1), norms[0].running_mean.clone()))(x)
    torch.testing.assert_close(seen, (norms[1](x + 1), norms[1].running_mean))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def test_eagerly_gives_real_tensors():
    check(lambda x: eagerly(Reversed.apply)(x * 2) * 3 + x, image())


def changes_a_weight(x):
    weight = torch.ones(6)
    y = steps.convolve(x, weight)
    weight += 1
    return y


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: Reversed.apply(x * 2), r"eagerly\(Function.apply\)"),
        (lambda x: steps.halves(x * 2)[0].relu_(), "write relu_ out of place"),
        (lambda x: (x * 2)[:, :2].flatten(2).zero_(), "write zero_ out of place"),
        (changes_a_weight, "changed a tensor in place after a step had read it"),
    ],
)
def test_what_would_differ_from_pytorch_is_refused(function, message):
    with pytest.raises(RuntimeError, match=message):
        fused(function)(image())
    check(steps.gelu, image())


def test_lazy_tensors_have_their_values():
    x, function = torch.randn(2, 6, 4, 10, dtype=torch.complex64), fused(lambda a, b: steps.convolve(a, b) + a)
    negated, weight = x.conj().imag, image(6)
    assert negated.is_neg()
    assert torch.equal(function(negated, weight), function(-x.imag, weight))
    assert torch.equal(cf.shear(negated), cf.shear(-x.imag))
    gradients = [torch.autograd.grad(function(x.real, weight), weight, probe)[0] for probe in (negated, -x.imag)]
    assert torch.equal(*gradients)
    assert not function(torch._efficientzerotensor(x.shape), weight).any()


def test_an_unused_result_has_no_say_in_the_gradient():
    x = image()
    used, _ = fused(lambda x: (x * 2, x.relu().sqrt()))(x)
    assert (torch.autograd.grad(used.sum(), x)[0] == 2).all()


def test_batched_gradients():
    layer, x, probes = cf.nn.FeedForward(6), image(), torch.randn(3, 2, 6, 4, 10)
    (batched,) = torch.autograd.grad(layer(x), x, probes, is_grads_batched=True)
    assert relative_error(batched[1], torch.autograd.grad(layer(x), x, probes[1])[0]) < 1e-5


@pytest.mark.parametrize(("forward", "inside", "backward"), [("torch", 0, None), (None, 0, "torch"), (None, 1, None)])
def test_a_checkpoint_recomputes_on_its_own_backend(forward, inside, backward):
    layer, x = cf.nn.FeedForward(6), image()

    def function(x):
        return cf.shear(layer((cf.backend("torch")(layer) if inside else layer)(x)))

    with cf.backend(forward):
        expected = torch.autograd.grad(function(x).square().sum(), x)
        loss = checkpoint(function, x, use_reentrant=False).square().sum()
    with cf.backend(backward):
        assert torch.equal(torch.autograd.grad(loss, x)[0], expected[0])


@pytest.mark.parametrize("name", ["spatial.mobile", "spectral", "exchange", "prior", "merge", "feed_forward"])
def test_hooks_get_what_a_submodule_is_named_for(name):
    block, x, tokens, seen = cf.nn.TridentBlock(24, merge="two-step"), image(1, 24, 4, 6), image(1, 4, 256), []
    unhooked = block(x, tokens)
    block.get_submodule(name).register_forward_hook(lambda _, __, result: seen.append(result))
    assert relative_error(block(x, tokens), unhooked) < 1e-5
    cf.backend("torch")(block)(x, tokens)
    ours, plain = (result[0] if isinstance(result, tuple) else result for result in seen)
    assert type(ours) is torch.Tensor
    assert ours.shape == x.shape
    assert relative_error(ours, plain) < 1e-5


def test_a_value_that_outlives_the_call_has_been_computed():
    x, kept = image(), []
    fused(lambda x: kept.append(x * 2))(x)
    assert torch.equal(kept[0] + 1, 2 * x + 1)


def test_nothing_waits_for_the_collector():
    model, camera = cf.LDMDUN(1, bands=4, width=8), cf.CASSI(torch.rand(9, 11), 4)
    gc.collect()
    gc.disable()
    try:
        for _ in range(2):  # the first call plans
            truth = torch.rand(1, 4, 9, 11, requires_grad=True)
            loss, alive = model.loss(camera(truth), camera, truth), weakref.ref(truth)
            del truth, loss
            assert alive() is None
    finally:
        gc.enable()


def test_a_trident_block_stores_only_what_is_narrow(programs):
    """Neither q, k and v nor the normalised inputs reach memory, and equal blocks share their programs."""
    with torch.no_grad():
        for size in (8, 20):
            cf.nn.TridentBlock(28, merge="two-step")(image(1, 28, size, size), image(1, 16, 256))
    assert programs[:6] == programs[6:]
    stored = [[node.channels / 4**node.level for node in p.results if not node.is_sum] for p in programs[:6]]
    assert stored == [[56], [56], [28], [28, 4], [28], [28]]  # h, its gate, m, e and the tokens' share, γ, the result


@pytest.mark.parametrize("size", [(1, 1), (5, 7), (6, 4)])
@pytest.mark.parametrize("layer", [cf.nn.TridentBlock, cf.nn.FeedForward])
def test_layers_take_any_size(layer, size):
    module, x = layer(24), image(2, 24, *size)
    assert relative_error(module(x), module.double()(x.double())) < 1e-5
    assert module(x.double()).shape == x.shape
