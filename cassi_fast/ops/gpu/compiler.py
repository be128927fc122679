"""The process that compiles kernels into Triton's cache, without touching a card.

It imports the libraries once and forks for each job, so a compiler that crashes takes nothing else with it. It ends
when its input has ended and the jobs are done, which may be after the program that started it.
"""

import contextlib
import fcntl
import multiprocessing
import multiprocessing.connection
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import IO, Any

MOST_WORKERS = 16
CPU_SECONDS = 600  # for one operation
CRASHES = (signal.SIGABRT, signal.SIGSEGV, signal.SIGILL, signal.SIGPROF)
INTERRUPTIONS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

Job = tuple[int, str, bytes]  # its number, its record, and the pickled operation, tiling, capability and cache


def _receive(source: IO[bytes], jobs: "queue.Queue[Job | None]") -> None:
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            jobs.put(pickle.load(source))
    jobs.put(None)


def _set_up_triton() -> None:
    """From here on, a launch only compiles."""
    import triton
    from triton.backends.nvidia.driver import CudaDriver
    from triton.runtime.cache import triton_key

    driver = CudaDriver()
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda device: 0
    triton.runtime.driver.set_active(driver)
    triton_key()  # hashes all of Triton, which no worker then has to

    def compile_only(kernel: Any, grid: Any) -> Any:
        def launch(*arguments: Any, **options: Any) -> None:
            compiled = kernel.run(*arguments, grid=grid, warmup=True, **options)
            driver.launcher_cls(compiled.src, compiled.metadata)  # before Triton 3.7, this runs the C compiler

        return launch

    triton.runtime.jit.KernelInterface.__getitem__ = compile_only


def _is_accident(error: Exception) -> bool:
    """Whether the machine is to blame, and not the kernel."""
    was_interrupted = -getattr(error.__context__, "returncode", 0) in INTERRUPTIONS
    return was_interrupted or isinstance(error, OSError | MemoryError | ImportError | subprocess.SubprocessError)


def _compile(record: Path, job: bytes) -> None:
    import torch
    import triton

    from . import records

    record.parent.mkdir(parents=True, exist_ok=True)
    with record.with_suffix(".lock").open("w") as lock:
        with contextlib.suppress(OSError):  # where files cannot be locked, two programs may do the same work
            fcntl.flock(lock, fcntl.LOCK_EX)
        if records.read(record) is not None:
            return
        operation, tiling, capability, cache = pickle.loads(job)
        triton.knobs.cache.dir = str(cache)
        triton.runtime.driver.active.get_device_capability = lambda device: capability
        torch.backends.cudnn.allow_tf32 = operation.precision == "tf32"
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        try:
            operation.run(operation.made_up(torch.device("cpu")), tiling)
        except Exception as error:
            if not _is_accident(error):
                records.write(record, f"they do not compile: {records.summary(error)}")
        else:
            records.write(record, "")


def _serve(jobs: "queue.Queue[Job | None]", replies: IO[bytes]) -> None:
    from . import records

    limit, fork = min(len(os.sched_getaffinity(0)), MOST_WORKERS), multiprocessing.get_context("fork")
    running: dict[Any, tuple[int, Path]] = {}
    has_input = True
    while has_input or running:
        while has_input and len(running) < limit and not (running and jobs.empty()):
            if (job := jobs.get()) is None:
                has_input = False
            else:
                worker = fork.Process(target=_compile, args=(Path(job[1]), job[2]))
                worker.start()
                running[worker] = job[0], Path(job[1])
        multiprocessing.connection.wait([worker.sentinel for worker in running], timeout=0.05)
        for worker in [worker for worker in running if not worker.is_alive()]:
            number, record = running.pop(worker)
            if -worker.exitcode in CRASHES:
                records.write(record, f"the compiler ended on {signal.Signals(-worker.exitcode).name}")
            with contextlib.suppress(BrokenPipeError):
                replies.write(b"\ndone %d\n" % number)


def main() -> None:
    source, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(sys.stderr.fileno(), 1)
    jobs: queue.Queue[Job | None] = queue.Queue()
    threading.Thread(target=_receive, args=(source, jobs), daemon=True).start()
    os.nice(5)
    from . import records

    try:
        _set_up_triton()
    except Exception as error:  # there is no C compiler, say
        replies.write(f"\nfailed with {records.summary(error)}\n".encode())
        raise
    _serve(jobs, replies)


if __name__ == "__main__":
    main()
