"""``python -m benchmarks.gpu``, without a card."""

import json
import subprocess
import sys

import pytest
import torch

from benchmarks.gpu import __main__ as command
from benchmarks.gpu import jobs
from benchmarks.suites import network
from tests.rehearsal.card import absent_card

PROGRAMS = """
import os, sys, time
from pathlib import Path
from benchmarks.gpu.jobs import turn

role, folder = sys.argv[1], Path(sys.argv[2])
def state(name):
    return Path("/proc", (folder / name).read_text(), "stat").read_text().rpartition(")")[2].split()[0]
def until(condition):
    while not condition():
        time.sleep(0.01)

if role == "busy":
    (folder / "partial").write_text(str(os.getpid()))
    (folder / "partial").rename(folder / "busy")
    until((folder / "timed").exists)
elif role == "first":
    until((folder / "busy").exists)
    (folder / "first").touch()
elif role == "timer":
    with turn():
        assert (folder / "first").exists()
        until(lambda: state("busy") == "T")
        (folder / "timed").touch()
        os._exit(3)  # in the middle of its turn
else:
    until(lambda: False)
"""


@pytest.fixture
def job(tmp_path):
    (tmp_path / "programs.py").write_text(PROGRAMS)
    environment = {"PYTHONPATH": str(tmp_path)}
    return lambda role, **order: jobs.Job(["programs", role, str(tmp_path)], environment=environment, **order)


def test_the_others_pause_for_a_turn_however_it_ends(job):
    found = jobs.run({"busy": job("busy"), "first": job("first"), "timer": job("timer", times_after="first")}, {}, 300)
    assert found == {"busy": "", "first": "", "timer": "failed with status 3"}


def test_jobs_that_hang_or_cannot_start_are_reported(job):
    absent = job("first", wrapper=["no such program"])
    found = jobs.run({"endless": job("endless"), "late": job("first", starts_after="endless"), "absent": absent}, {}, 1)
    assert found["endless"] == found["late"] == "ran out of time"
    assert found["absent"].startswith("could not start")


def test_the_parts_name_real_work():
    parts = command.parts("results.json")
    words = [word.removeprefix("--ignore=") for part in parts.values() for job in part.values() for word in job.module]
    paths = [word for word in words if word.startswith("tests/")]
    assert paths
    assert all((jobs.ROOT / path).exists() for path in paths)
    assert [*command.FIRST, *command.OTHERS] == list(network.HEADLINE)
    with absent_card():
        assert any(words[words.index("--only") + 1] in name for name in network.cases(torch.device("cpu"), True))


def test_the_headline_arrives_even_if_the_modules_cannot_be_built(tmp_path):
    pytest.importorskip("triton")
    program = [sys.executable, "-m", "tests.rehearsal", "quick", "benchmarks.gpu"]
    places = ["--out", tmp_path / "results.json", "--folder", tmp_path]
    ended = subprocess.run([*program, *places], cwd=jobs.ROOT, capture_output=True, text=True)
    results = json.loads((tmp_path / "results.json").read_text())
    failed = {name for name, outcome in results["parts"]["headline"]["jobs"].items() if outcome != "done"}
    assert (ended.returncode, failed) == (1, {"build"}), ended.stderr
    assert "outside the workers" not in ended.stdout
    assert list(results["check"]["kernels"]["operations"]) == ["default"]
    (eager,), (compiled,) = (results[name].values() for name in ("network, without torch.compile", "network"))
    assert (len(eager["seconds"]), len(compiled["seconds"])) == (2, 3)
    assert compiled["targets"] == {"reference": 5, "reference, torch.compile": 2}
