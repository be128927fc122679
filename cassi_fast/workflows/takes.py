"""Sorts the files given to ``reconstruct`` into takes: for one moment, a frame of each shot and side camera."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import numpy as np

from cassi_fast.io import find_frames
from cassi_fast.io.geometry import recorded_geometry
from cassi_fast.io.reading import Source, split_source
from cassi_fast.io.recordings import Recording, find_side_images, frames_in, side_images_in
from cassi_fast.physics.camera import CASSI

from .batch import BAD_INPUT, listed, name_of, partners
from .captures import Captures


@dataclass(frozen=True)
class Page:
    source: Path
    recording: Recording
    index: int


@dataclass(frozen=True)
class Take:
    """Number ``index`` of the ``count`` in its files."""

    shots: Sequence[Page]
    sides: Sequence[Page]
    index: int
    count: int

    @property
    def sources(self) -> list[Path]:
        return [page.source for page in (*self.shots, *self.sides)]

    @property
    def label(self) -> Path:
        return self.sources[0] if self.count == 1 else Path(f"{self.sources[0]} (frame {self.index + 1})")

    @property
    def name(self) -> str:
        number = f"_{self.index + 1:0{max(4, len(str(self.count)))}}"
        return name_of(self.sources[0]) + number * (self.count > 1)

    def read(self, captures: Sequence[Captures]) -> tuple[list[np.ndarray], list[np.ndarray | None], list[CASSI]]:
        """Each view's image and valid pixels, and the shots' cameras."""
        shots = [
            reader.prepared(page.recording.read(page.index), page.source, recorded)
            for reader, page in zip(captures, self.shots, strict=True)
            for recorded in [recorded_geometry(page.source) if page.recording.count == 1 else None]
        ]
        frames, valids, cameras = map(list, zip(*shots, strict=True))
        images = [page.recording.read(page.index) for page in self.sides]
        return frames + images, valids + [None] * len(images), cameras


def takes_in(
    measurements: Sequence[Source], sides: Sequence[Source], captures: Sequence[Captures], but: Sequence[Source]
) -> list[Take]:
    """With several shots, each measurement is one of them if there are as many; otherwise they take turns in stacks."""

    def find(source: Source) -> list[Path]:
        return find_frames(source, but=[*but, *sides])

    is_one_each = len(measurements) == len(captures)
    firsts = listed(measurements[:1] if is_one_each else measurements, find)
    others = [_paired(firsts, shot, find, "shot") for shot in measurements[1:]] if is_one_each else []
    images = [_paired(firsts, side, find_side_images, "side image") for side in sides]
    takes = []
    for number, first in enumerate(firsts):
        shots, beside = [first, *(files[number] for files in others)], [files[number] for files in images]
        try:
            takes += _takes(shots, beside, captures)
        except BAD_INPUT as error:  # it is that input's fault alone
            takes.append(Take([Page(first, _failing(error), 0)] * len(captures), [], 0, 1))
    return takes


def _paired(firsts: Sequence[Path], given: Source, find: Callable[[Source], list[Path]], what: str) -> list[Path]:
    if len(firsts) > 1 and not split_source(given)[0].is_dir():
        raise ValueError(f"expected a folder with a {what} for each of {len(firsts)} measurements, got {given}")
    return partners(firsts, given, find, what)


def _takes(shots: Sequence[Path], sides: Sequence[Path], captures: Sequence[Captures]) -> list[Take]:
    recordings = [frames_in(source, reader.fits) for source, reader in zip(shots, captures, strict=False)]
    turns = len(captures) // len(shots)
    count, odd = divmod(recordings[0].count, turns)
    if odd:
        raise ValueError(
            f"{shots[0]}: expected a measurement for each of {turns} masks, or a stack in which they take turns, "
            f"got {recordings[0].count} frame(s)"
        )
    for source, recording in zip(shots, recordings, strict=True):
        if recording.count != recordings[0].count:
            raise ValueError(f"{source}: expected {count} frame(s) as in {shots[0]}, got {recording.count}")
    beside = [side_images_in(source, count) for source in sides]
    return [
        Take(
            [
                Page(*pair, index * turns + turn)
                for pair in zip(shots, recordings, strict=True)
                for turn in range(turns)
            ],
            [Page(*pair, index) for pair in zip(sides, beside, strict=True)],
            index,
            count,
        )
        for index in range(count)
    ]


def _failing(error: Exception) -> Recording:
    def fail(_: int) -> NoReturn:
        raise error

    return Recording(1, fail)
