// Sums over the pixels that a task owns.
//
// Small groups keep a vector of partial sums for each element of the result. Large ones are a matrix product over the
// pixels, as `DenseLayout` says.
#include "cpu/fused/kinds.h"
#include "cpu/fused/lanes.h"
#include "cpu/fused/product.h"

namespace cassi::fused {
namespace {

bool is_dense(const Step& step) { return std::min(step.weight.outputs / step.groups, step.weight.inputs) > 4; }

// Calls body(x, keep) for each vector with owned pixels; keep(v) zeroes v's other lanes.
template <typename Body>
CASSI_INLINE void for_owned(Index begin, Index end, Body body) {
  const auto partly = [&](Index x) CASSI_LAMBDA {
    const IntVec owned = lanes_within(x, begin, end);
    body(x, [owned](Vec v) CASSI_LAMBDA { return keep_lanes(v, owned); });
  };
  Index x = begin / kLanes * kLanes;
  if (x < begin) partly(x), x += kLanes;
  for (; x + kLanes <= end; x += kLanes) body(x, [](Vec v) CASSI_LAMBDA { return v; });
  if (x < end) partly(x);
}

template <int Count>
CASSI_INLINE void add_to(float* sums, const Vec (&terms)[Count]) {
  CASSI_UNROLL
  for (int i = 0; i < Count; ++i) store(sums + i * kLanes, load(sums + i * kLanes) + terms[i]);
}

// Height × Width of the window, from its row `top` and its column `left`. Here a task owns the columns of b, so the
// window's columns move a, which is one row rather than several.
template <int Height, int Width>
void correlate_small(const Work& work, int y, int top, int left) {
  const WeightShape& shape = work.step->weight;
  Row a = work.a.at(y), b[Height];
  a.data += shape.columns / 2 - left;
  for (int r = 0; r < Height; ++r) b[r] = work.b.at(y + top + r - shape.rows / 2);
  const int groups = work.step->groups, outputs = work.a.channels / groups, inputs = work.b.channels / groups;
  const Index begin = work.owned_begin, end = work.owned_end, per_row = shape.columns * kLanes;
  float* sums = work.sums + top * per_row + left * kLanes;
  for (int group = 0; group < groups; ++group)
    for (int o = group * outputs; o < (group + 1) * outputs; ++o)
      for (int i = group * inputs; i < (group + 1) * inputs; ++i, sums += shape.rows * per_row) {
        Vec terms[Height][Width] = {};
        for_owned(begin, end, [&](Index x, auto keep) CASSI_LAMBDA {
          Vec rows[Height];
          CASSI_UNROLL
          for (int r = 0; r < Height; ++r) rows[r] = in_register(keep(load(b[r][i] + x)));
          CASSI_UNROLL
          for (int j = 0; j < Width; ++j) {
            const Vec moved = in_register(keep(load(a[o] + x - j)));
            CASSI_UNROLL
            for (int r = 0; r < Height; ++r) terms[r][j] += moved * rows[r];
          }
        });
        CASSI_UNROLL
        for (int r = 0; r < Height; ++r) add_to(sums + r * per_row, terms[r]);
      }
}

// to[x][c] = from[c][x], with zeros in the channels that fill the last vector.
void transpose_row(Row to, Row from, int channels, Index begin, Index end) {
  for (Index x = begin / kLanes * kLanes; x < end; x += kLanes)
    for (int first = 0; first < channels; first += kLanes) {
      Vec block[kLanes];
      CASSI_UNROLL
      for (int i = 0; i < kLanes; ++i) block[i] = first + i < channels ? load(from[first + i] + x) : Vec{};
      transpose(block);
      CASSI_UNROLL
      for (int i = 0; i < kLanes; ++i) store(to[x + i] + first, block[i]);
    }
}

void correlate_dense(const Work& work, int y) {
  constexpr int kChunk = 64;  // pixels whose transposed form stays in the first-level cache
  const Step& step = *work.step;
  const DenseLayout layout(step);
  const Row across = (layout.transposes_a ? work.a : work.b).at(y);
  const Rows& down = layout.transposes_a ? work.b : work.a;
  const Row transposed{work.scratch, layout.pitch};
  const int chunk = std::max<Index>(kChunk, 4096 / layout.pitch / kLanes * kLanes);

  Product p;
  p.outputs = layout.down;
  p.vectors = layout.pitch / kLanes;
  p.in_pitch = layout.pitch;
  p.prefetch = work.prefetch;
  for (int group = 0; group < step.groups; ++group) {
    transpose_row(transposed, {across[group * layout.across], across.pitch}, layout.across, work.owned_begin,
                  work.owned_end);
    for (int x = work.owned_begin; x < work.owned_end; x += p.inputs) {
      const int left = work.owned_end - x;
      p.inputs = left < chunk * 3 / 2 ? left : chunk;
      p.in[0] = transposed[x];
      for (int tap = 0; tap < layout.taps; ++tap) {
        const int row = y + tap / step.weight.columns - step.weight.rows / 2;
        const int shift = tap % step.weight.columns - step.weight.columns / 2;
        if (!down.has(row)) continue;
        p.weight = {down.at(row)[group * layout.down] + x + shift, down.pitch, 1};
        p.out = p.addend = {work.sums + group * layout.group_size() + tap * layout.pitch, layout.taps * layout.pitch};
        multiply_matrices(p);
      }
    }
  }
}

template <int Size>
void correlate_strided_by(const Work& work, int y) {
  const Row coarse = work.a.at(y);
  const Index begin = work.owned_begin, end = work.owned_end;
  Row fine[Size];
  for (int i = 0; i < Size; ++i) fine[i] = work.b.at(2 * y + 1 - Size / 2 + i);
  for (int c = 0, channels = work.a.channels; c < channels; ++c) {
    Vec terms[Size * Size] = {};
    for_owned(begin, end, [&](Index x, auto keep) CASSI_LAMBDA {
      const Vec pixels = keep(load(coarse[c] + x));
      CASSI_UNROLL
      for (int i = 0; i < Size; ++i) {
        Vec columns[Size];
        strided_columns(fine[i][c], x, columns);
        CASSI_UNROLL
        for (int j = 0; j < Size; ++j) terms[i * Size + j] += pixels * keep(columns[j]);
      }
    });
    add_to(work.sums + Index{c} * Size * Size * kLanes, terms);
  }
}

}  // namespace

void pixel_sum(const Work& work, int y) {
  const Row a = work.a.at(y);
  const Index begin = work.owned_begin, end = work.owned_end;
  for (int c = 0, channels = work.a.channels; c < channels; ++c) {
    Vec total[1] = {};
    for_owned(begin, end, [&](Index x, auto keep) CASSI_LAMBDA { total[0] += keep(load(a[c] + x)); });
    add_to(work.sums + c * kLanes, total);
  }
}

void correlate(const Work& work, int y) {
  const WeightShape& shape = work.step->weight;
  if (is_dense(*work.step)) return correlate_dense(work, y);
  for (int top = 0, height; top < shape.rows; top += height) {
    height = shape.rows - top < 3 ? 1 : 3;
    for (int left = 0, width; left < shape.columns; left += width) {
      width = std::min(kWidestWindow, (shape.columns - left - 1) / 2 * 2 + 1);
      with_window(width, [&](auto columns) {
        (height == 1 ? correlate_small<1, columns> : correlate_small<3, columns>)(work, y, top, left);
      });
    }
  }
}

void correlate_strided(const Work& work, int y) {
  (work.step->weight.rows == 2 ? correlate_strided_by<2> : correlate_strided_by<4>)(work, y);
}

Memory reduction_memory(const Step& step, Index width) {
  const WeightShape& shape = step.weight;
  if (!is_dense(step)) return {Index{shape.outputs} * shape.inputs * shape.rows * shape.columns * kLanes};
  const DenseLayout layout(step);
  return {step.groups * layout.group_size(), 0, whole_vectors(width) * layout.pitch};
}

void write_sums(const Step& step, float* sums, float factor, float* result) {
  const WeightShape& shape = step.weight;
  const int taps = shape.rows * shape.columns, outputs = shape.outputs / step.groups;
  if (!is_dense(step)) {
    for (Index i = 0; i < Index{shape.outputs} * shape.inputs * taps; ++i)
      result[i] = factor * sum(load(sums + i * kLanes));
    return;
  }
  const DenseLayout layout(step);
  const Index per_channel = taps * layout.pitch;
  const Index per_output = layout.transposes_a ? 1 : per_channel, per_input = layout.transposes_a ? per_channel : 1;
  float* to = result;
  for (int o = 0; o < shape.outputs; ++o) {
    const float* from = sums + o / outputs * layout.group_size() + o % outputs * per_output;
    for (int i = 0; i < shape.inputs; ++i)
      for (int tap = 0; tap < taps; ++tap) *to++ = factor * from[i * per_input + tap * layout.pitch];
  }
}

}  // namespace cassi::fused
