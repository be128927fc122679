// The kinds of row step, and the files that hold them.
#pragma once

#include "cpu/fused/work.h"

namespace cassi::fused {

// The floats that a step needs at the pointers of these names in `Work`.
struct Memory {
  Index sums = 0, kept = 0, scratch = 0;
};

using RowStep = void(const Work& work, int y);
using MemoryFor = Memory(const Step& step, Index width);
using WriteSums = void(const Step& step, float* sums, float factor, float* result);

struct Kind {
  RowStep* run;
  MemoryFor* memory = nullptr;
  WriteSums* write = nullptr;   // turns a reduction's running sums into its result
  bool walks_channels = false;  // it goes through all channels of a few pixels, again and again
};

Kind kind_of(const Step& step);

// elementwise.cpp
RowStep load_row, store_row, fill, offset, copy, scale_border, channel_sum, channel_dot;
RowStep add, multiply, divide, plus, times, reciprocal, square_root, rsqrt, rsqrt_backward;
void pad(const Work& work, int y, Index padding);  // puts so many zeros on either side of the result's row

// activations.cpp
RowStep relu, leaky_relu, gelu, gated_gelu, silu, sigmoid, hard_sigmoid, hyperbolic_tangent;
RowStep relu_backward, leaky_relu_backward, gelu_backward, gated_gelu_backward, silu_backward, sigmoid_backward,
    hard_sigmoid_backward, tanh_backward;
RowStep normalize, layer_norm, softmax, normalize_backward, layer_norm_backward, softmax_backward;

// convolve.cpp
RowStep convolve;

// wide.cpp
bool is_wide(const Step& step);
RowStep convolve_wide, correlate_wide;
MemoryFor convolve_wide_memory, correlate_wide_memory;
WriteSums write_wide_sums;

// narrow.cpp
std::optional<Kind> narrow_kind(const Step& step);  // its form with bfloat16 products, if it has one

// blocks.cpp
RowStep convolve_blocks, correlate_blocks;
MemoryFor convolve_blocks_memory, correlate_blocks_memory;
WriteSums write_block_sums;

// resample.cpp
RowStep shrink, grow, unshuffle, shuffle;

// reductions.cpp
RowStep pixel_sum, correlate, correlate_strided;
MemoryFor reduction_memory;
WriteSums write_sums;

}  // namespace cassi::fused
