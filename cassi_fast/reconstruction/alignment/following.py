"""Carries one frame's cube over to the next frame of a sequence."""

import torch
from torch import Tensor

from cassi_fast.physics.side_camera import SideCamera
from cassi_fast.solvers.problem import View, cosines

from . import placing
from .exposures import gain_between
from .strips import TILE, Strips

PIXELS = 6_000  # of the scene are enough to find its motion
SMALLEST = 12  # rows and columns
STILL = 0.04  # pixels: a smaller motion is none, and interpolating would only wear the cube down
KEPT = 0.7  # of the scene have to be known from the last frames
CUT = 1.4  # the last cube is of no use if its errors are this many times the frame's detail
STANDS_OUT = 4.0  # times the usual error, and
FAINT = 0.04  # this share of the frame's usual light more, make a change
FAINT_IN_MOTION = 0.08


class Follower:
    def __init__(self) -> None:
        self._cube: Tensor | None = None
        self._motion: Tensor | None = None

    def keep(self, cubes: Tensor) -> None:
        self._cube = cubes[0].clone()

    def start(self, view: View) -> Tensor | None:
        """The last cube (1, L, H, W), moved and exposed as this shot shows.

        None at first, and wherever more has changed than that: anything that stayed would be a ghost.
        """
        cube, last_motion, self._cube, self._motion = self._cube, self._motion, None, None
        if cube is None or not (cube.any() and view.y.any()) or min(cube.shape[1:]) < SMALLEST:
            return None
        peak = view.y.abs().max()
        view, cube = view._replace(y=view.y / peak), cube.div_(cube.abs().max())
        whole = Strips(view, cube[0].numel(), tiled=True)
        covered = torch.ones_like(cube[0], dtype=torch.bool)
        if (motion := _motion(view, cube, covered, last_motion)) is not None:
            cube = placing.sampled(cube, motion, whole.points).clamp_min_(0)
            for _ in range(2):  # what came in with the last frame is not yet well known either
                covered = placing.coverage(covered, motion, whole.points)
        predicted = view.camera(cube[None])
        gain, _ = gain_between(view.y, predicted, view.valid)
        missed = ((view.y - gain * predicted).abs() - gain * view.camera(cube[None] * ~covered)).clamp_min_(0)
        if not gain > 0 or covered.float().mean() < KEPT or _has_changed(whole, view, missed, covered):
            return None
        self._motion = placing.stretched(cube.device) if motion is None else motion
        return cube.mul_(gain * peak)[None]


def _motion(view: View, cube: Tensor, everywhere: Tensor, last: Tensor | None) -> Tensor | None:
    """The scene's placement in the last cube, or None if it is still. It is likely to be the ``last`` one again."""
    pictures, still = SideCamera(cosines(len(cube), 3, cube.device))(cube), placing.stretched(cube.device)
    likely, coarsest = (still, max(2, min(cube.shape[1:]) / 48)) if last is None else (last, 1)
    motion = placing.refined(Strips(view, PIXELS), pictures, everywhere, likely, coarsest)
    moved = placing.in_pixels(motion - still, cube.shape[1:], cube.shape[1:])
    return motion if (moved.abs() @ moved.new_tensor([*cube.shape[:0:-1], 2]) / 2).max() > STILL else None


def _has_changed(whole: Strips, view: View, missed: Tensor, covered: Tensor) -> bool:
    """Motion and noise leave errors in proportion to each tile's detail. Whatever else is missed has changed."""
    blind = whole.fit(torch.ones_like(covered[None], dtype=torch.float32), covered)
    detail = blind.errors.abs().mean(1)
    by_line = (whole.tiles(missed) * blind.weights.sign()).unflatten(1, TILE).mean((2, 3))
    faint = (FAINT if covered.all() else FAINT_IN_MOTION) * view.y.square().sum() / view.y.abs().sum()
    share = by_line.mean() / (detail.mean() + faint / 10)
    return bool(share > CUT or (by_line > STANDS_OUT * share * (detail + detail.mean()) + faint).any())
