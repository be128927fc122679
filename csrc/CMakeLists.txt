cmake_minimum_required(VERSION 3.24)
project(cassi_fast LANGUAGES CXX)

option(CASSI_FAST_CUDA "Build the CUDA module when nvcc is found" ON)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)
include_directories(${CMAKE_CURRENT_SOURCE_DIR})

file(GLOB binding_sources CONFIGURE_DEPENDS bindings/*.cpp)
add_library(bindings OBJECT ${binding_sources})
target_link_libraries(bindings PRIVATE pybind11::module)
target_compile_options(bindings PRIVATE -O1 -Wall -Wextra)

# One module per instruction set. Within a single module the linker could hand the baseline code an
# AVX-512 copy of some inline function.
file(GLOB_RECURSE cpu_sources CONFIGURE_DEPENDS cpu/*.cpp)
function(add_cpu_module instruction_set)
  set(name _cpu_${instruction_set})
  pybind11_add_module(${name} NO_EXTRAS cpu_module.cpp ${cpu_sources} $<TARGET_OBJECTS:bindings>)
  target_compile_definitions(${name} PRIVATE CASSI_MODULE_NAME=${name})
  target_compile_options(${name} PRIVATE -Wall -Wextra -ffp-contract=fast -fno-math-errno ${ARGN})
  target_link_libraries(${name} PRIVATE OpenMP::OpenMP_CXX)
endfunction()
set_source_files_properties(cpu_module.cpp PROPERTIES COMPILE_OPTIONS -O0)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # Interleaves the independent evaluations of a long function, as Clang does unasked.
  set_source_files_properties(cpu/fused/activations.cpp cpu/attention.cpp
                              PROPERTIES COMPILE_OPTIONS "-fschedule-insns;-fsched-pressure")
endif()

add_cpu_module(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_cpu_module(avx2 -mavx2 -mfma -mf16c)
  # Only intrinsics bring in bfloat16 instructions, and those are called once the processor is known to have them.
  add_cpu_module(avx512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mavx512bf16 -mavx2 -mfma -mf16c)
endif()

if(CASSI_FAST_CUDA)
  include(cuda/CMakeLists.txt OPTIONAL)
endif()
