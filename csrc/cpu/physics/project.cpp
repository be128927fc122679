// Φ and the GAP projection on the CPU, one detector row at a time, whichever way the dispersion runs.
#include "cpu/physics/rows.h"

namespace cassi::physics {
namespace {

// What one tap of one band brings to a detector row: `lit.count` values of the cube and of the mask.
struct Ray {
  const float *cube, *mask;
  Span lit;
  float weight;
};

// Reads the rays of a detector row, keeping converted rows in two buffers for each.
class RayReader {
 public:
  CASSI_INLINE RayReader(const Geometry& geometry, const View& cube, const View& mask, int64_t sample, int row,
                         Buffers buffers)
      : geometry_(geometry), cube_(cube), mask_(mask), sample_(sample), row_(row), buffers_(buffers) {}

  CASSI_INLINE Ray operator()(int index, int band, int shift, float weight) {
    const Span lit = geometry_.lit_span(row_, shift);
    if (!lit.count) return {nullptr, nullptr, lit, weight};
    const Pixel start{row_, lit.first};
    if (const void* source = mask_.at(sample_, band, start, shift); source != mask_source_) {
      mask_source_ = source;
      mask_row_ = fetch(mask_, band, start, shift, lit.count, buffers_[2 * index + 1]);
    }
    return {fetch(cube_, band, start, shift, lit.count, buffers_[2 * index]), mask_row_, lit, weight};
  }

 private:
  CASSI_INLINE const float* fetch(const View& view, int band, Pixel start, int shift, int count, float* buffer) const {
    if (view.dtype != DType::kFloat32) prefetch_below(view, sample_, band, start, shift, count);
    return read(view, sample_, band, start, shift, count, buffer);
  }

  const Geometry geometry_;
  const View cube_, mask_;
  int64_t sample_;
  int row_;
  Buffers buffers_;
  const void* mask_source_ = nullptr;  // a mask that the bands share is converted once
  const float* mask_row_ = nullptr;
};

CASSI_INLINE bool is_plain(const View& view) { return view.dtype == DType::kFloat32 && view.col_stride == 1; }

// How far ahead to prefetch: a row of each band is too short a run for the processor to find out by itself.
CASSI_INLINE int64_t next_row(const View& view) { return is_plain(view) ? view.row_stride : 0; }

// Calls `finish(place, Σ weight mask cube, Σ mask²)` for each vector of a detector row. The sums stay in registers.
template <bool Prefetch, bool Weighted, typename Finish>
CASSI_INLINE void sum_rays(const Ray* rays, int count, int cols, int64_t cube_ahead, int64_t mask_ahead,
                           Finish finish) {
  constexpr int kVectors = 4, kWidth = kVectors * simd::kLanes;
  for (int first = 0; first < cols; first += kWidth) {
    Vec sums[kVectors] = {}, grams[kVectors] = {};
    for (const Ray* ray = rays; ray < rays + count; ++ray) {
      const int start = first - ray->lit.first, length = ray->lit.count;
      const auto add = [&](auto load) __attribute__((always_inline)) {
#pragma GCC unroll 4
        for (int k = 0; k < kVectors; ++k) {
          const int col = start + k * simd::kLanes;
          const Vec weights = load(ray->mask, col), values = load(ray->cube, col);
          sums[k] += weights * (Weighted ? ray->weight * values : values);
          grams[k] += weights * weights;
          if (Prefetch && k * simd::kLanes % kLineFloats == 0) {
            prefetch(ray->cube + col + cube_ahead);
            if (mask_ahead) prefetch(ray->mask + col + mask_ahead);
          }
        }
      };
      if (start >= 0 && start + kWidth <= length)
        add([](const float* row, int col) { return simd::load(row + col); });
      else if (start + kWidth > 0 && start < length && length)
        add([=](const float* row, int col) { return load_inside(row, col, length); });
    }
#pragma GCC unroll 4
    for (int k = 0; k < kVectors; ++k) {
      const int col = first + k * simd::kLanes;
      if (col + simd::kLanes <= cols)
        finish(WholeVector{col}, sums[k], grams[k]);
      else if (col < cols)
        finish(LastVector{col, cols - col}, sums[k], grams[k]);
    }
  }
}

// A cube that exceeds the cache is prefetched while it is summed and written past the cache. A smaller one is
// prefetched while it is written, as masks are. Plain says that the cube and the mask need no conversion.
template <bool Streaming, bool Plain>
void project_row(const Project& given, const Offset* offsets, int64_t sample, int row, Ray* rays, Buffers buffers) {
  Project job = given;  // no store can change a copy, so its address arithmetic leaves the loops
  if (Plain) {
    job.cube.dtype = job.mask.dtype = job.out.dtype = DType::kFloat32;
    job.cube.col_stride = job.mask.col_stride = job.out.col_stride = 1;
  }
  const Geometry& geometry = job.geometry;
  RayReader ray_of(geometry, job.cube, job.mask, sample, row, {buffers[2], buffers.pitch});
  for (int band = 0; band < geometry.bands; ++band) rays[band] = ray_of(band, band, offsets[band].whole, 1);

  const float* image = job.image ? read(job.image, sample, 0, {row, 0}, 0, geometry.cols, buffers[0]) : nullptr;
  const float* gram = job.gram ? read(job.gram, sample, 0, {row, 0}, 0, geometry.cols, buffers[1]) : nullptr;
  const float penalty = job.penalty.of(sample), sign = image ? 1 : -1;
  float *dual = job.dual.at(sample, 0, {row, 0}), *step = buffers[0];
  const auto finish = [=](auto at, Vec sum, Vec own_gram) {
    const Vec value = divide(image ? at.load(image) - sum : sum, (gram ? at.load(gram) : own_gram) + penalty);
    at.store(dual, value);
    at.store(step, sign * value);
  };
  sum_rays<Streaming, false>(rays, geometry.bands, geometry.cols, next_row(job.cube), 0, finish);

  const int cols = job.out.cols;
  for (int band = 0; band < geometry.bands; ++band) {
    const Ray ray = rays[band];
    if (!ray.lit.count && !job.out.sheared) continue;
    const int shift = offsets[band].whole;
    const Pixel start{row, ray.lit.first}, own = geometry.moved(start, -job.out.lead(shift));
    if (!Streaming) prefetch_below(job.cube, sample, band, start, shift, ray.lit.count);
    if (job.mask.band_stride) prefetch_below(job.mask, sample, band, start, shift, ray.lit.count);
    if (!Plain && job.out.dtype != DType::kFloat32) prefetch_below(job.out, sample, band, start, shift, ray.lit.count);
    const float* steps = step + ray.lit.first;
    const auto corrected = [=](auto at) { return at.load(ray.cube) + at.load(ray.mask) * at.load(steps); };
    if (Streaming && Plain && ray.lit.count == cols) {
      stream(job.out.at(sample, band, start, shift), cols, corrected);
      continue;
    }
    const OutputRow out(job.out, sample, band, own.row, Streaming, buffers[1]);
    if (ray.lit.count < cols) {  // a sheared cube keeps its margins
      const float* whole = read(job.cube, sample, band, {row, 0}, 0, cols, out.values);
      if (whole != out.values) std::copy_n(whole, cols, out.values);
    }
    float* to = out.values + own.col;
    each_vector(ray.lit.count, [=](auto at) { at.store(to, corrected(at)); });
  }
}

// Without dispersion, as for a sheared cube and mask, dense planes can be cut into other rows. Rows of whole cache
// lines need no partial loads, and all of them can be streamed.
Project with_aligned_rows(Project job) {
  Geometry& geometry = job.geometry;
  const int64_t pixels = int64_t{geometry.rows} * geometry.cols;
  const bool dispersed = geometry.scene_length != (geometry.vertical ? geometry.rows : geometry.cols);
  if (dispersed || geometry.cols % kLineFloats == 0 || pixels > INT32_MAX) return job;
  const auto views = {&job.out, &job.dual, &job.cube, &job.image, &job.mask, &job.gram};
  for (const View* view : views)
    if (*view && (view->col_stride != 1 || view->row_stride != geometry.cols)) return job;
  for (int cols = 256; cols <= 1024; cols += kLineFloats) {
    if (pixels % cols) continue;
    const int rows = static_cast<int>(pixels / cols);
    geometry = {geometry.batch, geometry.bands, rows, cols, cols, false};
    for (View* view : views) view->rows = rows, view->row_stride = view->cols = cols;
    break;
  }
  return job;
}

}  // namespace

void run(const Measure& job, const Launch& launch) {
  const Geometry& geometry = job.geometry;
  int taps = 0;
  for (const Offset offset : launch.offsets) taps += offset.taps();
  const int64_t mask_ahead = job.mask.band_stride ? next_row(job.mask) : 0;
  const auto measure_row = [&, rays = std::vector<Ray>(taps)](int64_t sample, int row, Buffers buffers) mutable {
    RayReader ray_of(geometry, job.cube, job.mask, sample, row, buffers);
    for (int band = 0, index = 0; band < geometry.bands; ++band) {
      const Offset offset = launch.offsets[band];
      for (int tap = 0; tap < offset.taps(); ++tap, ++index)
        rays[index] = ray_of(index, band, offset.whole + tap, offset.weight(tap, job.power));
    }
    float* out = job.out.at(sample, 0, {row, 0});
    sum_rays<true, true>(rays.data(), taps, geometry.cols, next_row(job.cube), mask_ahead,
                         [=](auto at, Vec sum, Vec) { at.store(out, sum); });
  };
  each_row(geometry, launch, geometry.batch, geometry.rows, 2 * taps, measure_row);
}

void run(const Project& given, const Launch& launch) {
  const Project job = with_aligned_rows(given);
  const Geometry& geometry = job.geometry;
  const bool plain = is_plain(job.cube) && is_plain(job.mask);
  const auto project = exceeds_cache(job.out) ? (plain ? project_row<true, true> : project_row<true, false>)
                                              : (plain ? project_row<false, true> : project_row<false, false>);
  each_row(geometry, launch, geometry.batch, geometry.rows, 2 + 2 * geometry.bands,
           [&, rays = std::vector<Ray>(geometry.bands)](int64_t sample, int row, Buffers buffers) mutable {
             project(job, launch.offsets.data(), sample, row, rays.data(), buffers);
           });
}

}  // namespace cassi::physics
