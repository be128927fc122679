"""Chooses between an operation's kernels and its plain definition, once for each card and process."""

import functools
import importlib
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from . import KernelWarning, check, records, workers
from .operation import DEFAULT, PLAIN, Operation

Result = TypeVar("Result")


@dataclass
class _State:
    """It is that of the whole process, since a backward pass runs in another thread than its caller."""

    stand_ins: int = 0  # calls that got a plain definition only because their kernels were not ready
    revision: int = 0  # counts the changes to choices that had been made
    in_background: list[None] = field(default_factory=list)
    warned: set[str] = field(default_factory=set)


class _Lookout(threading.local):
    calls: "Calls | None" = None  # those so far, while this thread looks for the kernels that some work needs


state, _lookout = _State(), _Lookout()


@contextmanager
def compiling_in_background() -> Iterator[None]:
    """Within this, no thread waits for GPU kernels to compile: plain PyTorch serves each operation until they have.

    Results then differ by rounding from one call to the next, until all kernels are there.
    """
    state.in_background.append(None)
    try:
        yield
    finally:
        state.in_background.pop()


def _warn(subject: str, problem: str) -> None:
    if subject not in state.warned:
        state.warned.add(subject)
        warnings.warn(f"cassi_fast runs {subject} on this GPU as plain PyTorch: {problem}", KernelWarning, stacklevel=1)


@functools.cache
def has_triton() -> bool:
    try:
        importlib.import_module("triton")
    except ImportError as error:
        _warn("the operations that need Triton", str(error))
        return False
    return True


class Trial:
    """One tiling of an operation's kernels on one card. Making it starts their compilation, where that is needed.

    ``afresh`` sets aside what earlier processes found.
    """

    def __init__(self, operation: Operation, tiling: str, device: torch.device, *, afresh: bool = False) -> None:
        self.tiling, self._operation, self._device, self._afresh = tiling, operation, device, afresh
        self._compilation = records.compilation(operation, tiling, device) if operation.needs_triton else None
        self._compiled: threading.Event | None = None
        if self._compilation is not None:
            if afresh and records.read(self._compilation):
                records.write(self._compilation, None)
            if records.read(self._compilation) is None:
                capability = torch.cuda.get_device_capability(device)
                self._compiled = workers.submit(operation, tiling, capability, self._compilation)

    def is_compiling(self) -> bool:
        return self._compiled is not None and not self._compiled.is_set()

    def problem(self) -> str:
        """Why the kernels cannot be used; empty if they can."""
        if self._compiled is not None:
            self._compiled.wait()
        complaint = records.read(self._compilation) if self._compilation else ""
        path = records.verdict(self._operation, self.tiling, self._device)
        verdict = None if self._afresh else records.read(path)
        if problem := complaint or verdict:
            return problem
        # Kernels that no worker got to are compiled by the check, from where a failure does not reach the caller.
        return self._check(path) if complaint is None or verdict is None else ""

    def _check(self, path: Path) -> str:
        stream = torch.cuda.current_stream(self._device)
        stream.synchronize()  # so that an earlier fault is not laid at these kernels' door
        try:
            found = check.disagreement(self._operation, self.tiling, self._device) or ""
        except Exception as error:
            try:
                stream.synchronize()
            except RuntimeError as fault:
                records.write(path, f"they made the card fail: {records.summary(fault)}")
                fault.add_note(f"The kernels of {self._operation.name} did this. The next run will do without them.")
                raise
            return f"they could not be checked: {records.summary(error)}"  # a full card, say: the next run tries again
        records.write(path, found)
        return found


class Guard:
    """The choice for all calls that reduce to one operation."""

    def __init__(self, operation: Operation, device: torch.device) -> None:
        self.operation, self.device = operation, device
        self.choice: str | None = None
        self.problem = ""
        self._trial: Trial | None = None
        self._lock = threading.Lock()

    def settle(self) -> str:
        with self._lock:
            if self.choice is None and not torch.cuda.is_current_stream_capturing():  # a check would end the capture
                self._advance()
            if self.choice is None:
                state.stand_ins += 1
            return self.choice or PLAIN

    def _advance(self) -> None:
        if self.operation.needs_triton and not has_triton():
            self.choice = PLAIN
            return
        if self._trial is None:
            tuned = records.read(records.fastest(self.operation, self.device))
            if tuned == PLAIN:
                self.choice = PLAIN
                return
            self._trial = Trial(self.operation, tuned if tuned in self.operation.tilings else DEFAULT, self.device)
        may_wait = not state.in_background and _lookout.calls is None
        if may_wait or not self._trial.is_compiling():
            self.problem = self._trial.problem()
            self.choice = PLAIN if self.problem else self._trial.tiling
            if self.problem:
                _warn(self.operation.name, f"its kernels are set aside, since {self.problem}")

    def keep(self, choice: str) -> None:
        """Change to a choice that has been checked, here and in later processes."""
        records.write(records.fastest(self.operation, self.device), choice)
        with self._lock:
            state.revision += choice != self.choice
            self.choice = choice


Calls = dict[Guard, Counter[Operation]]
_shared = functools.cache(Guard)


@functools.lru_cache(8192)
def guard_of(operation: Operation, device: torch.device) -> Guard:
    return _shared(operation.reduced(), device)


def choose(operation: Operation, device: torch.device) -> str:
    """`PLAIN`, or a tiling whose kernels are right on that card."""
    guard = guard_of(operation, device)
    if _lookout.calls is not None:
        _lookout.calls.setdefault(guard, Counter())[operation] += 1
    return guard.choice or guard.settle()


def run(operation: Operation, arguments: Sequence[Any], device: torch.device) -> Sequence[Tensor]:
    return operation.run_as(choose(operation, device), arguments)


def _looking_ahead(work: Callable[[], Result]) -> tuple[Result, Calls]:
    """Runs ``work`` without waiting for kernels, so that they all compile side by side."""
    calls: Calls = {} if _lookout.calls is None else _lookout.calls
    outer, _lookout.calls = _lookout.calls, calls
    try:
        with torch.autograd.set_multithreading_enabled(False):  # keeps a backward pass in this thread
            result = work()
    finally:
        _lookout.calls = outer
    for guard in calls:
        if guard.choice is None:
            guard.settle()
    return result, calls


def prepare(work: Callable[[], Any]) -> Calls:
    """Settles the operations of ``work``, and counts its calls of each. It runs once, partly on plain definitions."""
    return _looking_ahead(work)[1]


def repeatably(work: Callable[[], Result]) -> Result:
    """``work()`` as it will be from now on. It runs a second time if the first found kernels still to compile."""
    stand_ins, (result, _) = state.stand_ins, _looking_ahead(work)
    is_final = state.stand_ins == stand_ins or state.in_background or _lookout.calls is not None
    return result if is_final else work()
