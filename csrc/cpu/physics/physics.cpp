// The physics kernels on the CPU. They vectorise along rows, whichever way the dispersion runs.

#include "cpu/physics/rows.h"
#include "physics/tridiagonal.h"

namespace cassi::physics {
namespace {

// Detector rows that are worked on together, so that each band is read in long runs and again from the cache.
struct Strips {
  int height, per_sample, rows;

  explicit Strips(const Geometry& geometry) : Strips(geometry, geometry.rows) {}

  Strips(const Geometry& geometry, int rows) : rows(rows) {
    constexpr int kPixels = 2048;
    height = std::clamp(kPixels / std::max(geometry.cols, 1), 1, 32);
    per_sample = (rows + height - 1) / height;
  }

  int64_t sample(int64_t task) const { return task / per_sample; }

  Span span(int64_t task) const {
    const int first = task % per_sample * height;
    return {first, std::min(height, rows - first)};
  }
};

// Calls `visit(row, lit columns)` for the rows of a strip on which a band lands when moved by `shift`.
template <typename Visit>
CASSI_INLINE void each_lit_row(const Geometry& geometry, Span strip, int shift, Visit visit) {
  for (int row = strip.first; row < strip.first + strip.count; ++row)
    if (const Span lit = geometry.lit_span(row, shift); lit.count) visit(row, lit);
}

// A row of Sᵀimage, whose first tap is at `start`.
CASSI_INLINE const float* gather(const Spread& job, const View& image, int64_t sample, Offset offset, Pixel start,
                                 int count, float* buffer, float* spare) {
  const float* near = read(image, sample, 0, start, 0, count, buffer);
  if (offset.taps() == 1) return near;
  const float* far = read(image, sample, 0, job.geometry.moved(start, 1), 0, count, spare);
  const float near_weight = offset.weight(0, job.power), far_weight = offset.weight(1, job.power);
  each_vector(count, [=](auto at) { at.store(buffer, near_weight * at.load(near) + far_weight * at.load(far)); });
  return buffer;
}

// Adds one band of one sample to a row of the output.
CASSI_INLINE void add_spread(const Spread& job, int64_t sample, int band, Offset offset, int out_row, float* out,
                             Buffers buffers) {
  const Pixel origin = job.geometry.moved({out_row, 0}, job.out.lead(offset.whole));
  const Span lit = job.geometry.lit_span(origin.row, offset.whole);
  if (!lit.count) return;
  const Pixel start{origin.row, lit.first};
  const auto row_of = [&](const View& view, float* buffer) {
    return read(view, sample, band, start, offset.whole, lit.count, buffer);
  };
  float* sum = out + lit.first - origin.col;
  const float* cube = row_of(job.cube, buffers[1]);
  if (!job.image) return each_vector(lit.count, [=](auto at) { at.store(sum, at.load(sum) + at.load(cube)); });

  const float* image = gather(job, job.image, sample, offset, start, lit.count, buffers[2], buffers[3]);
  each_vector(lit.count, [=](auto at) { at.store(sum, at.load(sum) + at.load(cube) * at.load(image)); });
  if (!job.other_image) return;

  const float* other_image = gather(job, job.other_image, sample, offset, start, lit.count, buffers[4], buffers[3]);
  const float* other_cube = row_of(job.other_cube, buffers[1]);
  const float* mask = job.mask ? row_of(job.mask, buffers[3]) : nullptr;
  each_vector(lit.count, [=](auto at) {
    const Vec factor = mask ? at.load(other_cube) + 2 * at.load(mask) * at.load(image) : at.load(other_cube);
    at.store(sum, at.load(sum) - factor * at.load(other_image));
  });
}

// Fills a strip of job.dual. `grams` has a row for each of the strip's.
void find_dual(const Project& job, const Offset* offsets, int64_t sample, Span strip, Buffers buffers, Buffers sums,
               Buffers grams) {
  const Geometry& geometry = job.geometry;
  std::fill_n(sums.data, strip.count * sums.pitch, 0.0f);
  std::fill_n(grams.data, strip.count * grams.pitch, 0.0f);
  for (int band = 0; band < geometry.bands; ++band) {
    const int shift = offsets[band].whole;
    each_lit_row(geometry, strip, shift, [&](int row, Span lit) {
      const float* cube = read(job.cube, sample, band, {row, lit.first}, shift, lit.count, buffers[0]);
      const float* mask = read(job.mask, sample, band, {row, lit.first}, shift, lit.count, buffers[1]);
      float *sum = sums[row - strip.first] + lit.first, *gram = grams[row - strip.first] + lit.first;
      each_vector(lit.count, [=](auto at) {
        const Vec weight = at.load(mask);
        at.store(sum, at.load(sum) + weight * at.load(cube));
        at.store(gram, at.load(gram) + weight * weight);
      });
    });
  }
  const float penalty = job.penalty.of(sample);
  for (int row = strip.first; row < strip.first + strip.count; ++row) {
    const auto row_of = [&](const View& image, float* buffer) {
      return read(image, sample, 0, {row, 0}, 0, geometry.cols, buffer);
    };
    const float* sum = sums[row - strip.first];
    const float* gram = job.gram ? row_of(job.gram, buffers[0]) : grams[row - strip.first];
    const float* image = job.image ? row_of(job.image, buffers[1]) : nullptr;
    float* dual = job.dual.at(sample, 0, {row, 0});
    each_vector(geometry.cols, [=](auto at) {
      at.store(dual, divide(image ? at.load(image) - at.load(sum) : at.load(sum), at.load(gram) + penalty));
    });
  }
}

// Writes the rows of one band that land on a strip.
void correct(const Project& job, int64_t sample, int band, int shift, Span strip, Buffers buffers) {
  const float sign = job.image ? 1 : -1;
  const int cols = job.out.cols;
  for (int row = strip.first; row < strip.first + strip.count; ++row) {
    const Span lit = job.geometry.lit_span(row, shift);
    if (!lit.count && !job.out.sheared) continue;
    const Pixel own = job.geometry.moved({row, lit.first}, -job.out.lead(shift));
    const OutputRow out(job.out, sample, band, own.row, buffers[2]);
    const float* cube = read(job.cube, sample, band, {own.row, 0}, 0, cols, buffers[0]);
    if (lit.count < cols) {  // the margins of a sheared cube
      std::copy(cube, cube + own.col, out.values);
      std::copy(cube + own.col + lit.count, cube + cols, out.values + own.col + lit.count);
    }
    const float* mask = read(job.mask, sample, band, {row, lit.first}, shift, lit.count, buffers[1]);
    const float *dual = job.dual.at(sample, 0, {row, lit.first}), *from = cube + own.col;
    float* to = out.values + own.col;
    each_vector(lit.count, [=](auto at) { at.store(to, at.load(from) + sign * at.load(mask) * at.load(dual)); });
  }
}

}  // namespace

void run(const Measure& job, const Launch& launch) {
  const Geometry& geometry = job.geometry;
  const Strips strips(geometry);
  each_task(geometry, launch, geometry.batch * strips.per_sample, 2, [&](int64_t task, Buffers buffers) {
    const int64_t sample = strips.sample(task);
    const Span strip = strips.span(task);
    std::fill_n(job.out.at(sample, 0, {strip.first, 0}), strip.count * geometry.cols, 0.0f);
    for (int band = 0; band < geometry.bands; ++band) {
      const Offset offset = launch.offsets[band];
      for (int tap = 0; tap < offset.taps(); ++tap) {
        const int shift = offset.whole + tap;
        const float weight = offset.weight(tap, job.power);
        each_lit_row(geometry, strip, shift, [&](int row, Span lit) {
          const float* cube = read(job.cube, sample, band, {row, lit.first}, shift, lit.count, buffers[0]);
          const float* mask = read(job.mask, sample, band, {row, lit.first}, shift, lit.count, buffers[1]);
          float* sum = job.out.at(sample, 0, {row, lit.first});
          each_vector(lit.count, [=](auto at) { at.store(sum, at.load(sum) + weight * at.load(mask) * at.load(cube)); });
        });
      }
    }
  });
}

void run(const Spread& job, const Launch& launch) {
  const Geometry& geometry = job.geometry;
  const View& out = job.out;
  const int64_t samples = out.batch == 1 ? geometry.batch : 1;  // that add up in one plane of the output
  const int bands = out.bands == 1 ? geometry.bands : 1;
  const Strips strips(geometry, out.rows);
  const int64_t tasks = out.batch * out.bands * strips.per_sample;
  each_task(geometry, launch, tasks, 5, [&](int64_t task, Buffers buffers) {
    const int64_t out_sample = strips.sample(task) / out.bands;
    const int out_band = strips.sample(task) % out.bands;
    const Span strip = strips.span(task);
    for (int row = strip.first; row < strip.first + strip.count; ++row) {
      const OutputRow sum(out, out_sample, out_band, row, buffers[0]);
      if (job.base)
        std::copy_n(read(job.base, out_sample, out_band, {row, 0}, 0, out.cols, buffers[1]), out.cols, sum.values);
      else
        std::fill_n(sum.values, out.cols, 0.0f);
      for (int64_t sample = out_sample; sample < out_sample + samples; ++sample)
        for (int band = out_band; band < out_band + bands; ++band)
          add_spread(job, sample, band, launch.offsets[band], row, sum.values, buffers);
    }
  });
}

void run(const Project& job, const Launch& launch) {
  const Geometry& geometry = job.geometry;
  const Strips strips(geometry);
  const int64_t tasks = geometry.batch * strips.per_sample;
  each_task(geometry, launch, tasks, 3 + 2 * strips.height, [&](int64_t task, Buffers buffers) {
    const int64_t sample = strips.sample(task);
    const Span strip = strips.span(task);
    const Buffers sums{buffers[3], buffers.pitch}, grams{sums[strips.height], buffers.pitch};
    find_dual(job, launch.offsets.data(), sample, strip, buffers, sums, grams);
    for (int band = 0; band < geometry.bands; ++band)
      correct(job, sample, band, launch.offsets[band].whole, strip, buffers);
  });
}

void run(const Solve& job, const Launch& launch) {
  const Geometry& geometry = job.geometry;
  const Strips strips(geometry);
  each_task(geometry, launch, job.mask.batch * strips.per_sample, 1, [&](int64_t task, Buffers buffers) {
    const int64_t sample = strips.sample(task);
    const Span strip = strips.span(task);
    std::fill_n(gram_at(job, sample, {strip.first, 0}), 2 * int64_t{strip.count} * geometry.cols, 0.0);
    for (int band = 0; band < geometry.bands; ++band) {
      const Offset offset = launch.offsets[band];
      for (int tap = 0; tap < offset.taps(); ++tap) {
        const int shift = offset.whole + tap;
        const double weight = offset.weight(tap), square = weight * weight, cross = tap ? 0 : weight * offset.weight(1);
        each_lit_row(geometry, strip, shift, [&](int row, Span lit) {
          const float* mask = read(job.mask, sample, band, {row, lit.first}, shift, lit.count, buffers[0]);
          double* gram = gram_at(job, sample, {row, lit.first});
#pragma omp simd
          for (int64_t col = 0; col < lit.count; ++col) {
            const double energy = double{mask[col]} * mask[col];
            gram[2 * col] += square * energy;
            gram[2 * col + 1] += cross * energy;
          }
        });
      }
    }
  });

  constexpr int kTogether = 8;
  const int lines = line_count(geometry), groups = (lines + kTogether - 1) / kTogether;
  const int64_t per_line = 2 * int64_t{geometry.vertical ? geometry.rows : geometry.cols};
  each_task(geometry, launch, geometry.batch * groups, 0, [&](int64_t task, Buffers) {
    const int64_t sample = task / groups;
    const int first = task % groups * kTogether;
    double* scratch = job.scratch + (sample * lines + first) * per_line;
    if (first + kTogether <= lines)
      solve_lines<kTogether>(job, sample, first, scratch, kTogether);
    else
      for (int line = first; line < lines; ++line) solve_lines<1>(job, sample, line, scratch, 1);
  });
}

}  // namespace cassi::physics
