#!/usr/bin/env bash
# Runs the CPU kernels' tests, on every instruction set, under AddressSanitizer and UndefinedBehaviorSanitizer.
# Needs GCC, and `pip install ".[test]" pybind11 cmake ninja "setuptools>=77"`. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

export CXXFLAGS="-fsanitize=address,undefined -fno-sanitize-recover=undefined -fno-omit-frame-pointer"
export CMAKE_ARGS="-DCASSI_FAST_CUDA=OFF -DCMAKE_CXX_FLAGS_RELEASE=-O1"
python setup.py --quiet build --build-lib build/sanitized --build-temp build/sanitized-objects

# libstdc++ has to be there from the start for the sanitizer to follow exceptions. Python itself never frees all.
LD_PRELOAD="$(gcc -print-file-name=libasan.so) $(gcc -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 \
  PYTHONPATH=build/sanitized python -m pytest --capture=sys -k "not triton and not compile" "$@" \
  tests/network/test_{bfloat16,operations,random_graphs,rows,window_attention}.py tests/models/test_lrdun.py \
  tests/physics tests/solvers/test_total_variation.py
