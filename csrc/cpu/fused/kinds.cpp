// The table of row steps.
#include "cpu/fused/kinds.h"

#include <string_view>
#include <unordered_map>

namespace cassi::fused {

Kind kind_of(const Step& step) {
  if (step.kind == "convolve" && is_wide(step)) return {convolve_wide, convolve_wide_memory};
  if (step.kind == "correlate" && is_wide(step)) return {correlate_wide, correlate_wide_memory, write_wide_sums};
  if (const auto narrow = step.narrow ? narrow_kind(step) : std::nullopt) return *narrow;

  const auto across_channels = [](RowStep* run) { return Kind{run, nullptr, nullptr, true}; };
  static const std::unordered_map<std::string_view, Kind> kinds = {
      {"load", {load_row}},
      {"store", {store_row}},
      {"zeros", {fill}},
      {"spread", {fill}},
      {"offset", {offset}},
      {"copy", {copy}},
      {"add", {add}},
      {"multiply", {multiply}},
      {"divide", {divide}},
      {"plus", {plus}},
      {"times", {times}},
      {"reciprocal", {reciprocal}},
      {"sqrt", {square_root}},
      {"rsqrt", {rsqrt}},
      {"rsqrt_backward", {rsqrt_backward}},
      {"channel_sum", {channel_sum}},
      {"channel_dot", {channel_dot}},
      {"scale_border", {scale_border}},
      {"convolve", {convolve}},
      {"convolve_blocks", {convolve_blocks, convolve_blocks_memory}},
      {"shrink", {shrink}},
      {"grow", {grow}},
      {"unshuffle", {unshuffle}},
      {"shuffle", {shuffle}},
      {"relu", {relu}},
      {"relu_backward", {relu_backward}},
      {"leaky_relu", {leaky_relu}},
      {"leaky_relu_backward", {leaky_relu_backward}},
      {"silu", {silu}},
      {"silu_backward", {silu_backward}},
      {"tanh", {hyperbolic_tangent}},
      {"tanh_backward", {tanh_backward}},
      {"gelu", {gelu}},
      {"gelu_backward", {gelu_backward}},
      {"gated_gelu", {gated_gelu}},
      {"gated_gelu_backward", {gated_gelu_backward}},
      {"sigmoid", {sigmoid}},
      {"sigmoid_backward", {sigmoid_backward}},
      {"hard_sigmoid", {hard_sigmoid}},
      {"hard_sigmoid_backward", {hard_sigmoid_backward}},
      {"normalize", across_channels(normalize)},
      {"normalize_backward", across_channels(normalize_backward)},
      {"layer_norm", across_channels(layer_norm)},
      {"layer_norm_backward", across_channels(layer_norm_backward)},
      {"softmax", across_channels(softmax)},
      {"softmax_backward", across_channels(softmax_backward)},
      {"pixel_sum", {pixel_sum, reduction_memory, write_sums}},
      {"correlate", {correlate, reduction_memory, write_sums}},
      {"correlate_strided", {correlate_strided, reduction_memory, write_sums}},
      {"correlate_blocks", {correlate_blocks, correlate_blocks_memory, write_block_sums}},
  };
  return kinds.at(step.kind);
}

}  // namespace cassi::fused
