// Memory is slow and a burst of requests for it stalls. So the cache lines that the next tick will load or store are
// listed, and the arithmetic loops request one of them in each round.
#pragma once

#include <cstddef>

#include "cpu/simd.h"

namespace cassi::fused {

struct PrefetchList {
  static constexpr std::ptrdiff_t kLineFloats = 16;
  using Line = const float*;

  const Line* next = nullptr;
  const Line* end = nullptr;

  // Hands out lines for a loop of `rounds`, or null if there are too few left.
  CASSI_INLINE const Line* take(std::ptrdiff_t rounds) {
    if (end - next < rounds) return nullptr;
    next += rounds;
    return next - rounds;
  }
};

CASSI_INLINE void prefetch_one(const PrefetchList::Line*& lines) {
  if (lines) __builtin_prefetch(*lines++, 0, 2);
}

}  // namespace cassi::fused
