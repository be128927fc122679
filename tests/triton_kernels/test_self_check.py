import pytest

from cassi_fast.cli import main
from cassi_fast.models.registry import NETWORKS
from cassi_fast.ops.fused import native


@pytest.fixture(autouse=True)
def triton_backend():
    """The check chooses its own backends."""


def run_info(*options):
    with pytest.raises(SystemExit) as ending:
        main(["info", *options])
    return ending.value.code


def test_info_checks_each_kind_of_work(capsys):
    assert run_info("--training") == 0
    checked = {line[12:].split(",")[0] for line in capsys.readouterr().out.splitlines() if line.startswith("ok")}
    assert checked == {"camera", "total variation", *NETWORKS}


@pytest.mark.parametrize("factor", [1.001, float("nan")])
def test_info_notices_a_wrong_kernel(factor, capsys, monkeypatch):
    run = native.run

    def run_wrongly(program, tensors, results, dtype):
        run(program, tensors, results, dtype)
        results[0].mul_(factor)

    monkeypatch.setattr(native, "run", run_wrongly)
    assert run_info("--network", "lrdun") == 1
    assert "FAILED      lrdun, C++ kernels" in capsys.readouterr().out
    assert run_info("--no-check") == 0
