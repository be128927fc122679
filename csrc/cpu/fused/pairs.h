// Two bfloat16 numbers in the place of one float. One instruction multiplies both, and adds them to a float32 sum.
#pragma once

#include "cpu/fused/lanes.h"

namespace cassi::fused {

#if defined(__AVX512BF16__)

constexpr bool kHasPairs = true;

// The lanes of `low` and then those of `high`, rounded to nearest even: neighbouring lanes form a pair.
CASSI_INLINE Vec narrowed(Vec low, Vec high) { return (Vec)_mm512_cvtne2ps_pbh(high, low); }

// Each lane pairs a's value with b's.
CASSI_INLINE Vec paired(Vec a, Vec b) {
  return (Vec)_mm512_permutexvar_epi16((__m512i)(lane_numbers() * 0x10001 + (kLanes << 16)), (__m512i)narrowed(a, b));
}

CASSI_INLINE Vec add_pairs(Vec sum, Vec a, Vec b) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }

// A pair may start in the middle of a float, and it is no number to do arithmetic on.
CASSI_INLINE Vec splat_pair(const float* from) {
  int32_t bits;
  std::memcpy(&bits, reinterpret_cast<const char*>(from), sizeof bits);
  return (Vec)(IntVec{} + bits);
}

#else

// Never called: they only let the steps' templates compile.
constexpr bool kHasPairs = false;
Vec narrowed(Vec low, Vec high), paired(Vec a, Vec b), add_pairs(Vec sum, Vec a, Vec b), splat_pair(const float* from);

#endif

// Of floats, or of pairs.
template <bool Paired>
CASSI_INLINE Vec add_product(Vec sum, Vec weight, Vec x) {
  if constexpr (Paired)
    return add_pairs(sum, weight, x);
  else
    return sum + weight * x;
}

template <bool Paired>
CASSI_INLINE Vec splat_weight(const float* from) {
  if constexpr (Paired)
    return splat_pair(from);
  else
    return splat(*from);
}

// A row of pairs from so many bfloat16 numbers further on.
CASSI_INLINE float* after_halves(const float* pairs, Index count) {
  return reinterpret_cast<float*>(reinterpret_cast<uintptr_t>(pairs) + count * sizeof(uint16_t));
}

// Whether this module has them, and the processor too.
bool runs_pairs();

constexpr Index pairs_in(Index count) { return (count + 1) / 2; }

}  // namespace cassi::fused
