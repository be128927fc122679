// A small matrix times very long rows. BLAS libraries are several times slower than memory at this shape.
#include <omp.h>

#include <algorithm>

#include "cpu/simd.h"
#include "cpu/solvers.h"

namespace cassi {
namespace {

using namespace simd;

constexpr int kSums = 8;                   // independent ones, to keep the multiply-add units busy
constexpr int kBlock = 4 * kSums * kLanes;  // pixels at a time

float* row_of(const Tensor& tensor, int64_t row) { return static_cast<float*>(tensor.data) + row * tensor.stride[0]; }

// `count` pixels from `first` on. Planes often lie a power of two apart and would evict each other, hence `packed`.
template <bool kWhole>
void mix_block(const Tensor& matrix, const Tensor& planes, const Tensor& out, const std::optional<Tensor>& estimate,
               float momentum, int64_t first, int count, Vec* packed) {
  const auto lanes = [=](int at) { return std::clamp(count - at, 0, kLanes); };
  const auto read = [=](const float* row, int at) { return kWhole ? load(row + at) : load_first(row + at, lanes(at)); };
  const auto write = [=](float* row, int at, Vec value) {
    kWhole ? store(row + at, value) : store_first(row + at, value, lanes(at));
  };
  const int64_t inputs = planes.size[0], step = matrix.stride[1], pitch = kBlock / kLanes + 1;
  for (int64_t k = 0; k < inputs; ++k) {
    const float* from = row_of(planes, k) + first;
    for (int at = 0; at < kBlock; at += kLanes) packed[k * pitch + at / kLanes] = read(from, at);
  }

  for (int64_t m = 0; m < out.size[0]; ++m) {
    const float* factors = row_of(matrix, m);
    float *to = row_of(out, m) + first, *kept = estimate ? row_of(*estimate, m) + first : nullptr;
    for (int start = 0; start < count; start += kSums * kLanes) {
      Vec sums[kSums] = {};
      for (int64_t k = 0; k < inputs; ++k)
        for (int i = 0; i < kSums; ++i) sums[i] += factors[k * step] * packed[k * pitch + start / kLanes + i];
#pragma GCC unroll 8
      for (int i = 0; i < kSums; ++i) {
        const int at = start + i * kLanes;
        if (kept) {
          const Vec positive = max(Vec{}, sums[i]);
          sums[i] = positive + momentum * (positive - read(kept, at));
          write(kept, at, positive);
        }
        write(to, at, sums[i]);
      }
    }
  }
}

}  // namespace

void mix_bands(const Tensor& matrix, const Tensor& planes, const Tensor& out, const std::optional<Tensor>& estimate,
               float momentum, int threads) {
  const Tensor& other_out = estimate ? *estimate : out;
  for (const Tensor* tensor : {&matrix, &planes, &out, &other_out}) {
    require_cpu_float32(*tensor);
    require(tensor->dims == 2, "expected matrices");
    require(tensor == &matrix || tensor->size[1] == 1 || tensor->stride[1] == 1, "expected contiguous planes");
  }
  const int64_t pixels = planes.size[1];
  require(matrix.size[1] == planes.size[0] && threads > 0, "expected a column for each plane, and a thread");
  for (const Tensor* tensor : {&out, &other_out})
    require(tensor->size[0] == matrix.size[0] && tensor->size[1] == pixels, "expected outputs of the product's shape");

  const int64_t per_thread = planes.size[0] * (kBlock / kLanes + 1);
  std::vector<Vec> packed(threads * per_thread);
#pragma omp parallel for num_threads(threads) schedule(static)
  for (int64_t first = 0; first < pixels; first += kBlock) {
    const int count = static_cast<int>(std::min<int64_t>(kBlock, pixels - first));
    (count == kBlock ? mix_block<true> : mix_block<false>)(matrix, planes, out, estimate, momentum, first, count,
                                                           packed.data() + omp_get_thread_num() * per_thread);
  }
}

}  // namespace cassi
