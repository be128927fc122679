"""Runs a batch: divided among processes, with reading and writing beside the work, and on from where it stopped."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from torch import distributed

from cassi_fast.io.reading import Source
from cassi_fast.io.writing import check_outputs

from .batch import Outcomes, log, shown
from .journal import Journal, fingerprint

Input = TypeVar("Input")
Output = TypeVar("Output")


@dataclass(frozen=True)
class Item:
    """One piece of work: its name in messages, and the files that it reads and writes."""

    label: Path
    inputs: Sequence[Source]
    outputs: Sequence[Path]


@dataclass(frozen=True)
class Team:
    """This process among those that share a batch."""

    device: str | None
    rank: int = 0
    count: int = 1

    def gathered(self, own: Any) -> list[Any]:
        """What each process gives, once all of them have."""
        everyone = [own] * self.count
        if self.count > 1:
            distributed.all_gather_object(everyone, own)
        return everyone


@contextmanager
def team(device: str | None, divide: bool) -> Iterator[Team]:
    """All the processes of ``torchrun``, each with its own GPU, if the work is to be divided."""
    if not divide or "WORLD_SIZE" not in os.environ:
        yield Team(device)
        return
    from cassi_fast.training.processes import joined

    with joined(device) as processes:
        yield Team(str(processes.device), processes.rank, processes.count)


class Batch:
    """Checks the outputs of the ``items``, but for those that a stopped batch with the same ``settings`` has begun.

    ``shared`` are the inputs of all the items, and ``further`` are outputs that the caller writes at the end.
    """

    def __init__(
        self,
        items: Sequence[Item],
        team: Team,
        *,
        settings: Any,
        shared: Sequence[Any],
        overwrite: bool,
        further: Sequence[Path] = (),
    ) -> None:
        self._items, self._team, self._overwrite = items, team, overwrite
        outputs = [*further, *(path for item in items for path in item.outputs)]
        check_outputs(outputs, [*shared, *dict.fromkeys(source for item in items for source in item.inputs)], True)
        name = fingerprint(settings, shared) if len(items) > 1 and outputs else None
        self._journal = Journal(outputs[0].parent, name, team.rank) if name else None
        self._keys = [str(fingerprint([item.label, item.outputs], item.inputs)) if name else "" for item in items]
        fresh = (item for index, item in enumerate(items) if not self._was_begun(index))
        check_outputs([*further, *(path for item in fresh for path in item.outputs)], [], overwrite)
        known = self._journal.results if self._journal else {}
        self._done = {
            index: known[key]
            for index, key in enumerate(self._keys)
            if key in known and all(path.exists() for path in items[index].outputs)
        }
        team.gathered(None)  # nobody writes before everybody has looked

    def _was_begun(self, index: int) -> bool:
        return self._journal is not None and self._keys[index] in self._journal.begun

    def run(
        self,
        read: Callable[[int], Input],
        work: Callable[[int, Input], Output],
        write: Callable[[int, Output, bool], Any],
        restored: Callable[[Any], Any],
    ) -> list[Any]:
        """Every item's result, as `for_each` gives them. The next one is read and the last one written meanwhile.

        ``write`` is told whether it may overwrite. It returns the result, which is ``restored`` from JSON if it is old.
        """
        team, outcomes = self._team, Outcomes([item.label for item in self._items])
        left = [index for index in range(len(self._items)) if index not in self._done]
        own = left[len(left) * team.rank // team.count : len(left) * (team.rank + 1) // team.count]
        if self._done and not team.rank:
            log.info("going on: %d of %d are already done", len(self._done), len(self._items))

        writing: list[tuple[int, Future[Any]]] = []

        def wait_for_writer() -> None:
            while writing:
                index, future = writing.pop()
                outcomes.attempt(index, future.result)

        def handle(index: int, reading: Future[Input]) -> None:
            output = work(index, reading.result())
            wait_for_writer()
            writing.append((index, writer.submit(self._written, write, index, output)))

        with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
            readings = (reader.submit(read, index) for index in own)
            upcoming = next(readings, None)
            for index in shown(own, hidden=team.rank > 0):
                assert upcoming is not None
                reading, upcoming = upcoming, next(readings, None)
                outcomes.attempt(index, functools.partial(handle, index, reading))
            wait_for_writer()

        outcomes.results |= {index: restored(result) for index, result in self._done.items()}
        for results, failures in team.gathered(({i: outcomes.results.get(i) for i in own}, outcomes.failures)):
            outcomes.results |= results
            outcomes.failures |= failures
        if self._journal and not outcomes.failures and not team.rank:
            self._journal.remove()
        return outcomes.collected()

    def _written(self, write: Callable[[int, Output, bool], Any], index: int, output: Output) -> Any:
        if self._journal:
            self._journal.note(self._keys[index])
        result = write(index, output, self._overwrite or self._was_begun(index))
        if self._journal:
            self._journal.note(self._keys[index], result)
        return result
