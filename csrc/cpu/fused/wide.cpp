// Depthwise convolutions with a wide window. As in convolve.cpp, each of the window's columns is summed at the aligned
// position and then moved sideways. Here the weights are too many for the registers, so each serves several vectors.
#include "cpu/fused/kinds.h"
#include "cpu/fused/pairs.h"

namespace cassi::fused {
namespace {

constexpr int kVectors = kRegisters / 16;
constexpr int kNarrowest = 7, kWidest = std::min(13, 2 * kLanes - 1), kMostRows = 16;

// Rows of the window, or pairs of them.
Index taps_of(const Step& step) { return step.narrow ? pairs_in(step.weight.rows) : step.weight.rows; }

// [channel][tap][column].
template <bool Paired>
void pack_weights(const Work& work) {
  const WeightShape& shape = work.step->weight;
  const Strided w = oriented_weight(work);
  float* to = work.kept;
  for (int c = 0; c < work.out.channels; ++c)
    for (int r = 0; r < shape.rows; r += 1 + Paired, to += shape.columns) {
      const float* const row = w.data + c * work.weight.output + r * w.row;
      if constexpr (Paired) {
        const Vec next = r + 1 < shape.rows ? load_strided(row + w.row, w.column, shape.columns) : Vec{};
        store_first(to, paired(load_strided(row, w.column, shape.columns), next), shape.columns);
      } else {
        for (int j = 0; j < shape.columns; ++j) to[j] = row[j * w.column];
      }
    }
}

template <int Columns, bool Paired>
void convolve_wide_by(const Work& work, int y) {
  constexpr int kReach = Columns / 2;
  if (work.takes_weights_at(y)) pack_weights<Paired>(work);
  const int height = work.step->weight.rows;
  if (height < 1) __builtin_unreachable();
  Row rows[kMostRows + 1];
  for (int r = 0; r <= height; ++r) rows[r] = work.a.at(r < height ? y + r - height / 2 : -1);
  const Row out = work.out.at(y), addend = work.b.channels ? work.b.at(y) : Row{};
  const Index end = whole_vectors(work.out.width), per_channel = taps_of(*work.step) * Columns;
  Prefetcher lines(*work.prefetch, work.out.channels * end / kLanes * 2);

  for (int c = 0; c < work.out.channels; ++c) {
    const Vec bias = splat(work.bias.data ? work.bias.data[c * work.bias.output] : 0);
    const float* in[kMostRows + 1];
    for (int r = 0; r <= height; ++r) in[r] = rows[r][c];

    // A vector's result is complete once the next vector's right-hand columns are known.
    Vec before[Columns] = {}, unfinished{};
    const auto finish = [&](Index x, const Vec(&after)[Columns]) CASSI_LAMBDA {
      if (x < 0 || x >= end) return;
      const Vec result = add_centred<kReach + 1, Columns - 1>(bias, before, after) + unfinished;
      store(out[c] + x, addend.data ? result + load(addend[c] + x) : result);
    };
    Index x = 0;
    for (; x < end; x += kVectors * kLanes) {  // a vector beyond the end is the row's padding
      Vec sums[kVectors][Columns] = {};
      const float* weights = work.kept + c * per_channel;
#pragma GCC unroll 1
      for (int r = 0; r < height; r += 1 + Paired, weights += Columns) {
        Vec pixels[kVectors];
        CASSI_UNROLL
        for (int n = 0; n < kVectors; ++n) {
          pixels[n] = load(in[r] + x + n * kLanes);
          if constexpr (Paired) pixels[n] = paired(pixels[n], load(in[r + 1] + x + n * kLanes));
        }
        CASSI_UNROLL
        for (int j = 0; j < Columns; ++j) {
          const Vec weight = splat_weight<Paired>(weights + j);
          CASSI_UNROLL
          for (int n = 0; n < kVectors; ++n) sums[n][j] = add_product<Paired>(sums[n][j], weight, pixels[n]);
        }
      }
      CASSI_UNROLL
      for (int n = 0; n < kVectors; ++n) {
        lines.request(), lines.request();
        finish(x + (n - 1) * kLanes, sums[n]);
        unfinished = add_centred<0, kReach - 1>(sums[n][kReach], before, sums[n]);
        CASSI_UNROLL
        for (int j = 0; j < Columns; ++j) before[j] = sums[n][j];
      }
    }
    finish(x - kLanes, {});
  }
}

}  // namespace

bool is_wide(const Step& step) {
  const WeightShape& shape = step.weight;
  return step.groups == step.out.channels && step.groups == step.in[0].channels && shape.columns >= kNarrowest &&
         shape.columns <= kWidest && shape.rows > 3 && shape.rows <= kMostRows;
}

void convolve_wide(const Work& work, int y) {
  with_constant<(kWidest - kNarrowest) / 2 + 1>((work.step->weight.columns - kNarrowest) / 2 + 1, [&](auto size) {
    constexpr int kColumns = kNarrowest + 2 * (size - 1);
    if constexpr (kHasPairs)
      if (work.step->narrow) return convolve_wide_by<kColumns, true>(work, y);
    convolve_wide_by<kColumns, false>(work, y);
  });
}

Memory convolve_wide_memory(const Step& step, Index) {
  return {0, whole_vectors(step.out.channels * taps_of(step) * step.weight.columns)};
}

}  // namespace cassi::fused
