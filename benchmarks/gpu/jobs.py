"""Runs programs side by side, and pauses all the others while one of them takes times.

A program asks for its turn on its standard input, which is a socket.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).parents[2]
PYTHON = [sys.executable, "-m"]


@dataclass(frozen=True)
class Job:
    module: Sequence[str]  # what follows ``python -m``
    wrapper: Sequence[str] = ()  # what precedes it
    starts_after: str | None = None
    times_after: str | None = None  # its turns wait for that job's end
    environment: Mapping[str, str] = field(default_factory=dict)


@contextlib.contextmanager
def turn() -> Iterator[None]:
    """Within this, a job has the machine to itself."""
    os.write(0, b"?")
    os.read(0, 1)
    try:
        yield
    finally:
        os.write(0, b".")


class _Run:
    def __init__(self, jobs: Mapping[str, Job], environment: Mapping[str, str], seconds: float) -> None:
        self.jobs, self.environment, self.deadline = jobs, environment, time.monotonic() + seconds
        self.ended = {name: threading.Event() for name in jobs}
        self.groups: dict[str, int] = {}
        self.turn = threading.Lock()

    def send(self, number: int, *, but: str | None = None) -> None:
        for name, group in list(self.groups.items()):
            if name != but:
                _send(group, number)

    def wait_for(self, name: str | None) -> None:
        if name in self.ended:
            self.ended[name].wait()

    def run(self, name: str) -> str:
        """What went wrong; empty if nothing did."""
        try:
            self.wait_for(self.jobs[name].starts_after)
            return self._run(name, self.jobs[name]) if time.monotonic() < self.deadline else "ran out of time"
        except OSError as error:
            return f"could not start: {error}"
        finally:
            self.ended[name].set()

    def _run(self, name: str, job: Job) -> str:
        ours, theirs = socket.socketpair()
        with self.turn, theirs:
            command, environment = [*job.wrapper, *PYTHON, *job.module], {**self.environment, **job.environment}
            process = subprocess.Popen(
                command, stdin=theirs.fileno(), cwd=ROOT, env=environment, start_new_session=True
            )
            self.groups[name] = process.pid
        threading.Thread(target=self._grant_turns, args=(name, ours), daemon=True).start()
        try:
            status = process.wait(self.deadline - time.monotonic())
            return f"failed with status {status}" if status else ""
        except subprocess.TimeoutExpired:
            return "ran out of time"
        finally:
            _send(self.groups.pop(name), signal.SIGKILL)  # its compilers too
            process.wait()

    def _grant_turns(self, name: str, connection: socket.socket) -> None:
        with connection, contextlib.suppress(ConnectionError):
            while connection.recv(1):
                self.wait_for(self.jobs[name].times_after)
                with self.turn:
                    self.send(signal.SIGSTOP, but=name)
                    try:
                        connection.send(b"!")
                        connection.recv(1)
                    finally:
                        self.send(signal.SIGCONT, but=name)


def _send(group: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, number)


def run(jobs: Mapping[str, Job], environment: Mapping[str, str], seconds: float) -> dict[str, str]:
    """What went wrong with each job. Those that are not done after so many seconds are ended."""
    running = _Run(jobs, environment, seconds)
    with ThreadPoolExecutor(len(jobs)) as threads:
        try:
            return dict(zip(jobs, threads.map(running.run, jobs), strict=True))
        finally:  # an interrupt does not reach the jobs by itself
            running.deadline = 0
            running.send(signal.SIGKILL)
