#include "bindings/bindings.h"
#include "bindings/tensor_caster.h"

namespace cassi {

void bind_fused(pybind11::module_&) {}

}  // namespace cassi
