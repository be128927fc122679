// Φ and Φᵀ of a camera with optics on the CPU. Each band is filtered down its columns, and then along its rows.
#include "cpu/physics/rows.h"

namespace cassi::physics {
namespace {

// Calls `finish(place, Σ weights[k] row_of(k))` for each vector of a row of `count` floats.
template <typename RowOf, typename Finish>
CASSI_INLINE void weighted_sum(int count, const float* weights, Range taps, RowOf row_of, Finish finish) {
  constexpr int kVectors = 4, kWidth = kVectors * simd::kLanes;
  int first = 0;
  for (; first + kWidth <= count; first += kWidth) {
    Vec sums[kVectors] = {};
    for (int tap = taps.first; tap < taps.end; ++tap) {
      const float* row = row_of(tap) + first;
#pragma GCC unroll 4
      for (int k = 0; k < kVectors; ++k) sums[k] += weights[tap] * simd::load(row + k * simd::kLanes);
    }
#pragma GCC unroll 4
    for (int k = 0; k < kVectors; ++k) finish(WholeVector{first + k * simd::kLanes}, sums[k]);
  }
  for (; first < count; first += simd::kLanes) {
    const LastVector at{first, std::min(simd::kLanes, count - first)};
    Vec sum{};
    for (int tap = taps.first; tap < taps.end; ++tap) sum += weights[tap] * at.load(row_of(tap));
    finish(at, sum);
  }
}

// Room for a row of the scene between two margins as wide as the stencil.
Geometry padded(Geometry geometry, const Stencil& stencil) {
  geometry.cols += 2 * (stencil.width + kLineFloats);
  return geometry;
}

// Adds one band to the `strip` of the image's rows. Buffers 0 and 1 take converted rows, 2 a row between zeros, and the
// others are a ring of masked rows.
void scatter_band(const Scatter& job, int64_t sample, int band, Range strip, Buffers buffers) {
  const int height = job.stencil.height, width = job.stencil.width, rows = job.geometry.rows, cols = job.geometry.cols;
  const Taps taps = job.stencil.of(band);
  const int top = taps.origin.row, left = taps.origin.col;
  const Range lit = Range{left, left + cols + width - 1}.within(0, job.out.cols);
  if (lit.end <= lit.first) return;
  float* const filtered = buffers[2] + (width + kLineFloats - 1) / kLineFloats * kLineFloats;
  std::fill_n(filtered - width, width, 0.0f);
  std::fill_n(filtered + cols, width, 0.0f);

  strip = strip.within(top, top + rows + height - 1);
  int next = std::max(0, strip.first - top - height + 1), slot = height - 1;
  for (int row = strip.first; row < strip.end; ++row) {
    const int source = row - top, count = lit.end - lit.first, skipped = lit.first - left;
    float* const out = job.out.at(sample, 0, {row, lit.first});
    for (; next <= source; ++next) {
      slot = slot + 1 == height ? 0 : slot + 1;
      if (next >= rows) continue;
      const float* cube = read(job.cube, sample, band, {next, 0}, 0, cols, buffers[0]);
      const float* mask = job.mask ? read(job.mask, sample, band, {next, 0}, 0, cols, buffers[1]) : nullptr;
      if (height == 1 && width == 1 && mask) {
        const float weight = taps.down[0] * taps.right[0];
        each_vector(count, [=](auto at) {
          at.store(out, at.load(out) + weight * at.load(cube + skipped) * at.load(mask + skipped));
        });
      } else if (float* light = buffers[3 + slot]; mask) {
        each_vector(cols, [=](auto at) { at.store(light, at.load(cube) * at.load(mask)); });
      } else {
        std::copy_n(cube, cols, light);
      }
    }
    if (height == 1 && width == 1 && job.mask) continue;

    const Range above = Range{source - rows + 1, source + 1}.within(0, height);
    const auto light_of = [=](int tap) { return buffers[3 + slot - tap + (tap > slot ? height : 0)]; };
    if (width == 1) {
      weighted_sum(
          count, taps.down, above, [=](int tap) { return light_of(tap) + skipped; },
          [=, weight = taps.right[0]](auto at, Vec sum) { at.store(out, at.load(out) + weight * sum); });
      continue;
    }
    weighted_sum(cols, taps.down, above, light_of, [=](auto at, Vec sum) { at.store(filtered, sum); });
    weighted_sum(
        count, taps.right, {0, width}, [=](int tap) { return filtered + skipped - tap; },
        [=](auto at, Vec sum) { at.store(out, at.load(out) + sum); });
  }
}

// Calls `finish(place, value)` with what each vector of one row of a band sees of the image.
template <typename Finish>
CASSI_INLINE void gather_row(const Gather& job, int64_t sample, int band, int row, float* buffer, Finish finish) {
  const int width = job.stencil.width, cols = job.geometry.cols, length = cols + width - 1;
  const Taps taps = job.stencil.of(band);
  const int top = row + taps.origin.row, left = taps.origin.col;
  const Range below = Range{-top, job.image.rows - top}.within(0, job.stencil.height);
  const Range seen = Range{-left, job.image.cols - left}.within(0, length);
  const float* const corner = job.image.at(sample, 0, {0, 0});
  const auto image_row = [=, stride = job.image.row_stride](int tap) {
    return corner + ((top + tap) * stride + left + seen.first);
  };
  if (width == 1 && seen.end - seen.first == cols)
    return weighted_sum(cols, taps.down, below, image_row,
                        [=, weight = taps.right[0]](auto at, Vec sum) { finish(at, weight * sum); });

  if (seen.end - seen.first < length) std::fill_n(buffer, length, 0.0f);
  weighted_sum(seen.end - seen.first, taps.down, below, image_row,
               [=](auto at, Vec sum) { at.store(buffer + seen.first, sum); });
  weighted_sum(cols, taps.right, {0, width}, [=](int tap) { return buffer + tap; }, finish);
}

}  // namespace

void run(const Scatter& job, const Launch& launch) {
  // A strip's sums stay in the cache while the bands go by. The rows above it are masked twice, so it is not too low.
  const int rows = std::max(32, 8 * job.stencil.height), strips = (job.out.rows + rows - 1) / rows;
  const int threads = std::max<int>(1, std::min<int64_t>(launch.context, job.out.rows / 8));
  const int count = (strips + threads - 1) / threads * threads;
  each_row(padded(job.geometry, job.stencil), launch, job.out.batch, count, 3 + job.stencil.height,
           [&](int64_t sample, int index, Buffers buffers) {
             const auto edge = [&](int64_t number) { return static_cast<int>(number * job.out.rows / count); };
             const Range strip{edge(index), edge(index + 1)};
             std::fill_n(job.out.at(sample, 0, {strip.first, 0}), int64_t{strip.end - strip.first} * job.out.cols, 0.f);
             for (int band = 0; band < job.geometry.bands; ++band) scatter_band(job, sample, band, strip, buffers);
           });
}

void run(const Gather& job, const Launch& launch) {
  const View& out = job.out;
  const int64_t samples = out.batch == 1 ? job.geometry.batch : 1;  // that add up in one plane of the output
  const int bands = out.bands == 1 ? job.geometry.bands : 1;
  const bool streaming = transpose_exceeds_cache(out, job.cube, job.base);
  const auto gather = [&](int64_t plane, int row, Buffers buffers) {
    const int64_t out_sample = plane / out.bands;
    const int out_band = plane % out.bands;
    const OutputRow sum(out, out_sample, out_band, row, streaming, buffers[0]);
    const float* before = job.base ? read(job.base, out_sample, out_band, {row, 0}, 0, out.cols, buffers[1]) : nullptr;
    if (!samples) std::fill_n(sum.values, out.cols, 0.0f);
    for (int64_t sample = out_sample; sample < out_sample + samples; ++sample)
      for (int band = out_band; band < out_band + bands; ++band, before = sum.values) {
        const float* cube = job.cube ? read(job.cube, sample, band, {row, 0}, 0, out.cols, buffers[2]) : nullptr;
        gather_row(job, sample, band, row, buffers[3], [=, to = sum.values](auto at, Vec seen) {
          const Vec term = cube ? seen * at.load(cube) : seen;
          at.store(to, before ? at.load(before) + term : term);
        });
      }
  };
  each_row(padded(job.geometry, job.stencil), launch, out.batch * out.bands, out.rows, 4, gather, out.bands);
}

}  // namespace cassi::physics
