// Moving values between the lanes of vectors.
#pragma once

#include "cpu/fused/work.h"

namespace cassi::fused {

// Keeps the compiler from loading a vector again for each of its uses.
CASSI_INLINE Vec in_register(Vec x) {
#if defined(__x86_64__)
  asm("" : "+v"(x));
#endif
  return x;
}

// Which lanes of the vector at x lie from `begin` up to `end`.
CASSI_INLINE IntVec lanes_within(Index x, Index begin, Index end) {
  const IntVec column = lane_numbers() + static_cast<int32_t>(x);
  return (column >= static_cast<int32_t>(begin)) & (column < static_cast<int32_t>(end));
}

// Zeroes the other lanes, whatever they hold.
CASSI_INLINE Vec keep_lanes(Vec x, IntVec lanes) { return (Vec)((IntVec)x & lanes); }

// Reads the vector at x of any row. Pixels outside `begin` to `end` count as zero.
class Within {
 public:
  CASSI_INLINE Within(Index x, Index begin, Index end) : x_(x), lanes_(lanes_within(x, begin, end)) {
    if (x + kLanes <= begin || x >= end) x_ = 0;  // the row may not reach that far
  }
  CASSI_INLINE Vec of(const float* row) const { return keep_lanes(load(row + x_), lanes_); }

 private:
  Index x_;
  IntVec lanes_;
};

// Each lane takes its left, or its right, neighbour.
CASSI_INLINE Vec from_left(Vec before, Vec x) { return pick<kLanes - 1>(before, x); }
CASSI_INLINE Vec from_right(Vec x, Vec after) { return pick<1>(x, after); }

// Adds the columns from First to Last, each moved to where the window's centre is. They lie in [low, high].
template <int First, int Last, int Columns>
CASSI_INLINE Vec add_centred(Vec sum, const Vec (&low)[Columns], const Vec (&high)[Columns]) {
  if constexpr (First <= Last) {
    sum += pick<(First - Columns / 2 + kLanes) % kLanes>(low[First], high[First]);
    return add_centred<First + 1, Last>(sum, low, high);
  }
  return sum;
}

// So many floats, `stride` apart. The other lanes are zero.
CASSI_INLINE Vec load_strided(const float* from, Index stride, int count) {
  if (stride == 1) return load_first(from, count);
  float lanes[kLanes] = {};
  for (int lane = 0; lane < count; ++lane) lanes[lane] = from[lane * stride];
  return load(lanes);
}

CASSI_INLINE Vec evens(Vec low, Vec high) { return pick<0, 2>(low, high); }
CASSI_INLINE Vec odds(Vec low, Vec high) { return pick<1, 2>(low, high); }

// The lane of [a, b] that goes to `lane`, when `half` of each `span` of them is interleaved in runs of `run` lanes.
constexpr int interleaved(int lane, int half, int run, int span) {
  const int place = lane % span / run;
  return place % 2 * kLanes + lane / span * span + half * span / 2 + place / 2 * run + lane % run;
}

template <int Half, int Run, int Span, size_t... Lane>
CASSI_INLINE Vec interleave(Vec a, Vec b, std::index_sequence<Lane...>) {
  return permute<interleaved(Lane, Half, Run, Span)...>(a, b);
}

// The first and the second half of a0, b0, a1, b1, ...
template <int Run = 1, int Span = kLanes>
CASSI_INLINE Vec zip_low(Vec a, Vec b) {
  return interleave<0, Run, Span>(a, b, std::make_index_sequence<kLanes>{});
}
template <int Run = 1, int Span = kLanes>
CASSI_INLINE Vec zip_high(Vec a, Vec b) {
  return interleave<1, Run, Span>(a, b, std::make_index_sequence<kLanes>{});
}

// Regroups Count vectors so that vector i holds the values i, i + Count, ... of their concatenation.
template <int Count>
CASSI_INLINE void deal(Vec (&x)[Count]) {
  CASSI_UNROLL
  for (int round = 1; round < Count; round *= 2) {
    Vec next[Count];
    CASSI_UNROLL
    for (int i = 0; i < Count / 2; ++i) {
      next[i] = evens(x[2 * i], x[2 * i + 1]);
      next[i + Count / 2] = odds(x[2 * i], x[2 * i + 1]);
    }
    CASSI_UNROLL
    for (int i = 0; i < Count; ++i) x[i] = next[i];
  }
}

// The inverse of deal.
template <int Run = 1, int Span = kLanes, int Count>
CASSI_INLINE void gather(Vec (&x)[Count]) {
  CASSI_UNROLL
  for (int round = 1; round < Count; round *= 2) {
    Vec next[Count];
    CASSI_UNROLL
    for (int i = 0; i < Count / 2; ++i) {
      next[2 * i] = zip_low<Run, Span>(x[i], x[i + Count / 2]);
      next[2 * i + 1] = zip_high<Run, Span>(x[i], x[i + Count / 2]);
    }
    CASSI_UNROLL
    for (int i = 0; i < Count; ++i) x[i] = next[i];
  }
}

// Within groups of four lanes first and then among those, since a shuffle that does both at once is slow on AVX2.
CASSI_INLINE void transpose(Vec (&x)[kLanes]) {
  constexpr int kQuads = kLanes / 4;
  Vec quads[4][kQuads];
  CASSI_UNROLL
  for (int q = 0; q < kQuads; ++q) {
    Vec four[] = {x[4 * q], x[4 * q + 1], x[4 * q + 2], x[4 * q + 3]};
    gather<1, 4>(four);
    CASSI_UNROLL
    for (int i = 0; i < 4; ++i) quads[i][q] = four[i];
  }
  CASSI_UNROLL
  for (int i = 0; i < 4; ++i) {
    gather<4>(quads[i]);
    CASSI_UNROLL
    for (int q = 0; q < kQuads; ++q) x[4 * q + i] = quads[i][q];
  }
}

// to[j][i] = from[i][j] for a matrix of rows × columns. With `Whole`, zeros fill the last vector of each row of `to`.
template <bool Whole>
void transpose_matrix(Row to, Row from, int rows, int columns) {
  for (int top = 0; top < rows; top += kLanes)
    for (int left = 0; left < columns; left += kLanes) {
      const int height = std::min(kLanes, rows - top), width = std::min(kLanes, columns - left);
      Vec square[kLanes];
      const float* in = from[top] + left;
      CASSI_UNROLL
      for (int i = 0; i < kLanes; ++i, advance(in, from.pitch))
        square[i] = i >= height ? Vec{} : width == kLanes ? load(in) : load_first(in, width);
      transpose(square);
      float* out = to[left] + top;
      CASSI_UNROLL
      for (int j = 0; j < kLanes; ++j, advance(out, to.pitch))
        if (j < width) Whole || height == kLanes ? store(out, square[j]) : store_first(out, square[j], height);
    }
}

// The two vectors of fine pixels under the coarse ones from x, as the Size columns of a stride-2 window.
template <int Size>
CASSI_INLINE void strided_columns(const float* fine, Index x, Vec (&columns)[Size]) {
  const Vec low = load(fine + 2 * x), high = load(fine + 2 * x + kLanes);
  columns[Size / 2 - 1] = evens(low, high);
  columns[Size / 2] = odds(low, high);
  if constexpr (Size == 4) {
    columns[0] = from_left(splat(fine[2 * x - 1]), columns[2]);
    columns[3] = from_right(columns[1], splat(fine[2 * x + 2 * kLanes]));
  }
}

}  // namespace cassi::fused
