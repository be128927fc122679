// Checks the physics kernels' operands, so that no call from Python can reach outside a tensor.
#include <algorithm>
#include <cmath>
#include <optional>

#include "bindings/bindings.h"
#include "bindings/tensor_caster.h"
#include "physics/jobs.h"

namespace cassi::physics {
namespace {

using Optional = std::optional<Tensor>;
using Offsets = std::vector<double>;

// Leaves room to add a shift or a tile to a coordinate within an int.
constexpr int64_t kMaxLength = 1 << 30;

bool same_or_float32(const View& a, const View& b) {
  return a.dtype == b.dtype || a.dtype == DType::kFloat32 || b.dtype == DType::kFloat32;
}

bool same_dtype(const View& required, const View& optional) { return !optional || optional.dtype == required.dtype; }

// The geometry of one call, against which it turns tensors into views.
class Call {
 public:
  Geometry geometry;
  Launch launch;
  bool fractional = false;

  // `detector` has the detector's size in its last two axes, and the full batch in its first.
  Call(const Tensor& detector, const Offsets& offsets, bool vertical, int64_t context) {
    require(detector.dims == 3 || detector.dims == 4, "expected a batch of cubes or detector images");
    const int64_t rows = detector.size[detector.dims - 2], cols = detector.size[detector.dims - 1];
    const int64_t length = vertical ? rows : cols, bands = offsets.size();
    require(std::max({rows, cols, bands}) <= kMaxLength, "expected at most 2^30 rows, columns and bands");
    require(bands > 0, "expected an offset for at least one band");
    launch = {{}, detector.device, context};
    launch.offsets.reserve(bands);
    double extent = 0;
    for (const double offset : offsets) {
      require(offset >= 0 && offset <= length, "expected offsets from 0 to the detector's length");
      launch.offsets.push_back({static_cast<int>(offset), static_cast<float>(offset - std::floor(offset))});
      fractional |= launch.offsets.back().taps() == 2;
      extent = std::max(extent, std::ceil(offset));
    }
    geometry = {detector.size[0],       static_cast<int>(bands),           static_cast<int>(rows),
                static_cast<int>(cols), static_cast<int>(length - extent), vertical};
  }

  View cube(const Optional& tensor) const {
    if (!tensor) return {};
    const Tensor& t = *tensor;
    require(t.dims == 4 && t.dtype != DType::kInt32, "expected floating-point cubes and masks with four axes");
    const bool sheared = has_size(t, geometry.rows, geometry.cols);
    const bool scene = geometry.vertical ? has_size(t, geometry.scene_length, geometry.cols)
                                         : has_size(t, geometry.rows, geometry.scene_length);
    if (!(scene || (sheared && !fractional)) || (t.size[1] != 1 && t.size[1] != geometry.bands)) refuse(t);
    View result = view(t);
    result.bands = static_cast<int>(t.size[1]);
    result.band_stride = t.size[1] == 1 ? 0 : t.stride[1];
    result.sheared = sheared;
    result.shift_stride = sheared ? 0 : geometry.vertical ? result.row_stride : result.col_stride;
    return result;
  }

  View image(const Optional& tensor) const {
    if (!tensor) return {};
    require(tensor->dims == 3 && tensor->dtype == DType::kFloat32, "expected float32 detector images with three axes");
    if (!has_size(*tensor, geometry.rows, geometry.cols)) refuse(*tensor);
    return view(*tensor);
  }

  // Detector images (B, S, H, W'), whose shots take the place of a cube's bands.
  View shots(const Optional& tensor, int count) const {
    if (!tensor) return {};
    const Tensor& t = dense(*tensor);
    require(t.dims == 4 && t.dtype == DType::kFloat32 && t.size[0] == geometry.batch && t.size[1] == count,
            "expected a float32 detector image for each sample and shot");
    if (!has_size(t, geometry.rows, geometry.cols)) refuse(t);
    View result = view(t);
    result.band_stride = t.stride[1];
    return result;
  }

  Penalty penalty(const Optional& values, float constant) const {
    if (!values) return {constant, nullptr, 0};
    require(values->dims == 3 && values->dtype == DType::kFloat32 && has_size(*values, 1, 1),
            "expected a float32 penalty of shape (B or 1, 1, 1)");
    return {constant, static_cast<const float*>(values->data), view(*values).batch_stride};
  }

  // The kernels write whole rows, and each element once.
  static const Tensor& dense(const Tensor& tensor) {
    int64_t elements = 1;
    bool contiguous = true;
    for (int axis = tensor.dims - 1; axis >= 0; elements *= tensor.size[axis--])
      contiguous &= tensor.size[axis] == 1 || tensor.stride[axis] == elements;
    require(contiguous || elements == 0, "expected contiguous outputs, tables and images");
    return tensor;
  }

  template <typename Job>
  void start(const Job& job) const {
    pybind11::gil_scoped_release released;
    run(job, launch);
  }

 private:
  static bool has_size(const Tensor& t, int rows, int cols) {
    return t.size[t.dims - 2] == rows && t.size[t.dims - 1] == cols;
  }

  View view(const Tensor& t) const {
    require(t.device == launch.device, "expected all tensors on one device");
    if (t.size[0] != 1 && t.size[0] != geometry.batch) refuse(t);
    require(t.data || std::count(t.size, t.size + t.dims, 0), "expected tensors that hold data");
    const int row = t.dims - 2, col = t.dims - 1;
    return {t.data,
            t.dtype,
            true,
            t.size[0],
            1,
            static_cast<int>(t.size[row]),
            static_cast<int>(t.size[col]),
            t.size[0] == 1 ? 0 : t.stride[0],
            0,
            t.stride[row],
            t.size[col] == 1 ? 1 : t.stride[col],
            0};
  }

  [[noreturn]] void refuse(const Tensor& t) const {
    throw std::invalid_argument("expected a tensor that fits " + std::to_string(geometry.batch) + " samples of " +
                                std::to_string(geometry.bands) + " bands on a detector of " +
                                std::to_string(geometry.rows) + " x " + std::to_string(geometry.cols) + ", got " +
                                t.shape());
  }
};

void measure(const Tensor& out, const Tensor& cube, const Tensor& mask, int power, const Offsets& offsets,
             bool vertical, int64_t context) {
  const Call call(out, offsets, vertical, context);
  const Measure job{call.geometry, call.image(Call::dense(out)), call.cube(cube), call.cube(mask), power};
  require(same_or_float32(job.cube, job.mask), "expected no mix of float16 and bfloat16");
  call.start(job);
}

void spread(const Tensor& out, const Tensor& cube, const Optional& image, const Optional& base,
            const Optional& other_cube, const Optional& other_image, const Optional& mask, int power,
            const Offsets& offsets, bool vertical, int64_t context) {
  const int along = vertical ? 2 : 3;
  const Call call(image ? *image : out.size[along] > cube.size[along] ? out : cube, offsets, vertical, context);
  const Spread job{call.geometry,
                   call.cube(Call::dense(out)),
                   call.cube(base),
                   call.cube(mask),
                   call.cube(cube),
                   call.cube(other_cube),
                   call.image(image),
                   call.image(other_image),
                   power};
  require(same_or_float32(job.cube, job.out) && same_dtype(job.out, job.base) && same_dtype(job.out, job.mask) &&
              same_dtype(job.cube, job.other_cube),
          "expected the base and the mask in the output's dtype, and no mix of float16 and bfloat16");
  require(!base || std::equal(out.size, out.size + 4, base->size), "expected a base of the output's shape");
  require(other_cube.has_value() == other_image.has_value() && (image || !other_image),
          "expected a second cube together with two images");
  call.start(job);
}

void project(const Tensor& out, const Tensor& dual, const Tensor& cube, const Optional& image, const Tensor& mask,
             const Optional& gram, const Optional& penalty, float constant, const Offsets& offsets, bool vertical,
             int64_t context) {
  const Call call(dual, offsets, vertical, context);
  const Project job{call.geometry,
                    call.cube(Call::dense(out)),
                    call.image(Call::dense(dual)),
                    call.cube(cube),
                    call.image(image),
                    call.cube(mask),
                    call.image(gram),
                    call.penalty(penalty, constant)};
  require(!call.fractional, "expected whole offsets");
  require(std::equal(out.size, out.size + 4, cube.size) && out.dtype == cube.dtype &&
              job.out.batch == call.geometry.batch && job.out.bands == call.geometry.bands,
          "expected the cube and the output to hold every sample and band, in one layout and dtype");
  require(mask.dtype == cube.dtype || mask.dtype == DType::kFloat32, "expected a mask in float32 or the cube's dtype");
  call.start(job);
}

void solve(const Tensor& dual, const Tensor& mask, const Tensor& scratch, const Optional& penalty, float constant,
           const Offsets& offsets, bool vertical, int64_t context) {
  const Call call(dual, offsets, vertical, context);
  Solve job{call.geometry, call.image(Call::dense(dual)), call.cube(mask), call.penalty(penalty, constant), {}, {}};
  const int64_t per_image = 2 * int64_t{call.geometry.rows} * call.geometry.cols;
  require(Call::dense(scratch).dims == 1 && scratch.dtype == DType::kFloat32 && scratch.device == dual.device &&
              scratch.size[0] == 2 * per_image * (job.mask.batch + call.geometry.batch) &&
              reinterpret_cast<uintptr_t>(scratch.data) % sizeof(double) == 0,
          "expected four float32 of scratch for each detector pixel of each mask and each sample");
  job.gram = static_cast<double*>(scratch.data);
  job.scratch = job.gram + per_image * job.mask.batch;
  call.start(job);
}

void roll(const Tensor& out, const Tensor& cube, const Offsets& offsets, bool vertical, int64_t context) {
  const Call call(out, offsets, vertical, context);
  const Roll job{call.geometry, call.cube(Call::dense(out)), call.cube(cube)};
  require(!call.fractional, "expected whole offsets");
  require(
      std::equal(out.size, out.size + 4, cube.size) && out.dtype == cube.dtype && job.out.bands == call.geometry.bands,
      "expected the cube and the output to hold every band, in one shape and dtype");
  call.start(job);
}

void project_shots(const Tensor& out, const Tensor& dual, const Tensor& cube, const Optional& image,
                   const Optional& penalty, float constant, const std::vector<Tensor>& masks, const Offsets& offsets,
                   bool vertical, int64_t context) {
  const Call call(dual, offsets, vertical, context);
  require(!masks.empty() && masks.size() <= kMaxShots && !call.fractional, "expected 1 to 16 shots at whole offsets");
  const int shots = static_cast<int>(masks.size());
  ProjectShots job{call.geometry,
                   call.cube(Call::dense(out)),
                   call.cube(cube),
                   call.shots(dual, shots),
                   call.shots(image, shots),
                   call.penalty(penalty, constant),
                   shots,
                   {}};
  require(std::equal(out.size, out.size + 4, cube.size) && out.dtype == cube.dtype &&
              job.out.batch == call.geometry.batch && job.out.bands == call.geometry.bands &&
              out.size[vertical ? 2 : 3] == call.geometry.scene_length,
          "expected the cube and the output to hold every sample and band, in the scene's layout and one dtype");
  for (int shot = 0; shot < shots; ++shot) {
    require(masks[shot].dtype == DType::kFloat32, "expected float32 masks");
    job.masks[shot] = call.cube(masks[shot]);
  }
  call.start(job);
}

// A stencil's cubes and its image have sizes of their own, so each side is a call without offsets.
struct StencilCall {
  Stencil stencil;
  Call scene, detector;

  StencilCall(const Tensor& cube, const Tensor& image, const Tensor& table, int height, int64_t context)
      : stencil(checked(table, height)),
        scene(cube, Offsets(table.size[0]), false, context),
        detector(Call::dense(image), Offsets(1), false, context) {
    require(table.device == cube.device && image.device == cube.device, "expected all tensors on one device");
    scene.geometry.batch = detector.geometry.batch;
    require(std::max({scene.geometry.rows, scene.geometry.cols, detector.geometry.rows, detector.geometry.cols}) <
                Stencil::kFarthest,
            "expected under 2^29 rows and columns");
  }

 private:
  static Stencil checked(const Tensor& table, int height) {
    require(Call::dense(table).dims == 2 && table.dtype == DType::kFloat32 && table.data && height > 0 &&
                table.size[1] - 2 > height && table.size[1] < 1 << 16,
            "expected a float32 table with an origin and taps along both axes for each band");
    return {static_cast<const float*>(table.data), height, static_cast<int>(table.size[1]) - 2 - height};
  }
};

void scatter(const Tensor& out, const Tensor& cube, const Optional& mask, const Tensor& table, int height,
             int64_t context) {
  const auto [stencil, scene, detector] = StencilCall(cube, out, table, height, context);
  const Scatter job{scene.geometry, detector.image(out), scene.cube(cube), scene.cube(mask), stencil};
  require(same_or_float32(job.cube, job.mask), "expected no mix of float16 and bfloat16");
  scene.start(job);
}

void gather(const Tensor& out, const Optional& cube, const Tensor& image, const Optional& base, const Tensor& table,
            int height, int64_t context) {
  const auto [stencil, scene, detector] = StencilCall(out, image, table, height, context);
  const Gather job{scene.geometry,   scene.cube(Call::dense(out)), scene.cube(base),
                   scene.cube(cube), detector.image(image),        stencil};
  require(same_or_float32(job.cube, job.out) && same_dtype(job.out, job.base),
          "expected the base in the output's dtype, and no mix of float16 and bfloat16");
  require(!base || std::equal(out.size, out.size + 4, base->size), "expected a base of the output's shape");
  scene.start(job);
}

}  // namespace
}  // namespace cassi::physics

void cassi::bind_physics(pybind11::module_& module) {
  module.def("measure", &physics::measure);
  module.def("spread", &physics::spread);
  module.def("project", &physics::project);
  module.def("solve", &physics::solve);
  module.def("roll", &physics::roll);
  module.def("project_shots", &physics::project_shots);
  module.def("scatter", &physics::scatter);
  module.def("gather", &physics::gather);
}
