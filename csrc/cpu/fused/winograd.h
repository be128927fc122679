// Winograd's F(4, 3) along one axis: four results of a three-tap filter from six products (Lavin and Gray, CVPR 2016).
// The points are 0, ±√½, ±√2 and ∞, which round less than the usual ±1 and ±2.
#pragma once

#include <array>

#include "cpu/fused/work.h"

namespace cassi::fused::winograd {

constexpr int kResults = 4, kTaps = 3, kPoints = kResults + kTaps - 1;
constexpr float kSmall = 0.70710678f, kLarge = 1.41421356f;
constexpr float kSmallShare = -2.f / 3, kLargeShare = 1.f / 6;  // 1 / Π (the point − each other finite point)

template <size_t Count>
using Line = std::array<Vec, Count>;

CASSI_INLINE Line<kPoints> from_pixels(const Line<kPoints>& d) {
  const Vec small_even = d[4] - 2 * d[2], small_odd = d[3] - 2 * d[1];
  const Vec large_even = d[4] - 0.5f * d[2], large_odd = d[3] - 0.5f * d[1];
  return {d[0] + d[4] - 2.5f * d[2],       small_even + kSmall * small_odd, small_even - kSmall * small_odd,
          large_even + kLarge * large_odd, large_even - kLarge * large_odd, d[1] + d[5] - 2.5f * d[3]};
}

CASSI_INLINE Line<kPoints> from_taps(const Line<kTaps>& g) {
  const Vec small_even = kSmallShare * (g[0] + 0.5f * g[2]), small_odd = kSmallShare * kSmall * g[1];
  const Vec large_even = kLargeShare * (g[0] + 2 * g[2]), large_odd = kLargeShare * kLarge * g[1];
  return {g[0], small_even + small_odd, small_even - small_odd, large_even + large_odd, large_even - large_odd, g[2]};
}

CASSI_INLINE Line<kResults> to_results(const Line<kPoints>& m) {
  const Vec small_even = m[1] + m[2], small_odd = kSmall * (m[1] - m[2]);
  const Vec large_even = m[3] + m[4], large_odd = kLarge * (m[3] - m[4]);
  return {m[0] + small_even + large_even, small_odd + large_odd, 0.5f * small_even + 2 * large_even,
          m[5] + 0.5f * small_odd + 2 * large_odd};
}

// The adjoints of the last two, for the filter's gradient.
CASSI_INLINE Line<kPoints> from_results(const Line<kResults>& r) {
  const Vec small_even = r[0] + 0.5f * r[2], small_odd = r[1] + 0.5f * r[3];
  const Vec large_even = r[0] + 2 * r[2], large_odd = r[1] + 2 * r[3];
  return {r[0],
          small_even + kSmall * small_odd,
          small_even - kSmall * small_odd,
          large_even + kLarge * large_odd,
          large_even - kLarge * large_odd,
          r[3]};
}

CASSI_INLINE Line<kTaps> to_taps(const Line<kPoints>& m) {
  const Vec small = kSmallShare * (m[1] + m[2]), large = kLargeShare * (m[3] + m[4]);
  return {m[0] + small + large, kSmallShare * kSmall * (m[1] - m[2]) + kLargeShare * kLarge * (m[3] - m[4]),
          m[5] + 0.5f * small + 2 * large};
}

// Transforms the square whose lines are read(i) along both axes, and calls write(j, line) with each line across them.
template <size_t From, size_t To, Line<To> Transform(const Line<From>&), typename Read, typename Write>
CASSI_INLINE void along_both_axes(Read read, Write write) {
  Line<From> halfway[To];
  CASSI_UNROLL
  for (size_t i = 0; i < From; ++i) {
    const Line<To> line = Transform(read(i));
    CASSI_UNROLL
    for (size_t j = 0; j < To; ++j) halfway[j][i] = line[j];
  }
  CASSI_UNROLL
  for (size_t j = 0; j < To; ++j) write(j, Transform(halfway[j]));
}

}  // namespace cassi::fused::winograd
