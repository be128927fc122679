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
  PrefetchList* prefetch;
};

void multiply_matrices(const Product& product);

}  // namespace cassi::fused
