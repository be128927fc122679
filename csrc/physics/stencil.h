// A small separable filter for each band, as cassi_fast/ops/physics/stencil.py describes it.
#pragma once

#include <cmath>

#include "physics/geometry.h"

namespace cassi::physics {

// The numbers from `first` up to, but without, `end`. It is empty if `end` is not the larger.
struct Range {
  int first, end;

  CASSI_SHARED Range within(int low, int high) const { return {first > low ? first : low, end < high ? end : high}; }
};

// Pixel p of a band gives the share down[i] right[j] to the image's pixel p + origin + (i, j).
struct Taps {
  Pixel origin;
  const float *down, *right;
};

struct Stencil {
  static constexpr int kFarthest = 1 << 29;  // an origin, a size and a count of taps then add up within an int

  const float* table;
  int height, width;

  CASSI_SHARED Taps of(int band) const {
    const float* row = table + int64_t{band} * (2 + height + width);
    return {{whole(row[0]), whole(row[1])}, row + 2, row + 2 + height};
  }

 private:
  // The table may be on a GPU, where the bindings cannot check it.
  CASSI_SHARED static int whole(float value) {
    return fabsf(value) < kFarthest ? static_cast<int>(value) : kFarthest;
  }
};

}  // namespace cassi::physics
