#include "cpu/total_variation.h"

#include "bindings/bindings.h"
#include "bindings/tensor_caster.h"

namespace cassi {

void bind_total_variation(pybind11::module_& module) {
  module.def("total_variation", &total_variation, pybind11::call_guard<pybind11::gil_scoped_release>());
}

}  // namespace cassi
