"""GAPStep on several shots, and cameras with optics, against ``torch.compile`` on their fastest plain forms."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv2d, pad

import cassi_fast as cf
from benchmarks.suites import Cases
from benchmarks.suites.physics import CLONE, COMPILED, PENALTY, STEP, queued
from benchmarks.timing import OURS, Comparison, compare

USUAL = (1, 28, 256, 256)
OPTICS: dict[str, dict[str, Any]] = {
    "blur and band width": {"step": 2, "blur": 0.8, "band_width": 2},
    "tilt": {"step": 2, "tilt": 1},
    "all five on a prism": {
        "step": 1.93,
        "blur": 0.8,
        "tilt": 1,
        "band_width": 1.93,
        "response": torch.linspace(0.5, 1, 28),
        "cut": True,
    },
}


def padded_sum(light: Tensor) -> Tensor:
    bands = light.shape[1]
    return sum(pad(plane, (STEP * band, STEP * (bands - 1 - band))) for band, plane in enumerate(light.unbind(1)))  # type: ignore[return-value]


def strided_sum(light: Tensor) -> Tensor:
    batch, bands, height, width = light.shape
    length = width + STEP * (bands - 1)
    rows = pad(light.transpose(1, 2), (0, length + STEP - width)).flatten(2)
    return rows[..., : bands * length].view(batch, height, bands, length).sum(2)


def onto_shots(measure: Callable[[Tensor], Tensor], v: Tensor, frames: Any, masks: Any, inverse: Tensor) -> Tensor:
    """``inverse`` is (S, S, B or 1, H, W'): the inverse of each pixel's block."""
    residuals = [y - measure(v * mask) for y, mask in zip(frames, masks, strict=True)]
    for row, mask in zip(inverse, masks, strict=True):
        dual: Any = sum(entry * residual for entry, residual in zip(row, residuals, strict=True))
        v = v + mask * dual.unfold(2, v.shape[-1], STEP).transpose(1, 2)
    return v


def with_compiled(forms: dict[str, Callable[..., Tensor]], compiled: bool) -> dict[str, Callable[..., Tensor]]:
    torch._dynamo.reset()
    return forms | {f"{COMPILED}, {name}": torch.compile(f, dynamic=False) for name, f in forms.items() if compiled}


def shots(
    work: str, *, count: int, form: str, shape: tuple[int, ...], backward: bool, device: torch.device, compiled: bool
) -> Comparison:
    """The peers get the blocks ready-made and inverted. A backward pass is for the cube and the measurements."""
    masks = list(cf.random_mask((count, *(shape[1:] if form == "per-band" else (1, *shape[2:]))), device=device))
    masks = [mask[None] for mask in ([masks[0]] * count if form == "repeated" else masks)]
    cameras = [cf.CASSI(mask, shape[1], STEP, sheared=False) for mask in masks]
    v, scene, probe = torch.rand(3, *shape, device=device)
    frames = [camera(scene).requires_grad_(backward) for camera in cameras]
    v = v.clone().requires_grad_(backward)
    blocks = torch.stack([padded_sum((a * b).expand(-1, shape[1], -1, -1)) for a in masks for b in masks], -1)
    blocks = blocks.double().unflatten(-1, (count, count)) + PENALTY * torch.eye(count, device=device)
    inverse = blocks.inverse().float().movedim((3, 4), (0, 1)).contiguous()

    def contender(project: Callable[..., Tensor], *rest: Any) -> Callable[[], Any]:
        forward = functools.partial(project, v, frames, *rest)
        return queued((lambda: torch.autograd.grad(forward(), [v, *frames], probe)) if backward else forward, device)

    forms: Any = {f.__name__.replace("_", " "): functools.partial(onto_shots, f) for f in (padded_sum, strided_sum)}
    runs = {OURS: contender(cf.GAPStep(), cameras, PENALTY)}
    runs |= {name: contender(peer, masks, inverse) for name, peer in with_compiled(forms, compiled).items()}
    targets = {name: 2 for name in runs if name.startswith(COMPILED)}
    floors = {CLONE: queued(v.detach().clone, device)}
    return compare(work, runs, floors=floors, targets=targets, tolerance=1e-3, seconds=0.7)


def point_spreads(camera: cf.CASSI) -> tuple[list[tuple[int, int]], Tensor, Tensor]:
    """For each band: where its light starts, and its filters down and to the right, as (L, 1, ·, ·)."""
    side = 4 * len(camera.offsets) + 41
    probe = camera.with_mask(torch.ones(side, side))
    points = pad(torch.eye(camera.bands)[..., None, None], (side // 2,) * 4)
    spots = probe(points)
    corners = [(int(spot.any(1).int().argmax()), int(spot.any(0).int().argmax())) for spot in spots]
    height, width = int(spots.any(2).sum(1).max()), int(spots.any(1).sum(1).max())
    spots = torch.stack([spot[r : r + height, c : c + width] for spot, (r, c) in zip(spots, corners, strict=True)])
    down, right = spots.sum(2, keepdim=True), spots.sum(1, keepdim=True) / spots.sum((1, 2), keepdim=True)
    return [(r - side // 2, c - side // 2) for r, c in corners], down[:, None], right[:, None]


def optics(work: str, *, settings: dict[str, Any], adjoint: bool, device: torch.device, compiled: bool) -> Comparison:
    """The peers filter each band, or with "one filter" only the frame, where that is the same."""
    _, bands, height, width = USUAL
    camera = cf.CASSI(cf.random_mask((height, width)), bands, **settings)
    corners, down, right = point_spreads(camera)
    camera, down, right, length = camera.to(device), down.to(device), right.to(device), camera.detector_shape[1]
    reach = down.shape[2] - 1, right.shape[3] - 1
    margins = [(c, length - width - reach[1] - c, r, -reach[0] - r) for r, c in corners]

    def by_taps(x: Tensor, weights: Tensor) -> Tensor:
        rows, columns = (size - taps + 1 for size, taps in zip(x.shape[2:], weights.shape[2:], strict=True))
        places = itertools.product(*map(range, weights.shape[2:]))
        return sum(x[..., i : i + rows, j : j + columns] * weights[:, 0, i, j, None, None] for i, j in places)  # type: ignore[return-value]

    def by_convolution(x: Tensor, weights: Tensor) -> Tensor:
        return conv2d(x, weights, groups=len(weights))

    def spread(correlate: Any, x: Tensor, count: int) -> Tensor:
        x = correlate(pad(x, (0, 0, reach[0], reach[0])), down[:count].flip(2))
        return correlate(pad(x, (reach[1], reach[1])), right[:count].flip(3))

    def each_band(correlate: Any, data: Tensor) -> Tensor:
        if adjoint:
            windows = torch.stack([pad(data, [-side for side in margin]) for margin in margins], 1)
            return camera.mask * correlate(correlate(windows, down), right)
        planes = spread(correlate, data * camera.mask, bands).unbind(1)
        return sum(pad(plane, margin) for plane, margin in zip(planes, margins, strict=True))  # type: ignore[return-value]

    def one_filter(correlate: Any, data: Tensor) -> Tensor:
        top, left = corners[0]
        margin = [left, -reach[1] - left, top, -reach[0] - top]
        if adjoint:
            seen = correlate(correlate(pad(data[:, None], [-side for side in margin]), down[:1]), right[:1])
            return camera.mask * seen[:, 0].unfold(2, width, STEP).transpose(1, 2)
        return pad(spread(correlate, padded_sum(data * camera.mask)[:, None], 1), margin)[:, 0]

    form = each_band if "tilt" in settings else one_filter
    peers: Any = {"taps": functools.partial(form, by_taps), "convolutions": functools.partial(form, by_convolution)}
    x, ideal = torch.rand(USUAL, device=device), cf.CASSI(camera.mask, bands, STEP)
    data, ours, floor = (camera(x), camera.adjoint, ideal.adjoint) if adjoint else (x, camera, ideal)
    forms = {OURS: ours} | with_compiled(peers, compiled)
    runs = {name: queued(functools.partial(form, data), device) for name, form in forms.items()}
    floors = {"without optics": queued(functools.partial(floor, ideal(x) if adjoint else x), device)}
    targets = {name: 2 for name in runs if name.startswith(COMPILED)}
    return compare(work, runs, floors=floors, targets=targets, tolerance=2e-3, seconds=0.7)


def cases(device: torch.device, compiled: bool) -> Cases:
    result: Cases = {}
    for count, form, shape, backward in (
        *((count, "2-D", USUAL, backward) for count in (2, 4) for backward in (False, True)),
        (2, "per-band", USUAL, False),
        (2, "repeated", USUAL, False),
        (3, "2-D", (2, 31, 333, 517), False),
        (8, "2-D", USUAL, False),
    ):
        work = f"GAPStep{' and backward' if backward else ''}, {count} shots, {form} masks, {'×'.join(map(str, shape))}"
        result[work] = functools.partial(
            shots, count=count, form=form, shape=shape, backward=backward, device=device, compiled=compiled
        )
    for (name, settings), adjoint in itertools.product(OPTICS.items(), (False, True)):
        result[f"{'Φᵀ' if adjoint else 'Φ'}, {name}, {'×'.join(map(str, USUAL))}"] = functools.partial(
            optics, settings=settings, adjoint=adjoint, device=device, compiled=compiled
        )
    return result
