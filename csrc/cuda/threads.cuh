// What one thread of each physics kernel does. Neighbouring threads have neighbouring pixels, and none communicate.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "physics/block.h"
#include "physics/tridiagonal.h"

namespace cassi::physics {

template <typename T>
CASSI_SHARED float load(const View& view, int64_t sample, int band, Pixel pixel, int shift = 0) {
  return static_cast<float>(*view.at<T>(sample, band, pixel, shift));
}

// Keeps an address in registers. The compiler would otherwise work it out again for every conditional load.
template <typename T>
CASSI_SHARED T* once(T* address) {
#if defined(__CUDA_ARCH__)
  asm volatile("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
#endif
  return address;
}

template <typename T>
CASSI_SHARED T* bytes_on(T* address, int64_t bytes) {
  return (T*)((const char*)address + bytes);
}

// One thread for each detector pixel.
template <typename Cube, typename Mask>
struct MeasureThread : Measure {
  static constexpr int kTogether = 8;  // bands whose loads are in flight at once
  int taps;

  CASSI_SHARED void operator()(const Offset* offsets, int64_t sample, Pixel pixel) const {
    const Cube* values = once(cube.at<Cube>(sample, 0, pixel));
    const Mask* weights = once(mask.at<Mask>(sample, 0, pixel));
    float sum = 0;
    for (int tap = 0; tap < taps; ++tap)
      for (int first = 0; first < geometry.bands; first += kTogether) {
        Cube value[kTogether];
        Mask weight[kTogether];
#pragma unroll
        for (int k = 0; k < kTogether; ++k) {  // the table is padded to a multiple of kTogether
          const int band = first + k, shift = offsets[band].whole + tap;
          const bool lit = (band < geometry.bands) & (tap < offsets[band].taps()) & geometry.lit(pixel, shift);
          value[k] = lit ? values[cube.band_offset(band, shift)] : Cube{};
          weight[k] = lit ? weights[mask.band_offset(band, shift)] : Mask{};
        }
#pragma unroll
        for (int k = 0; k < kTogether; ++k)
          sum += offsets[first + k].weight(tap, power) * static_cast<float>(value[k]) * static_cast<float>(weight[k]);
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

  // A band's addresses in bytes from a pixel's own. Worked out in each thread, they would take longer than the loads.
  struct Band {
    int64_t cube, mask, out;
    int shift;
    bool everywhere;  // a sheared cube has margins, which are copied and do not count
  };

  // Left in their own types, since a conversion would wait for the load.
  struct Element {
    Cube value;
    Mask weight;
  };

  Band held_bands[kHeld];

  ProjectThread(const Project& job, const Offset* offsets) : Project(job) {
    for (int band = 0; band < kHeld; ++band)  // one that does not exist is shifted off the detector
      held_bands[band] = band < geometry.bands ? band_of(offsets, band) : Band{0, 0, 0, -geometry.scene_length, false};
  }

  CASSI_SHARED Band band_of(const Offset* offsets, int band) const {
    constexpr int64_t kCube = sizeof(Cube), kMask = sizeof(Mask);
    const int shift = offsets[band].whole;
    return {kCube * cube.band_offset(band, shift), kMask * mask.band_offset(band, shift),
            kCube * out.band_offset(band, shift), shift, cube.sheared};
  }

  CASSI_SHARED void operator()(const Offset* offsets, int64_t sample, Pixel pixel) const {
    const Cube* values = once(cube.at<Cube>(sample, 0, pixel));
    const Mask* weights = once(mask.at<Mask>(sample, 0, pixel));
    Cube* results = once(out.at<Cube>(sample, 0, pixel));
    const float measured = image ? load<float>(image, sample, 0, pixel) : 0;

    const auto read = [&](const Band& band) {
      const bool lit = geometry.lit(pixel, band.shift);
      return Element{lit | band.everywhere ? *bytes_on(values, band.cube) : Cube{},
                     lit ? *bytes_on(weights, band.mask) : Mask{}};
    };
    Element held[kHeld];
#pragma unroll
    for (int band = 0; band < kHeld; ++band) held[band] = read(held_bands[band]);

    float sum = 0, own_gram = 0;
    const auto add = [&](const Band& band, Element element) {
      const float weight = element.weight, value = element.value;
      sum += geometry.lit(pixel, band.shift) ? weight * value : 0;
      own_gram += weight * weight;
    };
#pragma unroll
    for (int band = 0; band < kHeld; ++band) add(held_bands[band], held[band]);
#pragma unroll 4
    for (int band = kHeld; band < geometry.bands; ++band) add(band_of(offsets, band), read(band_of(offsets, band)));

    const float denominator = (gram ? load<float>(gram, sample, 0, pixel) : own_gram) + penalty.of(sample);
    const float quotient = divide(image ? measured - sum : sum, denominator), step = image ? quotient : -quotient;
    *dual.at(sample, 0, pixel) = quotient;

    const auto write = [&](const Band& band, Element element) {
      const bool lit = geometry.lit(pixel, band.shift);
      const float weight = element.weight, value = element.value;
      const Cube result = lit ? value + weight * step : value;
      if (lit | band.everywhere) *bytes_on(results, band.out) = result;
    };
#pragma unroll
    for (int band = 0; band < kHeld; ++band) write(held_bands[band], held[band]);
#pragma unroll 4
    for (int band = kHeld; band < geometry.bands; ++band) write(band_of(offsets, band), read(band_of(offsets, band)));
  }
};

// One thread for each detector pixel. Its second reading of the bands comes from the cache.
template <typename Cube, int Shots>
struct ShotsThread : ProjectShots {
  CASSI_SHARED void operator()(const Offset* offsets, int64_t sample, Pixel pixel) const {
    const auto weight = [&](int shot, int band) -> double {
      return load<float>(masks[shot], sample, band, pixel, offsets[band].whole);
    };
    Block<double, Shots> block;
    double *values = block.values, weights[block.kRoom];
    block.count = shots;
    block.each([&](int shot) {
      values[shot] = 0;
      block.before(shot + 1, [&](int other) { block.lower[shot][other] = 0; });
    });
#pragma unroll 4
    for (int band = 0; band < geometry.bands; ++band)
      if (const int shift = offsets[band].whole; geometry.lit(pixel, shift)) {
        const double value = load<Cube>(cube, sample, band, pixel, shift);
        block.each([&](int shot) {
          weights[shot] = weight(shot, band);
          values[shot] += weights[shot] * value;
          block.before(shot + 1, [&](int other) { block.lower[shot][other] += weights[shot] * weights[other]; });
        });
      }

    if (image) block.each([&](int shot) { values[shot] = load<float>(image, sample, shot, pixel) - values[shot]; });
    block.solve_least_squares(penalty.of(sample), [](double excess) { return excess > 0; });
    block.each([&](int shot) {
      *dual.at(sample, shot, pixel) = static_cast<float>(values[shot]);
      if (!image) values[shot] = -values[shot];
    });

#pragma unroll 4
    for (int band = 0; band < geometry.bands; ++band)
      if (const int shift = offsets[band].whole; geometry.lit(pixel, shift)) {
        double sum = load<Cube>(cube, sample, band, pixel, shift);
        block.each([&](int shot) { sum += weight(shot, band) * values[shot]; });
        *out.at<Cube>(sample, band, pixel, shift) = static_cast<float>(sum);
      }
  }
};

// One thread for each pixel of each sample. It goes through the bands.
template <typename Cube>
struct RollThread : Roll {
  static constexpr int kTogether = 8;  // bands whose loads are in flight at once

  CASSI_SHARED void operator()(const Offset* offsets, int64_t sample, Pixel pixel) const {
    for (int first = 0; first < geometry.bands; first += kTogether) {
      Cube value[kTogether];
#pragma unroll
      for (int k = 0; k < kTogether; ++k)
        if (first + k < geometry.bands)
          value[k] = *cube.at<Cube>(sample, first + k, geometry.rolled_from(pixel, offsets[first + k].whole));
#pragma unroll
      for (int k = 0; k < kTogether; ++k)
        if (first + k < geometry.bands) *out.at<Cube>(sample, first + k, pixel) = value[k];
    }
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
