// Memory is slow and a burst of requests for it stalls. So the cache lines that the next ticks will load or store are
// listed, and the arithmetic loops request a few of them in each round.
#pragma once

#include <algorithm>
#include <cstddef>

#include "cpu/simd.h"

namespace cassi::fused {

class PrefetchList {
 public:
  static constexpr std::ptrdiff_t kLineFloats = 16;
  using Line = const float*;

  // One loop's lines.
  struct Share {
    const Line* next;
    int per_round;

    CASSI_INLINE void request() {
#pragma GCC unroll 1
      for (int i = 0; i < per_round; ++i) __builtin_prefetch(*next++, 0, 2);
    }
  };

  CASSI_INLINE Share take(std::ptrdiff_t rounds) {
    rounds_ += rounds;
    const Share share{next_, end_ - next_ >= rounds * per_round_ ? per_round_ : end_ - next_ >= rounds};
    next_ += rounds * share.per_round;
    return share;
  }

  // Requests whatever the loops have left.
  void finish() { Share{next_, static_cast<int>(end_ - next_)}.request(); }

  // The lines are spread over as many rounds as the last list met.
  void start(const Line* begin, const Line* end) {
    next_ = begin, end_ = end;
    per_round_ = std::min(kMostPerRound, (end - begin + rounds_) / (rounds_ + 1));
    rounds_ = 0;
  }

 private:
  static constexpr std::ptrdiff_t kMostPerRound = 4;

  const Line *next_ = nullptr, *end_ = nullptr;
  std::ptrdiff_t rounds_ = 0;
  int per_round_ = 0;
};

}  // namespace cassi::fused
