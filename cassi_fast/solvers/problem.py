"""The views of a scene, and what a solver needs of them: one data term for each."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, normalize

from cassi_fast.physics.camera import CASSI, as_seen, flat_field
from cassi_fast.physics.side_camera import SideCamera

from .exposure import usual_peak
from .noise import variance

Camera = CASSI | SideCamera

SMOOTH = 5  # cosine components describe a patch without detail
SHOT_SLACK, SIDE_SLACK = 25.0, 80.0  # a penalty over the noise's standard deviation, where ΦΦᵀ is 1


class View(NamedTuple):
    """A batch of measurements: frames (B, H, W') through a mask with four axes, or side images (B, C, H, W)."""

    camera: Camera
    y: Tensor
    valid: Tensor  # of the shape of y

    @property
    def shot(self) -> CASSI:
        """The camera of a view that is known to be coded, as a scene's first is."""
        assert isinstance(self.camera, CASSI)
        return self.camera


def tensor_of(camera: Camera) -> Tensor:
    """The mask or the response."""
    tensor = camera.mask if isinstance(camera, CASSI) else camera.response
    assert tensor is not None
    return tensor


def with_tensor(camera: Camera, tensor: Tensor) -> Camera:
    """The same optics with another mask or response."""
    return camera.with_mask(tensor) if isinstance(camera, CASSI) else SideCamera(tensor)


def geometry_of(camera: Camera) -> dict[str, object]:
    """All that `with_tensor` hands on."""
    return {name: value for name, value in vars(camera).items() if not name.startswith("_")}


class Term(NamedTuple):
    """One frame (H, W') or side image (C, H, W) to explain."""

    camera: Camera
    y: Tensor
    gram: Tensor  # ΦΦᵀ, or a diagonal bound on it
    inverse: Tensor  # (ΦΦᵀ + penalty)⁻¹, limited at dim pixels and 0 at those left out

    def excess(self, cube: Tensor) -> Tensor:
        """Φcube − y."""
        return self.camera(cube).sub_(self.y)

    def back_project(self, cube: Tensor, image: Tensor, *, out: Tensor) -> Tensor:
        """cube + Φᵀimage."""
        if isinstance(self.camera, SideCamera):
            torch.addmm(cube.flatten(1), tensor_of(self.camera).T, image.flatten(1), out=out.flatten(1))
            return out
        return self.camera.back_project(cube[None], image[None], out=out[None])[0]


class Problem(NamedTuple):
    """All the terms of one scene. Several need a ``spare`` cube."""

    terms: Sequence[Term]
    spare: Tensor | None = None

    def back_project(self, cube: Tensor, images: Sequence[Tensor], *, out: Tensor) -> Tensor:
        """cube + Σ Φᵀimage over the terms."""
        for left, (term, image) in enumerate(zip(self.terms, images, strict=True), 1 - len(images)):
            cube = term.back_project(cube, image, out=self.spare if left % 2 and self.spare is not None else out)
        return cube


def terms_of(views: Sequence[View], penalty: float, dim: float) -> list[Term]:
    """For views of one sample. Pixels with less than the share ``dim`` of the largest ΦΦᵀ count for less.

    Several views contradict each other by their noise, so each gets a further penalty that grows with its own.
    """

    def term(camera: Camera, y: Tensor, valid: Tensor, gram: Tensor, slack: Tensor | float = 0.0) -> Term:
        return Term(camera, y, gram, valid / (gram + (penalty + slack)).clamp_min(_dim_level(gram, dim)))

    if len(views) == 1:
        return [term(views[0].camera, views[0].y[0], views[0].valid[0], views[0].shot.gram_bound()[0])]

    shots, sides = ([view for view in views if isinstance(view.camera, kind)] for kind in (CASSI, SideCamera))
    shares = 1 + len(sides)  # the shots together are at most one whole projection, and so is each side image
    deviations = [_deviation(view) for view in shots]
    # Among shots alone the cleanest is taken at its word, as a single one is.
    least = 0.0 if sides else min(float(deviation.mean()) for deviation in deviations)
    slacks = [SHOT_SLACK * deviation * (1 - least / deviation.mean().clamp_min(1e-20)) for deviation in deviations]
    # Weighted row sums of |Φ||Φ|ᵀ bound the shots' joint ΦΦᵀ, whatever their optics. A noisy one counts less in them.
    firmness = [1 / (1 + slack.mean()) for slack in slacks]
    magnitudes = [view.shot.with_mask(view.shot.mask.abs()) for view in shots]
    seen = sum(
        camera.adjoint(view.valid[0] * firm) for camera, view, firm in zip(magnitudes, shots, firmness, strict=True)
    )
    terms = []
    for magnitude, view, slack, firm in zip(magnitudes, shots, slacks, firmness, strict=True):
        gram = shares / firm * magnitude(seen)
        terms.append(term(view.camera, view.y[0], view.valid[0], gram, slack * view.shot.gram().mean()))
    for view in sides:
        camera, y, valid, noise = _orthonormal(view)
        terms.append(term(camera, y, valid, torch.full_like(y, shares), SIDE_SLACK * noise.sqrt()))
    return terms


def _deviation(view: View) -> Tensor:
    """The standard deviation of a shot's noise at each pixel, if its ΦΦᵀ were 1."""
    camera = view.shot
    spectra = cosines(camera.bands, SMOOTH, view.y.device)[:, :, None, None].expand(-1, -1, *camera.scene_shape)
    return (variance(view.y[0], view.valid[0], camera(spectra)) / camera.gram().mean()).sqrt()


def _orthonormal(side: View) -> tuple[SideCamera, Tensor, Tensor, Tensor]:
    """The same evidence in channels whose ΦΦᵀ is 1: their camera, image, valid pixels and variance."""
    image, valid = side.y[0], side.valid[0].all(0)
    # Detail shows in all the channels, and noise does not.
    patterns = [torch.cat([torch.ones_like(image[:1]), image[:c], image[c + 1 :]]) for c in range(len(image))]
    noise = torch.stack([variance(channel, valid, others) for channel, others in zip(image, patterns, strict=True)])
    mixtures, strengths, rows = torch.linalg.svd(tensor_of(side.camera), full_matrices=False)
    distinct = strengths > 1e-3 * strengths[0]
    mixing = (mixtures / strengths).T[distinct]
    image, noise = SideCamera(mixing)(image), SideCamera(mixing.square())(noise)
    return SideCamera(rows[distinct]), image, valid.expand_as(image), noise


def cosines(bands: int, most: int, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """Up to ``most`` rows of the orthonormal DCT-II along the bands."""
    k, band = torch.arange(min(most, bands), dtype=torch.float64), torch.arange(bands, dtype=torch.float64)
    return normalize(torch.cos(math.pi / bands * k[:, None] * (band + 0.5))).to(device, dtype)


def first_guess(view: View, dim: float) -> Tensor:
    """Each voxel takes the grey level that its detector pixel reports. Unlike Φᵀy, this shows no mask pattern."""
    return as_seen(view.shot, _grey_levels(view.y[0], flat_field(view.shot)[0], dim))


def _grey_levels(y: Tensor, flat: Tensor, dim: float) -> Tensor:
    return y / flat.clamp_min(_dim_level(flat, dim))


def tinted_guess(view: View, dim: float) -> Tensor:
    """`first_guess` in the scene's overall colour, which iterations are slow to find where it is saturated."""
    camera, valid = view.shot, view.valid[0]
    y, flat = avg_pool2d(torch.cat([view.y, flat_field(camera)]), 5, 1, 2)  # colours show the mask's pattern
    levels = as_seen(camera, _grey_levels(y, flat, dim))
    basis = cosines(camera.bands, SMOOTH + 1, levels.device)
    frames = torch.stack(
        [camera(levels * spectrum[:, None, None]).mul_(valid).flatten() for spectrum in basis]
    ).double()
    normal = frames @ frames.T
    normal.diagonal().add_(1e-6 * normal.diagonal().mean() + 1e-30)
    spectrum = torch.linalg.solve(normal, frames @ view.y[0].flatten().double()) @ basis.double()
    return levels.mul_(spectrum.float().clamp_min(0)[:, None, None])


def _dim_level(light: Tensor, share: float) -> Tensor:
    return share * usual_peak(light[None])[0]
