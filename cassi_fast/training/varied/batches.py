"""Whole batches. Each is a function of the seed and its index alone."""

import functools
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
from cassi_fast.training.synthetic import log_uniform
from cassi_fast.training.varied import cameras, frames
from cassi_fast.training.varied.scenes import Scenes, Size, a_moment_before
from cassi_fast.training.varied.steadying import steadied

BENCHMARK_SHARE, OWN_SHARE, FAULTY_SHARE = 0.4, 0.85, 0.2
OPTICS_SHARE, SHOTS_SHARE, SIDE_SHARE, SEQUENCE_SHARE = 0.05, 0.04, 0.1, 0.1
ALIKE = 2  # batches in a row share a plan, so that one of two processes does not wait for the other
BENCHMARK_POSITIONS = (np.array(io.BENCHMARK_WAVELENGTHS) - 400) / 300
SIZES = {(40, 128): 0.5, (32, 192): 0.3, (64, 112): 0.12, (48, 64): 0.05, (24, 40): 0.03}
Photons = Sequence[float | None]  # for each sample; None is no noise


class Plan(NamedTuple):
    """All that decides how long a batch takes."""

    offsets: tuple[float, ...]
    positions: np.ndarray | None
    size: Size
    is_usual: bool  # whether the camera is the user's own, or else the benchmark's
    is_faulty: bool  # whether it is a real rig, which no calibration describes exactly
    has_optics: bool
    shots: int
    has_side: bool
    earlier: int  # frames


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
    earlier: list[list[View]]  # of the frames before, if this one is part of a sequence

    def to(self, device: torch.device, non_blocking: bool) -> "Batch":
        views, *earlier = ([view.to(device, non_blocking) for view in part] for part in (self.views, *self.earlier))
        return Batch(self.truth.to(device, non_blocking=non_blocking), views, earlier)


def losses(model: AnyCam, *batches: Batch) -> Iterator[Tensor]:
    for truth, views, earlier in batches:
        start = None
        for moment in earlier:
            ys, lenses, valids = zip(*moment, strict=True)
            with torch.no_grad():
                start = model(ys, lenses, valid=valids, start=start)
        ys, lenses, valids = zip(*views, strict=True)
        yield steadied(model, functools.partial(model.loss, ys, lenses, truth, valid=valids, start=start))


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
        plan = self._plan(np.random.default_rng((self._seed, index // (ALIKE * self._samples), 0)))
        random, bands = np.random.default_rng((self._seed, index, 1)), len(plan.offsets)
        scenes = (
            self._scenes.draw(bands, plan.size, random, plan.positions, staged=plan.is_faulty)
            for _ in range(self._samples)
        )
        truth = torch.stack([*scenes])
        truth /= truth.mean((1, 2, 3), keepdim=True).clamp_min(1e-6)

        rig: list[CASSI | SideCamera] = []
        if own := plan.is_usual and self._own:
            rig.append(own.with_mask(torch.stack([cameras.window_of(own.mask[0], plan.size, random) for _ in truth])))
        else:
            rig += self._shots(plan, random)
        if plan.has_side:
            rig.append(cameras.random_side_camera(bands, random))
        noisy = 1 if plan.is_faulty else 0.75 if plan.has_side else 0.38
        photons = [frames.random_photons(random) if random.random() < noisy else None for _ in truth]
        faulty = 0.9 if plan.is_faulty else 0.15

        # In a pan, the scene slides under the masks.
        pan = random.normal(0, log_uniform(random, 0.7, 5), 2).round().astype(int) * (random.random() < 0.8)
        scene, moments = truth, [_views(truth, rig, photons, faulty, random)]
        for _ in range(plan.earlier):
            rig = [v.with_mask(v.mask.roll(pan.tolist(), (2, 3))) if isinstance(v, CASSI) else v for v in rig]
            scene = a_moment_before(scene, random)
            moments.insert(0, _views(scene, rig, photons, faulty, random))
        return Batch(truth, moments[-1], moments[:-1])

    def _plan(self, random: Generator) -> Plan:
        is_usual = random.random() < (OWN_SHARE if self._own else BENCHMARK_SHARE)
        own = self._own if is_usual else None
        if own:
            offsets, positions = own.offsets, np.linspace(0, 1, own.bands)
        elif is_usual:
            offsets, positions = band_offsets(len(BENCHMARK_POSITIONS)), BENCHMARK_POSITIONS
        else:
            offsets, positions = cameras.random_offsets(cameras.random_bands(random), random), None
        size = _random_size(max(offsets), random)
        is_faulty = random.random() < FAULTY_SHARE
        return Plan(
            offsets=offsets,
            positions=positions,
            size=size[::-1] if own and own.axis == "height" else size,
            is_usual=is_usual,
            is_faulty=is_faulty,
            has_optics=random.random() < (0.4 if is_faulty else OPTICS_SHARE),
            shots=random.choice((2, 2, 3, 4)) if random.random() < SHOTS_SHARE else 1,
            has_side=random.random() < SIDE_SHARE,
            earlier=random.choice((1, 2, 4, 7)) if random.random() < SEQUENCE_SHARE else 0,
        )

    def _shots(self, plan: Plan, random: Generator) -> list[CASSI]:
        bands, size, is_per_band = len(plan.offsets), plan.size, not plan.is_usual and random.random() < 0.08
        offsets = (0.0,) * bands if is_per_band and random.random() < 0.4 else plan.offsets
        response = cameras.random_response(bands, random) if not plan.is_usual and random.random() < 0.08 else 1
        measured = 0 if is_per_band or not self._masks else 0.8 if plan.is_usual or plan.is_faulty else 0.3
        kinds = [None if random.random() < measured else random.random() for _ in range(self._samples)]

        def mask(kind: float | None) -> Tensor:
            if kind is None:
                return cameras.measured_mask(self._masks, size, random)
            if is_per_band:
                return cameras.per_band_mask(bands, size, kind, random)
            return cameras.random_mask(size, kind, random)

        masks = [torch.stack([mask(kind) for kind in kinds]) * response for _ in range(plan.shots)]
        optics = cameras.random_optics(offsets, random) if plan.has_optics else {}
        return [CASSI(mask, offsets=offsets, sheared=False, **optics) for mask in masks]


def _random_size(dispersion: float, random: Generator) -> Size:
    height, width = list(SIZES)[random.choice(len(SIZES), p=list(SIZES.values()))]
    if dispersion > 1.5 * width or (width > 64 and dispersion > 0.8 * width):
        height, width = max(SIZES, key=lambda size: size[1])
    less = random.integers(8, size=2).tolist() if random.random() < 0.1 else (0, 0)  # the network pads those
    return height - less[0], width - less[1]


def _views(
    truth: Tensor, rig: Sequence[CASSI | SideCamera], photons: Photons, faulty: float, random: Generator
) -> list[View]:
    """That share of the noisy shots is ``faulty``."""
    views: list[View] = []
    for camera in rig:
        y = camera(truth)
        valid = torch.ones_like(y, dtype=torch.bool)
        camera = camera.with_mask(camera.mask.clone()) if isinstance(camera, CASSI) else camera
        for sample, count in enumerate(photons):
            if count and isinstance(camera, CASSI) and random.random() < faulty:
                one = camera.with_mask(camera.mask[sample : sample + 1])
                y[sample], camera.mask[sample] = frames.miscalibrated(truth[sample], one, random)
            if views and random.random() < 0.3:  # a further view may have its own noise
                count = frames.random_photons(random)
            if count:
                is_resampled = isinstance(camera, SideCamera) and random.random() < 0.4
                y[sample] = (frames.through_other_pixels if is_resampled else frames.noisy)(y[sample], count, random)
            if random.random() < 0.08:
                y[sample] = frames.with_dead_pixels(y[sample], random)
            if random.random() < 0.15:
                valid[sample] = frames.usable_pixels(y[sample], random)
        views.append(View(y, camera, valid))
    return views
