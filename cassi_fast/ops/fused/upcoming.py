"""Tells a back end which programs are about to run, so that it can prepare all their weights in one launch."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .graph import Program

Call = tuple[Program, Sequence[Tensor | None]]  # None stands for a tensor that does not exist yet


@dataclass
class Announcement:
    calls: Callable[[], list[Call]]
    prepared: Any = None  # the back end's, until the last of the calls has run


class _Current(threading.local):
    announcement: Announcement | None = None


current = _Current()


@contextmanager
def announced(calls: Callable[[], list[Call]]) -> Iterator[None]:
    before, current.announcement = current.announcement, Announcement(calls)
    try:
        yield
    finally:
        current.announcement = before
