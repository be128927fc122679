"""The processes of a run: one, or as many as ``torchrun`` started."""

import datetime
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import distributed

from cassi_fast.ops.backends import existing_device

PATIENCE = datetime.timedelta(hours=2)  # the others wait while the first converts the data or validates
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
WORKER_GRACE_SECONDS = 30


@dataclass(frozen=True)
class Processes:
    device: torch.device
    rank: int = 0
    count: int = 1

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def wait(self) -> None:
        if self.count > 1:
            distributed.barrier()

    @contextmanager
    def first_goes_first(self) -> Iterator[None]:
        if not self.is_first:
            self.wait()
        yield
        if self.is_first:
            self.wait()


@contextmanager
def joined(device_name: str | None) -> Iterator[Processes]:
    name = device_name or ("cuda" if torch.cuda.is_available() else "cpu")
    device = existing_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if name == "cuda" else name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if "WORLD_SIZE" not in os.environ:
        yield Processes(device)
        return
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=PATIENCE)
    try:
        yield Processes(device, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """Turns a first Ctrl-C or SIGTERM into an event, so that the step can finish and be saved. A second one acts."""
    requested = threading.Event()
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: signal.getsignal(number) for number in numbers}

    def request(number: int, frame: object) -> None:
        requested.set()
        signal.signal(number, handlers[signal.Signals(number)])

    for number in numbers:
        signal.signal(number, request)
    try:
        yield requested
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def outlive_stop_requests(worker: int) -> None:
    """Ctrl-C and a scheduler's SIGTERM reach a loader's workers too, and their death would break off the last step."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Ignoring this one would hang a parent that terminates them as it exits.
    signal.signal(signal.SIGTERM, lambda *_: signal.alarm(WORKER_GRACE_SECONDS))
