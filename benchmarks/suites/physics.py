"""GAPStep and the camera against the ways in which the field writes them, and against a copy of the cube."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import cassi_fast as cf
from benchmarks.blocks import pair
from benchmarks.suites import Cases
from benchmarks.timing import OURS, Comparison, compare, is_gpu

LOOPS, ONE_LINER, COMPILED, CLONE = "per-band loops", "sheared one-liner", "torch.compile", "v.clone()"
STEP, PENALTY = 2, 0.01
QUEUED = 20  # calls in one timing on a GPU, where a network would not wait for each either
Projection = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def loops(v: Tensor, y: Tensor, mask: Tensor, gram: Tensor) -> Tensor:
    """With the mask in the scene's layout, as (B or 1, L, H, W)."""
    width, residual = v.shape[-1], y.clone()
    for band, light in enumerate((v * mask).unbind(1)):
        residual[..., STEP * band : STEP * band + width] -= light
    dual = residual / (gram + PENALTY)
    return v + mask * torch.stack([dual[..., STEP * band : STEP * band + width] for band in range(v.shape[1])], 1)


def views(v: Tensor, y: Tensor, mask: Tensor, gram: Tensor) -> Tensor:
    """The same without loops: padded bands, read with a shorter stride, are sheared."""
    batch, bands, height, width = v.shape
    length = y.shape[-1]
    rows = pad((v * mask).transpose(1, 2), (0, length + STEP - width)).flatten(2)
    dual = (y - rows[..., : bands * length].view(batch, height, bands, length).sum(2)) / (gram + PENALTY)
    return v + mask * dual.unfold(2, width, STEP).transpose(1, 2)


def gathers(v: Tensor, y: Tensor, mask: Tensor, gram: Tensor) -> Tensor:
    """The same as one sum of padded bands, which a compiler can fuse."""
    bands, width = v.shape[1], v.shape[-1]
    light = [pad(plane, (STEP * band, STEP * (bands - 1 - band))) for band, plane in enumerate((v * mask).unbind(1))]
    dual = (y - sum(light)) / (gram + PENALTY)
    return v + mask * dual.unfold(2, width, STEP).transpose(1, 2)


def one_liner(v: Tensor, y: Tensor, mask: Tensor, gram: Tensor) -> Tensor:
    """With a sheared cube and mask."""
    return v + mask * ((y - (v * mask).sum(1)) / (gram + PENALTY))[:, None]


def queued(run: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    def repeated() -> Any:
        for _ in range(QUEUED - 1):
            run()
        return run()

    return repeated if is_gpu(device) else run


def gap_targets(device: torch.device, form: str, backward: bool, traffic: float) -> dict[str, float]:
    """``traffic`` is the bytes that a projection has to move over those of a copy."""
    if is_gpu(device):
        return {LOOPS: 10, ONE_LINER: 3, COMPILED: 2} | (
            {} if backward else {CLONE: 1 / 1.5 / (1 if form == "2-D mask" else traffic)}
        )
    if backward:
        return {LOOPS: 4, COMPILED: 2}
    return {LOOPS: 6, COMPILED: 4, CLONE: 1 / 2} if form == "2-D mask" else {COMPILED: 2, CLONE: 1 / 3}


def gap_step(
    work: str, *, shape: tuple[int, int, int, int], form: str, backward: bool, device: torch.device, compiled: bool
) -> Comparison:
    """The peers get ΦΦᵀ and the mask's windows ready-made. A backward pass is for the cube and the measurement."""
    bands, height, width = shape[1:]
    windows = torch.rand((1, 1, height, width) if form == "2-D mask" else shape, device=device)
    camera = cf.CASSI(windows, bands, STEP, sheared=False)
    v, y, gram = torch.rand(shape, device=device), camera(torch.rand(shape, device=device)), camera.gram()
    mask = windows[0, 0] if form == "2-D mask" else camera.sheared_mask()
    peer_mask = windows.expand(-1, bands, -1, -1)
    peers: dict[str, Projection] = {LOOPS: loops}
    forms: list[Projection] = [views, gathers]
    if form == "sheared cube and masks":
        v, peer_mask, peers, forms = camera.shear(v), mask, {ONE_LINER: one_liner}, [one_liner]
    if compiled:
        torch._dynamo.reset()
        peers |= {f"{COMPILED}, {form.__name__}": torch.compile(form, dynamic=False) for form in forms}

    gap, probe = cf.GAPStep(STEP), torch.rand_like(v)
    inputs = v.requires_grad_(backward), y.requires_grad_(backward)

    def contender(project: Callable[..., Tensor], *rest: Any) -> Callable[[], Any]:
        forward = functools.partial(project, v, y, *rest)
        return queued((lambda: torch.autograd.grad(forward(), inputs, probe)) if backward else forward, device)

    runs = {OURS: contender(gap, mask, PENALTY)} | {n: contender(peer, peer_mask, gram) for n, peer in peers.items()}
    aims = gap_targets(device, form, backward, 1 + (mask.numel() + y.numel()) / (2 * v.numel()))
    floors = {CLONE: queued(v.detach().clone, device)}
    targets = {name: aim for name in runs | floors for peer, aim in aims.items() if name.startswith(peer)}
    return compare(work, runs, floors=floors, targets=targets if shape[1:] == (28, 256, 256) else {}, seconds=1)


def optics(work: str, *, operation: str, step: float, axis: Any, device: torch.device) -> Comparison:
    camera, gap = cf.CASSI(cf.random_mask((256, 256), device=device), 28, step, axis=axis), cf.GAPStep()
    v = torch.rand(4, 28, 256, 256, device=device)
    y = camera(torch.rand_like(v))
    operations = {"Φ": lambda: camera(v), "Φᵀ": lambda: camera.adjoint(y), "GAPStep": lambda: gap(v, y, camera)}
    run = queued(operations[operation], device)
    runs = {OURS: run, "plain definition": cf.backend("torch")(run)}
    return compare(work, runs, floors={CLONE: queued(v.clone, device)}, seconds=0.5)


class _Writable(torch.autograd.Function):
    """A leaf as if a layer had made it, so that it may be changed in place. Nothing is copied."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return leaf.data

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def roll_loop(x: Tensor, step: int = STEP) -> Tensor:
    """As the MST toolbox does it, in place."""
    for band in range(x.shape[1]):
        x[:, band] = x[:, band].roll(step * band, -1)
    return x


def roll_stack(x: Tensor) -> Tensor:
    return torch.stack([plane.roll(STEP * band, -1) for band, plane in enumerate(x.unbind(1))], 1)


def roll_gather(x: Tensor) -> Tensor:
    bands, width = (torch.arange(x.shape[axis], device=x.device) for axis in (1, 3))
    return x.gather(3, ((width - STEP * bands[:, None, None]) % x.shape[3]).expand(x.shape))


def roll(work: str, *, shape: tuple[int, ...], backward: bool, device: torch.device, compiled: bool) -> Comparison:
    x, probe = torch.rand(shape, device=device), torch.rand(shape, device=device)
    forms: dict[str, Callable[[Tensor], Tensor]] = {OURS: cf.roll_bands, LOOPS: roll_loop, "stacked rolls": roll_stack}
    if compiled:
        torch._dynamo.reset()
        forms |= {f"{COMPILED}, {f.__name__}": torch.compile(f, dynamic=False) for f in (roll_gather, roll_stack)}

    def run(form: Callable[[Tensor], Tensor], cube: Tensor) -> Any:
        if not backward:
            return form(cube)
        leaf = cube.detach().requires_grad_()
        return torch.autograd.grad(form(_Writable.apply(leaf)), leaf, probe)

    runs = {name: queued(functools.partial(run, form, x.clone()), device) for name, form in forms.items()}
    return compare(work, runs, floors={CLONE: queued(x.clone, device)}, seconds=1)


def swaps(work: str, *, backward: bool, device: torch.device) -> Comparison:
    """One stage as the MST toolbox has it, with five MST blocks for a denoiser, and then with each swap added."""
    camera = cf.CASSI(cf.random_mask((256, 256), device=device), 28, STEP)
    mask, gram, gap = camera.sheared_mask(), camera.gram(), cf.GAPStep(STEP)
    v, probe = torch.rand_like(mask), torch.rand_like(mask)
    y = (probe * mask).sum(1)
    ours, ordinary = (
        torch.nn.Sequential(*blocks).to(device)
        for blocks in zip(*(pair("MST", *mask.shape[1:]) for _ in range(5)), strict=True)
    )

    def stage(project: Callable[[], Tensor], shift: Callable[[Tensor, int], Tensor], denoiser: torch.nn.Module) -> Any:
        form = torch.contiguous_format if denoiser is ours else torch.channels_last  # the faster for each
        x = shift(denoiser(shift(project(), -STEP).contiguous(memory_format=form)).contiguous(), STEP)
        return torch.autograd.grad(x, [v, *denoiser.parameters()], probe) if backward else x

    v.requires_grad_(backward)
    ours.requires_grad_(backward), ordinary.requires_grad_(backward)
    plain, fused = functools.partial(one_liner, v, y, mask, gram), functools.partial(gap, v, y, mask, PENALTY)
    runs = {
        "as in the toolbox": functools.partial(stage, plain, roll_loop, ordinary),
        "with GAPStep": functools.partial(stage, fused, roll_loop, ordinary),
        "and roll_bands": functools.partial(stage, fused, cf.roll_bands, ordinary),
        OURS: functools.partial(stage, fused, cf.roll_bands, ours),
    }
    return compare(work, runs, tolerance=1e-2 if device.type == "cuda" else 1e-4, min_rounds=9)


def cases(device: torch.device, compiled: bool) -> Cases:
    usual = [(10, 28, 256, 256)] if is_gpu(device) else [(1, 28, 256, 256), (10, 28, 256, 256)]
    steps = [(shape, form) for shape in usual for form in ("2-D mask", "sheared masks", "sheared cube and masks")]
    steps += [(shape, "2-D mask") for shape in ((1, 8, 64, 64), (1, 31, 333, 517), (1, 28, 1024, 1024))]
    result: dict[str, Callable[[str], Comparison]] = {}
    for shape, form in steps:
        for backward in (False, True) if shape in usual else (False,):
            work = f"GAPStep{' and backward' if backward else ''}, {form}, {'×'.join(map(str, shape))}"
            result[work] = functools.partial(
                gap_step, shape=shape, form=form, backward=backward, device=device, compiled=compiled
            )
    for name, step, axis in (("step 2", 2, "width"), ("upwards", -1, "height"), ("prism", 1.93, "width")):
        for operation in ("Φ", "Φᵀ", "GAPStep"):
            work = f"{operation}, {name}, 4×28×256×256"
            result[work] = functools.partial(optics, operation=operation, step=step, axis=axis, device=device)
    for shape in (1, 28, 256, 310), (5, 28, 256, 310):
        for backward in False, True:
            work = f"roll_bands{' and backward' if backward else ''}, {'×'.join(map(str, shape))}"
            result[work] = functools.partial(roll, shape=shape, backward=backward, device=device, compiled=compiled)
    for backward in False, True:
        work = f"swaps in a stage{' and its backward' if backward else ''}, 1×28×256×310"
        result[work] = functools.partial(swaps, backward=backward, device=device)
    return result
