"""Whole batches. Each is a function of the seed and its index alone."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from cassi_fast import io
from cassi_fast.models.anycam import AnyCam
from cassi_fast.physics.camera import CASSI
from cassi_fast.physics.dispersion import band_offsets
from cassi_fast.physics.side_camera import SideCamera
from cassi_fast.training.recipe import Recipe
from cassi_fast.training.varied import cameras, frames
from cassi_fast.training.varied.scenes import Scenes, Size, a_moment_before

BENCHMARK_SHARE, OWN_SHARE = 0.3, 0.85
OPTICS_SHARE, SHOTS_SHARE, SIDE_SHARE, SEQUENCE_SHARE = 0.1, 0.06, 0.07, 0.09
BENCHMARK_POSITIONS = (np.array(io.BENCHMARK_WAVELENGTHS) - 400) / 300
SIZES = {(40, 128): 0.7, (32, 192): 0.15, (80, 96): 0.1, (48, 64): 0.05}
Photons = Sequence[float | None]  # for each sample; None is no noise


class View(NamedTuple):
    y: Tensor
    camera: CASSI | SideCamera
    valid: Tensor

    def to(self, device: torch.device, non_blocking: bool) -> "View":
        y, camera, valid = (part.to(device, non_blocking=non_blocking) for part in self)
        return View(y, camera, valid)  # type: ignore[arg-type]


class Batch(NamedTuple):
    truth: Tensor
    views: list[View]
    earlier: list[View]  # of the frame before, if this one is part of a sequence

    def to(self, device: torch.device, non_blocking: bool) -> "Batch":
        views, earlier = ([view.to(device, non_blocking) for view in part] for part in self[1:])
        return Batch(self.truth.to(device, non_blocking=non_blocking), views, earlier)


def losses(model: AnyCam, *batches: Batch) -> Iterator[Tensor]:
    for truth, views, earlier in batches:
        start = None
        if earlier:
            ys, lenses, valids = zip(*earlier, strict=True)
            with torch.no_grad():
                start = model(ys, lenses, valid=valids)
        ys, lenses, valids = zip(*views, strict=True)
        yield model.loss(ys, lenses, truth, valid=valids, start=start)


class VariedBatches(torch.utils.data.Dataset[Batch]):
    """A batch has the index of its first sample.

    ``rigs`` bring measured masks. If the recipe has a camera file, that is the only one, and most batches go through
    it. Otherwise the benchmark's camera is the most common.
    """

    collate = tuple

    def __init__(self, recipe: Recipe, scenes: Scenes, rigs: Sequence[CASSI]) -> None:
        self._scenes, self._samples, self._seed = scenes, recipe.batch_size, recipe.seed
        self._masks = [rig.window_mask()[0].mean(0, keepdim=True) for rig in rigs]
        self._own = rigs[0].replaced(mask=rigs[0].window_mask()[:1], sheared=False) if recipe.camera else None

    def __getitems__(self, indices: Sequence[int]) -> list[Batch]:
        return [self[index] for index in indices[:: self._samples]]

    def __getitem__(self, index: int) -> Batch:
        random = np.random.default_rng((self._seed, index))
        is_usual = random.random() < (OWN_SHARE if self._own else BENCHMARK_SHARE)
        own = self._own if is_usual else None
        if own:
            offsets, positions = own.offsets, np.linspace(0, 1, own.bands)
        elif is_usual:
            offsets, positions = band_offsets(len(BENCHMARK_POSITIONS)), BENCHMARK_POSITIONS
        else:
            offsets, positions = cameras.random_offsets(cameras.random_bands(random), random), None
        size = _random_size(max(offsets), random)
        size = size[::-1] if own and own.axis == "height" else size
        truth = torch.stack([self._scenes.draw(len(offsets), size, random, positions) for _ in range(self._samples)])
        truth /= truth.mean((1, 2, 3), keepdim=True).clamp_min(1e-6)

        rig: list[CASSI | SideCamera] = []
        if own:
            rig.append(own.with_mask(torch.stack([cameras.window_of(own.mask[0], size, random) for _ in truth])))
        else:
            rig += self._shots(offsets, size, is_usual, random)
        if random.random() < SIDE_SHARE:
            rig.append(cameras.random_side_camera(len(offsets), random))
        photons = [frames.random_photons(random) if random.random() < 0.5 else None for _ in truth]
        if random.random() >= SEQUENCE_SHARE:
            return Batch(truth, _views(truth, rig, photons, random), [])
        # In a pan, the scene slides under the masks.
        pan = random.integers(-6, 7, 2).tolist() if random.random() < 0.7 else [0, 0]
        before = [view.with_mask(view.mask.roll(pan, (2, 3))) if isinstance(view, CASSI) else view for view in rig]
        earlier = _views(a_moment_before(truth, random), before, photons, random)
        return Batch(truth, _views(truth, rig, photons, random), earlier)

    def _shots(self, offsets: tuple[float, ...], size: Size, is_benchmark: bool, random: Generator) -> list[CASSI]:
        bands, is_per_band = len(offsets), not is_benchmark and random.random() < 0.08
        offsets = (0.0,) * bands if is_per_band and random.random() < 0.4 else offsets
        response = cameras.random_response(bands, random) if not is_benchmark and random.random() < 0.08 else 1
        measured = 0 if is_per_band or not self._masks else 0.8 if is_benchmark else 0.35
        kinds = [None if random.random() < measured else random.random() for _ in range(self._samples)]

        def mask(kind: float | None) -> Tensor:
            if kind is None:
                return cameras.measured_mask(self._masks, size, random)
            if is_per_band:
                return cameras.per_band_mask(bands, size, kind, random)
            return cameras.random_mask(size, kind, random)

        shots = random.choice((2, 2, 3, 4)) if random.random() < SHOTS_SHARE else 1
        masks = [torch.stack([mask(kind) for kind in kinds]) * response for _ in range(shots)]
        optics = cameras.random_optics(offsets, random) if random.random() < OPTICS_SHARE else {}
        return [CASSI(mask, offsets=offsets, sheared=False, **optics) for mask in masks]


def _random_size(dispersion: float, random: Generator) -> Size:
    height, width = list(SIZES)[random.choice(len(SIZES), p=list(SIZES.values()))]
    if dispersion > 0.8 * width:
        height, width = max(SIZES, key=lambda size: size[1])
    less = random.integers(8, size=2).tolist() if random.random() < 0.1 else (0, 0)  # the network pads those
    return height - less[0], width - less[1]


def _views(truth: Tensor, rig: Sequence[CASSI | SideCamera], photons: Photons, random: Generator) -> list[View]:
    views: list[View] = []
    for camera in rig:
        y = camera(truth)
        valid = torch.ones_like(y, dtype=torch.bool)
        camera = camera.with_mask(camera.mask.clone()) if isinstance(camera, CASSI) else camera
        for sample, count in enumerate(photons):
            if count and isinstance(camera, CASSI) and random.random() < 0.45:
                one = camera.with_mask(camera.mask[sample : sample + 1])
                y[sample], camera.mask[sample] = frames.miscalibrated(truth[sample], one, random)
            if views and random.random() < 0.3:  # a further view may have its own noise
                count = frames.random_photons(random)
            if count:
                y[sample] = frames.noisy(y[sample], count, random)
            if random.random() < 0.08:
                y[sample] = frames.with_dead_pixels(y[sample], random)
            if random.random() < 0.15:
                valid[sample] = frames.usable_pixels(y[sample], random)
        views.append(View(y, camera, valid))
    return views
