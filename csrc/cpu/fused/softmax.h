// The softmax over the channels of one vector of pixels. The output may lie on top of an input.
#pragma once

#include "cpu/fused/elementwise.h"
#include "cpu/fused/functions.h"

namespace cassi::fused {

CASSI_INLINE void softmax_of(Row in, Row out, int channels) {
  const auto larger = [](Vec a, Vec b) CASSI_LAMBDA { return max(a, b); };
  const Vec largest = join_over(channels, load(in[0]), [&](int c) { return load(in[c]); }, larger);
  const Vec share = 1 / sum_over(channels, [&](int c) CASSI_LAMBDA {
                      const Vec term = exponential(load(in[c]) - largest);
                      store(out[c], term);
                      return term;
                    });
  for (int c = 0; c < channels; ++c) store(out[c], load(out[c]) * share);
}

inline void through_softmax(Row result, Row gradient, Row out, int channels) {
  const Vec along = sum_over(channels, [&](int c) { return load(result[c]) * load(gradient[c]); });
  for (int c = 0; c < channels; ++c) store(out[c], load(result[c]) * (load(gradient[c]) - along));
}

}  // namespace cassi::fused
