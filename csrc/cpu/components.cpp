// A camera applied to a few spectral components. The bands of a block of pixels exist only in the first-level cache.
#include <omp.h>

#include <algorithm>
#include <cmath>

#include "cpu/simd.h"
#include "cpu/solvers.h"

namespace cassi {
namespace {

using namespace simd;

constexpr int kSums = 8;  // independent ones, to keep the multiply-add units busy
constexpr int kBlock = kSums * kLanes;

struct Vectors {
  Vec at[kSums];
};

// `count` pixels of a row, from column `first` on.
template <bool kWhole>
struct Block {
  int64_t row, first;
  int count;

  CASSI_INLINE float* in(const Tensor& planes, int64_t plane) const {
    return static_cast<float*>(planes.data) + plane * planes.stride[0] + row * planes.stride[1] + first;
  }
  CASSI_INLINE int lanes(int i) const { return std::clamp(count - i * kLanes, 0, kLanes); }
  CASSI_INLINE Vec read(const float* from, int i) const {
    return kWhole ? load(from + i * kLanes) : load_first(from + i * kLanes, lanes(i));
  }
  CASSI_INLINE void write(float* to, int i, Vec value) const {
    kWhole ? store(to + i * kLanes, value) : store_first(to + i * kLanes, value, lanes(i));
  }
};

// Row `m` of `matrix` times `planes`.
CASSI_INLINE Vectors mixed(const Tensor& matrix, int64_t m, const Vectors* planes) {
  const float* factors = static_cast<const float*>(matrix.data) + m * matrix.stride[0];
  Vectors sums{};
  for (int64_t k = 0; k < matrix.size[1]; ++k)
    for (int i = 0; i < kSums; ++i) sums.at[i] += factors[k * matrix.stride[1]] * planes[k].at[i];
  return sums;
}

// Calls `tap(shift, share)` for the one or two detector columns that a band falls on.
template <typename Tap>
CASSI_INLINE void each_tap(double offset, Tap tap) {
  const int whole = static_cast<int>(offset);
  const float fraction = static_cast<float>(offset - whole);
  tap(whole, 1 - fraction);
  if (fraction > 0) tap(whole + 1, fraction);
}

// Calls `work(block, planes)` for all blocks, each row's from the left. `planes` has room for the bands and components.
template <typename Work>
void each_block(const Tensor& analysis, const Tensor& mask, int threads, Work work) {
  const int64_t width = mask.size[2], room = analysis.size[0] + analysis.size[1];
  std::vector<Vectors> memory(threads * room);
#pragma omp parallel for num_threads(threads) schedule(static)
  for (int64_t row = 0; row < mask.size[1]; ++row) {
    Vectors* planes = memory.data() + omp_get_thread_num() * room;
    int64_t first = 0;
    for (; first + kBlock <= width; first += kBlock) work(Block<true>{row, first, kBlock}, planes);
    if (first < width) work(Block<false>{row, first, static_cast<int>(width - first)}, planes);
  }
}

void check(const Tensor& analysis, const Tensor& mask, const std::vector<double>& offsets, const Tensor& frame,
           std::initializer_list<const Tensor*> components, int threads) {
  const auto check_planes = [&](const Tensor& planes, int64_t count, int64_t width) {
    require_cpu_float32(planes);
    require(planes.dims == 3 && planes.size[0] == count && planes.size[1] == mask.size[1] && planes.size[2] == width,
            "expected planes that fit the matrix, the mask and the offsets");
    require(width == 1 || planes.stride[2] == 1, "expected contiguous rows");
  };
  require_cpu_float32(analysis);
  require(analysis.dims == 2 && threads > 0, "expected a matrix and a thread");
  require(!offsets.empty() && static_cast<int64_t>(offsets.size()) == analysis.size[1], "expected an offset a band");
  require(std::all_of(offsets.begin(), offsets.end(), [](double offset) { return offset >= 0 && offset < 1 << 30; }),
          "expected offsets from 0 on");
  const auto extent = static_cast<int64_t>(std::ceil(*std::max_element(offsets.begin(), offsets.end())));
  check_planes(mask, analysis.size[1], mask.size[2]);
  check_planes(frame, 1, mask.size[2] + extent);
  for (const Tensor* planes : components) check_planes(*planes, analysis.size[0], mask.size[2]);
}

}  // namespace

void measure_components(const Tensor& synthesis, const Tensor& analysis, const Tensor& components, const Tensor& mask,
                        const std::vector<double>& offsets, float momentum, const Tensor& frame, const Tensor& latest,
                        const Tensor& ahead, int threads) {
  check(analysis, mask, offsets, frame, {&components, &latest, &ahead}, threads);
  const int64_t count = analysis.size[0], bands = analysis.size[1];
  require_cpu_float32(synthesis);
  require(synthesis.dims == 2 && synthesis.size[0] == bands && synthesis.size[1] == count, "expected (L, K) spectra");
  each_block(analysis, mask, threads, [&](auto block, Vectors* light) {
    Vectors* given = light + bands;
    for (int64_t k = 0; k < count; ++k)
      for (int i = 0; i < kSums; ++i) given[k].at[i] = block.read(block.in(components, k), i);
    float* seen = block.in(frame, 0);
    if (block.first == 0) std::fill_n(seen, frame.size[2], 0.f);
    for (int64_t band = 0; band < bands; ++band) {
      Vectors sums = mixed(synthesis, band, given);
      const float* open = block.in(mask, band);
      for (int i = 0; i < kSums; ++i) {
        light[band].at[i] = max(Vec{}, sums.at[i]);
        sums.at[i] = light[band].at[i] * block.read(open, i);
      }
      each_tap(offsets[band], [&](int shift, float share) {
        for (int i = 0; i < kSums; ++i) block.write(seen + shift, i, block.read(seen + shift, i) + share * sums.at[i]);
      });
    }
    for (int64_t k = 0; k < count; ++k) {
      const Vectors sums = mixed(analysis, k, light);
      float *kept = block.in(latest, k), *beyond = block.in(ahead, k);
      for (int i = 0; i < kSums; ++i) {
        block.write(beyond, i, sums.at[i] + momentum * (sums.at[i] - block.read(kept, i)));
        block.write(kept, i, sums.at[i]);
      }
    }
  });
}

void back_project_components(const Tensor& analysis, const Tensor& frame, const Tensor& mask,
                             const std::vector<double>& offsets, const Tensor& components, int threads) {
  check(analysis, mask, offsets, frame, {&components}, threads);
  each_block(analysis, mask, threads, [&](auto block, Vectors* light) {
    const float* seen = block.in(frame, 0);
    for (int64_t band = 0; band < analysis.size[1]; ++band) {
      Vectors sums{};
      each_tap(offsets[band], [&](int shift, float share) {
        for (int i = 0; i < kSums; ++i) sums.at[i] += share * block.read(seen + shift, i);
      });
      const float* open = block.in(mask, band);
      for (int i = 0; i < kSums; ++i) light[band].at[i] = sums.at[i] * block.read(open, i);
    }
    for (int64_t k = 0; k < analysis.size[0]; ++k) {
      const Vectors sums = mixed(analysis, k, light);
      float* to = block.in(components, k);
      for (int i = 0; i < kSums; ++i) block.write(to, i, block.read(to, i) + sums.at[i]);
    }
  });
}

}  // namespace cassi
