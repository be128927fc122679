"""Predicts a frame from pictures of its scene, without a cube: each picture is given one spectrum."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from cassi_fast.physics.light_path import BLUR_REACH
from cassi_fast.physics.side_camera import SideCamera
from cassi_fast.solvers.problem import View, cosines

TILE = 6, 12  # detector pixels across the dispersion and along it
COMPONENTS = 5  # of each spectrum
RIDGE = 3e-6  # above the rounding of float32 sums


class Fit(NamedTuple):
    """Images are in tiles, (T, n, ·)."""

    responses: Tensor  # the frame of each picture with each component as its spectrum
    factors: Tensor  # (T, ·, 1), of the responses
    errors: Tensor
    weights: Tensor  # low at outliers, and 0 where the pictures do not reach
    misfit: float  # the mean error over the frame's mean


class Strips:
    """About that many ``pixels`` of one shot's scene, in strips along the dispersion, and the frame that they light.

    If they are ``tiled``, each small part of that frame gets its own spectra. Otherwise all of it is one tile.
    """

    def __init__(self, view: View, pixels: int, *, tiled: bool = False) -> None:
        camera, device, self._tiled = view.shot, view.y.device, tiled
        self._across = across = -1 if camera.axis == "height" else -2
        lines, self._inner = (part.to(device) for part in _lines(view, across, pixels))
        mask = camera.window_mask().index_select(across, lines)
        self._camera = camera.replaced(mask=mask, sheared=False, blind=None, sensor=None)
        self.scene_shape = camera.scene_shape
        self._lines, self.points = lines, centres(camera.scene_shape, device).index_select(across - 1, lines)
        self._y, self._valid = (self.tiles(image.float().index_select(across, lines)) for image in (view.y, view.valid))
        self._light = self.responses(torch.ones_like(self.points[None, ..., 0]), 1)

    @functools.cached_property
    def places(self) -> Tensor:
        """Each detector pixel's (x, y, 1) in the scene, as the mean over its bands."""
        return self.responses(self.points.permute(2, 0, 1), 1) / self._light.clamp_min(1e-6)

    def responses(self, pictures: Tensor, components: int = COMPONENTS) -> Tensor:
        """The frame of each picture (P, h, w) with each of the slowest cosines as its spectrum: (T, n, K · P)."""
        camera = self._camera.with_mask(self._camera.mask * pictures[:, None])  # so that no cube has to be made
        spectra = cosines(camera.bands, components, pictures.device)[:, None, :, None, None]
        cubes = spectra.expand(-1, len(pictures), -1, *pictures.shape[1:])
        return self.tiles(torch.cat([camera(cube) for cube in cubes]))

    def fit(self, pictures: Tensor, covered: Tensor, components: int = COMPONENTS) -> Fit:
        """The spectra that explain the frame best, where its light comes from pixels that are ``covered``."""
        usable = self._valid
        if not covered.all():
            usable = usable * (self.responses((~covered)[None].float(), 1) <= self._light / 10)
        responses = self.responses(pictures, components)
        factors = least_squares(responses, self._y, usable)
        errors = (self._y - responses @ factors) * usable
        total = float(errors.abs().sum())
        weights = usable / (1 + errors.abs() * (usable.sum() / (2 * total + 1e-20)))
        is_enough = usable.sum() >= self._valid.sum() / 10
        misfit = total / float((self._y.abs() * usable).sum() + 1e-20) if is_enough else math.inf
        return Fit(responses, factors, errors, weights, misfit)

    def variance(self, pictures: Tensor, covered: Tensor, components: int) -> float:
        """That of the errors of `fit`, had the spectra not been fitted to these very pixels."""
        fit = self.fit(pictures, covered, components)
        usable = fit.weights.sign()
        inverse = torch.linalg.solve(_normal(fit.responses, usable), fit.responses.mT.double())
        leverage = (fit.responses * inverse.mT).sum(2, keepdim=True) * usable
        return float((fit.errors.square() / (1 - leverage).clamp_min(0.05)).sum() / usable.sum())

    def lines_of(self, images: Tensor) -> Tensor:
        """The strips of images of the whole scene."""
        return images.index_select(self._across, self._lines)

    def cube_of(self, pictures: Tensor, covered: Tensor) -> Tensor:
        """Pictures (P, H, W) of the whole scene, each with the spectrum that it has in the first tile."""
        spectra = cosines(self._camera.bands, 2 * COMPONENTS, pictures.device)
        fit = self.fit(self.lines_of(pictures), self.lines_of(covered), len(spectra))
        return SideCamera(fit.factors[0].view(len(spectra), -1).T @ spectra).adjoint(pictures)

    def tiles(self, frames: Tensor) -> Tensor:
        """Frames (P, ·, ·) of the strips, as (T, n, P)."""
        frames = (frames.mT if self._across == -1 else frames)[:, self._inner]
        if not self._tiled:
            return frames.flatten(1).T[None]
        whole = pad(frames, (0, -frames.shape[2] % TILE[1], 0, -frames.shape[1] % TILE[0]))
        tiles = whole.unfold(1, TILE[0], TILE[0]).unfold(2, TILE[1], TILE[1])
        return tiles.flatten(3).flatten(1, 2).permute(1, 2, 0).contiguous()


def least_squares(columns: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """The factors (…, N, M) with which ``columns`` (…, n, N) add up to each of the ``targets`` (…, n, M)."""
    return torch.linalg.solve(_normal(columns, weights), ((columns * weights).mT @ targets).double()).float()


def _normal(columns: Tensor, weights: Tensor) -> Tensor:
    normal = ((columns * weights).mT @ columns).double()
    diagonal = normal.diagonal(0, -2, -1)
    diagonal += RIDGE * diagonal.mean(-1, keepdim=True) + 1e-20
    return normal


def centres(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Each pixel's (x, y, 1), where the image's edges are at ±1: (H, W, 3)."""
    down, right = ((2 * torch.arange(size, device=device) + 1) / size - 1 for size in shape)
    return torch.stack(torch.broadcast_tensors(right, down[:, None], right.new_ones(())), 2)


def _lines(view: View, across: int, pixels: int) -> tuple[Tensor, Tensor]:
    """The numbers of the lines in evenly spread strips, and which of them get no light from any that are missing."""
    camera, optics = view.shot, view.shot.optics
    drop = abs(math.tan(math.radians(optics.tilt or 0))) * max(camera.offsets) / 2
    margin = math.ceil(drop + BLUR_REACH * (optics.blur or (0, 0))[0])
    total, size = camera.scene_shape[across], TILE[0] + 2 * margin
    count = max(8, math.ceil(pixels * total / (math.prod(camera.scene_shape) * TILE[0])))
    if count * size >= total:
        return torch.arange(total), torch.ones(total, dtype=torch.bool)
    firsts, within = torch.linspace(0, total - size, count).round().long(), torch.arange(size)
    return (firsts[:, None] + within).flatten(), ((margin <= within) & (within < size - margin)).repeat(count)
