"""The options that describe a rig's views: a mask for each shot, and a response for each side camera."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cassi_fast.io.cube import in_nanometres
from cassi_fast.io.geometry import likely_wavelengths
from cassi_fast.io.lists import read_table
from cassi_fast.io.reading import Source
from cassi_fast.io.stored import describe
from cassi_fast.physics.camera import CASSI
from cassi_fast.physics.side_camera import SideCamera

from .batch import Sources
from .captures import views_from


def as_list(sources: Sources | None) -> list[Source]:
    return [] if sources is None else [sources] if isinstance(sources, str | os.PathLike) else list(sources)


@dataclass(frozen=True)
class Views:
    """Each is a file, or a camera from a camera file."""

    shots: Sequence[Source | CASSI]
    sides: Sequence[Source | SideCamera]

    @classmethod
    def of(cls, camera: Source | None, masks: list[Source], responses: list[Source], **described: object) -> "Views":
        """``described`` are the options that a ``camera`` file replaces."""
        stored = views_from(camera, masks[0] if masks else None, **described)
        sides = [view for view in stored if isinstance(view, SideCamera)]
        if sides and responses:
            raise ValueError(f"expected either --response or the side camera in {camera}, got both")
        return cls([view for view in stored if isinstance(view, CASSI)] or masks, sides or responses)

    def side_cameras(self, first: CASSI) -> list[SideCamera]:
        """For the bands of the ``first`` shot."""
        return [side if isinstance(side, SideCamera) else SideCamera(_response(side, first)) for side in self.sides]


def _response(source: Source, camera: CASSI) -> np.ndarray:
    """(C, L), from a table with a row for each band, or with rows that start with a wavelength, or its transpose."""
    table = np.atleast_2d(read_table(source))
    if not np.isfinite(table).all():
        raise ValueError(f"{source}: expected a finite response, got NaN or infinity")
    rows = table.T if table.shape[1] > len(table) and len(table) != camera.bands else table
    if rows[:, -1].min() >= 100 > rows[:, 0].min():  # the wavelengths come last
        rows = np.roll(rows, 1, 1)
    first = rows[:, 0]
    steps = np.diff(first)
    is_ordered = rows.shape[1] > 1 and ((steps > 0).all() or (steps < 0).all())
    is_listed = is_ordered and (first.min() >= 100 or len(rows) != camera.bands)
    if not is_listed:
        if len(rows) != camera.bands:
            raise ValueError(
                f"{source}: expected a response with a row for each of {camera.bands} bands, or with wavelengths in "
                f"its first column, got {describe(table.shape)} numbers"
            )
        return rows.T
    if (wanted := likely_wavelengths(camera)) is None:
        raise ValueError(f"{source}: expected --wavelengths to go with a response at listed wavelengths, got none")
    rows = rows[first.argsort()]
    known = in_nanometres(rows[:, 0])
    return np.stack([np.interp(wanted, known, channel, left=0, right=0) for channel in rows.T[1:]])
