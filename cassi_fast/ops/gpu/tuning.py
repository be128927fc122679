"""Times each way to run an operation on a card, and keeps the fastest."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ..replay import CudaGraph
from . import guard
from .operation import DEFAULT, PLAIN, Operation

CALLS, ROUNDS = 8, 15  # in one graph, and how often that is replayed
WORTHWHILE = 0.97  # the default gives way only to a time below this share of its own, and not to noise


class Tuned(NamedTuple):
    name: str
    calls: int
    seconds: dict[str, float]  # for one call, of each candidate that is right
    problems: dict[str, str]  # of the others
    choice: str


def replayed_seconds(call: Callable[[], Any], device: torch.device) -> float:
    """The time of a call in a CUDA graph, where Python does not count."""

    def repeat() -> None:
        for _ in range(CALLS):
            call()

    graph, times = CudaGraph(device), []
    graph.warm_up(repeat)
    graph.capture(repeat)
    for _ in range(ROUNDS):
        torch.cuda.synchronize(device)
        start = time.perf_counter()
        graph.replay()
        torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return statistics.median(times) / CALLS


def tune(work: Callable[[], Any]) -> Iterator[Tuned]:
    """Tunes the operations that ``work`` calls. One that it calls at several sizes is timed at the largest."""
    calls = guard.prepare(work)
    trials = {
        one: [guard.Trial(one.operation, tiling, one.device, afresh=True) for tiling in one.operation.tilings]
        for one in calls
        if not one.operation.needs_triton or guard.has_triton()
    }
    # All compiling ends here, before anything is timed.
    found = {one: {trial.tiling: trial.problem() for trial in own} for one, own in trials.items()}

    for one in trials:
        largest = max(calls[one], key=_elements)
        arguments, problems = largest.made_up(one.device), {name: text for name, text in found[one].items() if text}
        seconds = {
            choice: replayed_seconds(functools.partial(largest.run_as, choice, arguments), one.device)
            for choice in (*found[one], PLAIN)
            if choice not in problems
        }
        best = min(seconds, key=lambda choice: seconds[choice] * (WORTHWHILE if choice == DEFAULT else 1))
        if len(seconds) > 1:  # a definition without a rival has not won: its kernels may only have met a full card
            one.keep(best)
        yield Tuned(largest.name, calls[one].total(), seconds, problems, best)


def _elements(operation: Operation) -> int:
    return sum(torch.Size(form.shape).numel() for form in operation.forms.values())
