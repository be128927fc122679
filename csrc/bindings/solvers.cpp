#include "cpu/solvers.h"

#include "bindings/bindings.h"
#include "bindings/tensor_caster.h"

namespace cassi {

void bind_solvers(pybind11::module_& module) {
  const pybind11::call_guard<pybind11::gil_scoped_release> without_gil;
  module.def("total_variation", &total_variation, without_gil);
  module.def("mix_bands", &mix_bands, without_gil);
  module.def("measure_components", &measure_components, without_gil);
  module.def("back_project_components", &back_project_components, without_gil);
}

}  // namespace cassi
