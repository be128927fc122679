"""Hands operations to the process of `compiler`, which is started for the first of them."""

import contextlib
import functools
import itertools
import os
import pickle
import subprocess
import sys
import threading
import warnings
from pathlib import Path
from typing import IO, cast

from .operation import Operation

_lock = threading.Lock()


class _Compiler:
    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._has_ended = False
        self.unfinished: dict[int, threading.Event] = {}
        paths = os.pathsep.join(str(Path(path).absolute()) for path in sys.path)
        # It does not hold this program's output open, so a pipeline ends when this program does.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.compiler"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": paths, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
        )
        threading.Thread(target=self._listen, daemon=True).start()

    def submit(self, *job: object) -> threading.Event:
        number, done = next(self._numbers), threading.Event()
        if self._has_ended:
            done.set()
            return done
        self.unfinished[number] = done
        with contextlib.suppress(BrokenPipeError):  # `_listen` is about to notice
            pickle.dump((number, *job), jobs := cast(IO[bytes], self._process.stdin))
            jobs.flush()
        return done

    def _listen(self) -> None:
        last_words = b""
        for line in cast(IO[bytes], self._process.stdout):
            if line.startswith(b"done "):  # Python's start-up files may have printed something
                self.unfinished.pop(int(line.split()[1])).set()
            elif line.startswith(b"failed "):
                last_words = line
        if status := self._process.wait():
            reason = last_words.decode(errors="replace").strip() or f"ended with status {status}"
            with contextlib.suppress(RuntimeWarning):  # as an error, it would leave the callers waiting
                message = f"cassi_fast has to wait for each GPU kernel to compile: its compiler's process {reason}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
        with _lock:
            self._has_ended = True
            while self.unfinished:
                self.unfinished.popitem()[1].set()


_compiler = functools.cache(_Compiler)


def submit(operation: Operation, tiling: str, capability: tuple[int, int], record: Path) -> threading.Event:
    """Once the event is set, ``record`` holds the outcome, unless the compiler met with an accident."""
    import triton

    cache = Path(triton.knobs.cache.dir).absolute()  # torch.compile moves it, at any time
    with _lock:
        return _compiler().submit(str(record.absolute()), pickle.dumps((operation, tiling, capability, cache)))


def wait_for_kernels() -> None:
    """Wait until all GPU kernels that earlier calls asked for are compiled. Calls after that use them."""
    with _lock:
        unfinished = list(_compiler().unfinished.values()) if _compiler.cache_info().currsize else []
    for done in unfinished:
        done.wait()
