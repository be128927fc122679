"""A stub of NVIDIA's driver, on which Triton loads and launches kernels that never run."""

import os
import subprocess
from importlib.util import find_spec
from pathlib import Path


def stub_driver(folder):
    """Builds it there, and returns the environment in which Triton compiles for it and launches on it."""
    headers = Path(find_spec("triton").origin).parent / "backends" / "nvidia" / "include"
    source, library = Path(__file__).with_name("driver.c"), Path(folder, "libcuda.so.1")
    subprocess.run(["cc", "-shared", "-fPIC", f"-I{headers}", source, "-o", library], check=True)
    paths = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
    return {"LD_LIBRARY_PATH": paths, "TRITON_LIBCUDA_PATH": str(folder), "TRITON_INTERPRET": "0"}


def launch_on_the_stub():
    import triton
    from triton.backends.nvidia.driver import CudaDriver

    driver = CudaDriver()
    driver.get_current_stream = lambda device: 0
    triton.runtime.driver.set_active(driver)


def report_compiling():
    """A kernel that no worker has compiled has not been checked either, unless it was asked for by name."""
    import triton

    def report(src, cache_hit, **_):
        if not cache_hit:
            print(f"compiled outside the workers: {src.name}", flush=True)

    triton.knobs.compilation.listener = report
