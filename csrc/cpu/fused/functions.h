// exp, the sigmoid and tanh on vectors, to float32 accuracy. Each passes NaN on.
#pragma once

#include "cpu/fused/work.h"

namespace cassi::fused {

template <size_t Count>
CASSI_INLINE Vec polynomial(Vec x, const float (&highest_first)[Count]) {
  Vec value = splat(highest_first[0]);
  CASSI_UNROLL
  for (size_t i = 1; i < Count; ++i) value = value * x + highest_first[i];
  return value;
}

// exp stops at e^±80, which keeps results and their reciprocals clear of denormals.
constexpr float kSaturated = 80;
CASSI_INLINE Vec saturated(Vec x) { return min(splat(kSaturated), max(splat(-kSaturated), x)); }

CASSI_INLINE Vec exponential(Vec x) {
  x = saturated(x);
  constexpr float kRounder = 12582912 + 127;  // leaves round(x / ln 2) + 127 in the low bits
  const Vec biased = x * 1.44269504f + kRounder, power = biased - kRounder;
  const Vec rest = x - power * 0.693359375f + power * 2.12194440e-4f;
  using Bits = uint32_t __attribute__((vector_size(sizeof(Vec))));
  return polynomial(rest, {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 0.5f, 1, 1}) * (Vec)((Bits)biased << 23);
}

CASSI_INLINE Vec sigmoid_of(Vec x) { return 1 / (1 + exponential(-x)); }

// Near zero the difference would cancel, and Taylor's series takes over.
CASSI_INLINE Vec tanh_of(Vec x) {
  const Vec series = x * polynomial(x * x, {-1382 / 155925.f, 62 / 2835.f, -17 / 315.f, 2 / 15.f, -1 / 3.f, 1});
  return abs(x) < 0.4f ? series : 1 - 2 / (1 + exponential(2 * x));
}

}  // namespace cassi::fused
