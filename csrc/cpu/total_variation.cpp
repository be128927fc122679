// Rows stream through all the steps at once: step s works one row above step s - 1, so the dual variable lives in a
// few cached rows and each plane is read and written once.
#include "cpu/solvers.h"

#include <omp.h>

#include <algorithm>
#include <numeric>

#include "cpu/simd.h"

namespace cassi {
namespace {

using namespace simd;

constexpr int64_t kShortestStrip = 24;  // each strip recomputes one row per step at either end

// One row in flight: the input, the current result, and the dual variable's two components.
struct Row {
  Vec *input, *result, *across, *down;
};

class Ring {
 public:
  // An odd pitch keeps the rows off each other's cache sets. Its spare vector is read as the last one's neighbour.
  Ring(int64_t width, int steps)
      : pitch_((width / kLanes + 2) | 1), rows_(steps + 2), storage_((4 * rows_ + 1) * pitch_) {}

  Row operator[](int64_t row) {
    Vec* first = &storage_[4 * (row % rows_) * pitch_];
    return {first, first + pitch_, first + 2 * pitch_, first + 3 * pitch_};
  }
  const Vec* zeros() const { return &storage_[4 * rows_ * pitch_]; }

 private:
  int64_t pitch_, rows_;
  std::vector<Vec> storage_;
};

// One step on one row, in place. `below` is the next row's result before the step, `down_above` the previous row's
// dual after it. The first step starts from the input and a zero dual.
template <bool kFirst>
void step_row(Row row, const Vec* below, const Vec* down_above, int64_t width, float size, float weight) {
  const Vec* current = kFirst ? row.input : row.result;
  const float softness = size / weight;
  Vec across_before{};
  const auto update = [&](int64_t j, Vec to_right) __attribute__((always_inline)) {
    const Vec to_below = below[j] - current[j];
    // The constant keeps the squares of a dark region's differences from becoming denormal, which is slow.
    const Vec damping = 1.0f / (1.0f + softness * sqrt(to_right * to_right + (to_below * to_below + 1e-30f)));
    const Vec across = (kFirst ? size * to_right : row.across[j] + size * to_right) * damping;
    const Vec down = (kFirst ? size * to_below : row.down[j] + size * to_below) * damping;
    row.result[j] = row.input[j] + (across - pick<kLanes - 1>(across_before, across)) + (down - down_above[j]);
    row.across[j] = across_before = across;
    row.down[j] = down;
  };
  const auto to_right = [&](int64_t j) {
    return load(reinterpret_cast<const float*>(current + j) + 1) - current[j];
  };

  const int64_t last = (width - 1) / kLanes;
  for (int64_t j = 0; j < last; ++j) update(j, to_right(j));
  update(last, lane_numbers() < static_cast<int>((width - 1) % kLanes) ? to_right(last) : Vec{});
}

// Rows [first, end) of one plane.
void denoise_strip(const Tensor& planes, const Tensor& out, int64_t plane, int64_t first, int64_t end, float weight,
                   const std::vector<float>& step_sizes, Ring& ring) {
  const int steps = static_cast<int>(step_sizes.size());
  const int64_t width = planes.size[2], whole = width / kLanes;
  const int rest = static_cast<int>(width % kLanes);
  const auto row_of = [&](const Tensor& tensor, int64_t row) {
    return static_cast<float*>(tensor.data) + plane * tensor.stride[0] + row * tensor.stride[1];
  };
  // A false edge disturbs one more row with each step.
  const int64_t top = std::max<int64_t>(first - steps, 0), bottom = std::min(end + steps, planes.size[1]);

  for (int64_t newest = top; newest < end + steps; ++newest) {
    if (newest < bottom) {
      const float* from = row_of(planes, newest);
      Vec* to = ring[newest].input;
      for (int64_t j = 0; j < whole; ++j) to[j] = load(from + j * kLanes);
      to[whole] = load_first(from + whole * kLanes, rest);
    }
    for (int step = 0; step < steps; ++step) {
      const int64_t row = newest - 1 - step;
      if (row < top || row >= bottom) continue;
      const Row next = ring[std::min(row + 1, bottom - 1)];
      const Vec* down_above = row > top ? ring[row - 1].down : ring.zeros();
      if (step == 0)
        step_row<true>(ring[row], next.input, down_above, width, step_sizes[step], weight);
      else
        step_row<false>(ring[row], next.result, down_above, width, step_sizes[step], weight);
    }
    if (const int64_t done = newest - steps; done >= first) {
      const Vec* from = ring[done].result;
      float* to = row_of(out, done);
      for (int64_t j = 0; j < whole; ++j) store(to + j * kLanes, from[j]);
      store_first(to + whole * kLanes, from[whole], rest);
    }
  }
}

}  // namespace

void total_variation(const Tensor& planes, const Tensor& weights, const std::vector<float>& step_sizes,
                     const Tensor& out, int threads) {
  for (const Tensor* tensor : {&planes, &weights, &out}) require_cpu_float32(*tensor);
  require(planes.dims == 3 && out.dims == 3 && std::equal(planes.size, planes.size + 3, out.size),
          "expected the planes and the result to have one shape (L, H, W)");
  require(weights.dims == 1 && weights.size[0] == planes.size[0], "expected one weight for each plane");
  require(!step_sizes.empty() && threads > 0, "expected at least one step and one thread");
  const int64_t count = planes.size[0], height = planes.size[1], width = planes.size[2];
  if (count * height * width == 0) return;
  require(width == 1 || (planes.stride[2] == 1 && out.stride[2] == 1), "expected contiguous rows");

  // A strip for each thread keeps its rows in that core's cache from kernel to kernel. Otherwise, as few strips as
  // give every thread the same work. The result does not depend on them.
  const int64_t most = std::max<int64_t>(height / kShortestStrip, 1);
  const int64_t strips = most >= threads ? threads : std::min(most, threads / std::gcd<int64_t>(count, threads));
  std::vector<Ring> rings(threads, Ring(width, static_cast<int>(step_sizes.size())));
#pragma omp parallel for num_threads(threads) schedule(static)
  for (int64_t job = 0; job < count * strips; ++job) {
    const int64_t plane = job % count, strip = job / count;
    const float weight = static_cast<const float*>(weights.data)[plane * weights.stride[0]];
    denoise_strip(planes, out, plane, height * strip / strips, height * (strip + 1) / strips, weight, step_sizes,
                  rings[omp_get_thread_num()]);
  }
}

}  // namespace cassi
