// Convolutions that keep the size. The second input, if any, is added to the result.
#include "cpu/fused/kinds.h"
#include "cpu/fused/lanes.h"
#include "cpu/fused/product.h"

namespace cassi::fused {
namespace {

constexpr int kMostTaps = 16;  // a tap is a row of the window in one input channel

// For groups of one or two inputs. Sums each of the window's columns at the aligned position and then moves those sums
// sideways, where the direct form would load every tap, mostly across cache lines. With a fixed number of `Taps`, the
// weights stay in registers. A vector is written after it was read, so a depthwise result may replace an input row.
template <int Columns, int Taps = 0>
void convolve_small_groups(const Work& work, const Product& p, int y) {
  constexpr int kReach = Columns / 2, kRoom = Taps ? Taps : kMostTaps;
  const int height = Taps ? 3 : work.step->weight.rows, taps = Taps ? Taps : height * p.inputs;
  if (taps < 1) __builtin_unreachable();
  const Row out = p.out, addend = p.addend;
  const Strided w = p.weight;
  const Index end = p.vectors * kLanes;
  Prefetcher lines(*work.prefetch, work.out.channels * (p.vectors - 1));
  Row rows[kRoom];
  Index of_tap[kRoom];
  for (int tap = 0; tap < taps; ++tap) {
    const Row row = work.a.at(y + tap % height - height / 2);
    rows[tap] = {row[tap / height], row.pitch * p.inputs};
    of_tap[tap] = tap / height * w.input + tap % height * w.row;
  }
  for (int group = 0, c = 0, groups = p.groups, outputs = p.outputs; group < groups; ++group)
    for (int m = 0; m < outputs; ++m, ++c) {
      const float* const weights = w.data + group * p.weight_group + m * w.output;
      const Vec bias = splat(p.bias.data ? p.bias.data[c * p.bias.output] : 0);
      const float* in[kRoom];
      Vec k[kRoom][Columns];
      for (int tap = 0; tap < taps; ++tap) {
        in[tap] = rows[tap][group];
        CASSI_UNROLL
        for (int j = 0; j < Columns; ++j) k[tap][j] = splat(weights[of_tap[tap] + j * w.column]);
      }

      // Each vector's result is complete once the next vector's right-hand columns are known.
      Vec before[Columns] = {}, here[Columns], unfinished{};
      const auto add_tap = [&](int tap, Index x) CASSI_LAMBDA {
        const Vec pixels = in_register(load(in[tap] + x));
        CASSI_UNROLL
        for (int j = 0; j < Columns; ++j) here[j] += k[tap][j] * pixels;
      };
      const auto sum_columns = [&](Index x) CASSI_LAMBDA {
        const Vec pixels = in_register(load(in[0] + x));
        CASSI_UNROLL
        for (int j = 0; j < Columns; ++j) here[j] = j == kReach ? k[0][j] * pixels + bias : k[0][j] * pixels;
        if constexpr (Taps) {
          CASSI_UNROLL
          for (int tap = 1; tap < Taps; ++tap) add_tap(tap, x);
        } else {
#pragma GCC unroll 1
          for (int tap = 1; tap < taps; ++tap) add_tap(tap, x);
        }
      };
      const auto begin_vector = [&]() CASSI_LAMBDA {
        unfinished = add_centred<0, kReach - 1>(here[kReach], before, here);
        CASSI_UNROLL
        for (int j = 0; j < Columns; ++j) before[j] = here[j];
      };
      const auto finish_vector = [&](Index x) CASSI_LAMBDA {
        const Vec result = add_centred<kReach + 1, Columns - 1>(unfinished, before, here);
        store(out[c] + x, addend.data ? result + load(addend[c] + x) : result);
      };
      sum_columns(0);
      begin_vector();
      for (Index x = kLanes; x < end; x += kLanes) {
        lines.request();
        sum_columns(x);
        finish_vector(x - kLanes);
        begin_vector();
      }
      CASSI_UNROLL
      for (Vec& column : here) column = Vec{};
      finish_vector(end - kLanes);
    }
}

void scale_channels(const Work& work, const Product p, int y) {
  const Row in = work.a.at(y);
  const Index end = p.vectors * kLanes;
  Prefetcher lines(*work.prefetch, work.out.channels * p.vectors / Prefetcher::kLightVectors);
  for (int group = 0, c = 0; group < p.groups; ++group)
    for (int m = 0; m < p.outputs; ++m, ++c) {
      lines.request_for_light(p.vectors);
      const Vec factor = splat(p.weight.data[group * p.weight_group + m * p.weight.output]);
      const Vec bias = splat(p.bias.data ? p.bias.data[c * p.bias.output] : 0);
      for (Index x = 0; x < end; x += kLanes) {
        const Vec result = factor * load(in[group] + x) + bias;
        store(p.out[c] + x, p.addend.data ? result + load(p.addend[c] + x) : result);
      }
    }
}

}  // namespace

void convolve(const Work& work, int y) {
  const Step& step = *work.step;
  const WeightShape& shape = step.weight;
  const Strided w = oriented_weight(work);
  Product p;
  p.groups = step.groups;
  p.outputs = work.out.channels / step.groups;
  p.inputs = work.a.channels / step.groups;
  p.weight_group = shape.outputs / step.groups * work.weight.output;
  p.vectors = vectors_in(work.out.width);
  p.weight = w;
  p.bias = work.bias;
  p.out = work.out.at(y);
  if (step.in.size() > 1) p.addend = work.b.at(y);

  if (p.inputs == 1 && shape.rows == 1 && shape.columns == 1) return scale_channels(work, p, y);
  if (p.inputs <= 2 && shape.rows * p.inputs <= kMostTaps && shape.rows * shape.columns > 1 &&
      shape.columns <= kWidestWindow) {
    if (shape.rows == 3 && shape.columns == 3)
      return (p.inputs == 1 ? convolve_small_groups<3, 3> : convolve_small_groups<3, 6>)(work, p, y);
    if (shape.rows == 3 && shape.columns == 5 && p.inputs == 2) return convolve_small_groups<5, 6>(work, p, y);
    return with_window(shape.columns, [&](auto columns) { convolve_small_groups<columns>(work, p, y); });
  }

  p.columns = shape.columns;
  p.in_pitch = work.a.pitch;
  p.in_group = p.inputs * p.in_pitch, p.out_group = p.outputs * p.out.pitch;
  p.prefetch = work.prefetch;
  const int top = y - shape.rows / 2, end = std::min(top + shape.rows, work.a.height);
  for (int first = std::max(top, 0); first < end; first += p.rows) {
    p.rows = std::min(Product::kMostRows, end - first);
    for (int r = 0; r < p.rows; ++r) p.in[r] = work.a.at(first + r).data;
    p.weight.data = w.data + (first - top) * w.row;
    p.addend_group = p.outputs * p.addend.pitch;
    multiply_matrices(p);
    p.addend = p.out, p.bias = {};
  }
}

}  // namespace cassi::fused
