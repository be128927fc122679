"""Training samples. Each is a function of the seed and its index alone, so that any run can be repeated or resumed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional as F

from cassi_fast.physics.camera import CASSI
from cassi_fast.training import synthetic
from cassi_fast.training.recipe import Recipe
from cassi_fast.training.scenes import Scene, random_window

QUANTUM_EFFICIENCY, FILLED = 0.4, 0.9


class Sample(NamedTuple):
    y: Tensor
    mask: Tensor
    truth: Tensor


def shot_noise(y: Tensor, bits: float, random: Generator) -> Tensor:
    """The published detector model, in ``y``'s own units: the brightest pixel holds 0.9 · 2 ** bits electrons."""
    electrons = FILLED * 2**bits / (float(y.max()) + 1e-7)
    photons = (y.clamp_min(0) * (electrons / QUANTUM_EFFICIENCY)).long().numpy()
    return torch.from_numpy(random.binomial(photons, QUANTUM_EFFICIENCY) / electrons).float()


class Samples(torch.utils.data.Dataset[Sample]):
    """An endless series of scenes, each measured through its own mask.

    Args:
        recipe: says how they are drawn.
        camera: gives the dispersion, and the form of every sample's mask.
        scenes: cubes with the camera's bands.
        textures: cubes with any bands.
        rigs: the cameras whose masks are cropped.
    """

    collate = staticmethod(torch.utils.data.default_collate)

    def __init__(
        self, recipe: Recipe, camera: CASSI, scenes: Sequence[Scene], textures: Sequence[Scene], rigs: Sequence[CASSI]
    ) -> None:
        self.recipe, self.camera, self.scenes, self.textures = recipe, camera, scenes, [*scenes, *textures]
        self.masks = [(rig.sheared_mask() if camera.sheared else rig.window_mask())[0] for rig in rigs]
        if recipe.recoloured or recipe.synthetic:
            self.spectra = synthetic.Spectra(camera.bands)

    def __getitem__(self, index: int) -> Sample:
        recipe, random = self.recipe, np.random.default_rng((self.recipe.seed, index))
        truth = torch.from_numpy(self._scene(random) * np.float32(synthetic.log_uniform(random, *recipe.exposure)))
        mask = self._mask(random)
        if random.random() < recipe.noisy:
            actual = mask.lerp(
                F.avg_pool2d(mask, 3, 1, 1, count_include_pad=False), random.uniform(0, recipe.mask_blur)
            )
            y = shot_noise(
                self.camera.with_mask(actual[None])(truth),
                random.uniform(min(recipe.shot_bits), max(recipe.shot_bits)),
                random,
            )
        else:
            y = self.camera.with_mask(mask[None])(truth)
        return Sample(y, mask, truth)

    def _scene(self, random: Generator) -> np.ndarray:
        recipe, kind = self.recipe, random.random()
        if kind < recipe.synthetic:
            return synthetic.dead_leaves(self._background(random), self.spectra, random)
        if kind < recipe.synthetic + recipe.recoloured:
            # Studio scenes are mostly empty backdrop, from which there is little to learn.
            busiest = max((self._crop(self.textures, recipe.crop, random) for _ in range(3)), key=lambda c: c[-1].std())
            return synthetic.recolour(busiest, self.spectra, random)
        if random.random() < recipe.mosaics:
            heights, widths = ((size // 2, size - size // 2) for size in recipe.crop)
            return np.block([[self._crop(self.scenes, (h, w), random) for w in widths] for h in heights])
        return self._crop(self.scenes, recipe.crop, random)

    def _background(self, random: Generator) -> np.ndarray:
        if self.textures:
            return synthetic.recolour(self._crop(self.textures, self.recipe.crop, random), self.spectra, random)
        light = synthetic.log_uniform(random, 0.02, 0.5) * synthetic.texture(self.recipe.crop, random)
        return self.spectra.draw(random)[:, None, None] * light.astype(np.float32)

    @staticmethod
    def _crop(scenes: Sequence[Scene], size: tuple[int, int], random: Generator) -> np.ndarray:
        return scenes[int(random.integers(len(scenes)))].random_crop(size, random)

    def _mask(self, random: Generator) -> Tensor:
        bands, *size = self.camera.mask.shape[1:]
        if not self.masks or random.random() < self.recipe.random_masks:
            mask = torch.from_numpy(synthetic.aperture(self.recipe.crop, random)).expand(bands, -1, -1)
            return self.camera.shear(mask) if self.camera.sheared else mask
        mask = self.masks[random.integers(len(self.masks))]
        return mask[random_window(mask.shape, size, random)].expand(bands, -1, -1)


def batch_camera(rigs: Sequence[CASSI], crop: tuple[int, int], **geometry: Any) -> CASSI:
    """A camera whose mask has the plainest form that holds a crop of each of ``rigs``."""
    if rigs and all(rig.sheared and rig.scene_shape == crop for rig in rigs):  # only uncropped masks keep their margins
        return CASSI(rigs[0].sheared_mask(), sheared=True, **geometry)
    bands = max((rig.window_mask().shape[1] for rig in rigs), default=1)
    return CASSI(torch.ones(1, bands, *crop), sheared=False, **geometry)
