// Chambolle's total-variation denoising of each plane; ops/total_variation.py has the definition.
#pragma once

#include <vector>

#include "common/tensor.h"

namespace cassi {

// `planes` and `out` are (L, H, W) with contiguous rows and no memory in common; `weights` is (L). All are float32.
void total_variation(const Tensor& planes, const Tensor& weights, const std::vector<float>& step_sizes,
                     const Tensor& out, int threads);

}  // namespace cassi
