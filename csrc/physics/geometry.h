// Which element of a cube lands on which detector pixel. The CPU and CUDA kernels share this arithmetic.
#pragma once

#include <cstdint>

#include "common/tensor.h"

#if defined(__CUDACC__)
#define CASSI_SHARED __host__ __device__ __forceinline__
#else
#define CASSI_SHARED inline __attribute__((always_inline))
#endif

namespace cassi::physics {

// These two are explained in cassi_fast/ops/physics/definitions.py.
constexpr float kDark = 1e-30f;
constexpr double kSingular = 1e-10;

// A band's offset. Tap 0 of a scene pixel lands `whole` pixels on, and tap 1 on the pixel after that.
struct Offset {
  int whole;
  float fraction;

  CASSI_SHARED int taps() const { return fraction > 0 ? 2 : 1; }

  CASSI_SHARED float weight(int tap, int power = 1) const {
    const float share = tap ? fraction : 1 - fraction;
    return power == 2 ? share * share : share;
  }
};

struct Span {
  int first, count;
};

struct Pixel {
  int row, col;
};

struct Geometry {
  int64_t batch;
  int bands;
  int rows, cols;    // of the detector
  int scene_length;  // along the dispersion
  bool vertical;

  // Whether any of the scene falls on a detector pixel once it is moved by `shift`.
  CASSI_SHARED bool lit(Pixel pixel, int shift) const {
    return static_cast<unsigned>((vertical ? pixel.row : pixel.col) - shift) < static_cast<unsigned>(scene_length);
  }

  // The columns of a detector row for which `lit` holds.
  CASSI_SHARED Span lit_span(int row, int shift) const {
    return vertical ? Span{0, lit({row, 0}, shift) ? cols : 0} : Span{shift, scene_length};
  }

  CASSI_SHARED Pixel moved(Pixel pixel, int shift) const {
    return vertical ? Pixel{pixel.row + shift, pixel.col} : Pixel{pixel.row, pixel.col + shift};
  }

  // The pixel that a roll by `shift`, which is at most the detector's length, brings to this one.
  CASSI_SHARED Pixel rolled_from(Pixel pixel, int shift) const {
    const bool wraps = (vertical ? pixel.row : pixel.col) < shift;
    return moved(pixel, (wraps ? vertical ? rows : cols : 0) - shift);
  }
};

// A strided cube, mask or detector image, addressed by the detector pixel that an element lands on.
struct View {
  void* data;  // null if the operand is absent
  DType dtype;
  bool sheared;  // as large as the detector, so that bands need no shift
  int64_t batch;
  int bands, rows, cols;
  int64_t batch_stride, band_stride, row_stride, col_stride;  // 0 along a broadcast axis
  int64_t shift_stride;                                       // along the dispersion, or 0 if sheared

  CASSI_SHARED explicit operator bool() const { return data != nullptr; }

  template <typename T = float>
  CASSI_SHARED T* at(int64_t sample, int band, Pixel pixel, int shift = 0) const {
    T* unshifted = static_cast<T*>(data) + (sample * batch_stride + pixel.row * row_stride + pixel.col * col_stride);
    return unshifted + band_offset(band, shift);
  }

  // The part of an element's address that is the same for every pixel.
  CASSI_SHARED int64_t band_offset(int band, int shift) const { return band * band_stride - shift * shift_stride; }

  // How far from one of this view's own pixels the light of a band lands.
  CASSI_SHARED int lead(int shift) const { return sheared ? 0 : shift; }
};

// One number, plus one for each sample if `values` is given.
struct Penalty {
  float constant;
  const float* values;
  int64_t stride;

  CASSI_SHARED float of(int64_t sample) const { return values ? constant + values[sample * stride] : constant; }
};

// The quotient, or 0 where no light arrives. NaN stays NaN. T is float or a vector of them.
template <typename T>
CASSI_SHARED T divide(T numerator, T denominator) {
  return ((denominator < kDark) & (denominator > -kDark)) ? T{} : numerator / denominator;
}

}  // namespace cassi::physics
