"""``python -m tests.rehearsal SCALE MODULE [ARGUMENT ...]`` runs a program and the jobs that it starts without a card.

Kernels are compiled for an H100, and launched by Triton on a stub of the driver. Scenes are small, the libraries that a
bare machine lacks cannot be imported, and no time that comes out means anything. Tests are only collected, and a
graph replays nothing, so the solvers miss their scores.

SCALE is ``whole``; ``tiny``, with one layer for LDM-DUN; or ``quick``, which also leaves out CMake and `torch.compile`.
"""

import functools
import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ABSENT = ["pydantic", "spectral", "imagecodecs", "colour"]
NOT_FOR_BENCHMARKS = ["psutil", "rich", "typer", "scipy", "h5py", "matplotlib", "imageio", "tifffile", "tensorboard"]
OUT = ["--out", "build/rehearsal/results.json"]  # away from real ones
STARTED = "CASSI_FAST_REHEARSAL"
SANITIZER = '#!/bin/sh\nwhile [ "${1#--}" != "$1" ]; do shift; done\nexec "$@"\n'


def start(scale):
    """Starts the program again where the loader finds the stub."""
    from tests.rehearsal.driver import stub_driver

    scripts = {"compute-sanitizer": SANITIZER} | ({"cmake": "#!/bin/sh\nexit 1\n"} if scale == "quick" else {})
    with tempfile.TemporaryDirectory() as folder:
        for name, script in scripts.items():
            Path(folder, name).write_text(script)
            Path(folder, name).chmod(0o755)
        changes = stub_driver(folder) | {STARTED: "1", "PATH": os.pathsep.join([folder, os.environ["PATH"]])}
        return subprocess.run(sys.orig_argv, executable=sys.executable, env=os.environ | changes).returncode


def shrink_the_benchmarks(scale):
    import torch

    from benchmarks import timing

    compare = timing.compare
    timing.compare = lambda *given, **options: compare(*given, **options | {"seconds": 0, "min_rounds": 1})
    from benchmarks.suites import lrdun, network, tep_net
    from cassi_fast.models import registry
    from cassi_fast.ops.gpu import tuning
    from tests.rehearsal import tiny

    def small(work):
        return work._replace(batch=min(work.batch, 2), height=work.height // 16, width=work.width // 16)

    tuning.CALLS = 1
    network.HEADLINE.update({name: small(work) for name, work in network.HEADLINE.items()})
    for works in (network.WORK["cuda"], tep_net.WORK, lrdun.WORK):
        works[:] = map(small, works)
    if scale != "whole":
        network.models = lambda stages: (tiny.Ours(), tiny.Reference())
        registry.NETWORKS["ldm-dun"] = tiny.Ours
    if scale == "quick":
        torch.compile = lambda function, **options: function


def take_the_place_of_a_card(has_kernels):
    import torch

    from cassi_fast.ops import backends
    from tests.rehearsal import card, driver

    backends.existing_device = lambda name: torch.device("cpu")
    torch.cuda.is_initialized = lambda: True
    take_the_place_of_a_card.kept = absent = card.absent_card()
    absent.__enter__()
    if has_kernels:
        from cassi_fast.ops.physics import launch
        from tests.rehearsal import results

        driver.launch_on_the_stub()
        driver.report_compiling()
        results.make_right()
        # Given CPU tensors, the CUDA module runs its threads on the host.
        is_built = functools.partial(importlib.util.find_spec, "cassi_fast_kernels._cuda")
        launch.cuda_module_problem = lambda device=0: None if is_built() else "it is not built"


def main():
    scale, name, *arguments = sys.argv[1:]
    if scale not in ("whole", "tiny", "quick"):
        sys.exit(__doc__)
    if STARTED not in os.environ:
        sys.exit(start(scale))
    defaults = {"benchmarks": OUT, "benchmarks.gpu": [*OUT, "--folder", "build/rehearsal"]}.get(name, [])
    sys.argv[:] = name, *defaults, *arguments
    sys.modules.update(dict.fromkeys(ABSENT + NOT_FOR_BENCHMARKS * name.startswith("benchmarks.gpu")))
    if name == "pytest":
        sys.exit(importlib.import_module(name).main([*arguments, "--collect-only", "-q"]))
    if name != "benchmarks.gpu.build":
        take_the_place_of_a_card(has_kernels=name != "benchmarks.gpu")
        shrink_the_benchmarks(scale)
    module = importlib.import_module(name)
    if not hasattr(module, "main"):
        module = importlib.import_module(f"{name}.__main__")
    if name == "benchmarks.gpu":
        module.jobs.PYTHON += ["tests.rehearsal", scale]
        if scale == "quick":
            module.FIRST, module.OTHERS = ("training",), ()
    module.main()


if __name__ == "__main__":
    main()
