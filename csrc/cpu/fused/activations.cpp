// The non-linear steps and their gradients.
#include "cpu/fused/elementwise.h"
#include "cpu/fused/functions.h"
#include "cpu/fused/gelu.h"
#include "cpu/fused/pairs.h"
#include "cpu/fused/softmax.h"

namespace cassi::fused {
namespace {

constexpr int kTogether = 4;
constexpr float kEpsilon = 1e-5f;  // of `normalize`

struct Spread {
  Vec mean, inverse_deviation;
};

CASSI_INLINE Spread spread_over_channels(Row in, int channels, float epsilon) {
  const float share = 1.f / channels;
  const Vec mean = sum_over(channels, [&](int c) { return load(in[c]); }) * share;
  const Vec squares = sum_over(channels, [&](int c) {
    const Vec centred = load(in[c]) - mean;
    return centred * centred;
  });
  return {mean, 1 / sqrt(squares * share + epsilon)};
}

// out[c] = value(c) · weight[c] + bias[c], as far as the step has those.
template <typename Value>
CASSI_INLINE void store_scaled(const Work& work, Row out, int channels, Value value) {
  static constexpr float kOne = 1, kZero = 0;
  const float *weight = work.weight.data ? work.weight.data : &kOne, *bias = work.bias.data ? work.bias.data : &kZero;
  const Index weight_stride = work.weight.output, bias_stride = work.bias.output;
  for (int c = 0; c < channels; ++c) store(out[c], value(c) * weight[c * weight_stride] + bias[c * bias_stride]);
}

// Calls body(a, b, out, channels) at every vector of every group, with rows that start there.
template <typename Body>
CASSI_INLINE void for_groups(const Work& work, int y, Body body) {
  const Row a = work.a.at(y), b = work.b.at(y), out = work.out.at(y);
  const int channels = work.out.channels / work.step->groups;
  for (int first = 0; first < work.out.channels; first += channels)
    for (Index x = 0; x < work.out.width; x += kLanes)
      body(Row{a[first] + x, a.pitch}, Row{b[first] + x, b.pitch}, Row{out[first] + x, out.pitch}, channels);
}

template <typename Body>
CASSI_INLINE void with_gelu(const Work& work, Body body) {
  if constexpr (kHasPairs)
    if (work.step->narrow) return body(Gelu<true>{});
  body(Gelu<false>{});
}

}  // namespace

void gelu(const Work& work, int y) {
  with_gelu(work, [&](const auto& function) CASSI_LAMBDA {
    map_row<kTogether>(work, y, [&](Vec x) CASSI_LAMBDA { return function.value(x); });
  });
}

void gelu_backward(const Work& work, int y) {
  with_gelu(work, [&](const auto& function) CASSI_LAMBDA {
    map_row<kTogether>(work, y,
                       [&](Vec x, Vec gradient) CASSI_LAMBDA { return function.with_slope(x).slope * gradient; });
  });
}

void gated_gelu(const Work& work, int y) {
  with_gelu(work, [&](const auto& function) CASSI_LAMBDA {
    const Row in = work.a.at(y), out = work.out.at(y);
    const int half = work.out.channels;
    for_vectors<kTogether>(
        work, half, [&](int c, Index x) CASSI_LAMBDA { return function.value(load(in[c] + x)); },
        [&](int c, Index x, Vec gate) CASSI_LAMBDA { store(out[c] + x, gate * load(in[c + half] + x)); });
  });
}

void gated_gelu_backward(const Work& work, int y) {
  with_gelu(work, [&](const auto& function) CASSI_LAMBDA {
    const Row in = work.a.at(y), gradients = work.b.at(y), out = work.out.at(y);
    const int half = work.b.channels;
    for_vectors<kTogether>(
        work, half, [&](int c, Index x) CASSI_LAMBDA { return function.with_slope(load(in[c] + x)); },
        [&](int c, Index x, ValueAndSlope gate) CASSI_LAMBDA {
          const Vec gradient = load(gradients[c] + x), value = load(in[c + half] + x);
          store(out[c] + x, gradient * value * gate.slope);
          store(out[c + half] + x, gradient * gate.value);
        });
  });
}

void sigmoid(const Work& work, int y) {
  map_row<kTogether>(work, y, [](Vec x) CASSI_LAMBDA { return sigmoid_of(x); });
}

void sigmoid_backward(const Work& work, int y) {
  map_row(work, y, [](Vec result, Vec gradient) { return gradient * result * (1 - result); });
}

void silu(const Work& work, int y) {
  map_row<kTogether>(work, y, [](Vec x) CASSI_LAMBDA { return max(splat(-kSaturated), x) * sigmoid_of(x); });
}

void silu_backward(const Work& work, int y) {
  map_row<kTogether>(work, y, [](Vec x, Vec gradient) CASSI_LAMBDA {
    const Vec gate = sigmoid_of(x);
    return gate * (1 + saturated(x) * (1 - gate)) * gradient;
  });
}

void hyperbolic_tangent(const Work& work, int y) {
  map_row<kTogether>(work, y, [](Vec x) CASSI_LAMBDA { return tanh_of(x); });
}

void tanh_backward(const Work& work, int y) {
  map_row(work, y, [](Vec result, Vec gradient) { return (1 - result * result) * gradient; });
}

void relu(const Work& work, int y) {
  map_row(work, y, [](Vec x) { return max(Vec{}, x); });
}

void relu_backward(const Work& work, int y) {
  map_row(work, y, [](Vec x, Vec gradient) { return x <= 0 ? Vec{} : gradient; });
}

void leaky_relu(const Work& work, int y) {
  map_row(work, y, [slope = work.step->factor](Vec x) { return x > 0 ? x : x * slope; });
}

void leaky_relu_backward(const Work& work, int y) {
  map_row(work, y, [slope = work.step->factor](Vec x, Vec gradient) { return x > 0 ? gradient : gradient * slope; });
}

void hard_sigmoid(const Work& work, int y) {
  map_row(work, y, [](Vec x) { return min(splat(1), max(Vec{}, x / 6 + 0.5f)); });
}

void hard_sigmoid_backward(const Work& work, int y) {
  map_row(work, y, [](Vec x, Vec gradient) { return abs(x) <= 3 ? gradient / 6 : Vec{}; });
}

void normalize(const Work& work, int y) {
  for_groups(work, y, [&](Row in, Row, Row out, int channels) CASSI_LAMBDA {
    const Vec scale = spread_over_channels(in, channels, kEpsilon).inverse_deviation;
    store_scaled(work, out, channels, [&](int c) { return load(in[c]) * scale; });
  });
}

void normalize_backward(const Work& work, int y) {
  for_groups(work, y, [](Row in, Row gradient, Row out, int channels) CASSI_LAMBDA {
    const auto [mean, scale] = spread_over_channels(in, channels, kEpsilon);
    const Vec along = sum_over(channels, [&](int c) { return load(in[c]) * load(gradient[c]); });
    const Vec through_variance = along * scale * scale * (1.f / channels);
    for (int c = 0; c < channels; ++c)
      store(out[c], (load(gradient[c]) - (load(in[c]) - mean) * through_variance) * scale);
  });
}

void layer_norm(const Work& work, int y) {
  for_groups(work, y, [&](Row in, Row, Row out, int channels) CASSI_LAMBDA {
    const Spread spread = spread_over_channels(in, channels, work.step->factor);
    store_scaled(work, out, channels, [&](int c) { return (load(in[c]) - spread.mean) * spread.inverse_deviation; });
  });
}

void layer_norm_backward(const Work& work, int y) {
  for_groups(work, y, [epsilon = work.step->factor](Row in, Row gradient, Row out, int channels) CASSI_LAMBDA {
    const Spread spread = spread_over_channels(in, channels, epsilon);
    const Vec scale = spread.inverse_deviation;
    const auto centred = [&](int c) CASSI_LAMBDA { return load(in[c]) - spread.mean; };
    const Vec through_mean = sum_over(channels, [&](int c) { return load(gradient[c]); }) * (1.f / channels);
    const Vec along = sum_over(channels, [&](int c) { return centred(c) * load(gradient[c]); });
    const Vec through_variance = along * scale * scale * (1.f / channels);
    for (int c = 0; c < channels; ++c)
      store(out[c], (load(gradient[c]) - through_mean - centred(c) * through_variance) * scale);
  });
}

void softmax(const Work& work, int y) {
  for_groups(work, y, [](Row in, Row, Row out, int channels) CASSI_LAMBDA { softmax_of(in, out, channels); });
}

void softmax_backward(const Work& work, int y) { for_groups(work, y, through_softmax); }

}  // namespace cassi::fused
