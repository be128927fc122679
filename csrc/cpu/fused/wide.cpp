// Depthwise convolutions with a wide window, and their weights' gradients. As in convolve.cpp, each of the window's
// columns is summed at the aligned position and then moved sideways. Here the weights are too many for the registers,
// so each serves several vectors.
#include <numeric>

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

// The gradient's running sums are [channel][piece of four rows][column], with a quarter of a vector for each row.
// A whole vector for each tap would take longer to update than a short row takes to multiply.
constexpr int kPieceRows = 4, kPieceColumns = kRegisters == 32 ? 6 : 2;

Index sums_per_channel(const WeightShape& shape) {
  return (shape.rows + kPieceRows - 1) / kPieceRows * shape.columns * kLanes;
}

// The window's columns move `a`, which is one row rather than several.
template <int Height, int Width, bool Paired>
__attribute__((noinline)) void correlate_piece(const float* a, Row b, Index floats, float* sums) {
  Vec terms[Width][kPieceRows] = {};
  if (floats < 1) __builtin_unreachable();
  for (Index x = 0; x < floats; x += kLanes) {
    Vec rows[Height];
    CASSI_UNROLL
    for (int r = 0; r < Height; ++r) rows[r] = in_register(load(b[r] + x));
    CASSI_UNROLL
    for (int j = 0; j < Width; ++j) {
      const Vec moved = in_register(load(Paired ? after_halves(a + x, -j) : a + x - j));
      CASSI_UNROLL
      for (int r = 0; r < Height; ++r) terms[j][r] = add_product<Paired>(terms[j][r], moved, rows[r]);
    }
  }
  const auto halved = [](Vec low, Vec high) CASSI_LAMBDA { return evens(low, high) + odds(low, high); };
  CASSI_UNROLL
  for (int j = 0; j < Width; ++j) {
    const Vec* const t = terms[j];
    store(sums + j * kLanes, load(sums + j * kLanes) + halved(halved(t[0], t[1]), halved(t[2], t[3])));
  }
}

// A task owns the columns of b. Each channel's rows are first copied to the first-level cache, without the others.
template <bool Paired>
void correlate_wide_by(const Work& work, int y) {
  constexpr Index kPixels = 1 + Paired;  // in the place of a float
  const WeightShape& shape = work.step->weight;
  const Index begin = work.owned_begin, end = work.owned_end, start = begin / kLanes * kLanes;
  const Index floats = whole_vectors((end - start + kPixels - 1) / kPixels), reach = shape.columns / 2;
  const Row a = work.a.at(y), staged{work.scratch, pitch_for(floats)};
  float* const staged_a = staged[shape.rows] + kLanes;
  Row b[kMostRows];
  for (int r = 0; r < shape.rows; ++r) b[r] = work.b.at(y + r - shape.rows / 2);
  const auto reader = [=](Index x, Index more) CASSI_LAMBDA {
    const Index first = start + kPixels * x;
    return [low = Within(first, begin - more, end + more),
            high = Within(first + kLanes, begin - more, end + more)](const float* row) CASSI_LAMBDA {
      if constexpr (Paired)
        return narrowed(low.of(row), high.of(row));
      else
        return low.of(row);
    };
  };
  Prefetcher lines(*work.prefetch, work.a.channels * floats / kLanes);
  for (int c = 0; c < work.a.channels; ++c) {
    for (Index x = -kLanes; x <= floats; x += kLanes) store(staged_a + x, reader(x, reach)(a[c]));
    for (Index x = 0; x < floats; x += kLanes) {
      lines.request();
      const auto read = reader(x, 0);
      for (int r = 0; r < shape.rows; ++r) store(staged[r] + x, read(b[r][c]));
    }
    float* sums = work.sums + c * sums_per_channel(shape);
    for (int top = 0; top < shape.rows; top += kPieceRows)
      for (int left = 0, width; left < shape.columns; left += width, sums += width * kLanes) {
        width = std::min(kPieceColumns, shape.columns - left);
        const float* const moved = Paired ? after_halves(staged_a, reach - left) : staged_a + reach - left;
        with_constant<kPieceRows>(std::min(kPieceRows, shape.rows - top), [&](auto rows) {
          with_constant<kPieceColumns>(width, [&](auto columns) {
            correlate_piece<rows, columns, Paired>(moved, {staged[top], staged.pitch}, floats, sums);
          });
        });
      }
  }
}

}  // namespace

bool is_wide(const Step& step) {
  const WeightShape& shape = step.weight;
  return shape.outputs == step.groups && shape.inputs == 1 && shape.columns >= kNarrowest && shape.columns <= kWidest &&
         shape.rows > 3 && shape.rows <= kMostRows;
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

void correlate_wide(const Work& work, int y) {
  (work.step->narrow ? correlate_wide_by<kHasPairs> : correlate_wide_by<false>)(work, y);
}

Memory correlate_wide_memory(const Step& step, Index width) {
  return {step.groups * sums_per_channel(step.weight), 0, (step.weight.rows + 1) * pitch_for(width + 2 * kLanes)};
}

void write_wide_sums(const Step& step, float* sums, float factor, float* result) {
  constexpr int kQuarter = kLanes / kPieceRows;
  const WeightShape& shape = step.weight;
  for (int c = 0; c < step.groups; ++c, sums += sums_per_channel(shape))
    for (int r = 0; r < shape.rows; ++r)
      for (int j = 0; j < shape.columns; ++j) {
        const float* const parts = sums + (r / kPieceRows * shape.columns + j) * kLanes + r % kPieceRows * kQuarter;
        *result++ = factor * std::accumulate(parts, parts + kQuarter, 0.f);
      }
}

}  // namespace cassi::fused
