// Steps that change the size.
#include "cpu/fused/kinds.h"
#include "cpu/fused/lanes.h"

namespace cassi::fused {
namespace {

template <int Size>
void shrink_by(const Work& work, int y) {
  Row in[Size];
  for (int i = 0; i < Size; ++i) in[i] = work.a.at(2 * y + 1 - Size / 2 + i);
  const Row out = work.out.at(y);
  const Strided w = work.weight, bias = work.bias;
  const Index width = work.out.width;
  for (int c = 0, channels = work.out.channels; c < channels; ++c) {
    Vec k[Size][Size];
    CASSI_UNROLL
    for (int i = 0; i < Size * Size; ++i)
      k[i / Size][i % Size] = splat(w.data[c * w.output + i / Size * w.row + i % Size * w.column]);
    const Vec start = splat(bias.data ? bias.data[c * bias.output] : 0);
    for (Index x = 0; x < width; x += kLanes) {
      Vec sums[2] = {start, {}};
      CASSI_UNROLL
      for (int i = 0; i < Size; ++i) {
        Vec columns[Size];
        strided_columns(in[i][c], x, columns);
        CASSI_UNROLL
        for (int j = 0; j < Size; ++j) sums[j % 2] += k[i][j] * columns[j];
      }
      store(out[c] + x, sums[0] + sums[1]);
    }
  }
}

template <int Size>
void grow_by(const Work& work, int y) {
  // Fine row y takes the window's row i from the coarse row (y + padding − i) / 2.
  constexpr int kPadding = Size / 2 - 1, kRows = Size / 2;
  const int first = (y + kPadding) % 2;
  Row in[kRows];
  for (int r = 0; r < kRows; ++r) in[r] = work.a.at((y + kPadding) / 2 - r);
  const Row out = work.out.at(y);
  const Strided w = work.weight, bias = work.bias;
  const Index width = work.out.width;
  for (int c = 0, channels = work.out.channels; c < channels; ++c) {
    Vec k[kRows][Size];
    CASSI_UNROLL
    for (int i = 0; i < kRows * Size; ++i)
      k[i / Size][i % Size] = splat(w.data[c * w.output + (first + i / Size * 2) * w.row + i % Size * w.column]);
    const auto column = [&](int j, Index x) CASSI_LAMBDA {
      Vec total = k[0][j] * load(in[0][c] + x);
      if constexpr (Size == 4) total += k[1][j] * load(in[1][c] + x);
      return total;
    };
    const Vec start = splat(bias.data ? bias.data[c * bias.output] : 0);
    Vec last_before{}, first_here = column(0, 0);
    for (Index x = 0; 2 * x < width; x += kLanes) {
      Vec even = start + column(kPadding, x), odd = start + column(kPadding + 1, x);
      if constexpr (Size == 4) {
        const Vec last = column(3, x), first_after = column(0, x + kLanes);
        even += from_left(last_before, last);
        odd += from_right(first_here, first_after);
        last_before = last, first_here = first_after;
      }
      store(out[c] + 2 * x, zip_low(even, odd));
      if (2 * x + kLanes < width) store(out[c] + 2 * x + kLanes, zip_high(even, odd));
    }
  }
}

template <int Factor>
void unshuffle_by(const Work& work, int y) {
  const Row out = work.out.at(y);
  const Index width = work.out.width;
  for (int i = 0; i < Factor; ++i) {
    const Row in = work.a.at(Factor * y + i);
    for (int c = 0, channels = work.a.channels; c < channels; ++c)
      for (Index x = 0; x < width; x += kLanes) {
        Vec pixels[Factor];
        CASSI_UNROLL
        for (int j = 0; j < Factor; ++j) pixels[j] = load(in[c] + Factor * x + j * kLanes);
        deal(pixels);
        CASSI_UNROLL
        for (int j = 0; j < Factor; ++j) store(out[(c * Factor + i) * Factor + j] + x, pixels[j]);
      }
  }
}

template <int Factor>
void shuffle_by(const Work& work, int y) {
  const Row in = work.a.at(y / Factor), out = work.out.at(y);
  const Index width = work.out.width;
  for (int c = 0, channels = work.out.channels; c < channels; ++c)
    for (Index x = 0; Factor * x < width; x += kLanes) {
      Vec pixels[Factor];
      CASSI_UNROLL
      for (int j = 0; j < Factor; ++j) pixels[j] = load(in[(c * Factor + y % Factor) * Factor + j] + x);
      gather(pixels);
      CASSI_UNROLL
      for (int j = 0; j < Factor; ++j)
        if (Factor * x + j * kLanes < width) store(out[c] + Factor * x + j * kLanes, pixels[j]);
    }
}

}  // namespace

void shrink(const Work& work, int y) { (work.step->weight.rows == 2 ? shrink_by<2> : shrink_by<4>)(work, y); }
void grow(const Work& work, int y) { (work.step->weight.rows == 2 ? grow_by<2> : grow_by<4>)(work, y); }

void unshuffle(const Work& work, int y) {
  (work.out.channels == 4 * work.a.channels ? unshuffle_by<2> : unshuffle_by<4>)(work, y);
}

void shuffle(const Work& work, int y) {
  (work.a.channels == 4 * work.out.channels ? shuffle_by<2> : shuffle_by<4>)(work, y);
}

}  // namespace cassi::fused
