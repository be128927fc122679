// What a row step sees. Rows are planar, a whole number of vectors long, and hold anything beyond their width.
// Only those of `padded` steps have zeros on both sides. They lie in a ring, or in one of the call's tensors.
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

// Rows of so many floats, an odd number of vectors apart so that they spread over the cache's sets.
constexpr Index pitch_for(Index floats) { return (vectors_in(floats) | 1) * kLanes; }

template <int Value>
using Constant = std::integral_constant<int, Value>;

// Calls body(Constant<value>) for a value from 1 to Most.
template <int Most, typename Body>
CASSI_INLINE void with_constant(int value, Body body) {
  if constexpr (Most > 1)
    if (value < Most) return with_constant<Most - 1>(value, body);
  body(Constant<Most>{});
}

constexpr int kWidestWindow = 7;  // of those whose columns have a register each

// Calls body(Constant<columns>) for an odd number of columns up to kWidestWindow.
template <typename Body>
CASSI_INLINE void with_window(int columns, Body body) {
  with_constant<kWidestWindow / 2 + 1>(columns / 2 + 1, [&](auto half) { body(Constant<2 * half - 1>{}); });
}

// Opaque, or the compiler would work out every address of a tile beforehand and keep them all on the stack.
template <typename Pointer>
CASSI_INLINE void advance(Pointer& pointer, Index floats) {
  pointer += floats;
  asm("" : "+r"(pointer));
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
  int depth = 1, height = 0, width = 0, channels = 0, turn = 0;

  bool has(int y) const { return y >= 0 && y < height; }
  Row at(int y) const {
    return has(y) ? Row{base + (depth == 1 ? 0 : (y + turn) % depth) * slot, pitch} : Row{zeros, 0};
  }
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
  int first_row, end_row;       // of those that the task runs this step at
  int owned_begin, owned_end;   // the columns that stores and reductions take
  bool at_left, at_right;       // whether the row ends where the image does
  float pixels;                 // of one whole image
  float* sums;                  // a reduction's, for this thread
  float* kept;                  // the step's own, throughout the call
  float* scratch;               // until the step returns
  PrefetchList* prefetch;
  bool has_new_weight;  // that `kept` does not hold from the thread's last task

  bool takes_weights_at(int y) const { return y == first_row && has_new_weight; }
};

// A convolution's weight; for its adjoint, with the window mirrored and the channel axes swapped.
inline Strided oriented_weight(const Work& work) {
  const Strided w = work.weight;
  const WeightShape& shape = work.step->weight;
  if (!work.step->transposed) return w;
  return {w.data + (shape.rows - 1) * w.row + (shape.columns - 1) * w.column, w.input, w.output, -w.row, -w.column};
}

}  // namespace cassi::fused
