"""Builds the compiled modules with CMake and Ninja; the rest of the packaging is in pyproject.toml."""

import os
import shlex
import shutil
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

# The kernels are a package of their own, so that they are found even where the source folder
# cassi_fast/ shadows the installed one.
KERNELS = "cassi_fast_kernels"


class BuildWithCMake(build_ext):
    def run(self) -> None:
        modules = Path(self.get_ext_fullpath(self.extensions[0].name)).resolve().parent
        options = [
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            f"-DCMAKE_MAKE_PROGRAM={shutil.which('ninja')}",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={modules}",
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        # A cached configuration would point into an isolated build environment that no longer exists.
        self.spawn(["cmake", "--fresh", "-G", "Ninja", "-S", "csrc", "-B", self.build_temp, *options])
        self.spawn(["cmake", "--build", self.build_temp])


setup(
    packages=[
        *find_packages(include=["cassi_fast", "cassi_fast.*"]),
        KERNELS,
        *(f"{KERNELS}.{name}" for name in find_packages("kernels")),
    ],
    package_dir={KERNELS: "kernels"},
    package_data={"cassi_fast": ["py.typed", "**/*.pyi", "weights/*", "plots/viewer/*"]},
    ext_modules=[Extension(f"{KERNELS}._cpu_baseline", sources=[])],
    cmdclass={"build_ext": BuildWithCMake},
)
