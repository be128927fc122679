// The block of ΦΦᵀ that couples the shots at one detector pixel. The CPU and CUDA kernels share its solution.
#pragma once

#include <type_traits>

#include "physics/jobs.h"

#if defined(__CUDACC__)
#define CASSI_UNROLL _Pragma("unroll")
#else
#define CASSI_UNROLL _Pragma("GCC unroll 8")
#endif

namespace cassi::physics {

// T is a number or a vector of them. `Shots` is 0 where their count is known only at run time.
template <typename T, int Shots>
class Block {
 public:
  static constexpr int kRoom = Shots == 0 ? kMaxShots : Shots > 4 ? 8 : Shots;  // whole tiles of the CPU's sums

  T values[kRoom];        // Φv at first, then the right-hand side, and in the end the dual variable
  T lower[kRoom][kRoom];  // the block's lower triangle, and later its factors
  int count;              // of the shots

  CASSI_SHARED int shots() const { return Shots ? Shots : count; }

  // For floats. It returns where that precision is not enough, since a shot is too much like the ones before it.
  CASSI_SHARED auto solve_if_regular(float penalty) {
    T diagonal[kRoom];
    each([&](int s) {
      const auto dark = is_dark(lower[s][s] + penalty);
      diagonal[s] = lower[s][s] = dark ? T{} + 1 : lower[s][s] + penalty;
      values[s] = dark ? T{} : values[s];
    });
    factor();
    solve(values);
    auto regular = T{} == T{};
    each([&](int s) { regular &= (diagonal[s] * lower[s][s] < 8) & (diagonal[s] * lower[s][s] > 0); });
    return !regular;
  }

  // For doubles: the pseudo-inverse, which `solve_blocks` in cassi_fast/ops/physics/shots.py explains.
  template <typename AnyPositive>
  CASSI_SHARED void solve_least_squares(double penalty, AnyPositive any_positive) {
    T damping = T{} + double{kDark}, diagonal[kRoom], other[kRoom];
    each([&](int s) {
      diagonal[s] = lower[s][s] + penalty;
      const T least = kSingular * (diagonal[s] < 0 ? -diagonal[s] : diagonal[s]);
      damping = least > damping ? least : damping;
    });
    // A penalty far above the damping leaves no null space.
    const bool singular = any_positive(1e4 * damping - penalty);
    each([&](int s) { lower[s][s] = singular ? diagonal[s] + damping : diagonal[s]; });
    factor();
    for (int round = 0; singular && round <= kProjections; ++round) {
      each([&](int s) { other[s] = damping * values[s]; });
      solve(other);
      each([&](int s) { values[s] += (round < kProjections ? -1.0 : kProjections + 1.0) * other[s]; });
    }
    solve(values);
    each([&](int s) { values[s] = is_dark(diagonal[s]) ? T{} : values[s]; });
  }

  template <typename Step>
  CASSI_SHARED void each(Step step) const {
    before(shots(), step);
  }

  template <typename Step>
  CASSI_SHARED static void before(int end, Step step) {
    if constexpr (Shots == 0) {
      for (int index = 0; index < end; ++index) step(index);
    } else {
      CASSI_UNROLL
      for (int index = 0; index < Shots; ++index)
        if (index < end) step(index);
    }
  }

 private:
  static constexpr int kProjections = 3;

  CASSI_SHARED static auto is_dark(T light) { return (light < kDark) & (light > -kDark); }

  // L D Lᵀ in place, with D⁻¹ on the diagonal.
  CASSI_SHARED void factor() {
    each([&](int s) {
      T scaled[kRoom];
      before(s, [&](int t) {
        scaled[t] = lower[s][t];
        before(t, [&](int k) { scaled[t] -= scaled[k] * lower[t][k]; });
        lower[s][t] = scaled[t] * lower[t][t];
        lower[s][s] -= scaled[t] * lower[s][t];
      });
      lower[s][s] = 1 / lower[s][s];
    });
  }

  CASSI_SHARED void solve(T* x) const {
    each([&](int s) { before(s, [&](int t) { x[s] -= lower[s][t] * x[t]; }); });
    each([&](int s) { x[s] *= lower[s][s]; });
    each([&](int back) {
      const int s = shots() - 1 - back;
      before(s, [&](int t) { x[t] -= lower[s][t] * x[s]; });
    });
  }
};

// Calls `then` with the count as a constant for `Block`, or with 0 if it is above `Most`.
template <int Most, typename Then>
void with_shots(int shots, Then then) {
  if constexpr (Most < 2)
    then(std::integral_constant<int, 0>{});
  else
    shots == Most ? then(std::integral_constant<int, Most>{}) : with_shots<Most - 1>(shots, then);
}

}  // namespace cassi::physics
