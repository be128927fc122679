"""The real compiler's process, and Triton's real launcher on a stub of the driver."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import cassi_fast as cf
from cassi_fast.ops.gpu import records, workers
from cassi_fast.ops.gpu.operation import DEFAULT, Operation
from tests.rehearsal.driver import stub_driver

ROOT = Path(__file__).parents[2]
SHORT_PROGRAM = """
import cassi_fast as cf
from cassi_fast.ops.gpu import guard
from tests.guard import work
from tests.rehearsal.card import absent_card

with open("runs", "a") as runs:
    runs.write("once")
with absent_card(), cf.compiling_in_background():
    work.assert_right()
assert guard.state.stand_ins == 1
"""
NEXT_PROGRAM = """
import ctypes, sys, triton, pytest, cassi_fast as cf
from cassi_fast.ops import backends
from tests.guard import work
from tests.rehearsal.card import absent_card
from tests.rehearsal.driver import launch_on_the_stub

for name in ("folds", "diffusion", "physics", "fused"):
    backends.kernels(name)
modules = [module for name, module in sys.modules.items() if name.startswith("cassi_fast_kernels.")]
functions = [value for module in modules for value in vars(module).values() if isinstance(value, triton.JITFunction)]
assert functions and all(function.hash for function in functions), "keys would depend on the order of launches"

hits = []
triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
with absent_card(), cf.compiling_in_background(), pytest.warns(cf.KernelWarning, match="off by"):
    launch_on_the_stub()
    work.assert_right()  # the stub runs no kernel, so they are all wrong
assert hits and all(hits), "the worker compiled other kernels than those that are launched"
assert ctypes.c_long.in_dll(ctypes.CDLL("libcuda.so.1"), "launches").value >= len(hits)
"""


@pytest.fixture
def driver(tmp_path, monkeypatch):
    for name, value in stub_driver(tmp_path).items():
        monkeypatch.setenv(name, value)


def test_a_short_program_leaves_its_kernels_for_the_next(driver, tmp_path):
    def run(source):
        (tmp_path / "program.py").write_text(source)
        paths = os.pathsep.join([str(ROOT), *sys.path])
        command = [sys.executable, "program.py"]
        ended = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": paths}, capture_output=True)
        assert ended.returncode == 0, ended.stderr.decode()

    def compiled():
        return [records.read(path) for path in (tmp_path / "triton" / "cassi_fast").glob("*/*.json")]

    run(SHORT_PROGRAM)
    deadline = time.monotonic() + 120
    while not compiled() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert compiled() == [""]
    assert (tmp_path / "runs").read_text() == "once"
    run(NEXT_PROGRAM)


class Mishap(Operation):
    def run(self, arguments, tiling):
        if isinstance(arguments[0], Exception):
            raise arguments[0]
        if arguments[0]:
            os.kill(os.getpid(), arguments[0])

    plain = run


def test_only_the_kernels_own_failures_are_remembered(driver, tmp_path):
    outcomes = {
        None: "",
        RuntimeError("no such layout"): "they do not compile: RuntimeError: no such layout",
        signal.SIGSEGV: "the compiler ended on SIGSEGV",
        signal.SIGKILL: None,
        MemoryError(): None,
        OSError("the disk is full"): None,
    }
    paths, capability = (
        [tmp_path / f"{number}.json" for number in range(len(outcomes))],
        torch.cuda.get_device_capability(),
    )
    workers._compiler.cache_clear()
    for mishap, path in zip(outcomes, paths, strict=True):
        workers.submit(Mishap("mishap", (mishap,)), DEFAULT, capability, path)
    cf.wait_for_kernels()
    assert [records.read(path) for path in paths] == list(outcomes.values())

    process = workers._compiler()._process
    process.stdin.close()
    assert process.wait(300) == 0
    workers._compiler.cache_clear()


def test_a_compiler_that_cannot_start_says_why_and_keeps_nobody_waiting(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setenv("TRITON_LIBCUDA_PATH", str(tmp_path))
    workers._compiler.cache_clear()
    with pytest.warns(RuntimeWarning, match="failed with .*no-such-compiler") as caught:
        for _ in range(2):
            assert workers.submit(Mishap("mishap", (None,)), DEFAULT, (9, 0), tmp_path / "record.json").wait(120)
    assert len(caught) == 1
    workers._compiler.cache_clear()
