// exp, tanh and the exact GELU on vectors, to float32 accuracy. Each passes NaN on.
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

// Abramowitz and Stegun 7.1.28, rescaled: the normal distribution's tail beyond t ≥ 0 is 1 / p(t)^16, within 1.5e-7.
namespace tail {

constexpr double kScale = 1.0442737824274138, kRoot = 0.7071067811865476;  // 2^(1/16) and √½
constexpr float k0 = kScale, k1 = kScale * 0.0705230784 * kRoot, k2 = kScale * 0.0422820123 / 2,
                k3 = kScale * 0.0092705272 * kRoot / 2, k4 = kScale * 0.0001520143 / 4,
                k5 = kScale * 0.0002765672 * kRoot / 4, k6 = kScale * 0.0000430638 / 8;

// Beyond 10 the tail no longer counts, and its powers would overflow.
CASSI_INLINE Vec distance(Vec x) { return min(splat(10), abs(x)); }
CASSI_INLINE Vec base(Vec t) { return polynomial(t, {k6, k5, k4, k3, k2, k1, k0}); }
CASSI_INLINE Vec base_slope(Vec t) { return polynomial(t, {96 * k6, 80 * k5, 64 * k4, 48 * k3, 32 * k2, 16 * k1}); }

CASSI_INLINE Vec sixteenth_power(Vec x) {
  x *= x, x *= x, x *= x;
  return x * x;
}

}  // namespace tail

CASSI_INLINE Vec gelu_of(Vec x) {
  const Vec t = tail::distance(x);
  return max(Vec{}, x) - t / tail::sixteenth_power(tail::base(t));
}

struct ValueAndSlope {
  Vec value, slope;
};

// The density is the tail's own derivative, so this needs no exp.
CASSI_INLINE ValueAndSlope gelu_with_slope(Vec x) {
  const Vec t = tail::distance(x), inverse = 1 / tail::base(t), beyond = tail::sixteenth_power(inverse);
  const Vec below_zero = beyond - t * tail::base_slope(t) * inverse * beyond;
  return {max(Vec{}, x) - t * beyond, x > 0 ? 1 - below_zero : below_zero};
}

}  // namespace cassi::fused
