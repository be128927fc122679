// The exact GELU on vectors, to float32 accuracy. It passes NaN on.
// With Q the normal distribution's tail beyond t = |x|, it is max(0, x) − t Q(t).
#pragma once

#include <cmath>

#include "cpu/fused/functions.h"

namespace cassi::fused {

struct ValueAndSlope {
  Vec value, slope;
};

#if defined(__AVX512F__)

// One instruction looks up any of 32 values here, so short cubics cost half as much as one long formula. Straight
// pieces are `Rough`: within 7e-4, and 2e-3 for the slope, which is about what rounding to bfloat16 costs.
template <bool Rough>
class Gelu {
 public:
  Gelu() {
    static const Tables tables = tabulate();
    tables_ = tables;
  }

  CASSI_INLINE Vec value(Vec x) const { return with_slope(x).value; }

  CASSI_INLINE ValueAndSlope with_slope(Vec x) const {
    constexpr float kRounder = 12582912;  // leaves a rounded number in the low bits
    const Vec t = min(splat((kPieces - 1) / kPerUnit), abs(x)), piece = t * kPerUnit + kRounder;
    const auto evaluate = [&](const Pieces& c) CASSI_LAMBDA {
      const auto term = [&](int n)
                            CASSI_LAMBDA { return (Vec)_mm512_permutex2var_ps(c[n][0], (__m512i)piece, c[n][1]); };
      Vec sum = term(kDegree);
      CASSI_UNROLL
      for (int n = kDegree - 1; n >= 0; --n) sum = sum * t + term(n);
      return sum;
    };
    const Vec below_zero = evaluate(tables_.slope);
    return {max(Vec{}, x) - t * evaluate(tables_.tail), x > 0 ? 1 - below_zero : below_zero};
  }

 private:
  static constexpr int kPieces = 2 * kLanes, kDegree = Rough ? 1 : 3;
  static constexpr float kPerUnit = 5.5;  // the last piece is zero, where Q is below 2e-8
  using Pieces = Vec[kDegree + 1][2];

  struct Tables {
    Pieces tail, slope;  // as cubics, Q within 2e-7 and (t Q)′ within 2e-6
  };

  static Tables tabulate() {
    Tables tables{};
    for (int piece = 0; piece < kPieces - 1; ++piece) {
      const double t = piece / double{kPerUnit};
      double q[6] = {std::erfc(t * M_SQRT1_2) / 2, -std::exp(-t * t / 2) / std::sqrt(2 * M_PI)}, slope[5];
      for (int n = 2; n < 6; ++n) q[n] = -t * q[n - 1] - (n - 2) * q[n - 2];  // derivatives, by Hermite's recurrence
      for (int n = 0; n < 5; ++n) slope[n] = (n + 1) * q[n] + t * q[n + 1];
      fit(tables.tail, piece, q);
      fit(tables.slope, piece, slope);
    }
    return tables;
  }

  // Taylor's series around the piece's middle, with the first power that is left out replaced by the closest lower
  // ones.
  static void fit(Pieces& pieces, int piece, const double* derivatives) {
    constexpr double kSquare = 0.25 / (kPerUnit * kPerUnit);  // of half a piece
    double terms[5], scale = 1;
    for (int n = 0; n < 5; scale /= ++n) terms[n] = derivatives[n] * scale;
    if constexpr (Rough)
      terms[0] += terms[2] * kSquare / 2;
    else
      terms[2] += terms[4] * kSquare, terms[0] -= terms[4] * kSquare * kSquare / 8;
    for (int lowest = 0; lowest < kDegree; ++lowest)  // to powers of t itself
      for (int n = kDegree - 1; n >= lowest; --n) terms[n] -= terms[n + 1] * piece / kPerUnit;
    for (int n = 0; n <= kDegree; ++n) pieces[n][piece / kLanes][piece % kLanes] = terms[n];
  }

  Tables tables_;
};

#else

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

template <bool>
struct Gelu {
  CASSI_INLINE Vec value(Vec x) const {
    const Vec t = tail::distance(x);
    return max(Vec{}, x) - t / tail::sixteenth_power(tail::base(t));
  }

  // The density is the tail's own derivative, so this needs no exp.
  CASSI_INLINE ValueAndSlope with_slope(Vec x) const {
    const Vec t = tail::distance(x), inverse = 1 / tail::base(t), beyond = tail::sixteenth_power(inverse);
    const Vec below_zero = beyond - t * tail::base_slope(t) * inverse * beyond;
    return {max(Vec{}, x) - t * beyond, x > 0 ? 1 - below_zero : below_zero};
  }
};

#endif

}  // namespace cassi::fused
