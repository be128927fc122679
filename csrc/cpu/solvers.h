// The kernels of the training-free solvers. All tensors are float32, and outputs share no memory with inputs.
// ops/total_variation.py, ops/band_mixing.py and solvers/iterates.py have the definitions.
#pragma once

#include <optional>
#include <vector>

#include "common/tensor.h"

namespace cassi {

// `planes` and `out` are (L, H, W) with contiguous rows; `weights` is (L).
void total_variation(const Tensor& planes, const Tensor& weights, const std::vector<float>& step_sizes,
                     const Tensor& out, int threads);

// out (M, N) = matrix (M, K) · planes (K, N). With an `estimate` (M, N), the product's positive part replaces it
// instead, and `out` lies beyond that by `momentum` times the change.
void mix_bands(const Tensor& matrix, const Tensor& planes, const Tensor& out, const std::optional<Tensor>& estimate,
               float momentum, int threads);

// The next two are for a dispersion along the rows. `mask` is (L, H, W), `frame` (1, H, W'), and components (K, H, W).
// With x the positive part of synthesis · components, `frame` becomes Φx and `latest` analysis · x. `ahead` lies beyond
// that by `momentum` times the change.
void measure_components(const Tensor& synthesis, const Tensor& analysis, const Tensor& components, const Tensor& mask,
                        const std::vector<double>& offsets, float momentum, const Tensor& frame, const Tensor& latest,
                        const Tensor& ahead, int threads);

// components += analysis · Φᵀframe.
void back_project_components(const Tensor& analysis, const Tensor& frame, const Tensor& mask,
                             const std::vector<double>& offsets, const Tensor& components, int threads);

inline void require_cpu_float32(const Tensor& tensor) {
  require(tensor.dtype == DType::kFloat32 && tensor.device < 0, "expected float32 tensors on the CPU");
}

}  // namespace cassi
