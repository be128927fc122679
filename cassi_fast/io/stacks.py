"""Several cubes along the first of four axes, as in the MST toolbox's results or a microscope's z-stack."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from .stored import Stored, describe

MOST_CUBES = 100_000
MOST_HELD = 2  # an estimate and its truth
_held: dict[Hashable, np.ndarray] = {}


def is_stack(stored: Stored) -> bool:
    return stored.rank == len(stored.shape) == 4


def member(stack: Stored, number: int, identity: Hashable) -> Stored:
    """Cube ``number``, from 1. The stack stays in memory until its last cube is taken, so a batch loads it once."""
    count, *shape = stack.shape
    if not stack.labelled and min(stack.shape[:2]) > max(stack.shape[2:]):
        raise ValueError(f"expected a stack with its cubes along the first axis, got {describe(stack.shape)}")
    if count > MOST_CUBES:
        raise ValueError(f"expected a stack of at most {MOST_CUBES} cubes, got {count}")
    if not 1 <= number <= count:
        raise ValueError(f"expected the number of one of its cubes, 1 to {count}, got {number}")

    def fetch() -> np.ndarray:
        whole = _held.pop(identity, None)
        for oldest in list(_held)[: max(0, len(_held) - MOST_HELD + 1)]:
            del _held[oldest]
        whole = stack.load() if whole is None else whole
        if number < count:
            _held[identity] = whole
        return whole[number - 1].copy("K")

    return replace(stack, shape=tuple(shape), fetch=fetch)
