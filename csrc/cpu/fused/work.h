// What a row step sees. Rows are planar, a whole number of vectors long, and hold anything beyond their width.
// Only those of `padded` steps have zeros on both sides.
#pragma once

#include <algorithm>
#include <cstddef>
#include <type_traits>

#include "common/plan.h"
#include "cpu/fused/prefetch.h"
#include "cpu/simd.h"

#define CASSI_UNROLL _Pragma("GCC unroll 16")
#define CASSI_LAMBDA __attribute__((always_inline))

namespace cassi::fused {

using namespace simd;
using Index = std::ptrdiff_t;

constexpr Index vectors_in(Index count) { return (count + kLanes - 1) / kLanes; }
constexpr Index whole_vectors(Index count) { return vectors_in(count) * kLanes; }

template <int Value>
using Constant = std::integral_constant<int, Value>;

// Calls body(Constant<value>) for a value from 1 to Most.
template <int Most, typename Body>
CASSI_INLINE void with_constant(int value, Body body) {
  if constexpr (Most > 1)
    if (value < Most) return with_constant<Most - 1>(value, body);
  body(Constant<Most>{});
}

// Calls body(Constant<columns>) for a window of 1, 3 or 5 columns.
template <typename Body>
CASSI_INLINE void with_window(int columns, Body body) {
  with_constant<3>(columns / 2 + 1, [&](auto half) { body(Constant<2 * half - 1>{}); });
}

// One image row: every channel of it.
struct Row {
  float* data = nullptr;
  Index pitch = 0;

  float* operator[](Index channel) const { return data + channel * pitch; }
};

struct Rows {
  float* base = nullptr;
  float* zeros = nullptr;
  Index pitch = 0, slot = 0;
  int depth = 1, height = 0, width = 0, channels = 0;

  bool has(int y) const { return y >= 0 && y < height; }
  Row at(int y) const { return has(y) ? Row{base + (depth == 1 ? 0 : y % depth) * slot, pitch} : Row{zeros, 0}; }
};

// One sample of a weight, or of an image (whose channels are `output`).
struct Strided {
  float* data = nullptr;
  Index output = 0, input = 0, row = 0, column = 0;
};

struct Work {
  const Step* step;
  Rows out, a, b;
  Strided weight, bias, image;  // the image starts at the task's first column
  int owned_begin, owned_end;   // the columns that stores and reductions take
  bool at_left, at_right;       // whether the row ends where the image does
  float pixels;                 // of one whole image
  float* sums;                  // a reduction's, for this thread
  PrefetchList* prefetch;
  float* scratch;  // for one step's own use
};

using RowStep = void(const Work& work, int y);

RowStep load_row, store_row, fill, copy, add, multiply, times, channel_dot, scale_border;  // elementwise.cpp
RowStep gelu, gated_gelu, sigmoid, hard_sigmoid, normalize, softmax;                       // activations.cpp
RowStep gelu_backward, gated_gelu_backward, sigmoid_backward, hard_sigmoid_backward, normalize_backward,
    softmax_backward;
RowStep convolve;                                 // convolve.cpp
RowStep shrink, grow, unshuffle, shuffle;         // resample.cpp
RowStep pixel_sum, correlate, correlate_strided;  // reductions.cpp

// Floats that a reduction needs for its running sums, and as scratch for rows of `width`.
Index sums_size(const Step& step);
Index scratch_size(const Step& step, Index width);
void write_sums(const Step& step, const float* sums, float factor, float* result);

}  // namespace cassi::fused
