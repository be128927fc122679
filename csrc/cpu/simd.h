// One vector type on the GCC/Clang extensions, as wide as the instruction set that this file is compiled for.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#define CASSI_INLINE inline __attribute__((always_inline))

namespace cassi::simd {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(kLanes * sizeof(float))));
using IntVec = int32_t __attribute__((vector_size(kLanes * sizeof(float))));

CASSI_INLINE Vec splat(float value) { return value - Vec{}; }

CASSI_INLINE Vec load(const float* from) {
  Vec vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

CASSI_INLINE void store(float* to, Vec vector) { std::memcpy(to, &vector, sizeof vector); }

template <size_t... Lane>
CASSI_INLINE IntVec lane_numbers(std::index_sequence<Lane...>) {
  return IntVec{static_cast<int32_t>(Lane)...};
}

// 0, 1, 2, ...
CASSI_INLINE IntVec lane_numbers() { return lane_numbers(std::make_index_sequence<kLanes>{}); }

// Touches only the first `count` floats (0 to kLanes); the other lanes are zero.
CASSI_INLINE Vec load_first(const float* from, int count) {
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps(static_cast<__mmask16>((1u << count) - 1), from);
#elif defined(__AVX2__)
  return _mm256_maskload_ps(from, (__m256i)(lane_numbers() < count));
#else
  Vec vector{};
  std::memcpy(&vector, from, count * sizeof(float));
  return vector;
#endif
}

CASSI_INLINE void store_first(float* to, Vec vector, int count) {
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, static_cast<__mmask16>((1u << count) - 1), vector);
#else
  std::memcpy(to, &vector, count * sizeof(float));
#endif
}

// The listed lanes of [low, high].
template <int... Lane>
CASSI_INLINE Vec permute(Vec low, Vec high) {
#if defined(__clang__)
  return __builtin_shufflevector(low, high, Lane...);
#else
  return __builtin_shuffle(low, high, IntVec{Lane...});
#endif
}

template <int First, int Step, size_t... Lane>
CASSI_INLINE Vec pick(Vec low, Vec high, std::index_sequence<Lane...>) {
  return permute<(First + Step * static_cast<int>(Lane))...>(low, high);
}

// Lanes First, First + Step, ... of [low, high].
template <int First, int Step = 1>
CASSI_INLINE Vec pick(Vec low, Vec high) {
  return pick<First, Step>(low, high, std::make_index_sequence<kLanes>{});
}

// If either is NaN, these return b.
#if defined(__AVX512F__)
CASSI_INLINE Vec max(Vec a, Vec b) { return _mm512_maskz_max_ps(0xffff, a, b); }
CASSI_INLINE Vec min(Vec a, Vec b) { return _mm512_maskz_min_ps(0xffff, a, b); }
#elif defined(__AVX2__)
CASSI_INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
CASSI_INLINE Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
#else
CASSI_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
CASSI_INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }
#endif

CASSI_INLINE Vec abs(Vec x) { return (Vec)((IntVec)x & 0x7fffffff); }

CASSI_INLINE Vec sqrt(Vec x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

CASSI_INLINE float sum(Vec x) {
#if defined(__AVX512F__)
  x += pick<8>(x, x);
#endif
#if defined(__AVX2__)
  x += pick<4>(x, x);
#endif
  x += pick<2>(x, x);
  return x[0] + x[1];
}

}  // namespace cassi::simd
