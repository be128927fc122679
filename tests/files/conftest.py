import dataclasses

import numpy as np
import pytest

from cassi_fast.cli import main


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@dataclasses.dataclass
class Run:
    status: int
    out: str
    err: str


@pytest.fixture
def run(capsys):
    """Runs a command line in this process, and checks its exit status."""

    def run(line, *more, status=0):
        with pytest.raises(SystemExit) as stop:
            main([*line.split(), *map(str, more)])
        result = Run(stop.value.code, *capsys.readouterr())
        assert result.status == status, result
        return result

    return run


@pytest.fixture
def refused(run, folder):
    """Runs a command line that has to fail with one line, and leave every file as it was."""

    def files():
        return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}

    def refused(line, *more):
        before = files()
        result = run(line, *more, status=1)
        assert result.err.startswith("error: ") and result.err.count("\n") == 1
        assert files() == before
        return result.err

    return refused
