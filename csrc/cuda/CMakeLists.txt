# The CUDA module, where there is an nvcc. It links the runtime statically, so it needs only the driver to run.
include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  message(STATUS "No working nvcc: GPUs will run the camera's operations on the Triton kernels")
  return()
endif()

# sm_80 code also runs on sm_86 and sm_89, and newer cards compile the PTX of sm_90.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)
endif()
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 11.8)
  message(STATUS "nvcc is older than 11.8: GPUs will run the camera's operations on the Triton kernels")
  return()
endif()

pybind11_add_module(_cuda NO_EXTRAS cuda/module.cpp cuda/physics.cu bindings/physics.cpp)
target_compile_options(_cuda PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O1 -Wall -Wextra>)
# Keeps this copy of the runtime apart from torch's.
target_link_options(_cuda PRIVATE LINKER:--exclude-libs,ALL)
