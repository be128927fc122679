// Applies a function to every vector of a row. The output may lie on top of an input.
#pragma once

#include "cpu/fused/kinds.h"

namespace cassi::fused {

// Calls finish(c, x, compute(c, x)) at every vector of some channels. `Together` channels go in step, because
// a long function of one vector leaves the processor waiting on each result. It also leaves time to prefetch.
template <int Together, typename Compute, typename Finish>
CASSI_INLINE void for_vectors(const Work& work, int channels, Compute compute, Finish finish) {
  const Index width = work.out.width;
  Prefetcher lines(*work.prefetch, channels * vectors_in(width) / (Together > 1 ? 2 : Prefetcher::kLightVectors));
  const auto some_channels = [&](int first, auto together) CASSI_LAMBDA {
    constexpr int kCount = together;
    if constexpr (Together == 1) lines.request_for_light(vectors_in(width));
    for (Index x = 0; x < width; x += kLanes) {
      decltype(compute(0, 0)) results[kCount];
      CASSI_UNROLL
      for (int i = 0; i < kCount; ++i) results[i] = compute(first + i, x);
      CASSI_UNROLL
      for (int i = 0; i < kCount; ++i) finish(first + i, x, results[i]);
      CASSI_UNROLL
      for (int i = 0; i < kCount / 2; ++i) lines.request();
    }
  };
  int c = 0;
  for (; c + Together <= channels; c += Together) some_channels(c, Constant<Together>{});
  for (; c < channels; ++c) some_channels(c, Constant<1>{});
}

// out = function(a) or function(a, b), where either may have one channel.
template <int Together = 1, typename Function>
CASSI_INLINE void map_row(const Work& work, int y, Function function) {
  const auto broadcast = [y](const Rows& rows) { return Row{rows.at(y).data, rows.channels == 1 ? 0 : rows.pitch}; };
  const Row a = broadcast(work.a), b = broadcast(work.b), out = work.out.at(y);
  const auto compute = [&](int c, Index x) CASSI_LAMBDA {
    if constexpr (std::is_invocable_v<Function, Vec>)
      return function(load(a[c] + x));
    else
      return function(load(a[c] + x), load(b[c] + x));
  };
  for_vectors<Together>(work, work.out.channels, compute,
                        [&](int c, Index x, Vec result) CASSI_LAMBDA { store(out[c] + x, result); });
}

// Joins term(c) over the channels, in independent chains that each begin at `start`.
template <typename Term, typename Join>
CASSI_INLINE Vec join_over(int channels, Vec start, Term term, Join join) {
  Vec chains[] = {start, start, start, start};
  int c = 0;
  for (; c + 4 <= channels; c += 4) {
    CASSI_UNROLL
    for (int i = 0; i < 4; ++i) chains[i] = join(chains[i], term(c + i));
  }
  for (; c < channels; ++c) chains[0] = join(chains[0], term(c));
  return join(join(chains[0], chains[1]), join(chains[2], chains[3]));
}

template <typename Term>
CASSI_INLINE Vec sum_over(int channels, Term term) {
  return join_over(channels, Vec{}, term, [](Vec a, Vec b) CASSI_LAMBDA { return a + b; });
}

}  // namespace cassi::fused
