// Attention among groups of an image's pixels. ops/window_attention.py has the definition.
#pragma once

#include <optional>

#include "common/tensor.h"

namespace cassi {

// All tensors are contiguous float32. `qkv` is (B, 3C, H, W). `position` is (heads, keys, queries), with the queries
// padded to a multiple of 16. `out` is (B, C, H, W).
//
// Given the result's `gradient`, `out` gets that of `qkv` instead, and each thread adds its part of that of `position`
// to its own plane of `of_position`.
void window_attention(const Tensor& qkv, const Tensor& position, const Tensor& out,
                      const std::optional<Tensor>& gradient, const std::optional<Tensor>& of_position, int window,
                      bool shuffled, int threads);

}  // namespace cassi
