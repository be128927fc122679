// The measurement of a cube that is given as its factors. ops/low_rank.py has the definition.
#pragma once

#include "common/tensor.h"

namespace cassi {

// All tensors are float32 with contiguous rows, but for `spectra` (B, k, L), which may have any strides. `images` is
// (B, k, H, W), `mask` (B, H, W), and `out` (B, H, W + step (L − 1)).
void measure_factors(const Tensor& spectra, const Tensor& images, const Tensor& mask, const Tensor& out, int step,
                     int threads);

}  // namespace cassi
