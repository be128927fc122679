"""How a rig differs from its camera, and the camera that it really is."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from cassi_fast.physics.camera import CASSI

from .pattern import flat_of

# What can happen to a mask between the rig and its file, and the way back. The dispersion is along the last axis.
MIX_UPS: dict[str, Callable[[Tensor], Tensor]] = {
    "mirrored across the dispersion": lambda mask: mask.flip(-2),
    "mirrored along the dispersion": lambda mask: mask.flip(-1),
    "turned by 180°": lambda mask: mask.flip(-2, -1),
    "transposed": lambda mask: mask.mT,
    "transposed about its other diagonal": lambda mask: mask.mT.flip(-2, -1),
    "turned by 90°": lambda mask: mask.mT.flip(-1),
    "turned by 270°": lambda mask: mask.mT.flip(-2),
    "inverted": lambda mask: mask.max() + mask.min() - mask,
}
BLUR_PASSES = 3  # of three taps each
WIDEST_SPREAD = 2.0  # that those can give
DOUBTFUL = 0.45  # of one band's light: a pixel that is more uncertain does harm


@dataclass(frozen=True, kw_only=True)
class Correction:
    """What makes a camera fit its frames. Directions are for a dispersion along the width; otherwise transpose them.

    Attributes:
        mix_up: what had happened to the mask's file, such as "transposed".
        across, along: how many pixels further down and to the right the mask lies.
        turn, tilt: the clockwise angles of the mask and of the dispersion, in degrees.
        scale: the share by which the mask's image is larger, about its middle.
        spread_across, spread_along: the variance of the mask's further blur, in square pixels.
        pedestal: the level that the frame has without light, in its units.
    """

    mix_up: str | None = None
    across: float = 0.0
    along: float = 0.0
    turn: float = 0.0
    tilt: float = 0.0
    scale: float = 0.0
    spread_across: float = 0.0
    spread_along: float = 0.0
    pedestal: float = 0.0

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def __str__(self) -> str:
        blurs = [math.sqrt(spread) for spread in (self.spread_across, self.spread_along)]
        found = {
            f"the mask's file is {self.mix_up}": self.mix_up,
            f"the mask lies {self.across:+.2f} pixels across the dispersion and {self.along:+.2f} along it": (
                self.across or self.along
            ),
            f"the mask is turned by {self.turn:+.2f}°": self.turn,
            f"the mask's image is {abs(self.scale):.2%} {'larger' if self.scale > 0 else 'smaller'}": self.scale,
            f"the dispersion is tilted by {self.tilt:+.2f}°": self.tilt,
            f"the blur is σ = {blurs[0]:.2f} pixels across and {blurs[1]:.2f} along": any(blurs),
            f"the frame has a pedestal of {self.pedestal:.3g}": self.pedestal,
        }
        return "; ".join(text for text, applies in found.items() if applies) or "nothing to correct"

    @property
    def optics(self) -> "Correction":
        """The part that belongs to the camera rather than to one frame."""
        return replace(self, pedestal=0.0)

    def applied_to(self, camera: CASSI) -> CASSI:
        """The camera with the mask, tilt and blur that the rig has. The ``pedestal`` is for the caller to subtract.

        Its ``blind`` pixels include those that see the mask beyond the edge of its file.
        """
        # Blur that is only along the dispersion is the bands' width, which the mask serves as well. A tilt has to stay
        # in the mask too: as optics it would interpolate the shifted mask a second time, which costs up to 4 dB.
        if not self.spread_across:
            return self.folded_into(camera)
        blurs = zip(camera.optics.blur or (0.0, 0.0), (self.spread_across, self.spread_along), strict=True)
        moved = replace(self, spread_across=0.0, spread_along=0.0).folded_into(camera)
        return moved.replaced(blur=[_blur_of(_spread_of(sigma) + spread) for sigma, spread in blurs])

    def folded_into(self, camera: CASSI) -> CASSI:
        """`applied_to` for methods that take no optics: the blur acts on the mask, but not on the scene."""
        if not self.optics:
            return camera
        samples = [self.rows_of(mask, camera.offsets) for mask in laid_lengthwise(camera).mask]
        masks = lengthwise(torch.stack(samples), camera).contiguous()
        if camera.sheared:
            masks = camera.shear(masks)
        blind = self._blind_pixels(camera) | (False if camera.blind is None else camera.blind)
        mask = masks if camera.mask.ndim == 4 else masks[0].squeeze(0)
        return camera.replaced(mask=mask, blind=blind.contiguous() if blind.any() else None)

    def _blind_pixels(self, camera: CASSI) -> Tensor:
        """The detector pixels (H, W') that are better left out, since they see the mask beyond the edge of its file."""
        laid = laid_lengthwise(camera)
        mask, geometry = laid.mask[0], replace(self, tilt=0.0)
        rows = torch.arange(mask.shape[1], device=mask.device)
        unknown = 1 - geometry._sampled(torch.ones_like(mask[:1]), camera.offsets, rows, beyond=0.0)
        doubt, light = (flat_of(part, laid) for part in (unknown.square(), torch.ones_like(unknown)))
        doubtful = doubt * mask.var() > (DOUBTFUL * mask.mean()) ** 2
        # Where only a few of its bands are unknown, a run of pixels still says more than their neighbours can.
        in_run = doubtful.roll(1, 1) & doubtful.roll(-1, 1)
        return lengthwise(doubtful & (~in_run | (doubt > light / 5)), camera)

    def rows_of(self, mask: Tensor, offsets: Sequence[float], strips: Tensor | None = None) -> Tensor:
        """The corrected mask (1 or L, H, W), or only its ``strips``: (S, n) numbers of adjacent rows."""
        mask = MIX_UPS[self.mix_up](mask) if self.mix_up else mask
        if strips is None:
            strips = torch.arange(mask.shape[1], device=mask.device)[None]
        if not replace(self.optics, mix_up=None):
            return mask[:, strips.flatten()]
        margin = BLUR_PASSES if self.spread_across else 0
        rows = strips[:, :1] + torch.arange(-margin, strips.shape[1] + margin, device=mask.device)
        moved = self._sampled(mask, offsets, rows.flatten()).unflatten(1, rows.shape)
        blurred = _blurred(_blurred(moved, self.spread_across, 2)[:, :, margin : -margin or None], self.spread_along, 3)
        return blurred.flatten(1, 2)

    def _sampled(self, mask: Tensor, offsets: Sequence[float], rows: Tensor, beyond: float | None = None) -> Tensor:
        """Linear interpolation is what a pixel does with a sharp edge. ``beyond`` the file, the default is the mean."""
        _, height, width = mask.shape
        cosine, sine = (part(math.radians(self.turn)) / (1 + self.scale) for part in (math.cos, math.sin))
        down = rows[:, None] - (height - 1) / 2 - self.across
        right = torch.arange(width, device=mask.device) - (width - 1) / 2 - self.along
        grid = torch.stack([(cosine * right + sine * down) * 2 / width, (cosine * down - sine * right) * 2 / height], 2)
        mean = mask.mean((1, 2), keepdim=True) if beyond is None else beyond
        if not self.tilt:
            return grid_sample((mask - mean)[None], grid[None], align_corners=False)[0].add_(mean)
        drops = math.tan(math.radians(self.tilt)) * (mask.new_tensor(offsets) - max(offsets) / 2)
        grids = grid.repeat(len(offsets), 1, 1, 1)
        grids[..., 1] -= (drops * 2 / height)[:, None, None]
        planes = (mask - mean).expand(len(offsets), -1, -1)[:, None]
        return grid_sample(planes, grids, align_corners=False)[:, 0].add_(mean)


def lengthwise(images: Tensor, camera: CASSI) -> Tensor:
    """A view in which the dispersion is along the last axis, or the way back from it."""
    return images.mT if camera.axis == "height" else images


def whole_step(camera: CASSI) -> int:
    """The distance at which the pixels of a row see most nearly the same light."""
    return max(1, round(max(camera.offsets) / max(camera.bands - 1, 1)))


def laid_lengthwise(camera: CASSI) -> CASSI:
    """The camera of `lengthwise` frames, with a float32 mask of four axes in the scene's layout."""
    mask = lengthwise(camera.window_mask(), camera).detach().float().contiguous()
    return camera.replaced(mask=mask, axis="width", sheared=False, blind=None, sensor=None)


def without_optics(camera: CASSI) -> CASSI:
    """A camera whose mask stands in for its blur, tilt, band widths and response, as far as a mask can."""
    optics = camera.optics
    across, along = optics.blur or (0.0, 0.0)
    along = math.hypot(along, float(np.mean(optics.band_width or 0)) / math.sqrt(12))
    spreads = [min(_spread_of(sigma), WIDEST_SPREAD) for sigma in (across, along)]
    correction = Correction(tilt=optics.tilt or 0.0, spread_across=spreads[0], spread_along=spreads[1])
    plain = correction.folded_into(camera.replaced(blur=None, tilt=None, band_width=None, response=None))
    if optics.response is None:
        return plain
    return plain.replaced(mask=plain.mask * plain.mask.new_tensor(optics.response)[:, None, None])


def _spread_of(blur: float) -> float:
    """The variance with which a lens of that σ spreads one pixel over those of the detector."""
    if not blur:
        return 0.0
    z = torch.arange(1, 4 * blur + 2, dtype=torch.float64) / blur
    tails = (-(z**2) / 2).exp() / math.sqrt(math.tau) - z * torch.special.ndtr(-z)
    return blur * (math.sqrt(2 / math.pi) + 4 * float(tails.sum()))


def _blur_of(spread: float) -> float:
    sigmas = np.linspace(0, math.sqrt(spread) + 0.5, 40)
    return round(float(np.interp(spread, [_spread_of(sigma) for sigma in sigmas], sigmas)), 3)


def _blurred(images: Tensor, variance: float, axis: int) -> Tensor:
    """Steps of diffusion, each as long as is stable."""
    passes = min(BLUR_PASSES, math.ceil(variance / 0.4))
    for _ in range(passes):
        flow, images = images.diff(dim=axis).mul_(variance / passes / 2), images.clone()
        images.narrow(axis, 0, flow.shape[axis]).add_(flow)
        images.narrow(axis, 1, flow.shape[axis]).sub_(flow)
    return images
