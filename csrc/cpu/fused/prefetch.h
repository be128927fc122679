// Memory is slow and a burst of requests for it stalls. So the cache lines that the next ticks will load or store are
// listed, and the arithmetic loops request a few of them in each round.
#pragma once

#include <algorithm>
#include <cstddef>

#include "cpu/simd.h"

namespace cassi::fused {

class PrefetchList {
 public:
  using Line = const float*;
  static constexpr std::ptrdiff_t kLineFloats = 16;
  static constexpr std::ptrdiff_t kMostPerRound = 4;  // and so many places have to follow a list

  // The lines are spread over as many rounds as the last list met.
  void start(Line* begin, Line* end) {
    std::fill_n(end, kMostPerRound, reinterpret_cast<Line>(begin));
    next_ = begin, end_ = end;
    per_round_ = std::min(kMostPerRound, (end - begin + rounds_) / (rounds_ + 1));
    rounds_ = 0;
  }

  // Requests whatever the loops have left.
  void finish() {
    while (next_ < end_) __builtin_prefetch(*next_++, 0, 2);
  }

 private:
  friend class Prefetcher;

  const Line *next_ = nullptr, *end_ = nullptr;
  std::ptrdiff_t rounds_ = 0, per_round_ = 0;
};

// Keeps the place in the list in a register, for a loop of about so many `rounds`.
class Prefetcher {
 public:
  CASSI_INLINE Prefetcher(PrefetchList& list, std::ptrdiff_t rounds) : list_(list), next_(list.next_), end_(list.end_) {
    list.rounds_ += rounds;
  }

  CASSI_INLINE ~Prefetcher() { list_.next_ = next_; }

  CASSI_INLINE void request() {
    if (__builtin_expect(next_ >= end_, 1)) return;
    const PrefetchList::Line* const last = next_ + list_.per_round_;
    do __builtin_prefetch(*next_++, 0, 2);
    while (next_ < last);
  }

  // For a row of vectors that take only a few instructions each.
  static constexpr std::ptrdiff_t kLightVectors = 4;
  CASSI_INLINE void request_for_light(std::ptrdiff_t vectors) {
    for (; vectors >= kLightVectors && next_ < end_; vectors -= kLightVectors) request();
  }

 private:
  PrefetchList& list_;
  const PrefetchList::Line *next_, *const end_;
};

}  // namespace cassi::fused
