// The entry point of each _cpu_* module.
#include "bindings/bindings.h"

namespace {

// What this processor can run, fastest first.
pybind11::list instruction_sets() {
  pybind11::list sets;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl"))
    sets.append("avx512");
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.append("avx2");
#endif
  sets.append("baseline");
  return sets;
}

}  // namespace

PYBIND11_MODULE(CASSI_MODULE_NAME, module) {
  module.def("instruction_sets", &instruction_sets);
  cassi::bind_fused(module);
  cassi::bind_solvers(module);
  cassi::bind_physics(module);
}
