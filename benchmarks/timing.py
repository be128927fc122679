"""Times contenders side by side, once they are shown to agree."""

import os
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from cassi_fast.ops import backends
from cassi_fast.ops.replay import EAGER_CALLS
from tests.tools import relative_error

OURS = "cassi_fast"


@dataclass
class Comparison:
    """One piece of work: each contender's times in seconds, and the speed-up aimed at over some of them."""

    work: str
    seconds: dict[str, dict[str, float]]
    targets: dict[str, float] = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)

    def speedup(self, contender: str) -> float:
        return self.seconds[contender]["median"] / self.seconds[OURS]["median"]


def is_gpu(device: torch.device) -> bool:
    return backends.is_on_gpu(torch.empty(0, device=device))


def keep_freed_memory() -> None:
    """Start this program again unless glibc keeps large blocks: page faults would slow the peers far more than us."""
    settings = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "16000000000"}
    if not settings.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | settings)


def timed(run: Callable[[], Any]) -> tuple[float, Any]:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    start = time.perf_counter()
    result = run()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def compare(
    work: str,
    contenders: Mapping[str, Callable[[], Any]],
    *,
    floors: Mapping[str, Callable[[], Any]] | None = None,
    targets: Mapping[str, float] | None = None,
    tolerance: float | None = 1e-4,
    seconds: float = 2.0,
    min_rounds: int = 5,
    alone: Callable[[], AbstractContextManager[Any]] = nullcontext,
) -> Comparison:
    """Time ``contenders`` (one of them named ``OURS``) and ``floors`` in interleaved rounds.

    Each contender's result has to be within ``tolerance`` of ours; floors do other work and are not compared.
    ``tolerance=None`` is for contenders that the caller has compared in another way. The rounds are timed within
    ``alone()``.
    """
    runs = {**contenders, **(floors or {})}
    first = {name: timed(run) for name, run in runs.items()}
    if tolerance is not None:
        for name in contenders:
            error = relative_error(first[OURS][1], first[name][1])
            if not error <= tolerance:
                raise AssertionError(f"{work}: {OURS} differs from {name} by {error:.2g}, more than {tolerance:.2g}")
    summary = {name: {"first": duration} for name, (duration, _) in first.items()}
    del first

    if torch.cuda.is_initialized():  # the calls until a graph is captured
        for run in [*runs.values()] * EAGER_CALLS:
            run()

    samples: dict[str, list[float]] = {name: [] for name in runs}
    with alone():
        deadline = time.perf_counter() + seconds
        while len(samples[OURS]) < min_rounds or time.perf_counter() < deadline:
            for name, run in runs.items():
                # A short call is repeated, so that it is not charged for the caches that the previous one emptied.
                duration = timed(run)[0]
                samples[name].append(timed(run)[0] if duration < 0.05 else duration)
    for name, durations in samples.items():
        summary[name].update(
            zip(("q10", "median", "q90"), np.quantile(durations, (0.1, 0.5, 0.9)).tolist(), strict=True)
        )
    return Comparison(work, summary, dict(targets or {}))
