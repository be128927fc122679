#include "bindings/bindings.h"
#include "bindings/tensor_caster.h"
#include "common/plan.h"
#include "cpu/attention.h"
#include "cpu/low_rank.h"

namespace py = pybind11;

namespace cassi {
namespace {

template <typename T>
void read(T& field, py::handle source, const char* name) {
  field = source.attr(name).cast<T>();
}

fused::Ring ring(py::handle source) {
  const auto [level, channels, offset, depth, slot, mover, first, turn] = source.cast<std::array<int, 8>>();
  return {level, channels, offset, depth, slot, mover, first, turn};
}

fused::WeightShape weight(py::handle source) {
  if (source.is_none()) return {};
  const auto [tensor, outputs, inputs, rows, columns] = source.cast<std::array<int, 5>>();
  return {tensor, outputs, inputs, rows, columns};
}

fused::Plan plan(py::iterable steps, int levels, bool narrow) {
  fused::Plan plan{{}, levels};
  for (py::handle source : steps) {
    fused::Step& step = plan.steps.emplace_back();
    read(step.kind, source, "kind");
    read(step.level, source, "level");
    read(step.lag, source, "lag");
    read(step.margin, source, "margin");
    read(step.halo, source, "halo");
    read(step.ahead, source, "ahead");
    read(step.image, source, "image");
    read(step.groups, source, "groups");
    read(step.factor, source, "factor");
    read(step.transposed, source, "transposed");
    read(step.mean, source, "mean");
    read(step.per_sample, source, "per_sample");
    read(step.padded, source, "padded");
    step.narrow = narrow;
    step.weight = weight(source.attr("weight"));
    step.bias = weight(source.attr("bias"));
    step.out = ring(source.attr("ring"));
    for (py::handle input : source.attr("inputs")) step.in.push_back(ring(input.attr("ring")));
  }
  return plan;
}

void run(const fused::Plan& plan, const fused::Tensors& tensors, int64_t batch, int64_t height, int64_t width,
         int threads) {
  fused::run(plan, tensors, {batch, height, width}, threads, nullptr);
}

std::vector<double> profile(const fused::Plan& plan, const fused::Tensors& tensors, int64_t batch, int64_t height,
                            int64_t width, int threads) {
  std::vector<double> seconds(plan.steps.size());
  fused::run(plan, tensors, {batch, height, width}, threads, seconds.data());
  return seconds;
}

}  // namespace

void bind_fused(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> unlocked;
  py::class_<fused::Plan>(module, "Plan", py::module_local())
      .def(py::init(&plan))
      .def("run", &run, unlocked)
      .def("profile", &profile, unlocked);
  module.def("window_attention", &window_attention, unlocked);
  module.def("measure_factors", &measure_factors, unlocked);
  module.def("multiply_adds", &fused::multiply_adds, unlocked);
}

}  // namespace cassi
