"""``python -m benchmarks.gpu.build FOLDER CAPABILITY`` compiles the modules for that card, and installs nothing."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.gpu.jobs import ROOT

KERNELS = "packages/cassi_fast_kernels"


def copy_triton_kernels(folder: Path) -> Path:
    """Returns the place to import them from. They are all that a GPU needs, if the modules cannot be built."""
    package = folder / KERNELS
    shutil.rmtree(package, ignore_errors=True)
    for source in (ROOT / "kernels").rglob("*.py"):
        copy = package / source.relative_to(ROOT / "kernels")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, copy)
    return package.parent


def main() -> None:
    import pybind11

    folder = Path(sys.argv[1])
    build, modules = folder / "cmake", folder / "modules"
    options = [
        *(["-GNinja"] if shutil.which("ninja") else []),
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
        f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={modules}",
        f"-DCMAKE_CUDA_ARCHITECTURES={sys.argv[2]}-real",
        *shlex.split(os.environ.get("CMAKE_ARGS", "")),
    ]
    cores = str(len(os.sched_getaffinity(0)))
    for arguments in (["-S", ROOT / "csrc", "-B", build, *options], ["--build", build, "--parallel", cores]):
        step = subprocess.run(["cmake", *map(str, arguments)], stdout=subprocess.PIPE, text=True)
        if step.returncode:
            sys.exit(step.stdout)
    for module in modules.glob("*.so"):
        shutil.copyfile(module, folder / KERNELS / module.name)


if __name__ == "__main__":
    main()
