// The pseudo-inverse of a tridiagonal ΦΦᵀ + penalty, as `_solve_gram` in definitions.py explains it.
#pragma once

#include <cmath>

#include "physics/jobs.h"

namespace cassi::physics {

CASSI_SHARED int line_count(const Geometry& geometry) { return geometry.vertical ? geometry.cols : geometry.rows; }

CASSI_SHARED double* gram_at(const Solve& job, int64_t mask, Pixel pixel) {
  return job.gram + 2 * ((mask * job.geometry.rows + pixel.row) * job.geometry.cols + pixel.col);
}

// What one tap of a band adds to ΦΦᵀ. In float64, so that a singular matrix stays far closer to singular than kSingular.
struct GramWeights {
  double square, cross;

  CASSI_SHARED GramWeights(Offset offset, int tap)
      : square(double{offset.weight(tap)} * offset.weight(tap)),
        cross(tap ? 0 : double{offset.weight(0)} * offset.weight(1)) {}

  CASSI_SHARED void add(double mask, double& diagonal, double& beside) const {
    diagonal += square * (mask * mask);
    beside += cross * (mask * mask);
  }
};

// Solves Lines neighbouring lines along the dispersion at once, which hides the latency of each one's recurrence.
// A line's consecutive values lie `pitch` apart in `scratch`.
template <int Lines>
CASSI_SHARED void solve_lines(const Solve& job, int64_t sample, int first_line, double* scratch, int64_t pitch) {
  const Geometry& geometry = job.geometry;
  const int length = geometry.vertical ? geometry.rows : geometry.cols;
  const int64_t mask = job.mask.batch == 1 ? 0 : sample;
  const double penalty = job.penalty.of(sample);
  const auto pixel = [&](int line, int k) {
    return geometry.vertical ? Pixel{k, first_line + line} : Pixel{first_line + line, k};
  };
  const auto diagonal = [&](int line, int k) { return gram_at(job, mask, pixel(line, k))[0] + penalty; };
  const auto beside = [&](int line, int k) { return gram_at(job, mask, pixel(line, k))[1]; };
  double* inverse_pivots = scratch;
  double* solution = scratch + length * pitch;

  double damping[Lines];
  for (int line = 0; line < Lines; ++line) damping[line] = kDark;
  for (int k = 0; k < length; ++k)
    for (int line = 0; line < Lines; ++line) {
      const double candidate = kSingular * std::fabs(diagonal(line, k));
      damping[line] = candidate > damping[line] ? candidate : damping[line];
    }

  // First u = (A + δ)⁻¹ b, then (A + δ)⁻¹ (b − δu).
  for (int pass = 0; pass < 2; ++pass) {
    double carried[Lines] = {}, fill[Lines] = {};
    for (int k = 0; k < length; ++k)
      for (int line = 0; line < Lines; ++line) {
        double &inverse = inverse_pivots[k * pitch + line], &value = solution[k * pitch + line];
        double rhs = *job.dual.at(sample, 0, pixel(line, k));
        if (pass == 0) {
          inverse = 1 / (diagonal(line, k) + damping[line] - fill[line]);
          fill[line] = beside(line, k) * beside(line, k) * inverse;
        } else {
          rhs -= damping[line] * value;
        }
        value = (rhs - carried[line]) * inverse;
        carried[line] = beside(line, k) * value;
      }
    double next[Lines] = {};
    for (int k = length - 1; k >= 0; --k)
      for (int line = 0; line < Lines; ++line) {
        double& value = solution[k * pitch + line];
        next[line] = value -= beside(line, k) * inverse_pivots[k * pitch + line] * next[line];
        if (pass == 1) *job.dual.at(sample, 0, pixel(line, k)) = std::fabs(diagonal(line, k)) < kDark ? 0 : value;
      }
  }
}

}  // namespace cassi::physics
