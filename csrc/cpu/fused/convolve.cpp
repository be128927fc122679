// Convolutions that keep the size. The second input, if any, is added to the result.
#include "cpu/fused/lanes.h"
#include "cpu/fused/product.h"

namespace cassi::fused {
namespace {

// Sums each of the window's columns at the aligned position and then moves two of the sums by a lane,
// which takes three loads where the direct form takes nine, six of them across cache lines.
template <bool Adds>
void depthwise_3x3(const Work& work, Strided w, int y) {
  const Row above = work.a.at(y - 1), middle = work.a.at(y), below = work.a.at(y + 1), out = work.out.at(y);
  const Row addend = work.b.at(y);
  const Index end = whole_vectors(work.out.width);
  for (int c = 0, channels = work.out.channels; c < channels; ++c) {
    Vec k[3][3];
    CASSI_UNROLL
    for (int i = 0; i < 9; ++i) k[i / 3][i % 3] = splat(w.data[c * w.output + i / 3 * w.row + i % 3 * w.column]);
    const float *top = above[c], *centre = middle[c], *bottom = below[c], *extra = addend[c];
    float* to = out[c];

    Vec a = load(top), b = load(centre), d = load(bottom);
    const auto column = [&](int j) CASSI_LAMBDA { return k[0][j] * a + k[1][j] * b + k[2][j] * d; };
    Vec left_before{}, right = column(2);
    for (Index x = 0; x < end; x += kLanes) {
      const Vec left = column(0);
      Vec result = from_left(left_before, left) + k[0][1] * a + k[1][1] * b + k[2][1] * d;
      a = load(top + x + kLanes), b = load(centre + x + kLanes), d = load(bottom + x + kLanes);
      const Vec right_after = column(2);
      result += from_right(right, right_after);
      store(to + x, Adds ? result + load(extra + x) : result);
      left_before = left, right = right_after;
    }
  }
}

void scale_channels(const Work& work, Strided w, int y) {
  const Row in = work.a.at(y), addend = work.b.at(y), out = work.out.at(y);
  const Index end = whole_vectors(work.out.width);
  for (int c = 0, channels = work.out.channels; c < channels; ++c) {
    const Vec factor = splat(w.data[c * w.output]);
    for (Index x = 0; x < end; x += kLanes) store(out[c] + x, factor * load(in[c] + x) + load(addend[c] + x));
  }
}

}  // namespace

void convolve(const Work& work, int y) {
  const Step& step = *work.step;
  const WeightShape& shape = step.weight;
  Strided w = work.weight;
  if (step.transposed) {
    w.data += (shape.rows - 1) * w.row + (shape.columns - 1) * w.column;
    w.row = -w.row, w.column = -w.column;
  }
  const bool adds = step.in.size() > 1;
  if (shape.outputs == step.groups && shape.inputs == 1 && !work.bias.data) {
    if (shape.rows == 1 && shape.columns == 1) return scale_channels(work, w, y);
    if (shape.rows == 3 && shape.columns == 3) return (adds ? depthwise_3x3<true> : depthwise_3x3<false>)(work, w, y);
  }

  Product p;
  p.groups = step.groups;
  p.outputs = work.out.channels / step.groups;
  p.inputs = work.a.channels / step.groups;
  p.weight_group = shape.outputs / step.groups * w.output;
  if (step.transposed) std::swap(w.output, w.input);

  const int top = y - shape.rows / 2, first = std::max(top, 0);
  p.rows = std::min(top + shape.rows, work.a.height) - first;
  p.columns = shape.columns;
  for (int r = 0; r < p.rows; ++r) p.in[r] = work.a.at(first + r).data;
  w.data += (first - top) * w.row;

  p.in_pitch = work.a.pitch;
  p.vectors = vectors_in(work.out.width);
  p.weight = w;
  p.bias = work.bias;
  p.out = work.out.at(y);
  if (adds) p.addend = work.b.at(y);
  multiply_matrices(p);
}

}  // namespace cassi::fused
