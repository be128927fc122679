// Applies a function to every vector of a row. The output may lie on top of an input.
#pragma once

#include "cpu/fused/work.h"

namespace cassi::fused {

// out = function(a) or function(a, b), where b may have one channel.
template <typename Function>
CASSI_INLINE void map_row(const Work& work, int y, Function function) {
  const Row a = work.a.at(y), out = work.out.at(y);
  Row b = work.b.at(y);
  if (work.b.channels == 1) b.pitch = 0;
  const Index width = work.out.width;
  for (int c = 0, channels = work.out.channels; c < channels; ++c)
    for (Index x = 0; x < width; x += kLanes) {
      if constexpr (std::is_invocable_v<Function, Vec>)
        store(out[c] + x, function(load(a[c] + x)));
      else
        store(out[c] + x, function(load(a[c] + x), load(b[c] + x)));
    }
}

// Σ over channels of term(c), in independent chains.
template <typename Term>
CASSI_INLINE Vec channel_sum(int channels, Term term) {
  Vec sums[4] = {};
  int c = 0;
  for (; c + 4 <= channels; c += 4) {
    CASSI_UNROLL
    for (int i = 0; i < 4; ++i) sums[i] += term(c + i);
  }
  for (; c < channels; ++c) sums[0] += term(c);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

}  // namespace cassi::fused
