// The matrix product behind every dense step: register tiles of outputs × vectors, with the weights read in place.
#pragma once

#include "cpu/fused/work.h"

namespace cassi::fused {

// For each group: out[m][x] = Σ weight[m, k, r, j] · in[r][k][x + j − columns / 2] + bias[m] + addend[m][x].
struct Product {
  static constexpr int kMostRows = 3;

  int groups = 1, outputs, inputs;  // per group
  int rows = 1, columns = 1;
  Index vectors;
  const float* in[kMostRows];
  Index in_pitch;
  Strided weight, bias;
  Index in_group = 0, weight_group = 0, out_group = 0, addend_group = 0;  // from one group to the next
  Row out, addend;                                                        // the addend may be the output
  bool paired = false;  // weights and inputs are pairs of bfloat16 numbers
  PrefetchList* prefetch;
};

void multiply_matrices(const Product& product);

// A sum over pixels as such a product: one input is transposed, and the sums are [the other's channel][window][its
// own].
struct DenseLayout {
  int taps, across, down;  // channels per group of the transposed input, and of the other
  bool transposes_a;
  Index pitch;

  explicit DenseLayout(const Step& step) {
    const int outputs = step.weight.outputs / step.groups, inputs = step.weight.inputs;
    // Padding to whole vectors wastes multiply-adds, and transposing a channel costs about as much as 12 of them.
    const auto cost = [](Index across, Index down) { return vectors_in(across) * (down + 12); };
    taps = step.weight.rows * step.weight.columns;
    transposes_a = taps > 1 || cost(outputs, inputs) <= cost(inputs, outputs);
    across = transposes_a ? outputs : inputs;
    down = transposes_a ? inputs : outputs;
    pitch = whole_vectors(across);
  }

  Index group_size() const { return down * taps * pitch; }
};

}  // namespace cassi::fused
