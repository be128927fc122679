// Rows of float16 and bfloat16 to and from float32, rounding to nearest even as PyTorch does.
#pragma once

#include "common/tensor.h"
#include "cpu/simd.h"

namespace cassi::physics {
namespace half {

using simd::kLanes;
using simd::Vec;
using Bits = uint32_t __attribute__((vector_size(sizeof(Vec))));
using Halves = uint16_t __attribute__((vector_size(sizeof(Vec) / 2)));

CASSI_INLINE Vec from_bfloat16(Halves halves) {
#if defined(__AVX512F__)
  return (Vec)((Bits)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)halves) << 16);
#else
  return (Vec)(__builtin_convertvector(halves, Bits) << 16);
#endif
}

CASSI_INLINE Halves to_bfloat16(Vec values) {
  const Bits bits = (Bits)values, rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return __builtin_convertvector(values == values ? rounded : Bits{} + 0x7fc0, Halves);
}

CASSI_INLINE Vec from_float16(Halves halves) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, (__m256i)halves);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)halves);
#else
  const Bits bits = __builtin_convertvector(halves, Bits), magnitude = bits & 0x7fff;
  const Bits subnormal = (Bits)(__builtin_convertvector((simd::IntVec)magnitude, Vec) * 0x1p-24f);
  const Bits normal = (magnitude << 13) + (112u << 23);  // the exponents' biases differ by 112
  return (Vec)((magnitude < 0x400 ? subnormal : magnitude < 0x7c00 ? normal : normal | 0x7f800000) |
               (bits & 0x8000) << 16);
#endif
}

CASSI_INLINE Halves to_float16(Vec values) {
#if defined(__AVX512F__)
  return (Halves)_mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  return (Halves)_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
#else
  const Vec magnitude = simd::abs(values);
  const Bits bits = (Bits)magnitude;
  const Bits subnormal = (Bits)(magnitude + 0.5f) & 0x7ff;  // floats from 0.5 on are 2⁻²⁴ apart, as these are
  const Bits normal = (bits - (112u << 23) + 0xfff + ((bits >> 13) & 1)) >> 13;
  const Bits special = values == values ? Bits{} + 0x7c00 : Bits{} + 0x7e00;
  const Bits rounded = magnitude < 0x1p-14f ? subnormal : magnitude < 0x1p16f ? normal : special;
  return __builtin_convertvector(rounded | ((Bits)values >> 16 & 0x8000), Halves);
#endif
}

template <Vec (*Convert)(Halves)>
void widen(const uint16_t* halves, int64_t stride, int count, float* floats) {
  int first = 0;
  for (Halves packed; stride == 1 && first + kLanes <= count; first += kLanes) {
    std::memcpy(&packed, halves + first, sizeof packed);
    simd::store(floats + first, Convert(packed));
  }
  for (; first < count; first += kLanes) {
    Halves packed{};
    for (int lane = 0; lane < kLanes && first + lane < count; ++lane) packed[lane] = halves[(first + lane) * stride];
    simd::store(floats + first, Convert(packed));
  }
}

template <Halves (*Convert)(Vec)>
void narrow(const float* floats, int count, uint16_t* halves) {
  int first = 0;
  for (; first + kLanes <= count; first += kLanes) {
    const Halves packed = Convert(simd::load(floats + first));
    std::memcpy(halves + first, &packed, sizeof packed);
  }
  if (first == count) return;
  const Halves packed = Convert(simd::load(floats + first));
  std::memcpy(halves + first, &packed, (count - first) * sizeof *halves);
}

}  // namespace half

// Both functions touch `floats` up to the next whole vector.
inline void widen(DType dtype, const uint16_t* halves, int64_t stride, int count, float* floats) {
  if (dtype == DType::kFloat16) return half::widen<half::from_float16>(halves, stride, count, floats);
  half::widen<half::from_bfloat16>(halves, stride, count, floats);
}

inline void narrow(DType dtype, const float* floats, int count, uint16_t* halves) {
  if (dtype == DType::kFloat16) return half::narrow<half::to_float16>(floats, count, halves);
  half::narrow<half::to_bfloat16>(floats, count, halves);
}

}  // namespace cassi::physics
