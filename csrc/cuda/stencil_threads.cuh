// What one thread of the kernels for a camera with optics does.
#pragma once

#include "cuda/threads.cuh"

namespace cassi::physics {

// One thread for each pixel of the image.
template <typename Cube, typename Mask>
struct ScatterThread : Scatter {
  CASSI_SHARED void operator()(const Offset*, int64_t sample, Pixel pixel) const {
    float sum = 0;
    for (int band = 0; band < geometry.bands; ++band) {
      const Taps taps = stencil.of(band);
      const Pixel source{pixel.row - taps.origin.row, pixel.col - taps.origin.col};
      const Range above = Range{source.row - geometry.rows + 1, source.row + 1}.within(0, stencil.height);
      const Range beside = Range{source.col - geometry.cols + 1, source.col + 1}.within(0, stencil.width);
      const Cube* values = cube.at<Cube>(sample, band, source);
      const Mask* weights = mask.at<Mask>(sample, band, source);
      for (int j = beside.first; j < beside.end; ++j) {
        float column = 0;
#pragma unroll 4
        for (int i = above.first; i < above.end; ++i) {
          const float value = values[-i * cube.row_stride - j * cube.col_stride];
          const float weight = mask ? static_cast<float>(weights[-i * mask.row_stride - j * mask.col_stride]) : 1;
          column += taps.down[i] * (value * weight);
        }
        sum += taps.right[j] * column;
      }
    }
    *out.at(sample, 0, pixel) = sum;
  }
};

// One thread for each pixel of each sample of the output. It goes through the bands.
template <typename Cube, typename Out>
struct GatherThread : Gather {
  CASSI_SHARED float seen(int64_t sample, Taps taps, Pixel own) const {
    const Pixel corner{own.row + taps.origin.row, own.col + taps.origin.col};
    const Range below = Range{-corner.row, image.rows - corner.row}.within(0, stencil.height);
    const Range beside = Range{-corner.col, image.cols - corner.col}.within(0, stencil.width);
    const float* values = image.at(sample, 0, corner);
    float sum = 0;
    for (int j = beside.first; j < beside.end; ++j) {
      float column = 0;
#pragma unroll 4
      for (int i = below.first; i < below.end; ++i) column += taps.down[i] * values[i * image.row_stride + j];
      sum += taps.right[j] * column;
    }
    return sum;
  }

  CASSI_SHARED void operator()(const Offset*, int64_t out_sample, Pixel own) const {
    const int64_t samples = out.batch == 1 ? geometry.batch : 1;  // that add up in one element
    float sum = 0;
    for (int band = 0; band < geometry.bands; ++band) {
      for (int64_t sample = out_sample; sample < out_sample + samples; ++sample)
        sum += (cube ? load<Cube>(cube, sample, band, own) : 1) * seen(sample, stencil.of(band), own);
      if (out.bands == 1 && band + 1 < geometry.bands) continue;
      *out.at<Out>(out_sample, band, own) = base ? sum + load<Out>(base, out_sample, band, own) : sum;
      sum = 0;
    }
  }
};

}  // namespace cassi::physics
