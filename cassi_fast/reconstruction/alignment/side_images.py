"""Finds a side image's place, tone and response from a shot of the same scene."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, pad

from cassi_fast.calibration import CameraMismatch
from cassi_fast.solvers.problem import View

from . import placing
from .rough import rough_cube
from .strips import COMPONENTS, Strips

PIXELS = 16_000  # of the scene are enough to judge by
SMALLEST = 24  # rows and columns of a scene or an image that can tell anything
COLOURS = 3  # with so many channels, one spectrum for each describes a whole scene
CLEARLY = 0.98  # a colour image's placement has to lower the misfit to this share,
BEYOND_DOUBT = 0.93  # and a grey one's, or a tone, to this
DOUBTFUL, FOREIGN = 0.3, 0.65  # a foreignness above the first starts a search, and one above the second is refused
FAINT = 0.004  # of the frame's peak: detail that is no evidence
FULL_SCALES = 1.0, 255.0, 65535.0
SMOOTHNESS = 0.02  # of an estimated response


@dataclass(frozen=True)
class Registration:
    """How to read a side camera's images of this ``shape``, and the ``misfit`` that that left."""

    shape: tuple[int, ...]
    placement: Tensor
    srgb_scale: float | None = None  # the full scale, if the values are encoded for display
    pedestal: float = 0.0
    misfit: float = math.inf

    def linear(self, image: Tensor) -> Tensor:
        if self.srgb_scale:
            shares = image.clamp_min(0) / self.srgb_scale
            image = self.srgb_scale * torch.where(shares > 0.04045, ((shares + 0.055) / 1.055) ** 2.4, shares / 12.92)
        return image - self.pedestal


class SideImage:
    """An ``image`` (C, h, w) with its ``valid`` pixels (h, w), beside a ``shot`` that has a peak of 1."""

    def __init__(self, image: Tensor, valid: Tensor, shot: View) -> None:
        self._image, self._valid, self._shot = image, valid & ~_saturated(image), shot
        self._scene, self._is_colour = shot.shot.scene_shape, len(image) >= COLOURS
        self.unit = float(image.abs().max()) or 1.0  # of all that it returns
        self._whole, self._tiles = Strips(shot, PIXELS), Strips(shot, PIXELS, tiled=True)
        self._strips, self._clearly = (self._whole, CLEARLY) if self._is_colour else (self._tiles, BEYOND_DOUBT)

    def as_given(self) -> Registration:
        return Registration(tuple(self._image.shape), placing.stretched(self._image.device))

    def registration(self, known: Registration | None) -> Registration:
        """What is ``known`` from an earlier image is kept if it fits. Raises `CameraMismatch` if nothing does."""
        if min(*self._scene, *self._image.shape[1:]) < SMALLEST:
            return self.as_given()
        known = known if known and known.shape == self._image.shape else None
        expected = self._judged(known or self.as_given())
        if known and expected.misfit <= 1.3 * known.misfit + 0.003:
            return known
        best = self._toned(_better(expected, self._placed(expected, min(self._scene) / 64), self._clearly))
        if not (foreignness := self._foreignness(best)) <= DOUBTFUL:
            scene, image = (planes.mean(0, keepdim=True) for planes in (rough_cube(self._shot), self._linear(expected)))
            for placement in placing.searched(scene, image)[:2]:
                found = self._placed(replace(expected, placement=placement), min(self._scene) / 64)
                best = _better(best, self._toned(found), self._clearly)
            foreignness = self._foreignness(best)
        if not (foreignness <= FOREIGN and best.misfit < math.inf):
            raise CameraMismatch(
                "expected a side image of the shot's scene, got one that does not explain the frame at any place, size "
                "or orientation; the scene has to fill a third of its width or height, or more"
            )
        return best

    def on_the_scene(self, registration: Registration) -> tuple[Tensor, Tensor]:
        """The linear image (C, H, W), and the scene's pixels that it covers."""
        return placing.registered(self._linear(registration), self._valid, registration.placement, self._scene)

    def response(self, image: Tensor, covered: Tensor, given: Tensor | None) -> Tensor:
        """What takes the cube to the registered ``image``: the ``given`` response at its gains, or an estimate."""
        cube, size = self._whole.cube_of(image, covered), 2
        if not self._is_colour:  # the colours have to come from the shot, which is right about large patches
            cube, size = rough_cube(self._shot, cube), max(1, min(self._scene) // 12)
        size = min(size, *self._scene)
        spectra, colours = (avg_pool2d(planes * covered, size).flatten(1).cpu().double() for planes in (cube, image))
        if given is None:
            return _fitted_response(spectra, colours).to(image)
        seen, expected = colours.sum(1), given.cpu().double() @ spectra.sum(1)
        common = seen.sum() / expected.sum()
        # Gains that agree are one, and a channel that sees almost nothing cannot tell its own.
        is_own = ((seen / expected / common - 1).abs() > 0.015).any() & (expected > 0.02 * expected.max())
        return given * torch.where(is_own, seen / expected, common)[:, None].to(given)

    def _linear(self, registration: Registration) -> Tensor:
        return registration.linear(self._image) / self.unit

    def _pictures(self, registration: Registration) -> Tensor:
        """The channels, a little blurred: otherwise any place between pixels would win by averaging their noise."""
        around = pad(self._linear(registration), (1, 1, 1, 1), mode="replicate")
        return avg_pool2d(avg_pool2d(around, 2, 1), 2, 1)

    def _judged(self, registration: Registration) -> Registration:
        pictures = _with_flat(self._pictures(registration))
        fit = placing.fit_at(self._strips, pictures, self._valid, registration.placement)
        return replace(registration, misfit=fit.misfit)

    def _placed(self, start: Registration, coarsest: float) -> Registration:
        pictures, placement = self._pictures(start), start.placement
        if coarsest > 1:
            placement = placing.refined(self._whole, pictures, self._valid, placement, coarsest)
        last = 1 if self._is_colour else 2  # a grey image's colours mislead the whole, and its tiles see only so far
        pictures, rigid = _with_flat(pictures), not self._is_colour
        placement = placing.refined(self._strips, pictures, self._valid, placement, last, rigid=rigid)
        return self._judged(replace(start, placement=placement))

    def _toned(self, placed: Registration) -> Registration:
        """With the sRGB curve undone, or without a pedestal, if that is clearly better."""
        import scipy.optimize

        def toned(srgb_scale: float | None = None, pedestal: float = 0.0) -> Registration:
            tried = replace(placed, srgb_scale=srgb_scale, pedestal=float(pedestal))
            fit = placing.fit_at(self._strips, self._pictures(tried), self._valid, placed.placement)
            return replace(tried, misfit=fit.misfit)

        others = [toned(scale) for scale in FULL_SCALES if self.unit <= 1.01 * scale][:1]
        if (darkest := float(avg_pool2d(self._image.where(self._valid, self.unit), 4).min())) > 0.003 * self.unit:
            limits = {"bounds": (0, 1.2 * darkest), "options": {"xatol": 0.002 * self.unit}}
            others.append(
                toned(None, scipy.optimize.minimize_scalar(lambda level: toned(None, level).misfit, **limits).x)
            )
        best = _better(toned(), min(others, key=lambda other: other.misfit, default=placed), BEYOND_DOUBT)
        if (best.srgb_scale, best.pedestal) == (placed.srgb_scale, placed.pedestal):
            return placed
        unmoved = self._judged(replace(best, placement=self.as_given().placement))
        return _better(unmoved, self._placed(best, 1), self._clearly)

    def _foreignness(self, registration: Registration) -> float:
        """The share of the frame's detail that the image leaves unexplained, noise aside: about 1 if it is no help."""
        points, placement = self._whole.points, registration.placement
        linear, scale = self._linear(registration), placing.scale_of(placement, self._scene, registration.shape[1:])
        # The noisier it is, the better a smooth version serves.
        versions = [placing.resized(linear, share / max(scale, share)) for share in (1, 0.5, 0.2)]
        images = [placing.sampled(version, placement, points) for version in versions]
        covered, flat = placing.coverage(self._valid, placement, points), torch.ones_like(images[0][:1])
        richest = torch.cat([images[0][:: -(-len(linear) // COLOURS)], flat, *points.permute(2, 0, 1)[:2, None]])
        noise = self._tiles.variance(richest, covered, COMPONENTS)

        def unexplained(strips: Strips, choices: list[Tensor], components: int) -> float:
            *left, detail = (strips.variance(pictures, covered, components) for pictures in (*choices, flat))
            return max(min(left) - noise, 0) / (max(detail - noise, 0) + 0.1 * detail + FAINT**2)

        in_brightness = unexplained(self._tiles, [image.mean(0, keepdim=True) for image in images], COMPONENTS)
        if not self._is_colour:
            return in_brightness
        in_colour = unexplained(self._whole, images[::2], 5 * COMPONENTS)
        return min(in_brightness + in_colour, 15 * in_colour)  # colours alone may tell things apart


def _with_flat(pictures: Tensor) -> Tensor:
    """Across an edge between two colours, the spectrum is an affine function of a grey image."""
    return pictures if len(pictures) >= COLOURS else torch.cat([pictures, torch.ones_like(pictures[:1])])


def _better(old: Registration, new: Registration, share: float) -> Registration:
    return new if new.misfit < share * old.misfit - 1e-4 else old


def _saturated(image: Tensor) -> Tensor:
    """The pixels at which a channel has reached the end of a converter's range."""
    peak = float(image.max())
    is_full = peak == 1 or (peak >= 255 and peak % 1 == 0 and peak >= 0.99 * 2 ** math.ceil(math.log2(peak + 1)) - 1)
    return (image == peak).any(0) & is_full


def _fitted_response(spectra: Tensor, colours: Tensor) -> Tensor:
    """The smooth, non-negative (C, L) that takes ``spectra`` (L, n) to ``colours`` (C, n)."""
    import scipy.optimize

    normal, identity = spectra @ spectra.T, torch.eye(len(spectra), dtype=torch.float64)
    bends = identity.diff(n=2, dim=0) * (len(spectra) / 28) ** 2
    normal += SMOOTHNESS * (normal.diagonal().mean() + 1e-30) * (bends.T @ bends + 1e-3 * identity)
    root = torch.linalg.cholesky(normal)
    targets = torch.linalg.solve_triangular(root, spectra @ colours.T, upper=False)
    return torch.from_numpy(np.stack([scipy.optimize.nnls(root.T.numpy(), target)[0] for target in targets.T.numpy()]))
