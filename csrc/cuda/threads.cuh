// What one thread of each physics kernel does. Neighbouring threads have neighbouring pixels, and none communicate.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "physics/tridiagonal.h"

namespace cassi::physics {

template <typename T>
CASSI_SHARED float load(const View& view, int64_t sample, int band, Pixel pixel, int shift = 0) {
  return static_cast<float>(*view.at<T>(sample, band, pixel, shift));
}

// One thread for each detector pixel.
template <typename Cube, typename Mask>
struct MeasureThread : Measure {
  CASSI_SHARED void operator()(const Offset* offsets, int64_t sample, Pixel pixel) const {
    float sum = 0;
#pragma unroll 4
    for (int band = 0; band < geometry.bands; ++band) {
      const Offset offset = offsets[band];
      const auto light = [&](int tap) {
        const int shift = offset.whole + tap;
        if (tap >= offset.taps() || !geometry.lit(pixel, shift)) return 0.0f;
        return load<Cube>(cube, sample, band, pixel, shift) * load<Mask>(mask, sample, band, pixel, shift);
      };
      sum += offset.weight(0, power) * light(0) + offset.weight(1, power) * light(1);
    }
    *out.at(sample, 0, pixel) = sum;
  }
};

// One thread for each pixel of each sample of the output. It goes through the bands.
template <typename Cube, typename Out>
struct SpreadThread : Spread {
  CASSI_SHARED float gather(const View& source, int64_t sample, Offset offset, Pixel pixel) const {
    const float near = offset.weight(0, power) * load<float>(source, sample, 0, pixel);
    if (offset.taps() == 1) return near;
    return near + offset.weight(1, power) * load<float>(source, sample, 0, geometry.moved(pixel, 1));
  }

  CASSI_SHARED float term(int64_t sample, int band, Offset offset, Pixel pixel) const {
    const float value = load<Cube>(cube, sample, band, pixel, offset.whole);
    if (!image) return value;
    const float gathered = gather(image, sample, offset, pixel);
    if (!other_image) return value * gathered;
    float factor = load<Cube>(other_cube, sample, band, pixel, offset.whole);
    if (mask) factor += 2 * load<Out>(mask, sample, band, pixel, offset.whole) * gathered;
    return value * gathered - factor * gather(other_image, sample, offset, pixel);
  }

  CASSI_SHARED void operator()(const Offset* offsets, int64_t out_sample, Pixel own) const {
    const int64_t samples = out.batch == 1 ? geometry.batch : 1;  // that add up in one element
    float sum = 0;
#pragma unroll 1
    for (int band = 0; band < geometry.bands; ++band) {
      const Offset offset = offsets[band];
      const Pixel pixel = geometry.moved(own, out.lead(offset.whole));
      if (geometry.lit(pixel, offset.whole))
#pragma unroll 1
        for (int64_t sample = out_sample; sample < out_sample + samples; ++sample)
          sum += term(sample, band, offset, pixel);
      if (out.bands == 1 && band + 1 < geometry.bands) continue;
      *out.at<Out>(out_sample, band, own) = base ? sum + load<Out>(base, out_sample, band, own) : sum;
      sum = 0;
    }
  }
};

// One thread for each detector pixel.
template <typename Cube, typename Mask>
struct ProjectThread : Project {
  // So many bands wait in registers for the dual variable, and their loads are in flight together. Later ones are read
  // twice.
  static constexpr int kHeld = 32;

  struct Element {
    float value = 0, weight = 0;
  };

  // The margins of a sheared cube are copied, and do not count.
  CASSI_SHARED bool exists(Pixel pixel, int shift) const { return cube.sheared || geometry.lit(pixel, shift); }

  CASSI_SHARED Element read(int64_t sample, int band, Pixel pixel, int shift) const {
    Element element;
    if (exists(pixel, shift)) element.value = load<Cube>(cube, sample, band, pixel, shift);
    if (geometry.lit(pixel, shift)) element.weight = load<Mask>(mask, sample, band, pixel, shift);
    return element;
  }

  CASSI_SHARED void operator()(const Offset* offsets, int64_t sample, Pixel pixel) const {
    Element held[kHeld];
#pragma unroll
    for (int band = 0; band < kHeld; ++band)
      if (band < geometry.bands) held[band] = read(sample, band, pixel, offsets[band].whole);

    float sum = 0, own_gram = 0;
    const auto add = [&](int band, Element element) {
      if (band >= geometry.bands || !geometry.lit(pixel, offsets[band].whole)) return;
      sum += element.weight * element.value;
      own_gram += element.weight * element.weight;
    };
#pragma unroll 4
    for (int band = kHeld; band < geometry.bands; ++band) add(band, read(sample, band, pixel, offsets[band].whole));
#pragma unroll
    for (int band = 0; band < kHeld; ++band) add(band, held[band]);

    const float denominator = (gram ? load<float>(gram, sample, 0, pixel) : own_gram) + penalty.of(sample);
    const float quotient = divide(image ? load<float>(image, sample, 0, pixel) - sum : sum, denominator);
    *dual.at(sample, 0, pixel) = quotient;

    const float step = image ? quotient : -quotient;
    const auto write = [&](int band, Element element) {
      const int shift = offsets[band].whole;
      const float result = geometry.lit(pixel, shift) ? element.value + element.weight * step : element.value;
      if (exists(pixel, shift)) *out.at<Cube>(sample, band, pixel, shift) = result;
    };
#pragma unroll
    for (int band = 0; band < kHeld; ++band)
      if (band < geometry.bands) write(band, held[band]);
#pragma unroll 4
    for (int band = kHeld; band < geometry.bands; ++band) write(band, read(sample, band, pixel, offsets[band].whole));
  }
};

// One thread for each detector pixel of each mask.
template <typename Mask>
struct GramThread : Solve {
  CASSI_SHARED void operator()(const Offset* offsets, int64_t sample, Pixel pixel) const {
    double diagonal = 0, beside = 0;
    for (int band = 0; band < geometry.bands; ++band)
      for (int tap = 0; tap < offsets[band].taps(); ++tap)
        if (const int shift = offsets[band].whole + tap; geometry.lit(pixel, shift))
          GramWeights(offsets[band], tap).add(load<Mask>(mask, sample, band, pixel, shift), diagonal, beside);
    gram_at(*this, sample, pixel)[0] = diagonal;
    gram_at(*this, sample, pixel)[1] = beside;
  }
};

// One thread for each line along the dispersion.
struct LineThread : Solve {
  CASSI_SHARED void operator()(const Offset*, int64_t sample, Pixel line) const {
    double* own = scratch + 2 * sample * geometry.rows * geometry.cols + line.col;
    solve_lines<1>(*this, sample, line.col, own, line_count(geometry));
  }
};

}  // namespace cassi::physics
