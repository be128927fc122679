// The entry point of the _cuda module.
#include "cuda/module.h"

#include "bindings/bindings.h"

PYBIND11_MODULE(_cuda, module) {
  module.attr("MAX_BANDS") = cassi::cuda::kMaxBands;
  module.def("problem", &cassi::cuda::problem);
  cassi::bind_physics(module);
}
