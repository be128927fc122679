// Each family of kernels adds its functions to a module.
#pragma once

#include <pybind11/pybind11.h>

namespace cassi {

void bind_fused(pybind11::module_& module);
void bind_solvers(pybind11::module_& module);
void bind_physics(pybind11::module_& module);

}  // namespace cassi
