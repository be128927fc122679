// The tridiagonal solve of fractional offsets on the CPU.
#include "cpu/physics/rows.h"
#include "physics/tridiagonal.h"

namespace cassi::physics {
namespace {

void fill_gram(const Solve& job, const Offset* offsets, int64_t sample, int row, float* buffer) {
  std::fill_n(gram_at(job, sample, {row, 0}), 2 * int64_t{job.geometry.cols}, 0.0);
  for (int band = 0; band < job.geometry.bands; ++band)
    for (int tap = 0; tap < offsets[band].taps(); ++tap) {
      const int shift = offsets[band].whole + tap;
      const Span lit = job.geometry.lit_span(row, shift);
      if (!lit.count) continue;
      const float* mask = read(job.mask, sample, band, {row, lit.first}, shift, lit.count, buffer);
      const GramWeights weights(offsets[band], tap);
      double* gram = gram_at(job, sample, {row, lit.first});
#pragma omp simd
      for (int64_t col = 0; col < lit.count; ++col) weights.add(mask[col], gram[2 * col], gram[2 * col + 1]);
    }
}

}  // namespace

void run(const Solve& job, const Launch& launch) {
  const Geometry& geometry = job.geometry;
  each_row(geometry, launch, job.mask.batch, geometry.rows, 1, [&](int64_t sample, int row, Buffers buffers) {
    fill_gram(job, launch.offsets.data(), sample, row, buffers[0]);
  });

  constexpr int kTogether = 8;
  const int lines = line_count(geometry), groups = (lines + kTogether - 1) / kTogether;
  const int64_t per_line = 2 * int64_t{geometry.vertical ? geometry.rows : geometry.cols};
  each_row(geometry, launch, geometry.batch, groups, 0, [&](int64_t sample, int group, Buffers) {
    const int first = group * kTogether;
    double* scratch = job.scratch + (sample * lines + first) * per_line;
    if (first + kTogether <= lines)
      solve_lines<kTogether>(job, sample, first, scratch, kTogether);
    else
      for (int line = first; line < lines; ++line) solve_lines<1>(job, sample, line, scratch, 1);
  });
}

}  // namespace cassi::physics
