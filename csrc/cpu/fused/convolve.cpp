// Convolutions that keep the size. The second input, if any, is added to the result.
#include "cpu/fused/kinds.h"
#include "cpu/fused/lanes.h"
#include "cpu/fused/product.h"

namespace cassi::fused {
namespace {

// For groups of one or two inputs. Sums each of the window's columns at the aligned position and then moves those sums
// sideways, where the direct form would load every tap, mostly across cache lines.
template <int Inputs, int Columns>
void convolve_small_groups(const Work& work, const Product& p, int y) {
  constexpr int kTaps = 3 * Inputs, kReach = Columns / 2;
  const Row rows[] = {work.a.at(y - 1), work.a.at(y), work.a.at(y + 1)}, out = p.out, addend = p.addend;
  const Strided w = p.weight;
  const Index end = p.vectors * kLanes;
  for (int group = 0, c = 0, groups = p.groups, outputs = p.outputs; group < groups; ++group)
    for (int m = 0; m < outputs; ++m, ++c) {
      const float* const weights = w.data + group * p.weight_group + m * w.output;
      const float* in[kTaps];
      Vec k[kTaps][Columns];
      CASSI_UNROLL
      for (int tap = 0; tap < kTaps; ++tap) {
        in[tap] = rows[tap % 3][group * Inputs + tap / 3];
        CASSI_UNROLL
        for (int j = 0; j < Columns; ++j)
          k[tap][j] = splat(weights[tap / 3 * w.input + tap % 3 * w.row + j * w.column]);
      }

      // Each vector's result is complete once the next vector's right-hand columns are known.
      Vec before[Columns] = {}, here[Columns], unfinished{};
      const auto sum_columns = [&](Index x) CASSI_LAMBDA {
        CASSI_UNROLL
        for (int tap = 0; tap < kTaps; ++tap) {
          const Vec pixels = in_register(load(in[tap] + x));
          CASSI_UNROLL
          for (int j = 0; j < Columns; ++j) here[j] = tap ? here[j] + k[tap][j] * pixels : k[tap][j] * pixels;
        }
      };
      const auto begin_vector = [&]() CASSI_LAMBDA {
        unfinished = here[kReach] + from_left(before[kReach - 1], here[kReach - 1]);
        if constexpr (kReach == 2) unfinished += pick<kLanes - 2>(before[0], here[0]);
        CASSI_UNROLL
        for (int j = 0; j < Columns; ++j) before[j] = here[j];
      };
      const auto finish_vector = [&](Index x) CASSI_LAMBDA {
        Vec result = unfinished + from_right(before[kReach + 1], here[kReach + 1]);
        if constexpr (kReach == 2) result += pick<2>(before[4], here[4]);
        store(out[c] + x, addend.data ? result + load(addend[c] + x) : result);
      };
      auto lines = work.prefetch->take(end / kLanes - 1);
      sum_columns(0);
      begin_vector();
      for (Index x = kLanes; x < end; x += kLanes) {
        prefetch_one(lines);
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
  for (int group = 0, c = 0; group < p.groups; ++group)
    for (int m = 0; m < p.outputs; ++m, ++c) {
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
  if (p.inputs <= 2 && shape.rows == 3 && shape.columns > 1 && !p.bias.data) {
    if (shape.columns == 3)
      return (p.inputs == 1 ? convolve_small_groups<1, 3> : convolve_small_groups<2, 3>)(work, p, y);
    if (p.inputs == 2) return convolve_small_groups<2, 5>(work, p, y);
  }

  const int top = y - shape.rows / 2, first = std::max(top, 0);
  p.rows = std::min(top + shape.rows, work.a.height) - first;
  p.columns = shape.columns;
  for (int r = 0; r < p.rows; ++r) p.in[r] = work.a.at(first + r).data;
  p.weight.data += (first - top) * w.row;
  p.in_pitch = work.a.pitch;
  p.in_group = p.inputs * p.in_pitch, p.out_group = p.outputs * p.out.pitch,
  p.addend_group = p.outputs * p.addend.pitch;
  p.prefetch = work.prefetch;
  multiply_matrices(p);
}

}  // namespace cassi::fused
